"""The comparison with vLLM's own model: each kind of fault, sound checkpoints, and what it cannot tell."""

import functools
import json
import re
import shlex

import pytest
import torch
import transformers
from safetensors.torch import save_file
from typer.testing import CliRunner

import ckptsync
from ckptsync.checkpoint.built import headers_from_config
from ckptsync.checkpoint.convert import quantize_checkpoint
from ckptsync.checkpoint.inquiry import ASK
from ckptsync.cli import app
from tests.doctor.test_configs import REAL, needs_real
from tests.models.families import TEXT
from tests.support import exports
from tests.support.exports import ATTENTION, DIALECTS, MLP, Export, save_gguf
from tests.support.formats import FORMATS, write_checkpoint
from tests.support.models import save_model
from tests.support.stand_in import save_sparse

doctor = functools.partial(exports.doctor, vllm=True)

EXPERTS = dict(num_experts=4, num_local_experts=4, num_experts_per_tok=2, moe_intermediate_size=128)
TOWER = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=32)
MODELS = {
    "qwen2_moe": TEXT | EXPERTS | dict(shared_expert_intermediate_size=128),
    "granitemoe": TEXT | EXPERTS | dict(head_dim=64, num_key_value_heads=4),
    "gpt_oss": TEXT | EXPERTS,
    "qwen3_5_text": TEXT | dict(layer_types=["linear_attention", "full_attention"]),
    "gemma3": dict(text_config=TEXT, vision_config=TOWER, mm_tokens_per_image=4),
}
EXPERT = f"{MLP}.experts.{{}}.up_proj.weight".format


class Model:
    """Random tensors as transformers saves them, with the projections in block FP8 and the other matrices listed."""

    def __init__(self, model_type, fp8=r"layers.*(?<!in_proj_[ab])(_proj|_qkv|_z)\.weight$", **config):
        built = transformers.AutoConfig.for_model(model_type, **MODELS[model_type])
        names = transformers.models.auto.modeling_auto
        mapping = names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | names.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        self.config = built.to_dict() | {"architectures": [mapping[model_type]], "dtype": "bfloat16"} | config
        self.tensors, self.listed = {}, []
        for name, header in headers_from_config(built, False).items():
            self.tensors[name] = tensor = torch.randn(header.shape, dtype=torch.bfloat16) / 20
            if fp8 and re.search(fp8, name) and "vision" not in name:
                self.tensors[name], self.tensors[f"{name}_scale_inv"] = ckptsync.quantize(tensor)
            elif tensor.dim() == 2:
                self.listed.append(name.removesuffix(".weight"))
        if fp8:
            self.config["quantization_config"] = DIALECTS["fp8-block"][0] | {"modules_to_not_convert": self.listed}

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        save_file(self.tensors, folder / "model.safetensors")
        return folder


def assert_sound(folder):
    run = doctor(folder)
    assert (run.status, run.findings, run.unchecked) == (0, [], []), run.text
    assert "No faults found." in run.text


def finds(model, folder, code, *names):
    """The one finding, which names just those tensors if any are given."""
    run = doctor(model.save(folder))
    assert (run.status, run.codes, len(run.findings)) == (int("?" not in code), {code}, 1), run.text
    assert not names or run.findings[0]["where"] == ", ".join(names)
    return run.findings[0]


def without(model, *names):
    model.tensors = {name: tensor for name, tensor in model.tensors.items() if not name.startswith(names)}
    return model


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_exporter_s_checkpoint_is_sound(dialect, tmp_path):
    assert_sound(Export(dialect).save(tmp_path))


@pytest.mark.long
@pytest.mark.parametrize("form", FORMATS)
def test_experts_in_each_format_raise_no_alarm(form, tmp_path):
    write_checkpoint(save_model(tmp_path / "bf16", "moe"), tmp_path / form, form)
    run = doctor(tmp_path / form)
    assert run.findings == [], run.text
    assert ["input_scale" in each for each in run.unchecked] == [True] * (form == "ct-tensor")  # it compares values


def test_tied_heads_drafters_and_towers_are_sound(tmp_path):
    assert_sound(Export("fp8-block", tie_word_embeddings=True).save(tmp_path))
    assert_sound(without(Export("fp8-block", tie_word_embeddings=True), "lm_head").save(tmp_path))
    assert_sound(Model("qwen2_moe").save(tmp_path))
    assert_sound(Model("gemma3").save(tmp_path))
    model = Model("qwen3_5_text")
    model.tensors |= {n.replace("model.layers.1", "mtp.layers.0"): t.clone() for n, t in model.tensors.items()}
    assert_sound(model.save(tmp_path))


def test_a_bias_that_the_loader_makes_up_is_not_absent(tmp_path):
    sizes = dict(d_model=128, encoder_layers=1, decoder_layers=1, encoder_attention_heads=2, decoder_attention_heads=2)
    transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes)).save_pretrained(tmp_path)
    assert_sound(tmp_path)


def test_absent_tensors_are_named(tmp_path):
    head = finds(without(Export("fp8-block"), "lm_head"), tmp_path, "tensor-missing", "lm_head.weight")
    assert "tie_word_embeddings" in head["cure"]
    finds(without(Export("bf16"), f"{ATTENTION}.k_proj"), tmp_path, "tensor-missing", f"{ATTENTION}.qkv_proj.weight")
    finds(without(Export("ct-int4"), f"{ATTENTION}.q_norm"), tmp_path, "tensor-missing", f"{ATTENTION}.q_norm.weight")
    finds(without(Model("qwen2_moe", fp8=None), EXPERT(1)), tmp_path, "tensor-missing", EXPERT(1))
    last = finds(without(Model("qwen2_moe", fp8=None), EXPERT(3)), tmp_path, "tensor-missing")
    assert f"{MLP}.experts" in last["where"]
    model = without(Model("qwen2_moe"), f"{ATTENTION}.k_proj.bias")
    finds(model, tmp_path, "tensor-missing", f"{ATTENTION}.qkv_proj.bias")
    assert "vision_tower" in finds(without(Model("gemma3"), "vision_tower"), tmp_path, "tensor-missing")["where"]


def test_extra_tensors_are_named(tmp_path):
    head = Export("fp8-block").add("v_head.summary", (1, 256), "float")
    finds(head, tmp_path, "tensor-extra", "v_head.summary.weight")
    export = Export("bf16")
    export.config["num_hidden_layers"] = 1
    assert "layers.0" not in finds(export, tmp_path, "tensor-extra")["where"]
    export = Export("bf16")
    export.tensors[f"{ATTENTION}.k_proj.bias"] = torch.ones(128)
    finds(export, tmp_path, "tensor-unused?", f"{ATTENTION}.k_proj.bias")


def test_a_wrong_shape_is_named_whether_vllm_fails_on_it_or_crops_it(tmp_path):
    names = "lm_head.weight", "model.embed_tokens.weight"
    found = finds(Export("fp8-block", vocab_size=400), tmp_path, "tensor-shape", *names)
    assert "[500, 256], but the config gives vLLM lm_head.weight [400, 256]. vLLM fails" in found["message"]
    assert "crop it in silence" in finds(Export("bf16", intermediate_size=256), tmp_path, "tensor-shape")["message"]
    down = "model.layers.0.mlp.down_proj"
    finds(Export("bf16").add(down, (256, 384)), tmp_path, "tensor-shape", f"{down}.weight")
    for expert, rows in [(0, 256), (2, 256), (2, 64)]:
        model = Model("qwen2_moe", fp8=None)
        model.tensors[EXPERT(expert)] = torch.ones(rows, 256).bfloat16()
        finds(model, tmp_path, "tensor-shape", EXPERT(expert))


def test_a_layer_that_vllm_never_quantizes_must_not_be_fp8(tmp_path):
    routers = [f"model.layers.{number}.mlp.gate.weight" for number in (0, 1)]
    found = finds(Model("qwen2_moe", fp8=r"(_proj|mlp\.gate)\.weight$"), tmp_path, "tensor-dtype", *routers)
    assert "holds that layer unquantized" in found["message"]


def test_a_layer_must_be_listed_exactly_if_it_is_not_quantized(tmp_path):
    model, gates = Model("qwen3_5_text"), [f"model.layers.0.linear_attn.in_proj_{x}" for x in "ab"]
    model.listed[:] = [name for name in model.listed if name not in gates]
    finds(model, tmp_path, "weight-not-quantized", *(f"{gate}.weight" for gate in gates))
    model.listed += [*gates, out := "model.layers.0.linear_attn.out_proj"]
    assert "Take its layer out" in finds(model, tmp_path, "tensor-dtype", f"{out}.weight")["cure"]
    # transformers would take this entry for the layers below it, and vLLM does not.
    export = Export("fp8-block").store(f"{MLP}.down_proj", "float").ignore("down_proj")
    finds(export, tmp_path, "weight-not-quantized", f"{MLP}.down_proj.weight")


@pytest.mark.parametrize("vllm", [True, False])
def test_granite_s_stacks_under_an_fp8_config_would_be_served_unscaled(vllm, tmp_path):
    model = Model("granitemoe")
    [found] = doctor(model.save(tmp_path), vllm=vllm).findings
    assert (found["severity"], found["code"]) == ("error", "weight-not-quantized")
    assert "input_linear" in found["where"]
    assert "would serve model.layers.0.block_sparse_moe.experts unscaled" in found["message"]
    model.listed += [f"model.layers.{number}.block_sparse_moe.experts" for number in (0, 1)]
    assert doctor(model.save(tmp_path), vllm=vllm).findings == []


def test_stacks_are_sound_as_they_are_saved_and_as_they_are_quantized_but_not_transposed(tmp_path):
    assert_sound(Model("gpt_oss", fp8=None).save(tmp_path / "gpt-oss"))
    model = Model("granitemoe", fp8=None)
    assert_sound(model.save(tmp_path / "bf16"))
    quantize_checkpoint(tmp_path / "bf16", tmp_path / "fp8")
    assert_sound(tmp_path / "fp8")
    model.tensors = {n: t.mT.contiguous() if t.dim() == 3 else t for n, t in model.tensors.items()}
    assert "`ckptsync quantize`" in finds(model, tmp_path / "transposed", "tensor-shape")["cure"]
    quantize_checkpoint(tmp_path / "transposed", tmp_path / "cured")
    assert_sound(tmp_path / "cured")


def test_a_fault_that_both_find_is_told_once_and_its_repair_is_held_to_vllm(tmp_path):
    export = Export("fp8-block").store(f"{ATTENTION}.k_proj", "float")
    export.tensors[f"{MLP}.down_proj.input_scale"] = torch.tensor(0.02)
    run = doctor(export.save(tmp_path / "broken"), "--fix", tmp_path / "fixed")
    assert run.text.count("error [") == 2, run.text
    assert_sound(tmp_path / "fixed")


def test_what_could_not_be_checked_is_said_and_never_called_faultless(tmp_path):
    sound = Export("fp8-block").save(tmp_path / "sound")
    unknown = Export("fp8-block", architectures=["NovelForCausalLM"], model_type="novel").save(tmp_path / "novel")
    for path, asked, reason in [
        (sound, "0", f"{ASK} is 0"),
        (unknown, "1", "vLLM cannot build the model"),
        (sound / "config.json", "1", "no tensors were read"),
        (sound / "model.safetensors", "1", "no valid config.json"),
        (save_gguf(tmp_path / "m.gguf", dict(attn_q="Q8_0")), "1", "GGUF"),
    ]:
        result = CliRunner().invoke(app, ["doctor", str(path)], env={ASK: asked})
        assert (result.exit_code, "No faults found" in result.stdout) == (0, False)
        assert re.search(f"not checked: .*{reason}", result.stdout), result.stdout
        assert len(doctor(path, vllm=asked == "1").unchecked) == 1


def test_a_cut_in_a_layer_that_only_vllm_knows_is_found_or_called_unchecked(tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, "qwen3_5_text", MODELS["qwen3_5_text"] | dict(linear_key_head_dim=8))
    folder = Model("qwen3_5_text").save(tmp_path)
    assert_sound(folder)
    [cut] = doctor(folder, "--tp", 2).findings
    assert (cut["code"], cut["where"]) == ("block-cut", "model.layers.0.linear_attn.in_proj_qkv.weight")
    assert cut["cure"].startswith("Tensor-parallel sizes that work: 1.")
    run = doctor(folder, "--tp", 2, vllm=False)
    assert run.findings == []
    assert "2 ranks cut the blocks of model.layers.*.linear_attn.in_proj_qkv.weight" in run.unchecked[1]


def test_each_way_out_of_a_cut_block_works(tmp_path):
    bf16 = Export("bf16").save(tmp_path / "bf16")
    [cut] = doctor(Export("fp8-block").save(tmp_path / "fp8"), "--tp", 2).findings
    keep, block, whole = cut["cure"].partition("give every replica ")[2].removesuffix(".").split(", or ")
    assert (keep.count("--keep"), block, whole) == (3, "--block 64", "--format bf16")
    assert ckptsync.vllm_args(bf16, tensor_parallel_size=2, format="bf16").get("hf_overrides") is None
    for number, (flags, side) in enumerate([(keep, 128), (block, 64)]):
        dst = tmp_path / str(number)
        CliRunner().invoke(app, ["quantize", str(bf16), str(dst), *shlex.split(flags)], catch_exceptions=False)
        run = doctor(dst, "--tp", 2)
        assert (run.scheme["block"], run.findings, run.unchecked) == ([side, side], [], [])


def test_a_small_layer_that_cuts_a_block_is_cured_in_128x128_blocks(tmp_path):
    [cut] = doctor(Model("qwen3_5_text", fp8=r"layers.*_proj\w*\.weight$").save(tmp_path / "all")).findings
    assert (cut["code"], "in_proj_b" in cut["where"]) == ("block-cut", True)
    assert "`ckptsync quantize`" in cut["cure"]
    assert "--block" not in cut["cure"]
    assert quantize_checkpoint(Model("qwen3_5_text", fp8=None).save(tmp_path / "bf16"), tmp_path / "fp8").block == (
        128,
        128,
    )
    assert doctor(tmp_path / "fp8", "--tp", 2).findings == []


MAKERS = [
    "deepseek-v3.1",
    "qwen3-32b-fp8",
    "recent/Qwen--Qwen3-235B-A22B-FP8",
    "recent/MiniMaxAI--MiniMax-M2.7",
    "recent/deepseek-ai--DeepSeek-V3.2",
    "recent/zai-org--GLM-5.2-FP8",
]


@pytest.mark.long
@needs_real
@pytest.mark.parametrize("name", MAKERS)
def test_a_maker_s_fp8_release_is_sound_at_its_real_size(name, tmp_path, monkeypatch):
    """Its own config, with the tensors that transformers would save and, where it has one, a drafter's layer."""
    monkeypatch.setenv("CKPTSYNC_ALLOW_ZEROS", "1")
    config = json.loads((REAL / f"{name}.json").read_text())
    built = transformers.AutoConfig.for_model(**{key: value for key, value in config.items() if key != "auto_map"})
    shapes = {name: tuple(header.shape) for name, header in headers_from_config(built, False).items()}
    last, drafter = (f".layers.{config['num_hidden_layers'] + offset}." for offset in (-1, 0))
    if config.get("num_nextn_predict_layers"):
        shapes |= {name.replace(last, drafter): shape for name, shape in shapes.items() if last in name}
    tensors = []
    for name, shape in shapes.items():
        if len(shape) == 2 and ".layers." in name and not name.endswith((".gate.weight", "weights_proj.weight")):
            tensors += [(name, "F8_E4M3", shape), (f"{name}_scale_inv", "F32", [-(-size // 128) for size in shape])]
        else:
            tensors.append((name, "BF16", shape))
    try:
        save_sparse(tmp_path, config, tensors, 8)
        assert_sound(tmp_path)
    finally:
        for file in tmp_path.glob("*.safetensors"):  # a tool that copies old test folders might fill the holes
            file.unlink()
