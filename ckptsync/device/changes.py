"""Overwriting the previous version's bytes on the device, and noting which of them changed.

The note is a bitmap, an int16 for each group of up to 16 bytes. A group is what one thread loads, so making the
bitmap takes no atomic and no exchange between threads.
"""

import torch
import triton
import triton.language as tl

GROUP = 16
TILE_GROUPS = 256


@triton.jit
def overwrite(targets: tl.tensor, new: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """`new` is uint8 [groups, lanes], 0 where not `inside`. Stores the groups that differ; returns their words."""
    differs = tl.load(targets, mask=inside, other=0) != new
    words = tl.sum(tl.where(differs, 1 << tl.arange(0, new.shape[1])[None, :], 0), 1)
    tl.store(targets, new, mask=inside & (words != 0)[:, None])
    return words.to(tl.int16)


@triton.jit
def diff_kernel(
    new: tl.tensor, previous: tl.tensor, size: tl.tensor, bitmap: tl.tensor, GROUPS: tl.constexpr, LANES: tl.constexpr
) -> None:
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    positions = group[:, None] * LANES + tl.arange(0, LANES)[None, :]
    inside = positions < size
    words = overwrite(previous + positions, tl.load(new + positions, mask=inside, other=0), inside)
    tl.store(bitmap + group, words, mask=group * LANES < size)


def bitmap_words(nbytes: int) -> int:
    return -(-nbytes // GROUP)


def diff(new: torch.Tensor, previous: torch.Tensor, bitmap: torch.Tensor) -> None:
    """For bytes that need no quantizing. Both are flat uint8, and bit i of the bitmap stands for byte i."""
    if len(new) != len(previous) or len(bitmap) != bitmap_words(len(new)):
        raise ValueError("the previous bytes and the bitmap do not fit the new bytes")
    grid = (triton.cdiv(len(bitmap), TILE_GROUPS),)
    diff_kernel[grid](new, previous, len(new), bitmap, GROUPS=TILE_GROUPS, LANES=GROUP)


def set_bits(bitmap: torch.Tensor, first_word: int, lanes: int = GROUP) -> torch.Tensor:
    """The indices of the set bits in a part of a bitmap, where a word has `lanes` bits in use."""
    groups = bitmap.nonzero()[:, 0]
    shifts = torch.arange(lanes, dtype=torch.int16, device=bitmap.device)
    which, lane = ((bitmap[groups, None] >> shifts) & 1).nonzero().T
    return (first_word + groups[which]) * lanes + lane
