"""MXFP8: e4m3 values, and a power of two for each 32. The recipe is that of vLLM's own quantizer."""

import torch

from ckptsync.formats.grouped import Grouped, powers_of_two
from ckptsync.formats.grouped_cpu import MXFP8
from ckptsync.formats.scheme import FP8


class Mxfp8(Grouped, frozen=True):
    name, kind = "mxfp8", MXFP8
    suffixes = "", "_scale"
    value_dtype = FP8

    def scales_for(self, peaks: torch.Tensor, overall: torch.Tensor | None) -> torch.Tensor:
        """The least powers of two that bring each peak down to 448, which is 1.75 * 2**8."""
        exponents = (peaks.float().view(torch.int32) + 0x1FFFFF) >> 23  # a mantissa above 1.75 carries
        return (exponents - 8).clamp(min=0).byte()

    def codes_for(self, x: torch.Tensor, scales: torch.Tensor, overall: torch.Tensor | None) -> torch.Tensor:
        return (x.float() / powers_of_two(scales)).to(FP8).view(torch.uint8)

    def values_of(self, codes: torch.Tensor, scales: torch.Tensor, overall: torch.Tensor | None) -> torch.Tensor:
        return codes.view(FP8).float() * powers_of_two(scales)
