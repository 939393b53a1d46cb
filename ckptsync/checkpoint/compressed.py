"""Block FP8 as compressed-tensors states it: for a model whose loader takes block scales under no other name."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from ckptsync.formats.checks import is_finite, refuse_non_finite
from ckptsync.formats.scaled_fp8 import ScaledFp8, Scaling
from ckptsync.formats.scheme import FP8, Scheme

SCALE_SUFFIX = "_scale"
NOTE = (
    "the FP8 layers are in the format of compressed-tensors, since vLLM's loader for this architecture takes no other "
    "block scales. A publisher is slower to quantize those: --format bf16 syncs faster, and serves slower."
)


def quantization_config(unconverted: Iterable[str], block: tuple[int, int]) -> dict[str, Any]:
    """The entry of config.json."""
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": "block", "block_structure": list(block), "dynamic": False},
        "input_activations": fp8 | {"strategy": "group", "group_size": block[1], "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": sorted(unconverted),
    }


def stored_headers(
    headers: Mapping[str, torch.Tensor], weights: Collection[str], scheme: Scheme
) -> dict[str, torch.Tensor]:
    """A checkpoint's tensors on the meta device, once `weights` are quantized."""
    stored, rounded = dict(headers), getattr(torch, scheme.rounding)
    for name in (name for name in headers if name in weights):
        stored[name] = torch.empty_like(headers[name], dtype=FP8)
        stored[name + SCALE_SUFFIX] = torch.empty(scheme.grid(headers[name].shape), dtype=rounded, device="meta")
    return stored


def quantize(name: str, weight: torch.Tensor, scheme: Scheme) -> dict[str, torch.Tensor]:
    """The values and the scales, as a publisher makes them for such an engine."""
    names = name, name + SCALE_SUFFIX
    form = ScaledFp8(name, names, scaling=Scaling(scheme.block, scheme.rounding, "compressed-tensors"))
    peaks = form.statistics(weight.shape)
    form.measure(peaks, weight, (0, 0))
    if not is_finite(peaks):
        refuse_non_finite(name, weight, form.rounded_to)
    [values] = form.encode(weight, (0, 0), peaks)
    return {name: values, names[1]: form.from_statistics(names[1], peaks).to(form.rounded_to)}
