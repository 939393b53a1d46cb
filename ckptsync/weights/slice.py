"""Slices: boxes of checkpoint tensors."""

import functools
import math
from typing import Annotated, Literal, TypeVar

import msgspec
import numpy as np
import torch

from ckptsync import limits
from ckptsync.formats.base import Box, Format, Shape
from ckptsync.formats.block_fp8 import BlockFp8
from ckptsync.formats.int4 import Int4
from ckptsync.formats.mxfp4 import Mxfp4
from ckptsync.formats.mxfp8 import Mxfp8
from ckptsync.formats.nvfp4 import Nvfp4
from ckptsync.formats.scaled_fp8 import ScaledFp8
from ckptsync.formats.scheme import Scheme

ALIGNMENT = 16  # every slice starts on it in a mirror, so kernels can move whole words

Role = Literal[
    "weight",
    "buffer",  # may hold infinities, as attention masks do
    "kv_scale",  # a source may leave it out
    "input_scale",  # a static activation scale, which a source may leave out too
]
Kind = tuple[object, ...]  # all of a slice but its box
Sizes = TypeVar("Sizes", int, np.ndarray)


def whole(shape: Shape) -> Box:
    return tuple((0, size) for size in shape)


def extent(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def corner(box: Box) -> Shape:
    return tuple(start for start, _ in box)


def index(box: Box, within: Box | None = None) -> tuple[slice, ...]:
    """Picks `box` out of the whole tensor, or out of a tensor that holds only the box `within`."""
    origin = corner(within) if within else [0] * len(box)
    return tuple(slice(start - at, stop - at) for (start, stop), at in zip(box, origin, strict=True))


def overlap(one: Box, other: Box) -> Box | None:
    box = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(one, other, strict=True))
    return box if all(start < stop for start, stop in box) else None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def aligned(nbytes: Sizes) -> Sizes:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Slice(msgspec.Struct, frozen=True, array_like=True, cache_hash=True, dict=True):
    """A box of one checkpoint tensor, as the live model holds it. Its bytes are the values in row-major order."""

    name: str
    shape: Annotated[Shape, limits.DIMENSIONS.length]  # of the whole tensor
    box: Box
    dtype: Annotated[str, limits.NAME.length]
    role: Role = "weight"
    # Its format, without the module's name in the tensors' names. See `Format.short`.
    short_format: Format | BlockFp8 | ScaledFp8 | Mxfp8 | Int4 | Nvfp4 | Mxfp4 | None = None

    def __post_init__(self) -> None:
        limits.NAME.check(len(self.name), self.name)
        limits.DIMENSIONS.check(len(self.shape), self.name)
        if not isinstance(vars(torch).get(self.dtype), torch.dtype):  # getattr would import a module of that name
            raise ValueError(f"{self.name} has the unknown dtype {self.dtype}")
        if not all(0 <= start < stop <= size for (start, stop), size in zip(self.box, self.shape, strict=True)):
            raise ValueError(f"{self.box} is not a box of {self.name}")

    @functools.cached_property
    def format(self) -> Format | None:
        module = self.name[: self.name.rfind(".") + 1]
        return self.short_format.renamed(lambda name: module + name) if self.short_format else None

    @property
    def kind(self) -> Kind:
        return self.name, self.shape, self.dtype, self.role, self.short_format

    @property
    def optional(self) -> bool:
        """Whether a source may leave it out. The worker then keeps its own values."""
        return self.role in ("kv_scale", "input_scale")

    @property
    def extent(self) -> Shape:
        return extent(self.box)

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.extent) * self.torch_dtype.itemsize

    @property
    def is_weight(self) -> bool:
        """Whether this is a weight that its format can quantize, scales included, from the same box of the source."""
        return bool(self.format and self.format.quantizes and self.name == self.format.weight)

    @property
    def is_packed(self) -> bool:
        """Whether it holds a weight's quantized values under another name than the weight's."""
        form = self.format
        return bool(form and form.quantizes and form.weight != self.name == form.tensors[0])

    @property
    def units(self) -> Shape:
        return self.format.units(self.shape) if self.format and self.is_weight else (1,) * len(self.shape)

    @property
    def is_aligned(self) -> bool:
        edges = zip(self.box, self.shape, self.units, strict=True)
        return not any(start % unit or (stop % unit and stop != size) for (start, stop), size, unit in edges)

    @property
    def scheme(self) -> Scheme | None:
        """Its block size and kind of scale, if it holds the values of a block-FP8 weight."""
        return self.format.in_one_pass if self.format and self.is_weight else None

    @functools.cached_property
    def stored(self) -> tuple["Slice", ...]:
        """The slices that a weight is stored as: its values, and then the rest, such as the scales of its blocks."""
        assert self.format
        return tuple(Slice(*own, self.role, self.short_format) for own in self.format.stored(self.shape, self.box))

    def unpacked(self) -> "Slice":
        """The box of the weight that these packed values stand for, counted as one byte for each value."""
        assert self.format
        packing = self.format.packing
        shape, last = (*self.shape[:-1], self.shape[-1] * packing), self.box[-1]
        box = *self.box[:-1], (last[0] * packing, last[1] * packing)
        return Slice(self.format.weight, shape, box, "uint8", self.role, self.short_format)

    def unquantized(self) -> "Slice":
        """What the `bf16` encoding sends in place of these values and their scales."""
        assert self.format
        return Slice(self.name, self.shape, self.box, dtype_name(self.format.rounded_to), self.role, self.short_format)

    def narrowed(self, box: Box) -> "Slice":
        return self if box == self.box else Slice(self.name, self.shape, box, self.dtype, self.role, self.short_format)

    def part_of(self, tensor: torch.Tensor, held: Box) -> torch.Tensor:
        """Picks this slice's values out of `tensor`, which holds the box `held`."""
        return tensor if self.box == held else tensor[index(self.box, held)]

    def values(self, data: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(data[: self.nbytes]).view(self.torch_dtype).view(self.extent)
