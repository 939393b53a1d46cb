"""One weight in a kernel's layout: turning changes of its checkpoint bytes into changes of its live bytes."""

from typing import NamedTuple

import numpy as np

from ckptsync.device.patch import NO_EDITS, Edits
from ckptsync.engines.arrangement import Arrangement, loops
from ckptsync.engines.arrangement.positions import NOWHERE, BlockPositions

NO_SCALES = np.empty(0, np.float32)


class Blocks(NamedTuple):
    """What is known of each block of one version."""

    scales: np.ndarray
    live_scales: np.ndarray
    peaks: np.ndarray
    witnesses: np.ndarray
    sums: np.ndarray

    @property
    def sure(self) -> bool:
        return not np.isnan(self.live_scales).any()


NO_BLOCKS = Blocks(NO_SCALES, NO_SCALES, np.empty(0, np.uint8), np.empty(0, np.int64), np.empty(0, np.uint64))


class Weight:
    """It keeps no version's state, so a patch that is dropped leaves no trace."""

    def __init__(self, layout: Arrangement, data: np.ndarray, sources: BlockPositions | None) -> None:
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
        state = np.zeros(count, np.uint8), np.full(count, NOWHERE), np.zeros(count, np.uint64)
        if self._requantizes:
            blocks = np.flatnonzero(self._sources.corners != NOWHERE)
            loops.read_blocks(self._geometry, self._data, blocks, self._sources, state)
        return self._blocks(*state)

    def scales(self) -> np.ndarray:
        """Each block's, as the mirror has them."""
        if self._sources is None:
            return NO_SCALES
        positions = self._sources.scales
        return np.where(positions == NOWHERE, np.float32(1), self._data.view(np.float32)[positions // 4])

    def _blocks(self, peaks: np.ndarray, witnesses: np.ndarray, sums: np.ndarray) -> Blocks:
        assert self._scaling
        scales = self.scales()
        return Blocks(scales, self._scaling.rule.live_scales(scales, loops.NUMBERS[peaks]), peaks, witnesses, sums)

    def follow(
        self, old: Blocks, changes: Edits, replaced: np.ndarray, origins: tuple[int, int], limit: int
    ) -> tuple[list[Edits], Blocks] | None:
        """The edits that bring the live bytes from `old` to the mirror's version, and that version's blocks.

        `changes` has offsets for addresses and every code that has changed, and is overwritten. `replaced` has the
        old codes. `origins` are the addresses of the values' and the scales' live storage. None says that the weight
        is better reloaded: its edits would be more than `limit`, only the device can tell what it makes of a scale,
        or a block that it had to read whole has other codes than it should.
        """
        offsets, codes = changes
        addresses, blocks = self._locate(offsets, origins[0])
        if self._sources is None or self._scaling is None:
            return [Edits(addresses, codes)], old
        state = old.peaks.copy(), old.witnesses.copy(), old.sums.copy()
        if self._requantizes:
            fallen = (old.witnesses != NOWHERE) & (self._data[old.witnesses] & loops.MAGNITUDE < old.peaks)
            loops.advance(self._geometry, offsets, codes, replaced, blocks, self._sources, state)
            if not self._read_again(fallen, state):
                return None
        new = self._blocks(*state)
        if not (old.sure and new.sure):
            return None
        rescaled = new.live_scales != old.live_scales
        parts = [(addresses, codes, blocks)]
        if self._requantizes and (redone := rescaled | (new.scales != old.scales)).any():
            size = redone.sum() * self._geometry.height * self._geometry.width
            if size > limit or not self._read_again(redone, state):
                return None
            kept = ~redone[blocks]
            parts = [(addresses[kept], codes[kept], blocks[kept]), self._whole(np.flatnonzero(redone), origins[0])]
        for _, own_codes, own_blocks in parts if self._requantizes else ():
            loops.requantize(own_codes, own_blocks, new.scales, new.live_scales)
        places, scale_bytes = self._scaling.as_bytes(np.flatnonzero(rescaled), new.live_scales)
        return [*(Edits(*part[:2]) for part in parts), Edits(origins[1] + places, scale_bytes)], new

    def _read_again(self, chosen: np.ndarray, state: tuple[np.ndarray, np.ndarray, np.ndarray]) -> bool:
        """Finds the peaks of these blocks anew. Returns whether their sums are the expected ones."""
        expected = state[2][chosen]
        loops.read_blocks(self._geometry, self._data, np.flatnonzero(chosen), self._sources, state)
        return np.array_equal(state[2][chosen], expected)

    def _locate(self, offsets: np.ndarray, origin: int) -> tuple[np.ndarray, np.ndarray]:
        addresses, blocks = np.empty(len(offsets), np.int64), np.empty(len(offsets), np.int32)
        loops.locate(self._geometry, offsets, origin, addresses, blocks)
        return addresses, blocks

    def _whole(self, blocks: np.ndarray, origin: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The address, the checkpoint's code and the block of every byte of these blocks."""
        assert self._sources
        most = len(blocks) * self._geometry.height * self._geometry.width
        offsets, codes = np.empty(most, np.int64), np.empty(most, np.uint8)
        _, corners, pitches = self._sources
        count = loops.spell_out(self._geometry, self._data, blocks, corners, pitches, offsets, codes)
        addresses, own = self._locate(offsets[:count], origin)
        return addresses, codes[:count], own

    def holds_values(self, blocks: Blocks, data: np.ndarray, routes: np.ndarray, storage: np.ndarray) -> bool:
        """Whether a copy of the values' live storage is right. `routes` leads from `data` to offsets."""
        scales = (blocks.scales, blocks.live_scales) if self._requantizes else (NO_SCALES, NO_SCALES)
        return bool(loops.holds(self._geometry, np.asarray(data), routes, *scales, storage))

    def scale_bytes(self, blocks: Blocks) -> Edits:
        """What the scales' live storage should hold, with places for addresses."""
        if self._sources is None or self._scaling is None:
            return NO_EDITS
        return Edits(*self._scaling.as_bytes(np.flatnonzero(self._sources.scales != NOWHERE), blocks.live_scales))
