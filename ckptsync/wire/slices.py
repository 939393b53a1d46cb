"""Slices, the unit of a sync, and their bytes in checkpoint form."""

import functools
import itertools
import math
from typing import Literal

import msgspec
import numpy as np
import torch

from ckptsync.quant.scheme import SCALE_SUFFIX, Scheme
from ckptsync.wire.digests import digest

ALIGNMENT = 16  # every part starts on it, so kernels can move whole words

Box = tuple[tuple[int, int], ...]  # (start, stop) for each dimension
Role = Literal[
    "weight",
    "buffer",  # may hold infinities, as attention masks do
    "kv_scale",  # a source may leave it out
]


def whole(shape: tuple[int, ...]) -> Box:
    return tuple((0, size) for size in shape)


def index(box: Box) -> tuple[slice, ...]:
    return tuple(slice(start, stop) for start, stop in box)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Slice(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    """A box of one checkpoint tensor, in the format that the live model holds.

    Its bytes are the values in row-major order and then, for block FP8, their float32 scales, each
    padded with zeros. An FP8 box has its edges on blocks, so it can be quantized alone.
    """

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    box: Box
    dtype: str
    scheme: Scheme | None = None
    role: Role = "weight"

    def __post_init__(self) -> None:
        if not isinstance(getattr(torch, self.dtype, None), torch.dtype):
            raise ValueError(f"{self.name} has the unknown dtype {self.dtype}")
        if not all(0 <= start < stop <= size for (start, stop), size in zip(self.box, self.shape, strict=True)):
            raise ValueError(f"{self.box} is not a box of {self.name}")
        if self.scheme:
            edges = zip(self.box[-2:], self.shape[-2:], self.scheme.block, strict=True)
            if any(start % side or (stop % side and stop != size) for (start, stop), size, side in edges):
                raise ValueError(f"{self.box} cuts a block of {self.name}")

    @property
    def extent(self) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in self.box)

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def scale_box(self) -> Box:
        """Where this slice's scales lie in the whole tensor's grid."""
        assert self.scheme
        return tuple(zip(*(self.scheme.grid(edge) for edge in zip(*self.box, strict=True)), strict=True))

    def unquantized(self) -> "Slice":
        """What the `bf16` encoding sends in place of this FP8 slice."""
        assert self.scheme
        return Slice(self.name, self.shape, self.box, self.scheme.rounding)

    def _part_bytes(self) -> tuple[int, int]:
        scales = math.prod(self.scheme.grid(self.extent)) if self.scheme else 0
        return math.prod(self.extent) * self.torch_dtype.itemsize, 4 * scales

    @property
    def nbytes(self) -> int:
        return sum(map(_aligned, self._part_bytes()))

    def allocate(self) -> np.ndarray:
        data = np.empty(self.nbytes, np.uint8)
        values, scales = self._part_bytes()
        data[values : _aligned(values)] = data[_aligned(values) + scales :] = 0
        return data

    def values(self, data: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(data[: self._part_bytes()[0]]).view(self.torch_dtype).view(self.extent)

    def scales(self, data: np.ndarray) -> torch.Tensor:
        assert self.scheme
        values, scales = self._part_bytes()
        part = data[_aligned(values) : _aligned(values) + scales]
        return torch.from_numpy(part).view(torch.float32).view(self.scheme.grid(self.extent))


class Needs(msgspec.Struct, frozen=True, dict=True):
    """What one worker asks of a source. Its mirror is these slices, end to end."""

    slices: tuple[Slice, ...]
    aliases: dict[str, str] = {}  # another name of a tensor, such as a tied lm_head -> its name here
    ignored: tuple[str, ...] = ()  # part of the model, but of no use to this worker

    @functools.cached_property
    def key(self) -> bytes:
        """Equal for workers of the same layout."""
        return digest(msgspec.msgpack.encode(self, order="sorted"))

    @functools.cached_property
    def offsets(self) -> list[int]:
        """Where each slice starts in the mirror, and then where the mirror ends."""
        return [0, *itertools.accumulate(piece.nbytes for piece in self.slices)]

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """Every name that a source may hold."""
        quantized = {piece.name for piece in self.slices if piece.scheme}
        quantized |= {alias for alias, name in self.aliases.items() if name in quantized}
        scales = (name + SCALE_SUFFIX for name in (*quantized, *self.ignored))
        return frozenset((*(piece.name for piece in self.slices), *self.aliases, *self.ignored, *scales))
