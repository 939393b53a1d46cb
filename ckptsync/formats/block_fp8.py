"""FP8 with a float32 scale for each block: what ckptsync serves an unquantized model in."""

from collections.abc import Mapping

import torch

from ckptsync.errors import InputError
from ckptsync.formats.base import Box, Format, Shape, Stored, stray_scales
from ckptsync.formats.checks import QUANTIZE_AGAIN, refuse_any
from ckptsync.formats.dispatch import quantize_into
from ckptsync.formats.round_trip import through_blocks
from ckptsync.formats.scheme import FP8, SCALE_SUFFIX, Scheme

BAD_SCALES = "zero, negative or non-finite"


class BlockFp8(Format, frozen=True):
    scheme: Scheme = Scheme()

    quantizes = True

    @classmethod
    def of(cls, weight: str, scheme: Scheme) -> "BlockFp8":
        return cls(weight, (weight, weight + SCALE_SUFFIX), scheme=scheme)

    def units(self, shape: Shape) -> Shape:
        return *(1 for _ in shape[2:]), *self.scheme.block

    def stored(self, shape: Shape, box: Box) -> list[Stored]:
        starts, stops = (self.scheme.grid(edge) for edge in zip(*box, strict=True))
        scales = Stored(self.tensors[1], self.scheme.grid(shape), tuple(zip(starts, stops, strict=True)), "float32")
        return [Stored(self.weight, shape, box, "float8_e4m3fn"), scales]

    def fits(self, tensors: Mapping[str, tuple[Shape, torch.dtype]]) -> bool:
        if self.fused or self.tensors != (self.weight, self.weight + SCALE_SUFFIX):
            return False
        (shape, dtype), scales = tensors[self.weight], tensors[self.tensors[1]]
        return dtype == FP8 and len(shape) >= 2 and scales == (self.scheme.grid(shape), torch.float32)

    @property
    def in_one_pass(self) -> Scheme:
        return self.scheme

    @property
    def rounded_to(self) -> torch.dtype:
        return getattr(torch, self.scheme.rounding)

    def encode(self, part: torch.Tensor, corner: Shape, statistics: torch.Tensor | None) -> list[torch.Tensor] | None:
        values = torch.empty(part.shape, dtype=FP8, device="cpu")
        scales = torch.empty(self.scheme.grid(part.shape), dtype=torch.float32, device="cpu")
        return [values, scales] if quantize_into(part, self.scheme, values, scales) else None

    def round_trip(self, weight: torch.Tensor, statistics: torch.Tensor | None, out: torch.Tensor) -> None:
        through_blocks(weight, self.scheme, out)

    def check_source(self, given: str, is_unquantized: bool, dtype: torch.dtype) -> None:
        if not is_unquantized and dtype != FP8:
            raise InputError(
                f"{given} is {dtype}, which the served model cannot take. Publish it as {self.rounded_to}."
            )

    def check(self, name: str, tensor: torch.Tensor, corner: Shape) -> None:
        super().check(name, tensor, corner)
        if tensor.dtype != FP8:
            refuse_any(name, ~(tensor.isfinite() & (tensor >= 0)), BAD_SCALES, QUANTIZE_AGAIN, corner)

    def check_together(self, tensors: list[torch.Tensor]) -> None:
        """Refuses a scale of 0, unless its block is all zeros: some quantizers give those that scale."""
        (values, scales), (height, width) = tensors, self.scheme.block
        bad = scales == 0
        for *stack, r, c in bad.nonzero().tolist():
            block = values[tuple(stack)][r * height : (r + 1) * height, c * width : (c + 1) * width]
            bad[(*stack, r, c)] = (block.view(torch.uint8) & 0x7F).any()
        refuse_any(self.tensors[1], bad, BAD_SCALES, QUANTIZE_AGAIN)

    def incomplete(self, given: list[str]) -> InputError:
        if given != [self.weight]:
            return stray_scales(self.tensors[1], self.weight)
        return InputError(
            f"{self.weight} is FP8 but comes without its scales. Add {self.tensors[1]}, or publish the weight "
            "unquantized."
        )

    def misshapen(self, name: str, shape: Shape, wanted: Shape) -> InputError:
        height, width = self.scheme.block
        return InputError(
            f"{name} has shape {list(shape)}, but the served model's {height}x{width} blocks need float scales of "
            f"shape {list(wanted)}. Quantize with that block size, or publish the weight unquantized."
        )
