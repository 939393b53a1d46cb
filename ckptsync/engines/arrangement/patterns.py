"""Test values for a kernel's post-processing. Marks show where each cell goes, and random blocks test a rule."""

import math

import numpy as np

from ckptsync.engines.arrangement import Map, StackShape
from ckptsync.engines.arrangement.loops import MAGNITUDE, SIGN
from ckptsync.replica.writer import NoPatchError

# A block's peak and its scale: the common case, on both sides of 224, where a block starts to be requantized, around
# the floors of its maximum and of its scale, and with scales that are no power of two.
CASES = (
    (0x7E, 2**-9),
    (0x76, 2**-9),
    (0x77, 2**-12),
    (0x7E, 2**-22),
    (0x76, 2**-22),
    (0x00, 2**-22),
    (0x60, 2**-30),
    (0x7E, 1e-12),
    (0x7E, 0.00123),
    (0x52, 3.7),
    (0x03, 2**-4),
    (0x7E, 2**2),
)
DIGITS = 3  # of a mark, each in a run of its own


def random_floats(out: np.ndarray, itemsize: int, rng: np.random.Generator) -> None:
    """Fills bytes with finite floats of 16 bits or more."""
    out[:] = np.frombuffer(rng.bytes(len(out)), np.uint8)
    high = out[itemsize - 1 :: itemsize]
    high ^= (high & 0x7C == 0x7C).view(np.uint8) << 2


def random_bytes(out: np.ndarray, allowed: np.ndarray, rng: np.random.Generator) -> None:
    """Fills `out` with a random choice of the `allowed` bytes."""
    out[:] = np.resize(allowed, 256).astype(np.uint8)[np.frombuffer(rng.bytes(len(out)), np.uint8)]


def random_blocks(
    codes: np.ndarray, scales: np.ndarray, block: tuple[int, int], first_case: int, rng: np.random.Generator
) -> None:
    """Fills a stack of FP8 matrices and their scales. The blocks take the cases in turn, from `first_case` on."""
    turns = first_case + rng.permutation(scales.size).reshape(scales.shape)
    peaks, chosen = (np.array(column)[turns % len(CASES)] for column in zip(*CASES, strict=True))
    scales[:] = np.ldexp(chosen, np.where(turns < len(CASES), 0, rng.integers(-6, 7, scales.shape)))
    for matrix, own in zip(codes, peaks.astype(np.uint8), strict=True):
        noise = np.frombuffer(rng.bytes(matrix.size), np.uint8).reshape(matrix.shape)
        limits = own.repeat(block[1], axis=1).repeat(block[0], axis=0)[: len(matrix), : matrix.shape[1]]
        matrix[:] = np.minimum(noise & MAGNITUDE, limits) | noise & SIGN


class Marks:
    """Numbers that are written into a stack and read back after post-processing, to learn where its cells go.

    Only the first row and column of the first matrix, and the first cell of each other matrix, are marked. Each run
    writes one digit. The second digit has symbols of its own, so the marked cells are those that differ in the first
    two runs.
    """

    def __init__(self, base: int, zeros: tuple[int, int], background: int) -> None:
        self._base, self._zeros, self._background = base, (*zeros, zeros[0]), background

    def fill(self, stack: np.ndarray, digit: int) -> None:
        if (count := sum(stack.shape)) > self._base**DIGITS:
            raise NoPatchError("it is too large to probe")
        symbols = np.arange(count) // self._base**digit % self._base + self._zeros[digit]
        matrices, rows, columns = np.split(symbols, np.cumsum(stack.shape[:2]))
        stack[:] = self._background
        stack[0, 0, :], stack[0, :, 0], stack[:, 0, 0] = columns, rows, matrices

    def read(self, runs: list[np.ndarray], shape: StackShape, start: int, cell_bytes: int) -> Map:
        """Works out the map from `runs`, the live cells after each digit, which begin at byte `start` of storage."""
        cells = np.flatnonzero(runs[0] != runs[1])
        digits = np.array([run[cells].astype(np.int64) - zero for run, zero in zip(runs, self._zeros, strict=True)])
        numbers = self._base ** np.arange(DIGITS) @ digits
        matrices, rows, columns = np.split(np.arange(sum(shape)), np.cumsum(shape[:2]))
        rows[0] = columns[0] = 0
        found, repeats = np.unique(numbers, return_counts=True)
        if not np.array_equal(found, np.unique(np.concatenate([matrices, rows, columns]))):
            raise NoPatchError("its kernel changes values in an unknown way")

        order = np.argsort(numbers, kind="stable")
        table = np.full((sum(shape), repeats.max()), -1)
        table[numbers[order], np.arange(len(cells)) - np.repeat(repeats.cumsum() - repeats, repeats)] = cells[order]
        lines, steps = table[rows], table[:, 0] - table[0, 0]
        matrix_steps, column_steps = steps[matrices], steps[columns]
        lowest = lines[:, 0].min() + matrix_steps.min() + column_steps.min()
        highest = lines.max() + matrix_steps.max() + column_steps.max()
        if lowest < 0 or highest >= len(runs[0]):
            raise NoPatchError("its kernel moves rows and columns in no regular way")
        places = np.where(lines < 0, -1, start + lines * cell_bytes)
        return Map(matrix_steps * cell_bytes, places, column_steps * cell_bytes)


# Every block keeps a code of 448 and a power of two for its scale, so requantizing leaves these marks as they are.
VALUE_MARKS = Marks(base=120, zeros=(0, SIGN), background=0x7E)
EXPONENT_MARKS = Marks(base=30, zeros=(107, 137), background=167)


def rounds_for(blocks: int) -> int:
    """How many runs it takes to put a weight with this many blocks through every case."""
    return math.ceil(len(CASES) / blocks)
