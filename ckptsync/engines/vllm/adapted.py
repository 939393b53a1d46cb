"""Makes an engine with LoRA give every request the synced adapter, and refuse any other. For vLLM 0.36.

The adapter is an ordinary LoRA request, so the scheduler and the choice of a CUDA graph treat it like any other.
"""

import functools
from typing import Any

import msgspec

from ckptsync.engines.vllm.internals import is_target
from ckptsync.engines.vllm.keys import NAME

ADAPTER_ID = (1 << 31) - 1  # vLLM warms up with the lowest numbers
NO_OTHER = (
    "This engine's LoRA adapter comes from a ckptsync.Publisher, and every request gets it. Name none in a request, "
    "and serve other adapters from another engine."
)


def has_slot(config: Any) -> bool:
    return config is not None and is_target(config) and config.lora_config is not None


def guard_requests() -> None:
    from vllm.exceptions import VLLMValidationError
    from vllm.lora.request import LoRARequest
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.engine.input_processor import InputProcessor

    admit, validate = EngineCore.preprocess_add_request, InputProcessor._validate_lora
    adapter = LoRARequest(NAME, ADAPTER_ID, NAME)

    @functools.wraps(admit)
    def admit_with_adapter(core: Any, request: Any) -> Any:
        if not has_slot(core.vllm_config):
            return admit(core, request)
        if request.lora_request is not None:
            raise VLLMValidationError(NO_OTHER)
        # A front end's hashes would lack the adapter's name.
        return admit(core, msgspec.structs.replace(request, lora_request=adapter, block_hashes=None))

    # `LLM.generate` would turn the core's refusal into an empty completion.
    @functools.wraps(validate)
    def validate_unless_other(processor: Any, lora_request: Any) -> Any:
        if lora_request is not None and has_slot(processor.vllm_config):
            raise VLLMValidationError(NO_OTHER)
        return validate(processor, lora_request)

    def unless_synced(call: Any) -> Any:
        @functools.wraps(call)
        def guarded(core: Any, *args: Any, **kwargs: Any) -> Any:
            if has_slot(core.vllm_config):
                raise VLLMValidationError(NO_OTHER)
            return call(core, *args, **kwargs)

        return guarded

    EngineCore.preprocess_add_request, InputProcessor._validate_lora = admit_with_adapter, validate_unless_other
    for name in ("add_lora", "remove_lora", "pin_lora"):
        setattr(EngineCore, name, unless_synced(getattr(EngineCore, name)))


def allow_direct_reload() -> None:
    """Lets vLLM reload a LoRA model in place. It fears missing tensors, but the mirror has them all."""
    from vllm.config import get_current_vllm_config_or_none
    from vllm.model_executor.model_loader.reload import direct

    is_enabled = direct.direct_reload_enabled
    direct.direct_reload_enabled = lambda: has_slot(get_current_vllm_config_or_none()) or is_enabled()


@functools.cache
def seat_adapter() -> None:
    """Makes a worker give the first slot back to the synced adapter before each batch, whatever took it."""
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

    add = LRUCacheWorkerLoRAManager.add_adapter

    @functools.wraps(add)
    def add_or_seat(owner: Any, request: Any) -> Any:
        if (request.lora_name, request.lora_int_id) != (NAME, ADAPTER_ID):
            return add(owner, request)
        manager = owner._adapter_manager
        if manager.lora_index_to_id[0] != ADAPTER_ID:
            manager.remove_all_adapters()
            manager._registered_adapters[ADAPTER_ID] = LoRAModel(ADAPTER_ID, owner.lora_config.max_lora_rank, {})
            manager.activate_adapter(ADAPTER_ID)
        return True

    LRUCacheWorkerLoRAManager.add_adapter = add_or_seat
