"""What peft has put into a model, read from its layers without importing it."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ckptsync.device.storage import check_memory
from ckptsync.errors import InputError, UnsupportedError
from ckptsync.formats.scheme import FLOATS
from ckptsync.source.lora import Adapter

log = logging.getLogger("ckptsync")

_MERGEABLE = {f"peft.tuners.lora.layer.{name}" for name in ("Linear", "Embedding", "ParamWrapper")}
_FACTOR = re.compile(r"(?<![^.])lora_(?:[ab]|embedding_[ab]|magnitude_vector)(?![^.])", re.IGNORECASE)
_MERGE_FIRST = "Publish copy.deepcopy(model).merge_and_unload(), or the folder that it saves."


class Adapters:
    """The LoRA to merge into each weight of a peft model, and the tensors that are peft's own.

    The paths of `modules` and the keys of `state` are free of torch's wrappers, and each path ends in a dot.
    """

    def __init__(self, modules: Mapping[str, nn.Module], state: Mapping[str, Any], served: Collection[str]) -> None:
        self._modules, self._state = modules, state
        self._hidden: set[str] = set()
        self._originals: set[str] = set()
        self.pending: dict[str, list[Adapter]] = defaultdict(list)
        disabled = []
        families = {cls: peft_bases(cls) for cls in set(map(type, modules.values()))}
        for path, module in modules.items():
            family = families[type(module)]
            if not family or self.hides(path):
                continue
            if "PeftModel" in family and f"{path}prompt_encoder." in modules:
                raise UnsupportedError(
                    f"{path}prompt_encoder is a learned prompt, which no weight can hold. Train with LoRA instead."
                )
            if "ModulesToSaveWrapper" in family and f"{path}original_module.weight" not in served:
                self._choose_copy(path, module)
            if "BaseTunerLayer" in family and f"{path}base_layer.weight" not in served:
                self._read_layer(path, module, own_class(type(module)))
                if module.disable_adapters:
                    disabled.append(path[:-1])
        self._refuse_tied()
        if disabled:
            log.warning(f"Adapters are disabled in {disabled[0]}, so its base weights are published without them.")

    def hides(self, key: str) -> bool:
        """Whether a key belongs to an adapter, or to a copy of a module that is not in use."""
        return bool(self._hidden) and not self._hidden.isdisjoint(_ancestors(key))

    def renamed(self, key: str) -> str:
        """A key without peft's `original_module.`, if that original is the copy in use."""
        if self._originals and not self._originals.isdisjoint(_ancestors(key)):
            return key.replace("original_module.", "")
        return key

    def _choose_copy(self, path: str, wrapper: Any) -> None:
        """Hides all copies of a module in `modules_to_save`, but for the one that the forward pass uses."""
        copies = {name: f"{path}modules_to_save.{name}." for name in wrapper.modules_to_save}
        active = [] if wrapper.disable_adapters else wrapper.active_adapters
        original = f"{path}original_module."
        used = next((copies[name] for name in active if name in copies), original)
        self._hidden |= {original, *copies.values()} - {used}
        if used == original:
            self._originals.add(original)

    def _read_layer(self, path: str, layer: Any, kind: str) -> None:
        if kind not in _MERGEABLE:
            raise UnsupportedError(f"{path[:-1]} is a {kind}, which ckptsync cannot merge exactly. {_MERGE_FIRST}")
        self._hidden |= {f"{path}{child}." for child in layer._modules if child != "base_layer"}
        base = path
        while f"{base}base_layer." in self._modules:  # adapters on two parameters of one module are nested
            base += "base_layer."
        weight = base + getattr(layer, "parameter_name", "weight")
        for name in unmerged(path, layer):
            scaling = layer.scaling[name]
            if kind.endswith("Embedding"):
                keys = f"{path}lora_embedding_A.{name}", f"{path}lora_embedding_B.{name}"
                a, b = map(self._tensor, keys)
                self._add(weight, Adapter(a, b, scaling, transposed=True, rounded=True, names=keys))
                continue
            keys = f"{path}lora_A.{name}.weight", f"{path}lora_B.{name}.weight"
            a, b = map(self._tensor, keys)
            swapped = getattr(layer, "_did_swap_in_out_features", False)
            transposed = not swapped if self._tensor(weight).dim() == 3 else layer.fan_in_fan_out
            self._add(weight, Adapter(a, b, scaling, transposed, rounded=kind.endswith("ParamWrapper"), names=keys))
            bias_key = f"{path}lora_B.{name}.bias"
            if (bias := self._state.get(bias_key)) is not None:
                if f"{base}bias" not in self._state:
                    raise UnsupportedError(
                        f"{path[:-1]} has a LoRA bias, but its base layer has no bias to add it to. "
                        "Train with lora_bias=False."
                    )
                self._add(f"{base}bias", Adapter(None, bias, scaling, names=("", bias_key)))

    def _tensor(self, key: str) -> torch.Tensor:
        if not isinstance(tensor := self._state.get(key), torch.Tensor) or tensor.is_meta:
            raise InputError(f"{key} is needed to merge LoRA, but state_dict() has no values for it. {_MERGE_FIRST}")
        if hasattr(tensor, "ds_numel"):  # its shape would only mislead
            check_memory(key, tensor)
        return tensor

    def _add(self, key: str, adapter: Adapter) -> None:
        base = self._tensor(key)
        if base.dtype not in FLOATS:
            raise UnsupportedError(
                f"{key} is {base.dtype}, and LoRA cannot be merged exactly into a quantized weight. "
                "Load the base model in BF16, FP16 or FP32."
            )
        if not adapter.b.numel() or not adapter.fits(tuple(base.shape)):
            raise InputError(
                f"{key} has shape {list(base.shape)}, which its LoRA factors do not fit, as when each rank holds a "
                "plain part of them. Gather them first, or shard the model with DTensors."
            )
        self.pending[key].append(adapter)

    def _refuse_tied(self) -> None:
        """Refuses an adapter on a tied tensor. The trainer applies it to one use, and merging would change both."""
        if not self.pending:
            return
        used = {key: id(tensor) for key, tensor in self._state.items() if not self.hides(key)}
        uses = Counter(used.values())
        for key in self.pending:
            if uses[used[key]] > 1:
                other = next(other for other, tensor in used.items() if tensor == used[key] and other != key)
                raise UnsupportedError(
                    f"{key} has an adapter and is tied to {other}, so merging would change both. "
                    "Untie them in the trainer and the served model, or leave them out of target_modules."
                )


def unmerged(path: str, layer: Any) -> list[str]:
    """The names of the adapters that the layer's forward pass adds to its base weight."""
    active = [] if layer.disable_adapters else [name for name in layer.active_adapters if name in layer.scaling]
    merged = list(layer.merged_adapters)
    if merged and (layer.disable_adapters or not set(active) <= set(merged)):
        raise InputError(
            f"{path[:-1]} has the adapters {merged} merged but {active} active, so its forward pass and "
            "merge_and_unload() disagree. Call unmerge_adapter() first."
        )
    if merged:
        return []
    for name in active:
        variant = getattr(layer, "lora_variant", {}).get(name)
        if variant or layer.use_dora.get(name):
            raise UnsupportedError(
                f"{path[:-1]} uses {type(variant).__name__ if variant else 'DoRA'}, which ckptsync cannot merge "
                f"exactly. {_MERGE_FIRST}"
            )
    return active


def own_class(cls: type) -> str:
    """The full name of a module's class, or of the class that FSDP2 derived it from."""
    own = cls.__bases__[-1] if cls.__bases__[0].__name__ == "FSDPModule" else cls
    return f"{own.__module__}.{own.__name__}"


def peft_bases(cls: type) -> set[str]:
    return {base.__name__ for base in cls.__mro__ if base.__module__.startswith("peft.")}


def _ancestors(key: str) -> Iterator[str]:
    return (key[: dot.end()] for dot in re.finditer(r"\.", key))


def refuse_factor(name: str) -> None:
    """Refuses a name that the served model lacks, if it is that of a LoRA factor."""
    if _FACTOR.search(name):
        raise UnsupportedError(
            f"{name} is a LoRA factor, and a tensor alone does not tell its scaling or whether it is active. "
            "Publish the peft model itself, not its state dict or its parameters, or merge the adapter first."
        )
