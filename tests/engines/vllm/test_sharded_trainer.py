"""Real FSDP2 and DDP trainers on gloo publish into real vLLM."""

import shutil

import pytest
from safetensors.torch import save_file

import ckptsync
from benchmarks.ranks import Ranks
from ckptsync.checkpoint.convert import quantize_checkpoint
from tests.support import sharded
from tests.support.engines import Setup, assert_same, observe, running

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
