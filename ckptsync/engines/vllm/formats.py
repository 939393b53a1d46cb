"""Which format each live layer wants."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from ckptsync.checkpoint import compressed
from ckptsync.checkpoint.layers import is_unquantized, quantized_layers
from ckptsync.engines.vllm import alignment, internals
from ckptsync.errors import UnsupportedError
from ckptsync.formats.base import Format
from ckptsync.formats.checks import is_power_of_two
from ckptsync.formats.choices import joined, recognize
from ckptsync.formats.scaled_fp8 import PER_CHANNEL, PER_TENSOR, Method, ScaledFp8, Scaling
from ckptsync.formats.scheme import FP8, SCALE_SUFFIX, Scheme, rounding_for

Headers = dict[str, torch.Tensor]  # on the meta device


def meta_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def is_block_fp8(config: Any) -> bool:
    """Whether the engine's quantized layers, if it has any, are in `BlockFp8`."""
    quant = config.quant_config
    return quant is None or (quant.get_name() == "fp8" and bool(quant.weight_block_size))


def are_powers_of_two(scales: torch.Tensor) -> bool:
    return not scales.is_floating_point() or is_power_of_two(scales)  # DeepGEMM packs four exponents into an int32


def live_schemes(model: nn.Module, config: Any) -> dict[str, Scheme]:
    """Returns the scheme of each block-FP8 module, by name. Call it while the model is in kernel form.

    A kernel that has left only powers of two as scales either requantizes to UE8M0 or was given a UE8M0 checkpoint.
    Both want UE8M0 from the trainer, because quantizing twice would add to the error.
    """
    if not is_block_fp8(config):
        return {}
    by_kernel: dict[object, dict[str, bool]] = defaultdict(dict)
    for name, module in model.named_modules():
        scales = [p for key, p in module.named_parameters(recurse=False) if key.endswith(SCALE_SUFFIX)]
        if scales:
            method = getattr(module, "quant_method", None)
            kernel = type(getattr(method, "fp8_linear", None)), getattr(method, "experts_cls", None)
            by_kernel[kernel][name] = all(map(are_powers_of_two, scales))

    stated = getattr(config.model_config.hf_config, "quantization_config", None) or {}
    schemes = {}
    for layers in by_kernel.values():  # a kernel's layers decide together: one small layer could match by chance
        ue8m0 = stated.get("scale_fmt") == "ue8m0" or all(layers.values())
        if internals.is_online(config):  # vLLM quantizes to float scales, whatever the kernel then does
            ue8m0 = False
        block = tuple(config.quant_config.weight_block_size)
        scheme = Scheme(block, "ue8m0" if ue8m0 else "float", rounding_for(config.model_config.dtype))
        schemes.update(dict.fromkeys(layers, scheme))
    return schemes


def check_online_blocks(model: nn.Module, schemes: dict[str, Scheme]) -> None:
    """Raises if a shard cuts a block, since vLLM's online method starts its blocks anew in each shard."""
    for name, scheme in schemes.items():
        layer = model.get_submodule(name)
        if internals.pads_shards(layer) or internals.live_block(layer, scheme.block) != scheme.block:
            raise UnsupportedError(
                f"The shards of {name} cut 128x128 blocks, so ckptsync cannot match fp8_per_block. Keep experts whole "
                "with --enable-expert-parallel, or leave --quantization out to get block FP8."
            )


def _live_block(model: nn.Module, entry: Any) -> tuple[int, int] | None:
    """Returns what one scale covers, or None unless this plan entry is a matrix held in FP8 under float scales."""
    if len(entry.shape) != 2 or len({(write.module, write.tensor) for write in entry.writes or ()}) != 1:
        return None
    layer, name = model.get_submodule(entry.writes[0].module), entry.writes[0].tensor
    values, scales = getattr(layer, name), getattr(layer, f"{name}_scale", None)
    if values.dtype != FP8 or scales is None or scales.dtype != torch.float32:
        return None
    if block := getattr(layer, "weight_block_size", None):
        return block[0], block[1]
    if scales.numel() == values.shape[:-1].numel():
        return PER_CHANNEL
    return PER_TENSOR if scales.dim() < values.dim() else None


def as_served(config: Any, checkpoint: Headers) -> Headers:
    """Returns the headers that an unquantized checkpoint has in the config's grouped format, if it states one."""
    stated = getattr(config.model_config.hf_config, "quantization_config", None)
    forms = compressed.stated_forms(stated, checkpoint, rounding_for(config.model_config.dtype))
    return compressed.grouped_headers(checkpoint, forms)


def absent_scales(model: nn.Module, checkpoint: Headers, plan: Any) -> Headers:
    """Returns headers for the scales of weights that are FP8 in the engine but not in the checkpoint."""
    headers = {}
    for name, entry in plan.entries.items():
        if is_unquantized(checkpoint[name].dtype) and (block := _live_block(model, entry)):
            shape = () if block == PER_TENSOR else Scheme(block).grid(entry.shape)
            headers[f"{name}_scale"] = meta_tensor(shape, torch.float32)
    return headers


def live_formats(model: nn.Module, config: Any, headers: Headers, plan: Any) -> dict[str, Format]:
    """Returns the format of each quantized tensor of this worker, unless the engine is in block FP8.

    Call it while the model is in checkpoint form.
    """
    if is_block_fp8(config):
        return {}
    entries, rounding = plan.entries, rounding_for(config.model_config.dtype)
    method: Method = "compressed-tensors" if config.quant_config.get_name() == "compressed-tensors" else "plain"
    if internals.is_online(config):
        method = "online"
    layers = {}
    for weight, names in quantized_layers(headers).items():
        if loaded := tuple(name for name in names if entries[name].writes != ()):
            layers[weight] = loaded
    scalings = {}
    for weight, names in layers.items():
        is_weight_and_scale = len(names) == 2 and names[0] == weight
        if is_weight_and_scale and (block := _live_block(model, entries[weight])):
            scaling, scales = Scaling(block, rounding, method), entries[names[1]]
            fits = math.prod(scales.shape) == math.prod(scaling.grid(entries[weight].shape))
            own_scale = f"{entries[weight].writes[0].tensor}_scale"
            if fits and {write.tensor for write in scales.writes or ()} == {own_scale}:
                scalings[weight] = scaling
    in_blocks = {name: s.block for name, s in scalings.items() if s.block not in (PER_CHANNEL, PER_TENSOR)}
    alignment.check_blocks(model, {name: (entries[name], Scheme(block)) for name, block in in_blocks.items()})

    # Online, vLLM quantizes q, k and v, or gate and up, as one matrix.
    fused = alignment.fused(model, {weight: entries[weight] for weight in scalings if method == "online"})
    forms: dict[str, Format] = {}
    for weight, names in layers.items():
        grouped = recognize(weight, names, headers, rounding)
        if weight in scalings:
            forms[weight] = ScaledFp8(weight, names, fused.get(weight, ()), scalings[weight])
        elif grouped and alignment.follows_groups(grouped, *(entries[name] for name in grouped.tensors[:2])):
            forms[weight] = grouped
        else:
            forms[weight] = Format(weight, names)
    forms = joined(forms, lambda weights: alignment.fused(model, {w: entries[layers[w][0]] for w in weights}))
    return {name: form for form in forms.values() for name in form.tensors}
