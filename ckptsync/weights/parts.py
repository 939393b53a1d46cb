"""Parts: the boxes of a worker's slices that one rank of the trainer sends."""

from typing import Annotated

import msgspec
import numpy as np
import xxhash

from ckptsync import limits
from ckptsync.errors import ReplicaError
from ckptsync.formats.base import Box
from ckptsync.weights.boxes import is_flat
from ckptsync.weights.layout import Layout
from ckptsync.weights.slice import Slice, overlap

# a slice's number; the part of it, or None for all; and whether it comes unquantized
Listing = Annotated[list[tuple[int, Box | None, bool]], limits.PARTS.length]

BLANK = np.iinfo(np.uint64).max  # as both halves of a digest: the part holds nothing that can be built on
FORMS = 4  # in which a rank may list the same bytes: quantized or not, and cut in the old way or the new


class Parts:
    """The parts that one rank offers to a worker, checked against the worker's layout."""

    def __init__(self, layout: Layout, listing: Listing) -> None:
        self.listing, self.key = listing, key_of(layout, listing)
        try:
            self.slices = [_narrowed(layout, *entry) for entry in listing]
        except ValueError as error:
            raise ReplicaError(f"The publisher offers a part that this worker has no place for: {error}.") from error
        self.numbers = np.array([number for number, _, _ in listing], np.int64)
        self.unquantized = np.array([unquantized for _, _, unquantized in listing], bool)

        # A part that comes unquantized also fills some of the slice of its scales.
        fills = [(at, listing[at][0], part.nbytes) for at, part in enumerate(self.slices)]
        for at in np.flatnonzero(self.unquantized):
            scales = layout.slices[self.numbers[at]].stored[1]
            fills.append((at, layout.numbers[scales], self.slices[at].stored[1].nbytes))
        self._fills, self._count = np.array(fills, np.int64).reshape(-1, 3).T, len(layout.slices)
        offered = self.bytes_in(np.ones(len(listing), bool))
        self.nbytes = int(offered.sum())
        repeated = np.flatnonzero(offered > FORMS * np.diff(layout.offsets))
        if len(repeated):
            raise ReplicaError(f"The publisher offers some of {layout.slices[repeated[0]].name} again and again.")

    def bytes_in(self, chosen: np.ndarray) -> np.ndarray:
        """For each of the worker's slices, how many of its bytes the chosen parts fill."""
        parts, numbers, nbytes = self._fills
        return np.bincount(numbers, nbytes * chosen[parts], self._count).astype(np.int64)


def key_of(layout: Layout, listing: Listing) -> bytes:
    return xxhash.xxh3_128_digest(layout.key + msgspec.msgpack.encode(listing))


def combined(digests: np.ndarray) -> bytes:
    """One hash of many digests, so that an update sends no bytes for each part."""
    return xxhash.xxh3_128_digest(digests.tobytes())


def _narrowed(layout: Layout, number: int, box: Box | None, unquantized: bool) -> Slice:
    if not 0 <= number < len(layout.slices):
        raise ValueError(f"there is no slice {number}")
    piece = layout.slices[number]
    if box is not None and overlap(box, piece.box) != box:
        raise ValueError(f"{box} is outside its slice of {piece.name}")
    part = piece if box is None else piece.narrowed(box)
    if not is_flat(part):
        raise ValueError(f"{part.box} of {piece.name} is not a matrix")
    if unquantized and not (part.scheme and part.is_aligned and is_flat(part.stored[1])):
        raise ValueError(f"{part.box} of {piece.name} cannot be quantized by itself")
    return part
