"""The chunks that bring one worker's parts from what it holds to a snapshot."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from ckptsync.errors import ReplicaError
from ckptsync.publish.entry import RELEASED, Entry
from ckptsync.publish.snapshot import Snapshot
from ckptsync.transport.base import Payload
from ckptsync.wire import delta, limits
from ckptsync.wire.digests import combine
from ckptsync.wire.messages import Message, Patch, Piece, Pieces
from ckptsync.wire.parts import Parts
from ckptsync.wire.slices import Slice

Encoding = Literal["auto", "delta", "fp8", "bf16"]
Cut = tuple[Piece, np.ndarray, delta.Changes | None]

CHUNK_BYTES = 8 << 20
PATCH_REACH = 4  # a patch stands for about this many chunks of weights, so that sending overlaps diffing
DENSE = 0.25  # past this share of changed bytes, a patch saves too little to pay for making it


class Chunk(NamedTuple):
    header: Callable[..., Message]  # of (attempt, chunk number)
    payload: Payload
    is_plain: bool = False


class Transfer:
    """Makes each chunk when the first worker is ready for it. Workers in the same state share one."""

    def __init__(
        self,
        parts: Parts,
        held: list[bytes],
        bases: Sequence[Snapshot],
        snapshot: Snapshot,
        encoding: Encoding,
        chunk_bytes: int = CHUNK_BYTES,
    ) -> None:
        self._parts, self._held, self._encoding, self._chunk_bytes = parts, held, encoding, chunk_bytes
        self._source: tuple[Snapshot, Sequence[Snapshot]] | None = snapshot, bases
        self._seen, self._digests = 0, list(held)  # a kv scale that was never given stays as it is
        self._differing: deque[tuple[int, Entry, np.ndarray | None]] = deque()
        self.target: bytes | None = None  # once the snapshot is done
        self.left: list[int] = []  # the parts that the source turned out not to have
        self.lost = False
        self.size = self.patched = self.whole = 0  # bytes of weights: in all, and carried by each encoding so far
        self._made: list[Chunk] = []
        # Through a proxy, because a reference cycle would keep an abandoned version alive.
        self._rest = _chunks(Transfer._cuts(weakref.proxy(self)), chunk_bytes)

    def catch_up(self) -> None:
        """Takes hold of the snapshot's new entries, since the next version may release their bytes."""
        if self._source is None or self.lost:
            return
        snapshot, bases = self._source
        if (done := snapshot.done.done()) and (failure := snapshot.done.exception()):
            raise ReplicaError(str(failure))
        if reason := snapshot.unfit.get(self._parts.needs.key):
            raise ReplicaError(reason)
        made = snapshot.made[self._seen :]
        self._seen += len(made)
        for part in made:
            for number in self._parts.places.get(part, ()):
                if (entry := snapshot.entries[part]).digest == self._held[number]:
                    continue
                if (new := snapshot.history.restored(part, entry)) is None:
                    self.lost = True
                    return
                self._differing.append((number, new, _bytes_of(part, self._held[number], bases)))
                self._digests[number] = new.digest
                self.size += len(new.data)
        if done:
            self.left = [number for number, part in enumerate(self._parts.slices) if part not in snapshot.entries]
            if not all(self._parts.slices[number].optional for number in self.left):
                raise ReplicaError("the version lacks some of this worker's weights.")
            self.target, self._source = combine(self._digests), None

    def chunk(self, number: int) -> Chunk | None:
        """None if there is none yet, or none left once there is a `target`."""
        while number >= len(self._made):
            if (chunk := next(self._rest, None)) is None:
                return None
            self._made.append(chunk)
        return self._made[number]

    def _cuts(self) -> Iterator[Cut | None]:
        """The parts that differ, cut to at most a chunk each, with their changes where a patch is cheaper."""
        parts = self._parts
        while self._differing or self.target is None:
            if not self._differing:
                yield None
                continue
            number, new, old = self._differing.popleft()
            as_delta = self._encoding in ("auto", "delta")
            origin, known = parts.offsets[number], new.changes_since(self._held[number]) if as_delta else None
            # A worker gathers the pieces of anything less than a slice before it writes them, so none may be a patch.
            if as_delta and parts.slices[number] is not parts.needs.slices[parts.numbers[number]]:
                if changes := self._changes(origin, 0, new.data, known, old):
                    self.patched += len(new.data)
                    yield Piece(number, 0, False), new.data, changes
                    continue
                as_delta = False
            for offset in range(0, len(new.data), self._chunk_bytes):
                data = new.data[offset : offset + self._chunk_bytes]
                changes = self._changes(origin, offset, data, known, old) if as_delta else None
                self.patched += len(data) if changes else 0
                self.whole += 0 if changes else len(data)
                yield Piece(number, offset, new.unquantized), data, changes

    def _changes(
        self, origin: int, offset: int, data: np.ndarray, known: delta.Changes | None, old: np.ndarray | None
    ) -> delta.Changes | None:
        """None if the publisher lacks what the worker holds, or if too much has changed."""
        limit = len(data) if self._encoding == "delta" else int(len(data) * DENSE)
        if known:
            positions, differences = known
            start, stop = np.searchsorted(positions, [offset, offset + len(data)])
            return (origin + positions[start:stop], differences[start:stop]) if stop - start <= limit else None
        return (
            None if old is None else delta.find_changes(old[offset : offset + len(data)], data, origin + offset, limit)
        )


def _bytes_of(part: Slice, digest: bytes, snapshots: Sequence[Snapshot]) -> np.ndarray | None:
    for snapshot in snapshots:
        entry = snapshot.entries.get(part)
        if entry and entry.digest == digest and not entry.unquantized and (data := entry.data) is not RELEASED:
            return data
    return None


def _chunks(cuts: Iterator[Cut | None], chunk_bytes: int) -> Iterator[Chunk | None]:
    """Batches small tensors: compressed one by one, their patches would take twice the bytes."""
    pieces: dict[Piece, np.ndarray] = {}
    patches: list[delta.Changes] = []
    piece_bytes = changed = covered = 0
    most = chunk_bytes // 16  # changes: making a patch takes about 40 bytes for each
    for cut in cuts:
        if cut is None:
            yield None
            continue
        piece, data, changes = cut
        if changes is None:
            if piece_bytes + len(data) > chunk_bytes or len(pieces) == limits.FRAMES.most:
                yield _pieces_chunk(pieces)
                pieces, piece_bytes = {}, 0
            pieces[piece] = data
            piece_bytes += len(data)
        elif len(changes[0]):
            patches.append(changes)
            changed, covered = changed + len(changes[0]), covered + len(data)
            if changed >= most or covered >= PATCH_REACH * chunk_bytes:
                yield from _patch_chunks(patches)
                patches, changed, covered = [], 0, 0
    if pieces:
        yield _pieces_chunk(pieces)
    if patches:
        yield from _patch_chunks(patches)


def _pieces_chunk(pieces: dict[Piece, np.ndarray]) -> Chunk:
    return Chunk(partial(Pieces, pieces=list(pieces)), Payload(list(pieces.values())), is_plain=True)


def _patch_chunks(patches: list[delta.Changes]) -> Iterator[Chunk]:
    """One, unless the source's order has brought together tensors that lie far apart, or there are too many."""
    patches.sort(key=lambda changes: changes[0][0])
    positions, differences = (np.concatenate(column) for column in zip(*patches, strict=True))
    breaks = np.flatnonzero(np.diff(positions) > delta.MAX_GAP) + 1
    breaks = np.union1d(breaks, np.arange(0, len(positions), limits.CHANGES.most)[1:])
    for changes in zip(np.split(positions, breaks), np.split(differences, breaks), strict=True):
        yield Chunk(partial(Patch, first=int(changes[0][0]), count=len(changes[0])), Payload(delta.encode(changes)))
