"""The pass on the CPU. It makes tiles of the mirror out of the source, a few rows at a time so as to stay in cache."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic
from numpy import int64 as i64
from numpy import uint8 as u8
from numpy import uint64 as u64

from ckptsync.device.jit import cached_njit
from ckptsync.device.native import bit_count, helper, pointer, prefetch, scratch, table, vector_at
from ckptsync.formats.casts import FP8, FP32, all_finite, cast, item_size
from ckptsync.formats.cpu import find_scales, quantize_row
from ckptsync.source.jobs import JOB
from ckptsync.weights import delta, frame
from ckptsync.weights.boxes import BOX, sizes
from ckptsync.weights.digest import add_sums, fill

CACHED = 8192  # bytes that are made at a time, unless one row has more
BAND = 32  # rows that are cast at a time from a source whose rows are not contiguous
LINE = 64  # bytes that are compared at a time
NOTE = 16 + LINE  # of a line that differs: its offset, a bit for each byte that does, and the differences


@intrinsic
def _subtract_line(_: Any, new: Any, old: Any, differences: Any) -> Any:
    """Stores `new - old` for the bytes of one line. Returns a bit for each difference that is not 0."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        new, old, target = (vector_at(builder, address, 8, LINE) for address in args)
        differences = builder.sub(builder.load(new, align=1), builder.load(old, align=1))
        builder.store(differences, target, align=1)
        return builder.bitcast(builder.icmp_unsigned("!=", differences, differences.type(None)), ir.IntType(LINE))

    return types.int64(types.int64, types.int64, types.int64), emit


@helper
def _compare(tile: Any, start: int, size: int, made: int, notes: int, ahead: int) -> Any:
    """Notes how `made` differs from `size` bytes of a tile. Returns the end of the notes, and how many bytes differ."""
    count, held = 0, tile.address + start
    for at in range(0, size, LINE):
        if ahead:
            prefetch(ahead + at)
        if at + LINE <= size:
            mask = _subtract_line(made + at, held + at, notes + 16)
        else:
            mask = 0
            for i in range(size - at):
                difference = u8(pointer(made, u8)[at + i] - pointer(held, u8)[at + i])
                pointer(notes + 16, u8)[i] = difference
                mask |= i64(difference != 0) << i
        # Written blindly, and kept only if needed: a branch here would be mispredicted.
        pointer(notes, i64)[0], pointer(notes, i64)[1] = start + at, mask
        notes, count = notes + (NOTE if mask else 0), count + bit_count(mask)
    return notes, count


@helper
def _write(tile: Any, notes: int, count: int, sums: int, frames: int, work: int) -> int:
    """Applies the noted changes to a tile, and encodes them as a frame at `frames`. Returns the frame's end."""
    offsets_at = work + frame.WORK
    differences_at = offsets_at + 8 * (count + delta.AHEAD)
    offsets, differences, mask = pointer(offsets_at, i64), pointer(differences_at, u8), pointer(notes, u64)[1]
    for i in range(count):
        at = i64(trailing_zeros(mask))
        offsets[i], differences[i] = pointer(notes, i64)[0] + at, pointer(notes + 16, u8)[at]
        mask &= mask - u64(1)
        done = (bit_count(i64(mask)) - 1) >> 63  # all ones if the next note is due, without a branch
        mask, notes = mask | pointer(notes + NOTE, u64)[1] & u64(done), notes + (NOTE & done)
    delta.add(tile, tile.address, offsets, differences, count, sums)
    return frame.encode(offsets_at, differences_at, count, frames, work)


@helper
def _make(job: Any, following: Any, tile: Any, limit: float, save: int, sums: int, areas: Any) -> Any:
    """Makes a job's values, and leaves its scales in their area. Returns how many bytes differ, and if all is finite.

    With a negative `limit` it writes the values to the tile. Otherwise it only notes how they differ, and stops once
    more than `limit` bytes do. It adds their digest at `sums`. When it only notes, it adds just the first lane, which
    no damage to one word escapes.
    """
    work, peaks, codes, scales, notes, _ = areas
    quantized, cols = job.stored == FP8, tile.width // item_size(job.stored)
    kind, together = job.rounding if quantized else job.stored, max(CACHED // tile.width, 1)
    strided = job.column_stride != item_size(job.given)
    height = job.height if quantized else max(together, BAND) if strided else together
    count, finite = 0, True
    for top in range(0, tile.rows, height):
        source, rows = job.address + top * job.row_stride, min(height, tile.rows - top)
        ahead, ahead_stride = source + rows * job.row_stride, job.row_stride  # the next band, to prefetch
        if top + rows == tile.rows:
            ahead, ahead_stride = following.address, following.row_stride
        band, pitch = cast(source, job.row_stride, job.column_stride, rows, cols, job.given, kind, work)
        if quantized:
            find_scales(band, pitch, rows, cols, kind, job.width, job.ue8m0 != 0, scales, peaks)
        run = together if quantized or pitch == tile.width else 1
        for first in range(0, rows, run):
            start, size = (top + first) * tile.width, min(run, rows - first) * tile.width
            made, later = band + first * pitch, ahead + first * ahead_stride
            if quantized:
                for at in range(0, size, cols):
                    quantize_row(made, cols, kind, job.width, scales, codes + at, later, tile.address + start + at)
                    made, later = made + pitch, later + ahead_stride
                made, later = codes, 0
            else:
                finite &= all_finite(made, size, kind)
            if limit < 0:
                fill(tile, start, size, made, save, sums)
            else:
                notes, more = _compare(tile, start, size, made, notes, later)
                add_sums(tile, start, size, made, sums, i64(1))
                count += more
                if count > limit:
                    return count, finite
        if quantized:
            scales += 4 * ((cols + job.width - 1) // job.width)
    return count, finite


@cached_njit(nogil=True, error_model="numpy")
def _run(
    jobs: Any, boxes: Any, densest: float, saves: Any, entries: Any, made: Any, finite: Any, dense: Any, areas: Any
) -> None:
    """Does the jobs: as deltas, or whole if `densest` is negative. Each has two entries: its tile's and its scales'."""
    work, _, _, scales, notes, frames = areas
    end = frames
    for e in range(2 * len(jobs)):
        j, sums, count = e >> 1, i64(made.ctypes.data) + 16 * e, i64(0)
        if entries[e].number < 0 or dense[j]:
            continue
        tile = boxes[entries[e].number]
        size = tile.rows * tile.width
        if size and not e & 1:
            following = jobs[min(j + 1, len(jobs) - 1)]
            count, finite[j] = _make(jobs[j], following, tile, densest * size, saves[j, 0], sums, areas)
            dense[j] = 0 <= densest * size < count
        elif size:
            finite[j] = all_finite(scales, size, i64(FP32))
            if densest < 0:
                fill(tile, i64(0), size, scales, saves[j, 1], sums)
            else:
                count = _compare(tile, i64(0), size, scales, notes, i64(0))[1]
                add_sums(tile, i64(0), size, scales, sums, i64(1))
        if count and not dense[j]:
            end = _write(tile, notes, count, i64(entries.ctypes.data) + e * entries.itemsize + delta.SUMS, end, work)
            entries[e].end, entries[e].count = end - frames, count


@cached_njit(error_model="numpy")
def _measure(jobs: Any, boxes: Any) -> Any:
    """The bytes that `_run` needs for a cast band, a row, scales and notes. The first is -1 if a job does not fit."""
    band = row = scales = notes = 0
    for j in range(len(jobs)):
        job = jobs[j]
        if not 0 <= job.tile < len(boxes):
            return -1, 0, 0, 0
        tile = boxes[job.tile]
        if tile.rows > 1 and tile.pitch != tile.width:
            return -1, 0, 0, 0
        height = max(CACHED // max(tile.width, 1), BAND)
        if job.stored == FP8:
            if min(job.height, job.width) < 1 or not 0 <= job.scales < len(boxes):
                return -1, 0, 0, 0
            height, grid = job.height, boxes[job.scales]
            if grid.rows != -(-tile.rows // height) or grid.width != 4 * -(-tile.width // job.width):
                return -1, 0, 0, 0
            scales = max(scales, grid.rows * grid.width)
        band, row = max(band, 8 * (min(height, tile.rows) + 1) * tile.width), max(row, tile.width)
        notes = max(notes, NOTE * (max(tile.rows * tile.width, scales) // LINE + tile.rows + 2))
    return band, row, scales, notes


def _pass(jobs: np.ndarray, boxes: np.ndarray, densest: float, saves: np.ndarray) -> tuple[np.ndarray, ...]:
    jobs, boxes = table(jobs, JOB), table(boxes, BOX)
    band, row, scales, notes = _measure(jobs, boxes)
    if band < 0 or saves.shape != (len(jobs), 2):
        raise ValueError("the jobs do not fit their tiles")  # the kernel checks no bounds
    entries = np.zeros(2 * len(jobs), delta.ENTRY)
    entries["number"][::2], entries["number"][1::2] = jobs["tile"], np.where(jobs["stored"] == FP8, jobs["scales"], -1)
    changes = frames = 0
    if densest >= 0:
        touched = sizes(boxes[entries["number"][entries["number"] >= 0]])
        changes, frames = frame.WORK + 9 * (int(touched.max(initial=0)) + delta.AHEAD), frame.room(touched, touched)
    needs = max(band, changes), 2 * row, max(row, CACHED), scales, notes, frames
    starts = np.cumsum([0, *(need + -need % LINE for need in needs)])
    memory = scratch(starts[-1])
    finite, dense = np.ones(len(jobs), bool), np.zeros(len(jobs), bool)
    made, areas = np.zeros((len(jobs), 2, 2), u64), tuple((memory.ctypes.data + starts[:-1]).tolist())
    _run(jobs, boxes, densest, saves, entries, made, finite, dense, areas)
    return entries, memory[starts[-2] :], made, finite, dense


def step(
    jobs: np.ndarray, boxes: np.ndarray, densest: float, digests: np.ndarray
) -> tuple[delta.Delta, np.ndarray, np.ndarray]:
    """Overwrites the bytes that differ. Returns their delta, and for each job whether it is finite, and given up.

    A job is given up as soon as more than the share `densest` of its tile's bytes differ. Its tiles then stay as they
    were, and only `overwrite` can tell whether it is finite.

    A job is also given up if its tile was damaged: its changes do not lead from `digests`, which has a row for each
    box, to the digest of what it made. A damaged byte that happens to have its new value shows in no other way.
    """
    entries, frames, made, finite, dense = _pass(jobs, boxes, max(float(densest), 0.0), np.zeros((len(jobs), 2), i64))
    numbers, sums = entries["number"], entries["sums"]
    fits = (digests[numbers, 0] + sums[:, 1, 0] - sums[:, 0, 0] == made[:, :, 0].ravel()) | (numbers < 0)
    damaged = ~(fits[::2] & fits[1::2] | dense)
    if damaged.any():
        entries, frames = delta.among(entries, frames, ~damaged.repeat(2))
    return delta.collect(entries, frames), finite, dense | damaged


def overwrite(jobs: np.ndarray, boxes: np.ndarray, saves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Writes tiles whole. Returns for each job the digests of its tile and of its scales, and whether it is finite.

    `saves` has two addresses for each job, at which to keep the old bytes of the tile and of the scales. 0 keeps none.
    """
    _, _, made, finite, _ = _pass(jobs, boxes, -1.0, table(saves, i64))
    return made, finite
