"""Block FP8 on the CPU.

The loops work on bit patterns in 32-bit lanes and have no branch, which is what lets LLVM vectorize
them. numba widens every integer operation to 64 bits, hence the `u32(...)` around each.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from numba import njit
from numpy import float32 as f32
from numpy import uint32 as u32

from ckptsync.device.jit import cached_njit
from ckptsync.device.threads import run_split
from ckptsync.quant.checks import is_finite
from ckptsync.quant.scheme import AMAX_FLOOR, FP8_MAX, Scheme

INFINITY = 0x7F800000
SMALLEST_NORMAL = 121 << 23  # e4m3's, 2**-6, as float32 bits
# Added to a power of two, this multiplies it by 2**20 and sets the low byte that cancels float32's
# exponent bias in `_e4m3`. That byte is even, so it leaves ties alone.
MAGIC = (20 << 23) + (-(121 + 20) * 8) % 256


@njit(inline="always")
def _magnitude(word: Any, shift: int, to_bf16: bool) -> Any:
    """The float32 bits of the absolute value of a BF16 (`shift` 16) or float32 (`shift` 0) word."""
    bits = u32(u32(u32(word) << shift) & 0x7FFFFFFF)
    if to_bf16:
        bits = u32(u32(bits + u32(0x7FFF + u32(u32(bits >> 16) & 1))) & 0xFFFF0000)
    return bits


@njit(inline="always")
def _e4m3(y: Any) -> Any:
    """In the low byte, the code nearest to 0 <= y < 464, ties to even."""
    # Adding 2**20 times y's power of two leaves y's top four bits in the low bits of the sum, rounded by
    # the FPU. Flooring that power at the smallest normal makes the same addition serve subnormals.
    power = max(u32(f32(y).view(u32) & INFINITY), u32(SMALLEST_NORMAL))
    total = f32(y + u32(power + MAGIC).view(f32)).view(u32)
    return u32(total + u32(total >> 20))


def _kernel(shift: int, to_bf16: bool) -> Any:
    word, magnitude_mask = (np.uint16, 0x7FFF) if shift else (np.uint32, 0x7FFFFFFF)

    @cached_njit(nogil=True, error_model="numpy")
    def quantize_bands(
        src: Any,
        pitch: int,
        out: Any,
        scales: Any,
        height: int,
        width: int,
        ue8m0: bool,
        first: int,
        last: int,
    ) -> None:
        """Row r of the input starts at `src[r * pitch]`. A band is one row of blocks, which stays in cache."""
        rows, cols = out.shape
        column_max = np.empty(cols, word)
        column_inverse = np.empty(cols, f32)
        for band in range(first, last):
            top, bottom = band * height, min(band * height + height, rows)

            # Magnitudes order as their bits do, and NaN sorts above them all.
            column_max[:] = 0
            for r in range(top, bottom):
                row = src[r * pitch : r * pitch + cols]
                for c in range(cols):
                    column_max[c] = max(column_max[c], word(row[c] & magnitude_mask))

            for block in range(scales.shape[1]):
                left, right = block * width, min(block * width + width, cols)
                maxima, peak = column_max[left:right], word(0)
                for c in range(right - left):
                    peak = max(peak, maxima[c])
                amax = min(_magnitude(peak, shift, to_bf16), u32(INFINITY))
                scale = f32(max(u32(amax).view(f32), f32(AMAX_FLOOR)) / f32(FP8_MAX))
                if ue8m0:
                    scale = u32(u32(f32(scale).view(u32) + 0x7FFFFF) & INFINITY).view(f32)
                scales[band, block] = scale
                column_inverse[left:right] = f32(1) / scale

            for r in range(top, bottom):
                row, codes = src[r * pitch : r * pitch + cols], out[r]
                for c in range(cols):
                    codes[c] = _e4m3(u32(_magnitude(row[c], shift, to_bf16)).view(f32) * column_inverse[c])
                for c in range(cols):  # apart from the loop above, this one gets narrower lanes
                    codes[c] |= word(word(row[c] >> (24 - shift)) & 0x80)

    return quantize_bands


_from_bf16 = _kernel(16, to_bf16=False)
_from_fp32 = _kernel(0, to_bf16=True)
_from_rounded_fp32 = _kernel(0, to_bf16=False)


@cached_njit(nogil=True)
def _copy_words(src: Any, out: Any, peaks: Any, first: int, last: int) -> None:
    for row in range(first, last):
        words, copies, peak = src[row], out[row], np.uint16(0)
        for c in range(len(words)):
            copies[c] = words[c]
            peak = max(peak, np.uint16(words[c] & 0x7FFF))
        peaks[row] = peak


def copy_checked(weight: torch.Tensor, out: torch.Tensor) -> bool:
    """Copies into a contiguous float tensor on the host. Returns whether all is finite there."""
    plain = weight.dtype == out.dtype == torch.bfloat16 and weight.is_cpu and weight.is_contiguous()
    if not (plain and weight.dim() == 2):
        return is_finite(out.copy_(weight))
    peaks = np.empty(len(weight), np.uint16)  # looking on the way costs nothing
    words = (tensor.view(torch.uint16).numpy() for tensor in (weight, out))
    run_split(partial(_copy_words, *words, peaks), len(peaks), weight.numel())
    return bool(peaks.max() < INFINITY >> 16)


def copy_codes(values: torch.Tensor, out: torch.Tensor) -> None:
    """FP8, into host memory. torch's own copy would leave its threads spinning while the sender needs the cores."""
    if values.is_cpu:
        np.copyto(out.view(torch.uint8).numpy(), values.detach().view(torch.uint8).numpy())
    else:
        out.copy_(values)


def quantize_into(weight: torch.Tensor, scheme: Scheme, values: torch.Tensor, scales: torch.Tensor) -> None:
    """As the reference, into contiguous outputs. A block that holds NaN or infinity gets an infinite scale."""
    if values.itemsize != 1 or values.shape != weight.shape or scales.shape != scheme.grid(weight.shape):
        raise ValueError("the outputs do not fit the weight")  # the kernel checks no bounds
    if weight.dim() > 2:
        for matrix, matrix_values, matrix_scales in zip(weight, values, scales, strict=True):
            quantize_into(matrix, scheme, matrix_values, matrix_scales)
        return

    if scheme.rounding == "float16":
        kernel, weight = _from_rounded_fp32, weight.half().float()
    elif weight.dtype == torch.float32:
        kernel = _from_fp32
    else:
        kernel, weight = _from_bf16, weight.bfloat16()
    if weight.stride(1) != 1:
        weight = weight.contiguous()

    (rows, cols), pitch = weight.shape, weight.stride(0)
    words = weight.as_strided(((rows - 1) * pitch + cols,), (1,))
    src = words.view(torch.uint16 if weight.itemsize == 2 else torch.uint32).numpy()
    height, width = min(scheme.block[0], rows), min(scheme.block[1], cols)
    outputs = values.view(torch.uint8).numpy(), scales.numpy()
    work = partial(kernel, src, pitch, *outputs, height, width, scheme.scale == "ue8m0")
    run_split(work, len(scales), weight.numel())
