"""Turns changes of one weight's checkpoint bytes into changes of its live bytes, which its kernel has rearranged."""

from typing import NamedTuple

import numpy as np

from ckptsync.device.patch import NO_EDITS, Edits
from ckptsync.engines.arrangement import Arrangement, loops
from ckptsync.engines.arrangement.positions import NOWHERE, BlockPositions

NO_SCALES = np.empty(0, np.float32)


class Blocks(NamedTuple):
    """What is known of each block of a weight, in one version. `loops` defines the terms."""

    scales: np.ndarray
    live_scales: np.ndarray
    peaks: np.ndarray
    witnesses: np.ndarray
    sums: np.ndarray

    @property
    def sure(self) -> bool:
        """Whether the host can tell every live scale."""
        return not np.isnan(self.live_scales).any()


NO_BLOCKS = Blocks(NO_SCALES, NO_SCALES, np.empty(0, np.uint8), np.empty(0, np.int64), np.empty(0, np.uint64))


class Weight:
    """One rearranged weight. The caller keeps its `Blocks`, so a patch that is dropped leaves no trace here."""

    def __init__(self, arrangement: Arrangement, data: np.ndarray, positions: BlockPositions | None) -> None:
        """Reads the weight from `data`, the mirror. `positions` is None if the weight has no scales."""
        self._data, self._scaling, self._positions = np.asarray(data), arrangement.scaling, positions
        _, rows, columns = arrangement.values.shape
        height, width = arrangement.scaling.block if arrangement.scaling else (rows, columns)
        matrices, row_places, column_places = arrangement.values
        self._geometry = loops.Geometry(
            matrices, row_places[:, 0].copy(), column_places, height, width, np.arange(columns) // width
        )
        self._requantizes = bool(arrangement.scaling and arrangement.scaling.rule.requantizes)

    def read_blocks(self) -> Blocks:
        """Returns the blocks of the mirror's version. If the kernel requantizes, this reads all the weight."""
        if self._positions is None:
            return NO_BLOCKS
        count = len(self._positions.scales) if self._requantizes else 0
        state = np.zeros(count, np.uint8), np.full(count, NOWHERE), np.zeros(count, np.uint64)
        if self._requantizes:
            blocks = np.flatnonzero(self._positions.corners != NOWHERE)
            loops.read_blocks(self._geometry, self._data, blocks, self._positions, state)
        return self._blocks(*state)

    def scales(self) -> np.ndarray:
        """Returns each block's scale, as the mirror has it."""
        if self._positions is None:
            return NO_SCALES
        at = self._positions.scales
        return np.where(at == NOWHERE, np.float32(1), self._data.view(np.float32)[at // 4])

    def _blocks(self, peaks: np.ndarray, witnesses: np.ndarray, sums: np.ndarray) -> Blocks:
        assert self._scaling
        scales = self.scales()
        return Blocks(scales, self._scaling.rule.live_scales(scales, loops.NUMBERS[peaks]), peaks, witnesses, sums)

    def translate(
        self, old: Blocks, changes: Edits, replaced: np.ndarray, origins: tuple[int, int], limit: int
    ) -> tuple[list[Edits], Blocks] | None:
        """Returns the edits that take the live bytes from `old` to the mirror's version, and the new blocks.

        `changes` has the offset and the new code of every changed byte, and is overwritten. `replaced` has the old
        codes. `origins` are the addresses of the live storage of the values and of the scales.

        Returns None if the weight must be reloaded: more than `limit` bytes would be requantized anew, only the device
        can tell how it rounds a scale, or a block that had to be read whole is damaged.
        """
        offsets, codes = changes
        addresses, blocks = self._locate(offsets, origins[0])
        if self._positions is None or self._scaling is None:
            return [Edits(addresses, codes)], old
        state = old.peaks.copy(), old.witnesses.copy(), old.sums.copy()
        if self._requantizes:
            fallen = (old.witnesses != NOWHERE) & (self._data[old.witnesses] & loops.MAGNITUDE < old.peaks)
            loops.advance(self._geometry, offsets, codes, replaced, blocks, self._positions, state)
            if not self._read_again(fallen, state):
                return None
        new = self._blocks(*state)
        if not (old.sure and new.sure):
            return None
        rescaled = new.live_scales != old.live_scales
        redone = rescaled | (new.scales != old.scales)
        if self._requantizes:
            loops.requantize(codes, blocks, new.scales, new.live_scales)
        edits = [Edits(addresses, codes)]
        if self._requantizes and redone.any():  # any code of such a block may change
            size = redone.sum() * self._geometry.height * self._geometry.width
            if size > limit or not self._read_again(redone, state):
                return None
            kept = ~redone[blocks]
            edits = [Edits(addresses[kept], codes[kept]), self._whole(np.flatnonzero(redone), new, origins[0])]
        places, scale_bytes = self._scaling.as_bytes(np.flatnonzero(rescaled), new.live_scales)
        return [*edits, Edits(origins[1] + places, scale_bytes)], new

    def _read_again(self, chosen: np.ndarray, state: tuple[np.ndarray, np.ndarray, np.ndarray]) -> bool:
        """Reads the chosen blocks whole, to update their peaks in `state`. Returns whether their sums were right."""
        _, _, sums = state
        expected = sums[chosen]
        loops.read_blocks(self._geometry, self._data, np.flatnonzero(chosen), self._positions, state)
        return np.array_equal(sums[chosen], expected)

    def _locate(self, offsets: np.ndarray, origin: int) -> tuple[np.ndarray, np.ndarray]:
        addresses, blocks = np.empty(len(offsets), np.int64), np.empty(len(offsets), np.int32)
        loops.locate(self._geometry, offsets, origin, addresses, blocks)
        return addresses, blocks

    def _whole(self, blocks: np.ndarray, new: Blocks, origin: int) -> Edits:
        """Returns the edits that write every byte of these blocks, requantized."""
        assert self._positions
        most = len(blocks) * self._geometry.height * self._geometry.width
        offsets, codes = np.empty(most, np.int64), np.empty(most, np.uint8)
        _, corners, pitches = self._positions
        count = loops.spell_out(self._geometry, self._data, blocks, corners, pitches, offsets, codes)
        addresses, owners = self._locate(offsets[:count], origin)
        loops.requantize(codes[:count], owners, new.scales, new.live_scales)
        return Edits(addresses, codes[:count])

    def holds_values(self, blocks: Blocks, data: np.ndarray, routes: np.ndarray, storage: np.ndarray) -> bool:
        """Whether `storage`, a copy of the live values, is right. `routes` leads from `data` to offsets."""
        scales = (blocks.scales, blocks.live_scales) if self._requantizes else (NO_SCALES, NO_SCALES)
        return bool(loops.holds(self._geometry, np.asarray(data), routes, *scales, storage))

    def scale_bytes(self, blocks: Blocks) -> Edits:
        """Returns the bytes that the scales' live storage should hold, with places for addresses."""
        if self._positions is None or self._scaling is None:
            return NO_EDITS
        return Edits(*self._scaling.as_bytes(np.flatnonzero(self._positions.scales != NOWHERE), blocks.live_scales))
