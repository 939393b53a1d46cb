"""The thread that connects a `Coordinator` and a `Sender` to a transport and a clock."""

import contextlib
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import InvalidStateError
from typing import Any, TypeVar

from ckptsync.errors import DeadlineError, ReplicaError, SyncError, describe, printable
from ckptsync.handoff import Bell, Promise
from ckptsync.publish.coordinator import Coordinator
from ckptsync.publish.members import Presence
from ckptsync.publish.overview import Overview
from ckptsync.publish.sender import Sender
from ckptsync.publish.update import Report, Update
from ckptsync.transport import Listener
from ckptsync.transport.base import Peer
from ckptsync.transport.messages import (
    Abort,
    Ack,
    AgentHello,
    AskModel,
    Fetch,
    Frames,
    Message,
    Ping,
    Portrait,
    Refused,
    Welcome,
    WorkerHello,
    pack,
    unpack,
)
from ckptsync.transport.shared import Ring
from ckptsync.weights.mirror import Mirror

IDLE_S = 5.0
WATCH_S = 0.1  # between looks at the deadlines and the other ranks, while an update is open
ROLL_CALL_S = 1.0
STUCK_S = 90.0  # how late this thread may be. It may first have waited for the ranks' store.
STUCK = "The publisher's thread is stuck. Callbacks of a future from `publish` run on it, so they must not block."

T = TypeVar("T")

log = logging.getLogger("ckptsync")


class Loop:
    """The publisher's thread. Others reach the coordinator by `ask`. Off the lead, only the sender has work."""

    def __init__(
        self,
        listener: Listener,
        mirror: Mirror,
        tell_replicas: Callable[[int], None] | None,
        redial_s: float = 0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """The lead passes `tell_replicas`, which is called with the number of replicas whenever that changes."""
        self._listener, self._tell_replicas, self.clock = listener, tell_replicas, clock
        self.met_all_at = clock() + redial_s
        # Ray has shared memory of its own.
        shares = listener.address.startswith(("tcp://", "ipc://")) and os.environ.get("CKPTSYNC_SHARED_MEMORY") != "0"
        self._ring = Ring() if shares else None
        self.coordinator, self.sender = Coordinator(listener.send), Sender(listener.send, mirror, self._ring, clock)
        self.overview = Overview(self.coordinator, listener.send)
        self.portray: Callable[[Update | None], Message] = lambda update: Refused("It has published nothing yet.")
        self.replicas = 0  # that are present
        self.complaint: str | None = None  # about the last peer whose message was ignored
        self.ended: str | None = None  # why nothing more can be published
        self._errands: deque[tuple[Promise[Any], Callable[[], object]]] = deque()
        self._bells: set[Bell] = set()
        self._stopping = self._woken = False
        self._thread = threading.Thread(target=self._run, name="ckptsync-publisher", daemon=True)

    def start(self) -> None:
        self._thread.start()

    # For other threads

    def wake(self) -> None:
        self._woken = True
        self._listener.wake()

    def post(self, errand: Callable[[], T]) -> Promise[T]:
        """Has this thread run an errand, after those posted before."""
        promise = Promise[T]()
        self._errands.append((promise, errand))
        if self.ended or threading.current_thread() is self._thread:
            self._run_errands()
        self.wake()
        return promise

    def ask(self, errand: Callable[[], T]) -> T:
        """Has this thread run an errand, and waits for its result."""
        if not (promise := self.post(errand)).wait(STUCK_S):
            raise DeadlineError(STUCK)
        self.check_running()
        return promise.result()

    def submit(self, update: Update) -> None:
        def submit() -> None:
            self.coordinator.submit(update)
            if self.ended:
                self._fail_pending()

        self.post(submit)

    def until(self, condition: Callable[[], object], deadline: float) -> bool:
        """Waits for a condition, and returns whether it came true in time. Raises if the publisher has ended."""
        bell = Bell()
        try:
            self._bells.add(bell)
            while not (self.ended or condition()) and self.clock() < deadline:
                bell.wait(deadline - self.clock())
        finally:
            self._bells.discard(bell)
        self.check_running()
        return bool(condition())

    def call_roll(self, deadline: float) -> None:
        """Finds replicas that have just died, unless this thread is busy with an update."""
        if not self.coordinator.open and not self.ended:
            self.post(self._call_roll).wait(min(ROLL_CALL_S, deadline - self.clock()))

    def check_running(self) -> None:
        if self.ended:
            raise ReplicaError(self.ended)

    def stop(self) -> None:
        self._stopping = True
        self.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join(STUCK_S)
            if self._thread.is_alive():
                log.error("%s", STUCK)

    def hints(self) -> list[str]:
        """Why replicas may be missing."""
        members = list(self.coordinator.members.values())
        missing = [member for member in members if not member.complete and member.presence is not Presence.LEFT]
        missing.sort(key=lambda member: not member.awaited)
        hints = [f"Replica {member.name} {member.doing}" for member in missing[:3]]
        return hints + [complaint for complaint in (self.complaint, self._listener.complaint) if complaint]

    # On its own thread

    def _run(self) -> None:
        ended, settled = "The publisher is closed.", self.clock()
        try:
            while not self._stopping:
                is_meeting = self._tell_replicas and not self.coordinator.has_met_all
                is_busy = self.coordinator.pending or self.sender.feeds or is_meeting
                event = self._listener.receive(WATCH_S if is_busy else IDLE_S)
                if event and self._errands:  # or a replica that has just come free would start on an older version
                    self.settle()
                if not event or self.handle(*event) or self._woken or self.clock() >= settled + WATCH_S:
                    settled, self._woken = self.clock(), False
                    self.settle()
        except Exception as error:
            log.exception("The publisher failed")
            ended = f"The publisher failed: {describe(error)}"
        finally:
            self.ended, self.replicas, self.coordinator.head = ended, 0, None
            self._run_errands()
            self._ring_bells()
            self._fail_pending()
            self._listener.close()
            self.sender.feeds.clear()
            if self._ring:
                self._ring.close()

    def handle(self, peer: Peer, frames: Frames | None) -> bool:
        """Passes on one event of the listener. Returns whether the fleet may have changed."""
        if frames is None:
            self._drop(peer)
            return True
        if not frames:
            self._listener.send(peer, pack(Welcome(self._ring.door if self._ring else None)))
            return False
        try:
            message, _ = unpack(frames)
        except SyncError as error:
            if self.complaint != (complaint := printable(str(error))):
                self.complaint = complaint
                log.error("Ignoring a peer. %s", complaint)
            return False
        if isinstance(message, Fetch | Ack | Abort):
            self.sender.handle(peer, message)
            return False
        if isinstance(message, AskModel):
            answer = self.portray(self.coordinator.newest)
            if isinstance(answer, Portrait):  # it stays to be had, as for a replica that is behind
                self.coordinator.exports[peer] = answer.begin.serial
            self._listener.send(peer, pack(answer))
            return False
        if isinstance(message, AgentHello | WorkerHello) and message.replica not in self.coordinator.members:
            self._find_lost_replicas()  # it may be the replacement of one that has just died
        self.overview.hear(peer, message, self.clock())
        self.coordinator.handle(peer, message)
        return True

    def settle(self) -> None:
        """Runs the errands, lets the coordinator and the sender go on, and delivers the verdicts."""
        self._run_errands()
        verdicts = []
        if self._tell_replicas:
            self.coordinator.has_met_all = self.clock() >= self.met_all_at
            verdicts = self.coordinator.settle(self.clock())
            self._count_replicas()
        self.sender.resume()
        for update, verdict in verdicts:  # last, so that whoever wakes sees the state that goes with it
            self.overview.count(verdict)
            _resolve(update, verdict)
        self._ring_bells()
        if verdicts and self.coordinator.pending:
            self.wake()

    def _count_replicas(self) -> None:
        if self._tell_replicas and (count := len(self.coordinator.present)) != self.replicas:
            self.replicas = count
            self._tell_replicas(count)

    def _run_errands(self) -> None:
        while True:
            try:
                promise, errand = self._errands.popleft()
            except IndexError:
                return
            promise.fulfil(errand)

    def _ring_bells(self) -> None:
        for bell in self._bells.copy():
            bell.ring()

    def _drop(self, peer: Peer) -> None:
        self.sender.drop(peer)
        self.coordinator.exports.pop(peer, None)
        self.coordinator.drop(peer)

    def _drop_if_lost(self, peers: list[Peer]) -> None:
        for peer in peers:
            if not self._listener.send(peer, pack(Ping())):
                self._drop(peer)

    def _call_roll(self) -> None:
        self._drop_if_lost(list(self.coordinator.peers))
        self._count_replicas()

    def _find_lost_replicas(self) -> None:
        """Drops dead connections. Every join does this, so workers are pinged only where their agent is gone."""
        members = list(self.coordinator.members.values())
        self._drop_if_lost([member.agent for member in members if member.agent])
        self._drop_if_lost([w.peer for member in members if not member.agent for w in member.workers.values()])

    def _fail_pending(self) -> None:
        for update in self.coordinator.pending:
            with contextlib.suppress(InvalidStateError):
                _resolve(update, ReplicaError(f"Version {update.version!r} was not confirmed. {self.ended}"))


def _resolve(update: Update, verdict: Report | SyncError) -> None:
    if isinstance(verdict, Report):
        update.future.set_result(verdict)
        return
    if update.stall_s is not None and not update.future.done():  # nobody may ever look at the future
        log.error("%s", verdict)
    update.future.set_exception(verdict)
