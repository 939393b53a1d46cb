"""What one process holds of one tensor: as a trainer gives it, and under the served model's name."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ckptsync.errors import InputError, shown
from ckptsync.formats.base import Box, Shape
from ckptsync.formats.checks import refuse_non_finite
from ckptsync.weights.slice import corner, extent, index, overlap, whole

Offset = Shape | int


@dataclass(frozen=True, init=False, eq=False, slots=True)
class Shard:
    """The part of a tensor that this rank holds. Give it to `publish` in the tensor's place.

    `shape` is that of the whole tensor. `offset` is the index there of `tensor`'s first value, with a number for each
    dimension. If it is a single number, `tensor` is a range of the flattened tensor, as under ZeRO-3, and any values
    past the end are padding. Nothing is copied.
    """

    tensor: torch.Tensor
    shape: Shape
    offset: Offset

    def __init__(self, tensor: torch.Tensor, shape: Sequence[int], offset: Sequence[int] | int) -> None:
        if not isinstance(tensor, torch.Tensor):
            raise InputError(f"A Shard's tensor must be a torch.Tensor, not a {type(tensor).__name__}.")
        try:
            object.__setattr__(self, "shape", tuple(map(operator.index, shape)))
            object.__setattr__(self, "offset", _as_offset(offset))
        except TypeError:
            raise InputError(
                f"A Shard's shape and offset must be whole numbers, such as shape=(4096, 1024) and offset=(2048, 0), "
                f"not {shown(shape)} and {shown(offset)}."
            ) from None
        object.__setattr__(self, "tensor", tensor)

    def views(self, name: str) -> list[tuple[Box, torch.Tensor]]:
        """Its values as boxes of the whole tensor, none of them empty. `name` is for errors."""
        if isinstance(self.offset, int):
            return list(self._flat_views(name, self.offset))
        tensor, offset, shape = self.tensor, self.offset, self.shape
        if not tensor.dim() == len(offset) == len(shape):
            raise self._misplaced(
                name,
                "which differ in their dimensions. Give an offset for each dimension of the whole tensor, or a single "
                "number for a range of the flattened tensor.",
            )
        if not tensor.numel():
            return []
        box = tuple((start, start + size) for start, size in zip(offset, tensor.shape, strict=True))
        if not all(start >= 0 and stop <= size for (start, stop), size in zip(box, shape, strict=True)):
            raise self._misplaced(
                name,
                "so it reaches outside. Give the index of its first value as the offset, and cut off any padding, such "
                "as a vocabulary's.",
            )
        return [(box, tensor)]

    def _flat_views(self, name: str, offset: int) -> Iterator[tuple[Box, torch.Tensor]]:
        if self.tensor.dim() != 1 or min(offset, 0, *self.shape) < 0:
            raise self._misplaced(
                name,
                "but a single number places a 1-D range of the flattened tensor, from 0 up. Flatten the shard, or give "
                "an offset for each dimension.",
            )
        at = 0
        for box in _boxes_of_range(offset, min(offset + len(self.tensor), math.prod(self.shape)), self.shape):
            count = math.prod(extent(box))
            yield box, self.tensor[at : at + count].view(extent(box))
            at += count

    def _misplaced(self, name: str, fault: str) -> InputError:
        offset = self.offset if isinstance(self.offset, int) else list(self.offset)
        return InputError(
            f"{name} has a Shard of shape {list(self.tensor.shape)} at offset {offset} in a tensor of shape "
            f"{list(self.shape)}, {fault}"
        )


def _as_offset(offset: Sequence[int] | int) -> Offset:
    try:
        return tuple(map(operator.index, offset))  # type: ignore[arg-type]
    except TypeError:
        return operator.index(offset)  # type: ignore[arg-type]


def _boxes_of_range(start: int, stop: int, shape: Shape) -> Iterator[Box]:
    """A range of the flattened tensor, in order: the end of a row, whole rows, and the start of a row."""
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    width = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, width)
        rows = 0 if column else (stop - start) // width
        if rows:
            yield (row, row + rows), *whole(shape[1:])
            start += rows * width
        else:
            end = min(stop - row * width, width)
            for box in _boxes_of_range(column, end, shape[1:]):
                yield (row, row + 1), *box
            start += end - column


class ServedShard(NamedTuple):
    """A box of a source's values, under the served model's name."""

    name: str
    shape: Shape  # of the whole tensor
    box: Box
    tensor: torch.Tensor  # the values of `box`, with any strides
    lasting: bool  # they stay as they are until `publish` returns; otherwise only until the next shard is taken
    buffer: bool = False  # a module's buffer, whose copies on several ranks may differ
    merge: Callable[[torch.Tensor], torch.Tensor] | None = None  # gives a new tensor, with adapters added

    @property
    def is_whole(self) -> bool:
        return self.box == whole(self.shape)

    def merged(self) -> "ServedShard":
        """The shard with its adapters added. That takes memory, so do not keep the result."""
        return self._replace(tensor=self.merge(self.tensor), lasting=False, merge=None) if self.merge else self

    def refuse_non_finite(self, dtype: torch.dtype, allow_inf: bool = False) -> None:
        refuse_non_finite(self.name, self.tensor, dtype, allow_inf, corner=corner(self.box))


def put_together(box: Box, shards: Sequence[ServedShard]) -> ServedShard:
    """A copy of one box, out of shards that cover it."""
    tensor = shards[0].tensor.new_empty(extent(box))
    for shard in shards:
        shared = overlap(box, shard.box)
        assert shared is not None
        tensor[index(shared, box)] = shard.tensor[index(shared, shard.box)]
    return shards[0]._replace(box=box, tensor=tensor, lasting=False)
