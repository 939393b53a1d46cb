"""TRL's real trainers in colocate mode, with real vLLM in their processes."""

import importlib
import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from benchmarks.ports import free_port
from benchmarks.ranks import Ranks
from ckptsync.checkpoint.convert import quantize_checkpoint
from ckptsync.selftest.witness import FAULT
from tests.support.engines import ENGINE, Observation, assert_same, running
from tests.support.manual import blocks
from tests.support.models import tensors_of
from tests.support.stored import exported

long, more = pytest.mark.long, pytest.mark.more

SLEEP = dict(vllm_enable_sleep_mode=True)
# Its store would listen on every interface.
TORCHRUN = (
    "from ckptsync.cpu_platform.loopback import confine_stores as c; c(); import torch.distributed.run as r; r.main()"
)


@pytest.fixture(scope="module", autouse=True)
def loopback():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MASTER_ADDR", "127.0.0.1")
        patch.setenv("PYTHONFAULTHANDLER", "1")
        yield


@pytest.fixture(scope="module")
def colocated():
    return importlib.import_module("tests.support.trl_colocated")


@pytest.fixture(scope="module")
def model(colocated, tmp_path_factory):
    return colocated.trl_trainers.save_with_tokenizer(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def alone():
    """Calls a function in one process, which no launcher has started."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *args, **options: pool.submit(function, *args, **options).result()
        for process in list(pool._processes.values()):
            process.kill()


def assert_on_policy(seen, steps=(0, 1, 2)):
    assert [(step, int(version.partition("-")[0]), is_current) for step, version, is_current in seen] == [
        (step, step, True) for step in steps
    ]


def assert_cold_start(observations, saved, tp=1, quantized=True, **args):
    """Of every engine among the ranks."""
    from tests.support.trl_colocated import observe

    folder = saved / "fp8" if quantized else saved
    if quantized:
        quantize_checkpoint(saved, folder)
    args = ENGINE | dict(tensor_parallel_size=tp, logprobs_mode="processed_logprobs", dtype="bfloat16") | args
    with running(model=str(folder), **args) as llm:
        cold = observe(llm)
    for rank, observed in enumerate(observations):
        assert_same(observed, Observation([cold.contents[rank % tp]], cold.logprobs))


@long
def test_the_documented_lines_leave_the_last_step_in_the_engine(alone, colocated, model, tmp_path):
    [code] = blocks("frameworks.md#colocate-mode", "python")
    assert alone(colocated.run_documented, code, model, tmp_path).startswith("3-")
    assert_cold_start([alone(colocated.wake_and_observe)], tmp_path)


@long
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("rloo", SLEEP), ("distillation", {}), ("experimental", SLEEP), ("grpo", dict(format="bf16"))],
    ids=["rloo", "distillation", "experimental", "bf16"],
)
def test_every_trainer_rolls_out_from_each_new_version(alone, colocated, model, tmp_path, kind, settings):
    seen, is_asleep = alone(colocated.train, kind, model, tmp_path, **settings)
    assert_on_policy(seen)
    assert is_asleep == (settings is SLEEP)
    assert_cold_start([alone(colocated.wake_and_observe)], tmp_path, quantized="format" not in settings)


@long
def test_a_sleeping_engine_is_synced_once_a_step_and_again_for_a_later_evaluation(alone, colocated, model, tmp_path):
    settings = SLEEP | dict(gradient_accumulation_steps=2, steps_per_generation=1, max_steps=2)
    seen, _ = alone(colocated.train, "grpo", model, tmp_path, **settings)
    assert_on_policy(seen, [0, 0, 1, 1])
    assert len(set(seen)) == 2
    assert_on_policy(alone(colocated.evaluate_changed_weights), [2, 2])


@long
def test_lora_with_match_and_a_store(alone, colocated, model, tmp_path):
    store = f"file://{tmp_path}/run"
    alone(colocated.train, "grpo", model, tmp_path, lora=True, match=True, store=store, **SLEEP)
    assert_cold_start([alone(colocated.wake_and_observe)], tmp_path)
    stored, expected = tensors_of(exported(store, tmp_path / "stored")), tensors_of(tmp_path / "fp8")
    assert stored[colocated.WATCHED].float().equal(expected[colocated.WATCHED].float())


@long
def test_rollouts_from_other_weights_than_the_trainers_are_refused(alone, colocated, model, tmp_path):
    before, after = alone(colocated.generate_after_a_publish_behind_the_trainers_back, model, tmp_path)
    assert "none of this trainer's weights yet" in before
    assert "sampled from version 'another', though the trainer published '0-" in after


@more
def test_two_ranks_share_an_engine_and_a_commit_that_fails_on_one_is_undone_on_both(colocated, model, tmp_path):
    settings = SLEEP | dict(vllm_tensor_parallel_size=2)
    with Ranks(2) as ranks:
        for seen, is_asleep in ranks.run(colocated.train, "rloo", model, tmp_path / "whole", **settings):
            assert_on_policy(seen)
            assert is_asleep
        whole = ranks.run(colocated.wake_and_observe)

        for error, step, version in ranks.run(
            colocated.train_until_a_commit_fails, model, tmp_path / "cut", **settings
        ):
            assert FAULT in error
            assert (step, version[:2]) == (2, "1-")
        undone = ranks.run(colocated.wake_and_observe)
    assert_cold_start(whole, tmp_path / "whole", tp=2)
    assert_cold_start(undone, tmp_path / "cut", tp=2)


@pytest.mark.parametrize("size", [pytest.param(1, marks=more), pytest.param(2, marks=long)])
def test_the_example_rolls_out_from_each_new_version_and_ends_equal_to_a_cold_start(tmp_path, size):
    from tests.support.chat import save_chat_model

    launcher = ["-c", TORCHRUN, "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    flags = ["--colocate", "--steps", "3", "--model", save_chat_model(tmp_path / "model"), "--out", tmp_path]
    command = [sys.executable, *(launcher if size > 1 else ()), "-m", "tests.support.trl_colocated", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-5000:]
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [(row["step"], row["rollout_version"]) for row in rows] == [(0, 0), (1, 1), (2, 2)]
    assert all(row["wire_bytes"] > 1000 and 0 < row["logprob_gap"] < 0.3 for row in rows[1:])
    observations = [Observation(*json.loads((tmp_path / f"rank{rank}.json").read_text())) for rank in range(size)]
    assert_cold_start(observations, tmp_path / "trained", max_model_len=256)
