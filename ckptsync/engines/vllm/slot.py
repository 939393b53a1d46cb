"""Syncs vLLM's first LoRA slot, as more slices of the layout. For vLLM 0.36.

A layer's factor B has the rows that the worker holds of its weight, and A has the columns. So the trace of the weights
places the adapter too, however the model is fused and divided.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ckptsync.engines.vllm.placement import PlacedCopy
from ckptsync.engines.vllm.units import Forms
from ckptsync.errors import UnsupportedError
from ckptsync.source.factors import adaptable_layer, factor_names
from ckptsync.weights.slice import Slice, dtype_name

Factors = list[tuple[Slice, torch.Tensor]]  # each with the live memory that it fills


class LoraSlot:
    """The first LoRA slot, which vLLM no longer writes, even to warm up. It is empty on an engine without LoRA."""

    def __init__(self, model: nn.Module, config: Any) -> None:
        settings, self._model = config.lora_config, model
        self._manager: Any = vars(model).get("lora_manager")
        self._wrappers: dict[str, Any] = dict(getattr(self._manager, "modules", {}))
        self.name = f"r{settings.max_lora_rank}_{dtype_name(settings.lora_dtype)}" if settings else ""
        for path, wrapper in self._wrappers.items():
            _check_linear(path, wrapper)
            wrapper.set_lora = wrapper.reset_lora = _leave_alone
        wrappers = set(self._wrappers.values())
        children = ((parent._modules, *item) for parent in model.modules() for item in parent._modules.items())
        self._links: list[Any] = [link for link in children if link[2] in wrappers] if wrappers else []
        self.tensors: Forms = {
            (path, f"{name}[{number}]"): tensor
            for path, wrapper in self._wrappers.items()
            for name in ("lora_a_stacked", "lora_b_stacked")
            for number, tensor in enumerate(getattr(wrapper, name))
        }

    @contextlib.contextmanager
    def unwrapped(self) -> Iterator[None]:
        """Puts each layer back in place of its LoRA wrapper, so that loaders find the model that they loaded."""
        try:
            for children, name, wrapper in self._links:
                children[name] = wrapper.base_layer
            yield
        finally:
            for children, name, wrapper in self._links:
                children[name] = wrapper

    def place(self, copies: list[PlacedCopy]) -> Factors:
        """Returns the factors' slices, with the memory that each fills. Layers that are left out stay at zero.

        Call it while the model is unwrapped, and in checkpoint form.
        """
        if not self._wrappers:
            return []
        weights = defaultdict(list)
        for copy in copies:
            if adaptable_layer(copy.piece.name):
                weights[self._model.get_submodule(copy.module)].append(copy)
        found = {wrapper: self._factors(wrapper, weights[wrapper.base_layer]) for wrapper in self._wrappers.values()}
        # A weight may fill several layers, as where it is tied, and its adapter must then reach them all.
        placed = {wrapper.base_layer for wrapper, factors in found.items() if factors}
        left = {adaptable_layer(copy.piece.name) for layer in weights.keys() - placed for copy in weights[layer]}
        absent = {name for layer in left if layer for name in factor_names(layer, self.name)}
        return [pair for factors in found.values() for pair in factors if pair[0].name not in absent]

    def _factors(self, wrapper: Any, weights: list[PlacedCopy]) -> Factors:
        """Places one layer's factors, or none if the loader rearranges a weight or two would share one A."""
        edges = [0, *itertools.accumulate(b.shape[-2] for b in wrapper.lora_b_stacked)]
        parts = list(zip(wrapper.lora_a_stacked, wrapper.lora_b_stacked, edges, strict=False))
        owners, factors = dict[int, Slice](), Factors()
        for copy in weights:
            held, matrix = getattr(wrapper.base_layer, copy.tensor), copy.piece
            is_upright = copy.live.shape == matrix.extent and copy.live.stride() == held.stride()
            if not is_upright or held.dim() != 2 or len(held) != edges[-1]:
                return []
            matrix = matrix.unpacked() if matrix.format else matrix
            (outputs, inputs), (rows, columns) = matrix.shape, matrix.box
            first = (copy.live.storage_offset() - held.storage_offset()) // held.stride(0)
            a_name, b_name = factor_names(adaptable_layer(copy.piece.name) or "", self.name)
            for number, (a, b, edge) in enumerate(parts):
                start, stop = max(first, edge), min(first + len(copy.live), edges[number + 1])
                if start >= stop:
                    continue
                rank, dtype = b.shape[-1], dtype_name(b.dtype)
                down = Slice(a_name, (rank, inputs), ((0, rank), columns), dtype)
                if a.shape[1:] != (1, *down.extent) or owners.get(number, down) != down:
                    return []
                if number not in owners:
                    owners[number] = down
                    factors.append((down, a[0, 0]))
                own = rows[0] + start - first, rows[0] + stop - first
                up = Slice(b_name, (outputs, rank), (own, (0, rank)), dtype)
                factors.append((up, b[0, 0, start - edge : stop - edge]))
        return factors

    def clear(self) -> None:
        """Empties the slot before a reload. A sleep may have wiped it, and the tables that lead tokens to it."""
        for tensor in self.tensors.values():
            tensor.zero_()
        if self._manager is not None:
            self._manager.remove_all_adapters()


def _check_linear(path: str, wrapper: nn.Module) -> None:
    from vllm.lora.layers import BaseClassificationHeadWithLoRA
    from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA

    if not isinstance(wrapper, BaseLinearLayerWithLoRA) or isinstance(wrapper, BaseClassificationHeadWithLoRA):
        raise UnsupportedError(
            f"ckptsync syncs adapters on linear layers only, and this engine also has room for one on {path}. Name "
            "the linear layers in --lora-target-modules, such as qkv_proj o_proj, or start without --enable-lora."
        )


def _leave_alone(*args: Any) -> None:
    pass
