"""Tensors that are absent, extra, misshapen or wrongly quantized, going by what vLLM's own loader makes of them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ckptsync.checkpoint.files import as_meta
from ckptsync.checkpoint.findings import Finding, error, warning
from ckptsync.checkpoint.inquiry import Blueprint, Headers, Review, check_stated_sharding, review
from ckptsync.checkpoint.names import FUSED_INTO, decoder_layer, experts_of, nested_towers
from ckptsync.checkpoint.recipe import Block, Sharding, listed_patterns
from ckptsync.checkpoint.repos import Folder
from ckptsync.checkpoint.shards import FETCH_AGAIN, INCOMPLETE
from ckptsync.checkpoint.stacks import find_stacks, members_of
from ckptsync.doctor import blocks
from ckptsync.doctor.checkpoint import Checkpoint
from ckptsync.doctor.layers import FLOAT_NAMES
from ckptsync.errors import InputError

# Faults that `tensors` infers from names alone. They are dropped for a layer that vLLM loads without complaint.
_INFERRED = ("weight-not-quantized", "tensor-name")
_NEVER_LOADED = re.compile(r"\.(inv_freq|cos_cached|sin_cached|g_idx|\w*(scale|zero_point))$")
_OWN_CONFIG = "Use the config.json that was saved with these tensors."
_REWRITE = "`ckptsync quantize` writes the BF16 model anew, under names and in shapes that vLLM takes."


class Comparison(NamedTuple):
    review: Review
    unchecked: list[str]  # a sentence for each thing that could not be compared
    cut: Finding | None = None  # a block that the sharding cuts, in a layer whose sharding only vLLM knows


def ask_vllm(checkpoint: Checkpoint, sharding: Sharding, trust_remote_code: bool) -> Comparison:
    """Compares a checkpoint with vLLM's own model, and notes what could not be compared."""
    repo, quant = checkpoint.subject.repo, checkpoint.quant
    blueprint = Blueprint(checkpoint.config, str(repo.path) if isinstance(repo, Folder) else None, trust_remote_code)
    obstacle = _obstacle(checkpoint)
    headers = {} if obstacle else {name: as_meta(tensor) for name, tensor in checkpoint.tensors.items()}
    found = Review(obstacle) if obstacle else review(blueprint, headers)

    unchecked, cut = [], None
    if found.unbuilt:
        has_code = not obstacle and checkpoint.config.get("auto_map") and not trust_remote_code
        cure = " If vLLM needs the model's own code, give its folder and --trust-remote-code." if has_code else ""
        unchecked.append(f"The tensors were not compared with what the architecture needs: {found.unbuilt}.{cure}")
    if found.untraceable:
        names = listed_patterns(found.untraceable)
        unchecked.append(f"vLLM's loader needs the values of {names}, so their layers were not compared in full.")
    if sharding.tensor_parallel > 1 and (unknown := blocks.of_unknown_sharding(checkpoint)):
        block = quant.default.block if quant.method == "fp8" and quant.default and not quant.rules else None
        if block and not found.unbuilt:
            cut = _cut(blueprint, headers, block, sharding)
        else:
            unchecked.append(f"Whether {sharding.tensor_parallel} ranks cut the blocks of {listed_patterns(unknown)}.")
    return Comparison(found, unchecked, cut)


def _obstacle(checkpoint: Checkpoint) -> str | None:
    """Why vLLM cannot be asked about the checkpoint, or None."""
    tensors = checkpoint.tensors.values()
    if not tensors:
        return "no tensors were read"
    if not checkpoint.whole:
        return "the files are damaged"
    if checkpoint.quant.method == "unknown":
        return "there is no valid config.json"
    if all(tensor.file.startswith("consolidated") for tensor in tensors):
        return "the files are in Mistral's own format"
    try:
        for tensor in {tensor.dtype: tensor for tensor in tensors}.values():
            as_meta(tensor)
    except InputError:
        return f"torch has no dtype {tensor.dtype}"
    return None


def _cut(blueprint: Blueprint, headers: Headers, block: Block, sharding: Sharding) -> Finding | None:
    try:
        check_stated_sharding(blueprint, headers, block, sharding)
    except InputError as refusal:
        message, _, cure = str(refusal).partition(". ")
        return error(blocks.CODE, message.partition(" ")[0], f"{message}.", cure)
    return None


def check_architecture(checkpoint: Checkpoint, found: Review, by_rules: list[Finding]) -> Iterator[Finding]:
    """Merges vLLM's findings with those `by_rules`. Where both have one for a layer, the rules' says more and stays."""
    if found.unbuilt:
        yield from by_rules
        return
    by_vllm = list(_faults(checkpoint, found))
    doubted = {_layer_of(name) for name in (*(each.names[0] for each in by_vllm), *found.untraceable)}
    standing = [each for each in by_rules if each.code not in _INFERRED or _layer_of(each.names[0]) in doubted]
    errors = [each for each in standing if each.severity == "error"]
    explained = {_layer_of(name) for each in errors if each.code != blocks.CODE for name in each.names}
    cut = {_layer_of(each.names[0]) for each in errors if each.code == blocks.CODE}  # which explains only the scales
    yield from standing
    for each in by_vllm:
        layer = _layer_of(each.names[0])
        if layer not in explained and not (layer in cut and "scale" in each.names[0]):
            yield each


def _layer_of(tensor: str) -> tuple[int | None, str]:
    """A key that a checkpoint's tensor shares with the vLLM parameter that it fills, as far as their names tell."""
    module = tensor.rpartition(".")[0].rpartition(".")[2]
    is_expert = experts_of(tensor) or ("_linear." in tensor and members_of(tensor))
    return decoder_layer(tensor), "experts" if is_expert else FUSED_INTO.get(module, module)


def _faults(checkpoint: Checkpoint, found: Review) -> Iterator[Finding]:
    tensors = checkpoint.tensors
    stacks = find_stacks({name: as_meta(tensor) for name, tensor in tensors.items() if len(tensor.shape) == 3})
    rewritten = stacks.keys() | nested_towers(tensors, checkpoint.config).keys()
    for name, parameter in found.misshapen.items():
        effect = "vLLM fails on it" if name in found.rejected else "vLLM would pad or crop it in silence"
        message = f"{name} has shape {list(tensors[name].shape)}, but the config gives vLLM {parameter}. {effect}."
        cure = f"{_OWN_CONFIG} If it is that one, the stacks lie the other way round than vLLM expects. {_REWRITE}"
        yield error("tensor-shape", name, message, cure if name in stacks else _OWN_CONFIG)
    yield from (_mislabelled(checkpoint, name) for name in found.mislabelled)

    mislabelled = {name.rpartition(".")[0] for name in found.mislabelled}
    for name, failure in found.rejected.items():
        if name not in found.misshapen and name.rpartition(".")[0] not in mislabelled:
            cure = "If it is no part of the model, as a value head is not, save the model without it. "
            cure += "Otherwise use the config.json that was saved with it."
            message = f"vLLM has no place for {name}, and fails on it ({failure})."
            yield error("tensor-extra", name, message, _REWRITE if name in rewritten else cure)
    yield from map(_unfilled, found.unfilled)
    for name in found.ignored:
        if checkpoint.dimensions.serves(name) and not _NEVER_LOADED.search(name):
            message = f"vLLM passes over {name}: under this config, the model has no such parameter."
            yield warning("tensor-unused", name, message, f"If the model was trained with it: {_OWN_CONFIG}")


def _mislabelled(checkpoint: Checkpoint, name: str) -> Finding:
    quant, dtype = checkpoint.quant, checkpoint.tensors[name].dtype
    if dtype in FLOAT_NAMES:
        message = f"{name} is {dtype}, but vLLM holds it in FP8, and would serve it cast and unscaled."
        cure = f"Add its layer to {quant.key}.{quant.ignore_key}, under the name that vLLM gives it. {_REWRITE}"
        return error("weight-not-quantized", name, message, cure)
    if name.rpartition(".")[0] in quant.ignore:
        message = f"{name} is {dtype}, but {quant.key}.{quant.ignore_key} says that it is not quantized."
        return error("tensor-dtype", name, message, f"Take its layer out of {quant.ignore_key}.")
    message = f"{name} is {dtype}, but vLLM holds that layer unquantized, and has no place for its scales."
    cure = "Quantize the original model again and leave that layer as it is, as `ckptsync quantize` does."
    return error("tensor-dtype", name, message, cure)


def _unfilled(parameter: str) -> Finding:
    message = f"vLLM needs {parameter}, and the tensors for it are absent or too small."
    cure = f"{FETCH_AGAIN} {_OWN_CONFIG}"
    if parameter.endswith("lm_head.weight"):
        cure = 'If the head is tied to the embedding, set "tie_word_embeddings": true. Otherwise save the model again.'
    elif re.search(r"(weight|input)_\w*scale\w*$", parameter):
        message = f"vLLM finds no scales for {parameter}, and would serve the layer without."
        return error("weight-scale-missing", parameter, message, _REWRITE)
    return error(INCOMPLETE, parameter, message, cure)
