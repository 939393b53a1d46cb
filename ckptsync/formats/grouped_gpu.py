"""The grouped formats in Triton, for weights that are rounded to BF16. A program reads its groups once."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from ckptsync.device import selected
from ckptsync.errors import UnsupportedError
from ckptsync.formats import grouped_cpu
from ckptsync.formats.casts import INFINITY
from ckptsync.formats.gpu import as_words, hard_sample, rounded_bits, to_e4m3

VALUES_PER_PROGRAM = 4096

_MXFP8, _INT4, _NVFP4 = map(tl.constexpr, (grouped_cpu.MXFP8, grouped_cpu.INT4, grouped_cpu.NVFP4))
_INFINITY, _ONE, _NAN = map(tl.constexpr, (INFINITY, grouped_cpu.ONE, grouped_cpu.NAN))
_TO_INTEGER = tl.constexpr(grouped_cpu.TO_INTEGER)


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _bits(y: tl.tensor) -> tl.tensor:
    return y.to(tl.int32, bitcast=True)


@triton.jit
def _bf16(y: tl.tensor) -> tl.tensor:
    return _float(rounded_bits(y, False))


@triton.jit
def _from_e4m3(codes: tl.tensor) -> tl.tensor:
    size = codes & 0x7F
    bits = tl.where(size < 8, _bits(size.to(tl.float32) * 0.001953125), (size + (120 << 3)) << 20)
    return _float(bits | (codes >> 7 << 31))


@triton.jit
def _to_e2m1(y: tl.tensor) -> tl.tensor:
    """The nearest 4-bit float codes, by the CPU kernel's method."""
    size = tl.minimum(_bits(y) & 0x7FFFFFFF, 0x40C00000)
    power = tl.maximum(size & _INFINITY, _ONE)
    total = _bits(_float(size) + _float(power + (22 << 23)))
    return ((total + ((power - _ONE) >> 22)) & 7) | tl.where(y < 0, 8, 0)


@triton.jit
def _from_e2m1(codes: tl.tensor) -> tl.tensor:
    size = codes & 7
    return _float(tl.where(size < 2, (size * 126) << 23, (size + 252) << 22) | (codes >> 3 << 31))


@triton.jit
def _scale(peak: tl.tensor, overall: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each group's scale from its peak's bits: as stored, as it divides values, and as it multiplies codes."""
    if KIND == _INT4:
        step = _bf16(tl.div_rn(_float(peak), 7.5))
        step = tl.where(step == 0, 0.0078125, step)
        stored, divisor = _bits(step) >> 16, step
    elif KIND == _NVFP4:
        factor = tl.load(overall)
        stored = to_e4m3(tl.minimum(_bf16(tl.div_rn(_float(peak), 6.0)) * factor, 448.0), False).to(tl.int32)
        stored = tl.where(stored == 0, 0x20, stored)
        divisor, step = tl.div_rn(_from_e4m3(stored), factor), _from_e4m3(stored) * tl.div_rn(1.0, factor)
    else:
        if KIND == _MXFP8:
            stored = tl.maximum(((peak + 0x1FFFFF) >> 23) - 8, 0)
        else:
            stored = tl.maximum(((peak + 0x200000) >> 23) - 2, 0)
        step = _float(tl.maximum(stored << 23, 1 << 22))
        divisor = step
    return stored, divisor, step


@triton.jit(do_not_specialize=["groups", "groups_in_row"])
def grouped_kernel(
    src: tl.tensor, row_stride: tl.tensor, col_stride: tl.tensor, groups: tl.tensor, groups_in_row: tl.tensor,
    overall: tl.tensor, out: tl.tensor, scales: tl.tensor, faults: tl.tensor,
    KIND: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr, ROUND_TRIP: tl.constexpr,
) -> None:  # fmt: skip
    """Quantizes groups. `out` takes the codes, or in a round trip their values. BF16 goes in and out as int16."""
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[:, None]
    row, lane, inside = group // groups_in_row, tl.arange(0, GROUP)[None, :], group < groups
    col = (group - row * groups_in_row) * GROUP + lane
    bits = rounded_bits(tl.load(src + row * row_stride + col * col_stride, mask=inside, other=0), False)
    peak = tl.minimum(tl.max(bits & 0x7FFFFFFF, axis=1, keep_dims=True), _INFINITY)
    stored, divisor, step = _scale(peak, overall, KIND)

    if KIND == _INT4 or KIND == _NVFP4:  # noqa: SIM109
        y = tl.div_rn(_float(bits), tl.broadcast_to(divisor, (GROUPS, GROUP)))
    else:
        y = _float(bits) * _float((254 - stored) << 23)
    if KIND == _MXFP8:
        codes = to_e4m3(y, False).to(tl.int32)
        values = _from_e4m3(codes)
    elif KIND == _INT4:
        codes = tl.minimum(tl.maximum(_bits(_bf16(y) + _TO_INTEGER) - 0x4B400000, 0), 15)
        values = (codes - 8).to(tl.float32)
    else:
        codes = _to_e2m1(y if KIND == _NVFP4 else _bf16(y))
        values = _from_e2m1(codes)

    if ROUND_TRIP:
        served = values * step
        if out.dtype.element_ty == tl.int16:
            result = (tl.where(peak == _INFINITY, _NAN, rounded_bits(served, False)) >> 16).to(tl.int16)
        else:
            result = _float(tl.where(peak == _INFINITY, _NAN, _bits(served))).to(out.dtype.element_ty)
        tl.store(out + group * GROUP + lane, result, mask=inside)
    else:
        tl.store(scales + group, stored.to(scales.dtype.element_ty), mask=inside)
        tl.store(faults, 1, mask=tl.max(peak) == _INFINITY)
        if KIND == _MXFP8:
            tl.store(out + group * GROUP + lane, codes.to(tl.uint8), mask=inside)
        else:
            even, odd = tl.split(tl.reshape(codes, (GROUPS, GROUP // 2, 2)))
            places = group * (GROUP // 2) + tl.arange(0, GROUP // 2)[None, :]
            tl.store(out + places, (even | (odd << 4)).to(tl.uint8), mask=inside)


def _launch(kind: int, group: int, part: torch.Tensor, overall: torch.Tensor | None, *outputs: Any) -> None:
    groups, each = part.numel() // group, VALUES_PER_PROGRAM // group
    with selected(part.device):
        grouped_kernel[(triton.cdiv(groups, each),)](
            *(as_words(part), *part.stride(), groups, part.shape[1] // group, overall, *outputs),
            KIND=kind,
            GROUP=group,
            GROUPS=each,
            ROUND_TRIP=outputs[1] is None,
            num_warps=4,
            enable_fp_fusion=False,
        )


def encode(
    kind: int, group: int, part: torch.Tensor, overall: torch.Tensor | None, values: torch.Tensor, scales: torch.Tensor
) -> bool:
    """Quantizes `part` into contiguous outputs, and waits for the device to tell whether `part` is finite."""
    faults = torch.zeros(1, dtype=torch.int32, device=part.device)
    words = scales.view(torch.uint8 if scales.itemsize == 1 else torch.int16)
    _launch(kind, group, part, overall, values.view(torch.uint8), words, faults)
    return not faults.item()


def round_trip(kind: int, group: int, part: torch.Tensor, overall: torch.Tensor | None, out: torch.Tensor) -> None:
    _launch(kind, group, part, overall, as_words(out), None, None)


@functools.cache
def check_device(device: torch.device, form: Any) -> None:
    """Checks the kernel against a `Grouped` format's reference, once for each device: the compiler could differ."""
    sample = hard_sample()[:16, :256].contiguous()
    overall = form.overall(sample.abs().max().float().view(1))
    outputs = form.empty(sample.shape, device)
    encode(form.kind, form.group, sample.to(device), overall if overall is None else overall.to(device), *outputs)
    for result, wanted in zip(outputs, form.reference(sample, overall), strict=False):
        if not torch.equal(result.cpu().view(torch.uint8), wanted.view(torch.uint8)):
            raise UnsupportedError(
                f"On {device}, Triton {triton.__version__} does not quantize to {form.name} exactly as the recipe "
                "does. Move the weights to the CPU, and report this."
            )
