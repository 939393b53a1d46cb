"""Writing one rank's share of a version: its packs, and their index."""

import itertools
import math
import re
import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np

from ckptsync import limits
from ckptsync.errors import StoreError
from ckptsync.handoff import ahead
from ckptsync.store import documents
from ckptsync.store.chain import Chain, sha_of
from ckptsync.store.documents import ENTRY, FRAME, HEADER, LASTING, SEAL_BYTES, WHOLE, StoredShare
from ckptsync.store.spans import seals_of
from ckptsync.weights import digest
from ckptsync.weights.boxes import STRIPS, batches
from ckptsync.weights.layout import Layout
from ckptsync.weights.mirror import Mirror, ReadOutcome
from ckptsync.weights.parts import BLANK
from ckptsync.weights.slice import Slice
from ckptsync.weights.version import PATCHED, Version

PACK_BYTES = 32 << 20
FRAME_PACK_BYTES = 8 << 20  # the trainer waits for these, and one connection to a bucket is slow
UPLOADS = 8  # at once
# A worker that holds some columns of a tensor would have to read whole rows of an anchor. So the largest tensors that
# are divided in that way also stay in packs, up to this share of the model.
LASTING_SHARE = 0.25
BUSY_S = 0.005


class Written(NamedTuple):
    """What one rank has written of a version, as it tells the lead."""

    share: StoredShare
    is_whole: bool  # it builds on nothing
    digest: bytes  # of all the rank's tiles
    size: int  # bytes of all the rank's tiles
    nbytes: int  # bytes that it wrote
    frame_bytes: int
    patched: int  # bytes of the tiles that went as frames
    whole: int


class StoredTiles(NamedTuple):
    """The tiles that a rank stores."""

    tiles: np.ndarray  # their numbers in the mirror, in the order of the cut
    order: np.ndarray  # their numbers in the cut, in the order of the packs
    lasting: np.ndarray
    cut: str


def _place(tile: Slice) -> tuple[int, int, str]:
    """A tile's sort key in the packs, which keeps together what one worker reads: a strip, an expert or a layer."""
    cut = [(start, size) for (start, stop), size in zip(tile.box, tile.shape, strict=True) if stop - start < size]
    strip = STRIPS * cut[-1][0] // cut[-1][1] if cut else 0
    numbers = re.findall(r"\.([0-9]{1,9})(?=\.)", tile.name)
    return strip, int(numbers[-1]) if numbers else 0, tile.name


def _lasting(tiles: list[Slice]) -> np.ndarray:
    sizes = np.array([tile.nbytes for tile in tiles], np.int64)
    strips = [n for n, tile in enumerate(tiles) if len(tile.shape) > 1 and tile.extent[-1] < tile.shape[-1]]
    largest = np.array(sorted(strips, key=lambda n: -math.prod(tiles[n].shape)), np.int64)
    lasting = np.zeros(len(tiles), bool)
    lasting[largest[np.cumsum(sizes[largest]) <= LASTING_SHARE * sizes.sum()]] = True
    return lasting


def _place_in_packs(entries: np.ndarray) -> list[np.ndarray]:
    """Gives each entry its pack and offset. Returns the entries of each pack, which are all of one kind."""
    runs, sizes = [], entries["size"].astype(np.int64)
    for kind, most in ((FRAME, FRAME_PACK_BYTES), (WHOLE, PACK_BYTES), (LASTING, PACK_BYTES)):
        own = np.flatnonzero(entries["kind"] == kind)
        runs += [own[run] for run in batches(sizes[own], most)]
    for number, run in enumerate(runs):
        entries["pack"][run], entries["offset"][run] = number, len(HEADER) + np.cumsum(sizes[run]) - sizes[run]
    return runs


class Packer:
    """Writes the tiles that differ from the last stored version. `check` raises to stop the work."""

    def __init__(self, chain: Chain, mirror: Mirror, check: Callable[[], None]) -> None:
        self._chain, self._mirror, self._check = chain, mirror, check
        self._tiling: tuple[bytes, np.ndarray, StoredTiles] | None = None  # with the layout and tiles that it is for
        self._stored: tuple[np.ndarray, np.ndarray] | None = None  # the tiles of the last stored version, with digests

    def tiling(self, version: Version, layout: Layout) -> StoredTiles:
        """The tiles to store of the mirror's current version. A negative kv scale was never set, so it is omitted."""
        mirror, held = self._mirror, version.held
        scales = (number for number in held[mirror.optional[held]].tolist() if mirror.tiles[number].role == "kv_scale")
        held = held[~np.isin(held, [number for number in scales if mirror.values(number) < 0])]
        if self._tiling and self._tiling[0] == layout.key and np.array_equal(self._tiling[1], held):
            return self._tiling[2]
        kinds = {piece.kind for piece in layout.slices}
        tiles = [mirror.tiles[number] for number in held.tolist() if mirror.tiles[number].kind in kinds]
        tiles.sort(key=lambda tile: (tile.name, tile.box))
        for tile in tiles:
            limits.TILE_BYTES.check(tile.nbytes, tile.name)
        cut = [(name, [tile.box for tile in own]) for name, own in itertools.groupby(tiles, lambda tile: tile.name)]
        tiling = StoredTiles(
            np.array([mirror.numbers[tile] for tile in tiles], np.int64),
            np.array(sorted(range(len(tiles)), key=lambda number: _place(tiles[number])), np.int64),
            _lasting(tiles),
            self._chain.put_blob(msgspec.json.encode(cut)),
        )
        self._tiling = layout.key, held, tiling
        return tiling

    def confirm(self, version: Version, tiling: StoredTiles) -> None:
        """Notes that a version is stored, so that the next builds on it."""
        self._stored = tiling.tiles, version.after[tiling.tiles]

    def forget(self) -> None:
        """Makes the next version go whole."""
        self._stored = self._tiling = None

    def write(self, version: Version, tiling: StoredTiles, path: str, whole: bool = False) -> tuple[Written, list[str]]:
        """Writes a share's packs and index. Also returns the paths of the packs that an anchor replaces.

        Unless `whole`, the mirror must still be at that version.
        """
        whole = whole or self._stored is None
        entries = self._entries(version, tiling, whole)
        tiles, runs = tiling.tiles[entries["tile"]], _place_in_packs(entries)
        index = self._upload(version, path, tiles, entries, runs)

        is_frame, sizes = entries["kind"] == FRAME, self._mirror.sizes
        written = Written(
            share=StoredShare(tiling.cut, sha_of(index)),
            is_whole=whole,
            digest=version.after[tiling.tiles].sum(0, dtype=np.uint64).tobytes(),
            size=int(sizes[tiling.tiles].sum()),
            nbytes=int(entries["size"].sum()) + len(HEADER) * len(runs) + len(index),
            frame_bytes=int(entries["size"][is_frame].sum()),
            patched=int(sizes[tiles[is_frame]].sum()),
            whole=int(sizes[tiles[~is_frame]].sum()),
        )
        return written, [documents.pack_path(path, n) for n, run in enumerate(runs) if entries["kind"][run[0]] == WHOLE]

    def _entries(self, version: Version, tiling: StoredTiles, whole: bool) -> np.ndarray:
        """The index entries of the tiles that changed, in the order of the packs but without their places there."""
        mirror, stored = self._mirror, np.full(version.after.shape, BLANK)
        if self._stored and not whole:
            stored[self._stored[0]] = self._stored[1]
        in_order = tiling.tiles[tiling.order]
        changed = tiling.order[~digest.equal(version.after[in_order], stored[in_order])]
        tiles, entries = tiling.tiles[changed], np.zeros(len(changed), ENTRY)
        is_frame = (version.state[tiles] == PATCHED) & (version.address[tiles] != 0)
        is_frame &= digest.equal(version.before[tiles], stored[tiles]) & (mirror.sizes[tiles] <= limits.CHANGES.most)
        entries["tile"], entries["digest"] = changed, version.after[tiles]
        entries["kind"] = np.where(is_frame, FRAME, np.where(tiling.lasting[changed] & whole, LASTING, WHOLE))
        entries["size"] = np.where(is_frame, version.size[tiles], mirror.sizes[tiles])
        entries["replaced"][is_frame] = version.replaced[tiles[is_frame]]
        return entries

    def _upload(
        self, version: Version, path: str, tiles: np.ndarray, entries: np.ndarray, runs: list[np.ndarray]
    ) -> bytes:
        """Writes the packs and their index, and returns the index. No manifest names it until all is stored."""
        chain, seals = self._chain, np.zeros((len(entries), SEAL_BYTES if self._chain.is_signed else 0), np.uint8)

        def made(number: int) -> np.ndarray:
            run = runs[number]
            pack = self._pack(version, tiles[run], entries[run])
            if chain.is_signed:
                seals[run] = seals_of(pack[len(HEADER) :], entries["size"][run])
            return pack

        def put(number: int) -> None:
            chain.bucket.put(documents.pack_path(path, number), made(number))

        # The last packs travel beside the index, which saves a step a round trip.
        numbers = range(len(runs))
        list(ahead(put, numbers[: 1 - UPLOADS], UPLOADS, len(runs)))
        last = numbers[1 - UPLOADS :]
        packs = zip(last, ahead(made, last, UPLOADS), strict=True)
        objects: dict[str, bytes | np.ndarray] = {documents.pack_path(path, number): pack for number, pack in packs}
        index = HEADER + len(entries).to_bytes(8, "little") + entries.tobytes() + seals.tobytes()
        objects[documents.index_path(path)] = index
        list(ahead(lambda name: chain.bucket.put(name, objects[name]), list(objects), UPLOADS))
        return index

    def _pack(self, version: Version, tiles: np.ndarray, entries: np.ndarray) -> np.ndarray:
        self._check()
        pack = np.empty(len(HEADER) + int(entries["size"].sum()), np.uint8)
        pack[: len(HEADER)] = np.frombuffer(HEADER, np.uint8)
        if entries["kind"][0] == FRAME:
            pack[len(HEADER) :] = digest.gather(version.address[tiles], entries["size"])
        else:
            self._read(version, tiles, pack[len(HEADER) :])
        return pack

    def _read(self, version: Version, tiles: np.ndarray, out: np.ndarray) -> None:
        while (outcome := self._mirror.read(version, tiles, out)) is ReadOutcome.BUSY:
            self._check()
            time.sleep(BUSY_S)
        if outcome is ReadOutcome.LOST:
            raise StoreError("Later versions were written over it before it had been read.")
        if outcome is ReadOutcome.DAMAGED:
            raise StoreError("The trainer's own copy of the weights was found damaged. Publish the whole model again.")
