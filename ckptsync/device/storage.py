"""Checks that there is memory behind a tensor. torch silently reads through a freed one, and so do the kernels."""

from typing import Any

import torch
from torch.nn.parameter import is_lazy

from ckptsync.errors import InputError

PLAIN = (torch.Tensor, torch.nn.Parameter)


def reach(tensor: torch.Tensor) -> int:
    """Returns the bytes from a tensor's first element to the end of its last. It must not be empty."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def check_initialized(name: str, tensor: torch.Tensor) -> None:
    """Raises for a lazy module's tensor that has not been made yet, and cannot even tell its shape."""
    if type(tensor) not in PLAIN and is_lazy(tensor):
        raise InputError(f"{name} is uninitialized. Run a forward pass first, so that its lazy module makes it.")


def check_memory(name: str, tensor: torch.Tensor) -> None:
    """Raises unless the tensor's values lie in dense memory of its own. It reads none of them."""
    if type(tensor) not in PLAIN:
        _check_subclass(name, tensor)
    if tensor.is_meta:
        raise InputError(f"{name} is a meta tensor. Load its values, to bring it off the meta device.")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise InputError(f"{name} is a sparse or nested tensor. Make it dense.")
    if not tensor.numel():
        if getattr(tensor, "ds_numel", 0):
            raise InputError(
                f"{name} is a placeholder of DeepSpeed ZeRO-3, whose values are spread over the ranks. Gather it "
                "first, with deepspeed.zero.GatheredParameters."
            )
        return
    held, needed = tensor.untyped_storage().nbytes(), int(tensor.storage_offset()) * tensor.itemsize + reach(tensor)
    if held < needed:
        raise InputError(
            f"{name} needs {needed:,} bytes, but its storage has {held:,}: it was freed, as by offloading or "
            "resharding. Bring its values back first."
        )


def _check_subclass(name: str, tensor: torch.Tensor) -> None:
    check_initialized(name, tensor)
    kind: Any = type(tensor)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # fake tensors among them
        raise InputError(
            f"{name} is a {kind.__name__}, whose values are not in memory of its own. Use a plain tensor in its place."
        )


def without_hooks(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor on the same memory, without a subclass's overrides of torch's functions."""
    kind: Any = type(tensor)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return tensor
    if is_lazy(tensor) or not _has_hooks(kind):
        return tensor
    with torch._C.DisableTorchFunctionSubclass():
        return torch.Tensor.detach(tensor)


def _has_hooks(kind: type) -> bool:
    return any("__torch_function__" in vars(base) for base in kind.__mro__ if base not in torch.nn.Parameter.__mro__)
