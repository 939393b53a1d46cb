"""Weights with a scale for each group. 4-bit ones are unpacked on every call.

These kernels are slow, and only that of MXFP8 can round activations.
"""

from typing import Any

import torch
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearKernel
from vllm.model_executor.kernels.linear.mxfp4.base import MxFp4LinearKernel
from vllm.model_executor.kernels.linear.mxfp8 import Mxfp8LinearKernel
from vllm.model_executor.kernels.linear.nvfp4.base import NvFp4LinearKernel
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import break_fp4_bytes
from vllm.model_executor.parameter import permute_param_layout_
from vllm.scalar_type import scalar_types

from .fp8 import dynamically_rounded
from .linear import RoundsIfSet, RunsAnywhere, finish
from .matmul import matmul


def nvfp4_matmul(x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    return matmul(x, break_fp4_bytes(packed, torch.float32), scales.float() * factor, (1, 16))


def mx_matmul(x: torch.Tensor, weight: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    """Multiplies by a weight in MXFP8 or MXFP4."""
    values = break_fp4_bytes(weight, torch.float32) if weight.dtype == torch.uint8 else weight
    return matmul(x, values, exponents.view(torch.float8_e8m0fnu), (1, 32))


class Int4Kernel(MPLinearKernel):
    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        return config.weight_type == scalar_types.uint4b8, "the CPU platform takes only symmetric 4-bit integers"

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        """Turns the weight and its scales to [out, in], which GPTQ's are not."""

        def upright(parameter: Any) -> Any:
            return permute_param_layout_(parameter, input_dim=1, output_dim=0).data.contiguous()

        self._transform_param(layer, self.w_q_name, upright)
        self._transform_param(layer, self.w_s_name, upright)

    def apply_weights(self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        packed, scales, _ = self._get_weight_params(layer)
        codes = packed.unsqueeze(-1) >> torch.arange(0, 32, 4) & 15
        weight = (codes.flatten(1) - 8).float()
        return finish(matmul(x, weight, scales, (1, weight.shape[1] // scales.shape[1])), bias, x)


class _WeightsOnly(RunsAnywhere):
    @classmethod
    def executed_activation_key(cls, activation_quant_key: Any) -> None:
        """Activations are not quantized."""

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        """Leaves the weights in checkpoint form."""


class Mxfp4Kernel(_WeightsOnly, MxFp4LinearKernel):
    def apply_weights(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return finish(mx_matmul(x, layer.weight, layer.weight_scale), bias, x)


class Mxfp8Kernel(RoundsIfSet, _WeightsOnly, Mxfp8LinearKernel):
    def apply_weights(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        inputs = dynamically_rounded(x, (1, 32), ue8m0=True)
        return finish(mx_matmul(inputs, layer.weight, layer.weight_scale), bias, x)


class Nvfp4Kernel(_WeightsOnly, NvFp4LinearKernel):
    """NVFP4 weights, from a checkpoint that has no activation scales."""

    def apply_weights(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return finish(nvfp4_matmul(x, layer.weight, layer.weight_scale, layer.weight_global_scale), bias, x)
