"""MXFP4: e2m1 values, and a power of two for each 32. The recipe and the names are those of compressed-tensors."""

import torch

from ckptsync.formats.grouped import Grouped, from_e2m1, powers_of_two, to_e2m1
from ckptsync.formats.grouped_cpu import MXFP4


class Mxfp4(Grouped, frozen=True):
    name, kind = "mxfp4", MXFP4
    packing = 2

    def scales_for(self, peaks: torch.Tensor, overall: torch.Tensor | None) -> torch.Tensor:
        """The powers of two that bring each peak between 3.5 and 7. The largest values may saturate at 6."""
        exponents = (peaks.float().view(torch.int32) + 0x200000) >> 23  # a mantissa of 1.75 or more carries
        return (exponents - 2).clamp(min=0).byte()

    def codes_for(self, x: torch.Tensor, scales: torch.Tensor, overall: torch.Tensor | None) -> torch.Tensor:
        return to_e2m1((x.float() / powers_of_two(scales)).to(x.dtype))

    def values_of(self, codes: torch.Tensor, scales: torch.Tensor, overall: torch.Tensor | None) -> torch.Tensor:
        return from_e2m1(codes) * powers_of_two(scales)
