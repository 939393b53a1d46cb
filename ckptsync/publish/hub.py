"""The thread that connects a `Fleet` and a `Sender` to a transport and a clock."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ckptsync.errors import ReplicaError, SyncError, describe, printable
from ckptsync.handoff import Bell, Promise
from ckptsync.publish.fleet import Fleet
from ckptsync.publish.member import Member, Presence
from ckptsync.publish.overview import Overview
from ckptsync.publish.sender import Sender
from ckptsync.publish.transfer import Encoding
from ckptsync.publish.update import Offer, Report, Update
from ckptsync.transport import Listener
from ckptsync.transport.base import Peer
from ckptsync.transport.shared import Ring
from ckptsync.wire.messages import (
    Abort,
    Ack,
    AgentHello,
    Fetch,
    Frames,
    Ping,
    Version,
    Welcome,
    WorkerHello,
    pack,
    unpack,
)
from ckptsync.wire.slices import Needs, Slice

TICK_S = 0.1  # how often deadlines are checked and lost peers are found
BUSY_TICK_S = 2.0
ROLL_CALL_S = 1.0
STUCK_S = 90.0  # how late this thread may be. It may first have waited for the ranks' store.
STUCK = "The publisher's thread is stuck. Callbacks of a future from `publish` run on it, so they must not block."

log = logging.getLogger("ckptsync")


class Connected(NamedTuple):
    workers: list[Needs]
    scales: list[dict[Slice, bytes]]  # of each worker, when it connected
    version: Version | None
    stamp: int


class Hub:
    """Other threads read `roster`, `head`, `in_use` and the like under `lock`, and wait for them with `until`.

    On a rank that does not lead, nothing is submitted and only the sender has work.
    """

    def __init__(
        self, listener: Listener, encoding: Encoding, tell_replicas: Callable[[int], None] | None, redial_s: float = 0
    ) -> None:
        """The lead passes `tell_replicas`, which hears of each change in their number."""
        self.met_all_at = time.monotonic() + redial_s
        self._listener, self._fleet, self._tell_replicas = listener, Fleet(listener.send), tell_replicas
        # Ray has shared memory of its own.
        shares = listener.address.startswith(("tcp://", "ipc://")) and os.environ.get("CKPTSYNC_SHARED_MEMORY") != "0"
        self._ring = Ring() if shares else None
        self.sender = Sender(listener.send, encoding, ring=self._ring)
        self.overview = Overview(self._fleet, listener.send)
        self.wake = listener.wake
        self._inbox: deque[Offer] = deque()
        self._stopping = False
        self._roll_calls: deque[Promise[None]] = deque()
        self._errands: deque[Callable[[], None]] = deque()
        self._bells: set[Bell] = set()
        self.lock = threading.Lock()
        self.roster: dict[str, Connected] = {}
        self.expected: list[Needs] = []  # the layouts of the replicas that `publish` would wait for
        self.highest_label = 0
        self.head: Offer | None = None
        self.in_use: set[int] = set()
        self.progress = (0, 0)
        self.complaint: str | None = None  # about the last peer whose message was ignored
        self.ended: str | None = None  # why nothing more can be published
        self._thread = threading.Thread(target=self._run, name="ckptsync-publisher", daemon=True)
        self._thread.start()

    def submit(self, offer: Offer) -> None:
        with self.lock:
            self.check_running()
            self.head = offer
            self.in_use = self.in_use | {offer.update.serial}
            self._inbox.append(offer)
        self._listener.wake()

    def until(self, condition: Callable[[], object], deadline: float) -> bool:
        """Whether the condition came true in time. Raises if the publisher has ended."""
        bell = Bell()
        try:
            self._bells.add(bell)
            while not (self.ended or condition()) and bell.wait(deadline - time.monotonic()):
                if time.monotonic() >= deadline:
                    break
        finally:
            self._bells.discard(bell)
        self.check_running()
        return bool(condition())

    def _ring_bells(self) -> None:
        for bell in self._bells.copy():
            bell.ring()

    def call_roll(self, deadline: float) -> None:
        """Takes replicas that have just died off the roster, unless this thread is busy with an update."""
        if not self._fleet.open and not self.ended:
            self._roll_calls.append(done := Promise[None]())
            self._listener.wake()
            done.wait(min(ROLL_CALL_S, deadline - time.monotonic()))

    def miss_the_absent(self) -> None:
        self._errands.append(self._fleet.miss_the_absent)

    def check_running(self) -> None:
        if self.ended:
            raise ReplicaError(self.ended)

    def stop(self) -> None:
        self._stopping = True
        self._listener.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join(STUCK_S)
            if self._thread.is_alive():
                log.error("%s", STUCK)

    def hints(self) -> list[str]:
        """Why replicas may be missing from the roster."""
        members = list(self._fleet.members.values())
        missing = [member for member in members if not member.complete and member.presence is not Presence.LEFT]
        missing.sort(key=lambda member: not member.awaited)
        hints = [f"Replica {member.name} {member.doing}" for member in missing[:3]]
        return hints + [complaint for complaint in (self.complaint, self._listener.complaint) if complaint]

    def _run(self) -> None:
        ended, checked = "The publisher is closed.", time.monotonic()
        announced = checked
        try:
            while not self._stopping:
                event = self._listener.receive(TICK_S)
                news = not event or self._dispatch(*event) or bool(self._inbox)
                while self._errands:
                    self._errands.popleft()()
                roll_calls = [self._roll_calls.popleft() for _ in range(len(self._roll_calls))]
                # A peer's last words may still be queued, so look for the lost ones in a quiet moment if one comes.
                if roll_calls or time.monotonic() - checked >= (BUSY_TICK_S if event else TICK_S):
                    checked = time.monotonic()
                    self._drop_if_lost({*self._fleet.peers, *self.sender.feeds})
                # A version that may yet be refused must not displace one that replicas are still to get.
                while self._inbox and (self._inbox[0].snapshot.done.done() or not self._fleet.open):
                    self._offer_next()
                if news or roll_calls or time.monotonic() - announced >= TICK_S:
                    announced = time.monotonic()
                    self._announce()
                self.sender.resume()
                for done in roll_calls:
                    done.set_result(None)
        except Exception as error:
            log.exception("The publisher failed")
            ended = f"The publisher failed: {describe(error)}"
        finally:
            with self.lock:
                self.ended, self.roster, self.head = ended, {}, None
            self._ring_bells()
            for update in {*self._fleet.open, *(offer.update for offer in self._inbox)}:
                _resolve(update, ReplicaError(f"Version {update.version!r} was not confirmed. {ended}"))
            self._listener.close()
            self.sender.keep_only(())
            if self._ring:
                self._ring.close()

    def _offer_next(self) -> None:
        update, snapshot, *_ = offer = self._inbox[0]
        failed = snapshot.done.done() and snapshot.done.exception()
        if not failed:
            self.sender.add(update.serial, snapshot)
            self._fleet.offer(offer)
        self._inbox.popleft()
        if failed and (verdict := update.verdict(0, {})):
            self._announce()
            _resolve(update, verdict)

    def _dispatch(self, peer: Peer, frames: Frames) -> bool:
        """Returns whether the fleet may have changed."""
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
        if isinstance(message, AgentHello | WorkerHello) and message.replica not in self._fleet.members:
            self._find_lost_replicas()  # it may be the replacement of one that has just died
        self.overview.hear(peer, message, time.monotonic())
        self._fleet.handle(peer, message)
        return True

    def _find_lost_replicas(self) -> None:
        """Asks workers only where their agent is gone, since every replica that joins has this done."""
        members = list(self._fleet.members.values())
        self._drop_if_lost([member.agent for member in members if member.agent])
        self._drop_if_lost([w.peer for member in members if not member.agent for w in member.workers.values()])

    def _drop_if_lost(self, peers: Iterable[Peer]) -> None:
        for peer in peers:
            if not self._listener.send(peer, pack(Ping())):
                self.sender.drop(peer)
                self._fleet.drop(peer)

    def _announce(self) -> None:
        if self._tell_replicas is None:
            return
        fleet, count = self._fleet, len(self.roster)
        fleet.has_met_all = time.monotonic() >= self.met_all_at
        verdicts = fleet.settle(time.monotonic())
        with self.lock:
            present = (member for member in fleet.members.values() if member.presence is Presence.PRESENT)
            self.roster = {member.name: _connected(member) for member in present}
            self.expected = [needs for member in fleet.members.values() if member.awaited for needs in member.layouts]
            self.highest_label = fleet.highest_label
            self.progress = self.sender.progress()
            self.in_use = fleet.in_use() | {offer.update.serial for offer in self._inbox}
            if not self._inbox:
                self.head = fleet.head
        self._ring_bells()
        self.sender.keep_only(self.in_use)
        if len(self.roster) != count:
            self._tell_replicas(len(self.roster))
        for update, verdict in verdicts:  # last, so that whoever wakes sees the state that goes with it
            self.sender.close(update.serial)
            self.overview.count(verdict)
            _resolve(update, verdict)


def _connected(member: Member) -> Connected:
    workers = member.workers.values()
    return Connected([w.needs for w in workers], [w.scales for w in workers], member.version, member.stamp)


def _resolve(update: Update, verdict: Report | SyncError) -> None:
    if isinstance(verdict, Report):
        update.future.set_result(verdict)
        return
    if update.stall_s is not None:  # nobody may ever look at the future
        log.error("%s", verdict)
    update.future.set_exception(verdict)
