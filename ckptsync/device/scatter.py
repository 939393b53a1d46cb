"""The Triton kernel that writes a patch into any number of tensors in one launch."""

import torch
import triton
import triton.language as tl

TILE = 1024


@triton.jit(do_not_specialize=["count"])
def scatter_kernel(addresses: tl.tensor, values: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> None:
    # Both inputs are padded to whole tiles, so their loads need no mask, which would keep them from being vectors.
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    targets = tl.load(addresses + index).to(tl.pointer_type(tl.uint8))
    tl.store(targets, tl.load(values + index), mask=index < count)


def padded(count: int) -> int:
    return -(-count // TILE) * TILE


def scatter(addresses: torch.Tensor, values: torch.Tensor, count: int) -> None:
    """Writes the first `count` bytes of `values` to raw `addresses`, which the caller must have checked."""
    if not len(addresses) == len(values) == padded(count):
        raise ValueError("a patch must be padded to whole tiles")
    scatter_kernel[(len(values) // TILE,)](addresses, values, count, TILE=TILE)
