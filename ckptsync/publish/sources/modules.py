"""A module's tensors, with all that its layers know about them."""

from collections.abc import Collection, Iterable, Iterator

import torch
from torch import nn

from ckptsync.device.storage import check_initialized
from ckptsync.publish.names import without_torch_wrappers, without_wrappers
from ckptsync.publish.sources import lora
from ckptsync.publish.sources.adapters import Adapters
from ckptsync.publish.sources.conversions import find_conversions
from ckptsync.publish.sources.ignore import Ignore
from ckptsync.publish.sources.named import Named


def read_module(
    root: nn.Module, tensors: Iterable[tuple[str, torch.Tensor]], served: Collection[str], ignore: Ignore
) -> Iterator[Named]:
    """`tensors` is its state dict. Buffers that are not in it come last. It gathers LoRA factors that are DTensors."""
    paths = [(_path(name), module) for name, module in root.named_modules(remove_duplicate=False)]
    modules = dict(paths)  # a wrapper and the module inside it have one path, and the inner one wins
    buffers = {path + name: t for path, module in paths for name, t in module._buffers.items() if t is not None}
    entries = [(given, without_torch_wrappers(given), tensor) for given, tensor in tensors]
    state = {key: tensor for _, key, tensor in entries}
    entries += [(key, key, buffer) for key, buffer in buffers.items() if key not in state]
    adapters = Adapters(modules, state, served)
    top, conversions = find_conversions(modules)

    for given, key, tensor in entries:
        if adapters.hides(key) or ignore.tensor(given):
            continue
        name = adapters.renamed(key)
        named = Named(given if name == key else name, tensor, key in buffers, key in state)
        if key in state:
            check_initialized(given, tensor)
        elif nn.parameter.is_lazy(tensor):
            continue
        if key in adapters.pending:
            pending, fault = lora.gather(adapters.pending[key])
            named = named._replace(adapters=pending, fault=fault)
        if conversions and key.startswith(top):
            inner = without_wrappers(name.removeprefix(top))
            saved, converted = conversions.saved(inner, tensor.shape)
            if converted or saved != inner:
                named = named._replace(saved=saved, converted=converted)
        if tensor.dim() == 3:
            owner = modules.get(_path(key.rpartition(".")[0]))
            concatenated = getattr(owner, "is_concatenated", True)
            named = named._replace(transposed=getattr(owner, "is_transposed", None), interleaved=not concatenated)
        yield named


def _path(name: str) -> str:
    return without_torch_wrappers(f"{name}.") if name else ""
