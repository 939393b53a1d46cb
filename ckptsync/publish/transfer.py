"""The chunks that bring one worker from what it holds to a snapshot."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from ckptsync.errors import ReplicaError
from ckptsync.publish.entry import Entry
from ckptsync.publish.snapshot import Snapshot
from ckptsync.wire import delta
from ckptsync.wire.digests import BLANK
from ckptsync.wire.messages import Frames, Message, Patch, Piece, Pieces
from ckptsync.wire.slices import Needs, Slice

Encoding = Literal["auto", "delta", "fp8", "bf16"]
Part = tuple[Piece, np.ndarray, delta.Changes | None]

CHUNK_BYTES = 8 << 20
PATCH_REACH = 32  # a patch spans at most this many chunks of weights, so that sending overlaps diffing
DENSE = 0.25  # past this share of changed bytes, a patch saves too little to pay for making it


class Chunk(NamedTuple):
    header: Callable[[int, int], Message]  # of (attempt, chunk number)
    payload: Frames


class Transfer:
    """Makes each chunk when the first worker is ready for it. Workers in the same state share one."""

    def __init__(
        self,
        needs: Needs,
        held: list[bytes],
        base: Snapshot | None,
        snapshot: Snapshot,
        encoding: Encoding,
        chunk_bytes: int = CHUNK_BYTES,
    ) -> None:
        self._needs, self._held, self._base, self._snapshot = needs, held, base, snapshot
        self._encoding, self._chunk_bytes = encoding, chunk_bytes
        entries = [snapshot.entries.get(piece) for piece in needs.slices]
        self.target = [entry.digest if entry else old for entry, old in zip(entries, held, strict=True)]
        for piece, entry, old in zip(needs.slices, entries, held, strict=True):
            if entry is None and piece.role != "kv_scale":
                _check_left_out(piece, old, snapshot)
        differing = zip(entries, self.target, held, strict=True)
        self.size = sum(len(entry.data) for entry, new, old in differing if entry and new != old)
        self.covered: Counter[str] = Counter()  # bytes of weights that each encoding has carried so far
        self._made: list[Chunk] = []
        # Through a proxy, because a reference cycle would keep an abandoned snapshot alive.
        self._rest = _chunks(Transfer._parts(weakref.proxy(self)), chunk_bytes)

    def chunk(self, number: int) -> Chunk | None:
        """None past the last."""
        while number >= len(self._made):
            if (chunk := next(self._rest, None)) is None:
                return None
            self._made.append(chunk)
        return self._made[number]

    def _parts(self) -> Iterator[Part]:
        """The slices that differ, cut to at most a chunk each, with their changes where a patch is cheaper."""
        for number, piece in enumerate(self._needs.slices):
            if self.target[number] == self._held[number]:
                continue
            new = self._snapshot.entries[piece]
            for offset in range(0, len(new.data), self._chunk_bytes):
                part = new.data[offset : offset + self._chunk_bytes]
                changes = self._changes(number, new, offset, part) if self._encoding in ("auto", "delta") else None
                self.covered["delta" if changes else "whole"] += len(part)
                yield Piece(number, offset, new.unquantized), part, changes

    def _changes(self, number: int, new: Entry, offset: int, part: np.ndarray) -> delta.Changes | None:
        """None if the publisher lacks what the worker holds, or if too much has changed."""
        held, origin = self._held[number], self._needs.offsets[number]
        limit = len(part) if self._encoding == "delta" else int(len(part) * DENSE)
        if new.changes and new.parent == held:
            positions, differences = new.changes
            start, stop = np.searchsorted(positions, [offset, offset + len(part)])
            return (origin + positions[start:stop], differences[start:stop]) if stop - start <= limit else None
        old = self._base.entries.get(self._needs.slices[number]) if self._base else None
        if old is None or old.digest != held or old.unquantized:
            return None
        return delta.find_changes(old.data[offset : offset + len(part)], part, origin + offset, limit)


def _chunks(parts: Iterator[Part], chunk_bytes: int) -> Iterator[Chunk]:
    """Batches small tensors: compressed one by one, their patches would take twice the bytes."""
    pieces: dict[Piece, np.ndarray] = {}
    patches: list[delta.Changes] = []
    piece_bytes = changed = 0
    reach = min(PATCH_REACH * chunk_bytes, delta.MAX_GAP)
    for piece, part, changes in parts:
        if changes is None:
            if piece_bytes + len(part) > chunk_bytes:
                yield _pieces_chunk(pieces)
                pieces, piece_bytes = {}, 0
            pieces[piece] = part
            piece_bytes += len(part)
        elif len(positions := changes[0]):
            if patches and (changed + len(positions) > chunk_bytes or positions[-1] - patches[0][0][0] > reach):
                yield _patch_chunk(patches)
                patches, changed = [], 0
            patches.append(changes)
            changed += len(positions)
    if pieces:
        yield _pieces_chunk(pieces)
    if patches:
        yield _patch_chunk(patches)


def _check_left_out(piece: Slice, held: bytes, snapshot: Snapshot) -> None:
    if held == BLANK:
        problem = f"It holds no real {piece.name}"
    elif snapshot.assumed.setdefault(piece, held) != held:
        problem = f"Its {piece.name} differs from another replica's"
    else:
        return
    raise ReplicaError(f"{problem}, and this partial update has none. Publish the whole model.")


def _pieces_chunk(pieces: dict[Piece, np.ndarray]) -> Chunk:
    return Chunk(partial(Pieces, pieces=list(pieces)), list(pieces.values()))


def _patch_chunk(patches: list[delta.Changes]) -> Chunk:
    positions, differences = (np.concatenate(column) for column in zip(*patches, strict=True))
    return Chunk(partial(Patch, first=int(positions[0]), count=len(positions)), delta.encode((positions, differences)))
