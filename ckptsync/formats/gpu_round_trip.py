"""To FP8 and back in Triton, for weights and for activations. Each value is read once and written once."""

import math

import torch
import triton
import triton.language as tl

from ckptsync.device import selected
from ckptsync.formats.casts import INFINITY
from ckptsync.formats.gpu import (
    ELEMENTS_PER_WARP,
    as_words,
    block_places,
    casts_exactly,
    quantize_block,
    rounded_bits,
    settings,
    to_e4m3,
)
from ckptsync.formats.scheme import FP8_MAX, Scheme

ELEMENTS_PER_PROGRAM = 4096  # of activations

_INFINITY, _FP8_MAX = tl.constexpr(INFINITY), tl.constexpr(FP8_MAX)


@triton.jit
def _store_scaled(target: tl.tensor, codes: tl.tensor, scale: tl.tensor, inside: tl.tensor) -> None:
    """Stores e4m3 codes times their scale, in the target's dtype. A BF16 target is given as int16."""
    wide = codes.to(tl.int32)
    half = (((wide & 0x7F) << 7) | ((wide & 0x80) << 8)).to(tl.int16)  # as a float16, it is 256 times too small
    values = half.to(tl.float16, bitcast=True).to(tl.float32) * 256.0 * scale
    if target.dtype.element_ty == tl.int16:
        tl.store(target, (rounded_bits(values, False) >> 16).to(tl.int16), mask=inside)
    else:
        tl.store(target, values.to(target.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["grid_cols"])
def blocks_kernel(
    src: tl.tensor, row_stride: tl.tensor, col_stride: tl.tensor, rows: tl.tensor, cols: tl.tensor,
    grid_cols: tl.tensor, out: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PADDED_HEIGHT: tl.constexpr, PADDED_WIDTH: tl.constexpr,
    LANES: tl.constexpr, UE8M0: tl.constexpr, TO_FP16: tl.constexpr, HARDWARE_CAST: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0).to(tl.int64)
    band = block // grid_cols
    down, across = block_places(PADDED_HEIGHT, PADDED_WIDTH, LANES)
    across = across + tl.arange(0, LANES)[None, :]
    row, col = band * HEIGHT + down, (block - band * grid_cols) * WIDTH + across
    inside = (row < rows) & (col < cols) & (down < HEIGHT) & (across < WIDTH)
    loaded = tl.load(src + row * row_stride + col * col_stride, mask=inside, other=0)
    codes, scale = quantize_block(loaded, UE8M0, TO_FP16, HARDWARE_CAST)
    _store_scaled(out + row * cols + col, codes, scale, inside)


@triton.jit(do_not_specialize=["rows"])
def groups_kernel(
    src: tl.tensor, out: tl.tensor, rows: tl.tensor, cols: tl.tensor,
    GROUP: tl.constexpr, PADDED: tl.constexpr, TOKENS: tl.constexpr, LEAST_SCALE: tl.constexpr,
    UE8M0: tl.constexpr, TO_FP16: tl.constexpr, HARDWARE_CAST: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    across = tl.arange(0, PADDED)[None, :]
    col = tl.program_id(1) * GROUP + across
    inside = (row < rows) & (col < cols) & (across < GROUP)
    bits = rounded_bits(tl.load(src + row * cols + col, mask=inside, other=0), TO_FP16)
    amax = tl.minimum(tl.max(bits & 0x7FFFFFFF, axis=1, keep_dims=True), _INFINITY).to(tl.float32, bitcast=True)
    scale = tl.maximum(tl.div_rn(amax, _FP8_MAX), LEAST_SCALE)
    if UE8M0:
        scale = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & _INFINITY).to(tl.float32, bitcast=True)
    codes = to_e4m3(tl.div_rn(bits.to(tl.float32, bitcast=True), scale), HARDWARE_CAST)
    _store_scaled(out + row * cols + col, codes, scale, inside)


def launch_blocks(weight: torch.Tensor, scheme: Scheme, out: torch.Tensor) -> None:
    """Quantizes a matrix in blocks and dequantizes it into the contiguous `out`, on the current stream."""
    if out.shape != weight.shape:
        raise ValueError("the output does not fit the weight")
    grid = scheme.grid(weight.shape)
    with selected(weight.device):
        blocks_kernel[(math.prod(grid),)](
            *(as_words(weight), *weight.stride(), *weight.shape, grid[1], as_words(out)),
            HARDWARE_CAST=casts_exactly(weight.device),
            **settings(scheme),
        )


def launch_groups(rows: torch.Tensor, group: int, ue8m0: bool, dtype: torch.dtype, least_scale: float) -> torch.Tensor:
    """Rounds a contiguous matrix of activations as `activations.reference` does, on the current stream."""
    out, padded = torch.empty_like(rows), triton.next_power_of_2(group)
    tokens = max(ELEMENTS_PER_PROGRAM // padded, 1)
    with selected(rows.device):
        groups_kernel[(triton.cdiv(len(rows), tokens), triton.cdiv(rows.shape[1], group))](
            *(as_words(rows), as_words(out), *rows.shape, group, padded, tokens, least_scale, ue8m0),
            TO_FP16=dtype == torch.float16,
            HARDWARE_CAST=casts_exactly(rows.device),
            num_warps=max(tokens * padded // ELEMENTS_PER_WARP, 4),
            enable_fp_fusion=False,
        )
    return out
