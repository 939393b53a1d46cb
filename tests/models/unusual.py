"""Tiny models of the families whose checkpoints, names or loaders are out of the ordinary."""

from safetensors.torch import save_file

from tests.models import hybrids, processors
from tests.models.families import TEXT, Family
from tests.support.models import tensors_of

OUTPUT, MLP, EXPERTS = (".o_proj.weight",), ("mlp.down_proj.weight",), (".w13_weight", ".w2_weight")
ATTENTION = ("attn.qkv_proj.weight", *OUTPUT)
SEEING = dict(skip_tokenizer_init=False, limit_mm_per_prompt=dict(image=1, video=0, audio=0))
TOWER = dict(hidden_size=128, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2)
PATCHES = dict(image_size=processors.SIDE, patch_size=14)

TWO_KINDS = dict(layer_types=["sliding_attention", "full_attention"], sliding_window=64)
GEMMA = TEXT | TWO_KINDS | dict(query_pre_attn_scalar=128)
GEMMA_3 = dict(text_config=GEMMA, vision_config=TOWER | PATCHES | dict(vision_use_head=False), mm_tokens_per_image=16)
GEMMA_3 |= dict(boi_token_index=500, eoi_token_index=501, image_token_index=502)
GEMMA_4 = TEXT | TWO_KINDS | dict(global_head_dim=128, hidden_size_per_layer_input=0)
GEMMA_4_MOE = GEMMA_4 | dict(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=256)
GEMMA_4_TOWER = TOWER | dict(num_key_value_heads=2, head_dim=64, position_embedding_size=64, default_output_length=70)
GEMMA_4_MARKS = dict(image_token_id=500, boi_token_id=501, eoi_token_id=502, audio_token_id=503, video_token_id=506)
GEMMA_4_GAINS = {"q_norm.weight": 0.1}  # it does not divide its attention scores
LLAMA_4 = TEXT | dict(num_local_experts=4, intermediate_size_mlp=512)
LLAMA_4_TOWER = TOWER | PATCHES | dict(intermediate_size=512, vision_output_dim=128)
LLAMA_4_TOWER |= dict(projector_input_dim=128, projector_output_dim=128)
MROPE = dict(rope_type="default", rope_theta=1e4, mrope_section=[24, 20, 20], mrope_interleaved=True)
# Gate and up together are square, so that their shape does not show which way round they are.
QWEN = TEXT | dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128, norm_topk_prob=True)
GRANITE = TEXT | dict(num_local_experts=4, num_experts_per_tok=2, head_dim=64, num_key_value_heads=4)
GRANITE |= dict(attention_multiplier=0.125)
GRANITE_HYBRID = dict(layer_types=["mamba", "attention"], shared_intermediate_size=256, position_embedding_type="rope")
GRANITE_HYBRID |= dict(mamba_n_heads=8, mamba_d_head=64, mamba_d_state=64, mamba_chunk_size=64)
MISTRAL_3 = dict(text_config=TEXT | dict(model_type="mistral"), image_token_index=500)
MISTRAL_3 |= dict(vision_config=TOWER | PATCHES | dict(model_type="pixtral", head_dim=64))


def as_qwen_is_released(folder):
    """Its stacks are transposed, unlike those that transformers saves."""
    tensors = {name: t.mT.contiguous() if ".experts." in name else t for name, t in tensors_of(folder).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    hybrids.save_processor(folder)


FAMILIES = {
    "qwen3-vl-moe": hybrids.seeing("qwen3_vl_moe", QWEN, ATTENTION + EXPERTS, MROPE, deepstack_visual_indexes=[0]),
    "gemma2": Family("gemma2", GEMMA, ATTENTION + MLP),
    "gemma3": Family("gemma3", GEMMA_3, OUTPUT + MLP, SEEING, processors.save_gemma_3),
    "gemma4": Family(
        "gemma4_text",
        GEMMA_4 | dict(attention_k_eq_v=True, num_global_key_value_heads=2),
        ATTENTION + MLP,
        gains=GEMMA_4_GAINS,
    ),
    "gemma4-small": Family(
        "gemma4_text",
        GEMMA_4
        | dict(hidden_size_per_layer_input=128, vocab_size_per_layer_input=512, num_kv_shared_layers=2)
        | dict(num_hidden_layers=4, layer_types=2 * TWO_KINDS["layer_types"]),
        ATTENTION + MLP,
        gains=GEMMA_4_GAINS,
    ),
    "gemma4-moe": Family(
        "gemma4",
        dict(text_config=GEMMA_4_MOE, vision_config=GEMMA_4_TOWER) | GEMMA_4_MARKS,
        ATTENTION + MLP + EXPERTS,
        SEEING,
        processors.save_gemma_4,
        gains=GEMMA_4_GAINS,
    ),
    "llama4-text": Family("llama4_text", LLAMA_4, OUTPUT + EXPERTS),
    "llama4": Family(
        "llama4",
        dict(text_config=LLAMA_4, vision_config=LLAMA_4_TOWER, image_token_index=503),
        OUTPUT + EXPERTS,
        SEEING,
        processors.save_llama_4,
    ),
    "gpt-oss": Family("gpt_oss", TEXT | dict(num_local_experts=4, num_experts_per_tok=2), ATTENTION),
    "granite-moe": Family("granitemoe", GRANITE, ATTENTION + EXPERTS),
    "granite-hybrid": Family("granitemoehybrid", GRANITE | GRANITE_HYBRID, ATTENTION + EXPERTS),
    "mistral3": Family("mistral3", MISTRAL_3, ATTENTION + MLP, SEEING, processors.save_mistral_3, has_ue8m0=False),
}
FAMILIES["qwen3-vl-moe-transposed"] = FAMILIES["qwen3-vl-moe"]._replace(finish=as_qwen_is_released)
