"""The pointer check. A CUDA graph replays on the addresses that it captured, whatever the model holds now."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ckptsync.errors import ReplicaError, listed

NAMED_IN_ERROR = 8
BATCH = 4096  # no other thread runs within one `map`


class Footprint(NamedTuple):
    address: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


class Pointer(NamedTuple):
    """A tensor as it was found. Keeping its memory alive stops a new tensor from taking its address."""

    module: nn.Module
    store: dict[str, Any]  # the module's parameters, buffers or plain attributes
    attribute: str
    value: Any  # the tensor, or the list, tuple or dict that has it at `key`
    key: Any
    tensor: torch.Tensor
    memory: torch.Tensor  # survives an assignment to `tensor.data`
    footprint: Footprint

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


Survey = dict[str, Pointer]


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
                        footprint = Footprint(address, tuple(tensor.shape), tensor.stride(), tensor.dtype)
                        name = f"{prefix}.{attribute}{suffix}".removeprefix(".")
                        found[name] = Pointer(module, store, attribute, value, key, tensor, tensor.detach(), footprint)
    return found


def lasting(found: Survey, written: Iterable[torch.Tensor]) -> Survey:
    """What no forward pass replaces: the state dict, and whatever else a commit writes, such as a LoRA slot."""
    storages = {tensor.untyped_storage().data_ptr() for tensor in written}
    return {
        name: held
        for name, held in found.items()
        if held.in_state_dict or held.memory.untyped_storage().data_ptr() in storages
    }


_READERS: list[Any] = [torch.Tensor.data_ptr, torch.Tensor.stride, *map(operator.attrgetter, ("shape", "dtype"))]


def _batches(items: list[Any]) -> list[list[Any]]:
    return [items[start : start + BATCH] for start in range(0, len(items), BATCH)]


class Watch:
    """Tells quickly that the tensors of a survey are as they were: in loops that run in C, with no walk of the model.

    It cannot say what has changed, and it also objects to a new object on the old memory. `check` settles both.
    """

    def __init__(self, model: nn.Module, found: Survey) -> None:
        links: list[tuple[Any, Any, Any]] = [
            (module._modules, name, child) for module in model.modules() for name, child in module._modules.items()
        ]
        links += [(held.store, held.attribute, held.value) for held in found.values()]
        links += [(held.value, held.key, held.tensor) for held in found.values() if held.value is not held.tensor]
        self._links = [tuple(zip(*batch, strict=True)) for batch in _batches(links)]
        self._tensors = [
            ([held.tensor for held in batch], [[read(held.memory) for held in batch] for read in _READERS])
            for batch in _batches(list(found.values()))
        ]

    def holds(self, layouts: bool = True) -> bool:
        """Whether nothing has changed. Without `layouts`, it compares only objects and addresses."""
        try:
            for stores, keys, values in self._links:
                if not all(map(operator.is_, map(operator.getitem, stores, keys), values)):
                    return False
        except LookupError:
            return False
        readers = _READERS if layouts else _READERS[:1]
        with torch._C.DisableTorchFunctionSubclass():  # vLLM's parameters would route each call through Python
            return all(
                list(map(read, tensors)) == column
                for tensors, columns in self._tensors
                for read, column in zip(readers, columns, strict=False)
            )


def _moved(before: Survey, now: Survey) -> Iterator[tuple[str, Pointer, Pointer | None]]:
    for name, old in before.items():
        if (new := now.get(name)) is None or new.footprint != old.footprint:
            yield name, old, new


def check(before: Survey, now: Survey, cure: str) -> None:
    """Raises if a tensor has moved since `before`, and names it."""
    lines = []
    for name, old, new in _moved(before, now):
        fields = zip(Footprint._fields, old.footprint, new.footprint, strict=True) if new else ()
        changes = ", ".join(f"{field} {a} -> {b}" for field, a, b in fields if a != b)
        lines.append(f"{name} ({changes or 'deleted'})")
    if lines:
        raise ReplicaError(
            "The pointer check failed: a captured CUDA graph would go on reading the old memory of "
            f"{listed(lines, NAMED_IN_ERROR, '; ')}. {cure}"
        )


@torch.inference_mode()
def put_back(before: Survey, now: Survey, keep_values: bool) -> None:
    """Returns moved tensors to their old memory. With `keep_values`, only those whose new values fit there."""
    for _, old, new in _moved(before, now):
        if keep_values:
            if new is None or (new.footprint.shape, new.footprint.dtype) != (old.footprint.shape, old.footprint.dtype):
                continue
            old.memory.copy_(new.memory.clone())
        old.put_back()
