"""What stands in for the `forward` of a matched module."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from ckptsync.errors import UnsupportedError
from ckptsync.match import operators
from ckptsync.match.adapted import Adapted
from ckptsync.match.parameter import Inputs, MatchedParameter
from ckptsync.match.remaking import Remaking

_PRODUCTS = ("linear", "mm", "bmm", "matmul", "__matmul__", "_grouped_mm", "grouped_mm", "grouped_mm_fallback")

_compiled: set[int] = set()  # the matches of which torch.compile has traced some module


@torch.compiler.assume_constant_result  # so it runs while tracing, and is no part of the graph
def _note_compiling(match: int) -> None:
    _compiled.add(match)


class Forward:
    """Replaces one module's `forward`, as an attribute that hides the method. It never touches the parameters."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.before, self.is_on = module, vars(module).get("forward"), True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.matched(*args, **kwargs) if self.is_on else self.plain(*args, **kwargs)

    def plain(self, *args: Any, **kwargs: Any) -> Any:
        if self.before is not None:
            return self.before(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def matched(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def install(self) -> None:
        vars(self.module)["forward"] = types.MethodType(_caller(type(self.module).forward), self)

    def remove(self) -> None:
        self.is_on = False  # something else may have wrapped it since
        if forward_of(self.module) is self:
            del vars(self.module)["forward"]
            if self.before is not None:
                vars(self.module)["forward"] = self.before

    def __reduce__(self) -> tuple[Any, ...]:
        """Gives a copy of the model the plain `forward`, since no handle could undo its match."""
        return functools.partial, (self.before,) if self.before else (type(self.module).forward, self.module)


@functools.cache
def _caller(method: Callable[..., Any]) -> Callable[..., Any]:
    """The function behind the new `forward`. It is one for each class, so that layers share their compiled code."""

    def __call__(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:  # pickle finds it by this name
        return forward(*args, **kwargs)

    return functools.update_wrapper(__call__, method, assigned=(), updated=())  # for its signature


def forward_of(module: nn.Module) -> Forward | None:
    forward = getattr(vars(module).get("forward"), "__self__", None)
    return forward if isinstance(forward, Forward) else None


class AdaptedForward(Forward):
    """Runs a LoRA layer whose base computes with the merged weight."""

    def __init__(self, adapted: Adapted) -> None:
        super().__init__(adapted.layer)
        self._adapted = adapted

    def matched(self, *args: Any, **kwargs: Any) -> Any:
        return self._adapted.forward(*args, **kwargs)


class ServedForward(Forward):
    """Runs any module with the served values in place of its own parameters."""

    def __init__(self, module: nn.Module, parameters: list[MatchedParameter], match: int) -> None:
        super().__init__(module)
        self.parameters, self._has_trained, self._match = parameters, False, match
        self.inputs = list(dict.fromkeys(parameter.inputs for parameter in parameters if parameter.inputs))

    @property
    def may_have_trained(self) -> bool:
        """Whether it has run with gradients. Compiled code leaves no trace of that."""
        return self._has_trained or self._match in _compiled

    def matched(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            _note_compiling(self._match)
        elif torch.is_grad_enabled():
            self._has_trained = True
        if all(parameter.is_served_as_it_is for parameter in self.parameters):
            return self.plain(*args, **kwargs)
        with Remaking() as remaking:
            return self.compute(remaking, *args, **kwargs)

    def served(self, remaking: Remaking) -> dict[str, torch.Tensor]:
        return {parameter.attribute: parameter.served(remaking) for parameter in self.parameters}

    def compute(self, remaking: Remaking, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and self.before is None:
            return _on_a_twin(self.module, self.served(remaking), args, kwargs)
        with _hiding(self.module, self.served(remaking)):
            return self.plain(*args, **kwargs)


@contextlib.contextmanager
def _hiding(module: nn.Module, served: dict[str, torch.Tensor]) -> Iterator[None]:
    """Hides parameters behind attributes of the same names, which Python finds first."""
    attributes = module.__dict__
    hidden = {name: attributes[name] for name in served if name in attributes}
    attributes.update(served)
    try:
        yield
    finally:
        for name in served:
            del attributes[name]
        attributes.update(hidden)


def _on_a_twin(module: nn.Module, served: dict[str, torch.Tensor], args: Any, kwargs: Any) -> Any:
    """Runs a shallow copy of the module that has the served values.

    Within a checkpoint, torch.compile allows no change to the module itself, even one that is taken back.
    """
    before, twin = module.__dict__, object.__new__(type(module))
    for name, value in (*before.items(), *served.items()):
        object.__setattr__(twin, name, value)
    result = type(twin).forward(twin, *args, **kwargs)
    for name, value in twin.__dict__.items():
        if name not in served and (name not in before or before[name] is not value):
            setattr(module, name, value)
    return result


class ProductsForward(ServedForward):
    """Runs a module such as stacked experts, and rounds the inputs of each product with its weights."""

    def __init__(self, module: nn.Module, parameters: list[MatchedParameter], match: int) -> None:
        super().__init__(module, parameters, match)
        if len({inputs.width for inputs in self.inputs}) < len(self.inputs):
            raise UnsupportedError(
                f"The replicas round the inputs of {parameters[0].name} and {parameters[1].name} in two ways, which "
                "match cannot tell apart. Leave out activations=True to match the weights alone."
            )

    @torch.compiler.disable  # it would hide grouped_mm from `_Products`
    def matched(self, *args: Any, **kwargs: Any) -> Any:
        return super().matched(*args, **kwargs)

    def compute(self, remaking: Remaking, *args: Any, **kwargs: Any) -> Any:
        products = _Products(remaking, self.inputs)
        with _hiding(self.module, self.served(remaking)), products:
            result = self.plain(*args, **kwargs)
        if not products.count:
            raise UnsupportedError(
                f"{self.parameters[0].name} is used by a kernel whose inputs match cannot round. Use torch's own "
                "matrix products, as transformers' grouped_mm experts do, or leave out activations=True."
            )
        return result


class LinearForward(ServedForward):
    """Runs an `nn.Linear`."""

    def compute(self, remaking: Remaking, input: torch.Tensor) -> torch.Tensor:
        served = self.served(remaking)
        x = remaking.make(self.inputs[0].rounded, input) if self.inputs else input
        return F.linear(x, served.get("weight", self.module.weight), served.get("bias", self.module.bias))  # type: ignore[arg-type]


class EmbeddingForward(ServedForward):
    """Runs an `nn.Embedding` that is only cast. It rounds the rows that were looked up, and not the whole table."""

    def compute(self, remaking: Remaking, *args: Any, **kwargs: Any) -> torch.Tensor:
        return operators.served(self.plain(*args, **kwargs), None, self.parameters[0].description)


def forward_for(module: nn.Module, parameters: list[MatchedParameter], match: int) -> ServedForward:
    """The cheapest kind of `forward` that is right for this module."""
    method = None if "forward" in vars(module) else type(module).forward
    if method is nn.Linear.forward:
        return LinearForward(module, parameters, match)
    is_cast = not any(parameter.is_quantized or parameter.adapted for parameter in parameters)
    if method is nn.Embedding.forward and is_cast:
        return EmbeddingForward(module, parameters, match)
    kind = ProductsForward if any(parameter.inputs for parameter in parameters) else ServedForward
    return kind(module, parameters, match)


class _Products(TorchFunctionMode):
    """Rounds the activations of each matrix product."""

    def __init__(self, remaking: Remaking, inputs: list[Inputs]) -> None:
        super().__init__()
        self._remaking, self._inputs, self.count = remaking, inputs, 0

    def __torch_function__(
        self, func: Callable[..., Any], _: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _PRODUCTS and len(args) >= 2:
            first, second, *rest = args
            if name == "bmm" and second.shape[-1] == 1:  # a weight times a column, for each token
                args = first, self._rounded(second.mT).mT, *rest
            else:
                args = self._rounded(first), second, *rest
        return func(*args, **(kwargs or {}))

    def _rounded(self, x: torch.Tensor) -> torch.Tensor:
        for inputs in self._inputs:
            if inputs.width == x.shape[-1]:
                self.count += 1
                return self._remaking.make(inputs.rounded, x)
        return x
