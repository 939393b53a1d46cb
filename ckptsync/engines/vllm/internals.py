"""Where ckptsync adds to vLLM's classes or steps around its checks. All is for vLLM 0.35 and 0.36.

`launch`, `pause`, `prefix_cache`, `routed_experts`, `sleep` and `turns` do so too, each for its own subject.
`backports` has what differs on 0.34.
"""

import contextlib
import functools
import logging
from collections.abc import Iterable, Iterator
from http import HTTPStatus
from typing import Any
from unittest import mock

import torch
from torch import nn

from ckptsync.engines.vllm import pause
from ckptsync.engines.vllm.keys import COLOCATED, NAME, ONLINE
from ckptsync.errors import NO_WEIGHTS, ReplicaError, UnsupportedError
from ckptsync.formats.scheme import SCALE_SUFFIX

STEP_RPC = "ckptsync_step"
SERVING_CALL = "ckptsync_set_serving"


def add_step_rpc() -> None:
    """Gives every worker a method that runs a step and returns its vote, which vLLM's weight-update RPCs would drop.

    A worker extension class would do, but there is only one such slot, and it is the user's.
    """
    from vllm.v1.worker.worker_base import WorkerBase

    def step(worker: Any, *args: Any) -> Any:
        return worker.weight_transfer_engine.step(worker, *args)

    setattr(WorkerBase, STEP_RPC, step)


def guard_admission() -> None:
    """Makes an engine refuse requests while its weights are not valid, in the core and in each front end."""
    from vllm.exceptions import VLLMValidationError
    from vllm.v1.engine.core import EngineCore, EngineCoreProc
    from vllm.v1.engine.llm_engine import LLMEngine

    admit, add_request = EngineCore.preprocess_add_request, LLMEngine.add_request
    dummy_batch = EngineCoreProc.execute_dummy_batch

    @functools.wraps(admit)
    def admit_if_serving(core: Any, request: Any) -> Any:
        if not is_serving(core, core.vllm_config):
            raise VLLMValidationError(NO_WEIGHTS)
        return admit(core, request)

    # `LLM.generate` would turn the core's refusal into an empty completion.
    @functools.wraps(add_request)
    def add_if_serving(engine: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_serving(engine.engine_core, engine.vllm_config):
            raise ReplicaError(NO_WEIGHTS)
        if refusal := _refusal(engine.engine_core):
            raise ReplicaError(refusal)
        return add_request(engine, *args, **kwargs)

    # Data-parallel MoE engines run one to agree on a pause, and a half-written model could crash in it. They
    # start and stop serving only while all are paused, so none waits for a peer that skips it.
    @functools.wraps(dummy_batch)
    def dummy_batch_if_serving(core: Any) -> None:
        if is_serving(core, core.vllm_config):
            dummy_batch(core)

    def set_serving(core: Any, serving: bool, label: str | None) -> None:
        mark_serving(core, serving)
        if label is not None:
            core.set_weight_version(label)
        if serving:
            pause.release(core)

    EngineCore.preprocess_add_request, LLMEngine.add_request = admit_if_serving, add_if_serving
    EngineCoreProc.execute_dummy_batch = dummy_batch_if_serving
    setattr(EngineCore, SERVING_CALL, set_serving)
    _guard_async_admission()


def _guard_async_admission() -> None:
    from vllm.exceptions import GracefulHTTPError
    from vllm.v1.engine.async_llm import AsyncLLM

    class RefusalError(GracefulHTTPError, ReplicaError):
        """`generate` hides the cause of any error but a few of vLLM's own."""

        def __reduce__(self) -> tuple[Any, ...]:  # so that it can leave a Ray actor
            return ReplicaError, self.args

    add_request = AsyncLLM.add_request

    @functools.wraps(add_request)
    async def add_unless_refused(engine: Any, *args: Any, **kwargs: Any) -> Any:
        if refusal := _refusal(engine.engine_core):
            raise RefusalError(refusal, HTTPStatus.SERVICE_UNAVAILABLE)
        return await add_request(engine, *args, **kwargs)

    AsyncLLM.add_request = add_unless_refused


def refuse_requests(client: Any, reason: str | None) -> None:
    """Makes a front end refuse new requests for this reason, or take them again. Those that it has admitted go on."""
    client.ckptsync_refusal = reason


def _refusal(client: Any) -> str | None:
    return getattr(client, "ckptsync_refusal", None)


def guard_reloading() -> None:
    """Refuses `reload_weights`, which would change the weights under their label.

    The core does the refusing, since an error in a worker would leave the other workers' replies unread.
    """
    from vllm.v1.engine.core import EngineCore

    call = EngineCore.collective_rpc

    @functools.wraps(call)
    def call_unless_reload(core: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        if method == "reload_weights" and is_target(core.vllm_config):
            raise UnsupportedError(
                "This engine takes its weights from a ckptsync.Publisher, so reload_weights is refused. After a "
                "sleep, waking up restores them."
            )
        return call(core, method, *args, **kwargs)

    EngineCore.collective_rpc = call_unless_reload
    _guard_checkpoints()


def _guard_checkpoints() -> None:
    """Refuses a process checkpoint that drops the weights (0.36), which only `reload_weights` could bring back."""
    from vllm.v1.engine.core import EngineCoreProc

    prepare = EngineCoreProc.checkpoint_prepare

    @functools.wraps(prepare)
    def prepare_unless_releasing(core: Any, *args: Any, **kwargs: Any) -> Any:
        release_weights = args[1] if len(args) > 1 else kwargs.get("release_weights")
        if release_weights and is_target(core.vllm_config):
            return (  # vLLM's own way to refuse
                "This engine takes its weights from a ckptsync.Publisher, so vLLM could not reload them from disk "
                "after release_weights=True. Nothing was released. Use release_weights=False, or sleep(level=2)."
            )
        return prepare(core, *args, **kwargs)

    EngineCoreProc.checkpoint_prepare = prepare_unless_releasing


def replica_rank(config: Any) -> int:
    """This worker's place among those of all data-parallel engines. Only MoE engines share one world group."""
    from vllm.distributed import get_world_group

    parallel = config.parallel_config
    return int(parallel.data_parallel_index * parallel.world_size + get_world_group().rank % parallel.world_size)


def workers_on_this_host(config: Any) -> int:
    """The most workers that can be on this host. A worker is not told where Ray puts the others."""
    from vllm.distributed import get_node_count, get_world_group

    parallel = config.parallel_config
    # A dense model's engines are each told that they are alone. Only the elastic limit keeps their number.
    engines = parallel.data_parallel_size_local if parallel.data_parallel_size > 1 else parallel.elastic_ep_max_dp_size
    workers = max(engines, 1) * parallel.local_world_size
    if is_colocated(config):  # every rank of the trainer has one
        workers = -(-get_world_group().world_size // get_node_count())
    return int(min(workers, torch.cuda.device_count() or workers))


def api_servers(config: Any) -> int:
    return int(config.parallel_config._api_process_count)


def is_first_api_server(config: Any) -> bool:
    return bool(config.parallel_config._api_process_rank == 0)


def is_target(config: Any) -> bool:
    return getattr(config.weight_transfer_config, "backend", None) == NAME


def is_colocated(config: Any) -> bool:
    return bool(config.parallel_config.distributed_executor_backend == COLOCATED)


def is_dummy(config: Any) -> bool:
    return bool(config.load_config.load_format == "dummy")


def is_online(config: Any) -> bool:
    return bool((getattr(config.model_config.hf_config, "quantization_config", None) or {}).get(ONLINE))


@contextlib.contextmanager
def without_requantizing() -> Iterator[None]:
    """Leaves fused parts that have one scale as they are. vLLM would take them through FP16, which loses bits."""
    from vllm.model_executor.layers.quantization import fp8
    from vllm.model_executor.layers.quantization.utils import w8a8_utils

    def linear(weight: torch.Tensor, weight_scale: torch.Tensor, logical_widths: Any) -> Any:
        return weight_scale.max(), weight

    def experts(weight: torch.Tensor, scales: torch.Tensor, *_: Any, **__: Any) -> Any:
        return weight, scales.amax(1)

    with (
        mock.patch.object(w8a8_utils, "requantize_with_max_scale", linear),
        mock.patch.object(fp8, "process_fp8_weight_tensor_strategy_moe", experts),
    ):
        yield


def is_serving(core_or_client: Any, config: Any) -> bool:
    """Whether it takes requests. An engine that starts on dummy weights does not, before its first sync."""
    return getattr(core_or_client, "ckptsync_serving", not (is_target(config) and is_dummy(config)))


def mark_serving(core_or_client: Any, serving: bool) -> None:
    core_or_client.ckptsync_serving = serving


@contextlib.contextmanager
def quiet_loaders() -> Iterator[None]:
    """Silences vLLM's warning about each tensor's dtype, while BF16 names are traced into FP8 parameters."""
    logger = logging.getLogger("vllm.model_executor.models.utils")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def waive_load_record(model: nn.Module) -> None:
    """Lets `finish_reload` pass without each parameter's name. Placement has already checked their every byte."""
    vars(model).pop("_loaded_params", None)


def _holder(model: Any, tensors: Iterable[torch.Tensor]) -> Any:
    """What vLLM's direct reload takes for a model that has only these tensors."""
    holder: Any = nn.Module()
    holder._parameters = {str(number): tensor for number, tensor in enumerate(tensors)}
    holder._ckpt_param_names, holder._ckpt_owner = frozenset(), model._ckpt_owner
    holder._ckpt_padding_fill = [  # read by 0.34 alone
        (holder, name) for name, tensor in holder._parameters.items() if is_zeroed_by_reload(tensor)
    ]
    return holder


def view_as_checkpoint(model: nn.Module, tensors: Iterable[torch.Tensor]) -> None:
    """Does to these tensors what `start_reload` does to all."""
    from vllm.model_executor.model_loader.reload.direct import begin_direct_reload

    begin_direct_reload(_holder(model, tensors))


@contextlib.contextmanager
def update_in_progress() -> Iterator[None]:
    """Tells vLLM that an update is under way, outside of which some models' loaders demand the whole checkpoint."""
    from vllm.model_executor.model_loader.reload import lifecycle

    with mock.patch.object(lifecycle, "_weight_update_active", True):
        yield


def post_process(layer: Any) -> None:
    """Does to one layer what `finish_reload` does to each, before the modules' own hooks."""
    vars(layer).pop("_already_called_process_weights_after_loading", None)
    layer.quant_method.process_weights_after_loading(layer)
    if hasattr(layer, "update_param_tp_status"):
        layer.update_param_tp_status()


def deleted_zero_points(model: nn.Module, names: Iterable[str]) -> list[str]:
    """The names of symmetric GPTQ's unused zero points that 0.36 has deleted, and would refuse to load."""
    if not any(hasattr(layer, "qweight") and not hasattr(layer, "qzeros") for layer in model.modules()):
        return []
    return [name for name in names if name.endswith(".qzeros") and ".experts." not in name]


def is_from_checkpoint(tensor: torch.Tensor) -> bool:
    """Whether a loader fills this tensor, as opposed to post-processing."""
    return hasattr(tensor, "_ckpt")


def is_zeroed_by_reload(tensor: torch.Tensor) -> bool:
    """Whether a reload starts by zeroing this tensor, as it does one with padding that no loader writes."""
    return getattr(tensor, "fill_on_reload", False)


def live_block(layer: nn.Module, block: tuple[int, int]) -> tuple[int, int]:
    """What one of a layer's live scales covers. That is less than a `block` where expert shards would cut those."""
    rows, cols = getattr(getattr(layer, "quant_method", None), "weight_scale_refine", None) or (1, 1)
    return block[0] // rows, block[1] // cols


def padded_expert_scales(model: nn.Module) -> list[torch.Tensor]:
    """The scales of expert shards that are padded to whole blocks. A cold start pads them with 1, a reload with 0."""
    layers = (layer for layer in model.modules() if pads_shards(layer))
    return [
        p.data for layer in layers for name, p in layer.named_parameters(recurse=False) if name.endswith(SCALE_SUFFIX)
    ]


def vocabulary_padding(model: nn.Module) -> list[torch.Tensor]:
    """The rows past the vocabulary, which vLLM's loader zeroes. After a sleep they hold anything."""
    layers: list[Any] = [layer for layer in model.modules() if hasattr(layer, "num_org_embeddings_per_partition")]
    rows = ((p.data, layer) for layer in layers for p in layer.parameters(recurse=False) if p.dim())
    return [
        data[layer.num_org_embeddings_per_partition :]
        for data, layer in rows
        if len(data) == layer.num_embeddings_per_partition
    ]


def expert_input_scales(model: nn.Module) -> list[torch.Tensor]:
    """The experts' activation scales. They must be 1 before a load, or compressed-tensors demands the same again."""
    return [p.data for name, p in model.named_parameters() if name.endswith((".w13_input_scale", ".w2_input_scale"))]


def is_unused_input_scale(layer: Any, name: str) -> bool:
    """Whether it is an activation scale of NVFP4 experts whose kernel takes activations as they are."""
    return name.endswith("input_global_scale") and getattr(getattr(layer, "quant_method", None), "use_a16", False)


def holds_only_padding(layer: Any) -> bool:
    """Whether this rank's expert shards are all padding, as the last two of eight are if 1536 is cut into 256s."""
    if not pads_shards(layer):
        return False
    moe = layer.moe_config
    return bool(moe.tp_rank * moe.intermediate_size_per_partition >= moe.intermediate_size)


def pads_shards(layer: nn.Module) -> bool:
    return bool(getattr(getattr(layer, "moe_config", None), "tp_shard_with_padding", False))


def forget_cached_kv_scales(attention: nn.Module) -> None:
    """Drops the Python floats into which the FlashInfer backends fold the kv scales on their first forward pass."""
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
