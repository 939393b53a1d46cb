"""The sync's kernels as torch operators, which `torch.compile` leaves whole. Gradients pass straight through them.

A served tensor is described by a string that is the same in every layer, so layers can share their compiled code.
"""

import functools
from typing import Any

import msgspec
import torch

from ckptsync.formats import activations
from ckptsync.source import lora
from ckptsync.weights.slice import Slice, whole


def describe(piece: Slice) -> str:
    """A served tensor's shape, dtype and format, without anything that names its layer."""
    form = piece.short_format and msgspec.structs.replace(piece.short_format, fused=())
    return msgspec.json.encode(Slice("", piece.shape, whole(piece.shape), piece.dtype, "weight", form)).decode()


@functools.cache
def _described(description: str) -> Slice:
    return msgspec.json.decode(description, type=Slice)


@torch.library.custom_op("ckptsync::served", mutates_args=())
def served(weight: torch.Tensor, statistics: torch.Tensor | None, description: str) -> torch.Tensor:
    """The values that the replicas compute with: quantized and dequantized, or only cast.

    `weight` has one or more of the described tensors, each as [out, in]. `statistics` has an entry for each.
    """
    piece, out = _described(description), _empty_like(weight)
    if not (form := piece.format):
        return out.copy_(weight.to(piece.torch_dtype))
    rows, cols = piece.shape[-2:]
    if statistics is None and rows % form.units(piece.shape)[-2] == 0:  # as one tall matrix, they take one launch
        form.round_trip(weight.reshape(-1, cols), None, out.view(-1, cols))
        return out
    for number, (matrix, into) in enumerate(zip(_matrices(weight, rows), out.view(-1, rows, cols), strict=True)):
        form.round_trip(matrix, None if statistics is None else statistics[number], into)
    return out


@torch.library.custom_op("ckptsync::measured", mutates_args=())
def measured(weight: torch.Tensor, description: str) -> torch.Tensor:
    """The statistics of each matrix in `weight`."""
    piece, statistics = _described(description), _blank_statistics(weight, description)
    assert piece.format
    for matrix, own in zip(_matrices(weight, piece.shape[-2]), statistics, strict=True):
        piece.format.measure(own, matrix, (0, 0))
    return statistics


@torch.library.custom_op("ckptsync::merged", mutates_args=())
def merged(
    weight: torch.Tensor, a: torch.Tensor | None, b: torch.Tensor, scaling: float, transposed: bool, rounded: bool
) -> torch.Tensor:
    """The weight with one adapter added, as `publish` adds it. The factors get no gradient."""
    merge = lora.merger([lora.Adapter(a, b, scaling, transposed, rounded)], weight.shape, whole(weight.shape))
    assert merge
    return merge(weight).contiguous()


@torch.library.custom_op("ckptsync::rounded", mutates_args=())
def rounded(x: torch.Tensor, group: int, ue8m0: bool, dtype: torch.dtype) -> torch.Tensor:
    """Activations as a kernel rounds them, under one scale for each `group` channels."""
    return activations.rounded(x.detach(), group, ue8m0, dtype)


def _matrices(weight: torch.Tensor, rows: int) -> list[torch.Tensor]:
    return [matrix for own in weight.detach().reshape(-1, *weight.shape[-2:]) for matrix in own.split(rows)]


def _empty_like(tensor: torch.Tensor, *_: object) -> torch.Tensor:
    return tensor.new_empty(tensor.shape)


def _blank_statistics(weight: torch.Tensor, description: str) -> torch.Tensor:
    """Zeros in the shape of what `measured` returns."""
    piece = _described(description)
    one = piece.format.statistics(piece.shape) if piece.format else None
    assert one is not None
    return weight.new_zeros((weight.numel() // (piece.shape[-2] * piece.shape[-1]), *one.shape), dtype=one.dtype)


def _straight_through(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return gradient, *(None for _ in context.needs_input_grad[1:])


measured.register_fake(_blank_statistics)
for _operator in (served, merged, rounded):
    _operator.register_fake(_empty_like)
    _operator.register_autograd(_straight_through)
