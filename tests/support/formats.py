"""Checkpoints in other tools' formats, written without any of ckptsync's code.

The compressed-tensors library quantizes and packs for its own formats. The others are a few lines of torch, under
the names, shapes and configs of their tools.
"""

import json
import shutil

import torch
from safetensors.torch import save_file

from tests.support.models import save_model, tensors_of

FP8 = torch.float8_e4m3fn
KEPT = ["lm_head", *(f"model.layers.{layer}.mlp.gate" for layer in (0, 1))]
KV_SCHEME = dict(num_bits=8, type="float", strategy="tensor", symmetric=True, dynamic=False)


def save_uneven_model(folder, kind, seed):
    """Its fused parts differ widely, and each has its largest value in the first shard only."""
    tensors = tensors_of(save_model(folder, kind, seed))
    for name in filter(_is_linear, tensors):
        tensors[name][1, 1] = -0.0
        if ".layers.0." in name:
            part = name.split(".")[-2]
            tensors[name][0, 0] = {"q_proj": 1, "k_proj": 10, "v_proj": 100, "up_proj": 3}.get(part, 0.5) + seed
        elif "o_proj" in name or ".experts.0." in name:
            tensors[name] *= 1e-3  # FP16 cannot hold the smaller of these
    save_file(tensors, folder / "model.safetensors")
    return folder


def _compressed_tensors(preset, packing="float-quantized", kv=False):
    def config():
        from compressed_tensors.quantization import preset_name_to_scheme

        group = preset_name_to_scheme(preset, ["Linear"]).model_dump(mode="json")
        stated = dict(quant_method="compressed-tensors", format=packing, config_groups={"group_0": group}, ignore=KEPT)
        return stated | dict(kv_cache_scheme=KV_SCHEME if kv else None, quantization_status="compressed")

    def quantize(weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
        from compressed_tensors.quantization.utils import calculate_qparams

        scheme = preset_name_to_scheme(preset, ["Linear"])
        args, overall = scheme.weights, torch.tensor([64.0]) if preset == "NVFP4" else None
        scale, zero = calculate_qparams(*_extremes(weight, args), args, overall)
        state = dict(weight=weight, weight_scale=scale, weight_zero_point=zero)
        state |= {} if overall is None else dict(weight_global_scale=overall)
        parts = BaseCompressor.get_value_from_registry(packing).compress(state, scheme)
        return parts, fake_quantize(weight, scale, zero, args, global_scale=overall).float()

    return config, quantize


def _gptq(weight):
    """It packs as compressed-tensors does, but holds [in, out]."""
    parts, held = FORMATS["int4"][1](weight)
    (rows, cols), scales = weight.shape, parts["weight_scale"].T
    zeros = torch.full((len(scales), rows // 8), 0x77777777, dtype=torch.int32)
    groups = torch.arange(cols, dtype=torch.int32) // 128
    return dict(qweight=parts["weight_packed"].T, scales=scales.half(), qzeros=zeros, g_idx=groups), held


def _extremes(weight, args):
    if args.strategy == "tensor":
        return weight.min(), weight.max()
    height, width = args.block_structure or (1, args.group_size or weight.shape[1])
    blocks = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % height))
    blocks = blocks.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    return blocks.amin((1, 3)), blocks.amax((1, 3))


def _plain(channel=False):
    def quantize(weight):
        amax = weight.float().abs().amax(dim=1 if channel else (0, 1), keepdim=True)
        scale = amax.clamp(min=1e-4) / 448
        values = (weight.float() * (1 / scale)).clamp(-448, 448).to(FP8)
        return dict(weight=values, weight_scale=scale.squeeze()), values.float() * scale

    return quantize


def _autofp8():
    return dict(quant_method="fp8", activation_scheme="static", ignored_layers=KEPT)


def _modelopt_nvfp4(weight):
    """It packs as compressed-tensors does, under other names, and holds the inverse of the overall scale."""
    parts, held = FORMATS["nvfp4"][1](weight)
    overall = 1 / parts["weight_global_scale"][0]
    return dict(weight=parts["weight_packed"], weight_scale=parts["weight_scale"], weight_scale_2=overall), held


def _modelopt(algorithm="FP8"):
    quantization = dict(quant_algo=algorithm, kv_cache_quant_algo="FP8", exclude_modules=KEPT, group_size=16)
    return dict(producer=dict(name="modelopt", version="0.33.0"), quantization=quantization)


def _quark(qscheme, dynamic):
    def spec(is_dynamic):
        return dict(dtype="fp8_e4m3", qscheme=qscheme, is_dynamic=is_dynamic, symmetric=True)

    layer = dict(weight=spec(False), input_tensors=spec(dynamic), output_tensors=None, bias=None)
    export = dict(kv_cache_group=[], pack_method="reorder", weight_format="real_quantized")
    stated = dict(quant_method="quark", global_quant_config=layer, exclude=KEPT, export=export)
    return lambda: stated | dict(layer_quant_config={}, layer_type_quant_config={})


# For each: its quantization_config, its quantizer, and the shape of its static activation scales.
FORMATS = {
    "ct-block": (*_compressed_tensors("FP8_BLOCK", kv=True), None),
    "ct-channel": (*_compressed_tensors("FP8_DYNAMIC"), None),
    "ct-tensor": (*_compressed_tensors("FP8", kv=True), (1,)),
    "autofp8": (_autofp8, _plain(), ()),
    "modelopt": (_modelopt, _plain(), ()),
    "quark": (_quark("per_tensor", dynamic=False), _plain(), ()),
    "quark-channel": (_quark("per_channel", dynamic=True), _plain(channel=True), None),
    "int4": (*_compressed_tensors("W4A16", "pack-quantized"), None),
    "gptq": (lambda: dict(quant_method="gptq", bits=4, group_size=128, desc_act=False, sym=True), _gptq, None),
    "nvfp4": (*_compressed_tensors("NVFP4", "nvfp4-pack-quantized"), None),
    "modelopt-nvfp4": (lambda: _modelopt("NVFP4"), _modelopt_nvfp4, ()),
    "mxfp4": (*_compressed_tensors("MXFP4", "mxfp4-pack-quantized"), None),
}


def calibration(names, form, factor=1.0):
    """Stands in for what a tool measures on sample text: activation scales, and kv scales."""
    config, _, shape = FORMATS[form]
    scales = {}
    for name in filter(_is_linear, names):
        layer = name.removesuffix(".weight")
        if shape is not None:
            scales[f"{layer}.input_scale"] = torch.full(shape, factor * (0.03 if "down" in name else 0.02))
        if form == "nvfp4":
            scales[f"{layer}.input_global_scale"] = torch.tensor([factor * 100.0])
        if layer.endswith(("k_proj", "v_proj")):
            attention, x, value = layer[:-7], layer[-6], factor * {"k": 0.02, "v": 0.03}[layer[-6]]
            if form.startswith("modelopt"):
                scales[f"{layer}.{x}_scale"] = torch.tensor(value)
            elif config().get("kv_cache_scheme"):
                scales[f"{attention}.{x}_scale"] = torch.tensor([value], dtype=torch.bfloat16)
    return scales


def _is_linear(name):
    return ".layers." in name and "_proj" in name and name.endswith(".weight")


def write_checkpoint(source, folder, form, factor=1.0):
    """From the BF16 checkpoint in `source`. Returns the weights that the new one stands for."""
    config, quantize, _ = FORMATS[form]
    shutil.copytree(source, folder)
    held = tensors_of(source)
    tensors = held | calibration(held, form, factor)
    for name in filter(_is_linear, list(held)):
        parts, held[name] = quantize(tensors.pop(name))
        tensors |= {name.removesuffix("weight") + leaf: tensor.contiguous() for leaf, tensor in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    if "producer" in (stated := config()):
        (folder / "hf_quant_config.json").write_text(json.dumps(stated))
    else:
        settings = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": stated}))
    return held
