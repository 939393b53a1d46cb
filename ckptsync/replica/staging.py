"""One attempt at bringing a worker's mirror to a version, from every rank of the trainer."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ckptsync.errors import ReplicaError, printable
from ckptsync.replica.connection import LEAD, Replies
from ckptsync.replica.mirror import Mirror
from ckptsync.transport.messages import (
    Abort,
    Ack,
    Begin,
    Changes,
    Describe,
    End,
    Fetch,
    Frames,
    Relist,
    Staged,
    Traffic,
    Whole,
)
from ckptsync.transport.shared import RingReader
from ckptsync.weights.parts import Parts

CONNECT_S = 30.0
SILENCE_S = 120.0

FromSender = Describe | Relist | Whole | Changes | End


@dataclass
class _Intake:
    """What has come from one rank."""

    chunks: set[int] = field(default_factory=set)
    nbytes: int = 0
    answered: bool = False
    misfit: bool = False
    quiet_since: float | None = None

    def count(self, nbytes: int, parts: Parts) -> None:
        """Counts a chunk's bytes, and raises if there are too many. That bounds the undo log."""
        self.nbytes += nbytes
        if not nbytes or self.nbytes > 3 * parts.nbytes + 128 * len(parts.slices):
            raise ReplicaError("A chunk is empty, or the chunks are over the limit of thrice the size of the weights.")


def _among(numbers: list[int], parts: Parts) -> np.ndarray:
    which = np.array(numbers, np.int64)
    if len(which) and (which[-1] >= len(parts.slices) or (np.diff(which) <= 0).any()):
        raise ReplicaError(f"A message names a part twice, or one beyond the {len(parts.slices)} that there are.")
    return which


class Staging:
    """Fetches from each rank, and checks what comes. `shares` keeps each rank's parts from one attempt to the next."""

    def __init__(
        self,
        mirror: Mirror,
        begin: Begin,
        senders: Iterable[str],
        shares: dict[str, Parts],
        rings: dict[str, RingReader],
    ) -> None:
        self.attempt, self._serial, self._mirror, self._shares = begin.attempt, begin.serial, mirror, shares
        self.pending = {sender: _Intake() for sender in (LEAD, *senders)}
        self._traffic, self._rings = Traffic(), rings
        for sender in shares.keys() - self.pending.keys():
            del shares[sender]
        for sender in rings.keys() - self.pending.keys():
            del rings[sender]

    def fetch(self, sender: str, describe: bool = False) -> Replies:
        layout, parts = self._mirror.layout, self._shares.get(sender)
        key, held = (parts.key, self._mirror.held(parts)) if parts else (b"", b"")
        described, shared = layout if describe else None, sender in self._rings
        return [(sender, Fetch(self.attempt, self._serial, layout.key, key, held, shared, described))]

    def hear(self, sender: str) -> None:
        """Notes that a rank lives, though it has nothing to send yet. The transport says so for a busy rank."""
        if intake := self.pending.get(sender):
            intake.quiet_since = None

    def handle(self, sender: str, message: FromSender, payload: Frames) -> Replies:
        intake, mirror = self.pending[sender], self._mirror
        intake.answered, intake.quiet_since = True, None
        if isinstance(message, Describe | Relist):
            if intake.chunks:
                return []
            if isinstance(message, Relist):
                self._shares[sender] = Parts(mirror.layout, message.parts)
            return self.fetch(sender, isinstance(message, Describe))
        if (parts := self._shares.get(sender)) is None:
            raise ReplicaError("The publisher sent weights before it said which.")
        if isinstance(message, End):
            mirror.verify(parts, message.target, _among(message.absent, parts))
            self._traffic += message.traffic
            del self.pending[sender]
            if self.pending:
                return []
            return [(LEAD, Staged(self.attempt, self._traffic, mirror.finish(self._shares.values())))]
        if message.chunk not in intake.chunks:
            intake.chunks.add(message.chunk)
            which, data = _among(message.parts, parts), self._data(sender, message, payload)
            intake.count(len(data), parts)
            if isinstance(message, Whole):
                mirror.write(parts, which, data)
            elif len(message.sizes) == len(which) and sum(message.sizes) == len(data):
                intake.misfit = True  # unless this returns
                mirror.patch(parts, which, data, np.cumsum(message.sizes), message.replaced)
                intake.misfit = False
            else:
                raise ReplicaError("A chunk does not match its header.")
        return [(sender, Ack(self.attempt, message.chunk))]

    def _data(self, sender: str, message: Whole | Changes, payload: Frames) -> np.ndarray:
        if isinstance(message, Whole) and message.span:
            if (ring := self._rings.get(sender)) is None:
                raise ReplicaError("The shared memory of a trainer's rank is gone, so that rank has ended.")
            return ring.read(*message.span)
        if len(payload) != 1:
            raise ReplicaError(f"A chunk has {len(payload)} frames, and not one.")
        return np.frombuffer(payload[0], np.uint8)

    def check_progress(self, now: float) -> None:
        """Raises if a rank but the lead has long been silent. The lead has a deadline, and its loss is noticed."""
        for sender, intake in self.pending.items():
            if intake.quiet_since is None:
                intake.quiet_since = now
            limit = SILENCE_S if intake.answered else CONNECT_S
            if sender != LEAD and now - intake.quiet_since > limit:
                raise ReplicaError(
                    f"The trainer's rank at {printable(sender)} sent nothing for {limit:g} s. Check that it runs, and "
                    "that replicas can reach every rank's host (CKPTSYNC_HOST chooses the address that a rank uses)."
                )

    def abort(self) -> Replies:
        return [(sender, Abort(self.attempt, intake.misfit)) for sender, intake in self.pending.items()]
