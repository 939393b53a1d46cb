"""peft's LoRA layers, where the replicas serve the merged weight."""

from typing import Any

import torch

from ckptsync.errors import UnsupportedError
from ckptsync.source import dtensors
from ckptsync.source.adapters import own_class, unmerged
from ckptsync.source.lora import Adapter


class Adapted:
    """One LoRA layer. It is read at each forward pass, since adapters may be switched, scaled or merged."""

    def __init__(self, path: str, layer: Any) -> None:
        self.path, self.layer, self.kind = path, layer, own_class(type(layer)).rpartition(".")[2]
        self._dtypes = {name: self._factors(name)[1].dtype for name in layer.scaling}
        for name, dropout in layer.lora_dropout.items():
            if getattr(dropout, "p", 0) and name in layer.active_adapters and self.kind == "Linear":
                raise UnsupportedError(
                    f"{path[:-1]} has dropout in its adapter, which a merged weight cannot have. Set lora_dropout=0."
                )

    @property
    def attributes(self) -> tuple[str, ...]:
        """The base layer's parameters that it may add to."""
        if self.kind == "ParamWrapper":
            return (self.layer.parameter_name,)
        return ("weight", "bias") if any(self.layer.lora_bias.values()) else ("weight",)

    def _factors(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        layer = self.layer
        if self.kind == "Embedding":
            return layer.lora_embedding_A[name], layer.lora_embedding_B[name]
        return layer.lora_A[name].weight, layer.lora_B[name].weight

    def adapters(self, attribute: str, dimensions: int) -> list[Adapter]:
        """What `publish` would add to that parameter now."""
        layer, found = self.layer, []
        for name in unmerged(self.path, layer):
            (a, b), scaling = self._factors(name), float(layer.scaling[name])
            if b.dtype != self._dtypes.get(name, b.dtype):
                raise cast_for_forward(f"The adapter of {self.path[:-1]}", self._dtypes[name], b.dtype)
            if attribute == "bias" and self.kind == "Linear":
                if layer.lora_B[name].bias is not None:
                    found.append(Adapter(None, _whole(layer.lora_B[name].bias), scaling))
                continue
            transposed = self.kind == "Embedding" or layer.fan_in_fan_out
            if dimensions == 3:
                transposed = not getattr(layer, "_did_swap_in_out_features", False)
            found.append(Adapter(_whole(a), _whole(b), scaling, transposed, rounded=self.kind != "Linear"))
        return found

    def with_gradients(self, weight: torch.Tensor) -> torch.Tensor:
        """The same values, on a path by which the factors get their gradients. `forward` does that for a Linear."""
        if self.kind != "Linear" and torch.is_grad_enabled():
            for name in unmerged(self.path, self.layer):
                weight = _plus_zero(weight, self.layer.get_delta_weight(name))
        return weight

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Runs the base layer, which computes with the adapters merged, and lets the factors get their gradients."""
        layer = self.layer
        if kwargs.pop("adapter_names", None) is not None:
            raise UnsupportedError(f"{self.path[:-1]} was given adapter_names, but replicas serve one merged weight.")
        result = layer.base_layer(x, *args, **kwargs)
        if self.kind == "Linear" and torch.is_grad_enabled():  # far cheaper than the gradient of the whole weight
            for name in unmerged(self.path, layer):
                down = layer.lora_A[name]
                added = layer.lora_B[name](down(x.detach().to(down.weight.dtype))) * layer.scaling[name]
                result = _plus_zero(result, added)
        return result


def _whole(factor: torch.Tensor) -> torch.Tensor:
    """The factor, gathered: FSDP may keep each as a unit of its own."""
    return dtensors.gathered(factor.detach())


def _plus_zero(value: torch.Tensor, term: torch.Tensor) -> torch.Tensor:
    """`value`, with the gradient of `value + term`."""
    return value + (term - term.detach()).to(value.dtype)


def cast_for_forward(what: str, master: torch.dtype, seen: torch.dtype) -> UnsupportedError:
    """The error for a tensor that reaches the forward pass in another dtype than `publish` sees."""
    return UnsupportedError(
        f"{what} is published from {master} but reaches the forward pass in {seen}, so it would round otherwise than "
        "the served weight. Keep it in the dtype that the forward pass uses, or use autocast. If you converted the "
        "model after match(), undo that match and call it again."
    )
