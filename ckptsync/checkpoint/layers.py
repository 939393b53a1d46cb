"""Which tensors of a quantized checkpoint stand for one weight, going by their names and dtypes."""

from collections import defaultdict
from collections.abc import Mapping

import torch

_GPTQ = ("qweight", "qzeros", "scales", "g_idx")  # AWQ's too
_INPUT_SCALES = ("input_scale", "input_global_scale", "activation_scale")


def is_input_scale(name: str) -> bool:
    """Whether a name is that of a static activation scale, which comes from calibration and not from a weight."""
    return name.endswith(_INPUT_SCALES)


def input_scales(tensors: Mapping[str, torch.Tensor]) -> set[str]:
    """The static activation scales of quantized layers. In any other layer, such a name is an ordinary parameter."""
    if not (names := set(filter(is_input_scale, tensors))):
        return names
    modules = {weight.rpartition(".")[0] for weight in quantized_layers(tensors)}
    return {name for name in names if name.rpartition(".")[0] in modules}


def is_unquantized(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def quantized_layers(tensors: Mapping[str, torch.Tensor]) -> dict[str, tuple[str, ...]]:
    """The tensors of each quantized weight, by its unquantized name: the values first, then scales and the like."""
    modules = defaultdict(list)
    for name in tensors:
        leaf = name.rpartition(".")[2]
        modules[name.removesuffix(leaf)].append(leaf)
    layers = {}
    for prefix, leaves in modules.items():
        for leaf in leaves:
            if is_unquantized(tensors[prefix + leaf].dtype) or "scale" in leaf:
                continue
            if leaf == _GPTQ[0]:
                weight, others = "weight", [other for other in leaves if other in _GPTQ[1:]]
            else:
                weight = leaf.removesuffix("_packed").removesuffix("_blocks")
                others = [other for other in leaves if other != leaf and other.startswith(f"{weight}_")]
                others = [other for other in others if not (other.endswith("bias") or is_input_scale(other))]
            if any("scale" in other for other in others):
                layers[prefix + weight] = tuple(prefix + own for own in (leaf, *sorted(others)))
    return layers
