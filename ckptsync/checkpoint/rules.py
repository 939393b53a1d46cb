"""A recipe from the tensors' names alone, for when vLLM cannot be asked.

The rules know the projections that most models share. They leave any other matrix unquantized and list it, and they
refuse a model whose experts they could not list under the name that vLLM gives them.
"""

from collections.abc import Collection, Iterator
from typing import Any

from ckptsync.checkpoint.config import locate_settings, stated_count
from ckptsync.checkpoint.cuts import Side, check_cuts
from ckptsync.checkpoint.files import Shapes
from ckptsync.checkpoint.names import FUSED, FUSED_INTO, PROJECTIONS, Patterns, decoder_layer, experts_of
from ckptsync.checkpoint.recipe import Block, Edge, Layer, Recipe, Sharding, choose, is_candidate, unconverted_modules
from ckptsync.errors import UnsupportedError

_KNOWN = PROJECTIONS | {"in_proj_qkv", "in_proj_z", "in_proj_qkvz", "out_proj", "wq_b"}
_ORDER = {part: number for _, parts in FUSED for number, part in enumerate(parts)}
_ASK = "Run `ckptsync quantize` where vLLM is installed and has this architecture, and use its output."


def by_names(config: dict[str, Any], shapes: Shapes, block: Block | None, kept: Collection[str], why: str) -> Recipe:
    """`why` says why vLLM was not asked."""
    candidates = {n: shape for n, shape in shapes.items() if is_candidate(n) and len(shape) > 1}
    for name, shape in candidates.items():
        if len(shape) > 2 and "conv" not in name and min(shape) > 1:
            raise UnsupportedError(f"{name} stacks matrices in a way that only vLLM can explain, but {why}. {_ASK}")
    matrices = {name: shape for name, shape in candidates.items() if len(shape) == 2}
    layers = [layer for layer in _layers(matrices) if all(map(_is_known, layer.weights))]
    block, chosen, left = choose(layers, block, kept)
    weights = frozenset(name for layer in chosen for name in layer.weights)
    unknown = matrices.keys() - weights - left.keys() - set(kept)
    left |= dict.fromkeys(unknown, f"their names do not tell how vLLM holds them, and {why}")
    wholes = {_holder(name) for name in matrices if name not in weights}
    return Recipe(block, weights, tuple(sorted(unconverted_modules(shapes, weights) | wholes)), left, why)


def check_sharding(
    config: dict[str, Any], weights: Shapes, block: Block, sharding: Sharding, is_quantized: bool
) -> None:
    heads, kv_heads = (stated_count(config, f"num_{kind}_heads") or None for kind in ("attention", "key_value"))
    layers = list(_layers(weights))

    def sides_at(sharding: Sharding) -> list[Side] | None:
        if heads and heads % sharding.tensor_parallel:
            return None
        # With whole experts, not every model keeps its shared experts whole too.
        data_parallel = 1 if sharding.expert_parallel else sharding.data_parallel
        sharding, sides = sharding._replace(kv_heads=kv_heads, data_parallel=data_parallel), []
        for layer in layers:
            for name in layer.weights:
                edge = Edge.of(_module(name), weights[name], name != layer.weights[-1])
                if edge.fused or edge.piece(sharding) != edge.size:
                    experts = (edge.shape[0], edge.shape[1]) if edge.split == "experts" else None
                    sides.append(Side(layer.weights, edge.dim, edge.piece(sharding), experts))
        return sides

    check_cuts(sides_at, block, sharding, is_quantized)


def _module(name: str) -> str:
    return name.removesuffix(".weight")


def _is_known(name: str) -> bool:
    return decoder_layer(name) is not None and name.endswith(".weight") and _module(name).rpartition(".")[2] in _KNOWN


def _holder(name: str) -> str:
    """The module in which vLLM most likely holds a weight."""
    parent, _, projection = _module(name).rpartition(".")
    return experts_of(name) or f"{parent}.{FUSED_INTO.get(projection, projection)}"


def _layers(matrices: Shapes) -> Iterator[Layer]:
    groups: dict[str, list[str]] = {}
    for name in sorted(matrices, key=lambda name: (_ORDER.get(_module(name).rpartition(".")[2], 3), name)):
        groups.setdefault(_holder(name), []).append(name)
    for names in groups.values():
        rows = [matrices[name][0] for name in names]
        last = Edge.of(_module(names[-1]), matrices[names[-1]], fused=False)
        may_be_short = last.split == "nothing" or (last.dim == 1 and last.split != "experts")
        last_rows = rows.pop() if may_be_short else 0
        yield Layer(tuple(names), tuple(rows), last_rows, tuple(dict.fromkeys(matrices[name][1] for name in names)))


def stated_weights(config: dict[str, Any], shapes: Shapes) -> set[str]:
    """The matrices that the config's `quantization_config` most likely covers."""
    stated = locate_settings(config)[1]
    kept = Patterns(stated.get("ignored_layers") or stated.get("modules_to_not_convert") or ())
    matrices = (name for name, shape in shapes.items() if len(shape) == 2 and name.endswith(".weight"))
    return {n for n in matrices if is_candidate(n) and _module(n) not in kept and _holder(n) not in kept}
