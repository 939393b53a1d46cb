"""The vLLM settings that make an engine a target."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import torch

from ckptsync.checkpoint.built import headers_from_config, transformers_config
from ckptsync.checkpoint.config import CONFIG
from ckptsync.checkpoint.documents import check_encoding, read_config
from ckptsync.checkpoint.files import read_headers, refuse, shapes_of
from ckptsync.checkpoint.inquiry import Blueprint, check_stated_sharding, recipe_for
from ckptsync.checkpoint.names import nested_towers
from ckptsync.checkpoint.recipe import Sharding
from ckptsync.checkpoint.repos import Folder
from ckptsync.checkpoint.stacks import split_headers
from ckptsync.checkpoint.syncable import stated_quantization, why_not_syncable
from ckptsync.engines.vllm.keys import COLOCATED, NAME, ONLINE
from ckptsync.engines.vllm.model_files import (
    MISTRAL_CONFIG,
    checkpoint_files,
    model_folder,
)
from ckptsync.errors import InputError, UnsupportedError, printable
from ckptsync.formats.choices import Served, chosen
from ckptsync.formats.scheme import Scheme, as_block
from ckptsync.vllm_release import check_release

ONLINE_BLOCKS = {"fp8": None, "fp8_per_tensor": None, "fp8_per_block": (128, 128)}
MODEL_ARGS = ("model_impl", "language_model_only")  # the engine arguments that decide which layers a model has
NOTABLE_SHARE = 0.01  # of the model. To leave less unquantized is not worth a warning.

log = logging.getLogger(NAME)


def vllm_args(
    model: str | os.PathLike[str],
    *,
    block: tuple[int, int] | None = None,
    keep: Sequence[str] = (),
    format: Served = "fp8",
    **args: Any,
) -> dict[str, Any]:
    """Arguments for `vllm.LLM` or `AsyncEngineArgs` that serve `model` quantized, ready for `attach`.

    `model` is a folder or a Hub id. A quantized one keeps its format. Any other is served in block FP8, unless
    `format` names another or `quantization` names one of vLLM's online FP8 methods. `block` defaults to 128x128, or to
    groups of 32 for "int4". `keep` has glob patterns of tensors to leave unquantized. `args` are any other engine
    arguments; they come back with ckptsync's added.
    """
    check_release()
    model, block = os.fspath(model), None if block is None else as_block(block)
    if (grouped := chosen(format, block)) and args.get("quantization"):
        raise InputError(f"The format {format} is a quantization already. Leave out one of the two.")
    if format == "bf16" and (block or keep or args.get("quantization")):
        raise InputError("The format bf16 quantizes nothing. Leave out the block size, keep and quantization.")
    if args.get("load_format", "auto") in ("auto", "hf", "safetensors"):
        args["load_format"] = NAME
    args = {"model": model, "weight_transfer_config": {"backend": NAME}} | args
    if args.get("distributed_executor_backend") == COLOCATED:
        # That cache caps torch's allocator for the whole process, also while it sleeps, which would starve the trainer.
        args.setdefault("enable_extensible_kv_cache", False)
    overrides = args.get("hf_overrides") or {}
    if not isinstance(overrides, dict):
        raise InputError("hf_overrides must be a dict here, so that a quantization_config can be added to it.")

    dummy = args["load_format"] == "dummy"
    folder = model_folder(model, args.get("revision"), args.get("download_dir"), weights=not dummy)
    repo = Folder(folder)
    config, side = read_config(repo, overrides)
    refuse(folder, (fault for name in (CONFIG, side) if name for fault in check_encoding(repo, name)))
    if reason := why_not_syncable(config):
        raise UnsupportedError(f"Cannot sync {model}. {reason}")
    stated, online = stated_quantization(config), None
    if stated and (keep or format != "fp8"):
        raise InputError(f"{model} is already quantized. For keep or a choice of format, serve the unquantized model.")
    if keep and args.get("quantization"):
        raise InputError("vLLM's online quantization keeps no layers. Leave it out to get block FP8, which can.")
    if not stated and args.get("quantization"):
        online = _online_config(args.pop("quantization"), block)
    files = checkpoint_files(folder, config, dummy)
    if (folder / MISTRAL_CONFIG).exists() and not any(file.name.startswith("consolidated") for file in files):
        args.setdefault("config_format", "hf")  # or vLLM would build the model for Mistral's copy of the weights
    if format == "bf16":
        return args
    if online:
        return args | {"hf_overrides": overrides | {"quantization_config": online}}
    if stated and not (stated.get("quant_method") == "fp8" and stated.get("weight_block_size")):
        if block is not None:
            raise InputError(f"{model} is already quantized. Leave the block size out.")
        return args

    trust = bool(args.get("trust_remote_code"))
    if files:
        nested = nested_towers(headers := read_headers(files), config)
        headers = {nested.get(name, name): header for name, header in headers.items()}
    else:
        headers = headers_from_config(transformers_config(model, args.get("revision"), trust, overrides), trust)
    blueprint = _blueprint(repo, config, args)
    sharding = Sharding(
        args.get("tensor_parallel_size", 1), args.get("data_parallel_size", 1), bool(args.get("enable_expert_parallel"))
    )
    if stated:
        own = as_block(stated["weight_block_size"])
        if block not in (None, own):
            raise InputError(f"{model} is already quantized in {own[0]}x{own[1]} blocks. Leave the block size out.")
        check_stated_sharding(blueprint, headers, own, sharding)
        return _kernel_args(own) | args

    recipe = recipe_for(blueprint, headers, block, keep, sharding, is_written=False, grouped=grouped)
    for share, note in recipe.notes(shapes_of(split_headers(headers))):
        log.log(logging.WARNING if share >= NOTABLE_SHARE else logging.INFO, "In %s, %s", model, printable(note))
    if recipe.unproven:
        log.warning(
            "%s", printable(f"The engine will be the first to try this choice of FP8 layers: {recipe.unproven}.")
        )
    if not recipe.weights:
        log.warning("No layer of %s is in %s, so it is served and synced unquantized.", model, format.upper())
        return args
    added = {"quantization_config": recipe.stated(Scheme(recipe.block), grouped)}
    return ({} if grouped else _kernel_args(recipe.block)) | args | {"hf_overrides": overrides | added}


def _blueprint(repo: Folder, config: dict[str, Any], args: dict[str, Any]) -> Blueprint:
    """What vLLM needs to build the model. Overrides go apart from the file, since it merges them in its own way."""
    overrides = {key: value for key, value in (args.get("hf_overrides") or {}).items() if key != "quantization_config"}
    stated = {key: config[key] for key in config.keys() & {"quantization_config"}}
    engine_args = {name: args[name] for name in MODEL_ARGS if name in args}
    engine_args |= {"hf_overrides": overrides} if overrides else {}
    return Blueprint(read_config(repo, stated)[0], str(repo.path), bool(args.get("trust_remote_code")), engine_args)


def _online_config(method: str, block: tuple[int, int] | None) -> dict[str, Any]:
    """The quantization_config that stands in for an online method, whose layers vLLM cannot reload in place.

    It gives their serialized twins, which have the same kernels.
    """
    if method not in ONLINE_BLOCKS:
        raise UnsupportedError(
            f"ckptsync does not support online quantization {method!r}, only {', '.join(ONLINE_BLOCKS)}. "
            "Choose one of those, or leave it out to get block FP8 or another format (--format)."
        )
    if block not in (None, ONLINE_BLOCKS[method]):
        raise InputError(f"Quantization {method!r} has no choice of blocks. Leave out that, or the block size.")
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", ONLINE: True}
    return config | ({"weight_block_size": list(own)} if (own := ONLINE_BLOCKS[method]) else {})


def _kernel_args(block: tuple[int, int]) -> dict[str, str]:
    """Picks a kernel for blocks other than 128x128. On an NVIDIA GPU vLLM 0.35 would pick Marlin, which then fails."""
    # Counting devices, unlike is_available(), leaves CUDA fit to fork.
    if block == (128, 128) or os.environ.get("CKPTSYNC_CPU") == "1" or not torch.cuda.device_count():
        return {}
    if block[0] != block[1]:
        raise UnsupportedError(f"vLLM's GPU kernels need square blocks, not {block[0]}x{block[1]}.")
    return {"linear_backend": "triton"}
