"""How the ranks' shards make up one tensor, and the errors if they do not."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ckptsync.errors import InputError
from ckptsync.formats.base import Box, Shape
from ckptsync.source.shard import ServedShard
from ckptsync.weights.slice import dtype_name, whole

FILL_THE_GAP = (
    "Check the offset of each Shard, and call publish on every rank that holds one, with Publishers that have the same "
    "address. If the source is an iterator, open them with group=torch.distributed.group.WORLD."
)


class Holding(NamedTuple):
    """A shard, as the other ranks know it."""

    name: str
    shape: Shape
    box: Box
    dtype: str
    encoded: bool  # its rank could not wait for the assignment and has encoded it: a whole tensor, or whole blocks
    buffer: bool

    @classmethod
    def of(cls, shard: ServedShard, encoded: bool = False) -> "Holding":
        return cls(shard.name, shard.shape, shard.box, dtype_name(shard.tensor.dtype), encoded, shard.buffer)


class Holder(NamedTuple):
    rank: int
    shard: int  # its number among that rank's


class _Bands(NamedTuple):
    """A region, cut along one dimension. Each band lies in one shard, or is cut along the next dimension."""

    edges: list[int]
    contents: list["_Bands | Box"]


class Tiling:
    """The shards of one tensor. Each value must lie in just one box, of which several ranks may have copies."""

    def __init__(self, shards: Sequence[tuple[Holder, Holding]]) -> None:
        first_holder, first = shards[0]
        self._name, self._shape = first.name, first.shape
        self.dtype = getattr(torch, first.dtype)
        self.holders: dict[Box, list[Holder]] = defaultdict(list)
        for holder, holding in shards:
            if holding.dtype != first.dtype:
                raise InputError(
                    f"{first.name} comes as both {first.dtype} on rank {first_holder.rank} and {holding.dtype} on rank "
                    f"{holder.rank}. Give all of it in one dtype."
                )
            self.holders[holding.box].append(holder)
        self._root = self._sort(list(self.holders), ())

    def _sort(self, boxes: list[Box], region: Box) -> _Bands | Box:
        """Sorts `boxes` into bands. They all span `region`, which has the tensor's first few dimensions."""
        dim = len(region)
        rest = whole(self._shape[dim:])
        if not boxes:
            raise InputError(
                f"The ranks hold only part of {self._name}: none has {_as_text(region + rest)}. {FILL_THE_GAP}"
            )
        if len(boxes) == 1 and boxes[0][dim:] == rest:
            return boxes[0]
        if not rest:
            one, other = (f"{_as_text(box)} on rank {self.holders[box][0].rank}" for box in boxes[:2])
            raise InputError(
                f"{self._name} has shards that overlap: {one} and {other}. Check the offset of each Shard, and divide "
                "every copy of the tensor alike."
            )
        edges = sorted({*rest[0], *(edge for box in boxes for edge in box[dim])})
        spanning: list[list[Box]] = [[] for _ in edges[1:]]
        for box in boxes:
            for band in _bands_in(edges, box[dim]):
                spanning[band].append(box)
        bands = zip(spanning, itertools.pairwise(edges), strict=True)
        return _Bands(edges, [self._sort(own, (*region, span)) for own, span in bands])

    def shards_in(self, box: Box) -> list[Box]:
        """The boxes of the shards that have some of `box`."""
        return list(dict.fromkeys(_touching(self._root, box)))


def _bands_in(edges: list[int], span: tuple[int, int]) -> range:
    return range(bisect.bisect(edges, span[0]) - 1, bisect.bisect_left(edges, span[1]))


def _touching(content: _Bands | Box, box: Box) -> Iterator[Box]:
    if isinstance(content, _Bands):
        for band in _bands_in(content.edges, box[0]):
            yield from _touching(content.contents[band], box[1:])
    else:
        yield content


def _as_text(box: Box) -> str:
    return "[" + ", ".join(f"{start}:{stop}" for start, stop in box) + "]"
