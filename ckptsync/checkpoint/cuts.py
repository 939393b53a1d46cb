"""Where sharding and fusing divide a matrix, and the refusal of a division that cuts its blocks."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Self

from ckptsync.checkpoint.names import SHARDED_BY_COLUMNS, SHARDED_BY_ROWS, experts_of
from ckptsync.checkpoint.recipe import BLOCK_SIDES, UNSHARDED, Block, Layer, Sharding, pattern_of
from ckptsync.errors import InputError

TENSOR_PARALLEL_SIZES = (1, 2, 4, 8, 16)  # that a refusal tries
FINEST_EXPERT_GRID = 32
KEEP_EXPERTS_WHOLE = "With --enable-expert-parallel, vLLM keeps experts whole, and this size works."


def finer_side(size: int, block: Block, expert_shape: Sequence[int]) -> int | None:
    """The side of the smaller blocks over which vLLM 0.35 repeats an expert's scales, to fit shards of `size`."""
    side = math.gcd(size, block[0])
    is_tiled = block[0] == block[1] and not any(length % block[0] for length in expert_shape)
    return side if is_tiled and side >= FINEST_EXPERT_GRID else None


def working_sizes(sizes: Sequence[int]) -> str:
    return f"Tensor-parallel sizes that work: {', '.join(map(str, sizes))}."


def keep_flags(patterns: Sequence[str]) -> str:
    return " ".join(f"--keep '{pattern}'" for pattern in patterns)


class Edge(NamedTuple):
    """The dimension along which vLLM shards a matrix, or else fuses it, as far as the matrix's name tells."""

    shape: tuple[int, ...]
    dim: int
    split: Literal["ranks", "kv heads", "experts", "shared experts", "nothing"]  # over what
    fused: bool  # another part follows it

    @classmethod
    def of(cls, module: str, shape: tuple[int, ...], fused: bool) -> Self:
        projection = module.rpartition(".")[2]
        dim = 1 if projection in SHARDED_BY_COLUMNS else 0
        if not dim and projection not in SHARDED_BY_ROWS:
            return cls(shape, dim, "nothing", fused)
        if experts_of(module):
            return cls(shape, dim, "experts", fused)
        if projection in ("k_proj", "v_proj"):
            return cls(shape, dim, "kv heads", fused)
        return cls(shape, dim, "shared experts" if ".shared_" in module else "ranks", fused)

    @property
    def size(self) -> int:
        return self.shape[self.dim]

    def per_rank(self, sharding: Sharding) -> int:
        """How many of its rows or columns one rank holds."""
        tp = sharding.tensor_parallel
        shards = {
            "ranks": tp,
            "kv heads": min(tp, sharding.kv_heads or tp),  # ranks share a kv head rather than split it
            "experts": sharding.expert_shards,
            "shared experts": 1 if sharding.expert_parallel and sharding.data_parallel > 1 else tp,
        }
        return self.size // shards.get(self.split, 1)

    def cuts(self, block: Block, sharding: Sharding) -> bool:
        held = self.per_rank(sharding)
        return bool(held % block[self.dim]) and (self.fused or held != self.size)

    def finer_side(self, block: Block, sharding: Sharding) -> int | None:
        return finer_side(self.per_rank(sharding), block, self.shape) if self.split == "experts" else None


class Side(NamedTuple):
    """The rows or columns that one rank holds of one part of a layer, if another rank or part follows them."""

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
        return not (self.experts and finer_side(self.size, block, self.experts))


Sides = Callable[[Sharding], list[Side] | None]  # None if the model cannot be sharded so, whatever its format


def check_cuts(
    sides_at: Sides, block: Block, sharding: Sharding, is_quantized: bool, offered: Sequence[int] = BLOCK_SIDES
) -> None:
    """Refuses a `sharding` that cuts a block, and names the sizes and flags that work.

    `is_quantized` says that the blocks are a checkpoint's own. The cure names only block sides that are `offered`.
    """
    sides_at = functools.cache(sides_at)
    sides = sides_at(sharding) or []
    if not (cuts := [side for side in sides if side.cuts(block)]):
        return

    def works(other: Sharding) -> bool:
        own = sides_at(other)
        return own is not None and not any(side.cuts(block) for side in own)

    first, ways = cuts[0], []
    if sizes := [size for size in TENSOR_PARALLEL_SIZES if works(sharding._replace(tensor_parallel=size))]:
        ways.append(working_sizes(sizes))
    if first.experts and works(sharding._replace(expert_parallel=True)):
        ways.append(KEEP_EXPERTS_WHOLE)
    flags = [f"--block {n}" for n in offered if n < max(block) and not any(s.cuts((n, n)) for s in sides)][:1]
    if not is_quantized:
        patterns = sorted({pattern_of(name) for side in cuts for name in side.names})
        spared = {pattern_of(name) for side in sides if side.is_quantized(block) for name in side.names} - set(patterns)
        if spared:
            flags.append(keep_flags(patterns))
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
