"""Block FP8 in Triton. A program reads its block once, and holds it in registers for both passes."""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl

from ckptsync.device import selected
from ckptsync.errors import UnsupportedError
from ckptsync.formats import reference
from ckptsync.formats.casts import INFINITY
from ckptsync.formats.cpu import MAGIC, SMALLEST_NORMAL
from ckptsync.formats.scheme import AMAX_FLOOR, FP8_MAX, Scheme

MAX_BLOCK = 1 << 15  # elements that one program's registers can hold
ELEMENTS_PER_WARP = 2048
GROUP = 16  # codes that a thread stores at once
MAX_PROGRAMS = (1 << 31) - 1  # in one launch

_INFINITY, _MAGIC, _SMALLEST_NORMAL = tl.constexpr(INFINITY), tl.constexpr(MAGIC), tl.constexpr(SMALLEST_NORMAL)
_AMAX_FLOOR, _FP8_MAX = tl.constexpr(AMAX_FLOOR), tl.constexpr(FP8_MAX)


@triton.jit
def float_bits(loaded: tl.tensor) -> tl.tensor:
    """The bits of the weights as float32. BF16 is loaded as int16."""
    if loaded.dtype == tl.int16:  # noqa: SIM108
        bits = loaded.to(tl.int32) << 16
    else:
        bits = loaded.to(tl.float32).to(tl.int32, bitcast=True)
    return bits


@triton.jit
def rounded_bits(loaded: tl.tensor, TO_FP16: tl.constexpr) -> tl.tensor:
    """The bits of the weights as float32, after rounding to BF16 or FP16 as a saved checkpoint would."""
    bits = float_bits(loaded)
    if TO_FP16:
        bits = bits.to(tl.float32, bitcast=True).to(tl.float16).to(tl.float32).to(tl.int32, bitcast=True)
    elif loaded.dtype != tl.int16:
        size = tl.minimum(bits & 0x7FFFFFFF, _INFINITY)  # a NaN must not carry into the sign
        bits = ((size + 0x7FFF + ((size >> 16) & 1)) & 0x7FFF0000) | (bits >> 31 << 31)
    return bits


@triton.jit
def to_e4m3(y: tl.tensor, HARDWARE_CAST: tl.constexpr) -> tl.tensor:
    """The code nearest to each |y| < 464, ties to even."""
    if HARDWARE_CAST:
        codes = y.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:  # the CPU kernel's method
        bits = y.to(tl.int32, bitcast=True)
        power = tl.maximum(bits & _INFINITY, _SMALLEST_NORMAL)
        total = (tl.abs(y) + (power + _MAGIC).to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True)
        codes = (((total + (total >> 20)) & 0x7F) | ((bits >> 24) & 0x80)).to(tl.uint8)
    return codes


@triton.jit
def quantize_block(
    loaded: tl.tensor, UE8M0: tl.constexpr, TO_FP16: tl.constexpr, HARDWARE_CAST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The codes and the scale of one block, padded with zeros. NaN or infinity gives it an infinite scale."""
    bits = rounded_bits(loaded, TO_FP16)
    amax = tl.minimum(tl.max(bits & 0x7FFFFFFF), _INFINITY)  # magnitudes order as their bits do, NaN above all
    # Triton's `/` is approximate.
    scale = tl.div_rn(tl.maximum(amax.to(tl.float32, bitcast=True), _AMAX_FLOOR), _FP8_MAX)
    if UE8M0:
        scale = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & _INFINITY).to(tl.float32, bitcast=True)
    return to_e4m3(bits.to(tl.float32, bitcast=True) * tl.div_rn(1.0, scale), HARDWARE_CAST), scale


@triton.jit
def block_places(HEIGHT: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The row and column at which each group starts. A padded block is [groups, LANES], a group to a thread."""
    group = tl.arange(0, HEIGHT * WIDTH // LANES)[:, None]
    return group // (WIDTH // LANES), group % (WIDTH // LANES) * LANES


@triton.jit(do_not_specialize=["first", "grid_rows", "grid_cols"])
def quantize_kernel(
    src: tl.tensor, matrix_stride: tl.tensor, row_stride: tl.tensor, col_stride: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, first: tl.tensor, grid_rows: tl.tensor, grid_cols: tl.tensor,
    values: tl.tensor, scales: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PADDED_HEIGHT: tl.constexpr, PADDED_WIDTH: tl.constexpr,
    LANES: tl.constexpr, UE8M0: tl.constexpr, TO_FP16: tl.constexpr, HARDWARE_CAST: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0).to(tl.int64) + first  # every offset below is 64 bits wide because this is
    band = block // grid_cols
    matrix = band // grid_rows
    down, across = block_places(PADDED_HEIGHT, PADDED_WIDTH, LANES)
    across = across + tl.arange(0, LANES)[None, :]
    row = (band - matrix * grid_rows) * HEIGHT + down
    col = (block - band * grid_cols) * WIDTH + across
    inside = (row < rows) & (col < cols) & (down < HEIGHT) & (across < WIDTH)

    loaded = tl.load(src + matrix * matrix_stride + row * row_stride + col * col_stride, mask=inside, other=0)
    codes, scale = quantize_block(loaded, UE8M0, TO_FP16, HARDWARE_CAST)
    tl.store(scales + block, scale)
    tl.store(values + (matrix * rows + row) * cols + col, codes, mask=inside)


def as_words(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor as the kernels take it: BF16 as int16, and any other dtype as it is."""
    return tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor


def fits(scheme: Scheme) -> bool:
    """Whether one program's registers can hold a block of the scheme."""
    return bool(settings(scheme)["PADDED_HEIGHT"] * settings(scheme)["PADDED_WIDTH"] <= MAX_BLOCK)


@functools.cache
def settings(scheme: Scheme) -> dict[str, Any]:
    """The launch arguments that a scheme gives any kernel that calls `quantize_block`."""
    height, width = map(triton.next_power_of_2, scheme.block)
    return dict(
        HEIGHT=scheme.block[0],
        WIDTH=scheme.block[1],
        PADDED_HEIGHT=height,
        PADDED_WIDTH=width,
        LANES=min(width, GROUP),
        UE8M0=scheme.scale == "ue8m0",
        TO_FP16=scheme.rounding == "float16",
        num_warps=max(height * width // ELEMENTS_PER_WARP, 1),
        enable_fp_fusion=False,  # a fused multiply-add would skip the product's rounding, which the recipe has
    )


def launch(
    weight: torch.Tensor, scheme: Scheme, values: torch.Tensor, scales: torch.Tensor, blocks: range | None = None
) -> None:
    """Quantizes into contiguous outputs, on the current stream. `blocks` limits the work, in the order of scales."""
    shape, grid = weight.shape, scheme.grid(weight.shape)
    if (values.shape, scales.shape) != (shape, grid):
        raise ValueError("the outputs do not fit the weight")
    source = as_words(weight.reshape(-1, *shape[-2:]) if len(shape) > 3 else weight)
    strides = (0, *source.stride())[-3:]
    blocks = range(math.prod(grid)) if blocks is None else blocks
    with selected(weight.device):
        for first in blocks[::MAX_PROGRAMS]:
            quantize_kernel[(min(blocks.stop - first, MAX_PROGRAMS),)](
                *(source, *strides, *shape[-2:], first, *grid[-2:], values.view(torch.uint8), scales),
                HARDWARE_CAST=casts_exactly(weight.device),
                **settings(scheme),
            )


@functools.cache
def casts_exactly(device: torch.device) -> bool:
    """Whether the hardware's cast to FP8 follows the recipe.

    Before sm_90, Triton's cast is missing or may round twice. That of its interpreter rounds differently.
    """
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def hard_sample() -> torch.Tensor:
    """A matrix that tests rounding: every BF16 value up to 2, in both signs, under maxima of many mantissas."""
    sample = torch.arange(0x4000, dtype=torch.int16, device="cpu").view(torch.bfloat16).reshape(128, 128).T
    sample = torch.cat([sample, -sample * 1.75], dim=1).repeat(1, 4)
    sample[0, ::128] = torch.tensor([2.0, 3.5, 2.1, 3.7, 2.5, 7.0, 448.0, 3.9], device="cpu")
    return sample


@functools.cache
def check_device(device: torch.device) -> None:
    """Checks the kernel against the reference once for each device, since the compiler and the cast could differ."""
    sample, scheme = hard_sample(), Scheme()
    expected = reference.quantize(sample, scheme)
    values, scales = (torch.zeros_like(tensor, device=device) for tensor in expected)
    launch(sample.to(device), scheme, values, scales)
    for result, wanted in zip((values, scales), expected, strict=True):
        if not torch.equal(result.cpu().view(torch.uint8), wanted.view(torch.uint8)):
            raise UnsupportedError(
                f"On {device}, Triton {triton.__version__} does not quantize exactly as the recipe does. "
                "Move the weights to the CPU, and report this."
            )
