"""LoRA on linear layers. vLLM's own torch version copies the adapter once for each token."""

from typing import Any

import torch
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU


class Punica(PunicaWrapperCPU):
    def add_lora_linear(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        lora_a_stacked: tuple[torch.Tensor, ...],
        lora_b_stacked: tuple[torch.Tensor, ...],
        scale: float,
        output_slices: tuple[int, ...],
        **kwargs: Any,
    ) -> None:
        """Adds to `y` in place. Both products are summed in float32, and rounded to the adapter's dtype."""
        x, y = x.reshape(-1, x.shape[-1]), y.view(-1, y.shape[-1])
        slots = self.token_lora_indices
        for slot in set(slots.tolist()) - {-1}:
            is_own = slots == slot
            tokens = slice(None) if is_own.all() else is_own.nonzero()[:, 0]
            inputs, deltas = x[tokens].float(), []
            for a, b in zip(lora_a_stacked, lora_b_stacked, strict=True):
                thin = (inputs @ a[slot, 0].float().T * scale).to(b.dtype)
                deltas.append((thin.float() @ b[slot, 0].float().T).to(b.dtype))
            y[tokens, : sum(output_slices)] += torch.cat(deltas, 1)
