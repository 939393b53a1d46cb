"""Keeps kv-cache scales right across reloads. vLLM holds up to four copies of each, and deletes or replaces some.

An attention layer has the loader's `k_scale` (-1 when unset), the live `_k_scale`, and its twins `_k_scale_float` and
`_k_scale_cpu`; likewise for v, and some of these for q and prob. MLA has no loader's copy.
"""

from typing import Any

import numpy as np
import torch
from torch import nn

from ckptsync.device import SideStream, has_kernels
from ckptsync.device.checksums import DeviceReader
from ckptsync.engines.vllm import backports, internals
from ckptsync.errors import InputError, UnsupportedError
from ckptsync.replica import pointers
from ckptsync.source.names import canonical

SCALES = ("q_scale", "k_scale", "v_scale", "prob_scale")
ZERO_POINTS = ("q_zero_point", "k_zero_point", "v_zero_point")  # compressed-tensors has them; nothing reads them
UNSET = -1.0


def unset_value(layer: nn.Module, attribute: str) -> float:
    """What a copy holds before a checkpoint is loaded."""
    if attribute in ZERO_POINTS:
        return 0.0
    is_compressed_tensors = hasattr(layer, ZERO_POINTS[0])
    starts_at_one = is_compressed_tensors and attribute in backports.scales_that_start_at_one()
    return UNSET if attribute in SCALES and not starts_at_one else 1.0


def is_attention(module: nn.Module) -> bool:
    return hasattr(module, "_k_scale")


def is_kv_scale(module: nn.Module, attribute: str) -> bool:
    return attribute in SCALES and is_attention(module)


def scale_names_to_try(model: nn.Module, names: list[str]) -> list[str]:
    """Returns the names under which vLLM's loaders may take the kv scales that are not among `names`."""
    attention = list(filter(is_attention, model.modules()))
    scales = [scale for scale in SCALES if any(hasattr(layer, scale) for layer in attention)]
    layers = [name.removesuffix(".o_proj.weight") for name in names if name.endswith(".self_attn.o_proj.weight")]
    present = set(map(canonical, names))
    return [f"{layer}.attn.{scale}" for layer in layers for scale in scales if f"{layer}.{scale}" not in present]


def _uses_scales(attention: Any) -> bool:
    return bool(attention.kv_cache_dtype.startswith(("fp8", "nvfp4")))


def _fills(tensor: torch.Tensor, memory: torch.Tensor) -> bool:
    return tensor.is_contiguous() and (tensor.data_ptr(), tensor.nbytes) == (memory.data_ptr(), memory.nbytes)


class KvScales:
    def __init__(self, model: nn.Module, config: Any) -> None:
        self._config = config
        self._layers = {name: module for name, module in model.named_modules() if is_attention(module)}
        copies = {form.format(scale) for scale in SCALES for form in ("{}", "_{}", "_{}_cpu")} | set(ZERO_POINTS)
        found = (held for layer in self._layers.values() for held in pointers.survey(layer).values())
        self._held = [held for held in found if held.attribute in copies]
        on_device = [held.memory for held in self._held if has_kernels(held.memory.device)]
        starts, sizes = np.array([(t.data_ptr(), t.nbytes) for t in on_device], np.int64).reshape(-1, 2).T
        self._reader = DeviceReader(starts, sizes, SideStream(on_device[0].device)) if on_device else None
        self._spans = np.arange(len(on_device))

    def bring_back_deleted(self) -> None:
        """Puts deleted copies back at their old addresses, or vLLM would silently skip the layer."""
        for held in self._held:
            if getattr(held.module, held.attribute, None) is None:
                held.put_back()

    def state(self) -> list[Any]:
        """Returns which copies exist and what they hold, for comparison with an earlier call.

        It runs beside forward passes, so the copies on a GPU are summed in one launch, which allocates nothing there.
        """
        values: list[Any] = []
        for held in self._held:
            tensor = getattr(held.module, held.attribute, None)
            if tensor is None:
                values.append(None)
            elif has_kernels(held.memory.device) and _fills(tensor, held.memory):
                values.append(tensor.dtype)
            else:
                values.append(tensor.tolist())
        return [
            values,
            self._reader.read(self._spans)().tolist() if self._reader else [],
            [getattr(layer, f"_{scale}_float", None) for layer in self._layers.values() for scale in SCALES],
        ]

    def reset(self) -> None:
        """Resets all copies as before a cold start's load, since post-processing sets only those that it uses."""
        self.bring_back_deleted()
        for held in self._held:
            held.memory.fill_(unset_value(held.module, held.attribute))
        for layer in self._layers.values():
            for scale in SCALES:
                setattr(layer, f"_{scale}_float", 1.0)

    def settle(self) -> None:
        """Undoes post-processing's swaps of tensors: new CPU twins, and new objects on the old memory."""
        for held in self._held:
            new = getattr(held.module, held.attribute, None)
            if new is None or new is held.tensor:
                continue
            if held.attribute.endswith("_cpu") or new.is_set_to(held.memory):
                held.memory.copy_(new)
                held.put_back()
        for layer in self._layers.values():
            internals.forget_cached_kv_scales(layer)

    def are_fixed(self) -> bool:
        """Whether `review` would refuse a change in any layer."""
        layers = filter(_uses_scales, self._layers.values())
        return any(internals.graph_holds_kv_scales(self._config, attention) for attention in layers)

    def review(self, staged: dict[tuple[str, str], tuple[str, torch.Tensor]], changed: set[str]) -> bool:
        """Refuses scales that cannot be committed. Returns whether the change makes the cache in use wrong.

        `staged` maps (layer, scale) to (name, value), and `changed` has the names of those that differ from the live
        ones.
        """
        misread = False
        for (layer, scale), (name, value) in staged.items():
            _, k_scale = staged.get((layer, "k_scale"), (None, UNSET))
            if scale == "v_scale" and value > 0 and k_scale < 0:
                raise InputError(f"{name} is set, but its k_scale is not. Send both.")
            attention = self._layers[layer]
            if name in changed and _uses_scales(attention):
                if internals.graph_holds_kv_scales(self._config, attention):
                    raise UnsupportedError(
                        f"{name} would change, but a captured CUDA graph holds the old value. Start the engine from a "
                        "checkpoint with these scales, or with cudagraph_mode PIECEWISE."
                    )
                misread = True
        return misread
