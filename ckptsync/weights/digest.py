"""Digests that add up. Content is identified by digest, never by its version label.

A digest is two sums modulo 2**64. Each adds, for every byte of a tensor, its value times a key made of the tensor's
seed and the byte's position. So boxes add up to their tensor however it is cut, and a change costs only its own bytes.
A key is the product of one for the position's page of 4096 bytes and one for its place in the page.
This finds accidents, and is no signature.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import int64 as i64
from numpy import uint8 as u8
from numpy import uint32 as u32
from numpy import uint64 as u64

from ckptsync.device.jit import cached_njit
from ckptsync.device.native import copy_bytes, helper, pointer, table, vector_at
from ckptsync.weights.boxes import BOX

PAGE = 4096
CACHED = 4 * PAGE  # bytes that are copied at a time, and then digested from the cache
RUN = 16  # words that are summed at a time


def _splitmix(seed: Any, index: Any) -> Any:
    x = seed + u64(index) * u64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> u64(30))) * u64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> u64(27))) * u64(0x94D049BB133111EB)
    return x ^ (x >> u64(31))


_random = helper(_splitmix)
# One for each 32-bit word of a page, in each of the two sums.
_KEYS = _splitmix(u64(0), np.arange(1, PAGE // 2 + 1)).astype(u32) | 1


@helper
def page_keys(seed: Any, page: int) -> Any:
    return _random(seed, 2 * page + 1) | u64(1), _random(seed, 2 * page + 2) | u64(1)


@helper
def byte_keys(position: int) -> Any:
    word, shift = (position & PAGE - 1) >> 2, u64(8 * (position & 3))
    return u64(_KEYS[word]) << shift, u64(_KEYS[word + PAGE // 4]) << shift


@intrinsic
def _sum_runs(_: Any, words: Any, keys: Any, runs: Any) -> Any:
    """Sums words times their keys, RUN at a time. LLVM's own vectorizer takes half as long again."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        (words, keys, runs), i64, count = args, ir.IntType(64), RUN // 2
        pairs = ir.VectorType(i64, count)
        low, half, total = pairs([0xFFFFFFFF] * count), pairs([32] * count), cgutils.alloca_once_value(b, pairs(None))
        with cgutils.for_range(b, runs) as loop:
            at = b.mul(loop.index, i64(4 * RUN))
            values, own = (b.load(vector_at(b, b.add(start, at), 64, count), align=1) for start in (words, keys))
            even, odd = b.mul(b.and_(values, low), b.and_(own, low)), b.mul(b.lshr(values, half), b.lshr(own, half))
            b.store(b.add(b.load(total), b.add(even, odd)), total)
        return functools.reduce(b.add, (b.extract_element(b.load(total), i64(i)) for i in range(count)))

    return types.uint64(types.int64, types.int64, types.int64), emit


@helper
def _sum(address: int, size: int, position: int, seed: Any, lane: int) -> Any:
    """One of a digest's two sums, over bytes that lie within one page."""
    head, keys_at = min(size, -position & 3), i64(_KEYS.ctypes.data) + PAGE * lane
    count, start = (size - head) >> 2, ((position & PAGE - 1) + head) >> 2
    words, keys = pointer(address + head, u32), pointer(keys_at, u32)
    total = _sum_runs(address + head, keys_at + 4 * start, count // RUN)
    for i in range(count - count % RUN, count):
        total += u64(words[i]) * u64(keys[start + i])
    i = 0 if head else 4 * count
    while i < size:  # the bytes around those words
        total += u64(pointer(address, u8)[i]) * byte_keys(position + i)[lane]
        i += 1 + (4 * count if i + 1 == head else 0)
    return total * page_keys(seed, position >> 12)[lane]


@helper
def add_sums(box: Any, start: int, size: int, address: int, sums: int, lanes: int) -> None:
    """Digests the bytes at `address` as a box's, from its row-major offset `start` on. Adds `lanes` sums at `sums`."""
    width = box.rows * box.width if box.width == box.stride else box.width
    row, column, total = start // width, start % width, pointer(sums, u64)
    while size:
        position = box.origin + row * box.stride + column
        count = min(size, width - column, PAGE - (position & PAGE - 1))
        for lane in range(lanes):
            total[lane] += _sum(address, count, position, box.seed, lane)
        address, size, column = address + count, size - count, column + count
        if column == width:
            row, column = row + 1, 0


@helper
def fill(box: Any, start: int, size: int, source: int, save: int, sums: int) -> None:
    """Fills `size` bytes of a box, from the row-major offset `start` on, and adds their digest to that at `sums`.

    The new bytes lie at `source`, and the old ones go to `save + start`. Either address may be 0, for none.
    """
    width = box.rows * box.width if box.pitch == box.width == box.stride else box.width
    row, column, done = start // width, start % width, i64(0)
    while done < size:
        address, position = box.address + row * box.pitch + column, box.origin + row * box.stride + column
        count = min(size - done, width - column, CACHED - (position & PAGE - 1))
        if save:
            copy_bytes(address, save + start + done, count)
        if source:
            copy_bytes(source + done, address, count)
        add_sums(box, start + done, count, address, sums, i64(2))
        done, column = done + count, column + count
        if column == width:
            row, column = row + 1, 0


@cached_njit(nogil=True)
def _replace(sources: Any, targets: Any, saves: Any, sums: int) -> None:
    for i in range(len(targets)):
        source, target = sources[i], targets[i]
        joined = source.pitch == source.width or not source.address
        size = target.rows * target.width if joined else target.width
        if not size:
            continue
        for row in range(1 if joined else target.rows):
            fill(target, row * size, size, source.address + row * source.pitch, saves[i], sums + 16 * i)


def replace(sources: np.ndarray, targets: np.ndarray, saves: np.ndarray) -> np.ndarray:
    """Copies as `copy` does, but first saves each target's old bytes at its address in `saves`, unless that is 0."""
    if len(saves) != len(targets) or not all(np.array_equal(sources[f], targets[f]) for f in ("rows", "width")):
        raise ValueError("boxes are copied to boxes of the same shape")
    sums = np.zeros((len(targets), 2), u64)
    _replace(table(sources, BOX), table(targets, BOX), table(saves, i64), sums.ctypes.data)
    return sums


def copy(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Copies box to box. Returns the digests of what was written, even if the sources change meanwhile."""
    return replace(sources, targets, np.zeros(len(targets), i64))


def equal(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Compares digests row by row. It is many times quicker than `all(1)`."""
    return np.asarray((one[:, 0] == other[:, 0]) & (one[:, 1] == other[:, 1]))


def digests(boxes: np.ndarray) -> np.ndarray:
    """The digest of each box, as two uint64."""
    nowhere = boxes.copy()
    nowhere["address"] = 0
    return copy(nowhere, boxes)


@cached_njit(nogil=True)
def _gather(addresses: Any, sizes: Any, target: int) -> None:
    for i in range(len(addresses)):
        copy_bytes(addresses[i], target, sizes[i])
        target += sizes[i]


def gather(addresses: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Copies spans of memory into one array, end to end."""
    addresses, sizes = table(addresses, i64), table(sizes, i64)
    if len(addresses) != len(sizes) or (sizes < 0).any():
        raise ValueError("each address needs a size, and none may be negative")
    joined = np.empty(sizes.sum(), u8)
    _gather(addresses, sizes, joined.ctypes.data)
    return joined
