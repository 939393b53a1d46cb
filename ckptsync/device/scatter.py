"""The Triton kernel that writes a patch into any number of tensors."""

import torch
import triton
import triton.language as tl

TILE = 1024


@triton.jit(do_not_specialize=["count"])
def scatter_kernel(
    addresses: tl.tensor, values: tl.tensor, replaced: tl.tensor, count: tl.tensor, TILE: tl.constexpr
) -> None:
    # The arrays are padded to whole tiles, so they need no mask, which would keep their accesses from being vectors.
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    targets = tl.load(addresses + index).to(tl.pointer_type(tl.uint8))
    found = tl.load(targets, mask=index < count, other=0)
    tl.store(targets, tl.load(values + index), mask=index < count)
    tl.store(replaced + index, found)


def padded(count: int) -> int:
    """Rounds up to whole tiles. It is never 0, so that an empty patch compiles and loads the kernel for later ones."""
    return max(-(-count // TILE), 1) * TILE


def scatter(addresses: torch.Tensor, values: torch.Tensor, replaced: torch.Tensor, count: int) -> None:
    """Writes the first `count` bytes of `values` to raw `addresses`, and notes the bytes that were there.

    The caller must have checked the addresses, and that none comes twice.
    """
    if not len(addresses) == len(values) == len(replaced) == padded(count):
        raise ValueError("a patch must be padded to whole tiles")
    scatter_kernel[(len(values) // TILE,)](addresses, values, replaced, count, TILE=TILE)
