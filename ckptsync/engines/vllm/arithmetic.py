"""What each live layer's kernel does to its inputs and its weights, for a trainer that matches it."""

from collections.abc import Iterable
from typing import Any

import msgspec
import torch
from torch import nn
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

from ckptsync.engines.vllm.formats import are_powers_of_two
from ckptsync.engines.vllm.placement import PlacedCopy
from ckptsync.formats.scaled_fp8 import PER_CHANNEL, PER_TENSOR, ScaledFp8
from ckptsync.formats.scheme import FP8
from ckptsync.weights.layout import Arithmetic, layer_of
from ckptsync.weights.slice import Slice

_STATIC = Arithmetic(otherwise="under a calibrated scale")
_PER_BATCH = Arithmetic(otherwise="under one scale for the whole batch")
_NOT_FP8 = Arithmetic(otherwise="to another type than FP8")


class Kernels:
    """Describes the arithmetic of a model's kernels. Make it while the model is in kernel form."""

    def __init__(self, model: nn.Module, is_online: bool) -> None:
        self._model, self._is_online = model, is_online
        self._in_powers_of_two = set[str]()
        for name, layer in model.named_modules():
            scales = [p for key, p in layer.named_parameters(recurse=False) if "weight_scale" in key]
            if scales and all(own.dtype != FP8 and are_powers_of_two(own) for own in scales):
                self._in_powers_of_two.add(name)

    def arithmetic(self, copies: Iterable[PlacedCopy]) -> dict[str, Arithmetic]:
        found = {}
        for copy in copies:
            form = copy.piece.format
            if form and form.quantizes and layer_of(form.weight) not in found:
                layer = self._model.get_submodule(copy.module)
                method = getattr(layer, "quant_method", None)
                inputs = _of_experts(method) if _has_experts(layer) else _of_linear(layer, method)
                requantizes = self._requantizes(copy.module, copy.piece)
                found[layer_of(form.weight)] = msgspec.structs.replace(inputs, requantizes=requantizes)
        return found

    def _requantizes(self, module: str, piece: Slice) -> bool:
        """Whether the kernel quantizes a weight again: to UE8M0, or under one scale for a fused layer."""
        form, layer = piece.format, self._model.get_submodule(module)
        if not isinstance(form, ScaledFp8):
            return bool(form and form.in_one_pass) and self._is_online and module in self._in_powers_of_two
        if form.scaling.block == PER_TENSOR:
            return not self._is_online and (_has_experts(layer) or len(getattr(layer, "logical_widths", ())) > 1)
        return form.scaling.block != PER_CHANNEL and module in self._in_powers_of_two


def _has_experts(layer: nn.Module) -> bool:
    return any(name.startswith("w2_") for name in layer._parameters)


def _in_groups(shape: tuple[int, int], ue8m0: bool) -> Arithmetic:
    """The arithmetic of inputs rounded in groups of `shape`: tokens by channels, with -1 for all."""
    if shape[0] != 1:
        return _PER_BATCH
    return Arithmetic(0) if shape[1] == -1 else Arithmetic(shape[1], ue8m0)


def _executed(kernel: Any, *keys: Any) -> Any:
    """Returns vLLM's key for how a kernel really rounds its inputs, when its layer asks for the last of `keys`.

    Only since 0.36 does every kernel say so itself.
    """
    if hasattr(kernel, "executed_activation_key"):
        return kernel.executed_activation_key(*keys)
    name = (kernel if isinstance(kernel, type) else type(kernel)).__name__
    return None if "Marlin" in name or name.startswith("EmulationMxfp8") else keys[-1]


def _of_linear(layer: nn.Module, method: Any) -> Arithmetic:
    is_static = any(getattr(layer, name, None) is not None for name in ("input_scale", "input_global_scale"))
    asked = quant_utils.kFp8StaticTensorSym if is_static else None
    held = (value for owner in (method, getattr(layer, "scheme", None)) if owner for value in vars(owner).values())
    kernel = next((value for value in held if hasattr(value, "apply_weights") and hasattr(value, "config")), None)
    key = _executed(kernel, getattr(getattr(kernel, "config", None), "activation_quant_key", asked))
    if key is None:
        return Arithmetic()
    if key.scale.static:
        return _STATIC
    if key.dtype != FP8:
        return _NOT_FP8
    quantizer = getattr(getattr(kernel, "fallback", kernel), "quant_fp8", None)  # the fallback takes large batches
    return _in_groups(key.scale.group_shape, key.scale.dtype == torch.uint8 or getattr(quantizer, "use_ue8m0", False))


def _of_experts(method: Any) -> Arithmetic:
    config = getattr(method, "moe_quant_config", None)
    if config is None or config.quant_dtype is None:
        return Arithmetic()
    is_fp8, is_static = config.quant_dtype in (FP8, "mxfp8"), config.a1_scale is not None
    asked = quant_utils.kFp8StaticTensorSym if is_static else quant_utils.kFp8Dynamic128Sym
    if _executed(getattr(method, "experts_cls", None), None, asked if is_fp8 else quant_utils.kMxfp4Dynamic) is None:
        return Arithmetic()
    if is_static:
        return _STATIC
    if config.quant_dtype == "mxfp8":
        return Arithmetic(32, ue8m0=True)
    if not is_fp8:
        return _NOT_FP8
    if config.block_shape:
        return Arithmetic(config.block_shape[1], is_deep_gemm_e8m0_used())
    return Arithmetic(0) if config.per_act_token_quant else _PER_BATCH
