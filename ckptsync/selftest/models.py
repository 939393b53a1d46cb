"""Tiny random models, saved as users save real ones."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

from ckptsync.checkpoint.convert import quantize_checkpoint

Tensors = dict[str, torch.Tensor]

POSITIONS = 8192
LAYERS = 2
# Heads and FP8 blocks of 128 suit every GPU kernel, also when two ranks share each layer.
SHAPE = dict(
    vocab_size=1000,  # not a multiple of 64, so vLLM pads it
    hidden_size=512,
    intermediate_size=1024,
    num_hidden_layers=LAYERS,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=128,
    max_position_embeddings=POSITIONS,
    tie_word_embeddings=False,
)


class TinyModel(NamedTuple):
    name: str
    model_type: str
    settings: Mapping[str, Any]
    fp8_kv: bool


MODELS = [
    TinyModel("dense", "qwen3", SHAPE, fp8_kv=True),
    TinyModel(
        "MoE",
        "qwen3_moe",
        SHAPE | dict(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=256, norm_topk_prob=True),
        fp8_kv=False,
    ),
]


class Versions(NamedTuple):
    """BF16 checkpoints of one model."""

    base: Path
    near: Path  # a small step from `base`
    far: Path  # unrelated to it, but with the same kv scales
    rescaled: Path | None  # `base` with other kv scales


def random_model(model_type: str, settings: Mapping[str, Any], seed: int, dtype: torch.dtype = torch.bfloat16) -> Any:
    """A transformers model in which every tensor, norms and router biases included, depends on the seed."""
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        mean = 1 if "norm" in name else 0
        tensor.copy_(mean + 0.05 * torch.randn(tensor.shape, generator=generator))
    return model.eval()


def save(model: Any, folder: Path, extra: Tensors | None = None) -> Path:
    """Writes a checkpoint, with the `extra` tensors added to it."""
    model.save_pretrained(folder)
    if extra:
        save_file(tensors_of(folder) | extra, folder / "model.safetensors")
    return folder


def tensors_of(folder: Path) -> Tensors:
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def kv_scales(k: float, v: float) -> Tensors:
    scales = {"k_scale": k, "v_scale": v}
    return {f"model.layers.{i}.self_attn.{name}": torch.tensor(scales[name]) for name in scales for i in range(LAYERS)}


def take_small_step(folder: Path, powers_of_two: bool) -> None:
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


def save_versions(model: TinyModel, folder: Path) -> Versions:
    base, far = (random_model(model.model_type, model.settings, seed) for seed in (0, 1))
    scales = kv_scales(0.02, 0.03) if model.fp8_kv else None
    versions = Versions(
        base=save(base, folder / "base", scales),
        near=save(base, folder / "near", scales),
        far=save(far, folder / "far", scales),
        rescaled=save(base, folder / "rescaled", kv_scales(0.05, 0.04)) if model.fp8_kv else None,
    )
    take_small_step(versions.near, powers_of_two=True)
    return versions


def quantized(version: Path) -> Path:
    """Quantizes a version with UE8M0 scales, which all GPU kernels take as they are, and returns the folder."""
    folder = version.with_suffix(".fp8")
    quantize_checkpoint(version, folder, block=(128, 128), scale="ue8m0")
    return folder
