"""The trainer's handle."""

import atexit
import contextlib
import errno
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Literal, Self, cast, get_args, overload

from prometheus_client import Metric

from ckptsync.errors import DeadlineError, InputError, ReplicaError, SyncError, shown
from ckptsync.publish import metrics
from ckptsync.publish.alone import Alone
from ckptsync.publish.call import Call, Request, check_count, check_timeout, refuse_deadlock
from ckptsync.publish.hub import Hub
from ckptsync.publish.lead import Lead
from ckptsync.publish.ranks.choice import Choice, Way
from ckptsync.publish.ranks.follower import Follower
from ckptsync.publish.ranks.team import Team, has_ranks
from ckptsync.publish.snapshot import Snapshot
from ckptsync.publish.sources import Source, Stream, stream
from ckptsync.publish.sources.calibration import Calibration
from ckptsync.publish.tools import Tools
from ckptsync.publish.transfer import Encoding
from ckptsync.publish.update import Report
from ckptsync.receive.replica import caller_runs_a_replica
from ckptsync.transport import Endpoint, descriptors, listen
from ckptsync.transport.endpoint import host_of, is_loopback
from ckptsync.transport.siblings import resolved
from ckptsync.wire.messages import Version

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

NEAR_REDIAL_S = 1.0  # on this machine, replicas dial five times a second or more
FAR_REDIAL_S = 6.0  # a dial to a machine that was down takes 5 s to fail


class Publisher:
    """Sends each new version of a model to every replica that dials `address`.

    `address` is `tcp://HOST:PORT`, where port 0 picks a free one, `ipc://PATH` or `ray+actor://NAME`. Every
    `encoding` gives the same weights: `bf16` has the replicas quantize, `fp8` quantizes here, `delta` sends only
    the bytes that changed, and `auto` picks the cheaper of the last two. `token` defaults to CKPTSYNC_TOKEN.

    Ranks of a torch.distributed job that open the same address publish together, each its own shards. `group`
    names those ranks; by default they are all of the job's, or one alone.
    """

    def __init__(
        self,
        address: str,
        *,
        encoding: Encoding = "auto",
        token: str | None = None,
        group: "ProcessGroup | None" = None,
    ) -> None:
        if not isinstance(encoding, str) or str.__str__(encoding) not in get_args(Encoding):
            raise InputError(f"encoding must be one of {', '.join(get_args(Encoding))}, not {shown(encoding)}.")
        self._encoding = encoding = cast(Encoding, str.__str__(encoding))
        self._process = os.getpid()
        endpoint = Endpoint.parse(address, token, listening=True)
        self._team = team = Team(endpoint, group) if has_ranks(group) else None
        listener = team.listener if team else listen(resolved(endpoint))
        self._address = team.address if team else listener.address
        self._role: Lead | Follower
        if team and not team.leads:
            self._hub = Hub(listener, encoding, None)
            self._role = Follower(self._hub, team)
        else:
            tell_replicas = team.tell_replicas if team else lambda count: None
            self._hub = Hub(listener, encoding, tell_replicas, _redial_s(endpoint))
            self._role = Lead(self._hub, self._address)
        self._tools = Tools()
        self._choice = Choice(team, self._role, self._hub, self._tools) if team else None
        self._one_at_a_time = threading.RLock()  # which, unlike a Lock, only its holder can release
        self._publishing = False
        _open.add(self)

    @property
    def address(self) -> str:
        """What replicas dial, with the port that was picked."""
        return self._address

    def wait_for(self, replicas: int = 1, timeout: float = 600) -> None:
        """Returns once that many replicas are connected."""
        self._refuse_child()
        self._role.wait_for(check_count(replicas), check_timeout(timeout))

    def _refuse_child(self) -> None:
        if os.getpid() != self._process:
            raise InputError(
                f"This Publisher belongs to process {self._process}, from which this one was forked. "
                "Publish from that process, or open a Publisher here on another address."
            )

    @overload
    def publish(
        self, source: Source, version: Version | None = ..., *, partial: bool = ..., wait: Literal[True] = ...,
        timeout: float = ..., min_replicas: int | None = ..., ignore: Iterable[str] = ...,
    ) -> Report: ...  # fmt: skip

    @overload
    def publish(
        self, source: Source, version: Version | None = ..., *, partial: bool = ..., wait: Literal[False],
        timeout: float = ..., min_replicas: int | None = ..., ignore: Iterable[str] = ...,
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
        ignore: Iterable[str] = (),
    ) -> Report | Future[Report]:
        """Returns once the replicas serve `source`: all that it knows of, or else `min_replicas` of them.

        `source` is an `nn.Module`, a mapping or iterable of named tensors, or a safetensors path. It must cover
        the model unless `partial`. `version` is the label that vLLM reports; it defaults to the highest plus one.
        With `wait=False` it returns a `Future` as soon as the weights may be changed again. `ignore` has patterns
        of tensors to leave out, and of settings such as `config.rope_theta` that may differ from the served ones.
        """
        started = time.monotonic()
        self._refuse_child()
        try:
            request = Request(
                version=version,
                partial=partial,
                wait=wait,
                timeout=timeout,
                min_replicas=min_replicas,
                encoding=self._encoding,
                started=started,
            )
        except InputError as error:
            if self._team:  # even a call whose arguments are refused counts, and its error is raised on every rank
                self._team.begin(0)
                self._team.fail(error)
            raise
        future = self._in_turn(request, source, ignore)
        if not request.wait:
            return future
        self._role.wait(future)
        try:
            return future.result()
        finally:
            del future  # or its error would hold this frame, and with it a whole version, until a garbage collection

    def _in_turn(self, request: Request, source: Source, ignore: Iterable[str]) -> Future[Report]:
        """Nothing may come before `release` in its `finally`, or Ctrl-C could leave the lock held."""
        try:
            if not self._one_at_a_time.acquire(timeout=request.timeout):
                raise DeadlineError(
                    f"Another thread's publish still held this Publisher after {request.timeout:g} s. Nothing was sent."
                )
            if self._publishing:
                raise InputError("publish was called from within publish. Call it after that has returned.")
            try:
                self._publishing = True
                return self._send(request, source, ignore)
            finally:
                self._publishing = False
        finally:
            try:  # noqa: SIM105
                self._one_at_a_time.release()
            except RuntimeError:  # it was not acquired
                pass

    def _send(self, request: Request, source: Source, ignore: Iterable[str]) -> Future[Report]:
        team = self._team
        try:
            if team:
                team.begin(request.timeout)
            tensors = stream(source, ignore)
            if request.wait:
                refuse_deadlock(self.address)
            way, tensors = self._alone_or_together(request, tensors)
            self._tools.next_round()
            calibration = Calibration(tensors.module)
            call = way.open_call(request, calibration.readings)  # waits for the replicas, which decide the format
            tensors = tensors._replace(kv_scales=calibration.scales(call.kv_readings, call.catalog))
            future = self._encode_and_submit(way, tensors, call, request)  # the hub's thread takes it from there
            way.conclude(future)
        except BaseException as error:
            if team:
                team.fail(error)
            if isinstance(error, OSError) and error.errno == errno.EMFILE:
                raise ReplicaError(descriptors.shortage("nothing was sent")) from error
            raise
        return future

    def _alone_or_together(self, request: Request, tensors: Stream) -> tuple[Way, Stream]:
        if self._choice and self._team:
            return self._choice.choose(request, tensors)
        self._hub.check_running()
        return Alone(cast(Lead, self._role), self._tools), tensors

    def _encode_and_submit(self, way: Way, tensors: Stream, call: Call, request: Request) -> Future[Report]:
        snapshot, offered = Snapshot(call.catalog, way.history, self._hub.wake), list[Future[Report]]()

        def offer() -> None:
            """Sending while encoding ends a sync sooner, but would hold up a trainer that does not wait for it."""
            if request.wait:
                offered.append(call.submit(snapshot, call.senders))

        try:
            snapshot.finish(way.encode(tensors, call, request, snapshot, offer))
        except BaseException as error:
            self._tools.drain()
            if snapshot.done.done():  # an interrupt that came too late to stop it
                raise
            snapshot.fail(error)
            for future in offered:
                self._role.wait(future)  # until it is withdrawn
            if not isinstance(error, SyncError):
                raise
            reason = str(error).removesuffix(f" {call.terms.unsent}")  # another rank may have said so already
            raise type(error)(f"{reason} {call.terms.unsent}") from None
        return offered[0] if offered else call.submit(snapshot, call.senders)

    def collect(self) -> Iterator[Metric]:
        """Makes this a Prometheus collector: `prometheus_client.REGISTRY.register(publisher)`."""
        self._refuse_child()
        return metrics.collect(self._hub.overview, time.monotonic())

    def close(self) -> None:
        """Lets versions published with `wait=False` finish, then frees the address. Replicas go on serving."""
        try:
            self._finish()
        finally:
            self._stop()

    def _finish(self) -> None:
        if self in _open and not caller_runs_a_replica(self.address):
            self._role.finish()

    def _stop(self) -> None:
        if os.getpid() != self._process:
            return
        _open.discard(self)
        self._hub.stop()
        self._tools.close()
        if team := self._team:
            self._team = None
            if isinstance(self._role, Follower):  # a thread that is inside torch at exit aborts the process
                self._role.finish()
            team.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        else:
            self._stop()


def _redial_s(endpoint: Endpoint) -> float:
    """How long after it opens a publisher may still hear from replicas that were running before."""
    host = host_of(endpoint.address)
    if host and endpoint.address.endswith(":0"):  # nobody can know the port yet
        return 0.0
    return NEAR_REDIAL_S if endpoint.socket_file or (host and is_loopback(host)) else FAR_REDIAL_S


def _finish_all() -> None:
    """A script that ends normally finishes its pending versions."""
    if not hasattr(sys, "last_value") or hasattr(sys, "ps1"):  # the interpreter keeps an uncaught exception there
        for publisher in list(_open):
            publisher._finish()


def _stop_all() -> None:
    try:
        _finish_all()  # those of threads that outlived the main one
    finally:
        for publisher in list(_open):
            publisher._stop()


_open: set[Publisher] = set()
os.register_at_fork(after_in_child=_open.clear)
# Unlike atexit, this also runs in a process of `multiprocessing`, and while attached engines still have their threads.
with contextlib.suppress(RuntimeError):  # the main thread has ended already
    threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
atexit.register(_stop_all)
