"""Unquantized trainers into MXFP8, INT4, NVFP4 and MXFP4 engines, against stock vLLM started from their checkpoints."""

import shutil

import pytest
from safetensors.torch import save_file
from typer.testing import CliRunner

import ckptsync
from benchmarks.ranks import Ranks
from ckptsync.cli import app
from tests.support import sharded
from tests.support.engines import ENGINE, Server, Setup, assert_same, running, served_logprobs
from tests.support.grouped_oracle import assert_a_lone_trainer_gives_a_cold_start, cold_start, observed
from tests.support.models import save_model, take_small_step, tensors_of
from tests.support.stored import assert_same_tensors, config_in, exported, tensors_in

long = pytest.mark.long


@pytest.mark.parametrize(
    ("format", "setup", "commit"),
    [
        pytest.param("int4", Setup("tied"), "patch", marks=long),
        pytest.param("int4", Setup("moe", 2), "reload", marks=long),  # vLLM unpacks these experts as it loads them
        pytest.param("nvfp4", Setup("mla", 2), "patch", marks=long),
        pytest.param("mxfp8", Setup("mla"), "patch", marks=long),
        pytest.param("mxfp4", Setup("mla", 2, ep=True), "patch", marks=long),
    ],
    ids=str,
)
def test_a_sharded_trainer_gives_a_cold_start(tmp_path, format, setup, commit):
    """The engine starts from other weights, in BF16. The kind "mla" has a dense layer and one of experts."""
    start, trained = save_model(tmp_path / "start", setup.kind, 1), tmp_path / "trained"
    with Ranks(2) as ranks, running(**ckptsync.vllm_args(start, format=format, **setup.args)) as llm:
        addresses, first = llm.collective_rpc("addresses"), observed(llm)
        ranks.run(sharded.wrap, setup.kind, 0, "fsdp")
        with ckptsync.attach(llm, ranks.run(sharded.open_publisher, "tcp://127.0.0.1:0")[0]):
            llm.collective_rpc("plant", args=("raise", setup.tp - 1))
            with pytest.raises(ckptsync.SyncError, match=r"planted fault"):
                ranks.run(sharded.publish_model)
            assert_same(observed(llm), first)
            whole = ranks.run(sharded.publish_model)[0]
            before = observed(llm)
            ranks.run(sharded.nudge)
            step = ranks.run(sharded.publish_model)[0]
            assert (step.encoding, step.commit) == ("delta", commit), step.commit_reason
            assert step.wire_bytes < whole.wire_bytes / 10
            assert llm.collective_rpc("audit") == [[]] * setup.tp
        live, state = observed(llm), ranks.run(sharded.gathered)[0]
        assert llm.collective_rpc("addresses") == addresses
    assert first.logprobs != before.logprobs != live.logprobs
    state = {name: tensor for name, tensor in state.items() if name != "lm_head.weight" or setup.kind != "tied"}
    save_file(state, shutil.copytree(start, trained) / "model.safetensors")
    assert_same(live, cold_start(trained, format, setup.args))


@long
def test_scales_that_a_kernel_moves_are_patched_after_a_dummy_start_and_a_store_keeps_the_format(tmp_path):
    args = ENGINE | dict(worker_cls="tests.support.swizzling.SwizzlingWorker")
    source, store = save_model(tmp_path / "A", "dense"), f"file://{tmp_path}/store"
    take_small_step(stepped := shutil.copytree(source, tmp_path / "A+"), powers_of_two=False)
    state, before = tensors_of(stepped), tensors_of(source)
    for name in (name for name in state if ".layers.1." in name and "_proj" in name):
        peak = before[name].abs().max()
        state[name] = state[name].clamp(-peak, peak)  # the overall scale stays, and that of a group moves
        state[name][9, :16] /= 4
    save_file(state, stepped / "model.safetensors")
    with (
        running(**ckptsync.vllm_args(source, format="nvfp4", load_format="dummy", **args)) as llm,
        ckptsync.Publisher("tcp://127.0.0.1:0", store=store) as publisher,
        ckptsync.attach(llm, publisher.address),
    ):
        publisher.publish(source)
        assert publisher.publish(stepped).commit == "patch"
        assert llm.collective_rpc("not_patched") == llm.collective_rpc("audit") == [[]]
        live = observed(llm)
    assert_same(live, cold_start(stepped, "nvfp4", args))
    kept, written = exported(store, tmp_path / "exported"), tmp_path / "A+-nvfp4"
    assert_same_tensors(tensors_in(kept), tensors_in(written))
    assert config_in(kept)["quantization_config"] == config_in(written)["quantization_config"]


@long
@pytest.mark.parametrize(
    ("format", "setup"), [("nvfp4", Setup("moe", pp=2)), ("int4", Setup("transformers", dtype="float16"))], ids=str
)
def test_a_lone_trainer_gives_a_cold_start(tmp_path, format, setup):
    assert_a_lone_trainer_gives_a_cold_start(tmp_path, format, setup)


@long
def test_serve_and_quantize_take_a_format(tmp_path):
    start, other = (save_model(tmp_path / str(seed), "dense", seed) for seed in (0, 1))
    done = CliRunner().invoke(app, ["quantize", str(other), str(tmp_path / "int4"), "--format=int4", "--block=64"])
    assert "INT4 in groups of 64" in done.stderr
    with (
        ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
        Server.ckptsync(start, publisher.address, tmp_path / "log", "--format", "int4", "--block", "64") as server,
    ):
        server.wait_for(publisher)
        publisher.publish(other)
        served = served_logprobs(server.complete())
    assert "as INT4" in server.log.read_text()
    with running(model=str(tmp_path / "int4"), **ENGINE) as cold:
        assert served == observed(cold).logprobs
