"""Mixture-of-experts layers, FP8, 4-bit or unquantized, on top of `matmul`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from .fp8 import dynamically_rounded, scaled_matmul, settings
from .linear import RoundsIfSet
from .matmul import matmul
from .packed import mx_matmul, nvfp4_matmul
from .platform import refuse

# By vLLM's names. Each gates a second projection, unless the name ends in "_no_mul".
ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}
GPT_OSS = "swigluoai"


def gpt_oss_activation(fused: torch.Tensor) -> torch.Tensor:
    """gpt-oss's SwiGLU, in which gate and up alternate. The constants are fixed in vLLM's kernel too."""
    gate, up = fused[..., ::2].clamp(max=7), fused[..., 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


class ExpertsKernel(FusedMoEExpertsModular):
    """Runs experts one after another, straight from their checkpoint form."""

    def __init__(self, moe_config: Any, quant_config: Any) -> None:
        super().__init__(moe_config, quant_config)
        tweaks = (quant_config.gemm1_alpha, quant_config.gemm1_beta, quant_config.gemm1_clamp_limit)
        refuse({"experts with a clamped or shifted activation": any(t is not None for t in tweaks)})

    @staticmethod
    def is_supported_config(cls: type, moe_config: Any, *scheme: Any) -> tuple[bool, str | None]:
        # Merely declining would send vLLM on to kernels that are missing from the wheel.
        activation = moe_config.activation.value
        refuse(
            {
                f"{activation} experts": activation.removesuffix("_no_mul") not in (*ACTIVATIONS, GPT_OSS),
                "experts with a clamped activation": moe_config.swiglu_limit is not None,
            }
        )
        return True, None

    @staticmethod
    def _accept(*_: Any) -> bool:
        return True

    # Abstract in the parent, but `is_supported_config` alone decides.
    _supports_current_device = _supports_no_act_and_mul = _supports_activation = _accept
    _supports_quant_scheme = _supports_parallel_config = _accept

    @staticmethod
    def prepare_mxfp4_weights(layer: Any, *tensors: Any) -> tuple[Any, ...]:
        return tensors[:6]  # the weights, scales and biases, as they are

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    @staticmethod
    def executed_activation_key(weight_key: Any, activation_key: Any) -> Any:
        is_fp8 = activation_key and activation_key.dtype == torch.float8_e4m3fn
        return RoundsIfSet.executed_activation_key(activation_key) if is_fp8 else None

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any, **__: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (M, K)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def activate(self, fused: torch.Tensor) -> torch.Tensor:
        name = self.moe_config.activation.value
        if name == GPT_OSS:
            return gpt_oss_activation(fused)
        if name.endswith("_no_mul"):
            return ACTIVATIONS[name.removesuffix("_no_mul")](fused)
        gate, up = fused.chunk(2, dim=-1)
        return ACTIVATIONS[name](gate) * up

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        expert_map: torch.Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        # Under expert parallelism, the map gives -1 for the experts of other ranks.
        chosen = topk_ids if expert_map is None else expert_map[topk_ids]
        mixed = torch.zeros_like(output, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            if expert < 0:
                continue
            tokens, ranks = torch.where(chosen == expert)
            fused = self._project(hidden_states[tokens], w1, self.w1_scale, self.a1_scale, self.g1_alphas, expert)
            if self.w1_bias is not None:
                fused += self.w1_bias[expert]
            result = self._project(self.activate(fused), w2, self.w2_scale, self.a2_scale, self.g2_alphas, expert)
            if self.w2_bias is not None:
                result += self.w2_bias[expert]
            if not apply_router_weight_on_input:  # otherwise vLLM has weighted the input
                result *= topk_weights[tokens, ranks].unsqueeze(1)
            mixed.index_add_(0, tokens, result)
        output.copy_(mixed)

    def _project(
        self,
        x: torch.Tensor,
        weights: torch.Tensor,
        scales: torch.Tensor | None,
        input_scale: Any,
        factors: Any,
        expert: int,
    ) -> torch.Tensor:
        if weights.dtype.is_floating_point and weights.itemsize > 1:  # vLLM unpacks INT4 experts while it loads them
            return matmul(x, weights[expert])
        assert scales is not None
        if settings.round_activations and input_scale is None and self.quant_dtype in (torch.float8_e4m3fn, "mxfp8"):
            group = (1, self.block_shape[1]) if self.block_shape else (1 if self.per_act_token_quant else -1, -1)
            x = dynamically_rounded(x.to(self.moe_config.in_dtype), group, ue8m0=self.quant_dtype == "mxfp8")
        if scales.dtype == torch.uint8:
            return mx_matmul(x, weights[expert], scales[expert])
        if weights.dtype == torch.uint8:
            return nvfp4_matmul(x, weights[expert], scales[expert], factors[expert])
        if self.block_shape is None:
            return scaled_matmul(x, weights[expert], scales[expert], input_scale)
        return matmul(x, weights[expert], scales[expert], self.block_shape)
