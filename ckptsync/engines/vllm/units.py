"""Divides a model into units, the smallest parts that can be reloaded alone."""

import enum
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from ckptsync.engines.vllm import internals
from ckptsync.engines.vllm.kv_scales import is_attention

HOOK = "process_weights_after_loading"

Place = tuple[str, str]  # a module's name, and that of one of its tensors
Forms = dict[Place, torch.Tensor]  # the tensors that a reload writes, in checkpoint form


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def held_by(modules: Iterable[nn.Module]) -> list[torch.Tensor]:
    """Returns the parameters and buffers of these modules and their submodules."""
    return [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]


@dataclass(eq=False)
class Unit:
    """Tensors that are post-processed together. Mostly they are one layer's, but layers that share one are joined."""

    model: nn.Module
    forms: Forms
    layers: list[Any]  # those with a quantization method, in the order in which vLLM runs them

    @property
    def name(self) -> str:
        """The name of the module with the largest tensor."""
        return max(self.forms, key=lambda place: self.forms[place].nbytes)[0]

    @property
    def nbytes(self) -> int:
        return sum(form.nbytes for form in self.forms.values())

    def live(self, place: Place) -> torch.Tensor:
        tensor: torch.Tensor = getattr(self.model.get_submodule(place[0]), place[1])
        return tensor

    def tensors(self) -> list[torch.Tensor]:
        return [*map(self.live, self.forms), *held_by(self.layers)]

    def post_process(self) -> None:
        for layer in self.layers:
            internals.post_process(layer)

    def kind(self) -> Hashable:
        """Returns a key that is equal for units that post-processing treats alike. They must be in checkpoint form."""
        tensors = tuple((name, form.dtype, form.shape, form.stride()) for (_, name), form in self.forms.items())
        return tensors, tuple(_traits(layer, depth=3) for layer in self.layers)


def _traits(thing: Any, depth: int) -> Hashable:
    """Returns an object's class and switches, with those of the methods and kernels that post-process for it."""
    traits: list[Hashable] = [type(thing)]
    for name, value in (vars(thing) | vars(thing).get("_modules", {})).items():
        if isinstance(value, bool | enum.Enum | type) or name == HOOK:
            traits.append((name, value))
        elif depth and hasattr(value, HOOK):
            traits.append((name, _traits(value, depth - 1)))
    return tuple(traits)


def _is_layer(module: nn.Module) -> bool:
    """Whether a module's method post-processes weights. Attention's reads only kv scales, which no patch changes."""
    return isinstance(getattr(module, "quant_method", None), QuantizeMethodBase) and not is_attention(module)


def find_units(model: nn.Module, forms: Forms) -> list[Unit]:
    groups = {storage_of(form): {storage_of(form)} for form in forms.values()}
    holders = []
    for layer in filter(_is_layer, model.modules()):
        if held := [storage for storage in map(storage_of, held_by([layer])) if storage in groups]:
            joined = set().union(*(groups[storage] for storage in held))
            groups |= dict.fromkeys(joined, joined)
            holders.append((layer, held[0]))
    units: dict[int, Unit] = defaultdict(lambda: Unit(model, {}, []))
    for place, form in forms.items():
        units[min(groups[storage_of(form)])].forms[place] = form
    for layer, storage in holders:
        units[min(groups[storage])].layers.append(layer)
    return list(units.values())
