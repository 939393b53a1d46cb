"""vLLM's linear layers, on top of `matmul`."""

import torch
from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import (
    Fp8BlockScaledMMLinearKernel,
)

from .matmul import matmul


class BlockFp8Kernel(Fp8BlockScaledMMLinearKernel):
    """Block-FP8 weights in checkpoint layout. Unlike on a GPU, activations are not quantized."""

    apply_input_quant = False
    ckptsync_layout = "kept"

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    def apply_block_scaled_mm(
        self, A: torch.Tensor, B: torch.Tensor, As: torch.Tensor, Bs: torch.Tensor
    ) -> torch.Tensor:
        return matmul(A, B, Bs, self.weight_group_shape)


def unquantized(
    layer: torch.nn.Module, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Stands in for `F.linear`, which is very slow in 16 bits on a CPU without instructions for them."""
    out = matmul(x, weight)
    return (out if bias is None else out + bias).to(x.dtype)
