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

from ckptsync import descriptors
from ckptsync.errors import DeadlineError, InputError, ReplicaError, StoreError, shown
from ckptsync.handoff import Promise
from ckptsync.publish import metrics
from ckptsync.publish.colocation import Colocation
from ckptsync.publish.loop import Loop
from ckptsync.publish.portraits import Portraits
from ckptsync.publish.rank import Rank
from ckptsync.publish.ranks.group import Group, Ranks, has_ranks
from ckptsync.publish.ranks.rendezvous import choose_endpoint
from ckptsync.publish.request import Encoding, Request, check_count, check_switch, check_timeout
from ckptsync.publish.storer import Storer, check_storing
from ckptsync.publish.update import Report
from ckptsync.source.ignore import Ignore
from ckptsync.source.like import Origin
from ckptsync.source.passes import Passes
from ckptsync.source.read import Source
from ckptsync.transport import Endpoint, listen
from ckptsync.transport.endpoint import host_of, is_loopback
from ckptsync.transport.followers import caller_runs_a_replica
from ckptsync.transport.messages import Label
from ckptsync.transport.siblings import resolved

if TYPE_CHECKING:
    from torch import nn
    from torch.distributed import ProcessGroup

    from ckptsync.match.handle import Match

NEAR_REDIAL_S = 1.0  # on this machine, replicas dial five times a second or more
FAR_REDIAL_S = 6.0  # a dial to a machine that was down takes 5 s to fail


class Publisher:
    """Sends each new version of a model to every replica that dials `address`.

    `address` is `tcp://HOST:PORT`, where port 0 picks a free one, `ipc://PATH` or `ray+actor://NAME`. Every
    `encoding` gives the same weights: `bf16` has the replicas quantize, `fp8` quantizes here, `delta` sends only
    the bytes that changed, and `auto` picks the cheaper of the last two. `token` defaults to CKPTSYNC_TOKEN.

    Ranks of a torch.distributed job that open the same address publish together, each its own shards. `group`
    names those ranks; by default they are all of the job's, or one alone. Without an `address`, every one of them must
    open it, and it picks its own: for engines in the trainer's processes, which `ckptsync.attach(llm, publisher)` adds.

    `address` may also be a store: `file://FOLDER`, or `s3://`, `gs://` or `az://BUCKET/PREFIX`. With any other
    address, `store` keeps each version in one as well. `like` gives the stored format: a model folder, a Hub id or
    a plain target module. `retain` is how many versions must stay readable; by default none is ever deleted.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        encoding: Encoding = "auto",
        token: str | None = None,
        group: "ProcessGroup | None" = None,
        store: str | None = None,
        like: Origin | None = None,
        retain: int | None = None,
    ) -> None:
        if not isinstance(encoding, str) or str.__str__(encoding) not in get_args(Encoding):
            raise InputError(f"encoding must be one of {', '.join(get_args(Encoding))}, not {shown(encoding)}.")
        self._encoding = cast(Encoding, str.__str__(encoding))
        self._process = os.getpid()
        endpoint = choose_endpoint(token, group) if address is None else Endpoint.parse(address, token, listening=True)
        kept_in = endpoint.store_beside(store)
        check_storing(kept_in, self._encoding, like, retain)
        if has_ranks(group):
            self._group: Group = (ranks := Ranks(endpoint, group))
            listener = ranks.listener
        else:
            listener = listen(resolved(endpoint))
            self._group = Group(listener.address)
        self._passes = Passes()
        tell_replicas = self._group.tell_replicas if self._group.leads else None
        self._loop = Loop(listener, self._passes.mirror, tell_replicas, _redial_s(endpoint))
        self._storer, portraits = None, Portraits(like)
        self._loop.portray = portraits.answer
        try:
            if kept_in and self._group.leads:
                portraits.read_like()
            if kept_in:
                self._storer = Storer(kept_in, self._passes.mirror, self._group.leads, endpoint.is_store, retain)
        except BaseException as error:
            self._group.begin(0)  # the others' first publish, which would wait for this rank
            self._group.fail(error)
            listener.close()
            self._group.close()
            raise
        self._rank = Rank(self._group, self._loop, self._passes, self._storer, portraits)
        self._loop.start()
        self._one_at_a_time = threading.RLock()  # which, unlike a Lock, only its holder can release
        self._publishing = False
        self.colocation = Colocation(endpoint, self._group, self._loop, self._rank, self._passes, self._one_at_a_time)
        _open.add(self)

    @property
    def address(self) -> str:
        """What replicas dial, with the port that was picked."""
        return self._group.address

    def wait_for(self, replicas: int = 1, timeout: float = 600) -> None:
        """Returns once that many replicas are connected."""
        self._refuse_child()
        self._rank.wait_for(check_count(replicas), check_timeout(timeout), time.monotonic())

    def match(
        self, model: "nn.Module", *, activations: bool = False, timeout: float = 600, ignore: Iterable[str] = ()
    ) -> "Match":
        """From now on, the model's forward passes compute with the weights that the replicas would serve.

        Gradients pass straight through to the parameters, which stay as they are. With `activations`, a layer's inputs
        are rounded too, wherever the replicas' kernel rounds them. It waits for a replica as `publish` does, and every
        rank must call it. The result's `undo()` ends it.
        """
        from ckptsync.match.handle import Match, check_matchable  # they import torch's compiler
        from ckptsync.match.search import find_parameters

        started = time.monotonic()
        self._refuse_child()
        timeout = check_timeout(timeout)
        with self._one_at_a_time:
            try:
                self._group.begin(timeout)
                activations = check_switch("activations", activations)
                check_matchable(model)
                request = Request(
                    version=None,
                    partial=False,
                    wait=True,
                    timeout=timeout,
                    min_replicas=None,
                    encoding=self._encoding,
                    started=started,
                )
                catalog = self._rank.served(request, model, ignored := Ignore(ignore))
            except BaseException as error:
                self._group.fail(error)
                raise
        return Match(find_parameters(model, catalog, ignored.patterns, activations))

    def _refuse_child(self) -> None:
        if os.getpid() != self._process:
            raise InputError(
                f"This Publisher belongs to process {self._process}, from which this one was forked. "
                "Publish from that process, or open a Publisher here on another address."
            )

    @overload
    def publish(
        self, source: Source, version: Label | None = ..., *, partial: bool = ..., wait: Literal[True] = ...,
        timeout: float = ..., min_replicas: int | None = ..., ignore: Iterable[str] = ...,
    ) -> Report: ...  # fmt: skip

    @overload
    def publish(
        self, source: Source, version: Label | None = ..., *, partial: bool = ..., wait: Literal[False],
        timeout: float = ..., min_replicas: int | None = ..., ignore: Iterable[str] = ...,
    ) -> Future[Report]: ...  # fmt: skip

    def publish(
        self,
        source: Source,
        version: Label | None = None,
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
            self._group.begin(0)  # even a call whose arguments are refused counts, and fails on every rank
            self._group.fail(error)
            raise
        future = self._in_turn(request, source, ignore)
        if not request.wait:
            return future
        self._rank.wait(future)
        try:
            return future.result()
        finally:
            del future  # or its error would hold this frame, and with it a whole version, until a garbage collection

    def _in_turn(self, request: Request, source: Source, ignore: Iterable[str]) -> Promise[Report]:
        """Sends once no other thread does. Nothing may precede `release` in `finally`, or Ctrl-C could skip that."""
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

    def _send(self, request: Request, source: Source, ignore: Iterable[str]) -> Promise[Report]:
        try:
            self._group.begin(request.timeout)
            self.colocation.begin(request)
            future = self._rank.publish(request, source, ignore)
        except BaseException as error:
            if not self._loop.ended:
                self._group.fail(error)
            self.colocation.leave()
            if isinstance(error, OSError) and error.errno == errno.EMFILE:
                raise ReplicaError(descriptors.shortage("nothing was sent")) from error
            raise
        self.colocation.serve(request, future)
        return future

    def collect(self) -> Iterator[Metric]:
        """Makes this a Prometheus collector: `prometheus_client.REGISTRY.register(publisher)`."""
        self._refuse_child()
        return metrics.collect(self._loop.overview, self._storer, time.monotonic())

    def bytes_sent(self) -> tuple[int, int]:
        """For a progress bar: what has gone to the workers that are fetching, and what will in all."""
        return self._loop.sender.progress()

    def bytes_stored(self) -> tuple[int, int]:
        """For a progress bar: what this rank has written to the store, and the size of the stored model."""
        return self._storer.progress() if self._storer else (0, 0)

    def close(self) -> None:
        """Lets versions published with `wait=False` finish, then frees the address. Replicas go on serving."""
        try:
            self._finish()
        finally:
            self._stop()

    def _finish(self) -> None:
        if self in _open and not caller_runs_a_replica(self.address):
            self._rank.finish()
        if self in _open and self._storer:
            self._storer.finish()

    def _stop(self) -> None:
        if os.getpid() != self._process:
            return
        _open.discard(self)
        self.colocation.close()
        self._loop.stop()
        self._passes.close()
        if self._storer:
            self._storer.close()
        if not self._group.leads:  # a thread that is inside torch at exit aborts the process
            self._rank.finish()
        group, self._group = self._group, Group(self.address)
        group.close()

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
    if endpoint.is_store or (host and endpoint.address.endswith(":0")):  # nobody can know the port yet
        return 0.0
    return NEAR_REDIAL_S if endpoint.socket_file or (host and is_loopback(host)) else FAR_REDIAL_S


def _finish_all() -> None:
    """Waits for every publisher's pending versions, unless the script is ending with an error."""
    if not hasattr(sys, "last_value") or hasattr(sys, "ps1"):  # the interpreter keeps an uncaught exception there
        for publisher in list(_open):
            with contextlib.suppress(StoreError):  # it has been logged, and would skip Python's other exit handlers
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
