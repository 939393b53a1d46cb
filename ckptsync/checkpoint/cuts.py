"""Refusing a sharding that cuts a recipe's blocks, with the sizes and flags that do work."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ckptsync.checkpoint.recipe import BLOCK_SIDES, FINEST_EXPERT_GRID, UNSHARDED, Block, Layer, Sharding, pattern_of
from ckptsync.errors import InputError

TENSOR_PARALLEL_SIZES = (1, 2, 4, 8, 16)  # that a refusal tries


class Side(NamedTuple):
    """The rows or columns that one rank holds of a part of a layer, where another rank or part goes on."""

    names: tuple[str, ...]  # of the layer's weights
    dim: int
    size: int
    experts: tuple[int, int] | None = None  # the shape of one, if the layer is of routed experts
    layer: Layer | None = None  # if it is FP8 only in blocks that it fits

    def is_quantized(self, block: Block) -> bool:
        return self.layer is None or self.layer.fits(block)

    def cuts(self, block: Block) -> bool:
        if not (self.is_quantized(block) and self.size % block[self.dim]):
            return False
        is_tiled = self.experts and block[0] == block[1] and not any(size % block[0] for size in self.experts)
        return not (is_tiled and math.gcd(self.size, block[0]) >= FINEST_EXPERT_GRID)


Sides = Callable[[Sharding], list[Side] | None]  # None if the model cannot be sharded so, whatever its format


def check_cuts(
    sides_at: Sides, block: Block, sharding: Sharding, is_quantized: bool, offered: Sequence[int] = BLOCK_SIDES
) -> None:
    """`is_quantized` says that the blocks are a checkpoint's own. A cure names only `offered` sides."""
    sides_at = functools.cache(sides_at)
    sides = sides_at(sharding) or []
    if not (cuts := [side for side in sides if side.cuts(block)]):
        return

    def works(other: Sharding) -> bool:
        own = sides_at(other)
        return own is not None and not any(side.cuts(block) for side in own)

    first, ways = cuts[0], []
    if sizes := [size for size in TENSOR_PARALLEL_SIZES if works(sharding._replace(tensor_parallel=size))]:
        ways.append(f"Tensor-parallel sizes that work: {', '.join(map(str, sizes))}.")
    if first.experts and works(sharding._replace(expert_parallel=True)):
        ways.append("With --enable-expert-parallel, vLLM keeps experts whole, and this size works.")
    flags = [f"--block {n}" for n in offered if n < max(block) and not any(s.cuts((n, n)) for s in sides)][:1]
    if not is_quantized:
        patterns = sorted({pattern_of(name) for side in cuts for name in side.names})
        spared = {pattern_of(name) for side in sides if side.is_quantized(block) for name in side.names} - set(patterns)
        flags += [" ".join(f"--keep '{pattern}'" for pattern in patterns)] if spared else []
    start = "Or serve the unquantized model with" if is_quantized else "Or give every replica"
    ways.append(f"{start} {', or '.join([*flags, '--format bf16'])}.")
    where = f"at tensor-parallel size {sharding.tensor_parallel}"
    if sharding == UNSHARDED:
        where = "in its fused layer"
    elif first.experts:
        where = f"on each of {sharding.expert_shards} ranks"
    raise InputError(
        f"{first.names[0]} takes {first.size} {('rows', 'columns')[first.dim]} {where}, which cuts a "
        f"{block[0]}x{block[1]} block: vLLM would apply the wrong scales. {' '.join(ways)}"
    )
