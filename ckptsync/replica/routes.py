"""Where each byte of the mirror lies in live tensors while they are in the checkpoint's layout."""

from typing import Any

import numpy as np

from ckptsync.device.host import AHEAD
from ckptsync.device.jit import cached_njit
from ckptsync.device.native import prefetch_near
from ckptsync.device.patch import ELEMENTS_PER_CHANGE, Edits, Runs
from ckptsync.device.threads import run_split
from ckptsync.device.upload import Copy
from ckptsync.replica.mirror import Mirror
from ckptsync.weights.boxes import ranges

SHORT = 2048  # arrays of fewer positions cost less to join than to visit one by one
LONG = 1 << 17  # and longer ones are cut, so that threads can share them


def _rows(live: Any, mirrored: Any) -> tuple[int, int, int, int] | None:
    """A copy as (rows, bytes in each, the mirror's pitch, the live pitch), if it is that simple."""
    if live.dtype != mirrored.dtype or not live.numel():
        return None
    width, outer = live.itemsize, list[tuple[int, ...]]()
    for size, *strides in reversed(list(zip(live.shape, mirrored.stride(), live.stride(), strict=True))):
        pitches = [stride * live.itemsize for stride in strides]
        if size > 1 and not outer and pitches == [width, width]:
            width *= size
        elif size > 1:
            outer.append((size, *pitches))
    rows, pitch, live_pitch = outer[0] if outer else (1, width, width)
    return (rows, width, pitch, live_pitch) if len(outer) <= 1 and min(pitch, live_pitch) >= width else None


def _as_if_contiguous(live: Any, mirrored: Any) -> tuple[int, int, int, int] | None:
    return _rows(mirrored, mirrored) if live.dtype == mirrored.dtype and mirrored.is_contiguous() else None


@cached_njit(nogil=True, error_model="numpy")
def _spread(addresses: Any, origin: int, sizes: Any, strides: Any, shift: int) -> None:
    """Moves addresses from a contiguous tensor's to those that `strides` give. Elements have 2**shift bytes."""
    width = sizes[-1] << shift
    start, first = -width, 0
    for i in range(len(addresses)):
        offset = addresses[i] - origin
        if not start <= offset < start + width:
            row = offset // width
            start, first = row * width, 0
            for dim in range(len(sizes) - 2, -1, -1):
                first += row % sizes[dim] * strides[dim]
                row //= sizes[dim]
        element, byte = (offset - start) >> shift, offset & ((1 << shift) - 1)
        addresses[i] = origin + ((first + element * strides[-1]) << shift) + byte


def spread(edits: Edits, live: Any) -> Edits:
    """Corrects, in place, the addresses that the route of a `strided` copy gives."""
    shift = live.itemsize.bit_length() - 1
    _spread(edits.addresses, live.data_ptr(), np.array(live.shape), np.array(live.stride()), shift)
    return edits


@cached_njit(nogil=True)
def _gather(positions: Any, data: Any, edges: Any, values: Any) -> Any:
    """Reads the bytes at `positions` into `values`, and returns the runs that lie between two `edges`.

    Each run is its lower edge, and three columns of `Runs`.
    """
    found = [(0, 0)][:0]  # an empty list whose type numba can tell
    low, high, last = 0, 0, len(positions) - 1
    for i in range(len(positions)):
        prefetch_near(np.int64(data.ctypes.data) + positions[np.uint64(min(i + AHEAD, last))])
        values[i] = data[np.uint64(positions[i])]
        if not low <= positions[i] < high:
            edge = np.searchsorted(edges, positions[i], side="right") - 1
            low, high = edges[edge], edges[edge + 1]
            found.append((edge, i))
    runs = np.empty((len(found), 4), np.int64)
    for number, (edge, first) in enumerate(found):
        stop = found[number + 1][1] if number + 1 < len(found) else len(positions)
        runs[number] = (
            edge,
            np.int64(positions.ctypes.data) + 8 * first,
            np.int64(values.ctypes.data) + first,
            stop - first,
        )
    return runs


class Changed:
    """The mirror's bytes at some positions, as they were when it was made, sorted by the copy that they belong to."""

    def __init__(self, runs: Runs, firsts: np.ndarray) -> None:
        self._runs, self._firsts = runs, firsts

    def of(self, copies: np.ndarray) -> Runs:
        """The changes of the copies with these numbers."""
        return self._runs._replace(table=self._runs.table[ranges(self._firsts[copies], self._firsts[copies + 1])])


class Routes:
    """For each copy, the rows by which a position in the mirror leads to a live address."""

    def __init__(self, mirror: Mirror, copies: list[Copy]) -> None:
        self._data, origin = np.asarray(mirror.data), mirror.data.ctypes.data
        simple = [_rows(*copy) for copy in copies]
        table = [
            (m.data_ptr() - origin, live.data_ptr(), *(own or _as_if_contiguous(live, m) or (0, 0, 0, 0)))
            for own, (live, m) in zip(simple, copies, strict=True)
        ]
        self.table = np.array(table, np.int64).reshape(-1, 6)
        starts, _, rows, widths, pitches, _ = self.table.T
        stops = starts + (rows - 1) * pitches + widths
        self.routed = np.array(list(map(bool, simple)), bool)  # for each copy, whether `follow` can serve it
        self.strided = (rows > 0) & ~self.routed  # or whether it can with `spread`, as where a loader transposes
        self.slices = np.searchsorted(mirror.layout.offsets, starts, side="right") - 1

        # Copies may read the same bytes, or alternate. Between two edges, the same copies apply throughout.
        self._edges = np.unique(np.concatenate([[0, len(self._data)], starts, stops]))
        lows, highs = np.searchsorted(self._edges, starts), np.searchsorted(self._edges, stops)
        edges = ranges(lows, highs)
        order = np.argsort(edges, kind="stable")
        self._readers = np.repeat(np.arange(len(copies)), highs - lows)[order]
        self._first_readers = np.searchsorted(edges[order], np.arange(len(self._edges)))

    def follow(self, positions: list[np.ndarray]) -> Changed:
        """Reads the mirror at some positions, in any order. Their arrays must not change while the result is in use."""
        short = np.concatenate([np.empty(0, np.int64), *(array for array in positions if len(array) < SHORT)])
        arrays = [
            np.ascontiguousarray(array, np.int64) for array in (short, *(p for p in positions if len(p) >= SHORT))
        ]
        arrays = [array[start : start + LONG] for array in arrays for start in range(0, len(array) or 1, LONG)]
        bounds = np.cumsum([0, *map(len, arrays)])
        values, found = np.empty(bounds[-1], np.uint8), {}

        def gather(start: int, stop: int) -> None:
            for n in range(*np.searchsorted(bounds[:-1], [start, stop])):
                found[n] = _gather(arrays[n], self._data, self._edges, values[bounds[n] : bounds[n + 1]])

        run_split(gather, len(values) + 1, len(values) * ELEMENTS_PER_CHANGE)
        runs = np.concatenate([found[n] for n in range(len(arrays))])
        firsts, lasts = self._first_readers[runs[:, 0]], self._first_readers[runs[:, 0] + 1]
        copies = self._readers[ranges(firsts, lasts)]
        order = np.argsort(copies, kind="stable")
        copies, numbers = copies[order], np.repeat(np.arange(len(runs)), lasts - firsts)[order]
        table = np.hstack([runs[numbers, 1:], self.table[copies][:, [0, 1, 3, 4, 5]]])
        return Changed(
            Runs(np.ascontiguousarray(table), (arrays, values)), np.searchsorted(copies, np.arange(len(self.table) + 1))
        )
