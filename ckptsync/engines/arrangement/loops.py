"""Compiled loops over the single bytes of a weight that its kernel has rearranged.

An offset counts bytes of the weight in checkpoint form, a place counts bytes of its live storage, and a position counts
bytes of the mirror. A block's peak is the magnitude of its largest code, and its witness is the position of such a
code. Its sum is a checksum of its codes, which shows whether a block that is read whole is undamaged.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit
from numpy import float32 as f32
from numpy import uint8 as u8
from numpy import uint64 as u64

from ckptsync.device.host import weight_of
from ckptsync.device.jit import cached_njit
from ckptsync.formats.cpu import to_e4m3
from ckptsync.formats.scheme import FP8

SIGN, MAGNITUDE = 0x80, 0x7F
NUMBERS = torch.arange(SIGN, dtype=torch.uint8, device="cpu").view(FP8).float().numpy()  # by magnitude


class Geometry(NamedTuple):
    matrices: np.ndarray  # these three are the values' map
    rows: np.ndarray
    columns: np.ndarray
    height: int  # of a block
    width: int
    block_columns: np.ndarray  # for each column, that of its block in the grid


@njit(inline="always")
def _grid(geometry: Any) -> Any:
    return -(-len(geometry.rows) // geometry.height), -(-len(geometry.columns) // geometry.width)


@njit(inline="always")
def _line(geometry: Any, line: Any) -> Any:
    """For one row of the stack, returns its place and its first block."""
    matrix, row = divmod(line, len(geometry.rows))
    grid_rows, grid_columns = _grid(geometry)
    first_block = (matrix * grid_rows + row // geometry.height) * grid_columns
    return geometry.matrices[matrix] + geometry.rows[row], first_block


@njit(inline="always")
def _corner(geometry: Any, block: Any) -> Any:
    """Returns a block's offset, height and width. A block at a matrix's edge is smaller than the others."""
    rows, columns = len(geometry.rows), len(geometry.columns)
    grid_rows, grid_columns = _grid(geometry)
    matrix, row = divmod(block // grid_columns, grid_rows)
    top, left = row * geometry.height, block % grid_columns * geometry.width
    return (matrix * rows + top) * columns + left, min(geometry.height, rows - top), min(geometry.width, columns - left)


@njit(inline="always")
def _requantized(code: Any, scale: Any, live_scale: Any) -> Any:
    number = f32(f32(NUMBERS[code & MAGNITUDE] * scale) * f32(f32(1) / live_scale))
    return u8(u8(to_e4m3(number)) | (code & SIGN))


@cached_njit(nogil=True, error_model="numpy")
def locate(geometry: Any, offsets: Any, origin: int, places: Any, blocks: Any) -> None:
    """Fills in the place, plus `origin`, and the block of each offset."""
    columns = len(geometry.columns)
    start, place, block = -columns, 0, 0
    for i in range(len(offsets)):
        if not start <= offsets[i] < start + columns:
            line = offsets[i] // columns
            start = line * columns
            place, block = _line(geometry, line)
        column = offsets[i] - start
        places[i], blocks[i] = origin + place + geometry.columns[column], block + geometry.block_columns[column]


@cached_njit(nogil=True, error_model="numpy")
def advance(geometry: Any, offsets: Any, codes: Any, replaced: Any, blocks: Any, positions: Any, state: Any) -> None:
    """Updates the blocks' sums for these changes, and raises each peak that a new code exceeds."""
    (_, corners, pitches), (peaks, witnesses, sums) = positions, state
    for i in range(len(offsets)):
        block = blocks[i]
        sums[block] += (u64(codes[i]) - u64(replaced[i])) * weight_of(offsets[i])
        if codes[i] & MAGNITUDE > peaks[block]:
            row, column = divmod(offsets[i] - _corner(geometry, block)[0], len(geometry.columns))
            peaks[block], witnesses[block] = codes[i] & MAGNITUDE, corners[block] + row * pitches[block] + column


@cached_njit(nogil=True, error_model="numpy")
def read_blocks(geometry: Any, data: Any, blocks: Any, positions: Any, state: Any) -> None:
    """Reads these blocks whole from the mirror, and fills in their peaks, witnesses and sums."""
    (_, corners, pitches), (peaks, witnesses, sums) = positions, state
    for block in blocks:
        offset, height, width = _corner(geometry, block)
        peak, start, total = u8(0), corners[block], u64(0)
        for row in range(height):
            at, highest = corners[block] + row * pitches[block], u8(0)
            codes, first = data[at : at + width], offset + row * len(geometry.columns)
            for column in range(width):
                highest = max(highest, u8(codes[column] & MAGNITUDE))
            for column in range(width):
                total += u64(codes[column]) * weight_of(first + column)
            if highest > peak:
                peak, start = highest, at
        while data[start] & MAGNITUDE != peak:
            start += 1
        peaks[block], witnesses[block], sums[block] = peak, start, total


@cached_njit(nogil=True, error_model="numpy")
def spell_out(geometry: Any, data: Any, blocks: Any, corners: Any, pitches: Any, offsets: Any, codes: Any) -> int:
    """Fills in the offset and code of every byte of these blocks, and returns their number."""
    count = 0
    for block in blocks:
        offset, height, width = _corner(geometry, block)
        for row in range(height):
            for column in range(width):
                offsets[count] = offset + row * len(geometry.columns) + column
                codes[count] = data[corners[block] + row * pitches[block] + column]
                count += 1
    return count


@cached_njit(nogil=True, error_model="numpy")
def requantize(codes: Any, blocks: Any, scales: Any, live_scales: Any) -> None:
    for i in range(len(codes)):
        if scales[blocks[i]] != live_scales[blocks[i]]:
            codes[i] = _requantized(codes[i], scales[blocks[i]], live_scales[blocks[i]])


@njit(inline="always")
def _holds_run(geometry: Any, codes: Any, offset: int, scales: Any, live_scales: Any, storage: Any) -> bool:
    columns, done = len(geometry.columns), 0
    while done < len(codes):
        line, left = divmod(offset + done, columns)
        place, block = _line(geometry, line)
        block += geometry.block_columns[left]
        count = min(len(codes) - done, columns - left, geometry.width - left % geometry.width)
        is_requantized = len(scales) > 0 and scales[block] != live_scales[block]
        for i in range(count):
            code = codes[done + i]
            if is_requantized:
                code = _requantized(code, scales[block], live_scales[block])
            if storage[place + geometry.columns[left + i]] != code:
                return False
        done += count
    return True


@cached_njit(nogil=True, error_model="numpy")
def holds(geometry: Any, data: Any, routes: Any, scales: Any, live_scales: Any, storage: Any) -> bool:
    """Whether live `storage` has the codes of `data` that `routes` select. With empty scales, none is requantized."""
    for start, offset, rows, width, pitch, live_pitch in routes:
        for row in range(rows):
            codes = data[start + row * pitch : start + row * pitch + width]
            if not _holds_run(geometry, codes, offset + row * live_pitch, scales, live_scales, storage):
                return False
    return True
