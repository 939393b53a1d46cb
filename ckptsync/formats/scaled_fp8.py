"""FP8 under scales that are found first and applied afterwards.

Unlike a `Scheme`'s, such a scale may cover a row, a matrix or several matrices, of which a process holds only a part.
"""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Literal

import msgspec
import numpy as np
import torch
import torch.nn.functional as F
from numpy import float32 as f32
from numpy import uint32 as u32

from ckptsync.device.jit import cached_njit
from ckptsync.device.threads import run_split
from ckptsync.errors import InputError
from ckptsync.formats.base import Box, Format, Shape, Stored
from ckptsync.formats.checks import QUANTIZE_AGAIN, refuse_any
from ckptsync.formats.cpu import magnitude_bits, to_e4m3
from ckptsync.formats.round_trip import dequantize_into
from ckptsync.formats.scheme import AMAX_FLOOR, FLOATS, FP8, FP8_MAX, Rounding, grid_of

WHOLE = 1 << 40  # the side of a block that spans its dimension
PER_TENSOR, PER_CHANNEL = (WHOLE, WHOLE), (1, WHOLE)
BAND_ELEMENTS = 1 << 22  # bounds the scratch memory

Method = Literal[
    "plain",  # the recipe of `reference.py`
    "online",  # vLLM's: the same without a floor under amax
    "compressed-tensors",  # llm-compressor's: it divides, and rounds scales and quotients to the model's dtype
]


class Scaling(msgspec.Struct, frozen=True, array_like=True):
    """What each scale covers, and the method by which it is found and applied."""

    block: tuple[int, int]
    rounding: Rounding
    method: Method

    def __post_init__(self) -> None:
        if min(self.block) < 1 or max(self.block) > WHOLE:
            raise ValueError(f"{self.block} is not a block")

    def grid(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return grid_of(shape, self.block)


class ScaledFp8(Format, frozen=True):
    scaling: Scaling = Scaling(PER_TENSOR, "bfloat16", "plain")

    quantizes = True

    def stored(self, shape: Shape, box: Box) -> list[Stored]:
        return [Stored(self.weight, shape, box, "float8_e4m3fn")]

    def fits(self, tensors: Mapping[str, tuple[Shape, torch.dtype]]) -> bool:
        if len(self.tensors) != 2 or self.tensors[0] != self.weight:
            return False
        (shape, dtype), (grid, kind) = (tensors[name] for name in self.tensors)
        if dtype != FP8 or kind not in FLOATS or len(shape) != 2:
            return False
        return math.prod(self.scaling.grid(shape)) == math.prod(grid)

    def statistics(self, shape: Shape) -> torch.Tensor:
        return torch.zeros(self.scaling.grid(shape), dtype=torch.float32, device="cpu")

    def measure(self, statistics: torch.Tensor, part: torch.Tensor, corner: Shape) -> None:
        raise_peaks(statistics, part, corner, self.scaling)

    def from_statistics(self, name: str, statistics: torch.Tensor) -> torch.Tensor:
        scales = scales_for(statistics, self.scaling)
        if scales.min() < torch.finfo(torch.float32).tiny:
            raise InputError(
                f"{self.weight} has values so near zero that the served format has no usable scale for them. "
                "Serve the model in block FP8, which puts a floor under its scales."
            )
        return scales

    @property
    def rounded_to(self) -> torch.dtype:
        return getattr(torch, self.scaling.rounding)

    def encode(self, part: torch.Tensor, corner: Shape, statistics: torch.Tensor | None) -> list[torch.Tensor]:
        assert statistics is not None
        values = torch.empty(part.shape, dtype=FP8, device="cpu")
        apply_scales(part, corner, self.from_statistics(self.tensors[1], statistics), self.scaling, values)
        return [values]

    def round_trip(self, weight: torch.Tensor, statistics: torch.Tensor | None, out: torch.Tensor) -> None:
        assert statistics is not None
        scales, values = scales_for(statistics, self.scaling), torch.empty_like(out, dtype=FP8)
        apply_scales(weight, (0, 0), scales, self.scaling, values)
        dequantize_into(values, scales, self.scaling.block, out)

    def check_source(self, given: str, is_unquantized: bool, dtype: torch.dtype) -> None:
        if self.scaling.method == "online" and not is_unquantized:
            raise InputError(f"{given} is {dtype}, but the engine quantizes online. Publish it unquantized.")

    def check(self, name: str, tensor: torch.Tensor, corner: Shape) -> None:
        super().check(name, tensor, corner)
        if tensor.dtype != FP8:  # some quantizers give an all-zero row scale 0
            refuse_any(name, (tensor < 0) | ~tensor.any(), "zero or negative", QUANTIZE_AGAIN, corner)


def _bands(part: torch.Tensor, scaling: Scaling) -> Iterator[tuple[int, torch.Tensor]]:
    rows = max(1, BAND_ELEMENTS // part.shape[1])
    for top in range(0, len(part), rows):
        yield top, part[top : top + rows].to(getattr(torch, scaling.rounding))


def _row_maxima(x: torch.Tensor, start: int, side: int) -> torch.Tensor:
    """Each row's maximum within each block of `side` columns that it crosses. `x` starts at column `start`."""
    if start + x.shape[1] <= side:
        return x.amax(1, keepdim=True)
    return F.pad(x, (start % side, -(start + x.shape[1]) % side)).unflatten(1, (-1, side)).amax(2)


def raise_peaks(peaks: torch.Tensor, part: torch.Tensor, corner: Shape, scaling: Scaling) -> None:
    """Raises `peaks`, a float32 grid of each block's largest magnitude so far, to cover `part`. NaN stays NaN."""
    height, width = scaling.block
    for top, band in _bands(part, scaling):
        top += corner[0]
        magnitudes = band.view(torch.int16) & 0x7FFF  # they order as their bits do, with NaN above all
        found = _row_maxima(_row_maxima(magnitudes, corner[1], width).T, top, height).T.view(band.dtype)
        cells = peaks[top // height :, corner[1] // width :][: len(found), : found.shape[1]]
        cells.copy_(torch.maximum(cells, found.to(peaks)))


def scales_for(peaks: torch.Tensor, scaling: Scaling) -> torch.Tensor:
    scales = (peaks.clamp(min=AMAX_FLOOR) if scaling.method == "plain" else peaks) / torch.full_like(peaks, FP8_MAX)
    if scaling.method != "compressed-tensors":
        return scales
    dtype = getattr(torch, scaling.rounding)
    scales = scales.to(dtype).float()
    return scales.masked_fill_(scales == 0, torch.finfo(dtype).eps)


def apply_scales(part: torch.Tensor, corner: Shape, scales: torch.Tensor, scaling: Scaling, out: torch.Tensor) -> None:
    """Quantizes the finite box `part` into the contiguous `out`, under the whole matrix's `scales` on that device."""
    if out.dtype != FP8 or out.shape != part.shape:
        raise ValueError("the output does not fit the weight")  # the kernel checks no bounds
    if not (part.is_cpu and scaling.rounding == "bfloat16"):
        return apply_scales_in_torch(part, corner, scales, scaling, out)
    words, codes = part.bfloat16().contiguous().view(torch.uint16).numpy(), out.view(torch.uint8).numpy()
    kernel = _divide if scaling.method == "compressed-tensors" else _multiply
    run_split(partial(kernel, words, codes, scales.numpy(), *corner, *scaling.block), len(words), part.numel())


def apply_scales_in_torch(
    part: torch.Tensor, corner: Shape, scales: torch.Tensor, scaling: Scaling, out: torch.Tensor
) -> None:
    """The definition of `apply_scales`, for any device."""
    scales, (height, width) = scales.to(part.device), scaling.block
    columns = (corner[1] + torch.arange(1 if width == WHOLE else part.shape[1], device=part.device)) // width
    for top, band in _bands(part, scaling):
        own = scales[(corner[0] + top + torch.arange(len(band), device=part.device)) // height][:, columns]
        if scaling.method == "compressed-tensors":
            scaled = (band.float() / own).to(band.dtype) + 0.0  # adding its zero point turns -0 into 0
        else:
            scaled = band.float() * (torch.ones_like(own) / own)
        out[top : top + len(band)] = scaled.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def _kernel(divide: bool) -> Any:
    @cached_njit(nogil=True, error_model="numpy")
    def scale_rows(
        src: Any, out: Any, scales: Any, top: int, left: int, height: int, width: int, first: int, last: int
    ) -> None:
        cols = out.shape[1]
        factors, band = np.empty(cols, f32), -1
        for r in range(first, last):
            if (top + r) // height != band:
                band = (top + r) // height
                for block in range(left // width, (left + cols - 1) // width + 1):
                    scale = scales[band, block]
                    factors[max(block * width - left, 0) : (block + 1) * width - left] = (
                        scale if divide else f32(1) / scale
                    )
            row, codes = src[r], out[r]
            for c in range(cols):
                x, sign = u32(magnitude_bits(row[c], 16, False)).view(f32), u32(u32(u32(row[c]) >> 8) & 0x80)
                if divide:
                    bits = u32(magnitude_bits(f32(x / factors[c]).view(u32), 0, True))
                    y, sign = u32(bits).view(f32), sign if bits else u32(0)
                else:
                    y = f32(x * factors[c])
                codes[c] = u32(to_e4m3(min(y, f32(FP8_MAX))) | sign)

    return scale_rows


_multiply, _divide = _kernel(divide=False), _kernel(divide=True)
