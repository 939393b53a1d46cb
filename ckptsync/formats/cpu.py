"""Block FP8 on the CPU. It works on one band at a time: a row of blocks, cast to 16 bits, which stays in cache."""

from typing import Any

import torch
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic
from numpy import float32 as f32
from numpy import uint8 as u8
from numpy import uint16 as u16
from numpy import uint32 as u32

from ckptsync.device.jit import cached_njit
from ckptsync.device.native import helper, pointer, prefetch, scratch, vector_at
from ckptsync.device.threads import run_split
from ckptsync.formats.casts import BF16, FP16, FP32, INFINITY, REBIAS, cast, widen
from ckptsync.formats.scheme import AMAX_FLOOR, FP8_MAX, Scheme

KINDS = {torch.bfloat16: BF16, torch.float16: FP16, torch.float32: FP32}
LANES = 32
SMALLEST_NORMAL = 121 << 23  # e4m3's, 2**-6, as float32 bits
# Added to a power of two, this multiplies it by 2**20 and sets the low byte that cancels float32's
# exponent bias in `to_e4m3`. That byte is even, so it leaves ties alone.
MAGIC = (20 << 23) + (-(121 + 20) * 8) % 256


@njit(inline="always")
def magnitude_bits(word: Any, shift: int, as_bf16: bool) -> Any:
    """The float32 bits of the absolute value of a BF16 (`shift` 16) or float32 (0) word, rounded if `as_bf16`."""
    bits = u32(u32(u32(word) << shift) & 0x7FFFFFFF)
    if as_bf16:
        bits = u32(u32(bits + u32(0x7FFF + u32(u32(bits >> 16) & 1))) & 0xFFFF0000)
    return bits


@njit(inline="always")
def to_e4m3(y: Any) -> Any:
    """The e4m3 code nearest to 0 <= y < 464, ties to even. Only the low byte of the result counts."""
    # Adding 2**20 times y's power of two leaves y's top four bits in the low bits of the sum, rounded by
    # the FPU. Flooring that power at the smallest normal makes the same addition serve subnormals.
    power = max(u32(f32(y).view(u32) & INFINITY), u32(SMALLEST_NORMAL))
    total = f32(y + u32(power + MAGIC).view(f32)).view(u32)
    return u32(total + u32(total >> 20))


@helper
def from_e4m3(code: Any) -> Any:
    """The float32 value of an e4m3 code, found without float32 subnormals, which are slow. NaN's code reads as 480."""
    magnitude = u32(code & 0x7F)
    normal = u32(u32(magnitude << 20) + u32(120 << 23)).view(f32)
    value = normal if magnitude >= 8 else f32(f32(normal + normal) - f32(2.0**-6))
    return u32(f32(value).view(u32) | u32(u32(code & 0x80) << 24)).view(f32)


@intrinsic
def _quantize_lanes(_: Any, source: Any, target: Any, inverse: Any, is_fp16: Any) -> Any:
    """Stores `to_e4m3` of LANES words times `inverse`, with signs. Two words share 32 bits, to spare shuffles."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        pairs, floats = ir.VectorType(ir.IntType(32), LANES // 2), ir.VectorType(ir.FloatType(), LANES // 2)
        words = ir.VectorType(ir.IntType(16), LANES)
        loaded = b.load(vector_at(b, args[0], 32, LANES // 2), align=1)
        inverse = b.insert_element(floats(None), args[2], ir.IntType(32)(0))
        inverse = b.shuffle_vector(inverse, inverse, pairs(None))

        def each(value: Any, kind: Any = pairs) -> Any:
            return kind([value] * kind.count)

        def from_fp16(word: Any) -> Any:
            normal = b.bitcast(b.add(b.shl(word, each(13)), each(REBIAS)), floats)
            subnormal = b.fmul(b.sitofp(word, floats), each(2.0**-24, floats))
            return b.select(b.icmp_signed("<", word, each(0x400)), subnormal, normal)

        def rounded(x: Any) -> Any:
            y = b.fmul(x, inverse)
            power, least = b.and_(b.bitcast(y, pairs), each(INFINITY)), each(SMALLEST_NORMAL)
            power = b.select(b.icmp_signed(">", power, least), power, least)
            return b.bitcast(b.fadd(y, b.bitcast(b.add(power, each(MAGIC)), floats)), pairs)

        def blend(low: Any, high: Any) -> Any:
            lanes = ir.VectorType(ir.IntType(32), LANES)([i + LANES * (i % 2) for i in range(LANES)])
            return b.shuffle_vector(b.bitcast(low, words), b.bitcast(high, words), lanes)

        def store(even: Any, odd: Any) -> None:
            even, odd = rounded(even), rounded(odd)
            exponents = b.lshr(blend(b.lshr(even, each(16)), odd), each(4, words))
            codes = b.add(blend(even, b.shl(odd, each(16))), exponents)
            signs = b.and_(b.lshr(b.bitcast(loaded, words), each(8, words)), each(0x80, words))
            target = vector_at(b, args[1], 8, LANES)
            b.store(b.trunc(b.or_(codes, signs), ir.VectorType(ir.IntType(8), LANES)), target, align=1)

        even, odd = b.and_(loaded, each(0x7FFF)), b.and_(loaded, each(0x7FFF0000))
        with b.if_else(args[3]) as (fp16, bf16):
            with fp16:
                store(from_fp16(even), from_fp16(b.lshr(odd, each(16))))
            with bf16:
                store(b.bitcast(b.shl(even, each(16)), floats), b.bitcast(odd, floats))

    return types.void(types.int64, types.int64, types.float32, types.boolean), emit


@helper
def find_scales(
    band: int, pitch: int, rows: int, cols: int, kind: int, width: int, ue8m0: bool, scales: int, work: int
) -> None:
    """Writes the scales of a band's blocks, using 2 * cols bytes at `work`. NaN or infinity gives an infinite one."""
    peaks = pointer(work, u16)  # magnitudes order as their bits do, and NaN sorts above them all
    for c in range(cols):
        peaks[c] = 0
    for r in range(0, rows, 2):
        one, other = pointer(band + r * pitch, u16), pointer(band + min(r + 1, rows - 1) * pitch, u16)
        for c in range(cols):
            peaks[c] = max(peaks[c], max(u16(one[c] & 0x7FFF), u16(other[c] & 0x7FFF)))
    for block in range((cols + width - 1) // width):
        peak = u16(0)
        for c in range(block * width, min(block * width + width, cols)):
            peak = max(peak, peaks[c])
        amax = min(widen(peak, kind), u32(INFINITY))
        scale = f32(max(u32(amax).view(f32), f32(AMAX_FLOOR)) / f32(FP8_MAX))
        if ue8m0:
            scale = u32(u32(f32(scale).view(u32) + 0x7FFFFF) & INFINITY).view(f32)
        pointer(scales, f32)[block] = scale


@helper
def quantize_row(row: int, cols: int, kind: int, width: int, scales: int, codes: int, ahead: int, held: int) -> None:
    """Writes the codes of one row of a band, under the band's scales.

    Meanwhile it prefetches 2 * cols bytes from `ahead` and cols bytes from `held`, so that memory is never idle.
    """
    c = block = 0
    while c < cols:
        inverse, right = f32(1) / pointer(scales, f32)[block], min(c + width, cols)
        while c + LANES <= right:
            prefetch(ahead + 2 * c)
            prefetch(held + c)
            _quantize_lanes(row + 2 * c, codes + c, inverse, kind == FP16)
            c += LANES
        for last in range(c, right):
            word = pointer(row, u16)[last]
            magnitude = u32(widen(u16(word & 0x7FFF), kind)).view(f32)
            pointer(codes, u8)[last] = to_e4m3(f32(magnitude * inverse)) | ((word >> 8) & 0x80)
        c, block = right, block + 1


@cached_njit(nogil=True, error_model="numpy")
def _quantize_bands(matrix: Any, settings: Any, codes: int, scales: int, work: int, first: int, last: int) -> None:
    address, row_stride, column_stride, rows, cols, given = matrix
    height, width, kind, ue8m0 = settings
    for number in range(first, last):
        top, band_scales = number * height, scales + 4 * number * ((cols + width - 1) // width)
        source, count = address + top * row_stride, min(height, rows - top)
        band, pitch = cast(source, row_stride, column_stride, count, cols, given, kind, work + 2 * cols)
        find_scales(band, pitch, count, cols, kind, width, ue8m0 != 0, band_scales, work)
        for r in range(count):
            out, ahead = codes + (top + r) * cols, source + (height + r) * row_stride
            quantize_row(band + r * pitch, cols, kind, width, band_scales, out, ahead, out + 2048)


def quantize_into(weight: torch.Tensor, scheme: Scheme, values: torch.Tensor, scales: torch.Tensor) -> None:
    """Quantizes into contiguous outputs as the reference does. A block with NaN or infinity gets an infinite scale."""
    fit = values.shape == weight.shape and scales.shape == scheme.grid(weight.shape)
    plain = all(out.is_cpu and out.is_contiguous() for out in (values, scales))
    if not (fit and plain and values.itemsize == 1 and scales.dtype == torch.float32):
        raise ValueError("the outputs do not fit the weight")  # the kernel checks no bounds
    if weight.dim() > 2:
        for matrix, matrix_values, matrix_scales in zip(weight, values, scales, strict=True):
            quantize_into(matrix, scheme, matrix_values, matrix_scales)
        return

    rows, cols = weight.shape
    height, width = min(scheme.block[0], rows), min(scheme.block[1], cols)
    strides = (stride * weight.itemsize for stride in weight.stride())
    matrix = weight.data_ptr(), *strides, rows, cols, KINDS[weight.dtype]
    settings = height, width, KINDS[getattr(torch, scheme.rounding)], int(scheme.scale == "ue8m0")

    def work(first: int, last: int) -> None:
        memory = scratch(8 * (height + 2) * cols)
        _quantize_bands(matrix, settings, values.data_ptr(), scales.data_ptr(), memory.ctypes.data, first, last)

    run_split(work, len(scales), weight.numel())
