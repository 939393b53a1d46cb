"""Tiny models of the families whose checkpoints, names or loaders are out of the ordinary."""

import transformers
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from ckptsync.selftest.engine import greedy, logprobs_of
from tests.models.families import TEXT, Family
from tests.support.models import tensors_of

OUTPUT, MLP, EXPERTS = (".o_proj.weight",), ("mlp.down_proj.weight",), (".w13_weight", ".w2_weight")
ATTENTION = ("attn.qkv_proj.weight", *OUTPUT)
TEXT_ONLY = dict(language_model_only=True)
TOWER = dict(hidden_size=128, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2)
PATCHES = dict(image_size=28, patch_size=14)

TWO_KINDS = dict(layer_types=["sliding_attention", "full_attention"], sliding_window=64)
GEMMA = TEXT | TWO_KINDS | dict(query_pre_attn_scalar=128)
GEMMA_3_TOKENS = dict(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
GEMMA_3 = dict(text_config=GEMMA, vision_config=TOWER | PATCHES | dict(vision_use_head=False), mm_tokens_per_image=4)
GEMMA_3 |= dict(boi_token_index=505, eoi_token_index=506, image_token_index=507)
GEMMA_4 = TEXT | TWO_KINDS | dict(global_head_dim=128, hidden_size_per_layer_input=0)
GEMMA_4_MOE = GEMMA_4 | dict(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=256)
GEMMA_4_TOWER = TOWER | dict(num_key_value_heads=2, head_dim=64, position_embedding_size=64)
GEMMA_4_GAINS = {"q_norm.weight": 0.1}  # it does not divide its attention scores
LLAMA_4 = TEXT | dict(num_local_experts=4, intermediate_size_mlp=512)
LLAMA_4_TOWER = TOWER | PATCHES | dict(intermediate_size=512, vision_output_dim=128)
LLAMA_4_TOWER |= dict(projector_input_dim=128, projector_output_dim=128)
MROPE = dict(rope_type="default", rope_theta=1e4, mrope_section=[24, 20, 20], mrope_interleaved=True)
# Gate and up together are square, so that their shape does not show which way round they are.
QWEN = TEXT | dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128, norm_topk_prob=True)
QWEN_TOWER = dict(depth=1, hidden_size=128, intermediate_size=128, num_heads=2, out_hidden_size=256)
QWEN_TOWER |= dict(deepstack_visual_indexes=[0])
GRANITE = TEXT | dict(num_local_experts=4, num_experts_per_tok=2, head_dim=64, num_key_value_heads=4)
GRANITE |= dict(attention_multiplier=0.125)
GRANITE_HYBRID = dict(layer_types=["mamba", "attention"], shared_intermediate_size=256, position_embedding_type="rope")
GRANITE_HYBRID |= dict(mamba_n_heads=8, mamba_d_head=64, mamba_d_state=64, mamba_chunk_size=64)
MISTRAL_3 = dict(text_config=TEXT | dict(model_type="mistral"), image_token_index=510)
MISTRAL_3 |= dict(vision_config=TOWER | PATCHES | dict(model_type="pixtral", head_dim=64))


def save_gemma_3_processor(folder):
    words = ["<pad>", "<bos>", "<eos>", *(f"w{n}" for n in range(3, 505)), *GEMMA_3_TOKENS.values()]
    words += ["\n", "\n\n", "\n\n\n", "\n\n\n\n"]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    tokens = dict(pad_token="<pad>", bos_token="<bos>", eos_token="<eos>", extra_special_tokens=GEMMA_3_TOKENS)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **tokens)
    images = transformers.Gemma3ImageProcessor(size=dict(height=28, width=28))
    transformers.Gemma3Processor(images, tokenizer, image_seq_length=4).save_pretrained(folder)


def as_qwen_is_released(folder):
    """Its stacks are transposed, unlike those that transformers saves."""
    tensors = {name: t.mT.contiguous() if ".experts." in name else t for name, t in tensors_of(folder).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def gemma_3_on_images(llm):
    def answer(colour):
        prompt = dict(
            prompt="w5 w6 <start_of_image> w7", multi_modal_data=dict(image=Image.new("RGB", (28, 28), colour))
        )
        return logprobs_of(llm.generate([prompt], greedy(2), use_tqdm=False)[0])

    red, blue = answer("red"), answer("blue")
    assert red != blue
    return red, blue


FAMILIES = {
    "qwen3-vl-moe": Family(
        "qwen3_vl_moe",
        dict(text_config=QWEN | dict(rope_parameters=MROPE), vision_config=QWEN_TOWER),
        ATTENTION + EXPERTS,
        TEXT_ONLY,
    ),
    "gemma2": Family("gemma2", GEMMA, ATTENTION + MLP),
    "gemma3": Family("gemma3", GEMMA_3, OUTPUT + MLP, dict(skip_tokenizer_init=False), save_gemma_3_processor),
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
        dict(text_config=GEMMA_4_MOE, vision_config=GEMMA_4_TOWER),
        ATTENTION + MLP + EXPERTS,
        TEXT_ONLY,
        gains=GEMMA_4_GAINS,
    ),
    "llama4-text": Family("llama4_text", LLAMA_4, OUTPUT + EXPERTS),
    "llama4": Family("llama4", dict(text_config=LLAMA_4, vision_config=LLAMA_4_TOWER), OUTPUT + EXPERTS, TEXT_ONLY),
    "gpt-oss": Family("gpt_oss", TEXT | dict(num_local_experts=4, num_experts_per_tok=2), ATTENTION),
    "granite-moe": Family("granitemoe", GRANITE, ATTENTION + EXPERTS),
    "granite-hybrid": Family("granitemoehybrid", GRANITE | GRANITE_HYBRID, ATTENTION + EXPERTS),
    "mistral3": Family("mistral3", MISTRAL_3, ATTENTION + MLP, TEXT_ONLY, has_ue8m0=False),
}
FAMILIES["qwen3-vl-moe-transposed"] = FAMILIES["qwen3-vl-moe"]._replace(finish=as_qwen_is_released)
