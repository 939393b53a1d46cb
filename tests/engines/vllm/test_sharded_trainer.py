"""Real FSDP2, DDP and home-made trainers on gloo publish into real vLLM."""

import shutil

import pytest
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import ckptsync
from benchmarks.ranks import Ranks
from ckptsync.checkpoint.convert import quantize_checkpoint
from tests.support import home_made, sharded
from tests.support.engines import Setup, assert_same, observe, running
from tests.support.models import make_model

DENSE, MOE = Setup("dense", 2, relayout=True), Setup("moe", 2)
long = pytest.mark.long


@long
@pytest.mark.parametrize(
    ("setup", "size", "how"),
    [
        (DENSE, 2, "fsdp"),
        (DENSE, 3, "fsdp"),
        (MOE, 3, "fsdp"),
        (DENSE, 4, "fsdp and tp"),
        (DENSE, 2, "ddp"),
    ],
    ids=str,
)
def test_the_engine_equals_a_cold_start_from_the_trainers_weights(zoo, setup, size, how):
    with Ranks(size) as ranks, zoo.start(setup, "dummy") as llm:
        address = ranks.run(sharded.open_publisher, "tcp://127.0.0.1:0")[0]
        addresses = llm.collective_rpc("addresses")
        with ckptsync.attach(llm, address):
            for version in "BAB":
                ranks.run(sharded.wrap, setup.kind, "AB".index(version), how)
                ranks.run(sharded.publish_model)
                assert_same(observe(llm), zoo.cold(setup, version))
        assert llm.collective_rpc("addresses") == addresses


@pytest.mark.more
def test_tensor_pipeline_and_expert_shards_without_dtensors_give_a_cold_start(zoo):
    stacked = {version: make_model("moe", seed).state_dict() for seed, version in enumerate("AB")}
    total = sum(tensor.numel() for tensor in stacked["A"].values())
    with Ranks(4) as ranks, zoo.start(MOE, "dummy") as llm:
        addresses = llm.collective_rpc("addresses")
        with ckptsync.attach(llm, ranks.run(sharded.open_publisher, "tcp://127.0.0.1:0")[0]):
            for version, publish in [("B", home_made.publish_one_by_one), ("A", sharded.publish_model)]:
                assert max(ranks.run(home_made.load, stacked[version])) < 0.26 * total
                ranks.run(publish)
                assert_same(observe(llm), zoo.cold(MOE, version))
            ranks.run(home_made.load, AutoModelForCausalLM.from_pretrained(zoo.bf16(MOE, "A+")).state_dict())
            report = ranks.run(sharded.publish_model)[0]
            assert (report.encoding, report.commit) == ("delta", "patch")
            assert_same(observe(llm), zoo.cold(MOE, "A+"))
        assert llm.collective_rpc("addresses") == addresses


@long
def test_after_real_training_steps_deltas_give_a_cold_start(zoo, tmp_path):
    with Ranks(3) as ranks, zoo.start(DENSE, "bf16") as llm:
        ranks.run(sharded.wrap, "dense", 0, "fsdp")
        with ckptsync.attach(llm, ranks.run(sharded.open_publisher, "tcp://127.0.0.1:0")[0]):
            assert ranks.run(sharded.publish_model)[0].wire_bytes < 10_000  # it started from these weights
            for _ in range(2):
                ranks.run(sharded.train_step)
                assert ranks.run(sharded.publish_model)[0].encoding == "delta"
        live, trained = observe(llm), ranks.run(sharded.gathered)[0]
    save_file(trained, shutil.copytree(zoo.bf16(DENSE, "A"), tmp_path / "bf16") / "model.safetensors")
    quantize_checkpoint(tmp_path / "bf16", tmp_path / "fp8", scale="ue8m0")
    with running(model=str(tmp_path / "fp8"), **DENSE.args) as cold:
        assert_same(live, observe(cold))
    assert live.logprobs != zoo.cold(DENSE, "A").logprobs
