"""FP8 with a scale for each tensor or channel, and rounding activations to FP8."""

import types
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from .matmul import matmul

E4M3_MAX = torch.tensor(448.0)
LEAST_SCALE = 1 / (448 * 512)

# A worker takes it from --additional-config '{"round_activations": true}'.
settings = types.SimpleNamespace(round_activations=False)


def _e4m3(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Quantizes as vLLM's CUDA kernel does: it multiplies by the reciprocal, and its clamp turns NaN into 448."""
    return (x.float() * scale.float().reciprocal()).fmin(E4M3_MAX).fmax(-E4M3_MAX).to(torch.float8_e4m3fn)


def dynamically_rounded(x: torch.Tensor, group: Sequence[int], ue8m0: bool = False) -> torch.Tensor:
    """Rounds `x` as vLLM's `QuantFP8` does, if set to. `group` is tokens by channels, with -1 for all."""
    if not (settings.round_activations and x.numel()):
        return x
    rows = x.float().reshape(-1, x.shape[-1] if group[0] == 1 else x.numel())
    width = rows.shape[1] if group[1] == -1 else group[1]
    groups = F.pad(rows, (0, -rows.shape[1] % width)).unflatten(1, (-1, width))
    scale = (groups.abs().amax(-1, keepdim=True) / E4M3_MAX).clamp(min=LEAST_SCALE)
    if ue8m0:
        scale = scale.log2().ceil().exp2()
    scaled = groups * scale.reciprocal() if group[1] == -1 else groups / scale
    values = scaled.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).float() * scale
    return values.flatten(1)[:, : rows.shape[1]].reshape(x.shape)


def static_quantize(out: torch.Tensor, x: torch.Tensor, scale: torch.Tensor, group_shape: object = None) -> None:
    """Quantizes under a given scale. vLLM calls it to bring the parts of a fused layer under one."""
    out.copy_(_e4m3(x, scale.reshape(())))


def scaled_matmul(
    x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, input_scale: torch.Tensor | None
) -> torch.Tensor:
    """[..., K] by [N, K] gives [..., N]. A static `input_scale` rounds and clips `x`, as it does on a GPU."""
    if input_scale is not None:
        x = _e4m3(x, input_scale.max()).float() * input_scale.max()
    return matmul(x, weight, scale.reshape(-1, 1), (len(weight) // scale.numel(), weight.shape[1]))
