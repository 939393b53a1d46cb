"""Calibrated kv scales in real vLLM."""

import pytest
import torch

import ckptsync
from ckptsync.checkpoint.convert import quantize_checkpoint
from tests.support.engines import PROMPT, Setup, assert_same, observe, running
from tests.support.models import make_model, save_model

SETUP = Setup("dense", fp8_kv=True)


def calibrated(seed):
    model = make_model("dense", seed)
    ckptsync.calibrate_kv(model)
    return model, model(torch.tensor([PROMPT]), use_cache=True).past_key_values.layers


def test_the_engine_equals_a_cold_start_from_a_checkpoint_with_the_calibrated_scales(zoo, tmp_path):
    model, cache = calibrated(1)
    with (
        zoo.start(SETUP, "bf16") as llm,
        ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
        ckptsync.attach(llm, publisher.address),
    ):
        publisher.publish(model)
        model(torch.tensor([PROMPT[::-1]]))
        again = publisher.publish(model)
        live = observe(llm)
    assert again.commit == "patch"  # a changed scale would take a reload

    scales = {
        f"model.layers.{i}.self_attn.{x}_scale": torch.tensor(
            float(live.contents[0][f"model.layers.{i}.self_attn.attn._{x}_scale"].split()[0])
        )
        for i in (0, 1)
        for x in "qkv"
    }
    for i, layer in enumerate(cache):
        for x, tensor in (("k", layer.keys), ("v", layer.values)):
            assert 2 <= 448 * scales[f"model.layers.{i}.self_attn.{x}_scale"] / tensor.abs().max() < 4
    quantize_checkpoint(save_model(tmp_path / "bf16", "dense", 1, scales), tmp_path / "fp8")
    with running(model=str(tmp_path / "fp8"), **SETUP.args) as cold:
        assert_same(live, observe(cold))


@pytest.mark.long
def test_scales_that_a_graph_holds_are_left_alone_and_the_weights_still_arrive(zoo, caplog):
    model, _ = calibrated(0)
    with (
        zoo.start(SETUP, "dummy", worker_cls="tests.support.fixed_scales.FixedScalesWorker") as llm,
        ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
        ckptsync.attach(llm, publisher.address),
    ):
        publisher.publish(model)
        assert "CUDA graphs hold its kv scales by value" in caplog.text
        with pytest.raises(ckptsync.SyncError, match=r"_scale would change, but a captured CUDA graph holds"):
            publisher.publish(zoo.tensors(SETUP, "B"))
        assert_same(observe(llm), zoo.cold(SETUP, "A"))
