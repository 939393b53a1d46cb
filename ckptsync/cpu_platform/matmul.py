"""`x @ weight.T` in float32, straight from narrow weights.

Weights are widened four rows at a time, on every call: a cached copy would hide a stale sync. Each output
is summed in one fixed order, so a token's result depends on neither its batch nor the number of threads.
"""

import threading
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from ckptsync.device.jit import cached_njit

from .floats import bits, widen

# 3 tokens x 4 weight rows of 8 lanes, with their operands, fill AVX2's sixteen registers.
LANES, TILE_TOKENS, PANEL_ROWS = 8, 3, 4
# The activations that one sweep over the weights serves should stay in the L2 cache.
SWEEP_BYTES = 384 << 10
# Multiply-adds that repay using threads. Widening a weight costs about as much as six tokens.
PARALLEL_WORK, WIDEN_COST = 2_000_000, 6

_UNSCALED = np.ones((1, 1), np.float32)
# Numba normally shares torch's OpenMP threads. Its fallback pool aborts if two threads enter it at once.
_parallel = threading.Lock()


def share_torch_threads() -> None:
    """Holds numba to torch's thread count. Starting numba's pool would otherwise raise that of both."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.get_num_threads()))
    torch.set_num_threads(threads)


def matmul(
    x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor | None = None, block: Sequence[int] = ()
) -> torch.Tensor:
    """[..., K] by [N, K] gives [..., N]. `scale` has an entry for each `block`, ragged ones included."""
    rows, depth = weight.shape
    if scale is None:
        grid, (block_rows, block_cols) = _UNSCALED, weight.shape
    else:
        grid, (block_rows, block_cols) = scale.detach().float().contiguous().numpy(), block
    if x.shape[-1] != depth or grid.shape != (-(-rows // block_rows), -(-depth // block_cols)):
        raise ValueError(
            f"Cannot multiply {tuple(x.shape)} by a weight {tuple(weight.shape)} "
            f"with {grid.shape} scales for blocks of {block_rows}x{block_cols}."
        )

    x_MK = x.detach().float().contiguous().numpy().reshape(-1, depth)
    if depth % LANES:
        x_MK = np.pad(x_MK, ((0, 0), (0, -depth % LANES)))
    out_MN = np.empty((len(x_MK), rows), np.float32)
    operands = (out_MN, x_MK, bits(weight.contiguous()), grid, block_rows, block_cols)

    threads = torch.get_num_threads()
    if threads > 1 and (len(x_MK) + WIDEN_COST) * rows * depth >= PARALLEL_WORK:
        with _parallel:
            _multiply_in_parallel(*operands, threads)
    else:
        _multiply(*operands, 0, rows)
    return torch.from_numpy(out_MN.reshape(*x.shape[:-1], rows))


def _tile(tokens: int) -> Any:
    """Builds `tile(x_MK, m, panel_RK)`: the dot products of `tokens` rows from `m` on with each panel row.

    It is written in LLVM's vectors because the auto-vectorizer would choose the order of summation.
    """
    i32, vector = ir.IntType(32), ir.VectorType(ir.FloatType(), LANES)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x, panel = (context.make_array(signature.args[i])(context, builder, args[i]) for i in (0, 2))
        first, depth = args[1], builder.extract_value(x.shape, 1)
        index = depth.type
        multiply_add = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{LANES}f32"
        )

        def load(array: Any, row: Any, k: Any) -> Any:
            address = builder.gep(array.data, [builder.add(builder.mul(row, depth), k)])
            return builder.load(builder.bitcast(address, vector.as_pointer()), align=4, typ=vector)

        def total(lanes: Any) -> Any:
            for distance in (4, 2, 1):
                partners = ir.VectorType(i32, LANES)([i32(lane ^ distance) for lane in range(LANES)])
                lanes = builder.fadd(lanes, builder.shuffle_vector(lanes, lanes, partners))
            return builder.extract_element(lanes, i32(0))

        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in range(tokens * PANEL_ROWS)]
        with cgutils.for_range_slice(builder, index(0), depth, index(LANES)) as (k, _):
            inputs = [load(x, builder.add(first, index(t)), k) for t in range(tokens)]
            for r in range(PANEL_ROWS):
                weights = load(panel, index(r), k)
                for values, cell in zip(inputs, sums[r::PANEL_ROWS], strict=True):
                    builder.store(builder.call(multiply_add, [values, weights, builder.load(cell)]), cell)
        return context.make_tuple(builder, signature.return_type, [total(builder.load(s)) for s in sums])

    def tile(typing_context: Any, x: Any, m: Any, panel: Any) -> Any:
        return types.UniTuple(types.float32, tokens * PANEL_ROWS)(x, types.intp, panel), generate

    return intrinsic(tile)


_full_tile, _single_tile = _tile(TILE_TOKENS), _tile(1)


@cached_njit(nogil=True, error_model="numpy")
def _multiply(
    out_MN: np.ndarray,
    x_MK: np.ndarray,
    weight_NK: np.ndarray,
    grid: np.ndarray,
    block_rows: int,
    block_cols: int,
    start: int,
    stop: int,
) -> None:
    """Fills the output's columns from `start` to `stop`."""
    tokens, padded = x_MK.shape
    depth = weight_NK.shape[1]
    panel_RK = np.zeros((PANEL_ROWS, padded), np.float32)
    scale_K = np.empty(depth, np.float32)
    band = -1
    sweep = TILE_TOKENS * max(8, SWEEP_BYTES // (4 * padded * TILE_TOKENS))
    for first in range(0, tokens, sweep):
        last = min(first + sweep, tokens)
        tiled = last - (last - first) % TILE_TOKENS
        for n in range(start, stop, PANEL_ROWS):
            rows = min(PANEL_ROWS, stop - n)
            for r in range(rows):
                if (n + r) // block_rows != band:
                    band = (n + r) // block_rows
                    for column in range(grid.shape[1]):
                        scale_K[column * block_cols : (column + 1) * block_cols] = grid[band, column]
                for k in range(depth):
                    panel_RK[r, k] = widen(weight_NK[n + r, k]) * scale_K[k]
            for m in range(first, tiled, TILE_TOKENS):
                sums = _full_tile(x_MK, m, panel_RK)
                for t in range(TILE_TOKENS):
                    for r in range(PANEL_ROWS):
                        if r < rows:
                            out_MN[m + t, n + r] = sums[t * PANEL_ROWS + r]
            for m in range(tiled, last):
                single = _single_tile(x_MK, m, panel_RK)
                for r in range(PANEL_ROWS):
                    if r < rows:
                        out_MN[m, n + r] = single[r]


@cached_njit(nogil=True, parallel=True)
def _multiply_in_parallel(
    out_MN: np.ndarray,
    x_MK: np.ndarray,
    weight_NK: np.ndarray,
    grid: np.ndarray,
    block_rows: int,
    block_cols: int,
    threads: int,
) -> None:
    rows = len(weight_NK)
    for thread in prange(threads):
        start, stop = rows * np.int64(thread) // threads, rows * (np.int64(thread) + 1) // threads
        _multiply(out_MN, x_MK, weight_NK, grid, block_rows, block_cols, start, stop)
