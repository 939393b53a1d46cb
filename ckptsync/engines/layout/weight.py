"""One weight in a kernel's layout: turning changes of its checkpoint bytes into changes of its live bytes."""

from typing import NamedTuple

import numpy as np

from ckptsync.device.patch import NO_EDITS, Edits
from ckptsync.engines.layout import Layout, loops
from ckptsync.engines.layout.sources import NOWHERE, Sources

NO_SCALES = np.empty(0, np.float32)


class Blocks(NamedTuple):
    """What is known of each block of one version."""

    scales: np.ndarray
    live_scales: np.ndarray
    peaks: np.ndarray
    witnesses: np.ndarray

    @property
    def sure(self) -> bool:
        return not np.isnan(self.live_scales).any()


NO_BLOCKS = Blocks(NO_SCALES, NO_SCALES, np.empty(0, np.uint8), np.empty(0, np.int64))


class Weight:
    """It keeps no version's state, so a patch that is dropped leaves no trace."""

    def __init__(self, layout: Layout, data: np.ndarray, sources: Sources | None) -> None:
        """`data` is the mirror. `sources` goes with the layout's scaling."""
        self._data, self._scaling, self._sources = np.asarray(data), layout.scaling, sources
        _, rows, columns = layout.values.shape
        height, width = layout.scaling.block if layout.scaling else (rows, columns)
        matrices, row_places, column_places = layout.values
        self._geometry = loops.Geometry(
            matrices, row_places[:, 0].copy(), column_places, height, width, np.arange(columns) // width
        )
        self._requantizes = bool(layout.scaling and layout.scaling.rule.requantizes)

    def survey(self) -> Blocks:
        """Of the mirror's version. For a weight that is requantized, this reads all of it."""
        if self._sources is None:
            return NO_BLOCKS
        count = len(self._sources.scales) if self._requantizes else 0
        peaks, witnesses = np.zeros(count, np.uint8), np.full(count, NOWHERE)
        if self._requantizes:
            self._find_peaks(np.flatnonzero(self._sources.corners != NOWHERE), peaks, witnesses)
        return self._blocks(peaks, witnesses)

    def _find_peaks(self, blocks: np.ndarray, peaks: np.ndarray, witnesses: np.ndarray) -> None:
        assert self._sources
        _, corners, pitches = self._sources
        loops.find_peaks(self._geometry, self._data, blocks, corners, pitches, peaks, witnesses)

    def _blocks(self, peaks: np.ndarray, witnesses: np.ndarray) -> Blocks:
        assert self._sources
        assert self._scaling
        positions = self._sources.scales
        scales = np.where(positions == NOWHERE, np.float32(1), self._data.view(np.float32)[positions // 4])
        return Blocks(scales, self._scaling.rule.live_scales(scales, loops.NUMBERS[peaks]), peaks, witnesses)

    def follow(self, old: Blocks, changes: Edits, origins: tuple[int, int], limit: int) -> tuple[Edits, Blocks] | None:
        """The edits that bring the live bytes from `old` to the mirror's version, and that version's blocks.

        `changes` has offsets for addresses, and every code that has changed. `origins` are the addresses of the
        values' and the scales' live storage. None says that the weight is better reloaded: its edits would be more
        than `limit`, or only the device can tell what it makes of a scale.
        """
        offsets, codes = changes
        addresses, blocks = self._locate(offsets, origins[0])
        if self._sources is None or self._scaling is None:
            return Edits(addresses, codes), old
        new = self._advance(old, changes, blocks)
        if not (old.sure and new.sure):
            return None
        rescaled = new.live_scales != old.live_scales
        parts = [(addresses, codes, blocks)]
        if self._requantizes and (redone := rescaled | (new.scales != old.scales)).any():
            if redone.sum() * self._geometry.height * self._geometry.width > limit:
                return None
            kept = ~redone[blocks]
            parts = [(addresses[kept], codes[kept], blocks[kept]), self._whole(np.flatnonzero(redone), origins[0])]
        places, scale_bytes = self._scaling.as_bytes(np.flatnonzero(rescaled), new.live_scales)
        addresses = np.concatenate([*(part[0] for part in parts), origins[1] + places])
        codes = np.concatenate([*(part[1] for part in parts), scale_bytes])
        if self._requantizes:
            blocks = np.concatenate([part[2] for part in parts])
            loops.requantize(codes[: len(blocks)], blocks, new.scales, new.live_scales)
        return Edits(addresses, codes), new

    def _locate(self, offsets: np.ndarray, origin: int) -> tuple[np.ndarray, np.ndarray]:
        addresses, blocks = np.empty(len(offsets), np.int64), np.empty(len(offsets), np.int32)
        loops.locate(self._geometry, offsets, origin, addresses, blocks)
        return addresses, blocks

    def _advance(self, old: Blocks, changes: Edits, blocks: np.ndarray) -> Blocks:
        """A block is read again only if its witness has fallen."""
        assert self._sources
        peaks, witnesses = old.peaks.copy(), old.witnesses.copy()
        if self._requantizes:
            fallen = (witnesses != NOWHERE) & (self._data[witnesses] & loops.MAGNITUDE < peaks)
            self._find_peaks(np.flatnonzero(fallen), peaks, witnesses)
            _, corners, pitches = self._sources
            loops.raise_peaks(self._geometry, *changes, blocks, corners, pitches, peaks, witnesses)
        return self._blocks(peaks, witnesses)

    def _whole(self, blocks: np.ndarray, origin: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The address, the checkpoint's code and the block of every byte of these blocks."""
        assert self._sources
        most = len(blocks) * self._geometry.height * self._geometry.width
        offsets, codes = np.empty(most, np.int64), np.empty(most, np.uint8)
        _, corners, pitches = self._sources
        count = loops.spell_out(self._geometry, self._data, blocks, corners, pitches, offsets, codes)
        addresses, own = self._locate(offsets[:count], origin)
        return addresses, codes[:count], own

    def holds_values(self, blocks: Blocks, routes: np.ndarray, storage: np.ndarray) -> bool:
        """Whether a copy of the values' live storage is right. `routes` is a table of `Routes`, with offsets."""
        scales = (blocks.scales, blocks.live_scales) if self._requantizes else (NO_SCALES, NO_SCALES)
        return bool(loops.holds(self._geometry, self._data, routes, *scales, storage))

    def scale_bytes(self, blocks: Blocks) -> Edits:
        """What the scales' live storage should hold, with places for addresses."""
        if self._sources is None or self._scaling is None:
            return NO_EDITS
        return Edits(*self._scaling.as_bytes(np.flatnonzero(self._sources.scales != NOWHERE), blocks.live_scales))
