"""Stored tiles that a worker cannot take as they are: they reach past its slice, or have another name or dtype there.

Digests are stored for whole tiles. So these are kept and checked beside the mirror, and the parts are made of them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ckptsync.errors import ReplicaError
from ckptsync.formats.checks import is_finite
from ckptsync.replica.needed_tiles import NeededTiles
from ckptsync.store.selection import Selection
from ckptsync.weights import delta, digest
from ckptsync.weights.boxes import BOX, end_to_end, ranges, sizes, table
from ckptsync.weights.memory import allocate, at_address
from ckptsync.weights.parts import BLANK
from ckptsync.weights.slice import aligned


class PartFrames(NamedTuple):
    """Frames for some parts, in the form that a mirror takes."""

    parts: np.ndarray
    delta: delta.Delta


class Beside:
    def __init__(self, selection: Selection, found: NeededTiles) -> None:
        self._selection, self._slices, self._tile_of = selection, found.parts.slices, found.tile_of
        tiles, parts = np.flatnonzero(found.part_of < 0), np.flatnonzero(found.part_of[found.tile_of] < 0)
        lengths = aligned(selection.sizes[tiles])
        self._data = allocate(int(lengths.sum())) if len(tiles) else np.empty(0, np.uint8)
        selection.boxes["address"][tiles] = self._data.ctypes.data + np.cumsum(lengths) - lengths
        selection.boxes["pitch"][tiles] = selection.boxes["width"][tiles]

        self._order = parts[np.argsort(found.tile_of[parts], kind="stable")]
        self._firsts = np.searchsorted(found.tile_of[self._order], np.arange(len(selection.tiles) + 1))
        owners = found.tile_of[parts].tolist()
        pairs = [(self._slices[part], selection.tiles[tile]) for part, tile in zip(parts.tolist(), owners, strict=True)]
        # For each part: whether it has another dtype, and if not, where it lies in its tile.
        self._is_cast, self._views = np.zeros(len(self._slices), bool), np.zeros(len(self._slices), BOX)
        self._is_cast[parts] = [part.dtype != tile.dtype for part, tile in pairs]
        self._views[parts] = table((part, tile.box, 0) for part, tile in pairs)
        self._views["address"][parts] += selection.boxes["address"][owners]
        self.digests = np.full((len(self._slices), 2), BLANK)  # of the parts, as the tiles that are kept make them

    def behind(self, held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Given the parts' digests: the tiles whose parts are out of date, and those that `step` cannot take."""
        parts, digests = self._order, self.digests.take(self._order, 0)
        differs = ~digest.equal(digests, held.take(parts, 0)) | (digests[:, 0] == BLANK)
        return self._tile_of[parts[differs]], self._tile_of[parts[differs | self._is_cast[parts]]]

    def _parts_of(self, tiles: np.ndarray) -> np.ndarray:
        return np.asarray(self._order[ranges(self._firsts[tiles], self._firsts[tiles + 1])])

    def keep(self, tiles: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Keeps tiles whose checked bytes lie in `boxes`. Returns their parts, and the bytes of those end to end."""
        selection, parts = self._selection, self._parts_of(tiles)
        self.digests[parts] = BLANK  # until the end, since a cast may be refused
        selection.held[tiles] = digest.copy(boxes, selection.boxes.take(tiles))
        views, is_cast = self._views.take(parts), self._is_cast[parts]
        data = np.empty(sizes(views).sum(), np.uint8)
        targets, digests = end_to_end(views, data), np.empty((len(parts), 2), np.uint64)
        digests[~is_cast] = digest.copy(views[~is_cast], targets[~is_cast])
        for at in np.flatnonzero(is_cast).tolist():
            digests[at] = self._cast(parts[at], targets[at : at + 1])
        self.digests[parts] = digests
        return parts, data

    def _cast(self, part: int, target: np.ndarray) -> np.ndarray:
        piece, tile = self._slices[part], self._selection.tiles[self._tile_of[part]]
        stored = tile.values(at_address(int(self._selection.boxes["address"][self._tile_of[part]]), tile.nbytes))
        values = piece.part_of(stored, tile.box).to(piece.torch_dtype).contiguous()
        if piece.role != "buffer" and not is_finite(values):
            raise ReplicaError(f"The stored {piece.name} has values that {piece.dtype} cannot hold. Serve it in BF16.")
        return np.asarray(digest.copy(end_to_end(target, at_address(values.data_ptr(), piece.nbytes)), target)[0])

    def step(self, spans: np.ndarray, frames: np.ndarray) -> list[PartFrames] | None:
        """Applies a frame to each of some tiles, and returns the frames of their parts. None if anything is damaged."""
        selection, tiles, memory = self._selection, spans["tile"], self._data
        boxes, ends, parts = selection.boxes.take(tiles), np.cumsum(spans["size"]), self._parts_of(tiles)
        before, digests = selection.held[tiles], self.digests[parts]
        selection.held[tiles] = self.digests[parts] = BLANK  # until the end
        try:
            applied = delta.apply(boxes, frames, ends, memory.ctypes.data)
        except ReplicaError:
            return None
        after = before + applied.written - applied.replaced
        if not (np.array_equal(applied.replaced, spans["replaced"]) and np.array_equal(after, spans["digest"])):
            return None

        positions = np.sort(applied.positions, kind="stable")  # which is quick for runs
        new = memory[positions]
        delta.apply(boxes, frames, ends, backwards=True)
        old, found = memory[positions], []
        for chosen in self._apart(parts):
            changes = self._record(parts[chosen], positions, new)
            memory[positions] = old
            digests[chosen[changes.numbers]] += changes.written - changes.replaced
            if changes.count:
                found.append(PartFrames(parts[chosen[changes.numbers]], changes))
        memory[positions] = new
        selection.held[tiles], self.digests[parts] = after, digests
        return found

    def _apart(self, parts: np.ndarray) -> Iterator[np.ndarray]:
        """Splits parts, which may overlap, into rounds with at most one of each tile. They must be sorted by tile."""
        owners = self._tile_of[parts]
        firsts = np.flatnonzero(np.diff(owners, prepend=-1))
        counts = np.diff(firsts, append=len(parts))
        return (firsts[counts > turn] + turn for turn in range(counts.max()))

    def _record(self, parts: np.ndarray, positions: np.ndarray, values: np.ndarray) -> delta.Delta:
        """Writes those of the changes that fall within the parts, and returns them as the parts' own frames."""
        views = self._views.take(parts)
        starts = views["address"] - self._data.ctypes.data
        stops = starts + (views["rows"] - 1) * views["pitch"] + views["width"]
        firsts, lasts = np.searchsorted(positions, starts), np.searchsorted(positions, stops)
        near, owners = ranges(firsts, lasts), np.repeat(np.arange(len(parts)), lasts - firsts)
        rows, columns = np.divmod(positions[near] - starts[owners], views["pitch"][owners])
        widths = views["width"][owners]
        inside = np.flatnonzero(columns < widths)
        counts, offsets = np.bincount(owners[inside], minlength=len(parts)), (rows * widths + columns)[inside]
        return delta.record(views, np.arange(len(parts)), counts, offsets, values[near[inside]])
