"""Parts: the boxes of a worker's slices that one rank of the trainer sends. A lone trainer's are the slices."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated

import msgspec
import numpy as np

from ckptsync.errors import ReplicaError
from ckptsync.wire import limits
from ckptsync.wire.digests import digest
from ckptsync.wire.slices import Box, Needs, Slice, extent, overlap

# a slice's number, and the part of it; None for all
Listing = Annotated[list[tuple[int, Box | None]], limits.PARTS.length]


class Parts:
    """Patches count positions in these parts, end to end."""

    def __init__(self, needs: Needs, listing: Listing) -> None:
        self.needs, self.listing = needs, listing
        self.numbers = [number for number, _ in listing]
        try:
            self.slices = [_narrowed(needs, number, box) for number, box in listing]
        except ValueError as error:
            raise ReplicaError(f"The publisher offers a part that this worker has no place for: {error}.") from error
        self.key = digest(needs.key + msgspec.msgpack.encode(listing))
        self.offsets = [0, *itertools.accumulate(part.nbytes for part in self.slices)]

    @functools.cached_property
    def places(self) -> dict[Slice, list[int]]:
        """Where each part stands. Slices that overlap may share one."""
        places = defaultdict(list)
        for at, part in enumerate(self.slices):
            places[part].append(at)
        return places

    @functools.cached_property
    def _starts(self) -> tuple[np.ndarray, np.ndarray]:
        """Of each part here, and of its slice in the mirror."""
        return np.array(self.offsets, np.int64), np.array(self.needs.offsets, np.int64)[self.numbers]

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, list[int]]:
        """Where rising `positions` lie in the mirror, and the parts that they fall in."""
        starts, mirror_starts = self._starts
        bounds = np.searchsorted(positions, starts)
        counts = np.diff(bounds)
        local, hit = positions - np.repeat(starts[:-1], counts), np.flatnonzero(counts).tolist()
        for at in hit:
            if (part := self.slices[at]) is not (piece := self.needs.slices[self.numbers[at]]):
                own = local[bounds[at] : bounds[at + 1]]
                own[:] = _within_slice(own, part, piece)
        return local + np.repeat(mirror_starts, counts), hit


def _narrowed(needs: Needs, number: int, box: Box | None) -> Slice:
    if not 0 <= number < len(needs.slices):
        raise ValueError(f"there is no slice {number}")
    piece = needs.slices[number]
    if box is not None and overlap(box, piece.box) != box:
        raise ValueError(f"{box} is outside its slice of {piece.name}")
    return piece if box is None else piece.narrowed(box)


def _within_slice(positions: np.ndarray, part: Slice, piece: Slice) -> np.ndarray:
    values, scales = np.split(positions, [np.searchsorted(positions, part.value_bytes)])
    try:
        moved = _rebased(values, part.box, piece.box, piece.torch_dtype.itemsize)
        if not len(scales):
            return moved
        if not part.scheme:
            raise ValueError("there are no scales")
        scales = _rebased(scales - part.scale_span.start, part.scale_box, piece.scale_box, 4)
    except ValueError as error:
        raise ReplicaError(f"A patch reaches into the padding of {piece.name}.") from error
    return np.concatenate([moved, piece.scale_span.start + scales])


def _rebased(positions: np.ndarray, inner: Box, outer: Box, itemsize: int) -> np.ndarray:
    """Byte positions in the row-major box `inner`, as positions in the box `outer` around it."""
    *cells, byte = np.unravel_index(positions, (*extent(inner), itemsize))
    shifted = (cell + (own[0] - around[0]) for cell, own, around in zip(cells, inner, outer, strict=True))
    return np.asarray(np.ravel_multi_index((*shifted, byte), (*extent(outer), itemsize)))


def left_out(needs: Needs, shares: Iterable[Parts]) -> list[int]:
    """The slices that no rank sends. Each of the others must come whole, and once."""
    sent = [0] * len(needs.slices)
    for parts in shares:
        for number, part in zip(parts.numbers, parts.slices, strict=True):
            sent[number] += part.value_bytes
    for piece, nbytes in zip(needs.slices, sent, strict=True):
        if nbytes not in (0, piece.value_bytes):
            raise ReplicaError(
                f"The trainer's ranks offer {nbytes} bytes of {piece.name}, which has {piece.value_bytes}. "
                "Publish the whole model."
            )
    return [number for number, nbytes in enumerate(sent) if not nbytes]
