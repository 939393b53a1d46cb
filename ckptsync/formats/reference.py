"""The definition of block FP8. Every kernel matches it bit for bit, on every device."""

import torch
import torch.nn.functional as F

from ckptsync.formats.scheme import AMAX_FLOOR, FP8, FP8_MAX, Scheme


def quantize(weight: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns e4m3 values and float32 scales. A block that holds NaN or infinity gets a scale that is not finite."""
    *stack, rows, cols = weight.shape
    *_, grid_rows, grid_cols = scheme.grid(weight.shape)
    # A block larger than the matrix is the matrix, so padding never outgrows the weight.
    height, width = min(scheme.block[0], rows), min(scheme.block[1], cols)

    x = weight.to(getattr(torch, scheme.rounding)).float()
    x = F.pad(x, (0, grid_cols * width - cols, 0, grid_rows * height - rows))
    blocks = x.reshape(*stack, grid_rows, height, grid_cols, width)
    amax = blocks.abs().amax(dim=(-3, -1), keepdim=True).clamp(min=AMAX_FLOOR)

    # Both divisions are between tensors: on CUDA, dividing by a Python number multiplies by its reciprocal.
    scale = amax / torch.full_like(amax, FP8_MAX)
    if scheme.scale == "ue8m0":
        power_of_two = ((scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
        scale = torch.where(scale.isfinite(), power_of_two, scale)
    values = (blocks * (torch.ones_like(scale) / scale)).clamp(-FP8_MAX, FP8_MAX).to(FP8)

    return values.reshape(x.shape)[..., :rows, :cols].contiguous(), scale.reshape(*stack, grid_rows, grid_cols)
