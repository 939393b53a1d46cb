"""One attempt at bringing a worker's mirror to a version, from every rank of the trainer."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ckptsync.errors import ReplicaError, printable
from ckptsync.receive.connection import LEAD, Replies
from ckptsync.receive.mirror import Mirror
from ckptsync.transport.shared import View
from ckptsync.wire import delta
from ckptsync.wire.digests import BLANK
from ckptsync.wire.messages import Abort, Ack, Begin, End, Fetch, Frames, Patch, Piece, Pieces, Share, Staged, Traffic
from ckptsync.wire.parts import Parts, left_out

CONNECT_S = 30.0
SILENCE_S = 120.0


@dataclass
class _Intake:
    """What has come from one rank."""

    chunks: set[int] = field(default_factory=set)
    nbytes: int = 0  # written or changed
    forms: dict[int, bool] = field(default_factory=dict)  # by part: whether it comes unquantized
    answered: bool = False
    quiet_since: float | None = None

    def count(self, nbytes: int, parts: Parts) -> None:
        """Bounds the chunks, and with them the undo log. Unquantized parts take twice the bytes."""
        self.nbytes += nbytes
        if not nbytes or self.nbytes > 2 * parts.offsets[-1]:
            raise ReplicaError("A chunk is empty, or the chunks are over the limit of twice the size of the weights.")

    def check(self, piece: Piece, nbytes: int, parts: Parts) -> None:
        if piece.part >= len(parts.slices):
            raise ReplicaError(f"A chunk names part {piece.part}, but there are only {len(parts.slices)}.")
        part, unquantized = parts.slices[piece.part], self.forms.setdefault(piece.part, piece.unquantized)
        if unquantized != piece.unquantized or (unquantized and not part.scheme):
            raise ReplicaError(f"A chunk has {part.name} in the wrong form.")
        self.count(nbytes, parts)


def _check_share(parts: Parts) -> Parts:
    """Parts that overlap without end would each take memory and time."""
    offered = Counter[int]()
    for number, part in zip(parts.numbers, parts.slices, strict=True):
        offered[number] += part.value_bytes
        if offered[number] > parts.needs.slices[number].value_bytes:
            raise ReplicaError(f"The publisher offers some of {part.name} twice.")
    return parts


class Staging:
    def __init__(
        self, mirror: Mirror, begin: Begin, senders: Iterable[str], shares: dict[str, Parts], views: dict[str, View]
    ) -> None:
        """`shares` remembers each sender's parts from one attempt to the next."""
        self.attempt, self._serial, self._mirror, self._shares = begin.attempt, begin.serial, mirror, shares
        self.pending = {sender: _Intake() for sender in (LEAD, *senders)}
        self._traffic, self._views = Traffic(), views
        self._left: list[int] = []
        for sender in shares.keys() - self.pending.keys():
            del shares[sender]
        for sender in views.keys() - self.pending.keys():
            del views[sender]

    def fetch(self, sender: str) -> Replies:
        mirror, parts = self._mirror, self._shares.get(sender)
        held = b"".join(map(mirror.held, parts.numbers, parts.slices)) if parts else b""
        key, shared = parts.key if parts else b"", sender in self._views
        return [(sender, Fetch(self.attempt, self._serial, mirror.needs.key, key, held, shared))]

    def hear(self, sender: str) -> None:
        """A sign that the rank lives, though it has nothing to send yet. The transport gives one for a busy rank."""
        if intake := self.pending.get(sender):
            intake.quiet_since = None

    def handle(self, sender: str, message: Share | Pieces | Patch | End, payload: Frames) -> Replies:
        intake = self.pending[sender]
        intake.answered, intake.quiet_since = True, None
        if isinstance(message, Share):
            if intake.chunks:
                return []
            self._shares[sender] = _check_share(Parts(self._mirror.needs, message.parts))
            return self.fetch(sender)
        if (parts := self._shares.get(sender)) is None:
            raise ReplicaError("The publisher sent weights before it said which.")
        if isinstance(message, End):
            self._mirror.verify(parts, message.target)
            self._traffic += message.traffic
            self._left += [parts.numbers[at] for at in message.left if at < len(parts.numbers)]
            del self.pending[sender]
            return [] if self.pending else [(LEAD, Staged(self.attempt, self._traffic, self._kept()))]
        if message.chunk not in intake.chunks:
            intake.chunks.add(message.chunk)
            if isinstance(message, Patch):
                intake.count(message.count, parts)
                self._mirror.patch(parts, delta.decode(payload, message.first, message.count, parts.offsets[-1]))
            else:
                view = self._views.get(sender)
                if message.spans and not view:
                    raise ReplicaError("The shared memory of a trainer's rank is gone, so that rank has ended.")
                frames = view.frames(message.spans) if view and message.spans else payload
                if not 0 < len(frames) == len(message.pieces):
                    raise ReplicaError(f"A chunk lists {len(message.pieces)} pieces, but has {len(frames)}.")
                for piece, frame in zip(message.pieces, frames, strict=True):
                    intake.check(piece, len(frame), parts)
                    self._mirror.write(parts, piece, np.frombuffer(frame, np.uint8))
            self._mirror.digest_finished()
        return [(sender, Ack(self.attempt, message.chunk))]

    def _kept(self) -> dict[int, bytes]:
        mirror, kept = self._mirror, {}
        for number in (*left_out(mirror.needs, self._shares.values()), *self._left):
            piece = mirror.needs.slices[number]
            kept[number] = mirror.held(number, piece)
            if kept[number] == BLANK and not piece.optional:
                raise ReplicaError(
                    f"It holds no real {piece.name}, and this partial update has none. Publish the whole model."
                )
        return kept

    def check_progress(self, now: float) -> None:
        """The lead has a deadline of its own, and its loss is noticed. The other ranks are watched here."""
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
        return [(sender, Abort(self.attempt)) for sender in self.pending]
