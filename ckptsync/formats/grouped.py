"""What MXFP8, INT4, NVFP4 and MXFP4 share: each short run of a row, a group, has a scale of its own.

A format defines itself in plain torch, by three methods. The kernels match those bit for bit.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch

from ckptsync.device import has_kernels
from ckptsync.errors import InputError
from ckptsync.formats import grouped_cpu
from ckptsync.formats.base import Box, Format, Shape, Stored
from ckptsync.formats.checks import QUANTIZE_AGAIN, is_finite, refuse_any
from ckptsync.formats.scheme import Rounding


class Grouped(Format, frozen=True):
    group: int = 32
    rounding: Rounding = "bfloat16"

    quantizes = True
    name: ClassVar[str]  # as a user chooses it
    kind: ClassVar[int]  # as the kernels know it
    groups: ClassVar[tuple[int, ...]] = (32,)  # the sizes that it may have, the default first
    suffixes: ClassVar[tuple[str, ...]] = ("_packed", "_scale")  # of the weight's name, for each of `tensors`
    value_dtype: ClassVar[torch.dtype] = torch.uint8

    @classmethod
    def of(cls, weight: str, group: int | None = None, rounding: Rounding = "bfloat16") -> Self:
        return cls(weight, tuple(weight + suffix for suffix in cls.suffixes), (), group or cls.groups[0], rounding)

    # Shapes

    @property
    def rounded_to(self) -> torch.dtype:
        return getattr(torch, self.rounding)

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.uint8

    def units(self, shape: Shape) -> Shape:
        return 1, self.group

    def stored(self, shape: Shape, box: Box) -> list[Stored]:
        rows, (start, stop) = box
        kinds = (self.packing, self.value_dtype), (self.group, self.scale_dtype)
        return [
            Stored(name, (shape[0], shape[1] // n), (rows, (start // n, stop // n)), str(dtype).removeprefix("torch."))
            for name, (n, dtype) in zip(self.tensors, kinds, strict=False)
        ]

    def empty(self, shape: Shape, device: torch.device | str) -> list[torch.Tensor]:
        """Allocates the values and the scales for a matrix of `shape`."""
        rows, cols = shape
        return [
            torch.empty(rows, cols // self.packing, dtype=self.value_dtype, device=device),
            torch.empty(rows, cols // self.group, dtype=self.scale_dtype, device=device),
        ]

    def headers(self, shape: Shape) -> dict[str, torch.Tensor]:
        """Every tensor that is stored for a matrix of `shape`, on the meta device."""
        return dict(zip(self.tensors, self.empty(shape, "meta"), strict=False))

    def fits(self, tensors: Mapping[str, tuple[Shape, torch.dtype]]) -> bool:
        if self.group not in self.groups or self.tensors != self.of(self.weight).tensors:
            return False
        (shape, dtype), scales, *others = (tensors[name] for name in self.tensors)
        if len(shape) != 2 or dtype != self.value_dtype or shape[1] * self.packing % self.group:
            return False
        grid = shape[0], shape[1] * self.packing // self.group
        statistics = self.statistics(shape)
        is_sized = all(statistics is not None and math.prod(own) == len(statistics) for own, _ in others)
        return is_sized and scales == (grid, self.scale_dtype)

    # The definition. Values and codes are [rows, groups, group], and peaks and scales are [rows, groups, 1].

    def overall(self, statistics: torch.Tensor | None) -> torch.Tensor | None:
        """The float32 scale of the whole weight, if the format has one."""
        return None

    def scales_for(self, peaks: torch.Tensor, overall: torch.Tensor | None) -> torch.Tensor:
        """The scales as they are stored, from each group's largest magnitude."""
        raise NotImplementedError

    def codes_for(self, x: torch.Tensor, scales: torch.Tensor, overall: torch.Tensor | None) -> torch.Tensor:
        """The code of each value, one to a byte."""
        raise NotImplementedError

    def values_of(self, codes: torch.Tensor, scales: torch.Tensor, overall: torch.Tensor | None) -> torch.Tensor:
        """The float32 values that the codes stand for."""
        raise NotImplementedError

    def reference(self, part: torch.Tensor, overall: torch.Tensor | None) -> list[torch.Tensor]:
        """Quantizes in plain torch: the stored values, the scales, and the weight that those stand for.

        That weight has NaN throughout each group that was not finite.
        """
        x = part.to(self.rounded_to).contiguous().unflatten(1, (-1, self.group))
        peaks = x.abs().amax(2, keepdim=True)
        scales = self.scales_for(peaks, overall)
        codes = self.codes_for(x, scales, overall)
        served = self.values_of(codes, scales, overall).masked_fill(~peaks.isfinite(), torch.nan)
        codes = codes.flatten(1)
        values = codes if self.packing == 1 else codes[:, ::2] | codes[:, 1::2] << 4
        return [values.view(self.value_dtype), scales.squeeze(2), served.flatten(1)]

    # The kernels

    def _kernels(self, part: torch.Tensor) -> Any:
        """The module whose kernels can quantize `part` on its device, or None if only the reference can."""
        if part.dim() != 2 or part.shape[1] % self.group or self.group not in self.groups:
            raise ValueError(f"{self.weight} does not divide into its groups")  # the kernels check no bounds
        if self.rounding != "bfloat16":
            return None
        if has_kernels(part.device):
            from ckptsync.formats import grouped_gpu

            grouped_gpu.check_device(part.device, self.of("weight", self.group))
            return grouped_gpu
        return grouped_cpu if part.is_cpu else None

    def encode(self, part: torch.Tensor, corner: Shape, statistics: torch.Tensor | None) -> list[torch.Tensor] | None:
        part, overall = part.detach().resolve_neg(), self.overall(statistics)
        overall = overall if overall is None else overall.to(part.device)
        if kernels := self._kernels(part):
            outputs = self.empty(part.shape, part.device)
            finite = kernels.encode(self.kind, self.group, part, overall, *outputs)
        else:
            outputs, finite = self.reference(part, overall)[:2], is_finite(part.to(self.rounded_to))
        return [output.cpu() for output in outputs] if finite else None

    def round_trip(self, weight: torch.Tensor, statistics: torch.Tensor | None, out: torch.Tensor) -> None:
        if out.shape != weight.shape or out.device != weight.device or not out.is_contiguous():
            raise ValueError("the output does not fit the weight")
        weight, overall = weight.detach().resolve_neg(), self.overall(statistics)
        if kernels := self._kernels(weight):
            kernels.round_trip(self.kind, self.group, weight, overall, out)
        else:
            out.copy_(self.reference(weight, overall)[2])

    # Tensors that someone else has quantized

    def check_source(self, given: str, is_unquantized: bool, dtype: torch.dtype) -> None:
        if not is_unquantized and (self.weight, dtype) != (self.tensors[0], self.value_dtype):
            raise InputError(
                f"{given} is {dtype}, which the served model cannot take. Publish it as {self.rounded_to}, or publish "
                f"{self.members}."
            )

    def check(self, name: str, tensor: torch.Tensor, corner: Shape) -> None:
        super().check(name, tensor, corner)
        if name.endswith("_scale") and tensor.dtype == torch.uint8:
            refuse_any(name, tensor == 0xFF, "NaN", QUANTIZE_AGAIN, corner)


def divided(x: torch.Tensor, number: float) -> torch.Tensor:
    """`x / number`, correctly rounded. On CUDA, dividing by a Python number multiplies by its reciprocal."""
    return x / torch.full_like(x, number)


def powers_of_two(exponents: torch.Tensor) -> torch.Tensor:
    """The float32 values of E8M0 scales."""
    return (exponents.int() << 23).clamp(min=1 << 22).view(torch.float32)


def to_e2m1(y: torch.Tensor) -> torch.Tensor:
    """The nearest 4-bit floats: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and a sign. Ties go to the even code."""
    size, codes = y.abs(), (y < 0).byte() << 3
    for middle in (0.25, 1.25, 2.5, 5.0):
        codes += size > middle
    for middle in (0.75, 1.75, 3.5):
        codes += size >= middle
    return codes


def from_e2m1(codes: torch.Tensor) -> torch.Tensor:
    steps = (codes & 7).float()
    sizes = steps / 2 + (steps - 4).clamp(min=0) / 2 + (steps == 7)
    return torch.where(codes > 7, -sizes, sizes)
