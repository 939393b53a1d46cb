"""What `quantize` and `vllm_args` make of models whose names mislead."""

import json
import logging
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import ckptsync
from ckptsync.checkpoint.convert import quantize_checkpoint
from ckptsync.checkpoint.inquiry import ASK, Blueprint, Review, review
from ckptsync.checkpoint.recipe import pattern_of
from tests.models.architectures import tiny_model
from tests.support.models import save_model, tensors_of


@pytest.fixture
def save(tmp_path):
    def save(architecture, **settings):
        tiny_model(architecture, **settings).save_pretrained(tmp_path / "src")
        return tmp_path / "src"

    return save


def served(folder, **args):
    return ckptsync.vllm_args(folder, **args).get("hf_overrides", {}).get("quantization_config")


def quantized(src, **options):
    """The config's entry, and the patterns of the FP8 tensors. `vllm_args` must agree."""
    quantize_checkpoint(src, dst := src.with_name("dst"), **options)
    config, tensors = json.loads((dst / "config.json").read_text()), tensors_of(dst)
    found = review(Blueprint(config), {name: tensor.to("meta") for name, tensor in tensors.items()})
    assert found == Review(ignored=found.ignored)
    assert served(src, **options) == config["quantization_config"]
    in_fp8 = {pattern_of(name) for name, tensor in tensors.items() if tensor.dtype == torch.float8_e4m3fn}
    return config["quantization_config"], in_fp8


def test_granites_experts_get_scales(save):
    _, in_fp8 = quantized(save("GraniteMoeForCausalLM"))
    assert {f"model.layers.*.block_sparse_moe.experts.*.{part}_proj.weight" for part in ("gate", "up", "down")} < in_fp8


def test_a_stack_is_kept_under_its_own_name(save):
    _, in_fp8 = quantized(save("GraniteMoeForCausalLM"), keep=["*put_linear.weight"])
    assert in_fp8 == {f"model.layers.*.self_attn.{part}_proj.weight" for part in "qkvo"}


def test_the_gates_of_linear_attention_stay_unquantized_beside_whole_blocks(save):
    stated, in_fp8 = quantized(save("Qwen3_5ForCausalLM", linear_num_value_heads=48, linear_value_head_dim=16))
    assert stated["weight_block_size"] == [128, 128]
    assert {name.split(".")[-2] for name in in_fp8 if "linear_attn" in name} == {"in_proj_qkv", "in_proj_z", "out_proj"}


def test_a_layer_that_vllm_names_otherwise_is_listed_under_that_name_too(save):
    stated, in_fp8 = quantized(save("GlmOcrForConditionalGeneration"))
    assert not any("visual" in name for name in in_fp8)
    assert {"model.visual.blocks.0.attn.qkv", "visual.blocks.0.attn.qkv_proj"} < set(stated["modules_to_not_convert"])


def test_experts_that_vllm_cannot_hold_in_blocks_are_left_and_the_user_is_told(save, caplog):
    _, in_fp8 = quantized(save("GptOssForCausalLM"))
    assert in_fp8 == {f"model.layers.*.self_attn.{part}_proj.weight" for part in "qkvo"}
    (warning,) = (record.getMessage() for record in caplog.records if record.levelno == logging.WARNING)
    assert "experts.gate_up_proj" in warning
    assert "stay unquantized" in warning


@pytest.mark.parametrize("architecture", ["LlavaForConditionalGeneration", "Qwen3VLForConditionalGeneration"])
def test_a_tower_is_left_unquantized_from_the_config_alone_as_from_the_files(save, architecture, caplog):
    stated, in_fp8 = quantized(src := save(architecture))
    assert all("language_model" in name for name in in_fp8)
    (src / "model.safetensors").unlink()
    assert served(src, load_format="dummy") == stated
    assert not [record for record in caplog.records if record.name == "ckptsync"]


def test_the_format_bf16_adds_no_quantization(tmp_path):
    src = save_model(tmp_path / "src", "dense")
    assert served(src, format="bf16") is None
    quantize_checkpoint(src, tmp_path / "fp8")
    for folder, args, message in [
        (src, dict(format="int3"), "format must be"),
        (src, dict(format="bf16", block=(64, 64)), "quantizes nothing"),
        (src, dict(keep="*.o_proj.weight"), "a list of patterns"),
        (src, dict(keep=["*.o_proj.weight"], quantization="fp8"), "keeps no layers"),
        (tmp_path / "fp8", dict(format="bf16"), "already quantized"),
    ]:
        with pytest.raises(ckptsync.SyncError, match=message):
            served(folder, **args)


@pytest.mark.parametrize(
    ("name", "message"),
    [("model.layers.1.self_attn.v_proj.weight", "qkv_proj"), ("model.layers.1.mlp.experts.1.up_proj.weight", "lacks")],
)
def test_a_checkpoint_that_would_not_fill_vllms_model_is_not_written(tmp_path, name, message):
    tensors = tensors_of(src := save_model(tmp_path / "src", "moe"))
    del tensors[name]
    save_file(tensors, src / "model.safetensors")
    with pytest.raises(ckptsync.SyncError, match=message):
        quantize_checkpoint(src, tmp_path / "dst")
    assert list(tmp_path.iterdir()) == [src]


def test_an_architecture_that_vllm_lacks_is_quantized_only_on_request(tmp_path, monkeypatch):
    config = (src := save_model(tmp_path / "src", "dense")) / "config.json"
    config.write_text(config.read_text().replace("Qwen3For", "UnheardOfFor").replace('"qwen3"', '"unheard_of"'))
    with pytest.raises(ckptsync.SyncError, match=f"cannot build the model.* set {ASK}=0"):
        quantize_checkpoint(src, tmp_path / "dst")
    monkeypatch.setenv(ASK, "0")
    quantize_checkpoint(src, tmp_path / "dst", say=(notes := []).append)
    assert "not proven" in notes[-1]


def test_by_names_no_checkpoint_is_written_whose_list_vllm_might_not_follow(save, tmp_path, monkeypatch):
    monkeypatch.setenv(ASK, "0")
    with pytest.raises(ckptsync.SyncError, match=r"Only vLLM can tell how it holds .*mamba.in_proj"):
        quantize_checkpoint(src := save("FalconH1ForCausalLM"), tmp_path / "dst")
    assert served(src)  # an engine quantizes whatever it holds in FP8


ASKING = """
import sys, ckptsync, psutil, torch
first = ckptsync.vllm_args(sys.argv[1])
assert "vllm" not in sys.modules and not torch.cuda.is_initialized() and not torch.distributed.is_initialized()
assert not psutil.Process().children()
sys.executable = None  # so no other child can start
assert ckptsync.vllm_args(sys.argv[1]) == first
"""


@pytest.mark.long
def test_asking_leaves_nothing_in_the_caller_and_is_done_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("CKPTSYNC_CPU")
    subprocess.run([sys.executable, "-c", ASKING, save_model(tmp_path / "src", "dense")], check=True)
    assert len(list(tmp_path.glob("cache/ckptsync/answers/*.json"))) == 1
