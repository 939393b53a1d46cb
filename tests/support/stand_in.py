"""A sparse checkpoint with DeepSeek-V3's names, shapes and shards. Its weights are holes; its scales are real."""

import json
import math

import numpy as np

SHARDS = 163
CONFIG = dict(
    model_type="deepseek_v3",
    hidden_size=7168,
    num_hidden_layers=61,
    num_nextn_predict_layers=1,
    num_attention_heads=128,
    kv_lora_rank=512,
    quantization_config=dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128]),
)
ATTENTION = {
    "q_a_proj": (1536, 7168),
    "q_b_proj": (24576, 1536),
    "kv_a_proj_with_mqa": (576, 7168),
    "kv_b_proj": (32768, 512),
    "o_proj": (7168, 16384),
}
SIZES = {"F32": 4, "BF16": 2, "F8_E4M3": 1}


def _tensors():
    for name in ("model.embed_tokens", "lm_head"):
        yield f"{name}.weight", "BF16", (129280, 7168)
    for number in range(62):
        layer, shapes = f"model.layers.{number}", {f"self_attn.{name}": shape for name, shape in ATTENTION.items()}
        experts = ["mlp.shared_experts", *(f"mlp.experts.{expert}" for expert in range(256))]
        for mlp, width in ({"mlp": 18432} if number < 3 else dict.fromkeys(experts, 2048)).items():
            shapes |= {f"{mlp}.{x}_proj": (width, 7168) for x in ("gate", "up")} | {f"{mlp}.down_proj": (7168, width)}
        if number >= 3:
            yield f"{layer}.mlp.gate.weight", "BF16", (256, 7168)
        yield f"{layer}.input_layernorm.weight", "BF16", (7168,)
        for module, shape in shapes.items():
            yield f"{layer}.{module}.weight", "F8_E4M3", shape
            yield f"{layer}.{module}.weight_scale_inv", "F32", tuple(-(-size // 128) for size in shape)


def save_stand_in(folder, zero=None):
    """Returns how many tensors it has, and their bytes. The scale named `zero` is left a hole."""
    return save_sparse(folder, CONFIG, list(_tensors()), SHARDS, zero)


def save_sparse(folder, config, tensors, shards, zero=None):
    """`tensors` has a name, a dtype and a shape for each. Those in F32 get values."""
    places, total = {}, 0
    scales = np.random.default_rng(0).uniform(1e-4, 1e-3, 1 << 15).astype("<f4").tobytes()
    for number in range(shards):
        file, header, end = f"model-{number + 1:05}-of-{shards:06}.safetensors", {}, 0
        share = tensors[len(tensors) * number // shards : len(tensors) * (number + 1) // shards]
        for name, dtype, shape in sorted(share, key=lambda each: -SIZES[each[1]]):  # as safetensors orders them
            header[name] = dict(
                dtype=dtype, shape=shape, data_offsets=[end, end := end + SIZES[dtype] * math.prod(shape)]
            )
        text = json.dumps(header).encode()
        with open(folder / file, "wb") as output:
            output.write(len(text).to_bytes(8, "little") + text)
            for name, entry in header.items():
                if entry["dtype"] == "F32":
                    size = 4 * math.prod(entry["shape"])
                    output.write(bytes(size) if name == zero else scales[:size])
            output.seek(8 + len(text) + end - 1)
            output.write(b"\1")  # a file that ends in zeros is taken for an unfinished download
        places, total = places | dict.fromkeys(header, file), total + end
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config))
    return len(tensors), total
