"""Tensors that the backward pass makes again, so that autograd keeps no second copy of the model."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

Make = Callable[..., torch.Tensor]
Fetch = Callable[[], torch.Tensor]


class Remaking:
    """Within one module's forward pass, has autograd save how to make a tensor again, and not the tensor.

    Other saved tensors go to any outer hooks, such as checkpointing's.
    """

    def __init__(self) -> None:
        self._made: dict[int, _Made] = {}  # by the address of its storage
        self._hooks: Any = None
        self._outer: Any = None

    def __enter__(self) -> "Remaking":
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self._outer = torch._C._autograd._top_saved_tensors_default_hooks(False)
            self._hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, lambda fetch: fetch())
            self._hooks.__enter__()
        return self

    def __exit__(self, *details: object) -> None:
        if self._hooks is not None:
            self._hooks.__exit__()
            self._hooks = None
            self._made.clear()  # the graph keeps this object

    def make(self, make: Make, *inputs: torch.Tensor) -> torch.Tensor:
        """Returns `make(*inputs)`. `make` must save nothing itself, and give the same each time."""
        if torch.compiler.is_compiling() and torch.is_grad_enabled():
            return checkpoint(make, *inputs, use_reentrant=False)
        result = make(*inputs)
        if self._hooks is not None and result.numel():
            self._made[result.untyped_storage().data_ptr()] = _Made(make, inputs, result)
        return result

    def _pack(self, tensor: torch.Tensor) -> Fetch:
        is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
        made = self._made.get(tensor.untyped_storage().data_ptr()) if is_plain else None
        if made is None:
            return self._keep(tensor)
        if made.remake is None:
            made.remake = _Remake(made.make, list(map(self._keep, made.inputs)))
        return made.remake.view_like(tensor)

    def _keep(self, tensor: torch.Tensor) -> Fetch:
        if self._outer:
            pack, unpack = self._outer
            return functools.partial(unpack, pack(tensor))
        return functools.partial(_unchanged, tensor.detach(), tensor._version)


class _Made:
    """A tensor that this forward pass has made, and how."""

    def __init__(self, make: Make, inputs: tuple[torch.Tensor, ...], result: torch.Tensor) -> None:
        self.make, self.inputs, self.result = make, inputs, result  # held, so that no other tensor gets its address
        self.remake: _Remake | None = None


class _Remake:
    """Makes a tensor once in a backward pass, however many views of it were saved, and drops it after the last."""

    def __init__(self, make: Make, inputs: list[Fetch]) -> None:
        self._make, self._inputs = make, inputs
        self._views = self._fetched = 0
        self._tensor: torch.Tensor | None = None

    def view_like(self, view: torch.Tensor) -> Fetch:
        self._views += 1
        return functools.partial(self._fetch, view.shape, view.stride(), int(view.storage_offset()))

    def _fetch(self, shape: torch.Size, strides: tuple[int, ...], offset: int) -> torch.Tensor:
        tensor = self._tensor
        if tensor is None:
            inputs = [fetch() for fetch in self._inputs]
            with torch.no_grad():
                tensor = self._make(*inputs)
        self._fetched += 1
        is_last = self._fetched % self._views == 0  # of this backward pass: a retained graph may have several
        self._tensor = None if is_last else tensor
        return tensor.as_strided(shape, strides, offset)


def _unchanged(tensor: torch.Tensor, version: int) -> torch.Tensor:
    """The saved tensor, unless it was written since. Under hooks, autograd leaves out this check of its own."""
    if tensor._version != version:
        raise RuntimeError(
            f"A tensor of shape {list(tensor.shape)} that is needed for gradient computation has been modified by an "
            "inplace operation since the forward pass."
        )
    return tensor
