"""What a trace of vLLM's loader shows to be wrong with a checkpoint."""

import math
import re
import traceback
from collections.abc import Collection, Iterator
from typing import Any

import torch

from ckptsync.checkpoint.inquiry import Headers, Review
from ckptsync.checkpoint.names import decoder_layer
from ckptsync.checkpoint.recipe import pattern_of
from ckptsync.engines.vllm import backports, internals, meta
from ckptsync.engines.vllm.meta import Built, Trace
from ckptsync.formats.scheme import FP8

MOST_REAL_VALUES = 1 << 16  # of a stand-in that is not on the meta device, since a loader may read a scale's value

_OF_THE_TRACING = re.compile("^load plan:|meta tensor|device meta")
_OPTIONAL = re.compile(r"\._?([qkv]|prob)_(scale|zero_point)$")


def reviewed(built: Built, headers: Headers, traced: Trace) -> Review:
    computed, failures = _load_untraced(built, traced)
    failures |= traced.failures
    untraceable = [name for name, failure in failures.items() if _OF_THE_TRACING.search(str(failure))]
    rejected = {name: failure for name, failure in failures.items() if name not in untraceable}

    names = {id(parameter): name for name, parameter in built.model.named_parameters()}
    places = {name: meta.written_name(entry.writes[0]) for name, entry in traced.entries.items() if entry.writes}
    misshapen = {name: place for name, place in places.items() if _is_cropped(traced.entries[name])}
    aims = {name: id(_aim(failure)) for name, failure in rejected.items()}
    misshapen |= {name: names[aim] for name, aim in aims.items() if aim in names}
    misshapen |= _short_experts(built, traced)
    wrong = mislabelled(headers, traced)

    explained = {place.rpartition(".")[0] for place in (*misshapen.values(), *(places[name] for name in wrong))}
    unknown = set(map(decoder_layer, untraceable))
    unfilled = _unfilled(built, traced, computed) if traced.entries or not failures else ()  # or the trace gave up
    return Review(
        rejected={name: meta.brief(failure) for name, failure in rejected.items()},
        misshapen={name: _with_shape(built, place) for name, place in misshapen.items()},
        untraceable=untraceable,
        ignored=[name for name, entry in traced.entries.items() if entry.writes == ()],
        unfilled=[n for n in unfilled if n.rpartition(".")[0] not in explained and decoder_layer(n) not in unknown],
        mislabelled=wrong,
    )


def mislabelled(headers: Headers, traced: Trace) -> list[str]:
    """Returns the tensors that the loader casts to FP8, or from it."""
    return [
        name
        for name, entry in traced.entries.items()
        if entry.writes and (backports.written_dtype(entry) == FP8) != (headers[name].dtype == FP8)
    ]


def _load_untraced(built: Built, traced: Trace) -> tuple[set[str], dict[str, BaseException]]:
    """Loads a stand-in for each tensor that is more than copied. Returns the filled names, and failures."""
    model: Any = built.model
    filled, failures = set[str](), dict[str, BaseException]()
    with meta.loading(built):
        for entry in (entry for entry in traced.entries.values() if entry.writes is None):
            device = meta.META if math.prod(entry.shape) > MOST_REAL_VALUES else "cpu"
            stand_in = torch.ones(entry.shape, device=device).to(entry.dtype)
            try:
                filled.update(model.load_weights([(entry.name, stand_in)]) or ())
            except Exception as failure:
                failures[entry.name] = failure
    return filled, failures


def _aim(failure: BaseException) -> object:
    """Returns the parameter whose loading failed. vLLM's errors seldom name it, but its loaders all call it `param`."""
    frames = (frame.f_locals for frame, _ in traceback.walk_tb(failure.__traceback__))
    # In a loop over `weights`, it may still be the parameter of the tensor before.
    loaders = (own for own in frames if "loaded_weight" in own and "weights" not in own)
    return next((own["param"] for own in loaders if "param" in own), None)


def _is_cropped(entry: Any) -> bool:
    """Whether the loader leaves part of a tensor unread. vLLM cuts out a rank's share even with one rank."""
    return any(max(box[dim][1] for box in entry.boxes) < size for dim, size in enumerate(entry.shape))


def _short_experts(built: Built, traced: Trace) -> dict[str, str]:
    """Finds inner experts that are smaller than their siblings. vLLM would take the rest for padding."""
    sizes: dict[tuple[str, str], dict[str, int]] = {}
    for name, entry in traced.entries.items():
        if entry.writes:
            sizes.setdefault((meta.written_name(entry.writes[0]), pattern_of(name)), {})[name] = math.prod(entry.shape)
    short = ((name, place) for (place, _), own in sizes.items() for name in own if own[name] < max(own.values()))
    return {name: place for name, place in short if _is_of_an_inner_expert(built, traced.entries[name])}


def _with_shape(built: Built, parameter: str) -> str:
    module, _, tensor = parameter.rpartition(".")
    layer: Any = built.model.get_submodule(module)
    shape = list(getattr(layer, tensor).shape)
    if shape and hasattr(layer, "org_vocab_size"):  # the rest is padding
        shape[0] = layer.org_vocab_size
    return f"{parameter} {shape}"


def _unfilled(built: Built, traced: Trace, computed: Collection[str]) -> Iterator[str]:
    """Yields the parameters that the checkpoint leaves unwritten, in whole or in part."""
    model = built.model
    counts = meta.written(entry for entry in traced.entries.values() if not _is_of_an_inner_expert(built, entry))
    by_storage: dict[int, dict[str, torch.Tensor]] = {}  # the trace gives all writes to one of those that share it
    for name, parameter in model.named_parameters():
        by_storage.setdefault(parameter.untyped_storage()._cdata, {})[name] = parameter
    for storage, sharers in by_storage.items():
        counts[next(iter(sharers))] += traced.made_up[storage]
        if len(sharers) > 1 and sum(map(counts.__getitem__, sharers)) >= sum(map(torch.numel, sharers.values())):
            continue
        for name, tensor in sharers.items():
            module = model.get_submodule(name.rpartition(".")[0])
            is_excused = name in computed or _is_optional(name, module, tensor)
            if not is_excused and not meta.is_full(module, tensor, counts[name]):
                yield name


def _is_of_an_inner_expert(built: Built, entry: Any) -> bool:
    """Whether an entry's expert is neither the first nor the last. Only those two are counted."""
    if not entry.writes:
        return False
    write = entry.writes[0]
    module = built.model.get_submodule(write.module)
    tensor, experts = getattr(module, write.tensor), getattr(module, "global_num_experts", 0)
    if tensor.shape[:1] != (experts,):
        return False
    return all(0 < own.dst.offset // tensor.stride(0) < experts - 1 for own in entry.writes)


def _is_optional(name: str, module: Any, tensor: torch.Tensor) -> bool:
    if name.endswith(("w13_bias", "w2_bias")) and hasattr(module, "moe_config"):  # some formats always make room
        return not module.moe_config.has_bias
    return not tensor.numel() or internals.is_unused_input_scale(module, name) or bool(_OPTIONAL.search(name))
