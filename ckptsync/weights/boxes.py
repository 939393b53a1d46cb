"""Boxes of tensors as rows of a table, which is how the kernels see them."""

import math
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import xxhash

from ckptsync.formats.base import Box, Shape
from ckptsync.weights.slice import Slice, extent, whole

TILE_BYTES = 4 << 20
STRIPS = 8  # the most that a stored tensor is cut into, along the side that workers divide

# Rows of bytes that lie at one distance from each other, both in memory and in their whole tensor.
BOX = np.dtype(
    [
        ("address", np.int64),  # of the first byte. Whoever holds the table keeps that memory alive.
        ("pitch", np.int64),  # from one row to the next, in memory
        ("rows", np.int64),
        ("width", np.int64),  # bytes in a row
        ("origin", np.int64),  # where the first byte stands in the whole tensor, in row-major order
        ("stride", np.int64),  # from one row to the next, there
        ("seed", np.uint64),  # made of the tensor's name, shape and dtype
    ]
)


def sizes(boxes: np.ndarray) -> np.ndarray:
    return np.asarray(boxes["rows"] * boxes["width"])


def _width_from(piece: Slice) -> int:
    """The first of the dimensions that make up a row."""
    if piece.short_format:
        return max(len(piece.shape) - 1, 0)
    cut = [dim for dim, (span, size) in enumerate(zip(piece.box, piece.shape, strict=True)) if span != (0, size)]
    return max([*cut, min(1, len(piece.shape) - 1), 0])


def matrix_of(piece: Slice) -> tuple[int, int]:
    """How many rows a slice has, and how many values are in each."""
    first, sides = _width_from(piece), piece.extent
    return math.prod(sides[:first]), math.prod(sides[first:])


def is_flat(piece: Slice) -> bool:
    """Whether a slice's rows are evenly spaced in its tensor, so that one `BOX` can describe it."""
    first, sides = _width_from(piece), piece.extent
    top = next((dim for dim in range(first) if sides[dim] > 1), first)
    return sides[top + 1 : first] == piece.shape[top + 1 : first]


def is_tiling(boxes: list[Box], shape: Shape) -> bool:
    """Whether each value of a tensor lies in exactly one of the boxes.

    The space between any two edges gets a random length. The volumes then add up only if the boxes fit, but for a
    chance of 2**-61, and no two boxes have to be compared.
    """
    places = [defaultdict[int, int](lambda: secrets.randbits(64)) for _ in shape]

    def volume(box: Box) -> int:
        return math.prod(own[stop] - own[start] for own, (start, stop) in zip(places, box, strict=True))

    return boxes == [whole(shape)] or sum(map(volume, boxes)) == volume(whole(shape))


def cut(piece: Slice, units: Shape, usual: int, most: int) -> Iterator[Slice]:
    """Cuts a slice into flat ones of whole `units` and about `usual` bytes. A row is cut only to stay within `most`."""
    sides, nbytes = piece.extent, piece.nbytes
    dim = next((dim for dim, (side, unit) in enumerate(zip(sides, units, strict=True)) if side > unit), None)
    if dim is None:
        yield piece
        return
    by_matrix = not is_flat(piece) or (piece.scheme and dim < len(sides) - 2)
    if not by_matrix and nbytes <= (most if 0 < dim == len(sides) - 1 else usual):
        yield piece
        return
    step = units[dim] * (1 if by_matrix else max(1, usual * sides[dim] // (nbytes * units[dim])))
    start, stop = piece.box[dim]
    for at in range(start, stop, step):
        box = *piece.box[:dim], (at, min(at + step, stop)), *piece.box[dim + 1 :]
        yield from cut(piece.narrowed(box), units, usual, most)


def _place(piece: Slice, outer: Box, first: int) -> tuple[int, int]:
    """Where a slice starts in the row-major box around it, and the distance between its rows there, in values."""
    at = 0
    for (start, _), (edge, end) in zip(piece.box, outer, strict=True):
        at = at * (end - edge) + start - edge
    return at, math.prod(extent(outer[first:]))


def table(pieces: Iterable[tuple[Slice, Box, int]]) -> np.ndarray:
    """Makes a `BOX` of each flat slice, given a box around it and the address of that box's bytes."""
    rows = []
    for piece, outer, address in pieces:
        first, size, (height, width) = _width_from(piece), piece.torch_dtype.itemsize, matrix_of(piece)
        (at, pitch), (origin, stride) = _place(piece, outer, first), _place(piece, whole(piece.shape), first)
        seed = xxhash.xxh3_64_intdigest(f"{piece.name} {list(piece.shape)} {piece.dtype}".encode(errors="replace"))
        rows.append((address + at * size, pitch * size, height, width * size, origin * size, stride * size, seed))
    return np.array(rows, BOX)


def laid_at(boxes: np.ndarray, addresses: np.ndarray) -> np.ndarray:
    """The same boxes, each contiguous at its address."""
    laid = boxes.copy()
    laid["address"], laid["pitch"] = addresses, boxes["width"]
    return laid


def end_to_end(boxes: np.ndarray, data: np.ndarray) -> np.ndarray:
    """The same boxes, laid one after the other in `data`."""
    lengths = sizes(boxes)
    if lengths.sum() > len(data):
        raise ValueError("the boxes do not fit")  # the kernels check no bounds
    return laid_at(boxes, data.ctypes.data + np.cumsum(lengths) - lengths)


def batches(lengths: np.ndarray, most: int) -> list[slice]:
    """Splits items into runs whose lengths add up to at most `most`. A longer item is a run by itself."""
    ends, runs, start = np.cumsum(lengths), [], 0
    while start < len(ends):
        stop = max(int(np.searchsorted(ends, ends[start] - lengths[start] + most, side="right")), start + 1)
        runs.append(slice(start, stop))
        start = stop
    return runs


def ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Every number from each start up to its stop, in one array."""
    counts = stops - starts
    return np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum())


def grown(column: np.ndarray, length: int) -> np.ndarray:
    return np.concatenate([column, np.zeros((length - len(column), *column.shape[1:]), column.dtype)])
