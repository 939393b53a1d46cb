"""A tiny config for each generative architecture that both transformers and vLLM have."""

import copy

import torch
import transformers
from transformers.models.auto import modeling_auto

WIDTH = 256
SIZES = dict.fromkeys(["hidden_size", "d_model", "n_embd", "embed_dim", "word_embed_proj_dim"], WIDTH)
SIZES |= dict.fromkeys(["out_hidden_size", "projection_dim", "text_hidden_size", "output_dim"], WIDTH)
SIZES |= dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"], 2)
SIZES |= dict.fromkeys(["num_key_value_heads", "num_kv_heads", "num_global_key_value_heads"], 2)
SIZES |= dict.fromkeys(["head_dim", "global_head_dim", "q_lora_rank", "v_head_dim", "qk_nope_head_dim"], 128)
SIZES |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4)
SIZES |= dict.fromkeys(["num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "num_experts_per_token"], 2)
SIZES |= dict.fromkeys(["n_group", "topk_group", "n_groups", "mamba_n_groups"], 1)
SIZES |= dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2)
SIZES |= dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], 512)
INNER = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "intermediate_size_mlp", "n_inner", "mlp_dim")
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth", "encoder_layers", "decoder_layers")
DEPTH = 4

# What the defaults leave open, or what does not follow from the sizes above.
SETTINGS = {}


def model_types():
    """With the name of the class that transformers saves in a config."""
    from vllm.model_executor.models import registry

    ours = {*registry._TEXT_GENERATION_MODELS, *registry._MULTIMODAL_MODELS, *registry._TRANSFORMERS_SUPPORTED_MODELS}
    theirs = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    theirs += (
        modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    )
    theirs += (modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,)
    names = {name for mapping in theirs for name in mapping.values() if name in ours}
    return {name: getattr(transformers, name).config_class.model_type for name in sorted(names)}


def _shrunk(settings):
    depth = next((settings[key] for key in DEPTHS if type(settings.get(key)) is int), 0)
    small = {}
    for key, value in settings.items():
        if isinstance(value, dict) and key.endswith("config"):
            value = _shrunk(value)
        elif type(value) is int and value > 0:
            if key.endswith(INNER):
                value = 384
            elif key in DEPTHS:
                value = min(value, DEPTH)
            elif key.endswith(("token_id", "token_index")) and value >= SIZES["vocab_size"]:
                value = 300 + value % 200
            elif not (key == "head_dim" and "qk_rope_head_dim" in settings):
                value = SIZES.get(key, value)
        elif isinstance(value, list) and len(value) == depth > DEPTH:  # one for each layer
            kinds = [kind for number, kind in enumerate(value) if kind not in value[:number]]
            value = [SIZES.get(key, kind) for kind in ([value[0]] * DEPTH + kinds)[-DEPTH:]]
        small[key] = value
    return small


def _merged(settings, changes):
    nested = {k: _merged(settings[k], v) for k, v in changes.items() if k.endswith("config") and settings.get(k) and v}
    return settings | changes | nested


def tiny_config(architecture):
    kind = getattr(transformers, architecture).config_class
    settings = _merged(_shrunk(kind().to_dict()), SETTINGS.get(kind.model_type, {}))
    return kind.from_dict(copy.deepcopy(settings) | {"architectures": [architecture]})


def tiny_model(architecture, most=60_000_000):
    """Every value is random, so that no two tensors are alike."""
    with torch.device("meta"):
        model = getattr(transformers, architecture)._from_config(tiny_config(architecture), dtype=torch.bfloat16)
    assert (size := model.num_parameters()) < most, f"{size:,} parameters"
    model.to_empty(device="cpu").tie_weights()
    noise = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)) / 8
    for number, tensor in enumerate(model.state_dict().values()):
        values = noise.roll(997 * number).repeat(tensor.numel() // len(noise) + 1)[: tensor.numel()]
        tensor.copy_((values if tensor.is_floating_point() else values * 0).view(tensor.shape))
    return model
