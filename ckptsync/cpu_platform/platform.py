"""What vLLM is told about this platform, and which configurations it refuses."""

import functools
import os
from typing import TYPE_CHECKING, Any, ClassVar

from vllm.platforms.cpu import CpuPlatform

from ckptsync.vllm_release import installed_release

from .loopback import confine_stores

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Left unset, vLLM takes 90% of the machine's memory.
DEFAULT_KV_CACHE_BYTES = 512 << 20
# The only page size that vLLM's CPU backend for MLA has.
PAGE_TOKENS = 16
MOE_BACKEND = "ckptsync_cpu"
QUANTIZATIONS = {"fp8", "fp8_per_tensor", "fp8_per_block", "compressed-tensors", "modelopt", "quark"}
QUANTIZATIONS |= {"modelopt_fp4", "gptq", "auto_gptq"}


def refuse(features: dict[str, Any]) -> None:
    """Raises if any of the named features is in use."""
    if used := [name for name, value in features.items() if value]:
        raise NotImplementedError(
            f"The CPU platform (CKPTSYNC_CPU=1) cannot run {', '.join(used)}. Use a GPU for that."
        )


class PlainCpuPlatform(CpuPlatform):
    """vLLM's CPU platform without the C++ extension and triton-cpu, which the CUDA wheel lacks."""

    moe_backends: ClassVar[dict[str, type]] = {MOE_BACKEND: object}  # a worker fills it in; others need the name
    # The Ray executor places workers only on accelerators. Ray takes their number on trust: `ray start --num-gpus`.
    ray_device_key = "GPU"

    def __init__(self) -> None:
        super().__init__()
        confine_stores()

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def import_kernels(cls) -> None:
        """Does nothing, since there is no extension to import."""

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """Does nothing, since Triton is never used."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "ckptsync.cpu_platform.communicator.Communicator"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "ckptsync.cpu_platform.lora.Punica"

    @classmethod
    def get_moe_backends(cls) -> dict[str, type]:
        return cls.moe_backends

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        wanted = attn_selector_config
        cache_dtype = wanted.kv_cache_dtype or "auto"
        plain = cache_dtype in ("auto", "bfloat16", "float16")
        e4m3 = cache_dtype in ("fp8", "fp8_e4m3")
        refuse(
            {
                "sparse attention": wanted.use_sparse,
                "attention that is not causal": wanted.use_non_causal,
                "reference sliding windows": wanted.use_rswa,
                "kv scales for each head": wanted.use_per_head_quant_scales,
                f"a kv cache in {cache_dtype}": not (plain or e4m3),
                "MLA with an FP8 kv cache": wanted.use_mla and e4m3,
            }
        )
        if wanted.use_mla:
            return "vllm.v1.attention.backends.mla.cpu_mla.CPUMLABackend"
        return "ckptsync.cpu_platform.attention.PagedBackend"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """Sets 16 tokens a page. The parent's 128 would keep short prompts out of the prefix cache."""
        if not vllm_config.cache_config.user_specified_block_size:
            vllm_config.cache_config.block_size = PAGE_TOKENS
        model = vllm_config.model_config
        if model is not None and model.is_hybrid and (backends := cls._find_non_ssm_backends(vllm_config)):
            cls._align_hybrid_block_size(vllm_config, backends[0])  # a page must have room for a recurrent state

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        """Fits a config to this platform, in place of the parent's method, which demands triton-cpu."""
        from vllm.config import CompilationMode

        _refuse_unsupported(vllm_config)
        model, cache = vllm_config.model_config, vllm_config.cache_config
        parallel, scheduler = vllm_config.parallel_config, vllm_config.scheduler_config

        if vllm_config.aux_output_config.enabled:
            _allow_routed_experts()
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "ckptsync.cpu_platform.worker.PlainCpuWorker"
        if cache.kv_cache_memory_bytes is None:
            cache.kv_cache_memory_bytes = DEFAULT_KV_CACHE_BYTES
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.compilation_config.cudagraph_capture_sizes = []
        vllm_config.kernel_config.enable_jit_warmup = False

        if model is not None and model.use_mla:
            # vLLM's CPU backend for MLA prefills a prompt only in one piece.
            cache.block_size = PAGE_TOKENS
            cache.enable_prefix_caching = False
            scheduler.enable_chunked_prefill = False
            scheduler.max_num_batched_tokens = max(scheduler.max_num_batched_tokens, model.max_model_len)

        # OpenMP does not survive a fork.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
        # The cores are shared with a trainer, so no worker may claim some for itself.
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        # With OpenMP's default of 300,000, one other busy process makes a step five times slower.
        os.environ.setdefault("GOMP_SPINCOUNT", "5000")


@functools.cache
def _allow_routed_experts() -> None:
    """Takes routed experts off 0.36's list of what its CPU model runner lacks, since the worker adds them."""
    from vllm.config import VllmConfig

    lacking = VllmConfig._get_standalone_cpu_model_runner_unsupported_features

    def still_lacking(config: Any) -> list[str]:
        return [feature for feature in lacking(config) if feature != "routed-expert auxiliary outputs"]

    VllmConfig._get_standalone_cpu_model_runner_unsupported_features = still_lacking


def _refuse_unsupported(config: "VllmConfig") -> None:
    is_old = installed_release() in ("0.34", "0.35")
    refuse(
        {
            "speculative decoding": config.speculative_config is not None,
            "--enable-return-routed-experts before vLLM 0.36": is_old and config.aux_output_config.enabled,
            "LoRA before vLLM 0.36": is_old and config.lora_config is not None,
            "dual-batch overlap": config.parallel_config.enable_dbo,
            "context parallelism": config.parallel_config.decode_context_parallel_size > 1
            or config.parallel_config.prefill_context_parallel_size > 1,
        }
    )
    if (model := config.model_config) is not None:
        recurrent, lora = model.is_hybrid or model.is_attention_free, config.lora_config
        adapts_experts = model.is_moe and lora is not None and "experts" in (lora.target_modules or ["experts"])
        refuse(
            {
                "LoRA on routed experts, which --lora-target-modules can leave out": adapts_experts,
                "state-space layers before vLLM 0.36": recurrent and is_old,
                "--use-replayssm": recurrent and getattr(config.cache_config, "use_replayssm", False),
                f"{model.quantization} quantization": model.quantization not in (None, *QUANTIZATIONS),
            }
        )
