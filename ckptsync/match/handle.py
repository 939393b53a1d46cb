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
from ckptsync.match.target import Target

_numbers = itertools.count()


class Match:
    """While it lasts, a model computes with the served weights. It may be used as a context."""

    def __init__(self, targets: list[Target]) -> None:
        self.quantized = tuple(target.name for target in targets if target.is_quantized)
        self.rounded_inputs = tuple(target.name for target in targets if target.inputs)
        number, by_module = next(_numbers), defaultdict[nn.Module, list[Target]](list)
        for target in targets:
            by_module[target.module].append(target)
        served = [forwards.forward_for(module, own, number) for module, own in by_module.items()]
        adapted = dict.fromkeys(layer for target in targets for layer in target.adapted)
        self._forwards: list[forwards.Forward] = [*served, *map(forwards.AdaptedForward, adapted)]
        for forward in self._forwards:
            forward.install()
        self._hooks = [
            weight.register_post_accumulate_grad_hook(
                functools.partial(_check_called, weakref.ref(forward), target.name)
            )
            for forward in served
            for target in forward.targets
            if target.is_quantized and (weight := getattr(target.module, target.attribute)).requires_grad
        ]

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
        if (forward := forwards.forward_of(module)) and forward.is_on:
            raise InputError(f"{path or 'The model'} is matched already. Call undo() on that match first.")


def _check_called(reference: "weakref.ref[forwards.ServedForward]", name: str, _: torch.Tensor) -> None:
    """The reference is weak because the garbage collector does not follow a tensor's hooks."""
    forward = reference()
    if forward and not forward.may_have_trained:
        raise UnsupportedError(
            f"{name} got a gradient although its module was never called, so the forward pass used the "
            "unquantized weight. Turn off the fused kernel that reads it directly, or serve it unquantized with keep=."
        )
