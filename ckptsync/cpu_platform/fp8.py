"""FP8 with a scale for each tensor or channel."""

import torch

from .matmul import matmul

E4M3_MAX = torch.tensor(448.0)


def _e4m3(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """As vLLM's CUDA kernel: it multiplies by the reciprocal, and its clamp turns NaN into 448."""
    return (x.float() * scale.float().reciprocal()).fmin(E4M3_MAX).fmax(-E4M3_MAX).to(torch.float8_e4m3fn)


def static_quantize(out: torch.Tensor, x: torch.Tensor, scale: torch.Tensor, group_shape: object = None) -> None:
    """vLLM calls it while loading, to bring the parts of a fused layer under one scale."""
    out.copy_(_e4m3(x, scale.reshape(())))


def scaled_matmul(
    x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, input_scale: torch.Tensor | None
) -> torch.Tensor:
    """[..., K] by [N, K] gives [..., N]. A static `input_scale` rounds and clips `x`, as it does on a GPU."""
    if input_scale is not None:
        x = _e4m3(x, input_scale.max()).float() * input_scale.max()
    return matmul(x, weight, scale.reshape(-1, 1), (len(weight) // scale.numel(), weight.shape[1]))
