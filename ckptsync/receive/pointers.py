"""The pointer check. A CUDA graph replays on the addresses that it captured, whatever the model holds now."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ckptsync.errors import ReplicaError

NAMED_IN_ERROR = 8


class Layout(NamedTuple):
    address: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


class Held(NamedTuple):
    """A tensor as it was found. Keeping its memory alive stops a new tensor from taking its address."""

    module: nn.Module
    store: dict[str, Any]  # the module's parameters, buffers or plain attributes
    attribute: str
    value: Any  # the tensor, or the list, tuple or dict that has it at `key`
    key: Any
    tensor: torch.Tensor
    memory: torch.Tensor  # survives an assignment to `tensor.data`
    layout: Layout

    @property
    def in_state_dict(self) -> bool:
        return self.store is not vars(self.module) and self.attribute not in self.module._non_persistent_buffers_set

    def put_back(self) -> None:
        for store in _stores(self.module):
            store.pop(self.attribute, None)
        self.store[self.attribute] = self.value
        if isinstance(self.value, list | dict):
            self.value[self.key] = self.tensor
        self.tensor.data = self.memory


Survey = dict[str, Held]


def _stores(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return module._parameters, module._buffers, vars(module)


def _tensors_in(value: Any) -> Iterator[tuple[str, Any, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield "", None, value
    elif isinstance(value, list | tuple | dict):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if isinstance(item, torch.Tensor):
                yield f"[{key!r}]", key, item


def survey(model: nn.Module) -> Survey:
    """Every parameter, buffer and tensor attribute, and those in a list, tuple or dict attribute."""
    found = {}
    for prefix, module in model.named_modules():
        for store in _stores(module):
            for attribute, value in list(store.items()):
                if value is module._parameters or value is module._buffers:
                    continue
                for suffix, key, tensor in _tensors_in(value):
                    if tensor.layout == torch.strided:
                        address = f"{tensor.device}:{tensor.data_ptr():#x}"
                        layout = Layout(address, tuple(tensor.shape), tensor.stride(), tensor.dtype)
                        name = f"{prefix}.{attribute}{suffix}".removeprefix(".")
                        found[name] = Held(module, store, attribute, value, key, tensor, tensor.detach(), layout)
    return found


def _moved(before: Survey, now: Survey) -> Iterator[tuple[str, Held, Held | None]]:
    for name, old in before.items():
        if (new := now.get(name)) is None or new.layout != old.layout:
            yield name, old, new


def check(before: Survey, now: Survey, cure: str) -> None:
    """Raises, naming what moved."""
    lines = []
    for name, old, new in _moved(before, now):
        fields = zip(Layout._fields, old.layout, new.layout, strict=True) if new else ()
        changes = ", ".join(f"{field} {a} -> {b}" for field, a, b in fields if a != b)
        lines.append(f"{name} ({changes or 'deleted'})")
    if lines:
        more = f"; and {len(lines) - NAMED_IN_ERROR} more" if len(lines) > NAMED_IN_ERROR else ""
        raise ReplicaError(
            f"The pointer check failed: a captured CUDA graph would go on reading the old memory of "
            f"{'; '.join(lines[:NAMED_IN_ERROR])}{more}. {cure}"
        )


@torch.inference_mode()
def put_back(before: Survey, now: Survey, keep_values: bool) -> None:
    """Returns moved tensors to their old memory. With `keep_values`, only those whose new values fit there."""
    for _, old, new in _moved(before, now):
        if keep_values:
            if new is None or (new.layout.shape, new.layout.dtype) != (old.layout.shape, old.layout.dtype):
                continue
            old.memory.copy_(new.memory.clone())
        old.put_back()
