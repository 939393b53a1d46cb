"""Loops over raw addresses in host memory. The caller keeps that memory alive."""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, njit, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import uint8 as u8
from numpy import uint32 as u32
from numpy import uint64 as u64

from ckptsync.device.jit import cached_njit
from ckptsync.device.native import copy_bytes, emit_prefetch, pointer, prefetch_near

AHEAD = 32  # nearly every byte of a patch misses the cache, so this many are asked for at once
BATCH = 4096  # changes whose addresses stay in the cache between being worked out and being written
STREAMS = 4  # one core reads memory faster at several places at once
SMALL_SPAN = 1 << 16  # while such a span is read, the memory after it is fetched, which mostly is the next
STEP, START = 0x9E3779B2, 0x85EBCA6B  # of the weights in a checksum


@intrinsic
def _sum_lines(_: Any, address: Any, lines: Any, ahead: Any) -> Any:
    """The weighted sum of `STREAMS` stretches of `lines` cache lines each. LLVM's own vectors take twice as long."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        (address, lines, ahead), i32, i64 = args, ir.IntType(32), ir.IntType(64)
        words, pairs = ir.VectorType(i32, 16), ir.VectorType(i64, 8)
        low, half = pairs([0xFFFFFFFF] * 8), pairs([32] * 8)
        first = words([(START + STEP * word) % 2**32 for word in range(16)])
        total = cgutils.alloca_once_value(b, pairs([0] * 8))
        with cgutils.for_range(b, lines) as loop:
            for stream in range(STREAMS):
                line = b.add(loop.index, b.mul(lines, i64(stream)))
                at = b.add(address, b.mul(line, i64(64)))
                emit_prefetch(b, b.add(at, ahead), 1)
                values = b.load(b.inttoptr(at, pairs.as_pointer()), align=1)
                shift = b.insert_element(words(None), b.mul(b.trunc(line, i32), i32(16 * STEP % 2**32)), i32(0))
                plain = b.add(first, b.shuffle_vector(shift, shift, words(None)))
                weights = b.bitcast(b.xor(plain, b.shl(b.lshr(plain, words([16] * 16)), words([1] * 16))), pairs)
                even = b.mul(b.and_(values, low), b.and_(weights, low))
                odd = b.mul(b.lshr(values, half), b.lshr(weights, half))
                b.store(b.add(b.load(total), b.add(even, odd)), total)
        return functools.reduce(b.add, (b.extract_element(b.load(total), i32(lane)) for lane in range(8)))

    return types.uint64(types.int64, types.int64, types.int64), emit


@njit(inline="always")
def _reached(ends: Any, first: int, last: int) -> range:
    """Returns the numbers of the stretches, laid end to end, that reach between `first` and `last`."""
    return range(int(np.searchsorted(ends, first, side="right")), min(int(np.searchsorted(ends, last)) + 1, len(ends)))


@njit(inline="always")
def _overlap(ends: Any, number: int, first: int, last: int) -> Any:
    """Returns the part of stretch `number` that lies between `first` and `last`, counted from its start."""
    begin = ends[number - 1] if number else 0
    return max(first, begin) - begin, min(last, ends[number]) - begin


@cached_njit(nogil=True)
def copy_spans(spans: Any, ends: Any, first: int, last: int) -> None:
    """Copies bytes `first` to `last` of many spans. A row has a target and a source; `ends` adds up their sizes."""
    for number in _reached(ends, first, last):
        start, stop = _overlap(ends, number, first, last)
        copy_bytes(spans[number, 1] + start, spans[number, 0] + start, stop - start)


@cached_njit(nogil=True, error_model="numpy")
def spell(runs: Any, ends: Any, first: int, last: int, addresses: Any, values: Any) -> int:
    """Fills in changes `first` to `last` of these runs (see `patch.Runs`), and returns how many have an address."""
    count = u64(0)
    for number in _reached(ends, first, last):
        start, stop = _overlap(ends, number, first, last)
        run = runs[number]
        positions = carray(pointer(run[0] + 8 * start, np.int64), stop - start)
        given = carray(pointer(run[1] + start, u8), stop - start)
        corner, address, width, pitch, live_pitch = run[3], run[4], run[5], run[6], run[7]
        if width == pitch == live_pitch:
            for i in range(len(positions)):
                addresses[count + u64(i)] = address + positions[i] - corner
            copy_bytes(run[1] + start, np.int64(values.ctypes.data + count), len(given))
            count += u64(len(given))
            continue
        for i in range(len(positions)):
            row, column = divmod(positions[i] - corner, pitch)
            if column < width:
                addresses[count], values[count] = address + row * live_pitch + column, given[i]
                count += u64(1)
    return np.int64(count)  # type: ignore[return-value]


@njit(inline="always")
def weight_of(word: Any) -> Any:
    """Returns what a checksum multiplies a word by. It is odd, so any change shows, and varies, so order counts.

    The high bits are folded into the low ones. Evenly spaced weights would let evenly spaced changes cancel.
    """
    weight = u32(u32(u32(word) * u32(STEP)) + u32(START))
    return u64(u32(weight ^ u32(u32(weight >> u32(16)) << u32(1))))


@njit(inline="always")
def _term(offset: Any, byte: Any) -> Any:
    return (u64(byte) << u64(8 * (offset & 3))) * weight_of(offset >> 2)


@cached_njit(nogil=True)
def weighted_sums(starts: Any, sizes: Any, sums: Any) -> None:
    """Fills in each span's checksum: the sum of its 32-bit words, each times its `weight_of`."""
    for span in range(len(starts)):
        prefetch_near(starts[min(span + 4, len(starts) - 1)])
        memory, size = pointer(starts[span], u8), sizes[span]
        lines, words = size // (64 * STREAMS), carray(pointer(starts[span], u32), size // 4)
        total = _sum_lines(starts[span], lines, size if size <= SMALL_SPAN else 1024)
        for word in range(16 * STREAMS * lines, len(words)):
            total += u64(words[word]) * weight_of(word)
        for offset in range(size - size % 4, size):
            total += _term(offset, memory[offset])
        sums[span] = total


@cached_njit(nogil=True)
def adjust_sums(starts: Any, sizes: Any, sums: Any, addresses: Any, replaced: Any, values: Any) -> None:
    """Updates the spans' sums for these changed bytes. If `replaced` is None, it also writes the bytes.

    `starts` must rise.
    """
    span, start, size, moved, last = 0, 0, 0, u64(0), len(addresses) - 1
    for i in range(len(addresses)):
        if u64(addresses[i] - start) >= u64(size) and len(starts):
            sums[span] += moved
            span, moved = max(np.searchsorted(starts, addresses[i], side="right") - 1, 0), u64(0)
            start, size = starts[span], sizes[span]
        if replaced is None:
            prefetch_near(addresses[u64(min(i + AHEAD, last))])
            byte = pointer(addresses[i], u8)
            old, byte[0] = byte[0], values[i]
        else:
            old = replaced[i]
        if u64(addresses[i] - start) < u64(size):
            moved += _term(addresses[i] - start, u64(values[i]) - u64(old))
    if len(starts):
        sums[span] += moved


@cached_njit(nogil=True)
def write_runs(runs: Any, ends: Any, first: int, last: int, starts: Any, sizes: Any, sums: Any) -> None:
    """Writes changes `first` to `last`, and moves the sums of the spans that they fall in."""
    addresses, values = np.empty(BATCH, np.int64), np.empty(BATCH, np.uint8)
    for at in range(first, last, BATCH):
        count = spell(runs, ends, at, min(at + BATCH, last), addresses, values)
        adjust_sums(starts, sizes, sums, addresses[:count], None, values[:count])
