"""Loops over raw addresses in host memory. The caller keeps that memory alive."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, njit, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import uint32 as u32
from numpy import uint64 as u64

from ckptsync.device.jit import cached_njit

AHEAD = 32  # nearly every byte of a patch misses the cache, so this many are asked for at once
STEP, START = 0x9E3779B2, 0x85EBCA6B  # of the weights in a checksum


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), emit


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        for_writing_data = [cgutils.int32_t(flag) for flag in (1, 3, 1)]
        builder.call(function, [builder.inttoptr(args[0], cgutils.voidptr_t), *for_writing_data])

    return types.void(types.int64), emit


@cached_njit(nogil=True)
def exchange(addresses: Any, values: Any, replaced: Any) -> None:
    """Writes a byte to each address, and notes the one that was there."""
    last = len(addresses) - 1
    for i in range(len(addresses)):
        _prefetch(addresses[min(i + AHEAD, last)])
        byte = carray(_pointer(addresses[i]), 1, np.uint8)
        replaced[i], byte[0] = byte[0], values[i]


@njit(inline="always")
def _weight(word: Any) -> Any:
    """Odd, so that no change to one word leaves a sum as it was; and different for each, so that order counts.

    The high bits are folded into the low ones. Evenly spaced weights would let evenly spaced changes cancel.
    """
    weight = u32(u32(u32(word) * u32(STEP)) + u32(START))
    return u64(u32(weight ^ u32(u32(weight >> u32(16)) << u32(1))))


@njit(inline="always")
def _term(offset: Any, byte: Any) -> Any:
    return (u64(byte) << u64(8 * (offset % 4))) * _weight(offset // 4)


@cached_njit(nogil=True)
def weighted_sums(starts: Any, sizes: Any, sums: Any) -> None:
    """Of each span's 32-bit words."""
    for span in range(len(starts)):
        memory, size, total = _pointer(starts[span]), sizes[span], u64(0)
        words = carray(memory, size // 4, np.uint32)
        for word in range(len(words)):
            total += u64(words[word]) * _weight(word)
        for offset in range(size - size % 4, size):
            total += _term(offset, carray(memory, size, np.uint8)[offset])
        sums[span] = total


@cached_njit(nogil=True)
def adjust_sums(starts: Any, sizes: Any, sums: Any, addresses: Any, replaced: Any, values: Any) -> None:
    """Makes them what `weighted_sums` would give after an `exchange`. `starts` must rise."""
    span = 0
    for i in range(len(addresses)):
        offset = addresses[i] - starts[span]
        if offset < 0 or offset >= sizes[span]:
            span = max(np.searchsorted(starts, addresses[i], side="right") - 1, 0)
            offset = addresses[i] - starts[span]
        if offset >= 0 and offset < sizes[span]:
            sums[span] += _term(offset, values[i]) - _term(offset, replaced[i])
