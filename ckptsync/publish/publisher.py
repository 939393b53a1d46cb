"""The trainer's handle."""

import atexit
import itertools
import numbers
import threading
import time
from concurrent import futures
from concurrent.futures import Future
from typing import Literal, Self, get_args, overload

from ckptsync.errors import DeadlineError, InputError, SyncError
from ckptsync.publish.fleet import Offer
from ckptsync.publish.hub import Connected, Hub
from ckptsync.publish.resident import Residents
from ckptsync.publish.snapshot import take_snapshot
from ckptsync.publish.sources import Source, stream
from ckptsync.publish.transfer import Encoding
from ckptsync.publish.update import Report, Update
from ckptsync.receive.replica import caller_runs_a_replica
from ckptsync.transport import Endpoint, listen
from ckptsync.wire.messages import Version

MAX_LABEL = 256


class Publisher:
    """Sends each new version of a model to every replica that dials `address`.

    `address` is `tcp://HOST:PORT`, where port 0 picks a free one, or `ipc://PATH`. Every `encoding` gives the
    same weights: `bf16` has the replicas quantize, `fp8` quantizes here, `delta` sends only the bytes that
    changed, and `auto` picks the cheaper of the last two. `token` defaults to CKPTSYNC_TOKEN.
    """

    def __init__(self, address: str, *, encoding: Encoding = "auto", token: str | None = None) -> None:
        if encoding not in get_args(Encoding):
            raise InputError(f"encoding must be one of {', '.join(get_args(Encoding))}, not {encoding!r}.")
        self._encoding = encoding
        listener = listen(Endpoint.parse(address, token, listening=True))
        self._address, self._hub = listener.address, Hub(listener)
        self._residents = Residents()
        self._serials = itertools.count()
        self._one_at_a_time = threading.Lock()
        self._open: set[Future[Report]] = set()
        atexit.register(self._hub.stop)

    @property
    def address(self) -> str:
        """What replicas dial, with the port that was picked."""
        return self._address

    def wait_for(self, replicas: int = 1, timeout: float = 600) -> None:
        """Returns once that many replicas are connected."""
        _check_limits(replicas, timeout)
        self._roster(replicas, timeout)

    @overload
    def publish(
        self, source: Source, version: Version | None = ..., *, partial: bool = ..., wait: Literal[True] = ...,
        timeout: float = ..., min_replicas: int | None = ...,
    ) -> Report: ...  # fmt: skip

    @overload
    def publish(
        self, source: Source, version: Version | None = ..., *, partial: bool = ..., wait: Literal[False],
        timeout: float = ..., min_replicas: int | None = ...,
    ) -> Future[Report]: ...  # fmt: skip

    def publish(
        self,
        source: Source,
        version: Version | None = None,
        *,
        partial: bool = False,
        wait: bool = True,
        timeout: float = 600,
        min_replicas: int | None = None,
    ) -> Report | Future[Report]:
        """Returns once the replicas serve `source`: all that are connected, or else `min_replicas` of them.

        `source` is an `nn.Module`, a mapping or iterable of named tensors, or a safetensors path. It must cover
        the model unless `partial`. `version` is the label that vLLM reports; it defaults to the last plus one.
        With `wait=False` it returns a `Future` as soon as the weights may be changed again.
        """
        started, needed = time.monotonic(), 1 if min_replicas is None else min_replicas
        _check_limits(needed, timeout)
        tensors = stream(source)
        if wait or (partial and self._open):
            self._refuse_deadlock()
        with self._one_at_a_time:
            if partial:  # it must not build on a version that may yet be refused
                futures.wait(list(self._open))
            roster = self._roster(needed, timeout)  # the replicas decide the format, so one must be there first
            previous = self._hub.head
            version = _label(version, previous, roster)
            workers = (needs for replica in roster.values() for needs in replica.workers)
            try:
                base = previous.snapshot if previous else None
                snapshot = take_snapshot(tensors, workers, base, partial, self._encoding != "bf16", self._residents)
            except SyncError as error:
                serving = sorted({repr(r.version) for r in roster.values() if r.version is not None})
                state = f"still serve {', '.join(serving)}" if serving else "are unchanged"
                raise type(error)(f"{error} Version {version!r} was not sent; replicas {state}.") from None
            update = Update(
                serial=next(self._serials),
                version=version,
                encoding=self._encoding,
                started=started,
                timeout=timeout,
                stall_s=None if wait else time.monotonic() - started,
                waiting=set(roster),
                min_replicas=min_replicas,
            )
            self._hub.submit(Offer(update, snapshot))
            self._open.add(update.future)
            update.future.add_done_callback(self._open.discard)
        del previous, base, snapshot  # versions that the fleet has finished with must not outlive this wait
        return update.future.result() if wait else update.future

    def _roster(self, replicas: int, timeout: float) -> dict[str, Connected]:
        hub = self._hub
        hub.call_roll()
        if len(hub.roster) < replicas:
            self._refuse_deadlock()
        with hub.changed:
            hub.changed.wait_for(lambda: hub.ended or len(hub.roster) >= replicas, min(timeout, threading.TIMEOUT_MAX))
            hub.check_running()
            if len(hub.roster) < replicas:
                cure = hub.complaint or "Check that they run, and that they dial this address with the same token."
                raise DeadlineError(
                    f"{len(hub.roster)} of {replicas} replica(s) connected to {self.address} in {timeout:g} s. {cure}"
                )
            return hub.roster

    def _refuse_deadlock(self) -> None:
        if caller_runs_a_replica(self.address):
            raise InputError(
                "This thread runs an attached engine (its event loop, or a forward pass), so it cannot wait for a "
                "sync. In a coroutine, use `await asyncio.to_thread(publisher.publish, model)`."
            )

    def close(self) -> None:
        """Lets versions published with `wait=False` finish, then frees the address. Replicas go on serving."""
        try:
            if not caller_runs_a_replica(self.address):
                futures.wait(list(self._open))
        finally:
            self._stop()

    def _stop(self) -> None:
        self._hub.stop()
        self._residents.close()
        atexit.unregister(self._hub.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        else:
            self._stop()


def _check_limits(replicas: int, timeout: float) -> None:
    if not isinstance(replicas, numbers.Integral) or replicas < 0:
        raise InputError(f"The number of replicas must be a whole number, not {replicas!r}.")
    if not isinstance(timeout, numbers.Real) or not timeout >= 0:
        raise InputError(f"timeout must be a number of seconds, not {timeout!r}.")


def _label(version: Version | None, previous: Offer | None, roster: dict[str, Connected]) -> Version:
    if version is None:
        last = [previous.update.version] if previous else [r.version for r in roster.values() if r.version is not None]
        if any(isinstance(label, str) for label in last):
            raise InputError(f"Cannot count on from version {last[0]!r}. Pass version=.")
        return max(map(int, last), default=0) + 1
    if isinstance(version, numbers.Integral) and abs(int(version)) < 1 << 63:
        return int(version)
    if isinstance(version, str) and 0 < len(version) <= MAX_LABEL and version.isprintable():
        return version
    raise InputError(f"version must be an integer, or up to {MAX_LABEL} printable characters, not {version!r:.80}.")
