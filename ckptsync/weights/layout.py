"""What one worker asks of a source."""

import functools
import itertools
import math
import re
import sys
from collections import defaultdict
from typing import Annotated

import msgspec
import xxhash

from ckptsync import limits
from ckptsync.formats.base import Names
from ckptsync.formats.scheme import SCALE_SUFFIX
from ckptsync.weights.boxes import TILE_BYTES, is_flat
from ckptsync.weights.slice import Slice, aligned

MOST_SETTINGS = 500  # of a config
MOST_VALUES = 500  # in one setting, and characters in one of those
_Scalar = bool | float | Annotated[str, msgspec.Meta(max_length=MOST_VALUES)] | None
Setting = _Scalar | Annotated[tuple[_Scalar, ...], msgspec.Meta(max_length=MOST_VALUES)]
# a setting -> its served value, and the one that an override has replaced
Accepted = Annotated[
    dict[Annotated[str, limits.NAME.length], Annotated[tuple[Setting, ...], msgspec.Meta(min_length=1, max_length=2)]],
    msgspec.Meta(max_length=MOST_SETTINGS),
]


class Arithmetic(msgspec.Struct, frozen=True, array_like=True):
    """What a quantized layer's kernel does besides multiplying by the dequantized weight."""

    # How many of a token's inputs share one scale when the kernel rounds them to FP8. 0 is all that the worker has.
    group: Annotated[int, msgspec.Meta(ge=0, le=1 << 20)] | None = None
    ue8m0: bool = False  # those scales are powers of two
    otherwise: Annotated[str, limits.NAME.length] = ""  # how it rounds them instead, in words
    requantizes: bool = False  # it quantizes the weight again when that is loaded


def layer_of(weight: str) -> str:
    """The key of a weight's layer in `Layout.arithmetic`. All experts of a layer share one."""
    return re.sub(r"(\.\d+\.[a-z_]\w*)?\.weight$" if ".experts." in weight else r"\.weight$", "", weight)


class Layout(msgspec.Struct, frozen=True, dict=True, weakref=True):
    """A worker's slices, and what else it knows of the model. Its mirror is these slices, end to end."""

    slices: Annotated[tuple[Slice, ...], limits.TENSORS.length]
    # another name of a tensor, such as a tied lm_head -> its name here
    aliases: Annotated[dict[str, str], limits.TENSORS.length] = {}
    ignored: Names = ()  # in the model, but of no use to this worker
    kv_scales_fixed: bool = False  # the worker would refuse new ones, since a captured graph holds them
    config: Accepted = {}  # what the model computes, where no tensor shows it
    empty: Names = ()  # of the ignored, those that have no room for a value
    is_stored: bool = False  # this is a store's layout, which workers of any layout will read
    arithmetic: Annotated[dict[Annotated[str, limits.NAME.length], Arithmetic], limits.TENSORS.length] = {}
    slot: Annotated[str, limits.NAME.length] = ""  # names the rank and dtype of its LoRA slot, if it has one

    def __post_init__(self) -> None:
        self._check_limits()
        self._check_formats()
        # Under expert parallelism, each worker of a large model ignores much the same 90,000 names.
        msgspec.structs.force_setattr(self, "ignored", tuple(map(sys.intern, self.ignored)))

    def _check_formats(self) -> None:
        members = {piece: piece.format for piece in self.slices if piece.format}
        tensors = {piece.name: (piece.shape, piece.torch_dtype) for piece in members}
        weights = {form.weight for form in members.values()}
        for piece, form in members.items():
            known = piece.name in form.tensors and tensors.keys() >= set(form.tensors) and weights >= set(form.fused)
            if not (known and tensors[piece.name] == (piece.shape, piece.torch_dtype) and form.fits(tensors)):
                raise ValueError(f"{piece.name} does not fit its format")
            weight = piece.unpacked() if piece.is_packed else piece
            if not weight.is_aligned:
                raise ValueError(f"{piece.box} cuts a block of {piece.name}")
            if weight.is_weight and not all(own in members for own in weight.stored):
                raise ValueError(f"{piece.name} comes without the scales of its blocks")

    def _check_limits(self) -> None:
        limits.TENSORS.check(len(self.slices) + len(self.aliases) + len(self.ignored), "The model")
        longest = max((*self.aliases, *self.aliases.values(), *self.ignored), key=len, default="")
        limits.NAME.check(len(longest), longest)
        limits.LAYOUT_BYTES.check(len(msgspec.msgpack.encode(self)), "The model")
        copies = defaultdict[str, float](float)  # each is sent on its own
        parts = 0  # about as many as a publisher will cut, which takes it time before it has seen any source
        for piece in self.slices:
            values = math.prod(piece.shape)
            limits.VALUES.check(values, piece.name)
            copies[piece.name] += math.prod(piece.extent) / values
            is_stack = len(piece.shape) > 2 and (piece.short_format or not is_flat(piece))
            parts += max(piece.nbytes // TILE_BYTES, math.prod(piece.extent[:-2]) if is_stack else 1)
        limits.PARTS.check(parts, "The model")
        for name, count in copies.items():
            limits.COPIES.check(int(count), name)

    @functools.cached_property
    def key(self) -> bytes:
        """A hash that is equal for workers of the same layout."""
        return xxhash.xxh3_128_digest(msgspec.msgpack.encode(self, order="sorted"))

    @functools.cached_property
    def numbers(self) -> dict[Slice, int]:
        return {piece: number for number, piece in enumerate(self.slices)}

    @property
    def ue8m0_scales(self) -> list[Slice]:
        """The slices of block scales that must be powers of two."""
        return [piece.stored[1] for piece in self.slices if piece.scheme and piece.scheme.scale == "ue8m0"]

    @functools.cached_property
    def offsets(self) -> list[int]:
        """Where each slice starts in the mirror, and then where the mirror ends."""
        return [0, *itertools.accumulate(aligned(piece.nbytes) for piece in self.slices)]

    @property
    def names(self) -> frozenset[str]:
        """Every name that a source may hold."""
        scales = (name + SCALE_SUFFIX for name in self.ignored)
        names = frozenset((*(piece.name for piece in self.slices), *self.aliases, *self.ignored, *scales))
        return names.union(name.removesuffix("_packed") for name in names if name.endswith(".weight_packed"))
