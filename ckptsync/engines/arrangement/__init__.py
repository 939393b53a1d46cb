"""An arrangement says how a kernel's copy of a weight differs from the checkpoint's: bytes moved, blocks requantized.

Whatever its dtype, a weight is treated as a stack of matrices of bytes, and so is the grid of its scales.
"""

from typing import NamedTuple

import numpy as np

from ckptsync.formats.scheme import AMAX_FLOOR, FP8_MAX

NEAR = 2.0**-17  # this close to a power of two, the last bits of a device's log2 decide the scale
SCALE_RANGE = 2.0**-100, 2.0**100  # outside it, devices differ on what they flush to zero

StackShape = tuple[int, int, int]  # matrices, rows, columns


class Map(NamedTuple):
    """Where cells lie in live storage: [m, r, c] of the stack is at byte `matrices[m] + rows[r] + columns[c]`."""

    matrices: np.ndarray
    rows: np.ndarray  # [rows, repeats]. Some kernels repeat a scale for each row of its block; -1 is no repeat.
    columns: np.ndarray

    @property
    def shape(self) -> StackShape:
        return len(self.matrices), len(self.rows), len(self.columns)

    def places(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns every live place of these cells, and the cell at each. Cells are counted in row-major order."""
        matrix, row, column = np.unravel_index(cells, self.shape)
        starts = self.rows[row]
        exists = starts >= 0
        places = starts + (self.matrices[matrix] + self.columns[column])[:, None]
        return places[exists], np.repeat(cells, exists.sum(axis=1))


class ScaleRule(NamedTuple):
    """How a kernel turns a block's checkpoint scale into its live scale."""

    requantizes: bool  # to the least power of two that holds the block, as DeepGEMM does
    least: float = 0.0

    def live_scales(self, scales: np.ndarray, largest: np.ndarray) -> np.ndarray:
        """Returns each block's live scale, or NaN where a device might round it differently.

        `largest` has the value of each block's largest code.
        """
        if not self.requantizes:
            return np.maximum(scales, np.float32(self.least))
        with np.errstate(all="ignore"):
            needed = np.maximum(largest * scales, np.float32(AMAX_FLOOR)) / np.float32(FP8_MAX)
            fraction, exponent = np.frexp(needed)
            exact = fraction == 0.5
            clear = exact | ((fraction > 0.5 + NEAR) & (fraction < 1 - NEAR))
            sure = clear & (scales > SCALE_RANGE[0]) & (scales < SCALE_RANGE[1])
            rounded_up = np.ldexp(np.float32(1), np.where(exact, exponent - 1, exponent))
            return np.where(sure, rounded_up, np.float32("nan"))


RULES = ScaleRule(False), ScaleRule(False, least=1e-10), ScaleRule(True)  # FlashInfer's experts follow the second


class ScaleMap(NamedTuple):
    block: tuple[int, int]
    map: Map
    exponents: bool  # a live scale is the one byte of its exponent, not a float32
    rule: ScaleRule

    def as_bytes(self, cells: np.ndarray, live_scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the live places and the values of all bytes of these blocks' scales."""
        places, cells = self.map.places(cells)
        scales = live_scales[cells]
        if self.exponents:
            return places, (scales.view(np.uint32) >> 23).astype(np.uint8)
        return (places[:, None] + np.arange(4)).ravel(), scales.view(np.uint8)


class Arrangement(NamedTuple):
    values: Map
    scaling: ScaleMap | None
