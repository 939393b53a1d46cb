"""The codec of a frame: the changes of one box, as row-major offsets and differences modulo 256.

A frame is a stream of bits, lowest first, padded with zeros to a whole byte. It starts with its number of changes: six
bits for that number's length, then the number. The changes follow in groups of GROUP. A group of n has:

- the subset of its differences that are not +1 or -1, and a list of their magnitudes less 2;
- one bit. If it is set, the subset of its offsets that are odd follows, and gaps are halved. That suits 16-bit values;
- a list of the gaps, which count unchanged bytes. Each is doubled, and gets 1 added if its difference is negative.

A subset is its size, in as many bits as n has, then a list of how many changes are skipped before each member.
A list, unless it is empty, is a parameter k in six bits, then its numbers. A number is z zeros, a one, and a remainder
of k + e bits that is added to (z - e + 2**e - 1) << k, where e = max(z - t, 0). That is Rice's code up to z = t, and
exponential beyond, so that a cluster of changes does not make the long gap before it dear.

`at` counts bits from a frame's `start`. The decoder's is past `end` once it has failed.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import int64 as i64
from numpy import uint8 as u8

from ckptsync.device.native import bit_length, helper, pointer

GROUP = 1024
RICE, EXPONENTIAL = 5, 0  # t: for gaps and subsets, and for magnitudes
WIDEST = 50  # bits in a remainder
SLACK = 16 * GROUP  # bytes after a frame that may be read, since the end is looked for only after each list
WORK = 16 * GROUP  # bytes that `encode` and `decode` need at `work`


def room(counts: np.ndarray, sizes: np.ndarray) -> int:
    """The most bytes that `encode` touches, for frames of `counts` changes in boxes of `sizes`.

    A list takes at most 7 bits for each number, and 6 for each bit of a number's own.
    """
    return int(np.minimum(64 * counts, 12 * sizes).sum()) + 32 * len(counts)


@helper
def _get(start: int, at: int, bits: int) -> int:
    return (pointer(start + (at >> 3), i64)[0] >> (at & 7)) & ((1 << bits) - 1)


@helper
def _append(start: int, at: int, pending: int, value: int, bits: int) -> Any:
    """Writes at most 56 bits. `pending` is what the byte at `at` holds so far. Returns the next `at` and `pending`."""
    pending |= value << (at & 7)
    pointer(start + (at >> 3), i64)[0] = pending
    return at + bits, pending >> (((at & 7) + bits) & 56)


@helper
def _put(start: int, at: int, value: int, bits: int) -> int:
    return _append(start, at, i64(pointer(start, u8)[at >> 3]), value, bits)[0]


@helper
def _put_list(start: int, at: int, numbers: Any, count: int, t: int) -> int:
    if not count:
        return at
    lengths, step = 0, 4 if count > 256 else 1
    for i in range(0, count, step):
        lengths += step * bit_length(numbers[i])
    # From the mean length, not the mean, which one long gap would spoil.
    k = (4 * lengths + (count if t else -2 * count)) // (4 * count) if 2 * lengths > count else 0
    at, pending = _append(start, at, i64(pointer(start, u8)[at >> 3]), k, i64(6))
    for i in range(count):
        z = numbers[i] >> k
        if t and z <= t:
            at, pending = _append(start, at, pending, (2 * (numbers[i] & (1 << k) - 1) + 1) << z, z + k + 1)
        else:
            past = numbers[i] - (t - 1 << k)
            bits = bit_length(past) - 1
            z = t + bits - k
            at, pending = _append(start, at, pending, 1 << z, z + 1)
            at, pending = _append(start, at, pending, past - (1 << bits), bits)
    return at


@helper
def _get_number(start: int, at: int, k: int, t: int) -> Any:
    """Reads a number of a list, and returns it with the next `at`. One that is too long comes back too large to use."""
    word = pointer(start + (at >> 3), i64)[0] >> (at & 7)
    z = trailing_zeros(word)
    if t and z <= t:
        return (z << k) + ((word >> z >> 1) & (1 << k) - 1), at + k + 1 + z
    bits = k + z - t
    if bits > WIDEST:
        return 1 << WIDEST + 4, at
    return (t - 1 << k) + (1 << bits) + _get(start, at + z + 1, bits), at + z + 1 + bits


@helper
def _put_subset(start: int, at: int, members: Any, size: int, n: int) -> int:
    last = -1
    for i in range(size):
        members[i], last = members[i] - last - 1, members[i]
    return _put_list(start, _put(start, at, size, bit_length(n)), members, size, i64(RICE))


@helper
def _get_subset(start: int, at: int, end: int, members: Any, n: int) -> Any:
    """Reads a subset into `members`, and returns its size and the next `at`."""
    size, at, last = _get(start, at, bit_length(n)), at + bit_length(n), -1
    k = _get(start, at, i64(6))
    if size and k > WIDEST:
        return 0, end + 1
    at += 6 if size else 0
    for i in range(size):
        skipped, at = _get_number(start, at, k, i64(RICE))
        last += skipped + 1
        if last >= n:
            return 0, end + 1
        members[i] = last
    return (size, at) if at <= end else (0, end + 1)


@helper
def encode(offsets_at: int, differences_at: int, count: int, start: int, work: int) -> int:
    """Makes a frame at `start` of rising int64 offsets and their differences, none of them 0. Returns its end."""
    members, numbers = pointer(work, i64), pointer(work + 8 * GROUP, i64)
    pointer(start, u8)[0] = 0
    at, last = _put(start, i64(0), count << 6 | bit_length(count), 6 + bit_length(count)), -1
    for first in range(0, count, GROUP):
        offsets, differences = pointer(offsets_at + 8 * first, i64), pointer(differences_at + first, np.int8)
        n, size, odd = min(GROUP, count - first), i64(0), i64(0)
        for i in range(n):
            members[size] = i
            size += u8(differences[i] + 1) > 2
        for i in range(size):
            numbers[i] = abs(i64(differences[members[i]])) - 2
        at = _put_list(start, _put_subset(start, at, members, size, n), numbers, size, i64(EXPONENTIAL))

        for i in range(n):
            odd += offsets[i] & 1
        halved = i64(8 * odd + 16 < n)
        at = _put(start, at, halved, i64(1))
        if halved:
            size = i64(0)
            for i in range(n):
                members[size] = i
                size += offsets[i] & 1
            at = _put_subset(start, at, members, size, n)

        for i in range(n):
            gap, last = offsets[i] - last - 1, offsets[i]
            numbers[i] = (gap & -2 if halved else 2 * gap) + (differences[i] < 0)
        at = _put_list(start, at, numbers, n, i64(RICE))
    return start + ((at + 7) >> 3)


@helper
def count_of(start: int, stop: int) -> int:
    """A frame's number of changes, or 0 if it is too short for them."""
    count = _get(start, i64(6), min(_get(start, i64(0), i64(6)), WIDEST))
    return count if count <= 8 * (stop - start) and bit_length(count) == _get(start, i64(0), i64(6)) else 0


@helper
def decode(start: int, stop: int, box_size: int, offsets_at: int, differences_at: int, work: int) -> bool:
    """Fills in `count_of` changes. Returns whether the frame is well-formed: then the offsets rise, within the box."""
    members, parities = pointer(work, i64), pointer(work + 8 * GROUP, u8)
    count, end, last = count_of(start, stop), 8 * (stop - start), -1
    at = 6 + bit_length(count)
    for first in range(0, count, GROUP):
        offsets, differences = pointer(offsets_at + 8 * first, i64), pointer(differences_at + first, u8)
        n = min(GROUP, count - first)
        for i in range(n):
            differences[i] = 1
        size, at = _get_subset(start, at, end, members, n)
        k, at = _get(start, at, i64(6)), at + (6 if size else 0)
        for i in range(size):
            magnitude, at = _get_number(start, at, k, i64(EXPONENTIAL))
            if magnitude > 126:
                return False
            differences[members[i]] = magnitude + 2
        if at >= end:
            return False

        halved, at = _get(start, at, i64(1)), at + 1
        if halved:
            size, at = _get_subset(start, at, end, members, n)
            for i in range(n):
                parities[i] = 0
            for i in range(size):
                parities[members[i]] = 1

        k, at = _get(start, at, i64(6)), at + 6
        if k > WIDEST:
            return False
        for i in range(n):
            number, at = _get_number(start, at, k, i64(RICE))
            if halved:
                last += 1 + (number & -2)
                last += (last ^ parities[i]) & 1
            else:
                last += 1 + (number >> 1)
            if last >= box_size:
                return False
            offsets[i], differences[i] = last, differences[i] * (1 - 2 * (number & 1))
        if at > end:
            return False
    return end - at < 8 and _get(start, at, end - at) == 0
