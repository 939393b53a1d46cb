"""Slices, the unit of a sync, and their bytes in checkpoint form."""

import functools
import itertools
import math
import sys
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Literal

import msgspec
import numpy as np
import torch

from ckptsync.quant.buffers import COMMON, Pool
from ckptsync.quant.scaling import Scaling
from ckptsync.quant.scheme import FP8, SCALE_SUFFIX, Scheme
from ckptsync.wire import limits
from ckptsync.wire.digests import digest

ALIGNMENT = 16  # every part starts on it, so kernels can move whole words

Bytes = np.ndarray | torch.Tensor  # flat uint8
Box = Annotated[tuple[tuple[int, int], ...], limits.DIMENSIONS.length]  # (start, stop) for each dimension
Names = Annotated[tuple[str, ...], limits.TENSORS.length]
MOST_SETTINGS = 500  # of a config
MOST_VALUES = 500  # in one setting, and characters in one of those
_Scalar = bool | float | Annotated[str, msgspec.Meta(max_length=MOST_VALUES)] | None
Setting = _Scalar | Annotated[tuple[_Scalar, ...], msgspec.Meta(max_length=MOST_VALUES)]
# a setting -> its served value, and the one that an override has replaced
Accepted = Annotated[
    dict[Annotated[str, limits.NAME.length], Annotated[tuple[Setting, ...], msgspec.Meta(min_length=1, max_length=2)]],
    msgspec.Meta(max_length=MOST_SETTINGS),
]
Role = Literal[
    "weight",
    "buffer",  # may hold infinities, as attention masks do
    "kv_scale",  # a source may leave it out
    "input_scale",  # a static activation scale, which a source may leave out too
]


def whole(shape: tuple[int, ...]) -> Box:
    return tuple((0, size) for size in shape)


def extent(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def index(box: Box, within: Box | None = None) -> tuple[slice, ...]:
    """Picks `box` out of the whole tensor, or out of a tensor that holds only the box `within`."""
    corner = [start for start, _ in within] if within else [0] * len(box)
    return tuple(slice(start - at, stop - at) for (start, stop), at in zip(box, corner, strict=True))


def overlap(one: Box, other: Box) -> Box | None:
    box = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(one, other, strict=True))
    return box if all(start < stop for start, stop in box) else None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def _as_tensor(data: Bytes) -> torch.Tensor:
    return torch.from_numpy(data) if isinstance(data, np.ndarray) else data


class Format(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    """A weight that the model holds quantized in another way than a `Scheme`, as several plain tensors."""

    weight: str  # its name when it is unquantized
    tensors: Names  # they come all together or not at all, the values first
    scaling: Scaling | None = None  # makes the values and their scales of an unquantized weight; None if nothing does
    fused: Names = ()  # all the weights under its one scale, where that is shared

    def __post_init__(self) -> None:
        if self.scaling and (len(self.tensors) != 2 or self.tensors[0] != self.weight):
            raise ValueError(f"a scaling makes {self.weight} and its scales, not {self.tensors}")

    def renamed(self, rename: Callable[[str], str]) -> "Format":
        return Format(rename(self.weight), tuple(map(rename, self.tensors)), self.scaling, self.fused)

    def short(self) -> "Format":
        """Without the module's name, which each slice has already. That keeps a large model's layout in one frame."""
        return self.renamed(lambda name: name.rpartition(".")[2])


class Slice(msgspec.Struct, frozen=True, array_like=True, cache_hash=True, dict=True):
    """A box of one checkpoint tensor, in the format that the live model holds.

    Its bytes are the values in row-major order and then, for block FP8, their float32 scales, each
    padded with zeros. An FP8 box has its edges on blocks, so it can be quantized alone.
    """

    name: str
    shape: Annotated[tuple[int, ...], limits.DIMENSIONS.length]  # of the whole tensor
    box: Box
    dtype: Annotated[str, limits.NAME.length]
    scheme: Scheme | None = None
    role: Role = "weight"
    short_format: Format | None = None

    def __post_init__(self) -> None:
        limits.NAME.check(len(self.name), self.name)
        limits.DIMENSIONS.check(len(self.shape), self.name)
        if not isinstance(vars(torch).get(self.dtype), torch.dtype):  # getattr would import a module of that name
            raise ValueError(f"{self.name} has the unknown dtype {self.dtype}")
        if not all(0 <= start < stop <= size for (start, stop), size in zip(self.box, self.shape, strict=True)):
            raise ValueError(f"{self.box} is not a box of {self.name}")
        if self.scheme:
            if self.torch_dtype != FP8:  # the kernels take their sizes from the output
                raise ValueError(f"{self.name} has a block scheme, but is {self.dtype}")
            edges = zip(self.box[-2:], self.shape[-2:], self.scheme.block, strict=True)
            if any(start % side or (stop % side and stop != size) for (start, stop), size, side in edges):
                raise ValueError(f"{self.box} cuts a block of {self.name}")

    @functools.cached_property
    def format(self) -> Format | None:
        module = self.name[: self.name.rfind(".") + 1]
        return self.short_format and self.short_format.renamed(module.__add__)

    @property
    def optional(self) -> bool:
        """A source may leave it out, and the worker then keeps its own."""
        return self.role in ("kv_scale", "input_scale")

    @functools.cached_property
    def extent(self) -> tuple[int, ...]:
        return extent(self.box)

    @functools.cached_property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @functools.cached_property
    def scale_box(self) -> Box:
        """Where this slice's scales lie in the whole tensor's grid."""
        assert self.scheme
        return tuple(zip(*(self.scheme.grid(edge) for edge in zip(*self.box, strict=True)), strict=True))

    def part_of(self, tensor: torch.Tensor, held: Box) -> torch.Tensor:
        """`tensor` has the values of the box `held`."""
        return tensor if self.box == held else tensor[index(self.box, held)]

    def narrowed(self, box: Box) -> "Slice":
        return (
            self
            if box == self.box
            else Slice(self.name, self.shape, box, self.dtype, self.scheme, self.role, self.short_format)
        )

    def unquantized(self) -> "Slice":
        """What the `bf16` encoding sends in place of this FP8 slice."""
        assert self.scheme
        return Slice(self.name, self.shape, self.box, self.scheme.rounding)

    @functools.cached_property
    def value_bytes(self) -> int:
        return math.prod(self.extent) * self.torch_dtype.itemsize

    @functools.cached_property
    def scale_span(self) -> slice:
        start = aligned(self.value_bytes)
        return slice(start, start + (4 * math.prod(self.scheme.grid(self.extent)) if self.scheme else 0))

    @functools.cached_property
    def nbytes(self) -> int:
        return aligned(self.scale_span.stop)

    def allocate(self, pool: Pool = COMMON) -> np.ndarray:
        data, scales = pool.take(self.nbytes), self.scale_span
        data[self.value_bytes : scales.start] = data[scales.stop :] = 0
        return data

    def values(self, data: Bytes) -> torch.Tensor:
        return _as_tensor(data[: self.value_bytes]).view(self.torch_dtype).view(self.extent)

    def scales(self, data: Bytes) -> torch.Tensor:
        assert self.scheme
        return _as_tensor(data[self.scale_span]).view(torch.float32).view(self.scheme.grid(self.extent))


class Needs(msgspec.Struct, frozen=True, dict=True, weakref=True):
    """What one worker asks of a source. Its mirror is these slices, end to end."""

    slices: Annotated[tuple[Slice, ...], limits.TENSORS.length]
    # another name of a tensor, such as a tied lm_head -> its name here
    aliases: Annotated[dict[str, str], limits.TENSORS.length] = {}
    ignored: Names = ()  # in the model, but of no use to this worker
    kv_scales_fixed: bool = False  # it would refuse a change, since a captured graph holds them
    config: Accepted = {}  # what the model computes, where no tensor shows it
    empty: Names = ()  # of the ignored, those that have no room for a value

    def __post_init__(self) -> None:
        self._check_limits()
        self._check_formats()
        # Under expert parallelism, each worker of a large model ignores much the same 90,000 names.
        msgspec.structs.force_setattr(self, "ignored", tuple(map(sys.intern, self.ignored)))

    def _check_formats(self) -> None:
        members = [(piece, piece.format) for piece in self.slices if piece.short_format]
        shapes = {piece.name: piece.shape for piece, _ in members}
        for piece, form in members:
            assert form
            if piece.scheme or piece.name not in form.tensors or not shapes.keys() >= {*form.tensors, *form.fused}:
                raise ValueError(f"{piece.name} does not fit its format")
            if form.scaling and piece.name == form.weight:
                grid = form.scaling.grid(piece.shape) if len(piece.shape) == 2 else None
                if piece.torch_dtype != FP8 or not grid or math.prod(grid) != math.prod(shapes[form.tensors[1]]):
                    raise ValueError(f"{piece.name} is not an FP8 matrix with a scale for each block")

    def _check_limits(self) -> None:
        limits.TENSORS.check(len(self.slices) + len(self.aliases) + len(self.ignored), "The model")
        longest = max((*self.aliases, *self.aliases.values(), *self.ignored), key=len, default="")
        limits.NAME.check(len(longest), longest)
        limits.LAYOUT_BYTES.check(len(msgspec.msgpack.encode(self)), "The model")
        copies = Counter[str]()  # the publisher encodes each slice on its own
        for piece in self.slices:
            copies[piece.name] += math.prod(extent(piece.box)) / math.prod(piece.shape)  # type: ignore[assignment]
        for name, count in copies.most_common(1):
            limits.COPIES.check(int(count), name)

    @functools.cached_property
    def key(self) -> bytes:
        """Equal for workers of the same layout."""
        return digest(msgspec.msgpack.encode(self, order="sorted"))

    @functools.cached_property
    def offsets(self) -> list[int]:
        """Where each slice starts in the mirror, and then where the mirror ends."""
        return [0, *itertools.accumulate(piece.nbytes for piece in self.slices)]

    @property
    def names(self) -> frozenset[str]:
        """Every name that a source may hold."""
        quantized = {piece.name for piece in self.slices if piece.scheme}
        quantized |= {alias for alias, name in self.aliases.items() if name in quantized}
        scales = (name + SCALE_SUFFIX for name in (*quantized, *self.ignored))
        return frozenset((*(piece.name for piece in self.slices), *self.aliases, *self.ignored, *scales))
