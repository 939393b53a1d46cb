"""The vLLM worker of this platform."""

from typing import Any, ClassVar

import torch
from vllm.v1.worker.cpu_worker import CPUWorker  # Patches torch, so it precedes every import of a layer.

from . import workarounds
from .experts import Experts
from .linear import BlockFp8Kernel
from .matmul import share_torch_threads


class PlainCpuWorker(CPUWorker):
    """A subclass given as `worker_cls` can name other kernels."""

    linear_kernel: ClassVar[type[BlockFp8Kernel]] = BlockFp8Kernel
    experts: ClassVar[type[Experts]] = Experts

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        workarounds.install(self.linear_kernel, self.experts)
        share_torch_threads()
        super().__init__(*args, **kwargs)

    # vLLM compiles a few small functions (logprobs, min-p, routing) whatever the compilation mode.
    # That stalls the first request for many seconds, and needs a C++ compiler.
    @torch.compiler.set_stance("force_eager")
    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        return super().execute_model(*args, **kwargs)

    @torch.compiler.set_stance("force_eager")
    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        return super().sample_tokens(*args, **kwargs)
