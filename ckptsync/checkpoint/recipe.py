"""Which of a model's layers become FP8, and in what blocks.

The layers come from vLLM's own model where there is one to ask (`inquiry`), and else from the tensors' names (`rules`).
Either way this module decides. The decision does not depend on how an engine is sharded.
"""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from ckptsync.checkpoint import compressed
from ckptsync.checkpoint.files import Shapes
from ckptsync.checkpoint.names import experts_of
from ckptsync.errors import InputError, listed
from ckptsync.formats.grouped import Grouped
from ckptsync.formats.scheme import Scheme

Block = tuple[int, int]

BLOCK_SIDES = (128, 64, 32, 16, 8)

# vLLM could quantize many of these, but the makers of models do not.
_NEVER_FP8 = re.compile(
    r"(^|\.)(gate|router|shared_expert_gate|weights_proj|eh_proj|shared_head|\w*(embed|norm)\w*)\."
    r"|(^|\.)\w*(visual|vision|audio|projector)\w*\."
)
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def is_candidate(name: str) -> bool:
    """Whether a tensor may be quantized: it is in a numbered layer, and is no router, embedding or part of a tower."""
    return bool(_NUMBER.search(name)) and not _NEVER_FP8.search(name)


def pattern_of(name: str) -> str:
    """The glob for a tensor in every layer and expert."""
    return _NUMBER.sub("*", name)


def listed_patterns(names: Iterable[str]) -> str:
    """Many tensors for a message, as the first few of their globs."""
    return listed(sorted(set(map(pattern_of, names))), 4)


class Layer(NamedTuple):
    """Weights that vLLM holds together, so that all of them are FP8 or none."""

    weights: tuple[str, ...]
    rows: tuple[int, ...]  # of each part that is sharded by rows, or that another follows
    last_rows: int  # of any other part, whose last block may be short
    columns: tuple[int, ...]  # a GPU's kernels take only whole blocks of these

    def fits(self, block: Block) -> bool:
        """Whether the layer can be quantized in such blocks. Its last block may be short."""
        is_whole = not any(n % block[0] for n in self.rows) and not any(n % block[1] for n in self.columns)
        return is_whole and sum(self.rows) + self.last_rows >= block[0]

    def is_tiled(self, block: Block) -> bool:
        """Whether the layer is made of whole blocks."""
        return self.fits(block) and not self.last_rows % block[0]

    def is_sliver(self) -> bool:
        """Whether it is too small to gain from FP8, as a gate with a row for each head is. Ranks would cut it."""
        rows = min(self.rows or (self.last_rows,))
        is_short = rows < BLOCK_SIDES[0] or (rows == BLOCK_SIDES[0] and bool(self.rows))
        return is_short and len(self.rows) < 3 and 16 * rows <= self.columns[0]


class Recipe(msgspec.Struct, frozen=True):
    """Which weights of a model are quantized, in what blocks, and how a config says so."""

    block: Block
    weights: frozenset[str]  # in FP8
    unconverted: tuple[str, ...]  # the modules that the config must list, for vLLM to hold just those in FP8
    left: dict[str, str] = {}  # why, for each weight of a candidate layer that stays unquantized unasked
    unproven: str | None = None  # why vLLM's loader has not vouched for it
    is_compressed: bool = False  # it is in the format of compressed-tensors

    def stated(self, scheme: Scheme, grouped: Grouped | None = None) -> dict[str, Any]:
        """The `quantization_config` for this recipe."""
        if grouped:
            return compressed.grouped_config(self.unconverted, grouped)
        if self.is_compressed:
            return compressed.quantization_config(self.unconverted, self.block)
        return quantization_config(self.unconverted, scheme)

    def notes(self, shapes: Shapes) -> list[tuple[float, str]]:
        """For each departure from plain block FP8: the share of the model, and a sentence for the user."""
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.left.items():
            by_reason.setdefault(reason, []).append(name)
        total, notes = sum(map(math.prod, shapes.values())), []
        for reason, names in by_reason.items():
            share = sum(math.prod(shapes[name]) for name in names) / total
            amount = f"{share:.0%}" if share >= 0.01 else "under 1%"
            notes.append((share, f"{listed_patterns(names)} ({amount} of the model) stay unquantized: {reason}."))
        if self.is_compressed:
            notes.append((1.0, compressed.NOTE))
        return notes


def choose(
    layers: Sequence[Layer], wanted: Block | None, kept: Collection[str], offered: Sequence[int] = BLOCK_SIDES
) -> tuple[Block, list[Layer], dict[str, str]]:
    """Returns the block, the layers to quantize, and a reason for each other weight that the user has not `kept`.

    The default block is 128x128, unless no layer at all is made of such blocks. A cure names only `offered` sides.
    """
    for layer in layers:
        own = [name for name in layer.weights if name in kept]
        if 0 < len(own) < len(layer.weights):
            other = next(name for name in layer.weights if name not in kept)
            raise InputError(f"vLLM fuses {own[0]} with {other}, so keep both or neither.")
    layers = [layer for layer in layers if layer.weights[0] not in kept]
    large = [layer for layer in layers if not layer.is_sliver()]
    sides = [side for side in offered if any(layer.is_tiled((side, side)) for layer in large)]
    block = wanted or (max(sides, default=BLOCK_SIDES[0]),) * 2
    if wanted and large and not any(layer.is_tiled(block) for layer in large):
        raise InputError(
            f"No layer of the model is made of whole {block[0]}x{block[1]} blocks, such as that of "
            f"{large[0].weights[0]}. {_list_sides(sides)}"
        )
    left = {name: "they are small" for layer in layers if layer.is_sliver() for name in layer.weights}
    for layer in large:
        if not layer.fits(block):
            side = next((side for side in offered if layer.fits((side, side))), None)
            cure = f" (--block {side} would quantize them)" if side else ""
            left |= dict.fromkeys(layer.weights, f"they do not divide into {block[0]}x{block[1]} blocks{cure}")
    return block, [layer for layer in large if layer.fits(block)], left


def unconverted_modules(shapes: Shapes, weights: Collection[str]) -> set[str]:
    """The modules of the matrices outside `weights`, as the checkpoint names them. A layer's experts get one name."""
    others = (name for name, shape in shapes.items() if name not in weights and len(shape) in (2, 3))
    modules = (
        experts_of(name) or name.removesuffix(".weight")
        for name in others
        if len(shapes[name]) == 2 or experts_of(name)
    )
    quantized = set(map(experts_of, weights))  # the biases of stacked experts are matrices too
    return {*modules, "lm_head"} - quantized


def quantization_config(unconverted: Iterable[str], scheme: Scheme) -> dict[str, Any]:
    """The `quantization_config` for block FP8."""
    config = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(scheme.block),
        "modules_to_not_convert": sorted(unconverted),
    }
    return config | ({"scale_fmt": "ue8m0"} if scheme.scale == "ue8m0" else {})


def working_sides(sizes: Sequence[int]) -> str:
    """A sentence that lists the block sizes which divide all of `sizes`."""
    return _list_sides([side for side in BLOCK_SIDES if all(size % side == 0 for size in sizes)])


def _list_sides(sides: list[int]) -> str:
    return f"Block sizes that work: {', '.join(map(str, sides))}." if sides else "No usual block size works."


class Sharding(NamedTuple):
    """How an engine divides its layers."""

    tensor_parallel: int = 1
    data_parallel: int = 1
    expert_parallel: bool = False
    kv_heads: int | None = None

    @property
    def expert_shards(self) -> int:
        """How many ranks share each expert: those of all data-parallel engines, unless experts stay whole."""
        return 1 if self.expert_parallel else self.tensor_parallel * self.data_parallel


UNSHARDED = Sharding()
