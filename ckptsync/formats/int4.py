"""INT4: integers from -8 to 7, and a 16-bit scale for each group. The recipe and the names are compressed-tensors'."""

import torch

from ckptsync.formats.base import Shape
from ckptsync.formats.grouped import Grouped, divided
from ckptsync.formats.grouped_cpu import INT4


class Int4(Grouped, frozen=True):
    name, kind = "int4", INT4
    groups = 32, 64, 128
    suffixes = "_packed", "_scale", "_shape"
    packing, value_dtype = 8, torch.int32

    @property
    def scale_dtype(self) -> torch.dtype:
        return self.rounded_to

    def headers(self, shape: Shape) -> dict[str, torch.Tensor]:
        return super().headers(shape) | {self.tensors[2]: torch.empty(2, dtype=torch.int64, device="meta")}

    def statistics(self, shape: Shape) -> torch.Tensor:
        """The whole weight's shape, which a checkpoint stores as a tensor. It takes no measuring."""
        return torch.tensor(shape, dtype=torch.float32, device="cpu")

    def measure(self, statistics: torch.Tensor, part: torch.Tensor, corner: Shape) -> None:
        pass

    def from_statistics(self, name: str, statistics: torch.Tensor) -> torch.Tensor:
        return statistics.long()

    def scales_for(self, peaks: torch.Tensor, overall: torch.Tensor | None) -> torch.Tensor:
        scales = divided(peaks, 7.5)
        return scales.masked_fill(scales == 0, torch.finfo(scales.dtype).eps)

    def codes_for(self, x: torch.Tensor, scales: torch.Tensor, overall: torch.Tensor | None) -> torch.Tensor:
        return ((x / scales).clamp(-8, 7).round() + 8).byte()

    def values_of(self, codes: torch.Tensor, scales: torch.Tensor, overall: torch.Tensor | None) -> torch.Tensor:
        return (codes.float() - 8) * scales.float()
