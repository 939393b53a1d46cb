"""The shards that this rank holds of a DTensor."""

import itertools
import math
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ckptsync.device.storage import check_memory
from ckptsync.errors import InputError, UnsupportedError
from ckptsync.source.shard import Shard
from ckptsync.weights.slice import corner, index

Span = tuple[int, int]


class _Split(NamedTuple):
    """One mesh dimension's division of one tensor dimension."""

    ways: int
    position: int
    groups: int  # the tensor dimension is first cut into this many, and each of those is divided


def dtensor_class() -> type | None:
    # Importing the module takes a second, and a trainer that has DTensors has done so already.
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_dtensor(value: object) -> bool:
    cls = dtensor_class()
    return cls is not None and isinstance(value, cls)


def any_in(values: Iterable[object]) -> bool:
    """Whether any of them is a DTensor."""
    cls = dtensor_class()
    if cls is None or not torch.distributed.is_initialized():
        return False
    return any(issubclass(kind, cls) for kind in set(map(type, values)))


def awaited(tensor: Any) -> torch.Tensor:
    """The tensor, once any collective that makes it has ended."""
    return tensor.wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


def check_local_memory(name: str, tensor: Any) -> None:
    """Refuses a tensor, or this rank's part of a DTensor, that has no memory."""
    check_memory(name, awaited(tensor._local_tensor) if is_dtensor(tensor) else tensor)


def blank(tensor: Any) -> torch.Tensor:
    """Zeros that take part in a collective in place of a DTensor whose memory is gone."""
    local = torch.zeros(tensor._local_tensor.shape, dtype=tensor.dtype, device=tensor.device_mesh.device_type)
    return type(tensor).from_local(
        local, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
    )


def gathered(tensor: Any) -> torch.Tensor:
    """The whole tensor. For a DTensor that is a collective, so use it on small ones only."""
    if not is_dtensor(tensor):
        return tensor
    return tensor.to(tensor.device_mesh.device_type).full_tensor()  # FSDP may have offloaded it to the CPU


def is_here(tensor: Any) -> bool:
    """Whether it is a plain tensor, or this rank is in its mesh."""
    return not is_dtensor(tensor) or tensor.device_mesh.get_coordinate() is not None


def shards_of(name: str, tensor: Any) -> list[Shard]:
    """Views of what this rank holds of a DTensor, found without communication."""
    splits = _splits(name, tensor)
    if not is_here(tensor):
        return []
    spans = [_spans(size, dividers) for size, dividers in zip(tensor.shape, splits, strict=True)]
    local = awaited(tensor.to_local())
    edges = [[0, *itertools.accumulate(stop - start for start, stop in runs)] for runs in spans]
    expected = [edge[-1] for edge in edges]
    if list(local.shape) != expected and (local.numel() or math.prod(expected)):
        raise InputError(
            f"{name} has shape {list(tensor.shape)} and placements {tensor.placements}, so this rank should hold "
            f"{expected} of it, but it holds {list(local.shape)}. Give DTensor.from_local the true shape and stride, "
            "and shard as torch.chunk does."
        )
    boxes, local_boxes = itertools.product(*spans), itertools.product(*map(itertools.pairwise, edges))
    return [Shard(local[index(own)], tensor.shape, corner(box)) for box, own in zip(boxes, local_boxes, strict=True)]


def _splits(name: str, tensor: Any) -> list[list[_Split]]:
    """For each tensor dimension, its divisions in the order in which they were made."""
    mesh = tensor.device_mesh
    position = mesh.get_coordinate() or [0] * mesh.ndim
    # Where the spec has an order of its own, it overrides that of the mesh dimensions.
    stated = [axis for entry in getattr(tensor._spec, "shard_order", None) or () for axis in entry.mesh_dims]
    splits: list[list[_Split]] = [[] for _ in tensor.shape]
    for axis in dict.fromkeys((*stated, *range(mesh.ndim))):
        placement = tensor.placements[axis]
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            if mesh.size(axis) > 1:
                groups = int(getattr(placement, "split_factor", 1))
                splits[placement.dim].append(_Split(mesh.size(axis), position[axis], groups))
        elif not placement.is_replicate():
            raise UnsupportedError(
                f"{name} is a DTensor placed as {placement!r}, so no rank holds its values. "
                "Call redistribute() to make that placement Shard or Replicate."
            )
    return [_in_order(name, tensor, dividers) for dividers in splits]


def _in_order(name: str, tensor: Any, splits: list[_Split]) -> list[_Split]:
    """Sorts one dimension's divisions into the order in which they were made.

    FSDP2 divides what tensor parallelism left, and records as its groups how many pieces that was.
    """
    if len(splits) < 2:
        return splits
    ordered: list[_Split] = []
    for split in reversed(splits):
        made = [math.prod(earlier.ways for earlier in ordered[:count]) for count in range(len(ordered) + 1)]
        if split.groups not in made:  # FSDP2 and full_tensor() would read such placements differently
            raise UnsupportedError(
                f"{name} has the placements {tensor.placements}, which do not say in which order one dimension was "
                "divided. Have FSDP shard another dimension of it, with shard_placement_fn."
            )
        ordered.insert(made.index(split.groups), split._replace(groups=1))
    return ordered


def _spans(size: int, splits: list[_Split]) -> list[Span]:
    """The stretches of one dimension that this rank holds."""
    spans = [(0, size)]
    for ways, position, groups in splits:  # only a lone split has groups
        spans = [_chunk(_chunk(span, groups, group), ways, position) for span in spans for group in range(groups)]
    return [(start, stop) for start, stop in spans if start < stop]


def _chunk(span: Span, ways: int, position: int) -> Span:
    """One of the pieces that `torch.chunk` would make of a span."""
    start, stop = span
    length = -(-(stop - start) // ways)
    return min(start + position * length, stop), min(start + (position + 1) * length, stop)
