"""The chunks that bring one worker's parts from what it holds to a snapshot."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from ckptsync.publish.entry import RELEASED, Entry
from ckptsync.publish.snapshot import Snapshot
from ckptsync.transport.base import Payload
from ckptsync.wire import delta
from ckptsync.wire.digests import combine
from ckptsync.wire.messages import Message, Patch, Piece, Pieces
from ckptsync.wire.parts import Parts
from ckptsync.wire.slices import Slice

Encoding = Literal["auto", "delta", "fp8", "bf16"]
Cut = tuple[Piece, np.ndarray, delta.Changes | None]

CHUNK_BYTES = 8 << 20
PATCH_REACH = 32  # a patch spans at most this many chunks of weights, so that sending overlaps diffing
DENSE = 0.25  # past this share of changed bytes, a patch saves too little to pay for making it


class Chunk(NamedTuple):
    header: Callable[[int, int], Message]  # of (attempt, chunk number)
    payload: Payload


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
        self._offsets, self._held, self._encoding, self._chunk_bytes = parts.offsets, held, encoding, chunk_bytes
        entries = [snapshot.entries[part] for part in parts.slices]
        self.target = combine(entry.digest for entry in entries)
        # The bytes are taken hold of now, since the next version may release them.
        self._differing: list[tuple[int, Entry, np.ndarray | None]] = []
        self.lost = False
        for number, (part, entry, old) in enumerate(zip(parts.slices, entries, held, strict=True)):
            if entry.digest != old and not self.lost:
                if new := snapshot.history.restored(part, entry):
                    self._differing.append((number, new, _bytes_of(part, old, bases)))
                self.lost = new is None
        self.size = sum(len(new.data) for _, new, _ in self._differing)
        self.patched = self.whole = 0  # bytes of weights that each encoding has carried so far
        self._made: list[Chunk] = []
        # Through a proxy, because a reference cycle would keep an abandoned version alive.
        self._rest = _chunks(Transfer._cuts(weakref.proxy(self)), chunk_bytes)

    def chunk(self, number: int) -> Chunk | None:
        """None past the last."""
        while number >= len(self._made):
            if (chunk := next(self._rest, None)) is None:
                return None
            self._made.append(chunk)
        return self._made[number]

    def _cuts(self) -> Iterator[Cut]:
        """The parts that differ, cut to at most a chunk each, with their changes where a patch is cheaper."""
        as_delta = self._encoding in ("auto", "delta")
        for number, new, old in self._differing:
            known = new.changes_since(self._held[number]) if as_delta else None
            for offset in range(0, len(new.data), self._chunk_bytes):
                data = new.data[offset : offset + self._chunk_bytes]
                changes = self._changes(self._offsets[number], offset, data, known, old) if as_delta else None
                self.patched += len(data) if changes else 0
                self.whole += 0 if changes else len(data)
                yield Piece(number, offset, new.unquantized), data, changes
        self._differing = []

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


def _chunks(cuts: Iterator[Cut], chunk_bytes: int) -> Iterator[Chunk]:
    """Batches small tensors: compressed one by one, their patches would take twice the bytes."""
    pieces: dict[Piece, np.ndarray] = {}
    patches: list[delta.Changes] = []
    piece_bytes = changed = 0
    reach = min(PATCH_REACH * chunk_bytes, delta.MAX_GAP)
    most = chunk_bytes // 16  # changes: making a patch takes about 40 bytes for each
    for piece, part, changes in cuts:
        if changes is None:
            if piece_bytes + len(part) > chunk_bytes:
                yield _pieces_chunk(pieces)
                pieces, piece_bytes = {}, 0
            pieces[piece] = part
            piece_bytes += len(part)
        elif len(positions := changes[0]):
            if patches and (changed + len(positions) > most or positions[-1] - patches[0][0][0] > reach):
                yield _patch_chunk(patches)
                patches, changed = [], 0
            patches.append(changes)
            changed += len(positions)
    if pieces:
        yield _pieces_chunk(pieces)
    if patches:
        yield _patch_chunk(patches)


def _pieces_chunk(pieces: dict[Piece, np.ndarray]) -> Chunk:
    return Chunk(partial(Pieces, pieces=list(pieces)), Payload(list(pieces.values())))


def _patch_chunk(patches: list[delta.Changes]) -> Chunk:
    positions, differences = (np.concatenate(column) for column in zip(*patches, strict=True))
    header = partial(Patch, first=int(positions[0]), count=len(positions))
    return Chunk(header, Payload(delta.encode((positions, differences))))
