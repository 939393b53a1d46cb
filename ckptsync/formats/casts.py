"""Casts between floats on the CPU, from any strides, bit for bit as torch's. A NaN stays one, with any payload.

The loops work on bit patterns in 32-bit lanes and have no branch, which is what lets LLVM vectorize
them. numba widens every integer operation to 64 bits, hence the `u32(...)` around each.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy import float32 as f32
from numpy import int32 as i32
from numpy import uint16 as u16
from numpy import uint32 as u32

from ckptsync.device.native import helper, pointer, prefetch, vector_at

RAW, BF16, FP16, FP32, FP8 = range(5)  # kinds of values. RAW bytes are copied, and not looked at.
INFINITY = 0x7F800000
REBIAS = (127 - 15) << 23  # from FP16's exponent to float32's


@helper
def item_size(kind: int) -> int:
    return 4 if kind == FP32 else 2 if kind in (BF16, FP16) else 1


@helper
def widen(word: Any, kind: int) -> Any:
    """The float32 bits of a BF16 or FP16 word."""
    if kind == BF16:
        return u32(u32(word) << 16)
    magnitude = u32(word & 0x7FFF)
    bits = u32(u32(magnitude << 13) + u32(2 * REBIAS if magnitude >= 0x7C00 else REBIAS))
    subnormal = f32(f32(i32(magnitude)) * f32(2.0**-24)).view(u32)
    return u32((subnormal if magnitude < 0x400 else bits) | u32(u32(word & 0x8000) << 16))


@helper
def to_bf16(bits: Any) -> Any:
    value = u32(bits).view(f32)
    nan = u32(-i32(value != value))  # all ones, which is a NaN too
    return u32(u32(u32(bits + u32(0x7FFF + u32(u32(bits >> 16) & 1))) | nan) >> 16)


@helper
def _to_fp16(bits: Any) -> Any:
    magnitude = u32(bits & 0x7FFFFFFF)
    normal = u32(u32(magnitude + u32(0xFFF - REBIAS + u32(u32(magnitude >> 13) & 1))) >> 13)
    subnormal = u32(f32(u32(magnitude).view(f32) + f32(0.5)).view(u32) & 0x7FF)  # the FPU rounds it
    word = subnormal if magnitude < REBIAS + (1 << 23) else min(normal, u32(0x7C00))
    return u32((u32(0x7E00) if magnitude > INFINITY else word) | u32(u32(bits >> 16) & 0x8000))


@intrinsic
def _transpose(_: Any, source: Any, stride: Any, target: Any, pitch: Any, word: Any) -> Any:
    """Transposes eight by eight words, in three perfect shuffles."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        def row(address: Any, distance: Any, number: int) -> Any:
            return vector_at(b, b.add(address, b.mul(distance, distance.type(number))), word.instance_type.bitwidth, 8)

        halves = [ir.VectorType(ir.IntType(32), 8)([at + i // 2 + i % 2 * 8 for i in range(8)]) for at in (0, 4)]
        rows = [b.load(row(args[0], args[1], i), align=1) for i in range(8)]
        for _ in range(3):
            rows = [b.shuffle_vector(rows[i], rows[i + 4], half) for i in range(4) for half in halves]
        for i in range(8):
            b.store(rows[i], row(args[2], args[3], i), align=1)

    return types.void(types.int64, types.int64, types.int64, types.int64, word), emit


@helper
def _pack(source: int, row_stride: int, column_stride: int, rows: int, cols: int, size: int, target: int) -> int:
    """Copies a matrix so that its rows are contiguous. Returns their pitch, padded to spread them over cache sets."""
    pitch = cols * size + (64 if cols >= 64 else 0)
    bottom, right = (rows & -8, cols & -8) if row_stride == size else (0, 0)
    for c in range(0, right, 8):
        for r in range(0, bottom, 8):
            at, to = source + r * size + c * column_stride, target + r * pitch + c * size
            line = (r >> 3) * size  # a square has `size` cache lines, so it asks for as many from columns to come
            for i in (line, line + 1, line + size - 2, line + size - 1):
                prefetch(source + (c + 16 + (i & 7)) * column_stride + 64 * (i >> 3))
            if size == 2:
                _transpose(at, column_stride, to, pitch, u16)
            else:
                _transpose(at, column_stride, to, pitch, u32)
    for r in range(rows):
        for c in range(right if r < bottom else 0, cols):
            at, to = source + r * row_stride + c * column_stride, target + r * pitch + c * size
            pointer(to, u16)[0] = pointer(at, u16)[0]
            pointer(to + size - 2, u16)[0] = pointer(at + size - 2, u16)[0]
    return pitch


@helper
def cast(
    source: int, row_stride: int, column_stride: int, rows: int, cols: int, given: int, kind: int, work: int
) -> Any:
    """Casts a matrix from the kind `given` to contiguous rows of `kind`. Returns their address and pitch.

    A matrix that is in that form already stays where it is. Any other takes up to 8 * (rows + 1) * cols bytes at
    `work`.
    """
    if column_stride != item_size(given) and cols > 1:
        row_stride = _pack(source, row_stride, column_stride, rows, cols, item_size(given), work)
        source, work = work, work + rows * row_stride
    if given == kind:
        return source, row_stride
    pitch = cols * item_size(kind)
    for r in range(rows):
        row, target = source + r * row_stride, work + r * pitch
        bits = pointer(row if given == FP32 else target if kind == FP32 else work + rows * pitch, u32)
        if given != FP32:
            for c in range(cols):
                bits[c] = widen(pointer(row, u16)[c], given)
        if kind == BF16:
            for c in range(cols):
                pointer(target, u16)[c] = to_bf16(bits[c])
        elif kind == FP16:
            for c in range(cols):
                pointer(target, u16)[c] = _to_fp16(bits[c])
    return work, pitch


@helper
def all_finite(address: int, size: int, kind: int) -> bool:
    """Whether the values in `size` bytes are all finite. RAW bytes always are."""
    if kind == FP32:
        peak = u32(0)
        for i in range(size >> 2):
            peak = max(peak, u32(pointer(address, u32)[i] & INFINITY))
        return bool(peak < INFINITY)
    if kind == RAW:
        return True
    word = u16(0)
    for i in range(size >> 1):
        word = max(word, u16(pointer(address, u16)[i] & 0x7FFF))
    return bool(word < (0x7C00 if kind == FP16 else 0x7F80))
