"""Running a kernel's post-processing on a scratch twin of a layer, to learn the bytes that a reload would leave."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from vllm.model_executor.utils import replace_parameter, storage_view

from ckptsync.device.patch import storage_bytes
from ckptsync.engines.vllm import backports, internals
from ckptsync.engines.vllm.layouts import EXPERTS, NoPatchError

REQUANTIZING = 13  # times the size of a matrix, as measured without torch.compile
REARRANGING = 3  # times the size of a layer: the twin, and two steps of a shuffle

Load = tuple[str, torch.Tensor, torch.Tensor]  # a parameter, a view of it in checkpoint layout, and what goes there


def scratch_bytes(forms: Iterable[torch.Tensor]) -> int:
    """An estimate, from the parameters in checkpoint layout."""
    sizes = [(form.untyped_storage().nbytes(), form.shape[-2:].numel()) for form in forms]
    return REARRANGING * sum(size for size, _ in sizes) + REQUANTIZING * max(matrix for _, matrix in sizes)


def _moved_to(scratch: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    return storage_view(scratch.untyped_storage(), int(view.storage_offset()), view.shape, view.stride(), view.dtype)


def _twin(layer: Any, forms: dict[str, torch.Tensor], scratch: dict[str, torch.Tensor]) -> Any:
    """Shares no parameter with `layer`, nor any object on which post-processing notes something."""
    twin = copy.copy(layer)
    twin._modules, twin._buffers, twin._parameters = {}, {}, dict.fromkeys(layer._parameters)
    twin.quant_method = copy.copy(layer.quant_method)
    if hasattr(layer, "moe_config"):
        twin.moe_config = copy.copy(layer.moe_config)
    for name, form in forms.items():
        twin._parameters[name] = nn.Parameter(_moved_to(scratch[name], form), requires_grad=False)
        internals.ready_for_reload(twin._parameters[name], like=getattr(layer, name))
    for scales in internals.padded_expert_scales(twin):
        scales.fill_(1)
    return twin


def _post_process(twin: Any) -> None:
    method = twin.quant_method
    if hasattr(method, "fp8_linear"):
        copy.copy(method.fp8_linear).process_weights_after_loading(twin)
        return
    # The method's own post-processing would go on to point the kernel that is serving at the twin's scales.
    converted = backports.convert_experts(twin, *(getattr(twin, name) for name in EXPERTS))
    for name, tensor in zip(EXPERTS, converted, strict=True):
        replace_parameter(twin, name, tensor)


@torch.no_grad()
def rehearse(layer: Any, forms: dict[str, torch.Tensor], loads: Iterable[Load]) -> list[tuple[torch.Tensor, ...]]:
    """Returns (live bytes, new bytes) for each of `forms`, the layer's parameters in checkpoint layout."""
    # A reload starts from the live bytes too, and leaves those in the gaps of a padded layout.
    scratch = {name: storage_bytes(form).clone() for name, form in forms.items()}
    twin = _twin(layer, forms, scratch)
    for name, view, values in loads:
        _moved_to(scratch[name], view).copy_(values)
    _post_process(twin)
    for name in forms:
        live, new = getattr(layer, name).data, getattr(twin, name).data
        if new.dtype != live.dtype or not new.is_set_to(_moved_to(scratch[name], live)):
            raise NoPatchError(f"a rehearsal of {type(layer).__name__} left {name} in another layout")
    return [(storage_bytes(form), scratch[name]) for name, form in forms.items()]
