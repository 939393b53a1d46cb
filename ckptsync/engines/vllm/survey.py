"""The process that answers `checkpoint.inquiry`, from vLLM's own model on the meta device."""

import os
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

import msgspec
import torch

from ckptsync.checkpoint import compressed
from ckptsync.checkpoint.cuts import Side, check_cuts
from ckptsync.checkpoint.files import Shapes, shapes_of
from ckptsync.checkpoint.inquiry import Answer, Blueprint, Headers, Question, Review
from ckptsync.checkpoint.recipe import (
    UNSHARDED,
    Block,
    Layer,
    Recipe,
    Sharding,
    choose,
    is_candidate,
    pattern_of,
    quantization_config,
    unconverted_modules,
)
from ckptsync.child import answer_calls
from ckptsync.engines.vllm import alignment, meta
from ckptsync.engines.vllm.meta import Built, Trace
from ckptsync.engines.vllm.review import mislabelled, reviewed
from ckptsync.errors import InputError, listed
from ckptsync.formats.scheme import FP8, SCALE_SUFFIX, Scheme

MOST_ATTEMPTS = 6
NO_SCALES = "vLLM's loader for this architecture does not take their block scales"
ANY_BLOCK = (128, 128)  # for a model that is built with no layer in FP8


def recipe(question: Question) -> Recipe:
    """Chooses among the layers that vLLM offers to quantize, and drops each that its loader then fails on."""
    headers = _headers(question)
    shapes = shapes_of(headers)
    plain = meta.build(_with_list(question.blueprint, unconverted_modules(shapes, ()), ANY_BLOCK), quantized=())
    traced = meta.trace(plain, headers)
    fault = _fault(reviewed(plain, headers, traced))
    layers, left = _layers(plain, traced)
    block, chosen, odd = choose(list(layers.values()), question.block, set(question.kept), question.sides)
    finer = {n: layer for n, layer in layers.items() if layer.weights[0] in odd and not layer.is_sliver()}
    layers, left = {name: layer for name, layer in layers.items() if layer in chosen}, left | odd
    ignored = [name for name, entry in traced.entries.items() if entry.writes == ()]
    candidates = dict(layers)

    for _ in range(MOST_ATTEMPTS):
        # Layers that ask under one name get one answer.
        shared = {prefix for name, prefix in plain.offered.items() if name not in layers}
        failed = {name: "vLLM cannot tell them from other layers" for name in layers if plain.offered[name] in shared}
        if not layers:
            break
        weights = {name for layer in layers.values() for name in layer.weights}
        weights |= _alike(ignored, weights, shapes) - set(question.kept)
        if not failed:
            blueprint, built = _listing(question.blueprint, shapes, weights, block, {plain.offered[n] for n in layers})
            failed = _failures(built, layers, _as_fp8(headers, weights, block), block, traced.rejected)
        if not failed:
            names = {name: layer.weights for name, layer in layers.items()}
            _check_sharding(blueprint, names, block, question, is_quantized=False, finer=finer)
            listing = blueprint.config["quantization_config"]["modules_to_not_convert"]
            return Recipe(block, frozenset(weights), tuple(listing), _unasked(left, question), fault)
        for name, reason in failed.items():
            left |= dict.fromkeys(layers.pop(name).weights, reason)
    left |= {name: "vLLM cannot hold the model's other layers apart" for own in layers.values() for name in own.weights}
    unscaled = {name: layer for name, layer in candidates.items() if left[layer.weights[0]] == NO_SCALES}
    if unscaled and (unconverted := _as_compressed_tensors(question, plain, unscaled, block, traced.rejected)):
        weights = {name for layer in unscaled.values() for name in layer.weights}
        left = {name: reason for name, reason in left.items() if name not in weights}
        return Recipe(block, frozenset(weights), unconverted, _unasked(left, question), fault, is_compressed=True)
    return Recipe(block, frozenset(), (), _unasked(left, question), fault)


def _as_compressed_tensors(
    question: Question, plain: Built, layers: dict[str, Layer], block: Block, rejected: Collection[str]
) -> tuple[str, ...] | None:
    """Tries these layers in that format. Returns the modules for its config to list, or None.

    `rejected` are the tensors that vLLM's loader takes in no format.
    """
    headers, scheme = _headers(question), Scheme(block)
    weights = {name for layer in layers.values() for name in layer.weights}
    quantized = {plain.offered[name] for name in layers}
    blueprint, _ = _listing(question.blueprint, shapes_of(headers), weights, block, quantized)
    unconverted = tuple(blueprint.config["quantization_config"]["modules_to_not_convert"])
    config = blueprint.config | {"quantization_config": compressed.quantization_config(unconverted, block)}
    stored = compressed.stored_headers({n: h for n, h in headers.items() if n not in rejected}, weights, scheme)
    try:
        built = meta.build(msgspec.structs.replace(blueprint, config=config))
    except Exception:  # the model is then served unquantized
        traceback.print_exc()
        return None
    traced, suffix = meta.trace(built, stored), compressed.SCALE_SUFFIX
    if traced.rejected or mislabelled(stored, traced):
        return None
    for name in weights:
        if not alignment.is_aligned(built.model, traced.entries[name], traced.entries[name + suffix], scheme, suffix):
            return None
    names = {name: layer.weights for name, layer in layers.items()}
    _check_sharding(blueprint, names, block, question, is_quantized=False)
    return unconverted


def list_for(question: Question) -> list[str]:
    headers = _headers(question)
    shapes, weights = shapes_of(headers), headers.keys() - question.kept
    plain = meta.build(_with_list(question.blueprint, (), ANY_BLOCK), quantized=())
    sources = _sources(meta.trace(plain, headers))
    unknown = {prefix for name, prefix in plain.offered.items() if weights.isdisjoint(sources[name])}
    listing = unconverted_modules(shapes, weights)
    built = meta.build(_with_list(question.blueprint, listing, ANY_BLOCK), quantized=())
    return sorted(listing | (unknown - {built.offered[name] for name in built.skipped}))


def stated_weights(question: Question) -> list[str]:
    built = meta.build(question.blueprint, quantized=())
    sources = _sources(meta.trace(built, _headers(question)))
    return [name for module in built.offered.keys() - built.skipped for name in sources[module]]


def fused(question: Question) -> dict[str, tuple[str, ...]]:
    plain = meta.build(_with_list(question.blueprint, (), ANY_BLOCK), quantized=())
    return alignment.fused(plain.model, meta.trace(plain, _headers(question)).entries)


def stated_sharding(question: Question) -> None:
    assert question.block
    built = meta.build(question.blueprint, quantized=())
    headers = {name: header for name, header in _headers(question).items() if not name.endswith(SCALE_SUFFIX)}
    sources = _sources(meta.trace(built, headers))
    names = {name: tuple(sources[name]) or (name,) for name in built.offered if name not in built.skipped}
    _check_sharding(question.blueprint, names, question.block, question, is_quantized=True)


def review(question: Question) -> Review:
    headers = _headers(question)
    built = meta.build(question.blueprint, headers=headers)
    return reviewed(built, headers, meta.trace(built, headers))


def _headers(question: Question) -> dict[str, torch.Tensor]:
    return {
        name: torch.empty(shape, dtype=getattr(torch, dtype), device=meta.META)
        for name, (dtype, shape) in question.headers.items()
    }


def _unasked(left: dict[str, str], question: Question) -> dict[str, str]:
    return {name: left[name] for name in left.keys() - question.kept}


# What vLLM offers


def _is_weight(write: Any) -> bool:
    return bool(write.tensor in ("weight", "w13_weight", "w2_weight"))


def _sources(traced: Trace) -> dict[str, dict[str, None]]:
    """Returns the tensors that are copied into each module's weights, in the order in which they lie there."""
    writes = [(w, entry.name) for entry in traced.entries.values() for w in entry.writes or () if _is_weight(w)]
    sources: dict[str, dict[str, None]] = defaultdict(dict)
    for write, name in sorted(writes, key=lambda pair: (pair[0].tensor, pair[0].dst.offset)):
        sources[write.module][name] = None
    return sources


def _layers(built: Built, traced: Trace) -> tuple[dict[str, Layer], dict[str, str]]:
    """Returns the layers that could be FP8, by module, and a reason for each matrix that is more than copied."""
    model, sources, counts = built.model, _sources(traced), meta.written(traced.entries.values())
    towers = tuple(f"{name}." for name in getattr(model, "_tower_model_names", ()))
    computed = "vLLM's loader rearranges them or a part of their layer, which would move values from their scales"
    untraced = (name for name, entry in traced.entries.items() if entry.writes is None and len(entry.shape) > 1)
    layers, left = {}, dict.fromkeys(filter(is_candidate, untraced), computed)
    for name in built.offered:
        module: Any = model.get_submodule(name)
        weights = tuple(sources[name])
        if not weights or name.startswith(towers) or not all(map(is_candidate, weights)):
            continue
        writes = [(weight, write) for weight in weights for write in traced.entries[weight].writes]
        is_copied = all(
            write.module == name
            and alignment.is_upright(model, write)
            and meta.is_full(module, getattr(module, write.tensor), counts[f"{name}.{write.tensor}"])
            for _, write in writes
        )
        if not is_copied:
            left |= dict.fromkeys(weights, computed)
        elif _is_experts(module):
            sizes = module.moe_config.intermediate_size, module.moe_config.hidden_dim
            layers[name] = Layer(weights, (*sizes, sizes[0]), 0, sizes[::-1])
        else:
            rows = list(getattr(module, "output_partition_sizes", [module.output_size]))
            last_rows = 0 if _is_split_by_rows(module) else rows.pop()
            layers[name] = Layer(weights, tuple(rows), last_rows, (module.input_size,))
    return layers, left


def _is_experts(module: Any) -> bool:
    return hasattr(module, "moe_config")


def _is_split_by_rows(module: Any) -> bool:
    from vllm.model_executor.layers.linear import ColumnParallelLinear

    return isinstance(module, ColumnParallelLinear) and not getattr(module, "disable_tp", False)


def _alike(ignored: Collection[str], weights: Collection[str], shapes: Shapes) -> set[str]:
    """Returns the `ignored` tensors that resemble quantized ones. A drafter's layers are quantized like the model's."""

    def kind(name: str) -> object:
        return pattern_of(name).partition(".*.")[2], shapes[name]

    kinds = set(map(kind, weights))
    return {name for name in ignored if is_candidate(name) and kind(name) in kinds}


# The proof


def _with_list(blueprint: Blueprint, unconverted: Collection[str], block: Block) -> Blueprint:
    stated = quantization_config(unconverted, Scheme(block))
    return msgspec.structs.replace(blueprint, config=blueprint.config | {"quantization_config": stated})


def _listing(
    blueprint: Blueprint, shapes: Shapes, weights: set[str], block: Block, quantized: set[str]
) -> tuple[Blueprint, Built]:
    """Builds the model under a config that lists all other layers, by vLLM's own names too where it needs those."""
    unconverted = unconverted_modules(shapes, weights)
    listing = _with_list(blueprint, unconverted, block)
    built = meta.build(listing, quantized=quantized)
    if unknown := {prefix for name, prefix in built.offered.items() if name not in built.skipped} - quantized:
        listing = _with_list(blueprint, unconverted | unknown, block)
        built = meta.build(listing, quantized=quantized)
    return listing, built


def _as_fp8(headers: Headers, weights: Collection[str], block: Block) -> dict[str, torch.Tensor]:
    stored = dict(headers)
    for name in weights:
        stored[name] = torch.empty_like(headers[name], dtype=FP8)
        grid = Scheme(block).grid(tuple(headers[name].shape))
        stored[name + SCALE_SUFFIX] = torch.empty(grid, dtype=torch.float32, device=meta.META)
    return stored


def _failures(
    built: Built, layers: dict[str, Layer], stored: Headers, block: Block, rejected: Collection[str]
) -> dict[str, str]:
    """Returns the layers that vLLM would not hold just as `stored` has them, each with the reason."""
    if unlisted := sorted(built.offered.keys() - built.skipped - layers.keys()):
        return dict.fromkeys(layers, f"no config keeps vLLM from quantizing {unlisted[0]} too")
    if skipped := layers.keys() & (built.skipped | built.unclear):
        return dict.fromkeys(skipped, "vLLM cannot tell them from other layers")
    traced = meta.trace(built, {name: header for name, header in stored.items() if name not in rejected})
    failed = {}
    for name, layer in layers.items():
        for weight in layer.weights:
            if reason := _misplacement(built, traced, weight, block):
                failed[name] = reason
    weights = {weight for layer in layers.values() for weight in layer.weights}
    others = [name for name in traced.rejected if name.removesuffix(SCALE_SUFFIX) not in weights]
    others = others or mislabelled(stored, traced)
    if others and not failed:
        return dict.fromkeys(layers, f"vLLM's loader does not take {others[0]} beside FP8 layers")
    return failed


def _misplacement(built: Built, traced: Trace, weight: str, block: Block) -> str | None:
    """Returns why the weight's blocks and scales do not land in places that go together, or None if they do."""
    if weight in traced.rejected or weight + SCALE_SUFFIX in traced.rejected:
        return NO_SCALES
    values, scales = (traced.entries.get(name) for name in (weight, weight + SCALE_SUFFIX))
    if not (values and scales and alignment.is_aligned(built.model, values, scales, Scheme(block))):
        return "vLLM's loader does not put block scales where it puts their values"
    return None


def _fault(found: Review) -> str | None:
    """Returns the first thing that is wrong with the checkpoint, if any."""
    if found.misshapen:
        name = next(iter(found.misshapen))
        return f"the shape of {name} does not fit vLLM's {found.misshapen[name]}"
    if found.rejected:
        name = next(iter(found.rejected))
        return f"vLLM's loader fails on {name} ({found.rejected[name]})"
    if found.untraceable:
        return f"vLLM's loader cannot be traced through {found.untraceable[0]}"
    return f"the checkpoint does not fill vLLM's {listed(found.unfilled, 3)}" if found.unfilled else None


# Sharding


def _check_sharding(
    blueprint: Blueprint,
    layers: dict[str, tuple[str, ...]],
    block: Block,
    question: Question,
    is_quantized: bool,
    finer: dict[str, Layer] | None = None,
) -> None:
    """Raises if the question's sharding cuts a block.

    `layers` has the names of each FP8 module's weights. Smaller blocks would also quantize the `finer` layers.
    """

    def sides_at(sharding: Sharding) -> list[Side] | None:
        try:
            model = meta.build(blueprint, sharding, quantized=()).model
        except Exception:  # such as for heads that the ranks cannot share, which the engine will say
            traceback.print_exc()
            return None
        modules = dict(model.named_modules())
        sides = [side for name in layers if name in modules for side in _sides(modules[name], layers[name])]
        for name, layer in (finer or {}).items():
            sides += [side._replace(layer=layer) for side in _sides(modules[name], layer.weights)]
        return sides

    if question.sharding != UNSHARDED:
        check_cuts(sides_at, block, question.sharding, is_quantized, question.sides)


def _sides(module: Any, names: tuple[str, ...]) -> Iterator[Side]:
    if _is_experts(module):
        moe = module.moe_config
        width = moe.intermediate_size // moe.tp_size
        yield from (Side(names, dim, width, (moe.intermediate_size, moe.hidden_dim)) for dim in (0, 1))
        return
    rows = getattr(module, "output_partition_sizes", [module.output_size])
    is_split = _is_split_by_rows(module) and module.tp_size > 1
    yield from (Side(names, 0, size) for size in (rows if is_split else rows[:-1]))
    if getattr(module, "input_size_per_partition", module.input_size) != module.input_size:
        yield Side(names, 1, module.input_size_per_partition)


SUBJECTS: dict[str, Callable[[Question], object]] = {
    subject.__name__: subject for subject in (recipe, list_for, stated_weights, fused, stated_sharding, review)
}


def answer(question: Question) -> Answer:
    try:
        return Answer(SUBJECTS[question.subject](question))
    except InputError as error:
        return Answer(refusal=str(error))
    except Exception as error:
        traceback.print_exc()
        return Answer(unbuilt=f"vLLM cannot build the model ({meta.brief(error)})")


def main() -> None:
    meta.prepare()
    answer_calls(lambda text: msgspec.json.encode(answer(msgspec.json.decode(text, type=Question))))
    os._exit(0)  # unloading vLLM takes seconds


if __name__ == "__main__":
    main()
