"""The post-load hooks that modules have of their own, which vLLM runs after all kernels' post-processing."""

from typing import Any, NamedTuple

from torch import nn

from ckptsync.engines.vllm.units import HOOK

MLA_DERIVED = ("W_UV", "W_UK_T")
# Hooks whose work a patch cannot outdate. The second picks a CPU kernel that the CPU platform does not use.
NO_WEIGHTS_READ = ("MMEncoderAttention", "VocabParallelEmbedding._finalize_cpu_embedding")


class Hooks(NamedTuple):
    deriving: bool  # one refills `MLA_DERIVED` from the weights, and leaves those as they are
    unknown: dict[str, nn.Module]  # these may rewrite any tensor under their module


def _vllm_name(hook: Any) -> str:
    return hook.__qualname__ if getattr(hook, "__module__", "").startswith("vllm.") else ""


def _derives(module: Any) -> bool | None:
    """Whether a module's hook derives tensors from its weights. None if the hook is not known."""
    owner = _vllm_name(getattr(module, HOOK)).removesuffix(f".{HOOK}")
    if owner in ("Attention", "MLAAttention"):
        inner = _vllm_name(getattr(module.impl, HOOK))
        no_sinks = inner.startswith("FlashInferImpl.") and module.impl._sinks_source is None
        if no_sinks or inner.startswith("AttentionImplBase."):
            return owner == "MLAAttention"
    elif owner in NO_WEIGHTS_READ or (owner == "MoERunner" and not module._fse_fuse_gate):
        return False
    return None


def find_hooks(model: nn.Module) -> Hooks:
    """Sorts the model's hooks by what they may write."""
    # Some quantization methods are modules too. Their hook takes a layer, and is probed with it.
    modules = {name: m for name, m in model.named_modules() if hasattr(m, HOOK) and not hasattr(m, "create_weights")}
    derives = {name: _derives(module) for name, module in modules.items()}
    return Hooks(any(derives.values()), {name: modules[name] for name in modules if derives[name] is None})
