"""Builds vLLM's own model on the meta device, and traces what its loader does with a checkpoint's headers.

This patches vLLM and torch for good, so it belongs in a process of its own. No kernel is chosen, and none runs.
"""

import contextlib
import functools
import importlib
import json
import math
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

from ckptsync.checkpoint.choice import SINGLE
from ckptsync.checkpoint.config import CONFIG
from ckptsync.checkpoint.inquiry import Blueprint, Headers
from ckptsync.checkpoint.recipe import UNSHARDED, Sharding, pattern_of
from ckptsync.checkpoint.shards import DTYPES
from ckptsync.engines.vllm import internals, placement
from ckptsync.errors import describe

META = torch.device("meta")
MOST_REJECTIONS = 40
_READS = (torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.cpu, torch.Tensor.__float__, torch.Tensor.__int__)
_COMPANIONS = (".py", ".json", ".txt", ".model", ".jinja", ".tiktoken")


def prepare() -> None:
    """Patches vLLM so that it builds models without a device. Call it once, before anything else here."""
    from vllm.platforms import current_platform

    platform: Any = type(current_platform)
    platform.current_device = staticmethod(lambda: META)
    if current_platform.is_cpu():
        import vllm.v1.worker.cpu.shm  # noqa: F401  (it replaces torch's streams and events)

        platform.import_kernels = platform.check_and_update_config = classmethod(lambda *_: None)
        for activation in ("gelu_new", "gelu_fast", "gelu_quick"):  # of the extension, which layers only look up
            setattr(torch.ops._C, activation, None)
    else:
        torch.cuda.Stream = torch.cuda.Event = mock.MagicMock  # type: ignore[misc]

    from vllm.config import ModelConfig
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.models import registry
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    registry._run_in_subprocess = lambda inspect: inspect()
    ModelConfig._supports_multimodal_inputs = lambda config: config.is_multimodal_model  # without the processor's files
    _choose_no_kernels()
    platform.get_attn_backend_cls = classmethod(_attention_backend)

    load_expert = RoutedExperts.weight_loader

    @functools.wraps(load_expert)
    def load_first_and_last(layer: Any, param: Any, loaded_weight: Any, *args: Any, **kwargs: Any) -> Any:
        """Loads only the first and last expert of a stack. Separate ones were thinned out before."""
        name = getattr(loaded_weight, "_name", None)  # only a trace has one
        is_alone = loaded_weight.dim() == 3 or not name or re.search(r"\.experts\.\d+\.", name)
        expert = kwargs.get("expert_id", args[2] if len(args) > 2 else 0)
        if is_alone or expert in (0, layer.global_num_experts - 1):
            return load_expert(layer, param, loaded_weight, *args, **kwargs)
        return True

    RoutedExperts.weight_loader = load_first_and_last


def _choose_no_kernels() -> None:
    """Stubs vLLM's choice of kernels, so that it builds formats for which this machine has none."""
    from vllm.model_executor.layers.fused_moe.oracle import fp8, int8, int_wna16, mxfp4, nvfp4, unquantized

    backends = {
        "unquantized": unquantized.UnquantizedMoeBackend.TRITON,
        "fp8": fp8.Fp8MoeBackend.TRITON,
        "mxfp8": fp8.Fp8MoeBackend.MARLIN,
        "int8": int8.Int8MoeBackend.TRITON,
        "wna16": int_wna16.WNA16MoEBackend.TRITON,
        "nvfp4": nvfp4.NvFp4MoeBackend.MARLIN,
        "mxfp4": mxfp4.Mxfp4MoeBackend.MARLIN,
        "deepseek_v4_mxfp4": mxfp4.Mxfp4MoeBackend.MARLIN,
    }
    answers: dict[str, Any] = {f"select_{kind}_moe_backend": (backend, _Kernel) for kind, backend in backends.items()}
    answers |= {f"init_{kind}_linear_kernel": mock.Mock() for kind in ("fp8", "int8", "mxfp4", "mxfp8", "nvfp4")}
    answers |= {"choose_mp_linear_kernel": mock.Mock(__name__="kernel"), "expose_input_quant_key": None}
    for module_name in ("kernels.linear", "layers.fused_moe.oracle.mxfp8"):
        importlib.import_module(f"vllm.model_executor.{module_name}")
    for name, module in list(sys.modules.items()):  # where they are defined, and wherever they are imported by now
        if name.startswith("vllm."):
            for function in answers.keys() & vars(module).keys():
                setattr(module, function, lambda *_, answer=answers[function], **__: answer)


class _Kernel:
    """Stands for the experts' kernel."""

    @staticmethod
    def is_monolithic() -> bool:
        return False


def _attention_backend(platform: Any, selected: Any, attn_selector_config: Any, **_: Any) -> str:
    return f"{__name__}.{'LatentAttention' if attn_selector_config.use_mla else 'Attention'}"


class _AttentionKernel(mock.MagicMock):
    dcp_world_size, supports_quant_query_input, use_shardq = 1, False, False

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()


class Attention(TritonAttentionBackend):
    """Stands for every attention backend. The choice has no bearing on the weights."""

    @staticmethod
    def get_impl_cls() -> Any:
        return _AttentionKernel


class LatentAttention(Attention):
    is_mla = staticmethod(lambda: True)


class _AllOnMeta(TorchFunctionMode):
    """Sends GPU workspaces to the meta device, and gives ones to a layer that reads a constant from there."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _READS and args[0].is_meta:
            return func(torch.ones_like(args[0], device="cpu"))
        device = kwargs.get("device")
        if isinstance(device, int) or "cuda" in str(device):
            kwargs = kwargs | {"device": META}
        return func(*args, **kwargs)


def _join_ranks(sharding: Sharding) -> None:
    """Makes this process the first rank of an engine, with no process group."""
    from vllm.distributed import parallel_state

    def group(size: int) -> SimpleNamespace:
        backend = SimpleNamespace(size=lambda: size, rank=lambda: 0)
        places = dict(world_size=size, rank=0, rank_in_group=0, local_rank=0, ranks=list(range(size)), device=META)
        ends = dict(is_first_rank=True, is_last_rank=True)
        return SimpleNamespace(**places, **ends, device_group=backend, cpu_group=backend, device_communicator=None)

    tp, dp = sharding.tensor_parallel, sharding.data_parallel
    for name, size in dict(_WORLD=tp * dp, _EP=tp * dp, _TP=tp, _DP=dp, _PP=1, _PCP=1, _DCP=1).items():
        setattr(parallel_state, name, group(size))


class Built(NamedTuple):
    model: nn.Module
    config: Any
    offered: dict[str, str]  # the modules that ask whether to quantize, and the name under which each does
    skipped: set[str]  # those of these modules that the config's list covers
    unclear: set[str]  # those of which it covers only some parts


def build(
    blueprint: Blueprint,
    sharding: Sharding = UNSHARDED,
    quantized: Collection[str] | None = None,
    headers: Headers | None = None,
) -> Built:
    """Builds the model. With `quantized`, exactly the layers with those prefixes are FP8, whatever the config lists.

    vLLM looks into the `headers` for an untied head, and for the layers that GPTQ and AWQ have left unquantized.
    """
    from vllm.model_executor.layers.quantization import fp8
    from vllm.model_executor.model_loader.utils import initialize_model

    asked: dict[int, tuple[nn.Module, str]] = {}
    verdicts: dict[str, bool | None] = {}
    get_method, is_skipped = fp8.Fp8Config.get_quant_method, fp8.is_layer_skipped

    def note_layer(config: Any, layer: nn.Module, prefix: str) -> Any:
        asked[id(layer)] = layer, prefix
        return get_method(config, layer, prefix)

    def note_verdict(prefix: str, **options: Any) -> bool:
        verdicts[prefix] = None
        try:
            verdicts[prefix] = is_skipped(prefix=prefix, **options)
        except ValueError:  # the config lists only some parts of a fused layer
            if quantized is None:
                raise
        return bool(verdicts[prefix]) if quantized is None else prefix not in quantized

    with (
        _configured(blueprint, sharding, headers) as config,
        mock.patch.object(fp8.Fp8Config, "get_quant_method", note_layer),
        mock.patch.object(fp8, "is_layer_skipped", note_verdict),
        _current(config),
        META,
        _AllOnMeta(),
    ):
        model = initialize_model(config)
    prefixes = ((name, asked[id(module)][1]) for name, module in model.named_modules() if id(module) in asked)
    offered = {name: prefix for name, prefix in prefixes if prefix in verdicts}
    skipped = {name for name, prefix in offered.items() if verdicts[prefix]}
    return Built(model, config, offered, skipped, {n for n, prefix in offered.items() if verdicts[prefix] is None})


@contextlib.contextmanager
def _configured(blueprint: Blueprint, sharding: Sharding, headers: Headers | None) -> Iterator[Any]:
    from vllm import EngineArgs

    with tempfile.TemporaryDirectory() as folder:
        for file in Path(blueprint.folder).iterdir() if blueprint.folder else ():
            if file.suffix in _COMPANIONS and file.name != CONFIG:
                Path(folder, file.name).symlink_to(file.resolve())
        Path(folder, CONFIG).write_text(json.dumps(blueprint.config))
        if headers:
            Path(folder, SINGLE).write_bytes(_without_values(headers))
        args = dict(skip_tokenizer_init=True, load_format="dummy", enforce_eager=True, config_format="hf")
        args |= dict(trust_remote_code=blueprint.trust_remote_code, **blueprint.engine_args)
        config = EngineArgs(model=folder, generation_config="vllm", **args).create_engine_config()
        # Set afterwards, so that vLLM looks for no devices and opens no ports.
        parallel = config.parallel_config
        if not config.model_config.is_moe:  # each engine of a dense model is alone
            sharding = Sharding(sharding.tensor_parallel)
        parallel.tensor_parallel_size = parallel.world_size = sharding.tensor_parallel
        parallel.data_parallel_size, parallel.enable_expert_parallel = sharding.data_parallel, sharding.expert_parallel
        config.model_config.verify_with_parallel_config(parallel)
        config.device_config.device = META
        _join_ranks(sharding)
        yield config


def _without_values(headers: Headers) -> bytes:
    """Returns the start of a safetensors file that has these headers."""
    dtypes = {dtype: name for name, dtype in DTYPES.items()}
    text = json.dumps({name: {"dtype": dtypes.get(t.dtype, "U8"), "shape": t.shape} for name, t in headers.items()})
    return len(text).to_bytes(8, "little") + text.encode()


@contextlib.contextmanager
def _current(config: Any) -> Iterator[None]:
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype

    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        mock.patch.object(type(current_platform), "device_type", META.type),
    ):
        yield


class Trace(NamedTuple):
    entries: dict[str, Any]  # of vLLM's load plan, for the tensors that the loader took
    failures: dict[str, BaseException]  # for the others
    made_up: Counter[int]  # by storage, the elements that the loader supplies itself, such as Whisper's bias for k

    @property
    def rejected(self) -> dict[str, str]:
        return {name: brief(failure) for name, failure in self.failures.items()}


class _MadeUp(TorchFunctionMode):
    """Counts the elements that are copied from no checkpoint tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counter[int]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.copy_ and type(args[0]) is type(args[1]) is torch.Tensor:
            self.counts[args[0].untyped_storage()._cdata] += args[0].numel()
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def loading(built: Built) -> Iterator[None]:
    with _current(built.config), internals.update_in_progress(), internals.quiet_loaders():
        yield


def trace(built: Built, headers: Headers) -> Trace:
    """Traces the loader over `headers`. If it fails on a tensor, it is traced again without that one.

    Tensors with similar names that fail too are left out in the same attempt.
    """
    from vllm.model_executor.model_loader.reload.direct import loadable_tensors

    model: Any = built.model
    model._ckpt_param_names, model._direct_reload_begun = frozenset(), True  # as between start_reload and its finish
    for _, tensor in loadable_tensors(model):
        tensor._ckpt = None
    load, handed = model.load_weights, list[str]()

    def noted(weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            handed.append(name)
            yield name, tensor

    def failure_of(name: str) -> BaseException | None:
        try:
            placement.trace(model, {name: headers[name]})
        except RuntimeError as error:
            return error.__cause__
        return None

    rest, failures = dict(sorted(headers.items())), dict[str, BaseException]()
    entries = {}
    with mock.patch.object(model, "load_weights", lambda weights: load(noted(weights))), loading(built):
        for _ in range(MOST_REJECTIONS):
            handed.clear()
            try:
                with _MadeUp() as made_up:
                    entries = placement.trace(model, rest).entries
                break
            except RuntimeError as error:
                failure = error.__cause__ or error
                if not handed:
                    raise
            if str(failure).startswith("load plan:"):  # as for a loader that combines a weight with its scale
                named = [name for name in re.findall(r"[\w.]+", str(failure)) if name in rest] or handed[-1:]
                modules = {pattern_of(name).rpartition(".")[0] for name in named}
                found = {name: failure for name in rest if pattern_of(name).rpartition(".")[0] in modules}
            else:
                # A loader may read ahead, so the culprit is the last tensor that fails in the same way on its own.
                suspects = handed[::-1]
                culprit = next((name for name in suspects if repr(failure_of(name)) == repr(failure)), suspects[0])
                alike = {name: failure_of(name) for name in rest if pattern_of(name) == pattern_of(culprit)}
                found = {name: own for name, own in alike.items() if own} | {culprit: failure}
            failures |= found
            rest = {name: header for name, header in rest.items() if name not in failures}
    return Trace(entries, failures, made_up.counts)


def brief(error: BaseException) -> str:
    """Describes an error in one short line. vLLM's may list every parameter or architecture that there is."""
    text = re.split(r" The available parameters| Supported architectures| \[type=", describe(error))[0]
    return " ".join(text.split())[:300].rstrip(".: ")


def written_name(write: Any) -> str:
    """Returns the name of the parameter that a traced write goes to."""
    return f"{write.module}.{write.tensor}".lstrip(".")


def written(entries: Iterable[Any]) -> Counter[str]:
    """Counts how many elements of each parameter the traced writes fill."""
    counts: Counter[str] = Counter()
    for entry in entries:
        for write in entry.writes or ():
            counts[written_name(write)] += math.prod(write.dst.shape)
    return counts


def is_full(module: Any, tensor: torch.Tensor, count: int) -> bool:
    """Whether `count` elements are all that the loader should write. Only two experts are traced."""
    if hasattr(module, "num_embeddings_per_partition") or internals.is_zeroed_by_reload(tensor):
        return count > 0  # padded
    experts = getattr(module, "global_num_experts", 1) if tensor.dim() else 1
    return count * experts >= tensor.numel() * min(experts, 2)
