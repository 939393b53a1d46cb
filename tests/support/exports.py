"""Tiny checkpoints as each exporter writes them, to plant faults in, and `ckptsync doctor` to run on them."""

import copy
import json
from typing import NamedTuple

import gguf
import numpy as np
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from ckptsync.checkpoint.inquiry import ASK
from ckptsync.cli import app

FP8 = torch.float8_e4m3fn
ATTENTION, MLP = "model.layers.1.self_attn", "model.layers.1.mlp"
CONFIG = dict(
    architectures=["Qwen3ForCausalLM"],
    model_type="qwen3",
    dtype="bfloat16",
    vocab_size=500,
    hidden_size=256,
    intermediate_size=512,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=64,
    max_position_embeddings=1024,
    tie_word_embeddings=False,
)
SHAPES = {
    "self_attn.q_proj": (256, 256),
    "self_attn.k_proj": (128, 256),
    "self_attn.v_proj": (128, 256),
    "self_attn.o_proj": (256, 256),
    "mlp.gate_proj": (512, 256),
    "mlp.up_proj": (512, 256),
    "mlp.down_proj": (256, 512),
}
EXPERTS = {name: shape for name, shape in SHAPES.items() if "attn" in name} | {
    f"mlp.experts.{number}.{name[4:]}": shape for number in (0, 1) for name, shape in SHAPES.items() if "mlp" in name
}


def ct_args(strategy, bits=8, type="float", **more):
    return dict(num_bits=bits, type=type, strategy=strategy, symmetric=True, dynamic=False) | more


def ct(weights, inputs, format="float-quantized", **more):
    group = dict(targets=["Linear"], weights=weights, input_activations=inputs)
    settings = dict(quant_method="compressed-tensors", format=format, quantization_status="compressed")
    return settings | dict(config_groups={"group_0": group}, ignore=["lm_head"]) | more


def quark(weight, inputs, layers=None, kv_cache_group=()):
    return dict(
        quant_method="quark",
        global_quant_config=dict(weight=weight, input_tensors=inputs, output_tensors=None, bias=None),
        exclude=["lm_head"],
        layer_quant_config=layers or {},
        layer_type_quant_config={},
        kv_cache_quant_config=layers or {},
        export=dict(kv_cache_group=list(kv_cache_group), pack_method="reorder", weight_format="real_quantized"),
    )


def modelopt(algorithm, **more):
    settings = dict(quant_algo=algorithm, kv_cache_quant_algo="FP8", exclude_modules=["lm_head"]) | more
    return dict(producer=dict(name="modelopt", version="0.33.0"), quantization=settings)


_Q8 = dict(dtype="fp8_e4m3", qscheme="per_tensor", is_dynamic=False)
_Q4 = dict(dtype="fp4", qscheme="per_group", group_size=32, is_dynamic=False, scale_format="e8m0")
_CACHED = {f"*{x}_proj": dict(weight=_Q8, input_tensors=_Q8, output_tensors=_Q8, bias=None) for x in "kv"}
_BY_128 = ct_args("group", dynamic=True, group_size=128)
_BLOCKS = ct_args("block", block_structure=[128, 128])

# The settings, how a weight is stored, whether inputs have scales, and the name of a kv scale.
DIALECTS = {
    "bf16": (None, "float", False, None),
    "fp8-block": (
        dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128]),
        "inv",
        False,
        None,
    ),
    "autofp8": (dict(quant_method="fp8", activation_scheme="static", ignored_layers=["lm_head"]), "tensor", True, None),
    "ct-block-kv": (ct(_BLOCKS, _BY_128, kv_cache_scheme=ct_args("tensor")), "block", False, "{x}_scale"),
    "ct-channel": (ct(ct_args("channel"), ct_args("token", dynamic=True)), "channel", False, None),
    "ct-static": (ct(ct_args("tensor"), ct_args("tensor")), "tensor", True, None),
    "ct-int4": (ct(ct_args("group", 4, "int", group_size=128), None, "pack-quantized"), "int4", False, None),
    "modelopt-fp8": (modelopt("FP8"), "tensor", True, "{x}_proj.{x}_scale"),
    "modelopt-nvfp4": (modelopt("NVFP4", group_size=16), "nvfp4", True, "{x}_proj.{x}_scale"),
    "quark-fp8": (quark(_Q8, _Q8, _CACHED, _CACHED), "tensor", True, "{x}_proj.output_scale"),
    "quark-mxfp4": (quark(_Q4, _Q4 | dict(is_dynamic=True)), "mxfp4", False, None),
}


def _stored(weight, how):
    rows, columns = weight.shape
    if how == "float":
        return {"weight": weight.bfloat16()}
    if how == "int4":
        scale = (weight.view(rows, -1, 128).abs().amax(-1) / 7).bfloat16()
        nibbles = (weight / scale.repeat_interleave(128, 1)).round().clamp(-8, 7).long() + 8
        packed = (nibbles.view(rows, -1, 8) << torch.arange(0, 32, 4)).sum(-1).int()
        return {"weight_packed": packed, "weight_scale": scale, "weight_shape": torch.tensor(weight.shape)}
    if how in ("mxfp4", "nvfp4"):  # the values are arbitrary
        packed = {"weight": weight.to(FP8).view(torch.uint8)[:, ::2].contiguous()}
        if how == "mxfp4":
            return packed | {"weight_scale": torch.full((rows, columns // 32), 122, dtype=torch.uint8)}
        return packed | {"weight_scale": torch.ones(rows, columns // 16).to(FP8), "weight_scale_2": torch.tensor(0.03)}
    height, width = {"tensor": weight.shape, "channel": (1, columns)}.get(how, (128, 128))
    padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    scale = padded.view(-1, height, padded.shape[1] // width, width).abs().amax((1, 3)) / 448
    values = weight / scale.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]
    scale = scale.reshape(()) if how == "tensor" else scale
    return {"weight": values.to(FP8), "weight_scale_inv" if how == "inv" else "weight_scale": scale}


class Export:
    """A healthy checkpoint. Edit `config`, `settings` and `tensors`, and then `save`."""

    def __init__(self, dialect, shapes=SHAPES, **config):
        settings, self.how, self.static, kv = DIALECTS[dialect]
        self.config, self.settings = CONFIG | config, copy.deepcopy(settings)
        self.tensors, self.originals, self._generator = {}, {}, torch.Generator().manual_seed(0)
        for name in ("model.embed_tokens", "lm_head"):
            self.add(name, (500, 256), "float")
        self.tensors["model.norm.weight"] = torch.ones(256).bfloat16()
        norms = {
            "input_layernorm": 256,
            "post_attention_layernorm": 256,
            "self_attn.q_norm": 64,
            "self_attn.k_norm": 64,
        }
        for layer in (f"model.layers.{number}" for number in range(self.config["num_hidden_layers"])):
            self.tensors |= {f"{layer}.{name}.weight": torch.ones(size).bfloat16() for name, size in norms.items()}
            for name, shape in shapes.items():
                self.add(f"{layer}.{name}", shape)
            for x in "kv" if kv else "":
                self.tensors[f"{layer}.self_attn.{kv.format(x=x)}"] = torch.tensor([0.02])

    def add(self, module, shape, how=None):
        self.originals[module] = 0.05 * torch.randn(shape, generator=self._generator)
        return self.store(module, how or self.how)

    def store(self, module, how):
        for name in ("weight", "weight_packed", "weight_shape", "weight_scale", "weight_scale_inv", "weight_scale_2"):
            self.tensors.pop(f"{module}.{name}", None)
        self.tensors.pop(f"{module}.input_scale", None)
        self.tensors |= {f"{module}.{name}": value for name, value in _stored(self.originals[module], how).items()}
        if self.static and how != "float":
            self.tensors[f"{module}.input_scale"] = torch.tensor(0.02)
        return self

    def ignore(self, *entries):
        settings = self.settings.get("quantization", self.settings)
        key = next((key for key in ("ignore", "exclude", "exclude_modules", "ignored_layers") if key in settings), None)
        settings.setdefault(key or "modules_to_not_convert", []).extend(entries)
        return self

    def rename(self, old, new):
        self.tensors = {name.replace(old, new): tensor for name, tensor in self.tensors.items()}
        return self

    def save(self, folder, shards=1):
        folder.mkdir(parents=True, exist_ok=True)
        config = dict(self.config)
        if self.settings and "quantization" in self.settings:
            (folder / "hf_quant_config.json").write_text(json.dumps(self.settings))
        elif self.settings:
            config["quantization_config"] = self.settings
        (folder / "config.json").write_text(json.dumps(config))
        files = [f"model-{number + 1:05}-of-{shards:05}.safetensors" for number in range(shards)]
        files = files if shards > 1 else ["model.safetensors"]
        places = {name: files[number % shards] for number, name in enumerate(self.tensors)}  # apart from their scales
        for file in files:
            save_file({name: each for name, each in self.tensors.items() if places[name] == file}, folder / file)
        if shards > 1:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
        return folder


def save_gguf(path, types, **writer_args):
    """`types` has a type for each tensor of one layer, such as {"attn_q": "Q8_0"}."""
    writer, random = gguf.GGUFWriter(path, "llama", **writer_args), np.random.default_rng(0)
    writer.add_token_list([b"a", b"\xff\xfe"])  # not UTF-8, as in some real vocabularies
    for name, kind in types.items():
        dtype = gguf.GGMLQuantizationType[kind]
        values = random.normal(0, 0.05, (2, 33, 64) if "exps" in name else (33, 64)).astype(np.float32)
        writer.add_tensor(f"blk.0.{name}.weight", gguf.quantize(values, dtype), raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class Run(NamedTuple):
    status: int
    scheme: dict
    findings: list
    unchecked: list
    text: str  # what went to stderr

    @property
    def codes(self):
        """With a mark on warnings."""
        return {each["code"] + "?" * (each["severity"] == "warning") for each in self.findings}


def doctor(path, *flags, vllm=False):
    """By default as where vLLM is not installed, since most exports are no whole model."""
    arguments, environment = ["doctor", str(path), "--json", *map(str, flags)], {ASK: str(int(vllm))}
    result = CliRunner().invoke(app, arguments, env=environment, catch_exceptions=False)
    report = json.loads(result.stdout) if result.stdout else {"scheme": None, "findings": [], "unchecked": []}
    assert list(report) == ["scheme", "findings", "unchecked"]
    assert all(list(each) == ["severity", "code", "where", "message", "cure"] for each in report["findings"])
    return Run(result.exit_code, *report.values(), result.stderr)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
