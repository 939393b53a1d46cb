"""The handle that `Publisher.match` returns."""

import functools
import itertools
import weakref
from collections import defaultdict
from typing import Self

import torch
from torch import nn

from ckptsync.errors import InputError, UnsupportedError
from ckptsync.match import forwards
from ckptsync.match.parameter import MatchedParameter

_numbers = itertools.count()


class Match:
    """Makes a model compute with the served weights, until `undo()` or the end of a `with` block.

    `quantized` names the weights that go through a format, and `rounded_inputs` those whose inputs are rounded too.
    """

    def __init__(self, parameters: list[MatchedParameter]) -> None:
        self.quantized = tuple(parameter.name for parameter in parameters if parameter.is_quantized)
        self.rounded_inputs = tuple(parameter.name for parameter in parameters if parameter.inputs)
        number, by_module = next(_numbers), defaultdict[nn.Module, list[MatchedParameter]](list)
        for parameter in parameters:
            by_module[parameter.module].append(parameter)
        served = [forwards.forward_for(module, own, number) for module, own in by_module.items()]
        adapted = dict.fromkeys(layer for parameter in parameters for layer in parameter.adapted)
        self._forwards: list[forwards.Forward] = [*served, *map(forwards.AdaptedForward, adapted)]
        for forward in self._forwards:
            forward.install()
        self._hooks = []
        for forward in served:
            for parameter in forward.parameters:
                weight = getattr(parameter.module, parameter.attribute)
                if parameter.is_quantized and weight.requires_grad:
                    check = functools.partial(_check_called, weakref.ref(forward), parameter.name)
                    self._hooks.append(weight.register_post_accumulate_grad_hook(check))

    def undo(self) -> None:
        """The model computes with its own weights again."""
        while self._forwards:
            self._forwards.pop().remove()
        while self._hooks:
            self._hooks.pop().remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.undo()


def check_matchable(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"match takes the trainer's nn.Module, not {type(model).__name__}.")
    for path, module in model.named_modules():
        forward = forwards.forward_of(module)
        if forward and forward.is_on:
            raise InputError(f"{path or 'The model'} is matched already. Call undo() on that match first.")


def _check_called(reference: "weakref.ref[forwards.ServedForward]", name: str, _: torch.Tensor) -> None:
    """Refuses the gradient of a weight that was used without its module's `forward`, and so unquantized.

    The reference is weak because the garbage collector does not follow a tensor's hooks.
    """
    forward = reference()
    if forward and not forward.may_have_trained:
        raise UnsupportedError(
            f"{name} got a gradient although its module was never called, so the forward pass used the "
            "unquantized weight. Turn off the fused kernel that reads it directly, or serve it unquantized with keep=."
        )
