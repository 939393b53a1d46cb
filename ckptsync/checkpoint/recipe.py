"""Which tensors of a BF16 checkpoint become FP8, and in what blocks.

These rules go by name, because they must answer before an engine exists. They only propose a
`quantization_config`: a live engine is asked for its format, and checked against its own loaders.
"""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ckptsync.checkpoint.files import Shapes
from ckptsync.checkpoint.projections import FUSED, SHARDED_BY_COLUMNS, SHARDED_BY_ROWS
from ckptsync.errors import InputError, UnsupportedError
from ckptsync.quant.scheme import Scheme

BLOCK_SIDES = (128, 64, 32, 16, 8)
FINEST_EXPERT_GRID = 32  # vLLM 0.35 repeats an expert's scales over a finer grid, down to this, to fit its shards

_IN_LAYER = re.compile(r"(^|\.)layers\.\d+\..*\.weight$")
_NEVER_FP8 = re.compile(
    r"(^|\.)(gate|router|shared_expert_gate|weights_proj|eh_proj|shared_head|\w*(embed|norm)\w*)\."
    r"|(^|\.)(visual|vision_\w+|audio_\w+)\."
)
_FOLLOWED_BY = {above: below for _, parts in FUSED for above, below in itertools.pairwise(parts)}


def linear_weights(shapes: Shapes, keep: Sequence[str] = ()) -> Shapes:
    """The tensors to quantize. `keep` has glob patterns of names to leave as they are."""
    for name, shape in shapes.items():
        if ".experts." in name and len(shape) == 3:
            raise UnsupportedError(
                f"{name} stacks its experts in one tensor, which ckptsync does not quantize. "
                "Use a checkpoint with a tensor for each expert."
            )
    chosen = {n: s for n, s in shapes.items() if len(s) == 2 and _IN_LAYER.search(n) and not _NEVER_FP8.search(n)}
    for pattern in keep:
        if not any(fnmatchcase(name, pattern) for name in shapes):
            raise InputError(f"The pattern {pattern!r} matches no tensor. One that would: '*.down_proj.weight'.")
    kept = {name for name in chosen if any(fnmatchcase(name, pattern) for pattern in keep)}
    for name in chosen:
        if (below := _fused_below(name)) in chosen and (name in kept) != (below in kept):
            raise InputError(f"vLLM fuses {name} with {below}, so keep both or neither.")
    if len(kept) == len(chosen):
        raise InputError("Found nothing to quantize: expected matrices named like layers.0.mlp.up_proj.weight.")
    return {name: shape for name, shape in chosen.items() if name not in kept}


def _fused_below(name: str) -> str | None:
    parent, projection, _ = name.rsplit(".", 2)
    return f"{parent}.{_FOLLOWED_BY[projection]}.weight" if projection in _FOLLOWED_BY else None


class Sharding(NamedTuple):
    """How an engine divides its layers."""

    tensor_parallel: int = 1
    data_parallel: int = 1
    expert_parallel: bool = False
    kv_heads: int | None = None

    @property
    def expert_shards(self) -> int:
        """Unless each rank holds whole experts, the ranks of all data-parallel engines share each one."""
        return 1 if self.expert_parallel else self.tensor_parallel * self.data_parallel


UNSHARDED = Sharding()


class _Seam(NamedTuple):
    """The end of a piece that has another piece right after it."""

    name: str
    dim: int
    size: int
    where: str
    expert: tuple[int, ...] = ()  # the whole tensor's shape, if the piece is a shard of a routed expert

    def cuts(self, block: tuple[int, int]) -> bool:
        side = block[self.dim]
        refinable = self.expert and block[0] == block[1] and not any(size % side for size in self.expert)
        return bool(self.size % side) and not (refinable and math.gcd(self.size, side) >= FINEST_EXPERT_GRID)


def _seams(weights: Shapes, sharding: Sharding) -> Iterator[_Seam]:
    for name, shape in weights.items():
        projection, routed = name.rsplit(".", 2)[1], ".experts." in name
        shards = sharding.expert_shards if routed else sharding.tensor_parallel
        where = f"on each of {shards} ranks" if routed else f"at tensor-parallel size {shards}"
        if shards > 1 and projection in SHARDED_BY_ROWS | SHARDED_BY_COLUMNS:
            if projection in ("k_proj", "v_proj") and sharding.kv_heads:  # ranks share a kv head rather than split it
                shards = min(shards, sharding.kv_heads)
            dim = int(projection in SHARDED_BY_COLUMNS)
            yield _Seam(name, dim, shape[dim] // shards, where, shape if routed else ())
        elif _fused_below(name) in weights:
            yield _Seam(name, 0, shape[0], "in its fused layer")


def working_sides(sizes: Sequence[int]) -> str:
    """The cure for a cut block."""
    return _list_sides([side for side in BLOCK_SIDES if all(size % side == 0 for size in sizes)])


def _list_sides(sides: list[int]) -> str:
    return f"Block sizes that work: {', '.join(map(str, sides))}." if sides else "No usual block size works."


def choose_block(weights: Shapes, wanted: tuple[int, int] | None, sharding: Sharding = UNSHARDED) -> tuple[int, int]:
    """`wanted`, or else the largest square block, provided that fusing and sharding cut no block."""
    seams = list(_seams(weights, sharding))
    for block in [wanted] if wanted else [(side, side) for side in BLOCK_SIDES]:
        if not (cut := next((seam for seam in seams if seam.cuts(block)), None)):
            return block
    assert cut
    sides = [side for side in BLOCK_SIDES if not any(seam.cuts((side, side)) for seam in seams)]
    raise InputError(
        f"{cut.name} takes {cut.size} {('rows', 'columns')[cut.dim]} {cut.where}, which cuts a {block[0]}x{block[1]} "
        f"block: vLLM would apply the wrong scales. {_list_sides(sides)} Quantize the BF16 model with one of them "
        f"(--block){', or keep experts whole with --enable-expert-parallel' if cut.expert else ''}."
    )


def quantization_config(shapes: Shapes, weights: Shapes, scheme: Scheme) -> dict[str, Any]:
    """The entry of config.json under which vLLM holds exactly `weights` in FP8."""
    unquantized = [n.removesuffix(".weight") for n, s in shapes.items() if len(s) == 2 and n not in weights]
    config = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(scheme.block),
        "modules_to_not_convert": sorted({*unquantized, "lm_head"}),
    }
    return config | ({"scale_fmt": "ue8m0"} if scheme.scale == "ue8m0" else {})
