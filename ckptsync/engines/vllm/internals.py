"""Every place where ckptsync adds to vLLM's classes or steps around its checks. All of it is for vLLM 0.35."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

from torch import nn

from ckptsync.engines.vllm.settings import NAME
from ckptsync.errors import ReplicaError

SUPPORTED_RELEASE = "0.35"
STEP_RPC = "ckptsync_step"
SERVING_CALL = "ckptsync_set_serving"
NOT_SERVING = "The engine holds no valid weights. It will answer once ckptsync has committed a version."


def add_step_rpc() -> None:
    """vLLM's weight-update RPCs drop return values, so votes need a worker method of their own.

    A worker extension class would do, but there is only one such slot, and it is the user's.
    """
    from vllm.v1.worker.worker_base import WorkerBase

    def step(worker: Any, *args: Any) -> Any:
        return worker.weight_transfer_engine.step(worker, *args)

    setattr(WorkerBase, STEP_RPC, step)


def guard_admission() -> None:
    """vLLM would answer from dummy weights. The engine core is the one door that every front end uses."""
    from vllm.exceptions import VLLMValidationError
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.engine.llm_engine import LLMEngine

    admit, add_request = EngineCore.preprocess_add_request, LLMEngine.add_request

    @functools.wraps(admit)
    def admit_if_serving(core: Any, request: Any) -> Any:
        if not is_serving(core, core.vllm_config):
            raise VLLMValidationError(NOT_SERVING)
        return admit(core, request)

    # `LLM.generate` would turn the core's refusal into an empty completion.
    @functools.wraps(add_request)
    def add_if_serving(engine: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_serving(engine.engine_core, engine.vllm_config):
            raise ReplicaError(NOT_SERVING)
        return add_request(engine, *args, **kwargs)

    def set_serving(core: Any, serving: bool, label: str | None) -> None:
        mark_serving(core, serving)
        if label is not None:
            core.set_weight_version(label)

    EngineCore.preprocess_add_request, LLMEngine.add_request = admit_if_serving, add_if_serving
    setattr(EngineCore, SERVING_CALL, set_serving)


def is_target(config: Any) -> bool:
    return getattr(config.weight_transfer_config, "backend", None) == NAME


def is_dummy(config: Any) -> bool:
    return bool(config.load_config.load_format == "dummy")


def is_serving(core_or_client: Any, config: Any) -> bool:
    return getattr(core_or_client, "ckptsync_serving", not (is_target(config) and is_dummy(config)))


def mark_serving(core_or_client: Any, serving: bool) -> None:
    core_or_client.ckptsync_serving = serving


@contextlib.contextmanager
def quiet_loaders() -> Iterator[None]:
    """Tracing BF16 names into FP8 parameters loads nothing, yet vLLM warns of each one's dtype."""
    logger = logging.getLogger("vllm.model_executor.models.utils")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def waive_load_record(model: nn.Module) -> None:
    """`finish_reload` wants each parameter reported by name. Placement has already checked their every byte."""
    vars(model).pop("_loaded_params", None)


def forget_cached_kv_scales(attention: nn.Module) -> None:
    """The FlashInfer backends fold the kv scales into Python floats on their first forward pass."""
    for name in ("bmm1_scale", "bmm2_scale"):
        if getattr(attention.impl, name, None) is not None:
            setattr(attention.impl, name, None)


def graph_holds_kv_scales(config: Any, attention: Any) -> bool:
    """Whether a captured graph may have this layer's kv scales by value. Unknown backends count as such."""
    mode = config.compilation_config.cudagraph_mode
    if not config.compilation_config.cudagraph_capture_sizes or not (mode and mode.has_full_cudagraphs()):
        return False
    if getattr(attention.impl, "vllm_flash_attn_version", None) == 4:  # it leaves a scale of 1 out of the call
        return True
    return attention.get_attn_backend().get_name() not in ("FLASH_ATTN", "TRITON_ATTN")
