"""Tiny random models, saved as users save real ones."""

import torch
import transformers
from safetensors.torch import load_file, save_file

COMMON = dict(
    vocab_size=500,  # not a multiple of 64, so vLLM pads it
    hidden_size=256,
    intermediate_size=512,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=4,
    max_position_embeddings=1024,
    bos_token_id=1,
    eos_token_id=2,
    tie_word_embeddings=False,
)
KINDS = {
    "dense": ("qwen3", dict(head_dim=64)),
    "transformers": ("llama", dict(tie_word_embeddings=True, intermediate_size=384)),
    "moe": ("qwen3_moe", dict(head_dim=64, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=256)),
    "tied": ("qwen3", dict(head_dim=64, tie_word_embeddings=True)),
    # On two ranks each expert is 192 wide, as Qwen3-235B's are on eight.
    "narrow": ("qwen3_moe", dict(head_dim=64, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=384)),
    "sliver": ("qwen3_moe", dict(head_dim=64, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128)),
    "mla": (
        "deepseek_v3",
        dict(
            q_lora_rank=128,
            kv_lora_rank=512,
            qk_nope_head_dim=128,
            qk_rope_head_dim=64,
            v_head_dim=128,
            first_k_dense_replace=1,
            n_routed_experts=4,
            n_shared_experts=1,
            num_experts_per_tok=2,
            moe_intermediate_size=256,
            n_group=1,
            topk_group=1,
            topk_method="noaux_tc",
            scoring_func="sigmoid",
        ),
    ),
}


def make_model(kind, seed=0, dtype=torch.bfloat16, **overrides):
    """A transformers model in which every tensor, norms and router biases included, depends on the seed."""
    model_type, settings = KINDS[kind]
    config = transformers.AutoConfig.for_model(model_type, **(COMMON | settings | overrides))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        tensor.copy_(0.05 * torch.randn(tensor.shape, generator=generator) + ("norm" in name))
    return model.eval()


def save_model(folder, kind, seed=0, extra=None, **overrides):
    """Writes a BF16 checkpoint, with the `extra` tensors added to it."""
    make_model(kind, seed, **overrides).save_pretrained(folder)
    if extra:
        save_file(tensors_of(folder) | extra, folder / "model.safetensors")
    return folder


def take_small_step(folder, powers_of_two):
    """Changes a few values of every weight in a checkpoint, and the scales of some blocks."""
    tensors, generator = tensors_of(folder), torch.Generator().manual_seed(2)
    for name, tensor in tensors.items():
        flat = tensor.view(-1)
        if tensor.dim():
            flat[torch.randint(len(flat), (1 + len(flat) // 500,), generator=generator)] *= -1
        if tensor.dim() == 2 and ".layers.1." in name:
            flat[flat.abs().argmax()] *= 1.01
    if powers_of_two:  # such a scale moves only in a leap, which changes its whole block
        tensors[max(name for name in tensors if name.endswith("down_proj.weight"))][0, 0] = 1
    save_file(tensors, folder / "model.safetensors")


def tensors_of(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
