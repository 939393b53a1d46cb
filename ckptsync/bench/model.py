"""A random Qwen3 of a given size, and its checkpoint form."""

import json
import math
from pathlib import Path

import torch
from safetensors.torch import save_file

from ckptsync.bench.workload import Weights, layer_shapes
from ckptsync.checkpoint.recipe import is_candidate, quantization_config, unconverted_modules
from ckptsync.formats.dispatch import quantize_into
from ckptsync.formats.scheme import FP8, SCALE_SUFFIX, ScaleFormat, Scheme

VOCABULARY = 512  # small, so that nearly all of the model is in FP8
HEAD = 128
POSITIONS = 4096
FILE = "model.safetensors"


class RandomQwen3:
    """The shapes of a Qwen3 with at least `size_mb` million FP8 weights."""

    def __init__(self, size_mb: int, scale: ScaleFormat, vocabulary: int = VOCABULARY) -> None:
        def layers_at(hidden: int) -> int:
            return math.ceil(size_mb * 1e6 / sum(map(math.prod, layer_shapes(hidden).values())))

        self.hidden = hidden = next((width for width in (4096, 2048, 1024) if layers_at(width) >= 8), 512)
        self.layers, self.scheme, self.vocabulary = layers_at(hidden), Scheme(scale=scale), vocabulary
        layer: dict[str, tuple[int, ...]] = {
            f"{'self_attn' if len(name) == 1 else 'mlp'}.{name}_proj": shape
            for name, shape in layer_shapes(hidden).items()
        }
        layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,))
        layer |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (HEAD,))
        self.shapes = {f"model.layers.{i}.{name}.weight": layer[name] for i in range(self.layers) for name in layer}
        self.shapes |= dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (vocabulary, hidden))
        self.shapes["model.norm.weight"] = (hidden,)
        self.quantized = {name: shape for name, shape in self.shapes.items() if len(shape) == 2 and is_candidate(name)}
        self.cache_bytes = POSITIONS * self.layers * 2 * layer_shapes(hidden)["k"][0] * torch.bfloat16.itemsize
        self.fp8_bytes = sum(map(math.prod, self.quantized.values()))

    def empty_checkpoint(self) -> Weights:
        """Returns a checkpoint of zeros. Its pages are touched, so later writes cost no faults."""
        tensors = {}
        for name, shape in self.shapes.items():
            tensors[name] = torch.zeros(shape, dtype=FP8 if name in self.quantized else torch.bfloat16)
            if name in self.quantized:
                tensors[name + SCALE_SUFFIX] = torch.zeros(self.scheme.grid(shape))
        return tensors

    def quantize(self, weights: Weights, checkpoint: Weights) -> Weights:
        """Fills `checkpoint` with ckptsync's quantizer, allocating nothing."""
        for name, weight in weights.items():
            if name in self.quantized:
                quantize_into(weight, self.scheme, checkpoint[name], checkpoint[name + SCALE_SUFFIX])
            else:
                checkpoint[name].copy_(weight)
        return checkpoint

    def save(self, checkpoint: Weights, folder: Path) -> None:
        config = {
            "architectures": ["Qwen3ForCausalLM"],
            "model_type": "qwen3",
            "dtype": "bfloat16",
            "vocab_size": self.vocabulary,
            "hidden_size": self.hidden,
            "intermediate_size": layer_shapes(self.hidden)["up"][0],
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.hidden // HEAD,
            "num_key_value_heads": layer_shapes(self.hidden)["k"][0] // HEAD,
            "head_dim": HEAD,
            "max_position_embeddings": POSITIONS,
            "tie_word_embeddings": False,
            "quantization_config": quantization_config(unconverted_modules(self.shapes, self.quantized), self.scheme),
        }
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        save_file(checkpoint, folder / FILE)
