"""Real Megatron-Core models behind the real bridge. Functions run on every rank, through `benchmarks.ranks`."""

import builtins
import sys
import typing
from unittest import mock

import torch
import typing_extensions

from ckptsync.integrations.megatron import MegatronSource
from tests.support.sharded import here

# These modules of the bridge import GPU libraries without a guard. No test runs the code that uses them.
GPU_LIBRARIES = ("transformer_engine", "fla", "modelopt")
NEED_THEM = ("lora_layers", "gpt_full_te_layer_autocast_spec", "modeling_muse_glimmer", "kimi_k3_layers")
NEED_THEM += ("distillation_provider",)


class _Absent(type):
    """Stands for a module, or for any class in one."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent(name, (), {})


def import_megatron():
    """With stand-ins for what needs a GPU."""
    real_import = builtins.__import__

    def importing(name, scope=None, *args, **options):
        if name.partition(".")[0] in GPU_LIBRARIES and (scope or {}).get("__name__", "").endswith(NEED_THEM):
            return _Absent(name, (), {})
        return real_import(name, scope, *args, **options)

    if sys.version_info < (3, 12):  # which Megatron asks for, but needs only for this decorator
        typing.override = typing_extensions.override
    from megatron.core.extensions import transformer_engine as wrappers

    for name, value in list(vars(wrappers).items()):  # Megatron-Core leaves mocks there, which the bridge derives from
        if name.startswith("TE") and isinstance(value, mock.Mock):
            setattr(wrappers, name, type(name, (), {}))
    with mock.patch.object(builtins, "__import__", importing):
        import megatron.bridge
    import megatron.bridge.peft.utils
    from megatron.core.models.common.embeddings import YarnRotaryEmbedding

    torch.cuda.current_device, torch.cuda.Stream = lambda: "cpu", mock.Mock()
    torch.Tensor.cuda = lambda tensor: tensor
    YarnRotaryEmbedding._set_cos_sin_cache = mock.Mock()  # which it makes on the GPU
    megatron.bridge.peft.utils.HAVE_TE = False


def _layers(config, vp_stage=None):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer.identity_op import IdentityOp

    block = get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm", vp_stage=vp_stage)
    for layer in block.layer_specs if config.multi_latent_attention else ():
        layer.submodules.self_attention.submodules.core_attention = IdentityOp  # it has no weights, and needs a GPU
    return block


def build(folder, tp=1, pp=1, ep=1, etp=1, **settings):
    """Loads a checkpoint, with Megatron's own layers in place of Transformer Engine's, which need a GPU."""
    from megatron.bridge import AutoBridge
    from megatron.core import parallel_state

    parallel_state.destroy_model_parallel()
    here.bridge = AutoBridge.from_hf_pretrained(folder)
    provider = here.bridge.to_megatron_provider(load_weights=False)
    settings |= dict(tensor_model_parallel_size=tp, pipeline_model_parallel_size=pp, pipeline_dtype=torch.bfloat16)
    settings |= dict(expert_model_parallel_size=ep, expert_tensor_parallel_size=etp, perform_initialization=False)
    settings |= dict(moe_grouped_gemm=False, moe_permute_fusion=False, gradient_accumulation_fusion=False)
    settings |= dict(apply_rope_fusion=False, persist_layer_norm=False)
    vars(provider).update(settings)
    provider.transformer_layer_spec = _layers
    provider.initialize_model_parallel()
    here.chunks = provider.provide_distributed_model(wrap_with_ddp=False, use_cpu_initialization=True)
    load(folder)
    renew_source()


def load(folder):
    here.bridge.load_hf_weights(here.chunks, folder)


def survey():
    """Of one collection: the kinds of layer that were gathered, and the bytes that are not views of the model."""
    gathered, export = set(), here.bridge.export_hf_weights

    def noting(*args, **options):
        for exported in export(*args, **options):
            gathered.add(exported[0].split(".")[-2])
            yield exported

    tensors = [tensor for chunk in here.chunks for tensor in (*chunk.parameters(), *chunk.buffers())]
    own = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    with mock.patch.object(here.bridge, "export_hf_weights", noting):
        storages = [getattr(value, "tensor", value).untyped_storage() for _, value in here.model.collect()]
    return gathered, sum(storage.nbytes() for storage in storages if storage.data_ptr() not in own)


def exported():
    """What the bridge alone would give."""
    return {name: tensor.clone() for name, tensor in here.bridge.export_hf_weights(here.chunks, show_progress=False)}


def move():
    """Gives every tensor new memory and other values, as a step between offloading and loading would."""
    for chunk in here.chunks:
        chunk._apply(lambda tensor: -tensor)


def offload():
    for chunk in here.chunks:
        for parameter in chunk.parameters():
            parameter.data = parameter.data.clone()
            parameter.untyped_storage().resize_(0)


def add_lora():
    from megatron.bridge.peft.lora import LoRA

    here.chunks = LoRA(target_modules=["linear_fc2", "linear_proj"], dim=8)(here.chunks)


def train_lora():
    generator = torch.Generator().manual_seed(0)
    for name, parameter in (pair for chunk in here.chunks for pair in chunk.named_parameters()):
        if ".adapter." in name:
            parameter.data.copy_(0.1 * torch.randn(parameter.shape, generator=generator))


def renew_source():
    here.model = MegatronSource(here.bridge, here.chunks)


def stack_experts(derived):
    """Maps experts as the bridges of Qwen3.5 and Gemma 4 do, whose other layers need a GPU. gpt-oss derives its own."""
    from megatron.bridge.models.conversion import param_mapping
    from megatron.bridge.models.conversion.mapping_registry import MegatronMappingRegistry

    bridge = here.bridge._model_bridge
    mappings = [mapping for mapping in bridge.mapping_registry().mappings if ".experts." not in mapping.megatron_param]
    stacks = {
        "fc1": ("gate_up", param_mapping.FusedGatedExpertMapping),
        "fc2": ("down", param_mapping.FusedExpertMapping),
    }
    for linear, (stack, kind) in stacks.items():
        kind = type("Derived", (kind,), {}) if derived else kind
        weight = f"decoder.layers.*.mlp.experts.local_experts.*.linear_{linear}.weight"
        mappings.append(kind(weight, f"model.layers.*.mlp.experts.{stack}_proj"))
    with mock.patch.object(type(bridge), "mapping_registry", return_value=MegatronMappingRegistry(*mappings)):
        renew_source()


def with_swapped_columns(state):
    """Two columns of each o_proj, which only the second of two ranks holds."""
    return {name: tensor[:, [*range(254), 255, 254]] if "o_proj" in name else tensor for name, tensor in state.items()}


def publish_with_a_bridge_that_changes_a_tensor():
    """MiMo's bridge does so."""
    kind, hook = type(here.bridge._model_bridge), "maybe_modify_converted_hf_weight"
    with mock.patch.object(kind, hook, lambda bridge, task, tensors, checkpoint: with_swapped_columns(tensors)):
        here.publisher.publish(MegatronSource(here.bridge, here.chunks), timeout=240)
