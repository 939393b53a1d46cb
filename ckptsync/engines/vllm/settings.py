"""The vLLM settings that make an engine a target."""

import os
from typing import Any

from ckptsync.checkpoint.files import read_headers, read_json, shapes_of
from ckptsync.checkpoint.recipe import choose_block, linear_weights, quantization_config
from ckptsync.engines.vllm.catalog import checkpoint_files, headers_from_config, model_folder
from ckptsync.errors import InputError, UnsupportedError
from ckptsync.quant.scheme import SCALE_SUFFIX, Scheme, as_block

NAME = "ckptsync"  # of the plugins, the weight-transfer backend and the load format


def vllm_args(model: str | os.PathLike[str], *, block: tuple[int, int] | None = None, **args: Any) -> dict[str, Any]:
    """Arguments for `vllm.LLM` or `AsyncEngineArgs` that serve `model` in block FP8, ready for `attach`.

    `model` is a folder or a Hub id, in BF16 or block FP8. `block` defaults to the largest, up to 128x128, that
    fits the model. `args` are any other engine arguments; they come back with ckptsync's added.
    """
    model = os.fspath(model)
    if args.get("load_format", "auto") in ("auto", "hf", "safetensors"):
        args["load_format"] = NAME
    args = {"model": model, "weight_transfer_config": {"backend": NAME}} | args
    if args.get("quantization") not in (None, "fp8"):
        raise UnsupportedError(
            f"ckptsync does not support quantization {args['quantization']!r} yet. Leave it out to get block FP8."
        )
    overrides = args.get("hf_overrides") or {}
    if not isinstance(overrides, dict):
        raise InputError("hf_overrides must be a dict here, so that a quantization_config can be added to it.")

    dummy = args["load_format"] == "dummy"
    folder = model_folder(model, args.get("revision"), args.get("download_dir"), weights=not dummy)
    config = read_json(folder / "config.json") | overrides
    if files := checkpoint_files(folder, dummy):
        shapes = shapes_of(read_headers(files))
    else:
        from transformers import AutoConfig

        trust = bool(args.get("trust_remote_code"))
        hf_config = AutoConfig.from_pretrained(model, revision=args.get("revision"), trust_remote_code=trust)
        hf_config.update(overrides)
        shapes = shapes_of(headers_from_config(hf_config, trust))

    sharding = (
        args.get("tensor_parallel_size", 1),
        config.get("text_config", config).get("num_key_value_heads"),
    )
    if not (stated := config.get("quantization_config")):
        weights = linear_weights(shapes)
        scheme = Scheme(choose_block(weights, None if block is None else as_block(block), *sharding))
        args["hf_overrides"] = overrides | {"quantization_config": quantization_config(shapes, weights, scheme)}
    elif stated.get("weight_block_size"):  # the engine refuses any other scheme, by name
        own = as_block(stated["weight_block_size"])
        if block is not None and as_block(block) != own:
            raise InputError(f"{model} is already quantized in {own[0]}x{own[1]} blocks. Leave the block size out.")
        weights = {name: shape for name, shape in shapes.items() if name + SCALE_SUFFIX in shapes and len(shape) == 2}
        choose_block(weights or linear_weights(shapes), own, *sharding)
    return args
