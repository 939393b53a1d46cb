"""NVFP4: e2m1 values, an e4m3 scale for each 16, and one overall. The recipe and the names are compressed-tensors'.

vLLM keeps one overall scale for the weights that it fuses, and does not requantize them, so they must share theirs.
"""

import torch

from ckptsync.formats.base import Shape
from ckptsync.formats.checks import QUANTIZE_AGAIN, refuse_any
from ckptsync.formats.grouped import Grouped, divided, from_e2m1, to_e2m1
from ckptsync.formats.grouped_cpu import NVFP4
from ckptsync.formats.scheme import FP8, FP8_MAX

E2M1_MAX = 6.0
EMPTY_SCALE = 0.125  # of a group whose own would round to zero


class Nvfp4(Grouped, frozen=True):
    name, kind = "nvfp4", NVFP4
    groups = (16,)
    suffixes = "_packed", "_scale", "_global_scale"
    packing = 2

    @property
    def scale_dtype(self) -> torch.dtype:
        return FP8

    def headers(self, shape: Shape) -> dict[str, torch.Tensor]:
        return super().headers(shape) | {self.tensors[2]: torch.empty(1, dtype=torch.float32, device="meta")}

    def statistics(self, shape: Shape) -> torch.Tensor:
        return torch.zeros(1, dtype=torch.float32, device="cpu")

    def measure(self, statistics: torch.Tensor, part: torch.Tensor, corner: Shape) -> None:
        part = part.detach()
        least, most = (part.mT if part.mT.is_contiguous() else part).aminmax()
        peak = torch.maximum(-least, most).to(self.rounded_to).to(statistics)
        torch.maximum(statistics, peak, out=statistics)

    def from_statistics(self, name: str, statistics: torch.Tensor) -> torch.Tensor:
        """The overall scale, which multiplies the stored scales. Both of its steps round to the model's dtype."""
        peak = statistics.to(self.rounded_to).clamp(min=torch.finfo(self.rounded_to).tiny)
        return (torch.ones_like(peak) / peak * (FP8_MAX * E2M1_MAX)).nan_to_num(1.0, 1.0).float()

    def overall(self, statistics: torch.Tensor | None) -> torch.Tensor:
        assert statistics is not None
        return self.from_statistics(self.tensors[2], statistics)

    def scales_for(self, peaks: torch.Tensor, overall: torch.Tensor | None) -> torch.Tensor:
        assert overall is not None
        scales = (divided(peaks, E2M1_MAX).float() * overall).clamp(max=FP8_MAX).to(FP8).float()
        return scales.masked_fill(scales == 0, EMPTY_SCALE).to(FP8)

    def codes_for(self, x: torch.Tensor, scales: torch.Tensor, overall: torch.Tensor | None) -> torch.Tensor:
        assert overall is not None
        return to_e2m1(x.float() / (scales.float() / overall))

    def values_of(self, codes: torch.Tensor, scales: torch.Tensor, overall: torch.Tensor | None) -> torch.Tensor:
        assert overall is not None
        return from_e2m1(codes) * (scales.float() * (torch.ones_like(overall) / overall))  # vLLM holds the inverse

    def check(self, name: str, tensor: torch.Tensor, corner: Shape) -> None:
        super().check(name, tensor, corner)
        if name == self.tensors[1]:
            refuse_any(name, tensor.view(torch.int8) < 0, "negative", QUANTIZE_AGAIN, corner)
        elif name == self.tensors[2]:
            refuse_any(name, tensor <= 0, "zero or negative", QUANTIZE_AGAIN, corner)
