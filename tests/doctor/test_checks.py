"""Each fault is named, and healthy checkpoints in their many spellings are left alone."""

import json

import pytest
import torch

from ckptsync.doctor import scales, values
from tests.support.exports import ATTENTION, DIALECTS, EXPERTS, FP8, MLP, SHAPES, Export, doctor

NAN, INF = float("nan"), float("inf")
DOWN = f"{MLP}.down_proj"


def assert_silent(folder, *flags):
    run = doctor(folder, *flags)
    assert (run.status, run.findings) == (0, []), run.text


def assert_finds(folder, code, name, *flags):
    run = doctor(folder, *flags)
    assert (run.status, run.codes) == (int("?" not in code), {code}), run.text
    assert name in run.findings[0]["where"]
    return run.findings[0]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_healthy_checkpoint_has_no_findings(dialect, tmp_path):
    assert_silent(Export(dialect).save(tmp_path / "dense", shards=3), "--deep")
    experts = Export(dialect, EXPERTS).add(f"{MLP}.gate", (2, 256), "float")
    assert_silent(experts.save(tmp_path / "experts"))


@pytest.mark.parametrize(
    ("dialect", "name", "value", "code"),
    [
        ("ct-block-kv", f"{ATTENTION}.k_scale", 0, "kv-scale-zero"),
        ("ct-block-kv", f"{ATTENTION}.v_scale", -1, "kv-scale-negative"),
        ("ct-block-kv", f"{ATTENTION}.v_scale", 1e-38, "kv-scale-outlier"),
        ("ct-block-kv", f"{ATTENTION}.v_scale", 50, "kv-scale-outlier?"),
        ("ct-block-kv", f"{ATTENTION}.v_scale", None, "kv-scale-missing"),
        ("modelopt-fp8", f"{ATTENTION}.k_proj.k_scale", NAN, "kv-scale-not-finite"),
        ("quark-fp8", f"{ATTENTION}.v_proj.output_scale", 0, "kv-scale-zero"),
        ("autofp8", f"{DOWN}.input_scale", 0, "input-scale-zero"),
        ("autofp8", f"{DOWN}.input_scale", INF, "input-scale-not-finite"),
        ("autofp8", f"{DOWN}.input_scale", 1e4, "input-scale-outlier"),
        ("autofp8", f"{ATTENTION}.q_proj.input_scale", 20, "input-scale-outlier?"),
        ("ct-static", f"{DOWN}.input_scale", -0.02, "input-scale-negative"),
        ("ct-static", f"{DOWN}.input_scale", None, "input-scale-missing"),
        ("modelopt-nvfp4", f"{DOWN}.input_scale", 0, "input-scale-zero"),
        ("fp8-block", f"{DOWN}.weight_scale_inv", 0, "weight-scale-zero"),
        ("fp8-block", f"{DOWN}.weight_scale_inv", NAN, "weight-scale-not-finite"),
        ("fp8-block", f"{DOWN}.weight_scale_inv", 2240, "weight-scale-outlier"),  # the inverse of the scale
        ("fp8-block", f"{DOWN}.weight_scale_inv", 1, "weight-scale-outlier?"),
        ("fp8-block", f"{DOWN}.weight_scale_inv", None, "weight-scale-missing"),
        ("ct-channel", f"{DOWN}.weight_scale", -1e-3, "weight-scale-negative"),
        ("ct-int4", f"{DOWN}.weight_scale", INF, "weight-scale-not-finite"),
        ("quark-mxfp4", f"{DOWN}.weight_scale", 255, "weight-scale-not-finite"),
        ("modelopt-nvfp4", f"{DOWN}.weight_scale", -1, "weight-scale-negative"),
        ("modelopt-nvfp4", f"{DOWN}.weight_scale_2", 0, "weight-scale-zero"),
        ("modelopt-nvfp4", f"{DOWN}.weight_scale_2", None, "weight-scale-missing"),
        ("fp8-block", f"{DOWN}.weight", None, "tensor-missing"),
    ],
)
def test_one_bad_value_is_found(dialect, name, value, code, tmp_path):
    export = Export(dialect)
    if value is None:
        del export.tensors[name]
    else:
        export.tensors[name].view(-1)[-1] = value
    assert assert_finds(export.save(tmp_path), code, name)["where"] == name


def test_kv_scales_are_errors_only_where_the_cache_uses_them(tmp_path):
    export = Export("fp8-block")
    assert_finds(export.save(tmp_path), "cache-uncalibrated?", "--kv-cache-dtype", "--kv-cache-dtype", "fp8")
    assert_finds(tmp_path, "cache-dtype", "--kv-cache-dtype", "--kv-cache-dtype", "fp8_e5m2")
    export.tensors |= {f"model.layers.{i}.self_attn.{x}_scale": torch.tensor(0.1 * i) for i in (0, 1) for x in "kv"}
    assert_finds(export.save(tmp_path), "kv-scale-zero?", "layers.0.self_attn.k_scale")
    assert_finds(tmp_path, "kv-scale-zero", "layers.0.self_attn.v_scale", "--kv-cache-dtype", "fp8")


def test_an_expert_that_calibration_missed_is_an_error_only_if_all_were(tmp_path):
    export = Export("autofp8", EXPERTS)
    export.tensors[f"{MLP}.experts.0.down_proj.input_scale"].zero_()
    assert_finds(export.save(tmp_path), "input-scale-zero?", "experts.0.down_proj")
    export.tensors[f"{MLP}.experts.1.down_proj.input_scale"].zero_()
    assert_finds(export.save(tmp_path), "input-scale-zero", "experts.1.down_proj")


@pytest.mark.parametrize("dialect", [name for name in DIALECTS if name != "bf16"])
def test_a_fused_layer_must_be_quantized_whole_or_not_at_all(dialect, tmp_path):
    export = Export(dialect).store(f"{MLP}.up_proj", "float").ignore(f"{MLP}.up_proj")
    assert_finds(export.save(tmp_path), "fused-partly-quantized", f"{MLP}.up_proj.weight")
    assert_finds(tmp_path / "config.json", "fused-partly-quantized", f"{MLP}.up_proj.weight")
    assert_silent(export.store(f"{MLP}.gate_proj", "float").ignore(f"{MLP}.gate_proj").save(tmp_path))


def test_routed_experts_are_one_layer(tmp_path):
    export = Export("fp8-block", EXPERTS).store(f"{MLP}.experts.1.down_proj", "float")
    assert_finds(export.save(tmp_path), "fused-partly-quantized", "experts.1.down_proj.weight")


def test_tensors_that_contradict_the_config_are_named(tmp_path):
    def check(export, code, name):
        return assert_finds(export.save(tmp_path), code, name)["message"]

    check(Export("fp8-block").store(DOWN, "float"), "weight-not-quantized", f"{DOWN}.weight")
    check(Export("fp8-block").ignore(DOWN), "tensor-dtype", f"{DOWN}.weight")
    assert "looks for weight_scale_inv" in check(Export("fp8-block").store(DOWN, "block"), "tensor-name", DOWN)
    check(Export("ct-block-kv").store(DOWN, "inv"), "tensor-name", f"{DOWN}.weight_scale_inv")
    assert "needs [2, 4]" in check(Export("ct-block-kv").store(DOWN, "channel"), "scale-grid", f"{DOWN}.weight_scale")
    check(Export("autofp8").store(DOWN, "block"), "scale-grid", f"{DOWN}.weight_scale")

    export = Export("fp8-block")
    export.tensors[f"{DOWN}.weight_scale_inv"] = export.tensors[f"{DOWN}.weight_scale_inv"].T.contiguous()
    check(export, "scale-grid", DOWN)
    export = Export("ct-int4")
    export.settings["config_groups"]["group_0"]["weights"]["group_size"] = 32
    check(export, "scale-grid", "layers.0.mlp.down_proj")
    export = Export("ct-channel")
    export.tensors[f"{DOWN}.weight"] = export.tensors[f"{DOWN}.weight"].bfloat16()
    check(export, "tensor-dtype", f"{DOWN}.weight")
    export.settings = None
    assert "no quantization_config" in check(export, "tensor-dtype", "layers.0.mlp.down_proj")
    export = Export("bf16")
    export.config["num_hidden_layers"] = 3
    check(export, "tensor-missing", "layers.2")


def test_a_cut_block_comes_with_sizes_that_work(tmp_path):
    shapes = SHAPES | {"self_attn.k_proj": (192, 256), "self_attn.v_proj": (192, 256)}
    fused = assert_finds(Export("fp8-block", shapes).save(tmp_path), "block-cut", "k_proj")
    assert "leave small or odd layers in BF16, and keep 128x128" in fused["cure"]
    assert "v_proj" not in fused["where"]  # the last part may end anywhere

    sharded = assert_finds(Export("fp8-block").save(tmp_path), "block-cut", "k_proj", "--tp", 2)
    assert "Tensor-parallel sizes that work: 1." in sharded["cure"]
    assert_silent(Export("fp8-block", num_key_value_heads=1).save(tmp_path), "--tp", 2)  # ranks share the kv head
    assert_finds(Export("ct-int4").save(tmp_path), "block-cut", "o_proj", "--tp", 4)
    assert "1, 2, 4" in assert_finds(Export("bf16").save(tmp_path), "tp-size", "num_attention_heads", "--tp", 3)["cure"]


@pytest.mark.parametrize(("dialect", "code"), [("fp8-block", "block-cut?"), ("ct-block-kv", "block-cut")])
def test_cut_experts_are_an_error_unless_vllm_refines_their_blocks(dialect, code, tmp_path):
    shapes = {name: tuple(384 if size == 512 else size for size in shape) for name, shape in EXPERTS.items()}
    folder = Export(dialect, shapes, num_key_value_heads=1).save(tmp_path)
    assert "192" in assert_finds(folder, code, "experts.0.gate_proj", "--tp", 2)["message"]
    assert_silent(folder, "--tp", 2, "--enable-expert-parallel")


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_experts_are_cut_as_their_matrices_are(transposed, tmp_path):
    export = Export(
        "ct-block-kv", {name: shape for name, shape in SHAPES.items() if "attn" in name}, num_key_value_heads=1
    )
    for name, shape in {"gate_up_proj": (768, 256), "down_proj": (256, 384)}.items():
        rows, columns = shape[::-1] if transposed else shape
        export.tensors[f"{MLP}.experts.{name}"] = torch.ones(2, rows, columns).to(FP8)
        export.tensors[f"{MLP}.experts.{name}_scale"] = torch.full((2, rows // 128, columns // 128), 1e-3)
    assert_silent(export.save(tmp_path))
    cut = assert_finds(tmp_path, "block-cut", "experts.gate_up_proj", "--tp", 2)
    assert "or 192 on each of 2 ranks" in cut["message"]
    assert "--enable-expert-parallel" in cut["cure"]
    assert_silent(tmp_path, "--tp", 2, "--enable-expert-parallel")


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda file: file.unlink(), "shard-missing"),
        (lambda file: file.write_bytes(b""), "shard-truncated"),
        (lambda file: file.write_bytes(file.read_bytes()[:100]), "shard-truncated"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "shard-truncated"),
        (lambda file: file.write_bytes(file.read_bytes() + b"\n"), "shard-unreadable"),
        (lambda file: file.write_bytes(file.read_bytes().replace(b'"F32"', b'"F16"', 1)), "shard-unreadable"),
        (lambda file: file.write_bytes(file.read_bytes().replace(b'"shape"', b'"shape ', 1)), "shard-unreadable"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "shard-unreadable"),
    ],
)
def test_a_damaged_shard_is_the_only_finding(damage, code, tmp_path):
    file = Export("ct-block-kv").save(tmp_path, shards=3) / "model-00002-of-00003.safetensors"
    damage(file)
    assert_finds(tmp_path, code, file.name)
    (tmp_path / "model.safetensors.index.json").unlink()
    assert_finds(tmp_path, code, file.name)


def test_an_index_must_agree_with_its_shards(tmp_path):
    path = Export("bf16").save(tmp_path, shards=2) / "model.safetensors.index.json"
    places = json.loads(path.read_text())["weight_map"]
    path.write_text(json.dumps({"weight_map": places | {"model.extra.weight": places["lm_head.weight"]}}))
    assert_finds(tmp_path, "tensor-missing", "model.extra.weight")
    path.write_text(json.dumps({"weight_map": places | {"model.extra.weight": "../other.safetensors"}}))
    assert "outside" in assert_finds(tmp_path, "shard-unreadable", "other")["message"]
    path.unlink()
    assert_finds(Export("bf16").save(tmp_path), "tensor-duplicate", "lm_head.weight")


def test_only_deep_reads_the_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(values, "RUN_BYTES", 16)  # so that scales come in pieces
    export = Export("fp8-block")
    export.tensors[f"{DOWN}.weight_scale_inv"][0, 0] = NAN
    assert_finds(export.save(tmp_path), "weight-scale-not-finite", DOWN)

    monkeypatch.setattr(values, "RUN_BYTES", 50_000)
    export = Export("fp8-block")
    export.tensors[f"{DOWN}.weight"][3, 3] = NAN
    export.tensors["lm_head.weight"][-1, -1] = -INF
    assert_silent(export.save(tmp_path))
    assert assert_finds(tmp_path, "weight-not-finite", DOWN, "--deep")["where"] == f"lm_head.weight, {DOWN}.weight"
    export = Export("ct-int4")
    export.tensors[f"{DOWN}.weight_packed"].zero_()
    assert_finds(export.save(tmp_path), "weight-zero?", DOWN, "--deep")


def test_past_the_budget_scales_are_sampled_and_the_report_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(scales, "SMALL_BYTES", 4)
    monkeypatch.setattr(scales, "SAMPLE_BYTES", 1)
    export = Export("ct-int4")
    export.tensors[f"{ATTENTION}.v_proj.weight_scale"][0, 0] = NAN
    assert "1 scales out of 14 (--deep reads all)" in doctor(export.save(tmp_path)).text
    assert_finds(tmp_path, "weight-scale-not-finite", "v_proj", "--deep")


def multimodal():
    export = Export("ct-channel").store(DOWN, "float").ignore(f"model.language_model.{DOWN[6:]}")
    export.rename("model.", "language_model.model.").add(
        "vision_tower.encoder.layers.0.self_attn.q_proj", (8, 8), "float"
    )
    export.config = {"model_type": "gemma3", "text_config": export.config | {"quantization_config": export.settings}}
    export.settings = None
    return export


def mla_with_an_mtp_layer():
    shapes = {name: shape for name, shape in EXPERTS.items() if "attn" not in name}
    sizes = {"q_a_proj": 128, "kv_a_proj_with_mqa": 576, "q_b_proj": 768, "kv_b_proj": 1024, "o_proj": 256}
    export = Export("ct-block-kv", shapes | {f"self_attn.{name}": (rows, 256) for name, rows in sizes.items()})
    del export.tensors[f"{ATTENTION}.v_scale"]
    return export.add("model.layers.2.self_attn.kv_b_proj", (8, 8), "float").add(
        "mtp.layers.0.mlp.up_proj", (8, 8), "float"
    )


def tied_and_without_a_v_proj():
    export = Export("fp8-block", {name: shape for name, shape in SHAPES.items() if "v_proj" not in name})
    del export.tensors["lm_head.weight"]
    return export


def router_in_the_ignore_list():
    return Export("fp8-block").ignore(f"{MLP}.gate", "gate", "model.layers.1.input_layernorm")


def ignored_by(dialect, *entries):
    def build():
        export = Export(dialect).ignore(*entries)
        for x in "qkvo":
            export.store(f"{ATTENTION}.{x}_proj", "float")
        return export

    return pytest.param(build, id=entries[0])


def mixtral_ignored_by_its_new_names():
    export = Export("ct-channel", EXPERTS).ignore(f"{MLP}.experts")
    for module in [name for name in export.originals if name.startswith(MLP)]:
        export.store(module, "float")
    return (
        export.rename(".mlp.", ".block_sparse_moe.")
        .rename("gate_proj", "w1")
        .rename("up_proj", "w3")
        .rename("down_proj", "w2")
    )


def mistral_names():
    export = Export("autofp8", model_type="ministral3")
    return export.rename("weight_scale", "weight_scale_inv").rename("input_scale", "activation_scale")


def deepseek_v4():
    export = Export("fp8-block", EXPERTS, model_type="deepseek_v4", expert_dtype="fp4")
    for module in [name for name in export.originals if ".experts." in name]:
        export.store(module, "mxfp4")
    export.rename("weight_scale_inv", "scale").rename("weight_scale", "scale").rename("model.", "")
    export.tensors |= {"layers.0.hc_attn_scale": torch.zeros(3), "layers.0.router.scale": torch.zeros(3)}
    return export


def stacked(dialect, tensors):
    def build():
        export = Export(dialect, {name: shape for name, shape in SHAPES.items() if "attn" in name})
        export.tensors |= {f"{MLP}.experts.gate_up_proj{suffix}": tensor for suffix, tensor in tensors.items()}
        if dialect == "bf16":
            export.settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
        return export

    return pytest.param(build, id=f"stacked-{dialect}")


def linear_attention_has_no_kv_scales():
    export = Export("ct-block-kv")
    export.tensors[f"{ATTENTION}.A_log"] = export.tensors.pop(f"{ATTENTION}.k_scale")
    del export.tensors[f"{ATTENTION}.v_scale"]
    return export


def empty_block_with_a_scale_of_zero():
    export = Export("fp8-block")
    export.tensors[f"{DOWN}.weight"].view(torch.uint8)[128:, 128:256] = 0
    export.tensors[f"{DOWN}.weight_scale_inv"][1, 1] = 0
    return export


def massive_activations():
    export = Export("autofp8")
    export.tensors[f"{DOWN}.input_scale"] *= 200
    return export


def signed_integer_scales():
    export = Export("ct-int4")
    export.tensors[f"{DOWN}.weight_scale"][::2] *= -1
    return export


def gptq():
    export = Export("ct-int4").rename("weight_packed", "qweight").rename("weight_scale", "scales")
    export.settings = {"quant_method": "gptq", "bits": 4, "group_size": 128}
    return export


def blocks_for_each_head():
    export = Export("fp8-block", SHAPES | {"self_attn.k_proj": (384, 256)}, model_type="mimo_v2_flash")
    export.tensors[f"{ATTENTION}.k_proj.weight_scale_inv"] = torch.full((4, 2), 5e-4)
    return export


def fused_on_disk():
    export = Export("autofp8", {"self_attn.qkv_proj": (512, 256), "mlp.gate_up_proj": (1024, 256)})
    export.tensors[f"{ATTENTION}.qkv_proj.weight_scale"] = torch.full((3,), 5e-4)
    return export


@pytest.mark.parametrize(
    "build",
    [
        multimodal,
        mla_with_an_mtp_layer,
        tied_and_without_a_v_proj,
        router_in_the_ignore_list,
        ignored_by("ct-channel", r"re:.*layers\.1\.self_attn.*"),
        ignored_by("modelopt-nvfp4", f"{ATTENTION}*"),
        ignored_by("fp8-block", f"{ATTENTION}.qkv_proj", f"{ATTENTION}.o_proj"),
        ignored_by("fp8-block", ATTENTION),
        mixtral_ignored_by_its_new_names,
        mistral_names,
        deepseek_v4,
        stacked("fp8-block", {"": torch.ones(2, 256, 512).to(FP8), "_scale_inv": torch.full((2, 2, 4), 1e-3)}),
        stacked("bf16", {"_blocks": torch.ones(2, 64, 8, 16).byte(), "_scales": torch.full((2, 64, 8), 120).byte()}),
        linear_attention_has_no_kv_scales,
        empty_block_with_a_scale_of_zero,
        massive_activations,
        signed_integer_scales,
        gptq,
        blocks_for_each_head,
        fused_on_disk,
    ],
)
def test_the_spellings_of_real_checkpoints_raise_no_alarm(build, tmp_path):
    assert_silent(build().save(tmp_path))
