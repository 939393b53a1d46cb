"""The settings of block FP8 for one tensor, and the constants of its recipe."""

import numbers
from typing import Literal, cast

import msgspec
import torch

from ckptsync import limits
from ckptsync.errors import InputError

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
AMAX_FLOOR = 1e-4  # keeps the scale of an all-zero block finite and positive
SCALE_SUFFIX = "_scale_inv"  # x.weight has its scales in x.weight_scale_inv
FLOATS = (torch.bfloat16, torch.float16, torch.float32)

ScaleFormat = Literal["float", "ue8m0"]
Rounding = Literal["bfloat16", "float16"]


class Scheme(msgspec.Struct, frozen=True, array_like=True):
    """How one weight is quantized to block FP8."""

    block: tuple[int, int] = (128, 128)
    scale: ScaleFormat = "float"
    rounding: Rounding = "bfloat16"  # what a saved checkpoint would have rounded the weights to

    def __post_init__(self) -> None:
        if len(self.block) != 2 or not all(isinstance(n, int) and n > 0 for n in self.block):
            raise InputError(f"block must be two positive integers, such as (128, 128), not {self.block}.")
        limits.VALUES.check(max(self.block), "A block")
        if self.scale not in ("float", "ue8m0"):
            raise InputError(f"scale must be 'float' or 'ue8m0', not {self.scale!r}.")

    def grid(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return grid_of(shape, self.block)


def grid_of(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    """The shape of a weight's scales, with one for each block. Leading dimensions are stacked matrices."""
    *stack, rows, cols = shape
    return (*stack, -(-rows // block[0]), -(-cols // block[1]))


def as_block(block: object) -> tuple[int, int]:
    """Checks a user's block size, which may be a list as in config.json."""
    if not isinstance(block, tuple | list) or not all(map(_is_integer, block)):
        raise InputError(f"block must be two positive integers, such as (128, 128), not {block!r:.80}.")
    return Scheme(cast(tuple[int, int], tuple(map(int, block)))).block


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def as_scale_format(scale: object) -> ScaleFormat:
    """Checks a user's scale format, and returns it as a plain string."""
    if not isinstance(scale, str):
        raise InputError(f"scale must be 'float' or 'ue8m0', not {scale!r:.80}.")
    return Scheme(scale=cast(ScaleFormat, str.__str__(scale))).scale


def rounding_for(engine_dtype: torch.dtype) -> Rounding:
    return "float16" if engine_dtype == torch.float16 else "bfloat16"
