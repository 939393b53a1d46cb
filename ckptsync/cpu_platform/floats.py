"""Narrow floats in numba, which has no type for them.

A tensor enters a kernel as integers, and the integer type says which format they hold.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_CARRIER = {
    torch.float8_e4m3fn: torch.uint8,
    torch.uint8: torch.uint8,  # vLLM allocates an e4m3 kv cache as bytes.
    torch.bfloat16: torch.int16,
    torch.float16: torch.uint16,
    torch.float32: torch.float32,
}
_I16, _I32, _F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()


def bits(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's own memory, as an array whose elements `widen` understands."""
    return tensor.detach().view(_CARRIER[tensor.dtype]).numpy()


def _from_float16(builder: Any, value: Any) -> Any:
    return builder.fpext(builder.bitcast(value, ir.HalfType()), _F32)


def _from_bfloat16(builder: Any, value: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(value, _I32), _I32(16)), _F32)


def _from_e4m3(builder: Any, value: Any) -> Any:
    # With its fields moved into a float16's, an e4m3 is 256 times too small, subnormals included.
    half = builder.and_(builder.shl(builder.sext(value, _I16), _I16(7)), _I16(0xBF80))
    # Only NaN has all seven bits set. Their carry fills the exponent, which makes a float16 NaN.
    carry = builder.and_(builder.add(half, _I16(0x0080)), _I16(0x4000))
    return builder.fmul(_from_float16(builder, builder.or_(half, carry)), _F32(256))


@intrinsic
def widen(typing_context: Any, element: Any) -> Any:
    """One element of `bits(tensor)` as a float32: exact, and without a branch, so that loops vectorize."""
    convert = {
        types.uint8: _from_e4m3,
        types.int16: _from_bfloat16,
        types.uint16: _from_float16,
        types.float32: lambda builder, value: value,
    }[element]
    return types.float32(element), lambda context, builder, signature, args: convert(builder, args[0])
