"""Where vLLM 0.34 needs other treatment than later releases. Each function does what is right for the one installed."""

import contextlib
import functools
import os
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ckptsync.errors import UnsupportedError
from ckptsync.vllm_release import installed_release


@functools.cache
def _is_0_34() -> bool:
    return installed_release() == "0.34"


def choose_direct_reload(has_receiver: Callable[[Any], bool]) -> None:
    """Has 0.34 reload in place wherever there is a receiver, as later releases do by themselves."""
    if not _is_0_34():
        return
    from vllm import envs
    from vllm.v1.worker.worker_base import WorkerBase

    construct = WorkerBase.__init__

    @functools.wraps(construct)
    def construct_and_choose(worker: Any, *args: Any, **kwargs: Any) -> None:
        construct(worker, *args, **kwargs)
        if has_receiver(worker.vllm_config):
            envs.VLLM_RELOAD_MODE = "direct"  # not in os.environ, which other engines would inherit

    WorkerBase.__init__ = construct_and_choose


def direct_reload_refusal(config: Any) -> str | None:
    """The setting, if any, under which vLLM cannot reload in place. 0.34 has no function that names it."""
    if os.environ.get("VLLM_RELOAD_MODE") == "layerwise":  # 0.34's default too, so vLLM's own reading does not tell
        return "VLLM_RELOAD_MODE=layerwise"
    if not _is_0_34():
        from vllm.model_executor.model_loader.reload import direct

        return direct.direct_reload_refusal(config)
    offload = config.offload_config
    if offload.offload_backend != "auto" or offload.prefetch.offload_group_size or offload.uva.cpu_offload_gb:
        return "weight offloading"
    if getattr(config.speculative_config, "draft_lm_head_quantization", None):
        return "draft_lm_head_quantization"
    return None


def check_needs_no_later_release(config: Any) -> None:
    """Refuses a model that 0.34 cannot sync."""
    if _is_0_34() and config.model_config.is_multimodal_model:
        raise UnsupportedError(
            f"{config.model_config.model} is multimodal, and on vLLM 0.34 a commit would empty the engine's cache of "
            "inputs while its front end still counts on it. Install vLLM 0.35 or later."
        )


def keeping_input_cache() -> dict[str, bool]:
    """The arguments of `pause_scheduler` that keep multimodal inputs, which no sync outdates. 0.34 has none."""
    return {} if _is_0_34() else {"reset_mm_cache": False}


def can_keep_routing() -> bool:
    """Whether `routed_experts` works here. It is written for the connector of 0.36."""
    return installed_release() not in ("0.34", "0.35")


def can_sync_adapters() -> bool:
    """Whether `slot` and `adapted` work here. They are written for the LoRA layers of 0.36."""
    return installed_release() not in ("0.34", "0.35")


def scales_that_start_at_one() -> tuple[str, ...]:
    """The kv scales of compressed-tensors whose unset value is 1. From 0.35 on, an unset q_scale has a mark."""
    return ("q_scale", "k_scale", "v_scale") if _is_0_34() else ("k_scale", "v_scale")


def reset_cache_groups(groups: Any) -> None:
    """Has them forget what they know of cached prefixes, apart from the pool's index. On 0.34 that is nothing."""
    for group in () if _is_0_34() else groups:
        group.reset_prefix_cache()


class _AssignScalarsByCopy(TorchFunctionMode):
    """Turns `scales[expert] = scale`, which loads an expert's single scale, into the `copy_` that 0.34 can trace."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__setitem__:
            target, index, value = args
            if type(index) is int and target.dim() == 1 and torch.is_tensor(value) and value.dim() == 0:
                return target[index].copy_(value)
        return func(*args, **kwargs or {})


def plan_loads(model: nn.Module, headers: dict[str, torch.Tensor]) -> Any:
    """Traces where the model's loader puts each tensor.

    0.34 gives up on a tensor that its loader casts, but names the dtype. That tensor is traced again in that dtype.
    """
    from vllm.distributed.weight_transfer.base import ParamMeta
    from vllm.model_executor.model_loader import reload

    def trace(dtypes: dict[str, torch.dtype]) -> Any:
        metas = [ParamMeta(name, dtypes.get(name, t.dtype), tuple(t.shape)) for name, t in headers.items()]
        with _AssignScalarsByCopy() if _is_0_34() else contextlib.nullcontext():
            return reload.plan_loads(model, metas)

    plan, live_dtypes = trace({}), {}
    for name, entry in plan.entries.items() if _is_0_34() else ():
        if cast := re.match(r"casts torch\.b?float\w+ to torch\.(b?float\w+) at copy_", entry.reason or ""):
            live_dtypes[name] = getattr(torch, cast[1])
    if live_dtypes:
        uncast = trace(live_dtypes)
        for name in live_dtypes:
            if uncast.entries[name].writes:
                plan.entries[name], plan.dests[name] = uncast.entries[name], uncast.dests[name]
    return plan


def written_dtype(entry: Any) -> torch.dtype:
    """The dtype of the live tensor that an entry of `plan_loads` fills. On 0.34 the entry was planned in that."""
    return entry.dtype if _is_0_34() else entry.writes[0].dtype or entry.dtype


def flag_padded_parameters(model: Any) -> None:
    """Flags the parameters that `start_reload` zeroes, as 0.35 does. 0.34 only lists them on the model."""
    for module, name in model._ckpt_padding_fill if _is_0_34() else ():
        if (parameter := module._parameters.get(name)) is not None:
            parameter.fill_on_reload = True


def refresh_drafter(model_runner: Any) -> None:
    if _is_0_34():
        model_runner.reset_lora_state()  # the same hook, under its earlier name
    else:
        model_runner.on_target_weights_replaced()
