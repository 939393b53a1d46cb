"""What vLLM 0.35's post-processing does to each layer, as far as that is known. Classes are matched exactly.

A kernel from elsewhere can say so itself, in a class attribute `ckptsync_layout` that subclasses do not inherit.
"""

from typing import Any, Literal, NamedTuple

from torch import nn
from vllm.platforms import current_platform

from ckptsync.quant.scheme import SCALE_SUFFIX

Layout = Literal[
    "kept",  # the live bytes are the checkpoint's
    "rehearsed",  # they are a function of the layer's weights and scales, and computing it changes nothing else
]

LINEAR = ("weight", f"weight{SCALE_SUFFIX}")
EXPERTS = ("w13_weight", "w2_weight", f"w13_weight{SCALE_SUFFIX}", f"w2_weight{SCALE_SUFFIX}")
MLA_DERIVED = ("W_UV", "W_UK_T")
# Hooks whose work a patch cannot outdate. The second picks a CPU kernel that the CPU platform does not use.
NO_WEIGHTS_READ = ("MMEncoderAttention", "VocabParallelEmbedding._finalize_cpu_embedding")

KERNELS: dict[str, Layout] = {
    "UnquantizedLinearMethod": "kept",
    "UnquantizedEmbeddingMethod": "kept",
    "_GateLinearMethod": "kept",
    "Fp8KVCacheMethod": "kept",
    "CompressedTensorsKVCacheMethod": "kept",
    "CutlassFP8ScaledMMLinearKernel": "kept",  # unless it pads, which shows in the shape
    "TritonFp8BlockScaledMMKernel": "kept",
    "CutlassFp8BlockScaledMMKernel": "kept",
    "FlashInferFp8BlockScaledMMKernel": "kept",
    "TritonExperts": "kept",
    "DeepGemmFp8BlockScaledMMKernel": "rehearsed",
    "FlashInferFp8DeepGEMMDynamicBlockScaledKernel": "rehearsed",
    "DeepGemmExperts": "rehearsed",
    "BatchedDeepGemmExperts": "rehearsed",
    "TritonOrDeepGemmExperts": "rehearsed",
    "FlashInferExperts": "rehearsed",
    "TrtLlmFp8ExpertsModular": "rehearsed",
    "TrtLlmFp8ExpertsMonolithic": "rehearsed",
}


class NoPatchError(Exception):
    """Says why this commit must be a reload."""


class Layouts(NamedTuple):
    kernels: dict[str, type]  # by module name
    rehearsed: dict[str, tuple[str, ...]]  # the parameters that each such module's kernel rewrites
    deriving: list[Any]  # modules whose own hook refills tensors from the weights


def _vllm_name(thing: Any) -> str | None:
    return thing.__qualname__ if getattr(thing, "__module__", "").startswith("vllm.") else None


def _kernel(layer: Any, method: Any) -> tuple[type, tuple[str, ...]]:
    """What decides the layer's layout, and the parameters that a rehearsal of it would cover.

    With a scale for each tensor, that is the method itself: it requantizes fused parts, whatever the kernel.
    """
    name = _vllm_name(type(method))
    if name == "Fp8LinearMethod" and method.block_quant:
        return type(method.fp8_linear), LINEAR
    if name == "Fp8MoEMethod" and method.block_quant:
        return method.experts_cls, EXPERTS
    is_w8a8 = name == "CompressedTensorsLinearMethod" and _vllm_name(type(layer.scheme)) == "CompressedTensorsW8A8Fp8"
    if is_w8a8 and layer.scheme.strategy != "tensor" and not layer.scheme.is_static_input_scheme:
        return type(layer.scheme.fp8_linear), ()
    if name == "CompressedTensorsW8A8Fp8MoEMethod" and method.weight_quant.strategy != "tensor":
        return method.experts_cls, ()
    return type(method), ()


def _hook_derives(name: str, module: Any) -> bool:
    """Of a module that has a post-load hook of its own."""
    hook = _vllm_name(module.process_weights_after_loading) or ""
    owner = hook.removesuffix(".process_weights_after_loading")
    if owner in ("Attention", "MLAAttention"):
        inner = _vllm_name(module.impl.process_weights_after_loading) or ""
        no_sinks = inner.startswith("FlashInferImpl.") and module.impl._sinks_source is None
        if no_sinks or inner.startswith("AttentionImplBase."):
            return owner == "MLAAttention"
    elif owner in NO_WEIGHTS_READ or (owner == "MoERunner" and not module._fse_fuse_gate):
        return False
    raise NoPatchError(f"{name or 'the model'} ({type(module).__name__}) has an unknown post-load hook")


def study(model: nn.Module) -> Layouts:
    # On other platforms even unquantized layers are padded or packed.
    if not (current_platform.is_cuda() or type(current_platform).__module__.startswith("ckptsync.")):
        raise NoPatchError(f"the layouts of {type(current_platform).__name__} are unknown")
    layouts = Layouts({}, {}, [])
    for name, module in model.named_modules():
        if (method := getattr(module, "quant_method", None)) is not None:
            kernel, parameters = _kernel(module, method)
            layout = vars(kernel).get("ckptsync_layout") or KERNELS.get(_vllm_name(kernel) or "")
            if layout == "rehearsed" and parameters:
                layouts.rehearsed[name] = parameters
            elif layout != "kept":
                raise NoPatchError(f"{name} uses {kernel.__name__}, whose layout is unknown")
            layouts.kernels[name] = kernel
        is_method = hasattr(module, "create_weights")  # some methods are modules too; their hook takes a layer
        if not is_method and hasattr(module, "process_weights_after_loading") and _hook_derives(name, module):
            layouts.deriving.append(module)
    return layouts
