"""A recipe from the tensors' names alone, for when vLLM cannot be asked.

The rules know the projections that most models share. They leave any other matrix unquantized, and list it. vLLM
may know such a matrix by another name, and would then hold it in FP8 without scales. So a checkpoint with one is
written only for the architectures where that has been checked.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from ckptsync.checkpoint.config import locate_settings, stated_count
from ckptsync.checkpoint.cuts import Edge, Side, check_cuts
from ckptsync.checkpoint.files import Shapes
from ckptsync.checkpoint.names import FUSED, PROJECTIONS, Patterns, decoder_layer, holder_of
from ckptsync.checkpoint.recipe import Block, Layer, Recipe, Sharding, choose, is_candidate, unconverted_modules
from ckptsync.errors import UnsupportedError

_KNOWN = PROJECTIONS | {"in_proj_qkv", "in_proj_z", "in_proj_qkvz", "out_proj", "wq_b"}
_ORDER = {part: number for _, parts in FUSED for number, part in enumerate(parts)}
# vLLM leaves these unquantized under any name, or knows them by the checkpoint's.
_SAFE_TO_LIST = re.compile(r"(^|\.)(\w*(embed|head)\w*|wte|wpe|score|gate|router|shared_expert_gate)\.|conv")
# Models with other matrices too, such as a tower's, whose names the sweep of architectures has shown vLLM to know.
_CHECKED = re.compile(
    r"qwen(2_vl|2_5_vl|3_vl|3_vl_moe|3_next|3_5|3_5_moe)(_text)?|gemma[34](_text)?|llama4(_text)?|gpt_oss|nemotron_h"
    r"|deepseek_v32|glm_moe_dsa|llava|llava_next|internvl"
)


def known(names: Iterable[str]) -> list[str]:
    """Those of `names` that are weights of projections which the rules know."""
    return list(filter(_is_known, names))


def by_names(shapes: Shapes, block: Block | None, kept: Collection[str], why: str) -> Recipe:
    """The recipe that the tensors' names suggest. `why` is the reason that vLLM was not asked."""
    matrices: Shapes = {name: shape for name, shape in shapes.items() if is_candidate(name) and len(shape) == 2}
    layers = [layer for layer in _layers(matrices) if all(map(_is_known, layer.weights))]
    block, chosen, left = choose(layers, block, kept)
    weights = frozenset(name for layer in chosen for name in layer.weights)
    unknown = matrices.keys() - weights - left.keys() - set(kept)
    left |= dict.fromkeys(unknown, f"their names do not tell how vLLM holds them, and {why}")
    return Recipe(block, weights, list_for(shapes, weights), left, why)


def list_for(shapes: Shapes, weights: Collection[str]) -> tuple[str, ...]:
    """The modules to list as unconverted: each matrix outside `weights`, under its own name and its fused layer's."""
    wholes = {holder_of(name) for name, shape in shapes.items() if len(shape) == 2 and name not in weights}
    return tuple(sorted(unconverted_modules(shapes, weights) | wholes))


def not_understood(config: dict[str, Any], shapes: Shapes) -> str | None:
    """A matrix that vLLM might hold otherwise than `by_names` assumes, or None if there is none."""
    if _CHECKED.fullmatch(str(config.get("model_type"))):
        return None
    for name, shape in shapes.items():
        is_matrix = len(shape) in (2, 3) and min(shape) > 1 and not _SAFE_TO_LIST.search(name)
        is_quantized = len(shape) == 2 and is_candidate(name) and _is_known(name)
        if is_matrix and not is_quantized and (config.get("architectures") or len(shape) == 3):
            return name
    return None


def check_understood(config: dict[str, Any], shapes: Shapes, why: str) -> None:
    if name := not_understood(config, shapes):
        remote = " (with --trust-remote-code, if it needs its own code)" if config.get("auto_map") else ""
        raise UnsupportedError(
            f"Only vLLM can tell how it holds {name}, but {why}. Run `ckptsync quantize` where vLLM is installed "
            f"and builds this model{remote}, and use its output. Or serve it unquantized, with --format bf16."
        )


def check_sharding(
    config: dict[str, Any], weights: Shapes, block: Block, sharding: Sharding, is_quantized: bool
) -> None:
    """Refuses a `sharding` that cuts the blocks of `weights`.

    Unless the model `is_quantized`, `weights` may include some that only smaller blocks would fit.
    """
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
                held = edge.per_rank(sharding)
                if edge.fused or held != edge.size:
                    experts = (edge.shape[0], edge.shape[1]) if edge.split == "experts" else None
                    sides.append(Side(layer.weights, edge.dim, held, experts, None if is_quantized else layer))
        return sides

    check_cuts(sides_at, block, sharding, is_quantized)


def _module(name: str) -> str:
    return name.removesuffix(".weight")


def _is_known(name: str) -> bool:
    return decoder_layer(name) is not None and name.endswith(".weight") and _module(name).rpartition(".")[2] in _KNOWN


def _layers(matrices: Shapes) -> Iterator[Layer]:
    groups: dict[str, list[str]] = {}
    for name in sorted(matrices, key=lambda name: (_ORDER.get(_module(name).rpartition(".")[2], 3), name)):
        groups.setdefault(holder_of(name), []).append(name)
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
    return {n for n in matrices if is_candidate(n) and _module(n) not in kept and holder_of(n) not in kept}
