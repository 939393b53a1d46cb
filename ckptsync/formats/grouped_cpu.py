"""The grouped formats on the CPU, for weights that are rounded to BF16. A row stays in cache through all its steps.

Each step is a flat loop without branches, which LLVM vectorizes. Values go in pairs, as they share a word.
"""

from typing import Any

import torch
from numpy import float32 as f32
from numpy import int32 as i32
from numpy import uint8 as u8
from numpy import uint16 as u16
from numpy import uint32 as u32
from numpy import uint64 as u64

from ckptsync.device.jit import cached_njit
from ckptsync.device.native import helper, pointer, scratch
from ckptsync.device.threads import run_split
from ckptsync.formats.casts import BF16, FP32, INFINITY, cast, item_size
from ckptsync.formats.cpu import KINDS, from_e4m3, to_e4m3

MXFP8, INT4, NVFP4, MXFP4 = range(4)
BAND = 8  # rows that are cast at once, which is what a transposed source needs
ONE, NAN = 127 << 23, 0x7FC00000  # as float32 bits
TO_INTEGER = 1.5 * 2**23 + 8  # adding it leaves the nearest integer, plus 8, in the low bits


@helper
def _bf16(y: Any) -> Any:
    bits = f32(y).view(u32)
    return u32(u32(bits + u32(0x7FFF + u32(u32(bits >> 16) & 1))) & 0xFFFF0000).view(f32)


@helper
def _to_e2m1(y: Any) -> Any:
    """The nearest 4-bit float code, by the method of `to_e4m3`."""
    size = min(u32(f32(y).view(u32) & 0x7FFFFFFF), u32(0x40C00000))
    power = max(u32(size & INFINITY), u32(ONE))
    total = f32(u32(size).view(f32) + u32(power + (22 << 23)).view(f32)).view(u32)
    return u32(u32(u32(total + u32(u32(power - ONE) >> 22)) & 7) | (u32(8) if y < f32(0) else u32(0)))


@helper
def _from_e2m1(code: Any) -> Any:
    size = u32(code & 7)
    bits = u32(u32(size * 126) << 23) if size < 2 else u32(u32(size + 252) << 22)
    return u32(bits | u32(u32(code & 8) << 28)).view(f32)


@helper
def _scale(kind: int, peak: Any, overall: Any) -> Any:
    """A group's scale from its peak, a BF16 word: as stored, as it divides values, and as it multiplies codes."""
    size = u32(u32(peak) << 16).view(f32)
    if kind == INT4:
        scale = _bf16(f32(size / f32(7.5)))
        scale = f32(2.0**-7) if scale == f32(0) else scale
        return u32(f32(scale).view(u32) >> 16), scale, scale
    if kind == NVFP4:
        code = u32(to_e4m3(min(f32(_bf16(f32(size / f32(6))) * overall), f32(448))) & 0x7F)
        code = u32(0x20) if code == 0 else code
        return code, f32(from_e4m3(code) / overall), f32(from_e4m3(code) * f32(f32(1) / overall))
    carried = i32(i32(i32(peak) + 0x1F) >> 7) - 8 if kind == MXFP8 else i32(i32(i32(peak) + 0x20) >> 7) - 2
    exponent = u32(max(i32(carried), i32(0)))
    scale = u32(max(u32(exponent << 23), u32(1 << 22))).view(f32)
    return exponent, scale, scale


@helper
def _code(kind: int, bits: Any, divisor: Any) -> Any:
    y = f32(u32(bits).view(f32) / divisor)
    if kind == MXFP8:
        return u32(u32(to_e4m3(abs(y)) & 0x7F) | u32(u32(bits >> 24) & 0x80))
    if kind == INT4:
        nearest = i32(f32(_bf16(y) + f32(TO_INTEGER)).view(i32) - 0x4B400000)
        return u32(min(max(nearest, i32(0)), i32(15)))
    return _to_e2m1(y if kind == NVFP4 else _bf16(y))


@helper
def _value(kind: int, code: Any) -> Any:
    if kind == MXFP8:
        return from_e4m3(code)
    return f32(i32(i32(code) - 8)) if kind == INT4 else _from_e2m1(code)


@helper
def _peaks(row: int, cols: int, groups: int, work: int) -> int:
    """Finds each group's largest magnitude by halving the row, in 2 * cols bytes at `work`. Returns their address."""
    while cols > groups:
        cols >>= 1
        pairs, peaks = pointer(row, u32), pointer(work, u16)
        for i in range(cols):
            peaks[i] = max(u32(pairs[i] & 0x7FFF), u32(u32(pairs[i] >> 16) & 0x7FFF))
        row, work = work, work + 2 * cols
    return row


@helper
def _spread(floats: int, cols: int, shift: int, target: int) -> None:
    """Repeats the float of each group, which has 16 << shift values, once for each pair of its values."""
    each, twice = pointer(floats, u32), pointer(target, u64)
    for run in range(cols >> 4):
        both = u64(each[run >> shift]) * u64(0x100000001)
        twice[4 * run] = twice[4 * run + 1] = twice[4 * run + 2] = twice[4 * run + 3] = both


def _kernel(kind: int) -> Any:
    @cached_njit(nogil=True, error_model="numpy")
    def quantize_rows(matrix: Any, shift: int, overall: float, outputs: Any, work: int, first: int, last: int) -> bool:
        """Writes codes and scales, or with `served` the values that they stand for. Returns whether all is finite."""
        address, row_stride, column_stride, cols, given = matrix
        values, scales, served, served_kind = outputs
        groups, worst = cols >> 4 >> shift, u16(0)
        divisors, steps, halved, by_pair, steps_by_pair, floats, rest = (
            work, work + cols, work + 2 * cols, work + 4 * cols, work + 6 * cols, work + 8 * cols, work + 12 * cols
        )  # fmt: skip
        for top in range(first, last, BAND):
            count = min(BAND, last - top)
            band, pitch = cast(address + top * row_stride, row_stride, column_stride, count, cols, given, BF16, rest)
            for r in range(top, top + count):
                row = band + (r - top) * pitch
                peaks, stored = pointer(_peaks(row, cols, groups, halved), u16), floats
                if not served:
                    stored = scales + r * groups * (2 if kind == INT4 else 1)
                for g in range(groups):
                    scale, divisor, step = _scale(kind, peaks[g], f32(overall))
                    pointer(divisors, f32)[g] = divisor
                    pointer(steps, u32)[g] = f32(step).view(u32) if peaks[g] < 0x7F80 else u32(NAN)
                    worst = max(worst, peaks[g])
                    if kind == INT4:
                        pointer(stored, u16)[g] = scale
                    else:
                        pointer(stored, u8)[g] = scale
                _spread(divisors, cols, shift, by_pair)
                pairs, under = pointer(row, u32), pointer(by_pair, f32)
                codes = halved if served else values + r * (cols if kind == MXFP8 else cols >> 1)
                for i in range(cols >> 1):
                    even = _code(kind, u32(pairs[i] << 16), under[i])
                    odd = _code(kind, u32(pairs[i] & 0xFFFF0000), under[i])
                    if kind == MXFP8:
                        pointer(codes, u16)[i] = even | u32(odd << 8)
                    else:
                        pointer(codes, u8)[i] = even | u32(odd << 4)
                if not served:
                    continue
                _spread(steps, cols, shift, steps_by_pair)
                target = served + r * cols * item_size(served_kind)
                wide, times = pointer(target if served_kind == FP32 else floats, f32), pointer(steps_by_pair, f32)
                for i in range(cols >> 1):
                    both = u32(pointer(codes, u16)[i]) if kind == MXFP8 else u32(pointer(codes, u8)[i])
                    wide[2 * i] = _value(kind, u32(both & (0xFF if kind == MXFP8 else 15))) * times[i]
                    wide[2 * i + 1] = _value(kind, u32(both >> (8 if kind == MXFP8 else 4))) * times[i]
                cast(floats, 0, 4, 1, cols, FP32, served_kind, target)
        return bool(worst < 0x7F80)

    return quantize_rows


_KERNELS = [_kernel(kind) for kind in (MXFP8, INT4, NVFP4, MXFP4)]


def _run(kind: int, group: int, part: torch.Tensor, overall: torch.Tensor | None, outputs: tuple[int, ...]) -> bool:
    rows, cols = part.shape
    matrix = part.data_ptr(), *(stride * part.itemsize for stride in part.stride()), cols, KINDS[part.dtype]
    settings, finite = (group.bit_length() - 5, 1.0 if overall is None else float(overall)), []

    def work(first: int, last: int) -> None:
        memory = scratch((12 + 8 * (BAND + 2)) * cols)
        finite.append(_KERNELS[kind](matrix, *settings, outputs, memory.ctypes.data, first, last))

    run_split(work, rows, part.numel())
    return all(finite)


def encode(
    kind: int, group: int, part: torch.Tensor, overall: torch.Tensor | None, values: torch.Tensor, scales: torch.Tensor
) -> bool:
    """Quantizes `part` into contiguous outputs. Returns whether `part` is finite."""
    return _run(kind, group, part, overall, (values.data_ptr(), scales.data_ptr(), 0, 0))


def round_trip(kind: int, group: int, part: torch.Tensor, overall: torch.Tensor | None, out: torch.Tensor) -> None:
    _run(kind, group, part, overall, (0, 0, out.data_ptr(), KINDS[out.dtype]))
