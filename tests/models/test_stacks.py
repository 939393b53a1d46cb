"""Models with stacked experts: from sharded trainers, through a store, and from checkpoints with FP8 stacks."""

import re
import shutil

import pytest
from safetensors.torch import save_file

import ckptsync
from benchmarks.ranks import Ranks
from ckptsync.checkpoint.convert import quantize_checkpoint
from tests.models.families import make_model, save, stepped
from tests.models.unusual import FAMILIES
from tests.support import sharded
from tests.support.engines import ENGINE, assert_same, observe, running, start_up_error
from tests.support.models import tensors_of
from tests.support.modules import wait_until
from tests.support.stored import assert_same_tensors, exported, tensors_in

pytestmark = pytest.mark.long


def cold_start(family, model, folder, **args):
    quantize_checkpoint(save(family, model, folder / "last"), folder / "last-fp8")
    with running(model=str(folder / "last-fp8"), **args) as llm:
        return observe(llm)


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2) as ranks:
        yield ranks


@pytest.mark.parametrize("name", ["qwen3-vl-moe", "llama4-text", "gpt-oss", "granite-moe"])
def test_a_sharded_trainer_patches_them(name, ranks, tmp_path):
    family = FAMILIES[name]
    args = ENGINE | family.args
    cold = cold_start(family, stepped(make_model(family, 1)), tmp_path, **args)
    start = save(family, make_model(family, 0), tmp_path / "first")
    with running(**ckptsync.vllm_args(start, load_format="dummy", **args)) as llm:
        with ckptsync.attach(llm, ranks.run(sharded.open_publisher, "tcp://127.0.0.1:0", encoding="delta")[0]):
            for is_stepped in (False, True):
                ranks.run(sharded.wrap_family, name, is_stepped)
                report = ranks.run(sharded.publish_model)[0]
        ranks.run(sharded.close_publisher)
        assert report.commit == "patch", report.commit_reason
        assert_same(observe(llm), cold)


@pytest.mark.parametrize("name", ["qwen3-vl-moe-transposed", "llama4-text", "gpt-oss", "gemma3"])
def test_a_store_holds_what_quantize_writes_and_an_engine_follows_it(name, tmp_path):
    family, store = FAMILIES[name], f"file://{tmp_path}/store"
    args, last = ENGINE | family.args, stepped(first := make_model(family, 0))
    cold = cold_start(family, last, tmp_path, **args)
    with ckptsync.Publisher(store) as publisher:
        publisher.publish(first, "first")
        publisher.publish(last, "last")
    assert_same_tensors(tensors_in(exported(store, tmp_path / "export")), tensors_in(tmp_path / "last-fp8"))
    with running(**ckptsync.vllm_args(save(family, first, tmp_path / "first"), **args)) as llm:
        with ckptsync.attach(llm, store) as replica:
            wait_until(lambda: replica.version == "last")
        assert_same(observe(llm), cold)


def test_online_quantization_is_refused_for_stacks_that_stay_whole(tmp_path):
    folder = save(FAMILIES["gpt-oss"], make_model(FAMILIES["gpt-oss"], 0), tmp_path)
    error = start_up_error(**ckptsync.vllm_args(folder, quantization="fp8"))
    assert re.search("cannot quantize the stacked experts of .* without --quantization", error)


def with_fp8_stacks(family, model, folder):
    """As Qwen releases it: each stack transposed, in one tensor, and with its scales beside it."""
    bf16 = save(family, model, folder / "bf16")
    quantize_checkpoint(bf16, folder / "split")
    tensors = {name: t for name, t in tensors_of(folder / "split").items() if ".experts." not in name}
    for name, stack in tensors_of(bf16).items():
        if ".experts." in name:
            tensors[name], tensors[f"{name}_scale_inv"] = ckptsync.quantize(stack)
    save_file(tensors, shutil.copytree(folder / "split", folder / "stacked") / "model.safetensors")
    return folder / "stacked"


def test_a_checkpoint_with_transposed_fp8_stacks_is_served_and_patched(tmp_path):
    family = FAMILIES["qwen3-vl-moe-transposed"]
    args, last = ENGINE | family.args, stepped(first := make_model(family, 0))
    start, end = (with_fp8_stacks(family, model, tmp_path / name) for name, model in [("a", first), ("b", last)])
    with running(model=str(end), **args) as llm:  # vLLM's own loader takes the stacks
        cold = observe(llm)
    with (
        running(**ckptsync.vllm_args(start, **args)) as llm,
        ckptsync.Publisher("tcp://127.0.0.1:0", encoding="delta") as publisher,
        ckptsync.attach(llm, publisher.address),
    ):
        at_start = observe(llm)
        for source, expected in [(first, at_start), (last, cold), (start, at_start), (end, cold)]:
            report = publisher.publish(source)
            assert_same(observe(llm), expected)
        assert report.commit == "patch", report.commit_reason
