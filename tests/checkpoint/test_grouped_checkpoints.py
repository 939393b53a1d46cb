"""`quantize --format`, `vllm_args(format=)` and stores, for the grouped formats."""

import json

import pytest
import torch
from safetensors.torch import save_file

import ckptsync
from ckptsync.checkpoint.convert import quantize_checkpoint
from ckptsync.checkpoint.inquiry import ASK
from ckptsync.checkpoint.stacks import find_stacks, split
from ckptsync.formats.choices import GROUPED
from tests.support.exports import doctor
from tests.support.grouped import assert_is_their_checkpoint
from tests.support.models import save_model, tensors_of
from tests.support.stored import exported


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("grouped") / "bf16", "mla")


def state_of(folder):
    state = tensors_of(folder)
    return dict(split(state.items(), find_stacks(state)))


@pytest.mark.parametrize("format", GROUPED)
def test_quantize_writes_the_makers_checkpoint_and_doctor_finds_no_fault(source, tmp_path, format):
    from compressed_tensors.quantization import QuantizationConfig

    quantize_checkpoint(source, tmp_path / "out", format=format)
    assert_is_their_checkpoint(tensors_of(tmp_path / "out"), state_of(source), format)
    stated = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    assert stated == ckptsync.vllm_args(source, format=format)["hf_overrides"]["quantization_config"]
    [group] = QuantizationConfig.model_validate(stated).config_groups.values()
    assert group.input_activations is None or group.input_activations.dynamic is True  # nothing to calibrate
    assert doctor(tmp_path / "out").findings == []


def test_kept_experts_stay_unquantized_and_int4_takes_another_group(source, tmp_path):
    quantize_checkpoint(source, tmp_path / "out", format="int4", block=(128, 128), keep=["*.experts.*"])
    written = tensors_of(tmp_path / "out")
    assert written["model.layers.1.mlp.experts.3.up_proj.weight"].dtype == torch.bfloat16
    assert written["model.layers.1.mlp.shared_experts.up_proj.weight_scale"].shape == (256, 2)


def test_a_store_like_an_nvfp4_checkpoint_takes_unquantized_weights(source, tmp_path):
    quantize_checkpoint(source, tmp_path / "like", format="nvfp4")
    other = save_model(tmp_path / "other", "mla", seed=1)
    with ckptsync.Publisher(address := f"file://{tmp_path}/store", like=tmp_path / "like") as publisher:
        publisher.publish(source)
        publisher.publish(other)
    exported(address, tmp_path / "out")
    assert_is_their_checkpoint(tensors_of(tmp_path / "out"), state_of(other), "nvfp4")


def test_without_vllm_to_ask_the_names_say_what_is_fused(source, tmp_path, monkeypatch):
    monkeypatch.setenv(ASK, "0")
    quantize_checkpoint(source, tmp_path / "out", format="nvfp4")
    assert_is_their_checkpoint(tensors_of(tmp_path / "out"), state_of(source), "nvfp4")


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_a_nan_is_named_and_nothing_is_written(tmp_path, format):
    state = tensors_of(folder := save_model(tmp_path / "bf16", "mla"))
    state["model.layers.0.mlp.up_proj.weight"][3, 40] = torch.nan
    save_file(state, folder / "model.safetensors")
    with pytest.raises(ckptsync.SyncError, match=r"0.mlp.up_proj.weight has 1 NaN value \(first at \[3, 40\]"):
        quantize_checkpoint(folder, tmp_path / "out", format=format)
    assert [path.name for path in tmp_path.iterdir()] == ["bf16"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(format="int3"), "one of fp8, bf16, mxfp8, int4, nvfp4, mxfp4, not 'int3'"),
        (dict(format="nvfp4", block=(32, 32)), "groups of 16 values in a row, not 32x32 blocks. Leave"),
        (dict(format="int4", block=(16, 16)), "groups of 32 or 64 or 128 .* or give one of those"),
        (dict(format="mxfp8", quantization="fp8"), "Leave out one of the two"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(source, options, message):
    with pytest.raises(ckptsync.SyncError, match=message):
        ckptsync.vllm_args(source, **options)


def test_a_sharding_that_cuts_groups_is_refused_with_cures_that_exist(tmp_path):
    folder = save_model(tmp_path / "bf16", "dense", intermediate_size=288)
    with pytest.raises(ckptsync.SyncError, match=r"takes 144 rows .* sizes that work: 1\. .*--keep") as caught:
        ckptsync.vllm_args(folder, format="mxfp4", tensor_parallel_size=2)
    assert "--block" not in str(caught.value)
