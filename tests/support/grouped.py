"""Weights that try the grouped formats, and what their makers' own quantizers make of a weight."""

import torch

from ckptsync.formats.choices import GROUPED

FORMS = {name: kind.of("weight") for name, kind in GROUPED.items()} | {"int4-128": GROUPED["int4"].of("weight", 128)}
PRESETS = {
    "int4": ("W4A16", "pack-quantized"),
    "nvfp4": ("NVFP4A16", "nvfp4-pack-quantized"),
    "mxfp4": ("MXFP4A16", "mxfp4-pack-quantized"),
}
FUSED = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("q_a_proj", "kv_a_proj_with_mqa")]
VIEWS = [lambda w: w[:, :512], lambda w: w[3:, 1:129], lambda w: w[:256, :19].T, lambda w: w[::2, :512:2]]


def raw(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)


def their_tensors(name, weight, group, fused=()):
    """It runs none of ckptsync's code. `fused` are the weights that share an overall scale with this one."""
    if name == "mxfp8":
        from vllm.model_executor.layers.quantization.utils.mxfp8_utils import mxfp8_e4m3_quantize

        return dict(zip(("weight", "weight_scale"), mxfp8_e4m3_quantize(weight), strict=True))
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    preset, packing = PRESETS[name]
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights.group_size = group
    state, groups = dict(weight=weight), weight.unflatten(1, (-1, group))
    if name == "nvfp4":
        state["weight_global_scale"] = min(generate_gparam(own.min(), own.max()) for own in (weight, *fused))
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
        groups.amin(2), groups.amax(2), scheme.weights, state.get("weight_global_scale")
    )
    return BaseCompressor.get_value_from_registry(packing).compress(state, scheme)


def hard_weights(group):
    """In BF16: ordinary weights, zeros, every value under peaks of many mantissas, and every value as a peak."""
    random = torch.Generator().manual_seed(0)
    every = torch.arange(1 << 16).to(torch.uint16).view(torch.bfloat16)
    every = torch.where(every.abs() < 2.0**127, every, 0)
    yield (0.02 * torch.randn(67, 384, generator=random)).bfloat16()
    yield torch.tensor([0.0, -0.0], dtype=torch.bfloat16).repeat(3, group)
    for peak in (1.0, 1.3, 1.5, 1.75, 1.875, 1.9921875, 2.0**-125, 3 * 2.0**100):
        peak = torch.tensor(peak).bfloat16()
        below = torch.where(every.abs() <= peak, every, 0).view(-1, group // 2)
        yield torch.cat([below, peak.expand_as(below)], 1).view(-1, 256)
    for peaks in (every[:0x7F00], every[0x3600:0x3F80]):
        shares = torch.rand(len(peaks), group, generator=random) * 2 - 1
        shares[:, 5] = -1
        yield (peaks[:, None] * shares).bfloat16().view(-1, 128)


def measured(form, weight):
    statistics = form.statistics(tuple(weight.shape))
    if statistics is not None:
        form.measure(statistics := statistics.to(weight.device), weight, (0, 0))
    return statistics


def assert_as_reference(form, weight, dtypes=(torch.float32, torch.bfloat16, torch.float16)):
    """The kernels on the weight's device, against plain torch on the CPU."""
    *expected, served = form.reference(weight.cpu(), form.overall(measured(form, weight.cpu())))
    statistics = measured(form, weight)
    for result, wanted in zip(form.encode(weight, (0, 0), statistics), expected, strict=True):
        assert torch.equal(raw(result), raw(wanted))
    for dtype in dtypes:
        form.round_trip(weight, statistics, out := torch.empty(weight.shape, dtype=dtype, device=weight.device))
        assert torch.equal(out.cpu(), served.to(dtype))


def their_checkpoint(state, name, weights, group=None):
    """Of the `weights` of a model. Those that vLLM fuses share their overall scale, as llm-compressor makes them."""
    tensors = {key: tensor for key, tensor in state.items() if key not in weights}
    for key in weights:
        layer, _, part = key.removesuffix(".weight").rpartition(".")
        parts = next((parts for parts in FUSED if part in parts), ())
        fused = [state[other] for part in parts if (other := f"{layer}.{part}.weight") in state]
        made = their_tensors(name, state[key], group or FORMS[name].group, fused)
        tensors |= {key.removesuffix("weight") + leaf: tensor for leaf, tensor in made.items()}
    return tensors


def assert_is_their_checkpoint(written, state, name):
    weights = [key for key in state if "_proj" in key and key.endswith(".weight")]
    expected = their_checkpoint(state, name, weights)
    assert written.keys() == expected.keys()
    for key, tensor in expected.items():
        assert (written[key].dtype, written[key].shape) == (tensor.dtype, tensor.shape), key
        assert torch.equal(raw(written[key]), raw(tensor)), key
