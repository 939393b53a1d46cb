"""Deltas: which bytes of some boxes changed, and by how much. Each box has a frame of its own."""

from typing import Any, NamedTuple

import numpy as np
from numpy import int64 as i64
from numpy import uint8 as u8
from numpy import uint32 as u32
from numpy import uint64 as u64

from ckptsync import limits
from ckptsync.device.jit import cached_njit
from ckptsync.device.native import helper, pointer, prefetch, scratch, table
from ckptsync.errors import ReplicaError
from ckptsync.weights import frame
from ckptsync.weights.boxes import BOX, sizes
from ckptsync.weights.digest import byte_keys, page_keys

AHEAD = 32  # nearly every change misses the cache, so this many are asked for at once


class Delta(NamedTuple):
    """The changed bytes of some boxes, as a frame for each, with their digests before and after."""

    numbers: np.ndarray  # of the boxes that changed
    ends: np.ndarray  # of each one's frame
    frames: np.ndarray
    replaced: np.ndarray  # for each, the digest of only the changed bytes, as they were
    written: np.ndarray  # and as they are
    count: int  # type: ignore[assignment]  # of changed bytes


class Applied(NamedTuple):
    """What `apply` has changed."""

    positions: np.ndarray  # of every changed byte: its address, less the origin
    replaced: np.ndarray  # as in a Delta, but of the bytes that were really there
    written: np.ndarray


# What a kernel notes of each frame that it makes. Rows that it leaves zero stand for no frame.
ENTRY = np.dtype([("number", i64), ("end", i64), ("count", i64), ("sums", u64, (2, 2))])
SUMS = 24  # the offset of "sums" in an entry


def collect(entries: np.ndarray, frames: np.ndarray) -> Delta:
    """Makes a delta of the entries and frames that a kernel has written."""
    made = entries[entries["count"] > 0]
    numbers, ends, sums = made["number"].copy(), made["end"].copy(), made["sums"]
    size = ends[-1] if len(ends) else 0
    return Delta(numbers, ends, frames[:size].copy(), sums[:, 0].copy(), sums[:, 1].copy(), int(made["count"].sum()))


def among(entries: np.ndarray, frames: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Picks the `chosen` entries, and their frames. Entries that have no frame are dropped."""
    has_frame = entries["count"] > 0
    entries, chosen = entries[has_frame], chosen[has_frame]
    lengths = np.diff(entries["end"], prepend=0)
    entries["end"] = np.cumsum(lengths * chosen)
    return entries[chosen], frames[: lengths.sum()][chosen.repeat(lengths)]


@helper
def _locate(box: Any, offsets: Any, count: int, origin: int) -> None:
    """Turns rising offsets within a box into addresses, less `origin`."""
    shift, row_end = box.address - origin, box.rows * box.width if box.pitch == box.width else box.width
    for i in range(count):
        if offsets[i] >= row_end:
            row = offsets[i] // box.width
            shift, row_end = box.address - origin + row * (box.pitch - box.width), (row + 1) * box.width
        offsets[i] += shift


@helper
def add(box: Any, origin: int, positions: Any, differences: Any, count: int, sums: int) -> None:
    """Adds differences to the bytes at `origin + positions`, and their digests before and after to those at `sums`.

    To prefetch, it reads AHEAD positions past the last, whatever they hold.
    """
    memory, total, i = pointer(origin, u8), pointer(sums, u64), 0
    joined = box.rows == 1 or box.pitch == box.width == box.stride
    shift, row_end = i64(0), box.address - origin
    while i < count:  # a page of one row at a time
        if positions[i] >= row_end:
            row = 0 if joined else (origin + positions[i] - box.address) // box.pitch
            start = box.address - origin + row * box.pitch
            shift, row_end = box.origin + row * box.stride - start, start + box.width * (box.rows if joined else 1)
        page = (positions[i] + shift) >> 12
        end = min(row_end, ((page + 1) << 12) - shift)
        old_first = old_second = new_first = new_second = u64(0)
        while i < count and positions[i] < end:
            prefetch(origin + positions[i + AHEAD])
            at = positions[i]
            old, (first, second) = u64(memory[at]), byte_keys(at + shift)
            new = u64(u8(old + differences[i]))
            memory[at] = new
            old_first, old_second = old_first + old * first, old_second + old * second
            new_first, new_second = new_first + new * first, new_second + new * second
            i += 1
        first, second = page_keys(box.seed, page)
        total[0] += old_first * first
        total[1] += old_second * second
        total[2] += new_first * first
        total[3] += new_second * second


@cached_njit(nogil=True)
def _count(frames: int, ends: Any, counts: Any) -> None:
    for i in range(len(ends)):
        counts[i] = frame.count_of(frames + (ends[i - 1] if i else 0), frames + ends[i])


@cached_njit(nogil=True)
def _apply(
    boxes: Any, frames: int, ends: Any, counts: Any, origin: int, backwards: bool, out: int, sums: int, work: int
) -> int:
    """Applies a frame to each box. Returns -1, or the number of a malformed frame, before any byte is written."""
    differences, done = work + frame.WORK, 0
    for i in range(len(boxes)):
        box, start, offsets = boxes[i], frames + (ends[i - 1] if i else 0), pointer(out + 8 * done, i64)
        if not frame.decode(start, frames + ends[i], box.rows * box.width, out + 8 * done, differences + done, work):
            return i
        _locate(box, offsets, counts[i], origin)
        done += counts[i]
    if backwards:
        for i in range(done):
            pointer(differences, u8)[i] = -i64(pointer(differences, u8)[i])
    for i in range(len(boxes)):
        add(boxes[i], origin, pointer(out, i64), pointer(differences, u8), counts[i], sums + 32 * i)
        out, differences = out + 8 * counts[i], differences + counts[i]
    return -1


def apply(boxes: np.ndarray, frames: Any, ends: np.ndarray, origin: int = 0, backwards: bool = False) -> Applied:
    """Changes each box by its frame. If any frame is malformed, raises and changes nothing."""
    given, ends = np.frombuffer(frames, u8), np.array(ends, i64)
    if ends.shape != boxes.shape or (len(ends) and not 0 < ends[0] <= ends[-1] <= len(given)):
        raise _damaged("its frames do not match its header")
    if (ends[1:] <= ends[:-1]).any():
        raise _damaged("the ends of its frames do not rise")
    # A copy, which nobody else can change and which may be read past its end.
    held = np.concatenate([given[: ends[-1] if len(ends) else 0], np.zeros(frame.SLACK, u8)])
    counts = np.empty(len(ends), i64)
    _count(held.ctypes.data, ends, counts)
    if not counts.all():
        raise _damaged(f"frame {counts.argmin()} is empty or cut short")
    count = int(counts.sum())
    if count > limits.CHANGES.most:
        raise _damaged(f"it has {count:,} changes, which is over {limits.CHANGES}")
    positions, sums, work = np.empty(count + AHEAD, i64), np.zeros((len(ends), 2, 2), u64), scratch(frame.WORK + count)
    outputs = positions.ctypes.data, sums.ctypes.data, work.ctypes.data
    bad = _apply(table(boxes, BOX), held.ctypes.data, ends, counts, int(origin), bool(backwards), *outputs)
    if bad >= 0:
        raise _damaged(f"frame {bad} is malformed, or reaches past its box")
    return Applied(positions[:count], sums[:, 0], sums[:, 1])


def _damaged(why: str) -> ReplicaError:
    return ReplicaError(f"A delta is damaged: {why}. None of it was applied. Check the link and the sender.")


@cached_njit(nogil=True)
def _record(
    boxes: Any, counts: Any, offsets: Any, values: Any, moves: Any, entries: Any, frames: int, work: int
) -> bool:
    first = 0
    for i in range(len(boxes)):
        last = -1
        for j in range(first, first + counts[i]):
            if not last < offsets[j] < boxes[i].rows * boxes[i].width:
                return False
            last = offsets[j]
        first += counts[i]

    first, end = 0, frames
    for i in range(len(boxes)):
        box, given, count = boxes[i], counts[i], i64(0)
        kept_at = work + frame.WORK
        addresses_at = kept_at + 8 * given
        differences_at = addresses_at + 8 * (given + AHEAD)
        kept, addresses = pointer(kept_at, i64), pointer(addresses_at, i64)
        differences = pointer(differences_at, u8)
        for j in range(given):
            addresses[j] = offsets[first + j]
        _locate(box, addresses, given, i64(0))
        moved = 0
        for j in range(given):
            prefetch(addresses[j + AHEAD])
            difference = i64(values[first + j]) - i64(pointer(addresses[j], u8)[0])
            differences[count], moved = difference, moved + difference * (2 * offsets[first + j] + 1)
            kept[count], addresses[count] = offsets[first + j], addresses[j]
            count += differences[count] != 0
        if count and not (len(moves) and u32(moved - moves[i])):
            sums = i64(entries.ctypes.data) + entries.itemsize * i + SUMS
            add(box, i64(0), addresses, differences, count, sums)
            end = frame.encode(kept_at, differences_at, count, end, work)
            entries[i].end, entries[i].count = end - frames, count
        first += given
    return True


def record(
    boxes: np.ndarray,
    numbers: np.ndarray,
    counts: np.ndarray,
    offsets: np.ndarray,
    values: np.ndarray,
    moves: np.ndarray | None = None,
) -> Delta:
    """Writes changes that were found elsewhere, such as on a GPU, into some boxes, and returns them as a delta.

    Each box in `numbers` has its count of rising `offsets`, with their `values`. `moves` is a check: for each box the
    sum, modulo 2**32, of every difference times twice its offset plus one. A box whose changes come to another sum is
    left as it was.
    """
    counts, offsets, values = table(counts, i64), table(offsets, i64), table(values, u8)
    moves = table([] if moves is None else moves, i64)
    fits = len(numbers) == len(counts) and len(moves) in (0, len(counts))
    if not fits or (counts < 0).any() or not counts.sum() == len(offsets) == len(values):
        raise ValueError("the counts do not match the changes")
    entries, chosen = np.zeros(len(numbers), ENTRY), table(boxes[table(numbers, i64)], BOX)
    entries["number"] = numbers
    work = frame.WORK + 17 * (int(counts.max(initial=0)) + AHEAD)
    memory = scratch(work + frame.room(counts, sizes(chosen)))
    if not _record(chosen, counts, offsets, values, moves, entries, memory.ctypes.data + work, memory.ctypes.data):
        raise ValueError("offsets must rise, and stay within their box")
    return collect(entries, memory[work:])
