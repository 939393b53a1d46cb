"""The layout of a whole checkpoint, from its config and the names, shapes and dtypes of its tensors."""

import contextlib
import re
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

import torch

from ckptsync.checkpoint import compressed
from ckptsync.checkpoint.config import language_part, stated_depth, stated_rounding
from ckptsync.checkpoint.inquiry import Blueprint, fused_weights, recipe_for, stated_weights
from ckptsync.checkpoint.layers import input_scales, quantized_layers
from ckptsync.checkpoint.names import decoder_layer
from ckptsync.checkpoint.stacks import split_headers
from ckptsync.checkpoint.syncable import stated_quantization
from ckptsync.errors import InputError
from ckptsync.formats.block_fp8 import BlockFp8
from ckptsync.formats.scheme import FLOATS, FP8, SCALE_SUFFIX, Scheme, as_block
from ckptsync.source.configs import accepting, parsed_settings
from ckptsync.source.module_layout import State, other_formats
from ckptsync.weights.layout import Layout
from ckptsync.weights.slice import Slice, dtype_name, whole

_KV_SCALES = ("q_scale", "k_scale", "v_scale", "prob_scale")
_UNSERVED = re.compile(r"(^|\.)mtp\.|\.inv_freq$|\.[qkv]_zero_point$")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|(word_|tok_)?embeddings?)\.weight$")
# vLLM holds these in FP32 whatever a checkpoint has, so 16 bits would round a trainer's values more than a socket does.
_SERVED_IN_FP32 = re.compile(r"\.(e_score_correction_bias|expert_bias|router_bias|A_log)$")


def checkpoint_layout(blueprint: Blueprint, checkpoint: State) -> tuple[Layout, dict[str, Any]]:
    """The layout of a checkpoint, and its config. An unquantized one is described as `ckptsync quantize` writes it."""
    config, given = blueprint.config, split_headers(checkpoint)
    unserved = _unserved(config, given)
    aliases = _aliases(config, [name for name in given if name not in unserved])
    headers = {name: header for name, header in given.items() if name not in unserved and name not in aliases}
    if stated_quantization(config):
        scheme, in_blocks = _stated_blocks(blueprint, headers)
    elif layers := quantized_layers(headers):
        raise InputError(f"{min(layers)} is quantized, but config.json has no quantization_config. Add the model's.")
    else:
        recipe = recipe_for(blueprint, headers)
        scheme, in_blocks = Scheme(recipe.block, "float", stated_rounding(config)), set(recipe.weights)
        if in_blocks:
            config = config | {"quantization_config": recipe.stated(scheme)}
        if recipe.is_compressed:
            headers, in_blocks = compressed.stored_headers(headers, in_blocks, scheme), set()
    slices, settings = tuple(_slices(blueprint, headers, in_blocks, scheme)), accepting(parsed_settings(config))
    return Layout(slices, aliases, tuple(sorted(unserved)), config=settings, is_stored=True), config


def check_config_suffices(config: dict[str, Any]) -> None:
    """Refuses a config whose format could be told only from quantized weights, for a model that has none."""
    if (stated := stated_quantization(config)) and not _stated_block(stated):
        raise InputError(
            "Its config states a format other than block FP8, and only quantized weights show what tensors that has. "
            "Give the folder or Hub id that holds them."
        )


def _stated_block(stated: dict[str, Any]) -> object:
    return stated.get("weight_block_size") if stated.get("quant_method") == "fp8" else None


def _unserved(config: dict[str, Any], headers: State) -> set[str]:
    """The tensors that no sync reaches, such as those of a drafter's layers, which lie past the model's depth."""
    depth = stated_depth(config)
    return {
        name
        for name, header in headers.items()
        if _UNSERVED.search(name) or not header.numel() or 0 < depth <= (decoder_layer(name) or 0)
    }


def _aliases(config: dict[str, Any], names: list[str]) -> dict[str, str]:
    """The names of a tied head, each with the embedding that it stands for."""
    embeddings = [name for name in names if _EMBEDDING.search(name)]
    heads = [name for name in names if name.endswith("lm_head.weight")]
    if not embeddings or (heads and not _is_tied(config)):
        return {}
    embedding = min(embeddings, key=lambda name: ("embed_tokens" not in name, len(name)))
    return dict.fromkeys(["lm_head.weight", *heads], embedding)


def _is_tied(config: dict[str, Any]) -> bool:
    stated = config.get("tie_word_embeddings", language_part(config).get("tie_word_embeddings"))
    if stated is None:
        with contextlib.suppress(Exception):  # transformers may be absent, or not know the model
            from transformers import CONFIG_MAPPING

            stated = CONFIG_MAPPING[config["model_type"]]().tie_word_embeddings
    return bool(stated)


def _stated_blocks(blueprint: Blueprint, headers: State) -> tuple[Scheme, set[str]]:
    """The scheme that the config states, and the weights that are in block FP8."""
    config = blueprint.config
    stated = stated_quantization(config)
    block, is_ue8m0 = _stated_block(stated), stated.get("scale_fmt") == "ue8m0"
    scheme = Scheme(as_block(block or (128, 128)), "ue8m0" if is_ue8m0 else "float", stated_rounding(config))
    if not block:
        return scheme, set()
    if in_blocks := {name for name in headers if name + SCALE_SUFFIX in headers}:
        return scheme, in_blocks
    return scheme, set(stated_weights(blueprint, headers))


def _fused(blueprint: Blueprint, headers: State, weights: Collection[str]) -> dict[str, tuple[str, ...]]:
    """Which NVFP4 `weights` vLLM fuses. It is asked with their unpacked shapes, since each byte holds two values."""
    shapes = {weight: headers[f"{weight}_packed"].shape for weight in weights}
    plain = {w: torch.empty(rows, 2 * cols, dtype=torch.bfloat16, device="meta") for w, (rows, cols) in shapes.items()}
    return fused_weights(blueprint, plain, weights)


def _slices(blueprint: Blueprint, headers: State, in_blocks: set[str], scheme: Scheme) -> Iterable[Slice]:
    layers = [name.removesuffix("o_proj.weight") for name in headers if name.endswith(".self_attn.o_proj.weight")]
    kv_scales = [layer + scale for layer in layers for scale in _KV_SCALES]
    made = {*kv_scales, *(name + SCALE_SUFFIX for name in in_blocks)}
    formats, calibrated = other_formats(headers, scheme, partial(_fused, blueprint, headers)), input_scales(headers)
    for name, header in headers.items():
        shape = tuple(header.shape)
        if name in in_blocks:
            form = BlockFp8.of(name, scheme).short()
            yield from Slice(name, shape, whole(shape), dtype_name(FP8), "weight", form).stored
        elif name in calibrated:
            yield Slice(name, shape, whole(shape), "float32", "input_scale")
        elif name not in made:
            dtype = torch.float32 if header.dtype in FLOATS and _SERVED_IN_FP32.search(name) else header.dtype
            yield Slice(name, shape, whole(shape), dtype_name(dtype), "weight", formats.get(name))
    yield from (Slice(name, (), (), "float32", "kv_scale") for name in kv_scales)
