"""Block FP8 in Triton. A program reads its block once, and holds it in registers for both passes."""

import functools
import math
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ckptsync.device.changes import GROUP, overwrite, set_bits
from ckptsync.errors import UnsupportedError
from ckptsync.quant import reference
from ckptsync.quant.cpu import INFINITY, MAGIC, SMALLEST_NORMAL
from ckptsync.quant.scheme import AMAX_FLOOR, FP8_MAX, Scheme

MAX_TILE = 1 << 15  # elements that one program's registers can hold
ELEMENTS_PER_WARP = 2048
MAX_PROGRAMS = (1 << 31) - 1  # in one launch

_INFINITY, _MAGIC, _SMALLEST_NORMAL = tl.constexpr(INFINITY), tl.constexpr(MAGIC), tl.constexpr(SMALLEST_NORMAL)
_AMAX_FLOOR, _FP8_MAX = tl.constexpr(AMAX_FLOOR), tl.constexpr(FP8_MAX)


@triton.jit
def _rounded_bits(loaded: tl.tensor, TO_FP16: tl.constexpr) -> tl.tensor:
    """The float32 bits of the weights as a checkpoint would round them. BF16 is loaded as int16."""
    if loaded.dtype == tl.int16:  # noqa: SIM108
        bits = loaded.to(tl.int32) << 16
    else:
        bits = loaded.to(tl.float32).to(tl.int32, bitcast=True)
    if TO_FP16:
        bits = bits.to(tl.float32, bitcast=True).to(tl.float16).to(tl.float32).to(tl.int32, bitcast=True)
    elif loaded.dtype != tl.int16:
        size = tl.minimum(bits & 0x7FFFFFFF, _INFINITY)  # a NaN must not carry into the sign
        bits = ((size + 0x7FFF + ((size >> 16) & 1)) & 0x7FFF0000) | (bits >> 31 << 31)
    return bits


@triton.jit
def _e4m3(y: tl.tensor, HARDWARE_CAST: tl.constexpr) -> tl.tensor:
    """The code nearest to each |y| < 464, ties to even."""
    if HARDWARE_CAST:
        codes = y.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:  # the CPU kernel's method
        bits = y.to(tl.int32, bitcast=True)
        power = tl.maximum(bits & _INFINITY, _SMALLEST_NORMAL)
        total = (tl.abs(y) + (power + _MAGIC).to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True)
        codes = (((total + (total >> 20)) & 0x7F) | ((bits >> 24) & 0x80)).to(tl.uint8)
    return codes


@triton.jit(do_not_specialize=["first", "grid_rows", "grid_cols"])
def quantize_kernel(
    src: tl.tensor, matrix_stride: tl.tensor, row_stride: tl.tensor, col_stride: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, first: tl.tensor, grid_rows: tl.tensor, grid_cols: tl.tensor,
    values: tl.tensor, scales: tl.tensor, bitmap: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, TILE_HEIGHT: tl.constexpr, TILE_WIDTH: tl.constexpr,
    LANES: tl.constexpr, UE8M0: tl.constexpr, TO_FP16: tl.constexpr, HARDWARE_CAST: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0).to(tl.int64) + first  # every offset below is 64 bits wide because this is
    band = block // grid_cols
    matrix = band // grid_rows

    # The tile is the block, padded to powers of two. It is held as [groups, LANES], a run of a row to a thread.
    GROUPS: tl.constexpr = TILE_HEIGHT * TILE_WIDTH // LANES
    group = tl.arange(0, GROUPS)
    down = (group // (TILE_WIDTH // LANES))[:, None]
    across = (group % (TILE_WIDTH // LANES) * LANES)[:, None] + tl.arange(0, LANES)[None, :]
    row = (band - matrix * grid_rows) * HEIGHT + down
    col = (block - band * grid_cols) * WIDTH + across
    inside = (row < rows) & (col < cols) & (down < HEIGHT) & (across < WIDTH)

    loaded = tl.load(src + matrix * matrix_stride + row * row_stride + col * col_stride, mask=inside, other=0)
    bits = _rounded_bits(loaded, TO_FP16)
    amax = tl.minimum(tl.max(bits & 0x7FFFFFFF), _INFINITY)  # magnitudes order as their bits do, NaN above all
    # Triton's `/` is approximate.
    scale = tl.div_rn(tl.maximum(amax.to(tl.float32, bitcast=True), _AMAX_FLOOR), _FP8_MAX)
    if UE8M0:
        scale = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & _INFINITY).to(tl.float32, bitcast=True)
    codes = _e4m3(bits.to(tl.float32, bitcast=True) * tl.div_rn(1.0, scale), HARDWARE_CAST)

    tl.store(scales + block, scale)
    targets = values + (matrix * rows + row) * cols + col
    if bitmap is None:
        tl.store(targets, codes, mask=inside)
    else:
        tl.store(bitmap + block * GROUPS + group, overwrite(targets, codes, inside))


class Tile(NamedTuple):
    height: int
    width: int
    lanes: int
    size: int


@functools.cache  # as is all else that a launch derives from the scheme: the trainer waits for hundreds of launches
def _tile(scheme: Scheme) -> Tile:
    height, width = map(triton.next_power_of_2, scheme.block)
    return Tile(height, width, min(width, GROUP), height * width)


def fits(scheme: Scheme) -> bool:
    return _tile(scheme).size <= MAX_TILE


@functools.cache
def _settings(scheme: Scheme) -> dict[str, Any]:
    tile = _tile(scheme)
    return dict(
        HEIGHT=scheme.block[0],
        WIDTH=scheme.block[1],
        TILE_HEIGHT=tile.height,
        TILE_WIDTH=tile.width,
        LANES=tile.lanes,
        UE8M0=scheme.scale == "ue8m0",
        TO_FP16=scheme.rounding == "float16",
        num_warps=max(tile.size // ELEMENTS_PER_WARP, 1),
        enable_fp_fusion=False,  # a fused multiply-add would skip the product's rounding, which the recipe has
    )


def bitmap_words(shape: tuple[int, ...], scheme: Scheme) -> int:
    tile = _tile(scheme)
    return math.prod(scheme.grid(shape)) * tile.size // tile.lanes


def launch(
    weight: torch.Tensor,
    scheme: Scheme,
    values: torch.Tensor,
    scales: torch.Tensor,
    bitmap: torch.Tensor | None = None,
    blocks: range | None = None,
) -> None:
    """Quantizes into contiguous outputs, on the current stream. NaN or infinity gives a block an infinite scale.

    With a `bitmap`, `values` holds the previous version: only what changes is written, and `changed_positions`
    reads from the bitmap where. `blocks` limits the work to those blocks, in the order of their scales.
    """
    shape, tile = weight.shape, _tile(scheme)
    grid = scheme.grid(shape)
    count = math.prod(grid)
    if (values.shape, scales.shape) != (shape, grid) or (
        bitmap is not None and bitmap.numel() != count * tile.size // tile.lanes
    ):
        raise ValueError("the outputs do not fit the weight")
    source = weight.reshape(-1, *shape[-2:]) if len(shape) > 3 else weight
    strides = (0, *source.stride())[-3:]
    if source.dtype == torch.bfloat16:
        source = source.view(torch.int16)
    hardware_cast = bitmap is None and _casts_exactly(weight.device)  # ptxas 12.9 crashes on comparing its bytes
    blocks = range(count) if blocks is None else blocks
    with torch.cuda.device(weight.device) if weight.is_cuda else nullcontext():
        for first in blocks[::MAX_PROGRAMS]:
            quantize_kernel[(min(blocks.stop - first, MAX_PROGRAMS),)](
                *(source, *strides, *shape[-2:], first, *grid[-2:], values.view(torch.uint8), scales, bitmap),
                HARDWARE_CAST=hardware_cast,
                **_settings(scheme),
            )


def changed_positions(bitmap: torch.Tensor, first_word: int, shape: tuple[int, ...], scheme: Scheme) -> torch.Tensor:
    """The flat positions of the values that `launch` changed, from a part of its bitmap."""
    tile, (height, width) = _tile(scheme), scheme.block
    (rows, cols), (grid_rows, grid_cols) = shape[-2:], scheme.grid(shape)[-2:]
    bit = set_bits(bitmap, first_word, tile.lanes)
    block, within = bit // tile.size, bit % tile.size
    band = block // grid_cols
    row = band // grid_rows * rows + band % grid_rows * height + within // tile.width
    return row * cols + block % grid_cols * width + within % tile.width


@functools.cache
def _casts_exactly(device: torch.device) -> bool:
    """Before sm_90, Triton's cast to FP8 is missing or may round twice. Its interpreter's rounds differently."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


@functools.cache
def check_device(device: torch.device) -> None:
    """Exactness rests on the compiler and the hardware's cast, so each device proves it once before it is used."""
    # Every BF16 value up to 2, under maxima of many mantissas: ties, subnormals and both signs.
    sample = torch.arange(0x4000, dtype=torch.int16, device="cpu").view(torch.bfloat16).reshape(128, 128).T
    sample = torch.cat([sample, -sample * 1.75], dim=1).repeat(1, 4)
    sample[0, ::128] = torch.tensor([2.0, 3.5, 2.1, 3.7, 2.5, 7.0, 448.0, 3.9], device="cpu")
    scheme = Scheme()
    expected = reference.quantize(sample, scheme)
    for bitmap in (None, torch.empty(bitmap_words(sample.shape, scheme), dtype=torch.int16, device=device)):
        values, scales = (torch.zeros_like(tensor, device=device) for tensor in expected)
        launch(sample.to(device), scheme, values, scales, bitmap)
        for result, wanted in zip((values, scales), expected, strict=True):
            if not torch.equal(result.cpu().view(torch.uint8), wanted.view(torch.uint8)):
                raise UnsupportedError(
                    f"On {device}, Triton {triton.__version__} does not quantize exactly as the recipe does. "
                    "Publish with encoding='bf16', or move the weights to the CPU, and report this."
                )
