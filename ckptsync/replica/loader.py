"""Bringing a worker's mirror to a stored version."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing

import numpy as np

from ckptsync.errors import DamageError, ReplicaError
from ckptsync.replica.beside import Beside
from ckptsync.replica.mirror import Mirror
from ckptsync.replica.needed_tiles import needed_tiles
from ckptsync.store.chain import Chain, Record
from ckptsync.store.fold import batched, folded
from ckptsync.store.selection import Selection
from ckptsync.store.trail import Tracker, Trail
from ckptsync.weights import delta, digest
from ckptsync.weights.boxes import batches, end_to_end, sizes
from ckptsync.weights.parts import BLANK, combined

# Frames are applied in place up to this share of the tiles' size, which lets the commit be a patch. Any more are folded
# on the side, where they need no undo log. Those of one version change no byte twice, and may be more.
PATCHED_SHARE, STEP_SHARE = 0.02, 0.1
CHUNK_BYTES = 1 << 20  # of frames. So many are always applied in place.
# Parts that are made of tiles beside the mirror go in as a delta, up to this share and this number of changed bytes.
DENSEST, MOST_CHANGES = 1 / 16, 1 << 22

Turn = Callable[[], AbstractContextManager[None]]  # to change the mirror. It raises once the update is not wanted.


class _RefusedError(Exception):
    """The mirror has refused what it was given. That ends the update, so no other trail can be tried within it."""


class StoreLoader:
    def __init__(self, chain: Chain, mirror: Mirror) -> None:
        self._chain, self._mirror = chain, mirror
        self._tiles: tuple[object, _TileLoader] | None = None  # with the model and the cuts that it is for

    def load(self, number: int, sha: str, turn: Turn) -> None:
        """Stages a stored version in the mirror. Every change is provisional until the mirror accepts it."""
        if (record := self._chain.record(number)).sha != sha:
            raise DamageError(f"This worker sees another version {number} in {self._chain.address} than its agent.")
        key = record.manifest.model, [share.cut for share in record.manifest.shares]
        if self._tiles is None or self._tiles[0] != key:
            self._tiles = None
            self._tiles = key, _TileLoader(self._chain, record, self._mirror)
        try:
            self._tiles[1].load(record, turn)
        except _RefusedError as error:
            where = self._chain.address
            raise DamageError(f"A delta in {where} is damaged, or this worker's copy is.") from error.__cause__


class _TileLoader:
    """Loads versions of one model that are cut in one way.

    A tile is direct if it is one of the worker's parts. The others are kept beside the mirror.
    """

    def __init__(self, chain: Chain, record: Record, mirror: Mirror) -> None:
        found = needed_tiles(chain, record, mirror.layout)
        self._mirror, self._parts, self._part_of = mirror, found.parts, found.part_of
        self._is_direct = found.part_of >= 0
        self._selection = selection = Selection(chain, found.tiles)
        self._tracker, self._beside = Tracker(selection), Beside(selection, found)
        self._held = np.zeros((0, 2), np.uint64)  # the parts' digests, with all that this update has done so far

    def load(self, record: Record, turn: Turn) -> None:
        mirror, parts, selection = self._mirror, self._parts, self._selection
        tiles = np.flatnonzero(self._is_direct)
        direct = self._part_of[tiles]
        with turn():
            self._held = np.frombuffer(mirror.held(parts), np.uint64).reshape(-1, 2).copy()
            selection.boxes.put(tiles, mirror.boxes(parts).take(direct))
        selection.held[tiles] = self._held.take(direct, 0)
        digests = self._tracker.read(record, lambda trail: self._follow(trail, turn))
        target = self._beside.digests.copy()
        target[direct] = digests.take(tiles, 0)
        with turn():
            try:
                mirror.verify(parts, combined(target), np.empty(0, np.int64))
            except ReplicaError as error:
                raise _RefusedError from error
            self._check_omitted(list(mirror.finish([parts])))

    def _follow(self, trail: Trail, turn: Turn) -> None:
        is_due, is_patched = ~trail.is_held | (trail.frame_bytes > 0), trail.is_held.copy()
        behind, unsteady = self._beside.behind(self._held)
        is_due[behind], is_patched[unsteady] = True, False
        frames = trail.frames.compress(is_patched[trail.frames["tile"]])
        share = PATCHED_SHARE if (frames["number"] != frames["number"][:1]).any() else STEP_SHARE
        if frames["size"].sum() > max(share * self._selection.sizes.sum(), CHUNK_BYTES):
            is_patched[:], frames = False, frames[:0]
        with closing(folded(trail, batched(trail, np.flatnonzero(is_due & ~is_patched)))) as found:
            for tiles, data in found:
                self._write(tiles, data, trail.digests[tiles], turn)
        self._patch(trail, frames, turn)

    # Whole tiles

    def _write(self, tiles: np.ndarray, data: np.ndarray, digests: np.ndarray, turn: Turn) -> None:
        boxes, is_direct = end_to_end(self._selection.boxes.take(tiles), data), self._is_direct[tiles]
        if is_direct.any():
            parts = self._part_of[tiles[is_direct]]
            with turn():
                self._mirror.write(self._parts, parts, _chosen(data, boxes, is_direct))
            self._selection.held[tiles[is_direct]] = self._held[parts] = digests[is_direct]
        if not is_direct.all():
            parts, made = self._beside.keep(tiles[~is_direct], boxes[~is_direct])
            with turn():
                self._fill(parts, made)
            self._held[parts] = self._beside.digests[parts]

    def _fill(self, parts: np.ndarray, data: np.ndarray) -> None:
        """Puts parts that were made beside the mirror into it. A few changes go as a delta, so the commit can patch."""
        mirror, held = self._mirror, self._held[parts]
        boxes = mirror.boxes(self._parts).take(parts)
        made, is_new = end_to_end(boxes, data), ~digest.equal(self._beside.digests[parts], held)
        if not is_new.any():
            return
        parts, boxes, held, new = parts[is_new], boxes[is_new], held[is_new], _chosen(data, made, is_new)
        if (held[:, 0] != BLANK).all():
            old = np.empty_like(new)
            copies = end_to_end(boxes, old)
            is_intact = digest.equal(digest.copy(boxes, copies), held).all()
            differs = old != new
            if is_intact and np.count_nonzero(differs) <= min(DENSEST * len(new), MOST_CHANGES):
                positions, starts = np.flatnonzero(differs), copies["address"] - old.ctypes.data
                counts = np.diff(np.searchsorted(positions, starts), append=len(positions))
                offsets = positions - np.repeat(starts, counts)
                changes = delta.record(copies, np.arange(len(parts)), counts, offsets, new[positions])
                self._apply(parts[changes.numbers], changes.frames, changes.ends, changes.replaced)
                return
        mirror.write(self._parts, parts, new)

    # Frames

    def _patch(self, trail: Trail, frames: np.ndarray, turn: Turn) -> None:
        addresses, _alive = trail.objects.read_frames(frames)
        is_direct = self._is_direct[frames["tile"]]
        for number in np.unique(frames["number"]):
            in_version = frames["number"] == number
            for spans, data in _chunks(frames, addresses, in_version & is_direct):
                self._patch_direct(spans, data, turn)
            for spans, data in _chunks(frames, addresses, in_version & ~is_direct):
                self._patch_beside(trail, spans, data, turn)

    def _patch_direct(self, spans: np.ndarray, frames: np.ndarray, turn: Turn) -> None:
        parts = self._part_of[spans["tile"]]
        with turn():
            self._apply(parts, frames, np.cumsum(spans["size"]), spans["replaced"])
        self._selection.held[spans["tile"]] = self._held[parts] = spans["digest"]

    def _patch_beside(self, trail: Trail, spans: np.ndarray, frames: np.ndarray, turn: Turn) -> None:
        if (found := self._beside.step(spans, frames)) is None:
            raise trail.misfit()
        for parts, changes in found:
            with turn():
                self._apply(parts, changes.frames, changes.ends, changes.replaced)
            self._held[parts] = self._beside.digests[parts]

    def _apply(self, parts: np.ndarray, frames: np.ndarray, ends: np.ndarray, replaced: np.ndarray) -> None:
        try:
            self._mirror.patch(self._parts, parts, frames, ends, replaced.sum(0, dtype=np.uint64).tobytes())
        except ReplicaError as error:
            raise _RefusedError from error

    def _check_omitted(self, numbers: list[int]) -> None:
        """Raises unless the scales that the version lacks are as a cold start from it would leave them."""
        for piece in (self._mirror.layout.slices[number] for number in numbers):
            values = self._mirror.values(piece)
            if piece.role != "kv_scale" or not ((values < 0) | (values == 1)).all():
                raise ReplicaError(
                    f"It has a {piece.name}, and the stored version has none, so other replicas might differ. Publish "
                    "that scale, or open the Publisher with like= the checkpoint that has it."
                )


def _chunks(frames: np.ndarray, addresses: np.ndarray, chosen: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The chosen frames, a chunk at a time: their spans, and their bytes end to end."""
    own = np.flatnonzero(chosen)
    for run in batches(frames["size"][own], CHUNK_BYTES):
        spans = frames.take(own[run])
        yield spans, digest.gather(addresses[own[run]], spans["size"])


def _chosen(data: np.ndarray, boxes: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """The bytes of some of the boxes that lie end to end in `data`."""
    return data if chosen.all() else digest.gather(boxes["address"][chosen], sizes(boxes[chosen]))
