"""The collectives that data-parallel experts need, which vLLM's CPU communicator lacks."""

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class Communicator(CpuCommunicator):
    """Adds collectives with unequal shares. `sizes` has each rank's of dimension `dim`, or is None for equal ones."""

    def all_gatherv(
        self, input_: torch.Tensor | list[torch.Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> torch.Tensor | list[torch.Tensor]:
        if isinstance(input_, list):
            return [self._concatenate(tensor, dim, sizes) for tensor in input_]
        return self._concatenate(input_, dim, sizes)

    def _concatenate(self, own: torch.Tensor, dim: int, sizes: list[int] | None) -> torch.Tensor:
        own = own.movedim(dim, 0)
        sizes = sizes or [len(own)] * self.world_size
        padded = own.new_zeros(max(sizes), *own.shape[1:])  # gloo gathers only equal shapes
        padded[: len(own)] = own
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded, group=self.device_group)
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)]).movedim(0, dim)

    def reduce_scatterv(self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None) -> torch.Tensor:
        total = self.all_reduce(input_.clone(memory_format=torch.contiguous_format))
        return total.split(sizes or total.shape[dim] // self.world_size, dim)[self.rank_in_group].contiguous()
