"""Configs and tensors in the layout of compressed-tensors: grouped formats, and block FP8 for loaders that need it."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from ckptsync.checkpoint.layers import quantized_layers
from ckptsync.checkpoint.names import Patterns
from ckptsync.formats.base import Format
from ckptsync.formats.checks import is_finite, refuse_non_finite
from ckptsync.formats.choices import GROUPED
from ckptsync.formats.grouped import Grouped
from ckptsync.formats.scaled_fp8 import ScaledFp8, Scaling
from ckptsync.formats.scheme import FP8, Rounding, Scheme

SCALE_SUFFIX = "_scale"
NOTE = (
    "the FP8 layers are in the format of compressed-tensors, since vLLM's loader for this architecture takes no other "
    "block scales. A publisher is slower to quantize those: --format bf16 syncs faster, and serves slower."
)
_PACKINGS = {
    "mxfp8": "mxfp8-quantized",
    "int4": "pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
}


def _config(packing: str, weights: object, activations: object, unconverted: Iterable[str]) -> dict[str, Any]:
    # vLLM looks a layer's experts up one by one, so a name that stands for all of them becomes a pattern.
    ignored = (rf"re:{re.escape(name)}\." if name.endswith(".experts") else name for name in sorted(unconverted))
    return {
        "quant_method": "compressed-tensors",
        "format": packing,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": activations}},
        "ignore": list(ignored),
    }


def quantization_config(unconverted: Iterable[str], block: tuple[int, int]) -> dict[str, Any]:
    """The `quantization_config` for block FP8."""
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    weights = fp8 | {"strategy": "block", "block_structure": list(block), "dynamic": False}
    activations = fp8 | {"strategy": "group", "group_size": block[1], "dynamic": True}
    return _config("float-quantized", weights, activations, unconverted)


def grouped_config(unconverted: Iterable[str], form: Grouped) -> dict[str, Any]:
    """The `quantization_config` for a grouped format. It asks for no activation scales that need calibrating."""
    weights = {
        "num_bits": 8 if form.name == "mxfp8" else 4,
        "type": "int" if form.name == "int4" else "float",
        "symmetric": True,
        "strategy": "tensor_group" if form.name == "nvfp4" else "group",
        "group_size": form.group,
        "dynamic": False,
    }
    if form.name != "int4":
        weights["scale_dtype"] = str(form.scale_dtype)
    activations = weights | {"dynamic": True} if form.name == "mxfp8" else None
    return _config(_PACKINGS[form.name], weights, activations, unconverted)


def stated_forms(stated: Any, headers: Mapping[str, torch.Tensor], rounding: Rounding) -> dict[str, Format]:
    """The format of each weight of an unquantized checkpoint, if its config states a single grouped format."""
    groups = list((stated.get("config_groups") or {}).values()) if isinstance(stated, dict) else []
    if len(groups) != 1:
        return {}
    kind = next((GROUPED[name] for name, packing in _PACKINGS.items() if packing == stated.get("format")), None)
    weights = groups[0].get("weights") or {}
    if not (kind and weights.get("group_size") in kind.groups) or quantized_layers(headers):
        return {}
    listed = Patterns(stated.get("ignore") or ())
    matrices = (name for name, header in headers.items() if header.dim() == 2 and name.endswith(".weight"))
    own = (name for name in matrices if name.removesuffix(".weight") not in listed)
    return {name: kind.of(name, weights["group_size"], rounding) for name in own}


def grouped_headers(headers: Mapping[str, torch.Tensor], forms: Mapping[str, Format]) -> dict[str, torch.Tensor]:
    """A checkpoint's tensors on the meta device, once each weight in `forms` is in its grouped format."""
    stored: dict[str, torch.Tensor] = {}
    for name, header in headers.items():
        form = forms.get(name)
        stored |= form.headers(tuple(header.shape)) if isinstance(form, Grouped) else {name: header}
    return stored


def stored_headers(
    headers: Mapping[str, torch.Tensor], weights: Collection[str], scheme: Scheme
) -> dict[str, torch.Tensor]:
    """A checkpoint's tensors on the meta device, once `weights` are in block FP8."""
    stored, rounded = dict(headers), getattr(torch, scheme.rounding)
    for name, header in headers.items():
        if name in weights:
            stored[name] = torch.empty_like(header, dtype=FP8)
            stored[name + SCALE_SUFFIX] = torch.empty(scheme.grid(header.shape), dtype=rounded, device="meta")
    return stored


def block_form(name: str, scheme: Scheme) -> ScaledFp8:
    return ScaledFp8(
        name, (name, name + SCALE_SUFFIX), (), Scaling(scheme.block, scheme.rounding, "compressed-tensors")
    )


def measure(form: Format, weight: torch.Tensor) -> torch.Tensor | None:
    """The statistics of a whole weight, if its format has any. It refuses values that are not finite."""
    if (statistics := form.statistics(weight.shape)) is not None:
        form.measure(statistics, weight, (0, 0))
        if not is_finite(statistics):
            refuse_non_finite(form.weight, weight, form.rounded_to)
    return statistics


def quantize(form: Format, weight: torch.Tensor, statistics: torch.Tensor | None) -> dict[str, torch.Tensor]:
    """Quantizes a whole weight into the tensors of `form`, as a publisher does."""
    if (tensors := form.encode(weight, (0, 0), statistics)) is None:
        refuse_non_finite(form.weight, weight, form.rounded_to)
    made = dict(zip(form.tensors, tensors or (), strict=False))
    for name in form.tensors[len(made) :]:
        assert statistics is not None
        found = form.from_statistics(name, statistics)
        made[name] = found.to(form.rounded_to) if isinstance(form, ScaledFp8) else found
    return made
