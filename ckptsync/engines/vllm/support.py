"""Engine settings under which a sync could be silently wrong. They are refused at start-up."""

from typing import Any

from ckptsync.checkpoint.syncable import stated_quantization, why_not_syncable
from ckptsync.engines.vllm import backports
from ckptsync.engines.vllm.drafter import check_drafter, has_drafter
from ckptsync.engines.vllm.internals import is_colocated, is_online, is_target
from ckptsync.engines.vllm.keys import COLOCATED, NAME
from ckptsync.engines.vllm.settings import ONLINE_BLOCKS
from ckptsync.errors import InputError, UnsupportedError

LOAD_FORMATS = (NAME, "dummy", "auto", "hf", "safetensors")


def check_engine(config: Any) -> None:
    """Refuses a `VllmConfig` that has no receiver, or any setting that is not supported."""
    if not is_target(config):
        raise InputError(
            "This engine was started without ckptsync's receiver. Make it with "
            f"""`**ckptsync.vllm_args(model)`, or pass --weight-transfer-config '{{"backend": "{NAME}"}}'."""
        )
    parallel = config.parallel_config
    executor, load_format = parallel.distributed_executor_backend, config.load_config.load_format
    no_direct_reload = backports.direct_reload_refusal(config)
    settings = {
        # These give each part of one deployment an agent of its own, and the parts could differ in version.
        "--data-parallel-external-lb (or --data-parallel-rank)": parallel.data_parallel_external_lb,
        "--data-parallel-hybrid-lb (or --data-parallel-start-rank)": parallel.data_parallel_hybrid_lb,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        # These move experts, or ranks, after a worker has said which slices it needs.
        "--enable-eplb": parallel.enable_eplb,
        "--enable-elastic-ep": parallel.enable_elastic_ep,
        "--enable-fault-tolerance": parallel.enable_fault_tolerance,
        f"--distributed-executor-backend {executor}": executor not in ("uni", "mp", "ray", COLOCATED),
        "--checkpoint-prepare-on-startup": config.model_config.checkpoint_prepare_on_startup,
        "--kv-transfer-config": config.kv_transfer_config is not None,
        "--ec-transfer-config": config.ec_transfer_config is not None,
        # These objects are named by their tokens alone and never overwritten, so they would outlive a commit.
        "object_key_prefix in --aux-output-config": getattr(config.aux_output_config, "object_key_prefix", None),
        f"--load-format {load_format}": load_format not in LOAD_FORMATS,
        str(no_direct_reload): no_direct_reload,
    }
    _refuse(settings)
    if is_colocated(config):
        _check_colocated(parallel)
    _check_quantization(config)
    _check_lora(config)
    check_drafter(config)
    backports.check_needs_no_later_release(config)


def _refuse(settings: dict[str, Any]) -> None:
    """Raises if any of these settings is on."""
    if refused := [setting for setting, is_on in settings.items() if is_on]:
        raise UnsupportedError(f"ckptsync does not support {', '.join(refused)} yet. Start the engine without.")


def _check_colocated(parallel: Any) -> None:
    """Refuses an engine that is more than its tensor-parallel group, over which the votes go."""
    if parallel.pipeline_parallel_size > 1:
        raise UnsupportedError(
            "ckptsync does not support pipeline_parallel_size in a colocated engine. Use tensor_parallel_size, or "
            "serve from processes of their own with `ckptsync serve`."
        )
    if parallel.data_parallel_size > 1:
        raise UnsupportedError(
            "ckptsync does not support data_parallel_size in a colocated engine. Leave it out: every "
            "tensor_parallel_size ranks of the trainer then make an engine of their own."
        )


def _check_quantization(config: Any) -> None:
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config
    from vllm.platforms import current_platform

    if (quant := config.quant_config) is None:
        return
    settings = config.model_config.hf_config.to_dict()
    if not (stated := stated_quantization(settings)) or getattr(quant, "online_quantization_config", None):
        raise UnsupportedError(
            "vLLM cannot update in place the layers that it quantizes online. Give the unquantized model and "
            f"--quantization ({', '.join(ONLINE_BLOCKS)}) to `ckptsync serve` or `ckptsync.vllm_args`, which hold the "
            "same bits in layers that it can. Leave --quantization-config out."
        )
    if reason := why_not_syncable(settings):
        raise UnsupportedError(reason)
    if stated.get("quant_method") == "fp8" and type(quant) is not Fp8Config:
        raise UnsupportedError(f"ckptsync does not support this model's own kind of FP8 ({type(quant).__name__}) yet.")
    if is_online(config) and (has_drafter(config) or current_platform.is_fp8_fnuz()):
        raise UnsupportedError(
            "ckptsync cannot match vLLM's online quantization with a drafter, or on a GPU with fnuz FP8. "
            "Leave --quantization out to get block FP8."
        )


def _check_lora(config: Any) -> None:
    if (lora := config.lora_config) is None:
        return
    if not backports.can_sync_adapters():
        raise UnsupportedError(
            "ckptsync syncs an adapter into vLLM's LoRA slot from vLLM 0.36 on. Install that, or start without "
            "--enable-lora to get the adapter merged into the weights."
        )
    settings = {
        "--fully-sharded-loras": lora.fully_sharded_loras,
        "--enable-tower-connector-lora": lora.enable_tower_connector_lora,
        "--default-mm-loras": lora.default_mm_loras,
    }
    _refuse(settings)
    if config.model_config.is_moe and "experts" in (lora.target_modules or ["experts"]):
        raise UnsupportedError(
            "ckptsync syncs no adapter on routed experts into vLLM's LoRA slot. Name the other layers in "
            "--lora-target-modules, such as qkv_proj o_proj, or start without --enable-lora to get the adapter merged."
        )


def check_store(config: Any) -> None:
    """Refuses an engine that cannot follow a store, or catch up from one."""
    if config.lora_config is not None:
        raise UnsupportedError(
            "A store holds no LoRA adapter apart from its weights, so an engine with --enable-lora cannot follow one. "
            "Give only the publisher's own address, or start without --enable-lora to get the adapter merged."
        )


def check_front_end(config: Any, engines: int) -> None:
    """Refuses a front end that drives only some of the data-parallel engines. `engines` is how many it does."""
    parallel = config.parallel_config
    if engines != parallel.data_parallel_size:
        raise UnsupportedError(
            f"This process drives {engines} of {parallel.data_parallel_size} data-parallel engines (VLLM_DP_SIZE), "
            "which share their experts and must commit together. Use an AsyncLLM with data_parallel_size, or "
            "`ckptsync serve --data-parallel-size`."
        )


def check_process(config: Any, in_process: bool) -> None:
    """Refuses a colocated engine whose core has a process of its own, since its ranks could not commit at one point."""
    if is_colocated(config) and not in_process:
        raise UnsupportedError(
            f"ckptsync supports the {COLOCATED} executor only with a vllm.LLM in the trainer's own processes. For a "
            "server or an AsyncLLM, leave --distributed-executor-backend out."
        )


def check_in_flight(config: Any, in_flight: str, in_process: bool) -> None:
    """Refuses an in-flight setting that this engine cannot honour."""
    scheduler = config.scheduler_config.scheduler_cls
    other_caches = {
        "the routing that --enable-return-routed-experts stores before vLLM 0.36": (
            config.aux_output_config.enabled and not backports.can_keep_routing()
        ),
        f"the prefix cache of --scheduler-cls {scheduler}": scheduler and config.cache_config.enable_prefix_caching,
    }
    if in_flight == "keep" and (refused := [cache for cache, is_on in other_caches.items() if is_on]):
        raise UnsupportedError(
            f"With in-flight setting 'keep', later requests could reuse {' and '.join(refused)} from the old "
            "weights. Use 'recompute'."
        )
    if in_flight in ("wait", "abort") and in_process:
        cure = "Use 'recompute'" + ("." if is_colocated(config) else ", or unset VLLM_ENABLE_V1_MULTIPROCESSING.")
        raise UnsupportedError(f"In-flight setting {in_flight!r} needs the engine in a process of its own. {cure}")
