"""Which FP8 format each live layer wants."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from ckptsync.quant.scheme import SCALE_SUFFIX, Scheme, rounding_for


def _powers_of_two(scales: torch.Tensor) -> bool:
    if not scales.is_floating_point():  # DeepGEMM packs four exponents into an int32
        return True
    return not (scales.float().contiguous().view(torch.int32) & 0x7FFFFF).any()


def live_schemes(model: nn.Module, config: Any) -> dict[str, Scheme]:
    """By module name. Call it while the model is in its kernels' layout.

    A kernel that has left only powers of two as scales either requantizes to UE8M0 or was given a UE8M0
    checkpoint. Both want UE8M0 from the trainer: quantizing twice would add to the error.
    """
    by_kernel: dict[object, dict[str, bool]] = defaultdict(dict)
    for name, module in model.named_modules():
        scales = [p for key, p in module.named_parameters(recurse=False) if key.endswith(SCALE_SUFFIX)]
        if scales:
            method = getattr(module, "quant_method", None)
            kernel = type(getattr(method, "fp8_linear", None)), getattr(method, "experts_cls", None)
            by_kernel[kernel][name] = all(map(_powers_of_two, scales))

    stated = getattr(config.model_config.hf_config, "quantization_config", None) or {}
    schemes = {}
    for layers in by_kernel.values():  # a kernel's layers decide together: one small layer could match by chance
        ue8m0 = stated.get("scale_fmt") == "ue8m0" or all(layers.values())
        block = tuple(config.quant_config.weight_block_size)
        scheme = Scheme(block, "ue8m0" if ue8m0 else "float", rounding_for(config.model_config.dtype))
        schemes.update(dict.fromkeys(layers, scheme))
    return schemes
