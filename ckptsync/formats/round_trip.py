"""From a weight to FP8 and back: the values that an engine computes with. Nothing here waits for a GPU."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import float32 as f32
from numpy import uint16 as u16
from numpy import uint32 as u32

from ckptsync.device.jit import cached_njit
from ckptsync.device.threads import run_split
from ckptsync.formats import cpu, reference
from ckptsync.formats.casts import to_bf16
from ckptsync.formats.cpu import from_e4m3
from ckptsync.formats.dispatch import uses_triton
from ckptsync.formats.scheme import FP8, Scheme, grid_of


def through_blocks(weight: torch.Tensor, scheme: Scheme, out: torch.Tensor) -> None:
    """Quantizes a matrix as a sync does, and dequantizes it into `out`."""
    if uses_triton(weight.device, scheme):
        from ckptsync.formats import gpu_round_trip

        return gpu_round_trip.launch_blocks(weight, scheme, out)
    if weight.is_cpu:
        values = torch.empty(weight.shape, dtype=FP8, device="cpu")
        scales = torch.empty(scheme.grid(weight.shape), dtype=torch.float32, device="cpu")
        cpu.quantize_into(weight, scheme, values, scales)
    else:
        values, scales = reference.quantize(weight, scheme)
    dequantize_into(values, scales, scheme.block, out)


def dequantize_into(values: torch.Tensor, scales: torch.Tensor, block: tuple[int, int], out: torch.Tensor) -> None:
    """Multiplies e4m3 `values` by the float32 scale of each block. All are contiguous matrices on one device."""
    rows, cols = values.shape
    height, width = min(block[0], rows), min(block[1], cols)
    if out.shape != values.shape or scales.shape != grid_of(values.shape, (height, width)):
        raise ValueError("the scales or the output do not fit the values")  # the kernel checks no bounds
    if not values.is_cpu or out.dtype == torch.float16:
        down, across = torch.arange(rows, device=out.device), torch.arange(cols, device=out.device)
        out.copy_(values.float() * scales[down // height][:, across // width])
        return
    is_wide = out.dtype == torch.float32
    kernel, target = (_to_floats, out.numpy()) if is_wide else (_to_words, out.view(torch.uint16).numpy())
    codes = values.view(torch.uint8).numpy()
    run_split(partial(kernel, codes, scales.numpy(), target, height, width), rows, values.numel())


def _kernel(as_bf16: bool) -> Any:
    @cached_njit(nogil=True, error_model="numpy")
    def scale_rows(codes: Any, scales: Any, out: Any, height: int, width: int, first: int, last: int) -> None:
        cols = codes.shape[1]
        factors, band = np.empty(cols, f32), -1
        for r in range(first, last):
            if r // height != band:
                band = r // height
                for block in range(scales.shape[1]):
                    factors[block * width : (block + 1) * width] = scales[band, block]
            row, target = codes[r], out[r]
            for c in range(cols):
                value = f32(from_e4m3(row[c]) * factors[c])
                if as_bf16:
                    target[c] = u16(to_bf16(f32(value).view(u32)))
                else:
                    target[c] = value

    return scale_rows


_to_floats, _to_words = _kernel(as_bf16=False), _kernel(as_bf16=True)
