"""Activations as vLLM's FP8 kernels round them: each group of one token's values under a scale of its own."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from numpy import float32 as f32
from numpy import uint32 as u32

from ckptsync.device import has_kernels
from ckptsync.device.jit import cached_njit
from ckptsync.device.threads import run_split
from ckptsync.formats.casts import INFINITY
from ckptsync.formats.cpu import MAGIC, SMALLEST_NORMAL, magnitude_bits
from ckptsync.formats.scheme import FP8, FP8_MAX

LEAST_SCALE = 1 / (FP8_MAX * 512)
WIDEST_GPU_GROUP = 1 << 15


def rounded(x: torch.Tensor, group: int, ue8m0: bool, dtype: torch.dtype) -> torch.Tensor:
    """Rounds activations to FP8 and back, in groups along the last dimension, as an engine in `dtype` does.

    The result is contiguous, and has the dtype of `x`.
    """
    if not x.numel():
        return x.clone()
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    if has_kernels(x.device) and group <= WIDEST_GPU_GROUP:
        from ckptsync.formats import gpu_round_trip

        out = gpu_round_trip.launch_groups(rows, group, ue8m0, dtype, LEAST_SCALE)
    elif x.is_cpu and dtype == torch.bfloat16:
        out, words = torch.empty_like(rows, dtype=torch.float32), rows.float().view(torch.uint32).numpy()
        run_split(partial(_round_rows, words, out.numpy(), group, ue8m0), len(rows), rows.numel())
    else:
        out = reference(rows, group, ue8m0, dtype)
    return out.to(x.dtype).view(x.shape)


def reference(rows: torch.Tensor, group: int, ue8m0: bool, dtype: torch.dtype) -> torch.Tensor:
    """The definition of `rounded` in plain torch, for a matrix. The result is in float32."""
    groups = F.pad(rows.to(dtype).float(), (0, -rows.shape[1] % group)).unflatten(1, (-1, group))
    amax = groups.abs().amax(-1, keepdim=True)
    scale = (amax / torch.full_like(amax, FP8_MAX)).clamp(min=LEAST_SCALE)
    if ue8m0:
        scale = ((scale.view(torch.int32) + 0x7FFFFF) & INFINITY).view(torch.float32)
    values = (groups / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8).float() * scale
    return values.flatten(1)[:, : rows.shape[1]].contiguous()


@cached_njit(nogil=True, error_model="numpy")
def _round_rows(words: Any, out: Any, group: int, ue8m0: bool, first: int, last: int) -> None:
    for r in range(first, last):
        for left in range(0, words.shape[1], group):
            row, target, peak = words[r, left : left + group], out[r, left : left + group], u32(0)
            for c in range(len(row)):
                peak = max(peak, u32(row[c] & 0x7FFFFFFF))
            amax = u32(magnitude_bits(min(peak, u32(INFINITY)), 0, True)).view(f32)
            scale = max(f32(amax / f32(FP8_MAX)), f32(LEAST_SCALE))
            if ue8m0:
                scale = u32(u32(f32(scale).view(u32) + 0x7FFFFF) & INFINITY).view(f32)
            for c in range(len(row)):
                y = f32(u32(magnitude_bits(row[c], 0, True)).view(f32) / scale)
                magic = u32(max(u32(f32(y).view(u32) & INFINITY), u32(SMALLEST_NORMAL)) + MAGIC).view(f32)
                value = f32(f32(f32(y + magic) - magic) * scale)  # the FPU rounds the sum as e4m3 rounds y
                target[c] = u32(f32(value).view(u32) | u32(row[c] & 0x80000000)).view(f32)
