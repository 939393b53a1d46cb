"""Unquantized trainers into MXFP8, INT4, NVFP4 and MXFP4 engines, against stock vLLM started from their checkpoints."""

import shutil

import pytest
from safetensors.torch import save_file

import ckptsync
from benchmarks.ranks import Ranks
from ckptsync.checkpoint.convert import quantize_checkpoint
from ckptsync.checkpoint.stacks import find_stacks, split
from tests.support import sharded
from tests.support.engines import Setup, assert_same, observe, running
from tests.support.grouped import assert_is_their_checkpoint
from tests.support.models import save_model, tensors_of

long = pytest.mark.long


def observed(llm):
    """Without activation scales, vLLM leaves those of NVFP4 experts as it allocated them, and does not read them."""
    seen = observe(llm)
    for rank in seen.contents:
        for name in [name for name in rank if ".experts." in name and "input_" in name]:
            del rank[name]
    return seen


def cold_start(source, format, setup):
    quantize_checkpoint(source, folder := source.with_name(f"{source.name}-{format}"), format=format)
    state = tensors_of(source)
    assert_is_their_checkpoint(tensors_of(folder), dict(split(state.items(), find_stacks(state))), format)
    with running(model=str(folder), **setup.args) as llm:  # no setting of ckptsync's
        return observed(llm)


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
    assert_same(live, cold_start(trained, format, setup))
