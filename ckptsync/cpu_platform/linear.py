"""vLLM's linear layers, on top of `matmul`."""

from typing import Any

import torch

from ckptsync.vllm_release import installed_release

from .fp8 import dynamically_rounded, scaled_matmul, settings
from .matmul import matmul

if installed_release() in ("0.34", "0.35"):
    from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import (
        Fp8BlockScaledMMLinearKernel as Fp8BlockLinearKernel,
    )
    from vllm.model_executor.kernels.linear.scaled_mm.ScaledMMLinearKernel import (
        FP8ScaledMMLinearKernel as Fp8LinearKernel,
    )
else:
    from vllm.model_executor.kernels.linear.fp8 import Fp8BlockLinearKernel, Fp8LinearKernel


class RunsAnywhere:
    """A kernel's answers when vLLM asks whether it suits the device and the layer."""

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        return True, None


def finish(out: torch.Tensor, bias: torch.Tensor | None, like: torch.Tensor) -> torch.Tensor:
    """Adds the bias in float32, and then rounds once, to the dtype of `like`."""
    return (out if bias is None else out + bias).to(like.dtype)


class RoundsIfSet:
    """A kernel's answer when vLLM asks what it does to activations. Those under a static scale are always rounded."""

    @classmethod
    def executed_activation_key(cls, key: Any) -> Any:
        return key if key and (settings.round_activations or key.scale.static) else None


class BlockFp8Kernel(RoundsIfSet, Fp8BlockLinearKernel):
    """Block-FP8 weights in checkpoint form."""

    apply_input_quant = False

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    def apply_block_scaled_mm(
        self, A: torch.Tensor, B: torch.Tensor, As: torch.Tensor, Bs: torch.Tensor
    ) -> torch.Tensor:
        x = dynamically_rounded(A, self.quant_fp8.group_shape, self.quant_fp8.use_ue8m0)
        return matmul(x, B, Bs, self.weight_group_shape)


class ScaledFp8Kernel(RunsAnywhere, RoundsIfSet, Fp8LinearKernel):
    """FP8 weights with a scale for each tensor or channel."""

    def apply_weights(self, layer: torch.nn.Module, x: Any, bias: torch.Tensor | None = None) -> torch.Tensor:
        weight, scale, input_scale, _ = self._get_layer_params(layer)
        inputs = dynamically_rounded(x, self.quant_fp8.group_shape) if input_scale is None else x
        return finish(scaled_matmul(inputs, weight.T, scale, input_scale), bias, x)

    def apply_scaled_mm(self, **_: Any) -> torch.Tensor:
        raise NotImplementedError("apply_weights does not call this.")


def unquantized(
    layer: torch.nn.Module, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Stands in for `F.linear`, which is very slow in 16 bits on a CPU without instructions for them."""
    return finish(matmul(x, weight), bias, x)
