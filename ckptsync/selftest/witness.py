"""A vLLM worker extension that reports what the model holds, and makes a commit fail on request.

It shares no code with the rest of ckptsync, so that it can judge it.
"""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

FAULT = "planted fault"


def held_by(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Every tensor of every module but the kv cache, and the kv scales that are Python floats."""
    for prefix, module in model.named_modules():
        for name, value in {**vars(module), **module._parameters, **module._buffers}.items():
            if name != "kv_cache" and (isinstance(value, torch.Tensor) or name.endswith("_scale_float")):
                yield f"{prefix}.{name}", value


def _describe(value: Any) -> str:
    if not isinstance(value, torch.Tensor) or value.is_meta:
        return repr(value)
    if value.numel() == 1:
        return f"{value.item()!r} {value.dtype}"
    plain = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())
    content = hashlib.sha256(plain.view(-1).view(torch.uint8).numpy().data).hexdigest()[:16]
    return f"{content} {value.dtype} {list(value.shape)} {value.stride()}"


def contents_of(model: nn.Module) -> dict[str, str]:
    return {name: _describe(value) for name, value in held_by(model)}


class Witness:
    # These are the worker's, which vLLM makes a subclass of this.
    get_model: Callable[[], nn.Module]
    model_runner: Any
    rank: int

    def contents(self) -> dict[str, str]:
        return contents_of(self.get_model())

    def addresses(self) -> dict[str, int]:
        return {name: value.data_ptr() for name, value in held_by(self.get_model()) if torch.is_tensor(value)}

    def graphs_captured(self) -> int:
        from vllm.compilation.counter import compilation_counter

        return int(compilation_counter.num_cudagraph_captured)

    def fail_next_commit(self, rank: int) -> None:
        """Makes the next commit fail after its bytes are written, as it tells the model runner."""
        runner = self.model_runner
        hook = "on_target_weights_replaced" if hasattr(runner, "on_target_weights_replaced") else "reset_lora_state"

        def faulty() -> None:
            delattr(runner, hook)
            raise MemoryError(FAULT)

        if self.rank == rank:
            setattr(runner, hook, faulty)
