"""The thread that connects a `Fleet` to a transport and a clock."""

import logging
import threading
import time
from collections import deque
from typing import NamedTuple

from ckptsync.errors import ReplicaError, SyncError, describe, printable
from ckptsync.publish.fleet import Fleet, Offer
from ckptsync.publish.update import Report, Update
from ckptsync.transport import Listener
from ckptsync.transport.base import Frames, Payload, Peer
from ckptsync.wire.messages import Ping, Version, Welcome, pack, unpack
from ckptsync.wire.slices import Needs

TICK_S = 0.1  # how often deadlines are checked and lost peers are found
BUSY_TICK_S = 2.0
ROLL_CALL_S = 1.0

log = logging.getLogger("ckptsync")


class Connected(NamedTuple):
    workers: list[Needs]
    version: Version | None


class Hub:
    """Other threads read `roster`, `head` and `progress`, and wait on `changed` for them."""

    def __init__(self, listener: Listener) -> None:
        self._listener, self._fleet = listener, Fleet(lambda peer, f: listener.send(peer, f[0], Payload(f[1:])))
        self._inbox: deque[Offer] = deque()
        self._stopping = False
        self._roll_calls: deque[threading.Event] = deque()
        self.changed = threading.Condition()
        self.roster: dict[str, Connected] = {}
        self.head: Offer | None = None
        self.progress = (0, 0)
        self.complaint: str | None = None  # why the last peer that was turned away was
        self.ended: str | None = None  # why nothing more can be published
        self._thread = threading.Thread(target=self._run, name="ckptsync-publisher", daemon=True)
        self._thread.start()

    def submit(self, offer: Offer) -> None:
        with self.changed:
            self.check_running()
            self.head = offer
            self._inbox.append(offer)
        if pending := offer.snapshot.pending:
            pending.add_done_callback(lambda _: self._listener.wake())
        self._listener.wake()

    def call_roll(self) -> None:
        """Takes replicas that have just died off the roster, unless this thread is busy with an update."""
        if not self._fleet.open and not self.ended:
            self._roll_calls.append(done := threading.Event())
            self._listener.wake()
            done.wait(ROLL_CALL_S)

    def check_running(self) -> None:
        if self.ended:
            raise ReplicaError(self.ended)

    def stop(self) -> None:
        self._stopping = True
        self._listener.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        ended, checked = "The publisher is closed.", time.monotonic()
        try:
            while not self._stopping:
                if event := self._listener.receive(TICK_S):
                    self._dispatch(*event)
                roll_calls = [self._roll_calls.popleft() for _ in range(len(self._roll_calls))]
                # A peer's last words may still be queued, so look for the lost ones in a quiet moment if one comes.
                if roll_calls or time.monotonic() - checked >= (BUSY_TICK_S if event else TICK_S):
                    checked = time.monotonic()
                    self._find_lost_peers()
                while self._inbox and self._inbox[0].snapshot.is_settled():
                    self._offer_next()
                self._announce()
                for done in roll_calls:
                    done.set()
        except Exception as error:
            log.exception("The publisher failed")
            ended = f"The publisher failed: {describe(error)}"
        finally:
            with self.changed:
                self.ended, self.roster, self.head = ended, {}, None
                self.changed.notify_all()
            self._listener.close()
            for update in {*self._fleet.open, *(offer.update for offer in self._inbox)}:
                _resolve(update, ReplicaError(f"Version {update.version!r} was not confirmed. {ended}"))

    def _offer_next(self) -> None:
        update, snapshot = self._inbox[0]
        if (failure := snapshot.failure()) is None:
            self._fleet.offer(update, snapshot)
        self._inbox.popleft()
        if failure:
            self._announce()
            message = f"Version {update.version!r} was not sent, because reading it from the GPU failed: "
            _resolve(update, ReplicaError(f"{message}{describe(failure)}"))

    def _dispatch(self, peer: Peer, frames: Frames) -> None:
        if not frames:
            self._listener.send(peer, *pack(Welcome()))
            return
        try:
            message, _ = unpack(frames)
        except SyncError as error:
            if self.complaint != (complaint := printable(str(error))):
                self.complaint = complaint
                log.error("Ignoring a peer. %s", complaint)
            return
        self._fleet.handle(peer, message)

    def _find_lost_peers(self) -> None:
        for peer in list(self._fleet.peers):
            if not self._listener.send(peer, *pack(Ping())):
                self._fleet.drop(peer)

    def _announce(self) -> None:
        fleet = self._fleet
        verdicts = fleet.settle(time.monotonic())
        with self.changed:
            members = (member for member in fleet.members.values() if member.complete)
            self.roster = {m.name: Connected([w.needs for w in m.workers.values()], m.version) for m in members}
            self.progress = fleet.progress()
            if not self._inbox:
                self.head = fleet.head
            self.changed.notify_all()
        for update, verdict in verdicts:  # last, so that whoever wakes sees the state that goes with it
            _resolve(update, verdict)


def _resolve(update: Update, verdict: Report | SyncError) -> None:
    if isinstance(verdict, Report):
        update.future.set_result(verdict)
        return
    if update.stall_s is not None:  # nobody may ever look at the future
        log.error("%s", verdict)
    update.future.set_exception(verdict)
