"""Staging in one worker: it follows the publisher's attempts, and brings the mirror to each version."""

import logging
import resource
import threading
from collections.abc import Callable
from functools import partial

from ckptsync.errors import DeadlineError, ReplicaError, SyncError, describe, printable
from ckptsync.replica.connection import LEAD, Replies, Stop, converse
from ckptsync.replica.mirror import Mirror
from ckptsync.replica.staging import FromSender, Staging
from ckptsync.transport import Endpoint
from ckptsync.transport.messages import (
    Abort,
    Begin,
    Changes,
    Describe,
    End,
    Failed,
    Frames,
    Gone,
    Message,
    Ping,
    Refused,
    Relist,
    Staged,
    Welcome,
    Whole,
    WorkerHello,
)
from ckptsync.transport.shared import Door, RingReader
from ckptsync.transport.siblings import reachable
from ckptsync.weights.parts import Parts

log = logging.getLogger("ckptsync")

COMMIT_S = 300.0  # for a commit to end, once the lead has moved on
SPARE_DESCRIPTORS = 256  # for all else in the worker's process


def _dialable(lead: Endpoint, addresses: tuple[str, ...]) -> frozenset[str]:
    senders = frozenset(reachable(lead, addresses))
    if lead.address in senders:
        raise ReplicaError("The publisher names its own address as another rank's.")
    allowed, needed = resource.getrlimit(resource.RLIMIT_NOFILE)[0], 2 * len(senders) + SPARE_DESCRIPTORS
    if senders and not lead.is_ray and allowed < needed:
        raise ReplicaError(
            f"Dialling {len(senders) + 1} trainer ranks is over this worker's limit of {allowed} open files. "
            f"Start the replica after `ulimit -n {needed}`."
        )
    return senders


class Receiver:
    """Stages updates, on a thread of its own. Another may `claim` what is staged, and then `accept` or `drop` it."""

    def __init__(self, mirror: Mirror, rank: int = 0, endpoint: Endpoint | None = None) -> None:
        """`endpoint` is for a caller that passes on the messages itself."""
        self._mirror, self._rank, self._replica = mirror, rank, ""
        self._network: tuple[threading.Thread, Stop] | None = None
        self._endpoint = endpoint
        self.senders: frozenset[str] = frozenset()
        self._shares: dict[str, Parts] = {}
        self._rings: dict[str, RingReader] = {}

        self._turn = threading.Condition()  # to use the mirror
        self._staging: Staging | None = None
        self._committing = False  # what is staged has been claimed

    def connect(self, endpoint: Endpoint, replica: str) -> None:
        self._replica, self._endpoint, self.senders = replica, endpoint, frozenset()
        stop = Stop()
        run = partial(converse, endpoint, self, stop)
        self._network = threading.Thread(target=run, name="ckptsync-receiver", daemon=True), stop
        self._network[0].start()

    def disconnect(self) -> None:
        if self._network:
            (thread, stop), self._network = self._network, None
            stop.set()
            self.drop()
            thread.join()
            with self._turn:
                self._reset()

    def claim(self, attempt: int) -> None:
        """Keeps the mirror at the staged version, whatever the publisher says next."""
        with self._turn:
            if self._committing or not self._is_staged(attempt):
                raise ReplicaError("The staged update was dropped when the connection broke. Publish again.")
            self._committing = True
        if not self._mirror.will_be_complete:
            raise ReplicaError("Its copy of the weights was found damaged during this sync. Publish again.")

    def _is_staged(self, attempt: int) -> bool:
        return self._staging is not None and self._staging.attempt == attempt and not self._staging.pending

    def accept(self) -> None:
        """Makes the claimed version the base of the next update."""
        with self._turn:
            self._mirror.accept()
            self._reset()

    def drop(self) -> None:
        """Takes back the claimed version, if there is one."""
        with self._turn:
            if self._committing:
                self._reset()

    def handle(self, sender: str, message: Message, payload: Frames) -> Replies:
        if isinstance(message, Refused):
            log.error("The publisher does not admit worker %d. %s", self._rank, printable(message.reason))
        if isinstance(message, Welcome):
            self._rings.pop(sender, None)
            if message.door and (ring := RingReader.open(Door(*message.door))):
                self._rings[sender] = ring
        with self._turn:
            if sender == LEAD and isinstance(message, Welcome | Begin):
                if not self._turn.wait_for(lambda: not self._committing, COMMIT_S):
                    raise DeadlineError(f"Worker {self._rank} has been in an earlier commit for {COMMIT_S:g} s.")
                return self._start_over() if isinstance(message, Welcome) else self._reset() + self._begin(message)
            if (staging := self._staging) is None or self._committing:
                return []
            if isinstance(message, Welcome) and sender in staging.pending:  # a rank is connected, or connected anew
                return self._start_over() if staging.pending[sender].chunks else staging.fetch(sender)
            if isinstance(message, Ping):
                staging.hear(sender)
            if getattr(message, "attempt", None) != staging.attempt:
                return []
            match message:
                case Abort() if sender == LEAD:
                    return self._reset()
                case Gone() | Failed() if sender in staging.pending:
                    if isinstance(message, Failed):
                        log.error("Worker %d did not get an update. %s", self._rank, printable(message.reason))
                    return [*self._reset(), (LEAD, message)]
                case Describe() | Relist() | Whole() | Changes() | End() if sender in staging.pending:
                    return self._guarded(staging.attempt, partial(self._stage, staging, sender, message, payload))
            return []

    def _stage(self, staging: Staging, sender: str, message: FromSender, payload: Frames) -> Replies:
        replies = staging.handle(sender, message, payload)
        if any(isinstance(reply, Staged) for _, reply in replies):
            self._staged()
        return replies

    def _begun(self) -> None:
        """A hook for subclasses, called when an update is on its way."""

    def _staged(self) -> None:
        """A hook for subclasses, called when all of an update has come."""

    def idle(self, now: float) -> Replies:
        with self._turn:
            staging = self._staging
            return self._guarded(staging.attempt, partial(staging.check_progress, now)) if staging else []

    def _begin(self, begin: Begin) -> Replies:
        def fetch() -> Replies:
            self.senders = _dialable(self._endpoint, begin.senders) if self._endpoint else frozenset(begin.senders)
            self._staging = staging = Staging(self._mirror, begin, self.senders, self._shares, self._rings)
            replies = [reply for sender in staging.pending for reply in staging.fetch(sender)]
            self._begun()
            return replies

        return self._guarded(begin.attempt, fetch)

    def _guarded(self, attempt: int, work: Callable[[], Replies | None]) -> Replies:
        """Runs a part of an attempt. After an error it takes back what was staged, and tells the lead."""
        try:
            return work() or []
        except Exception as error:
            reason = self._explain(error)
            log.error("Worker %d refused an update, and keeps what it has. %s", self._rank, printable(reason))
            return [*self._reset(), (LEAD, Failed(attempt, reason))]

    def _start_over(self) -> Replies:
        """Takes back what was staged and says hello, which makes the lead begin a new attempt."""
        replies = self._reset()
        return [*replies, (LEAD, WorkerHello(self._replica, self._rank, self._mirror.layout, self._mirror.scales()))]

    def _reset(self) -> Replies:
        """Takes back what was staged. Returns the messages that stop the ranks that are still sending."""
        self._mirror.roll_back()
        staging, self._staging = self._staging, None
        self._committing = False
        self._turn.notify_all()
        return staging.abort() if staging else []

    def _explain(self, error: Exception) -> str:
        if not isinstance(error, SyncError):
            log.error("Worker %d failed in a sync", self._rank, exc_info=error)
        return describe(error)
