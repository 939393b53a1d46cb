"""A tiny config for each generative architecture that both transformers and vLLM have."""

import copy

import torch
import transformers
from transformers.models.auto import modeling_auto

WIDTH = 256
SIZES = dict.fromkeys(["hidden_size", "d_model", "n_embd", "embed_dim", "word_embed_proj_dim"], WIDTH)
SIZES |= dict.fromkeys(["out_hidden_size", "projection_dim", "text_hidden_size", "output_dim"], WIDTH)
SIZES |= dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"], 2)
SIZES |= dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2)
SIZES |= dict.fromkeys(["unpadded_vocab_size"], 512)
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

DROP = object()
SLIDING = dict(layer_types=["sliding_attention", "full_attention"] * 2)
HEAD = dict(head_dim=128, num_key_value_heads=2)
DEEPSEEK = dict(topk_method="noaux_tc", scoring_func="sigmoid")
MAMBA = dict(mamba_n_heads=8, mamba_d_head=64, mamba_d_state=128)
LFM = dict(block_dim=WIDTH, conv_dim=WIDTH, block_ff_dim=384, block_auto_adjust_ff_dim=False)
GEMMA_4 = SLIDING | dict(per_layer_config=DROP, global_head_dim=128, hidden_size_per_layer_input=0)
TOWER = dict(hidden_size=128, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2)
QWEN_TOWER = dict(deepstack_visual_indexes=[], image_size=768, apply_vit_abs_pos_embed=True)
LLAMA_4 = dict(moe_layers=[0, 1, 2, 3], no_rope_layers=[1, 1, 1, 0])
QWEN_4 = dict(
    indexer_budget=64,
    indexer_compress_ratio=4,
    indexer_n_heads=2,
    indexer_kv_heads=1,
    indexer_head_dim=128,
    output_gate_type="sigmoid",
)

# What the defaults leave open, what vLLM expects of the makers' configs, and what the sizes above do not settle.
SETTINGS = {
    "afmoe": dict(score_func="sigmoid", route_norm=True, n_group=1, topk_group=1),
    "deepseek_v3": DEEPSEEK,
    "deepseek_v32": DEEPSEEK,
    "diffusion_gemma": dict(
        text_config=GEMMA_4 | dict(num_experts=4, top_k_experts=2, moe_intermediate_size=128),
        vision_config=TOWER | dict(model_type="gemma4_vision"),
    ),
    "dory": dict(n_input_layers=1, n_recurrent_layers=2, n_output_layers=1, num_hidden_layers=4, layer_types=DROP),
    "dots3_note_text": dict(per_layer_config=DROP),
    "gemma3n_text": SLIDING | dict(num_kv_shared_layers=0, intermediate_size=384),
    "gemma4": dict(text_config=GEMMA_4, vision_config=TOWER),
    "gemma4_text": GEMMA_4,
    "gemma4_unified": dict(text_config=GEMMA_4, vision_config=dict(mm_embed_dim=WIDTH, output_proj_dims=WIDTH)),
    "glm4_moe": HEAD,
    "glm4_moe_lite": DEEPSEEK | dict(first_k_dense_replace=1, mlp_layer_types=["dense"] + ["sparse"] * 3),
    "glm4v_moe": dict(text_config=HEAD | dict(use_qk_norm=False)),
    "glm5_next": dict(text_config=dict(mhc=True, mla_use_nope=True, indexer_rope_interleave=True)),
    "glm_ocr": dict(text_config=dict(intermediate_size=3 * WIDTH)),
    "glm_moe_dsa": DEEPSEEK,
    "granitemoehybrid": MAMBA,
    "hunyuan_v1_dense": HEAD,
    "hunyuan_v1_moe": HEAD,
    "hunyuan_vl": dict(text_config=HEAD),
    "hy_v3": dict(first_k_dense_replace=3, expert_hidden_dim=384, route_norm=True, qk_norm=True),
    "kimi_linear": dict(mla_use_nope=True, mlp_layer_types=["sparse"] * 4, first_k_dense_replace=0),
    "lfm2": LFM,
    "lfm2_moe": LFM | dict(layer_types=["conv", "full_attention"] * 2),
    "lfm2_vl": dict(text_config=LFM, vision_config=dict(vision_use_head=False)),
    "llama4": dict(text_config=LLAMA_4),
    "llama4_text": LLAMA_4,
    "longcat_flash": dict(mla_scale_q_lora=True, mla_scale_kv_lora=True, zero_expert_type="identity"),
    "mamba2": dict(num_heads=4),
    "minimax_m2": dict(rotary_dim=64, scoring_func="sigmoid", use_routing_bias=True),
    "molmo2": dict(adapter_config=dict(vision_feature_layer=[3, 1])),
    "muse_glimmer": dict(out_hidden_size=1024),
    "nemotron": HEAD,
    "cohere_compass": dict(
        text_config=dict(rope_parameters=dict(full_attention=dict(rope_type="default", rope_theta=1e4)))
    ),
    "emu3": dict(
        vq_config=dict(base_channels=32, num_res_blocks=1, codebook_size=64),
        vocabulary_map={"<image>": 300, "<|extra_200|>": 301},
    ),
    "granite4_vision": dict(deepstack_layer_map=[[-1, 0]], downsample_rate="4/8"),
    "qwen3_asr": dict(audio_config=dict(conv_chunksize=500)),
    "qwen3_omni_moe_thinker": dict(vision_config=QWEN_TOWER),
    "vibevoice_asr": {f"{kind}_tokenizer_encoder_config": dict(num_filters=2) for kind in ("acoustic", "semantic")},
    "qwen3_vl_moe": dict(text_config=dict(norm_topk_prob=True)),
    "qwen4_exp": dict(text_config=QWEN_4, vision_config=QWEN_TOWER),
    "qwen4_exp_text": QWEN_4,
    "zamba2": dict(attention_hidden_size=512, attention_head_dim=256, hybrid_layer_ids=[3]),
    "zaya": dict(num_experts_per_tok=1),
}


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
                value = 4 * WIDTH if key == "ffn_hidden_size" else 384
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
    parts = (key for key, value in changes.items() if isinstance(value, dict) and isinstance(settings.get(key), dict))
    nested = {key: _merged(settings[key], changes[key]) for key in parts if key.endswith("config")}
    return {key: value for key, value in (settings | changes | nested).items() if value is not DROP}


def tiny_config(architecture, changes):
    kind = getattr(transformers, architecture).config_class
    settings = _merged(_shrunk(kind().to_dict()), SETTINGS.get(kind.model_type, {}) | changes)
    return kind.from_dict(copy.deepcopy(settings) | {"architectures": [architecture]})


def tiny_model(architecture, **changes):
    """Every value is random, so that no two tensors are alike."""
    with torch.device("meta"):
        model = getattr(transformers, architecture)._from_config(
            tiny_config(architecture, changes), dtype=torch.bfloat16
        )
    assert (size := model.num_parameters()) < 250_000_000, f"{size:,} parameters"
    model.to_empty(device="cpu").tie_weights()
    noise = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)) / 8
    for number, tensor in enumerate(model.state_dict().values()):
        values = noise.roll(997 * number).repeat(tensor.numel() // len(noise) + 1)[: tensor.numel()]
        tensor.copy_((values if tensor.is_floating_point() else values * 0).view(tensor.shape))
    return model
