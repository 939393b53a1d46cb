"""Models whose loaders do more than copy a box, or lack a tensor that the trainer has. They are served unquantized."""

import contextlib

import pytest
import torch

import ckptsync
from ckptsync.replica.agent import verify
from tests.models.families import make_model, save, stepped
from tests.models.unusual import FAMILIES
from tests.support.engines import ENGINE, assert_same, observe, running

OURS = dict(load_format="ckptsync", weight_transfer_config={"backend": "ckptsync"})
SHUFFLED = dict(worker_cls="tests.support.shuffled_experts.ShuffledExpertsWorker")


@contextlib.contextmanager
def synced_from_module(name, folder, **args):
    """Holds a patch to a cold start by stock vLLM, from the checkpoint as transformers saves it."""
    family, args = FAMILIES[name], ENGINE | args
    last = stepped(first := make_model(family, 0))
    with running(model=str(save(family, last, folder / "last")), **args) as llm:
        cold = observe(llm)
    with (
        running(model=str(save(family, first, folder / "first")), **args | OURS) as llm,
        ckptsync.Publisher("tcp://127.0.0.1:0", encoding="delta") as publisher,
        ckptsync.attach(llm, publisher.address) as replica,
    ):
        publisher.publish(first)
        assert observe(llm).logprobs != cold.logprobs
        report = publisher.publish(last)
        assert (report.commit, report.commit_reason) == ("patch", None)
        assert_same(observe(llm), cold)
        assert verify(replica._agent.engine).problem is None
        yield llm, publisher, last


@pytest.mark.long
def test_a_tied_head_that_vllm_does_not_hold_is_taken_for_the_embedding(tmp_path):
    with synced_from_module("gemma2", tmp_path) as (_, publisher, model):
        model.lm_head.weight = torch.nn.Parameter(2 * model.lm_head.weight.detach())
        with pytest.raises(ckptsync.SyncError, match="but the served model ties the two"):
            publisher.publish(model)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        pytest.param("llama4-text", {}, id="split stacks and reordered rows"),
        pytest.param("gpt-oss", SHUFFLED, id="transposed stacks that a kernel shuffles", marks=pytest.mark.long),
        pytest.param("gpt-oss", {}, id="transposed stacks", marks=pytest.mark.long),
    ],
)
def test_what_a_loader_rearranges_is_patched_without_that_loader(name, args, tmp_path):
    with synced_from_module(name, tmp_path, **args) as (llm, _, _):
        assert llm.collective_rpc("not_patched") == [[]]
