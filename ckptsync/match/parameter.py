"""One parameter of the trainer, and how to make of it what the replicas serve."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from ckptsync.errors import UnsupportedError
from ckptsync.match import operators
from ckptsync.match.adapted import Adapted, cast_for_forward
from ckptsync.match.remaking import Remaking
from ckptsync.source.dtensors import is_dtensor
from ckptsync.source.lora import Adapter


class Inputs(NamedTuple):
    """How the replicas' kernel rounds the activations that meet a weight."""

    width: int
    group: int
    ue8m0: bool
    dtype: torch.dtype

    def rounded(self, x: torch.Tensor) -> torch.Tensor:
        return operators.rounded(x, self.group, self.ue8m0, self.dtype)


@dataclass(eq=False)
class MatchedParameter:
    """A parameter that the replicas hold with other values: quantized, cast, or merged with an adapter."""

    name: str
    module: nn.Module
    attribute: str
    shape: tuple[int, ...]
    master: torch.dtype  # in which it is published
    description: str  # for the operators
    rounding: torch.dtype  # the served dtype, or what the format rounds to first
    is_quantized: bool
    transposed: bool  # a stack of [in, out] matrices
    inputs: Inputs | None
    adapted: list[Adapted]  # the peft layers that add to it, in the order in which they are merged
    measured_with: list["MatchedParameter"] = field(
        default_factory=list
    )  # itself among them, if its format has statistics
    shares_statistics: bool = False  # between all the matrices of one expert in those

    @property
    def is_served_as_it_is(self) -> bool:
        """Whether it has the served values already. FSDP may have cast it for this forward pass."""
        dtype = getattr(self.module, self.attribute).dtype
        return not (self.is_quantized or self.adapted) and self.rounding in (dtype, torch.float32)

    def served(self, remaking: Remaking) -> torch.Tensor:
        """The served values, through which gradients reach the parameter."""
        if self.is_served_as_it_is:
            return getattr(self.module, self.attribute)
        weight, adapters = self._read()
        statistics = self._statistics()

        def make(weight: torch.Tensor) -> torch.Tensor:
            result = operators.served(self._merged(weight, adapters), statistics, self.description)
            return result.mT if self.transposed else result

        result = remaking.make(make, weight)
        for layer in self.adapted:
            result = layer.with_gradients(result)
        return result

    def _read(self) -> tuple[torch.Tensor, list[Adapter]]:
        weight = getattr(self.module, self.attribute)
        if is_dtensor(weight) or weight.shape != self.shape:
            raise UnsupportedError(
                f"{self.name} is still divided among the ranks when the forward pass needs it, as under tensor or "
                "expert parallelism, and match takes only whole weights. Under FSDP, keep weights that share a scale, "
                "such as q, k and v, in one unit."
            )
        adapters = [one for layer in self.adapted for one in layer.adapters(self.attribute, weight.dim())]
        if weight.dtype != self.master and (adapters or weight.dtype not in (self.rounding, torch.float32)):
            raise cast_for_forward(self.name, self.master, weight.dtype)
        return weight, adapters

    def _merged(self, weight: torch.Tensor, adapters: list[Adapter]) -> torch.Tensor:
        """The weight with its adapters merged, and each matrix as [out, in]."""
        for one in adapters:
            weight = operators.merged(weight, one.a, one.b, one.scaling, one.transposed, one.rounded)
        return weight.mT if self.transposed else weight

    def _measured(self) -> torch.Tensor:
        """Its own statistics, by expert and by matrix of that expert."""
        weight, adapters = self._read()
        statistics = operators.measured(self._merged(weight.detach(), adapters), self.description)
        return statistics.unflatten(0, (self.shape[0] if len(self.shape) == 3 else 1, -1))

    def _statistics(self) -> torch.Tensor | None:
        """The statistics that each of its matrices is quantized with, if its format has any."""
        if not self.measured_with:
            return None
        own = self._measured()
        if self.shares_statistics:
            others = [other._measured() for other in self.measured_with if other is not self]
            own = functools.reduce(torch.maximum, [one.amax(1, keepdim=True) for one in (own, *others)]).expand_as(own)
        return own.flatten(0, 1)
