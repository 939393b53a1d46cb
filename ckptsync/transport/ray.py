"""The Ray transport. Payloads travel through the object store, and all else through a named `Mailbox` actor.

Neither end has a thread. Ray's own thread queues the outcome of each call, and `receive` works through those.
"""

import contextlib
import functools
import itertools
import logging
import queue
import secrets
import textwrap
import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ckptsync.errors import InputError, ReplicaError, describe
from ckptsync.transport import base, ray_mailbox
from ckptsync.transport.base import Payload, Peer
from ckptsync.transport.endpoint import RAY_SCHEME, Endpoint
from ckptsync.transport.messages import Frames, Ping, pack
from ckptsync.transport.ray_mailbox import SPREAD_BYTES, Mailbox, News
from ckptsync.transport.ray_session import Disconnected, Session, join
from ckptsync.weights.slice import ALIGNMENT, aligned

NAMESPACE = "ckptsync"  # each job has its own by default, and replicas may belong to other jobs
START_S = 300.0
NAME_WAIT_S = 3.0  # Ray takes a moment to free the name of a publisher that has just died
REDIAL_S = 0.5
LINGER_S = 0.5

_PING: bytes = pack(Ping())

log = logging.getLogger("ckptsync")


def _store(frames: Frames) -> tuple[Any, list[int]]:
    """Puts frames in the object store as one `bytes`, the only type that Ray stores without pickle."""
    sizes = [memoryview(frame).nbytes for frame in frames]
    padded = (part for frame, size in zip(frames, sizes, strict=True) for part in (frame, bytes(-size % ALIGNMENT)))
    return ray.put(b"".join(padded)), sizes


def _split(data: bytes, sizes: list[int]) -> list[memoryview]:
    starts = itertools.accumulate(map(aligned, sizes), initial=0)
    return [memoryview(data)[start : start + size] for start, size in zip(starts, sizes, strict=False)]


def _brief(error: BaseException) -> str:
    """An error in a few lines. Some of Ray's run to pages."""
    return textwrap.shorten(describe(error), 500)


class _Outcomes:
    """Brings the outcomes of Ray's calls back to the thread that made them."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._closed = False
        self.interrupted = False  # until the thread that runs them clears it

    def watch(self, ref: Any, then: Callable[[Future[Any]], None]) -> Future[Any]:
        future = ref.future()
        future.add_done_callback(partial(self._hand_over, [then]))
        return future

    def _hand_over(self, then: list[Any], future: Future[Any]) -> None:
        # A future keeps its callbacks, so `then` is popped: it may hold a reference, and with that the object.
        self._queue.put(partial(then.pop(), future))
        if self._closed:
            self.close()

    def close(self) -> None:
        """Drops all outcomes from now on, with the references in them."""
        self._closed = True
        with contextlib.suppress(queue.Empty):
            while True:
                self._queue.get_nowait()

    def interrupt(self) -> None:
        self._queue.put(None)

    def run(self, timeout: float) -> None:
        """Handles all outcomes that have come, waiting up to `timeout` for the first."""
        with contextlib.suppress(queue.Empty):
            while True:
                if step := self._queue.get(timeout=min(max(timeout, 0), 3600)):
                    step()
                else:
                    self.interrupted = True
                timeout = 0


@functools.cache
def _mailbox_class() -> Any:
    ray.cloudpickle.register_pickle_by_value(ray_mailbox)
    # Each connection keeps two calls pending.
    return ray.remote(num_cpus=0, max_concurrency=1 << 20, enable_task_events=False)(Mailbox)


class RayListener:
    complaint = None  # Ray decides who gets in

    def __init__(self, endpoint: Endpoint) -> None:
        join(endpoint.token)
        self.address = endpoint.address
        self._session, self._outcomes = Session(), _Outcomes()
        self._peers: set[Peer] = set()
        self._news: deque[News] = deque()
        self._numbers = itertools.count()
        self._failure: str | None = None
        self._actor = self._claim_name()
        try:
            with self._session.held():
                started = self._actor.drain.remote().future()
                self._last_post = started
                self._outcomes.watch(self._actor.collect.remote(), self._on_news)
            started.result(START_S)
        except Exception as error:
            self.close()
            raise ReplicaError(
                f"Ray did not start the actor for {self.address}, so nothing listens. See this node's Ray logs. "
                f"{describe(error)}"
            ) from error

    def _claim_name(self) -> Any:
        deadline = time.monotonic() + NAME_WAIT_S
        while True:
            try:
                with self._session.held():
                    node = ray.get_runtime_context().get_node_id()
                    # It is not detached, so it dies with this process.
                    options = _mailbox_class().options(
                        name=self.address.removeprefix(RAY_SCHEME),
                        namespace=NAMESPACE,
                        scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
                    )
                    return options.remote(node)
            except ray.exceptions.ActorAlreadyExistsError:
                if time.monotonic() > deadline:
                    raise InputError(
                        f"Another publisher already listens on {self.address} in this Ray cluster. Stop it, or "
                        "choose another name."
                    ) from None
            time.sleep(0.1)

    def receive(self, timeout: float) -> tuple[Peer, Frames | None] | None:
        deadline = time.monotonic() + timeout
        self._catch_up(0)
        while not self._news and not self._outcomes.interrupted and (left := deadline - time.monotonic()) > 0:
            self._catch_up(left)
        self._outcomes.interrupted = False
        if not self._news:
            return None
        peer, head = self._news.popleft()
        if head is None:
            return peer, None
        return peer, [head] if head else []

    def send(self, peer: Peer, head: bytes, payload: Payload | None = None) -> bool:
        self._catch_up(0)
        if peer not in self._peers:
            return False
        if head == _PING:  # it only asks what is known here already
            return True
        with self._session.held():
            if payload and payload.frames and payload.stored is None:
                payload.stored = _store(payload.frames)
            ref, sizes = payload.stored if payload and payload.frames else (None, [])
            posted = self._actor.post.remote(next(self._numbers), peer, (bytes(head), ref, sizes))
            self._last_post = self._outcomes.watch(posted, self._on_posted)
        return True

    def _catch_up(self, timeout: float) -> None:
        with contextlib.suppress(Disconnected):
            self._outcomes.run(timeout)
        if not self._session.is_open:
            self._failure = "Ray was shut down in this process"
        if self._failure:
            raise ReplicaError(
                f"{self.address} no longer listens: {self._failure}. Replicas keep the version that they serve, "
                "and will follow a new Publisher at this address."
            )

    def _on_posted(self, call: Future[Any]) -> None:
        if (error := call.exception()) and not self._failure:
            self._failure = f"its Ray actor died ({_brief(error)})"

    def _on_news(self, call: Future[list[News]]) -> None:
        self._on_posted(call)
        if not self._failure:
            self._news += call.result()
            self._peers.update(peer for peer, head in call.result() if head == b"")
            self._peers.difference_update(peer for peer, head in call.result() if head is None)
            with self._session.held():
                self._outcomes.watch(self._actor.collect.remote(), self._on_news)

    def wake(self) -> None:
        self._outcomes.interrupt()

    def close(self) -> None:
        self._outcomes.close()
        with contextlib.suppress(Disconnected):
            if self._peers and self._session.is_open:
                futures.wait([self._last_post], LINGER_S)
                with self._session.held():
                    drained = self._actor.drain.remote().future()
                futures.wait([drained], LINGER_S)
            with self._session.held():
                ray.kill(self._actor)


@dataclass(eq=False)
class _Arrival:
    frames: list[Any]
    complete: bool


@dataclass(eq=False)
class _Connection:
    actor: Any
    peer: Peer = field(default_factory=lambda: secrets.token_bytes(16))
    said: int = 0
    is_open: bool = False
    has_ended: bool = False
    arrivals: deque[_Arrival] = field(default_factory=deque)

    @property
    def has_message(self) -> bool:
        return bool(self.arrivals) and self.arrivals[0].complete


class RayDialer:
    def __init__(self, cluster: str | None) -> None:
        join(cluster)
        self._session, self._outcomes = Session(), _Outcomes()
        self._connections: dict[str, _Connection | None] = {}  # whoever was heard longest ago comes first
        self._next_round, self._pulsed = 0.0, time.monotonic()
        self._lead: str | None = None
        self._farewells: list[Future[Any]] = []
        self._complaint: str | None = None

    def dial(self, address: str) -> None:
        self._connections.setdefault(address, None)
        self._lead = self._lead or address
        self._next_round = 0.0

    def hang_up(self, address: str) -> None:
        if connection := self._connections.pop(address):
            with contextlib.suppress(Disconnected):
                self._farewells = [call for call in self._farewells if not call.done()]
                if connection.is_open:
                    self._farewells.append(self._say(connection, None))
                    connection.is_open, connection.has_ended = False, True
                self._end(connection)
            connection.arrivals.clear()

    def connected(self, address: str) -> bool:
        connection = self._connections[address]
        return connection is not None and connection.is_open

    def receive(self, timeout: float) -> tuple[str, Frames] | None:
        deadline, wait = time.monotonic() + timeout, 0.0
        while True:
            with contextlib.suppress(Disconnected):
                self._outcomes.run(wait)
            if time.monotonic() >= self._next_round:
                self._redial()
                self._next_round = time.monotonic() + REDIAL_S
            self._pulse()
            for address, connection in self._connections.items():
                if connection and connection.has_message:
                    self._connections[address] = self._connections.pop(address)
                    return address, connection.arrivals.popleft().frames
            if (now := time.monotonic()) >= deadline or self._outcomes.interrupted:
                self._outcomes.interrupted = False
                return None
            is_settled = all(map(self.connected, self._connections))
            wait = min(deadline, self._pulsed + base.PULSE_S if is_settled else self._next_round) - now

    def wake(self) -> None:
        self._outcomes.interrupt()

    def send(self, address: str, head: bytes) -> None:
        if (connection := self._connections[address]) and connection.is_open:
            with contextlib.suppress(Disconnected):
                self._say(connection, bytes(head))

    def close(self) -> None:
        for address in list(self._connections):
            self.hang_up(address)
        if self._session.is_open:
            futures.wait(self._farewells, LINGER_S)
        self._outcomes.close()

    def _pulse(self) -> None:
        """Makes up a ping for each connected rank but the lead. A mailbox ends with its process, so that rank lives."""
        if (now := time.monotonic()) >= self._pulsed + base.PULSE_S:
            self._pulsed = now
            for address, connection in self._connections.items():
                if address != self._lead and connection and connection.is_open:
                    connection.arrivals.append(_Arrival([_PING], complete=True))

    def _redial(self) -> None:
        if not self._session.is_open:
            self._complain("Ray was shut down in this process. Dialling resumes after ray.init().")
            self._session, self._connections = Session(), dict.fromkeys(self._connections)
        # What an earlier listener sent is read first, so that no reply to it reaches the next.
        idle = [address for address, c in self._connections.items() if not c or (c.has_ended and not c.has_message)]
        if not idle:
            return
        self._connections.update(dict.fromkeys(idle))
        try:
            with self._session.held():
                named = ray.util.list_named_actors(all_namespaces=True)  # one question to the head for all
                listening = {RAY_SCHEME + actor["name"] for actor in named if actor["namespace"] == NAMESPACE}
                for address in listening.intersection(idle):
                    with contextlib.suppress(ValueError):  # it has died since
                        self._connect(address)
        except Disconnected:
            pass
        except Exception as error:
            self._complain(f"Cannot look up {idle[0]} in Ray, and will try again. {describe(error)}")

    def _connect(self, address: str) -> None:
        actor = ray.get_actor(address.removeprefix(RAY_SCHEME), NAMESPACE)
        connection = _Connection(actor)
        hold, node = actor.hold.remote(connection.peer), ray.get_runtime_context().get_node_id()
        self._watch(connection, actor.connect.remote(connection.peer, node, [hold]), self._on_connected)
        self._connections[address] = connection

    def _watch(self, connection: _Connection, ref: Any, then: Callable[..., None] | None = None) -> Future[Any]:
        """Passes a call's result to `then`. A failure ends the connection, since a message may have been lost."""

        def settle(call: Future[Any]) -> None:
            if error := call.exception():
                if not isinstance(error, ray.exceptions.RayActorError | ray.exceptions.OwnerDiedError):
                    self._complain(f"Ray lost a message, so dialling starts anew. {_brief(error)}")
                self._end(connection)
            elif then and not connection.has_ended:
                with self._session.held():
                    then(connection, call.result())

        return self._outcomes.watch(ref, settle)

    def _on_connected(self, connection: _Connection, _: None) -> None:
        connection.is_open = True
        self._on_letters(connection, [])

    def _on_letters(self, connection: _Connection, letters: list[ray_mailbox.Letter] | None) -> None:
        if letters is None:
            self._end(connection)
            return
        for head, ref, sizes in letters:
            connection.arrivals.append(arrival := _Arrival([head], complete=ref is None))
            if ref is not None:
                self._watch(connection, ref, partial(self._on_fetched, arrival, ref, sizes))
        self._watch(connection, connection.actor.poll.remote(connection.peer), self._on_letters)

    def _on_fetched(self, arrival: _Arrival, ref: Any, sizes: list[int], connection: _Connection, data: bytes) -> None:
        arrival.frames += _split(data, sizes)
        arrival.complete = True
        if sum(sizes) >= SPREAD_BYTES:
            connection.actor.fetched.remote(connection.peer, ref.binary())

    def _say(self, connection: _Connection, head: bytes | None) -> Future[Any]:
        with self._session.held():
            connection.said += 1
            return self._watch(connection, connection.actor.say.remote(connection.peer, connection.said - 1, head))

    def _end(self, connection: _Connection) -> None:
        if not connection.has_ended:
            connection.is_open, connection.has_ended = False, True
            self._outcomes.interrupted = True
            with self._session.held():
                connection.actor.cut.remote(connection.peer)

    def _complain(self, complaint: str) -> None:
        if complaint != self._complaint:
            self._complaint = complaint
            log.warning("%s", complaint)
