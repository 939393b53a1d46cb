"""The vLLM worker of this platform."""

from typing import Any, ClassVar

import torch
from vllm.v1.worker.cpu_worker import CPUWorker  # Patches torch, so it precedes every import of a layer.

from . import fp8, workarounds
from .experts import ExpertsKernel
from .linear import BlockFp8Kernel
from .matmul import share_torch_threads
from .sleep import Sleeper


class PlainCpuWorker(CPUWorker):
    """vLLM's CPU worker with this platform's kernels and sleep. A subclass given as `worker_cls` can name others."""

    linear_kernel: ClassVar[type[BlockFp8Kernel]] = BlockFp8Kernel
    experts: ClassVar[type[ExpertsKernel]] = ExpertsKernel

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        workarounds.install(self.linear_kernel, self.experts)
        share_torch_threads()
        super().__init__(*args, **kwargs)
        fp8.settings.round_activations = bool(self.vllm_config.additional_config.get("round_activations"))
        if self.model_config.is_hybrid or self.model_config.is_attention_free:
            workarounds.install_recurrences()
        self._sleepers: dict[str, Sleeper] = {}

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        super().initialize_from_config(kv_cache_config)
        if self.vllm_config.aux_output_config.enabled:
            from .routing import return_routed_experts

            return_routed_experts(self.model_runner, kv_cache_config)

    def sleep(self, level: int = 1) -> None:
        """Sleeps as a GPU's worker does: level 2 discards the parameters and the LoRA slots, and keeps the buffers."""
        if self.model_config.enable_sleep_mode and "weights" not in self._sleepers:
            model = self.get_model()
            stacks = (vars(layer).get(f"lora_{factor}_stacked", ()) for layer in model.modules() for factor in "ab")
            slots = [tensor for stack in stacks if isinstance(stack, tuple) for tensor in stack]
            self._sleepers["weights"] = Sleeper([*model.parameters(), *slots], keep=level < 2)
            self.discard(("kv_cache",))

    def discard(self, tags: tuple[str, ...]) -> None:
        if "kv_cache" in tags and "kv_cache" not in self._sleepers:
            self._sleepers["kv_cache"] = Sleeper(self.model_runner.kv_caches, keep=False, fill=0)

    def wake_up(self, tags: list[str] | None = None) -> None:
        for tag in [tag for tag in self._sleepers if tags is None or tag in tags]:
            self._sleepers.pop(tag).wake()

    def shutdown(self) -> None:
        while self._sleepers:  # malloc must get its pages back as it gave them
            self._sleepers.popitem()[1].wake()
        super().shutdown()

    # vLLM compiles a few small functions (logprobs, min-p, routing, online FP8) whatever the compilation mode.
    # That stalls the first request for many seconds, and needs a C++ compiler.
    @torch.compiler.set_stance("force_eager")
    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        return super().execute_model(*args, **kwargs)

    @torch.compiler.set_stance("force_eager")
    def load_model(self, *args: Any, **kwargs: Any) -> Any:
        return super().load_model(*args, **kwargs)

    @torch.compiler.set_stance("force_eager")
    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        return super().sample_tokens(*args, **kwargs)
