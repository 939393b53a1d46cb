"""Engines in the trainer's own processes, under vLLM's external_launcher executor."""

import functools
import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import save_file

import ckptsync
from benchmarks.ports import free_port
from ckptsync.checkpoint.convert import quantize_checkpoint
from tests.support import colocated, sharded
from tests.support.engines import Observation, Setup, assert_same, observe, running

ONE, SPLIT = Setup("dense"), Setup("dense", tp=2)


class Job:
    def __init__(self, ranks, zoo, setup):
        self.ranks, self.run, self.zoo, self.setup = ranks, ranks.run, zoo, setup

    def call(self, method, *args, **options):
        return self.run(colocated.call, method, *args, **options)

    def rpc(self, method, *args):
        return self.call("collective_rpc", method, args=args)

    def publish(self, version, label, **options):
        return self.run(colocated.publish, self.zoo.tensors(self.setup, version), label, **options)

    def errors(self, function, *args, **options):
        """Every rank must raise."""
        errors = [future.exception() for future in self.ranks.start(function, *args, **options)]
        assert all(isinstance(error, ckptsync.SyncError) for error in errors), errors
        return [str(error) for error in errors]

    def publish_errors(self, version, label, **options):
        return self.errors(colocated.publish, self.zoo.tensors(self.setup, version), label, **options)

    def assert_serves(self, label, version):
        self.assert_engines_serve(*[(label, version)] * (self.ranks.size // self.setup.tp))

    def assert_engines_serve(self, *expected):
        """A label and a version for each engine."""
        for number, (label, version) in enumerate(expected):
            assert self.assert_holds(self.zoo.cold(self.setup, version), number) == {(label, str(label))}

    def assert_holds(self, cold, engine=0):
        """Returns the labels that the engine's ranks give."""
        looks = self.run(colocated.look, on=range(engine * self.setup.tp, (engine + 1) * self.setup.tp))
        contents = [seen.contents[0] for _, seen in looks]
        for _, seen in looks:
            assert_same(Observation(contents, seen.logprobs), cold)
        return {labels for labels, _ in looks}


@pytest.fixture(scope="module")
def start(zoo):
    def start(size, setup, **args):
        with colocated.job(size, zoo.bf16(setup, "A"), **setup.args | args) as ranks:
            yield Job(ranks, zoo, setup)

    return start


def attached(job):
    """Serving A as version 1."""
    job.run(colocated.attach)
    job.publish("A", 1)
    yield job
    job.run(colocated.close)


@pytest.fixture(scope="module")
def split_job(start):
    yield from start(2, SPLIT)


@pytest.fixture
def split(split_job):
    """One engine on two ranks."""
    yield from attached(split_job)


@pytest.fixture(scope="module")
def pair_job(start):
    yield from start(2, ONE)


@pytest.fixture
def pair(pair_job):
    """An engine on each of two ranks."""
    yield from attached(pair_job)


@pytest.fixture
def fresh(start):
    """One engine on two ranks, which the test may ruin."""
    for job in start(2, SPLIT):
        job.run(colocated.attach)
        job.publish("A", 1)
        yield job


def test_the_usual_loop_of_sleep_and_publish_serves_each_version(split):
    addresses = split.rpc("addresses")
    split.call("sleep", level=2)
    split.call("wake_up", ["weights"])
    split.publish("B", 2, layout="rows")
    assert split.run(colocated.is_sleeping) == [True, True]
    split.call("wake_up", ["kv_cache"])
    split.assert_serves(2, "B")

    split.call("sleep", level=2)
    split.publish("A", 3, layout="rows")
    split.call("wake_up")
    split.assert_serves(3, "A")

    assert [report.commit for report in split.publish("A+", 4, layout="rows")] == ["patch", "patch"]
    split.assert_serves(4, "A+")
    assert split.rpc("addresses") == addresses


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("version", ["A+", "B"], ids=["patch", "reload"])
def test_a_commit_that_fails_on_one_rank_is_undone_on_all(split, rank, version):
    split.rpc("fail_next_commit", rank)
    for error in split.publish_errors(version, 2):
        assert f"Rank {rank}: MemoryError: planted fault. It still serves 1." in error
    split.assert_serves(1, "A")
    split.publish(version, 3)
    split.assert_serves(3, version)


def test_a_wake_that_fails_on_one_rank_leaves_all_asleep(split):
    split.call("sleep", level=2)
    split.rpc("plant", "raise", 1)
    assert all("stays asleep" in error for error in split.errors(colocated.call, "wake_up"))
    assert split.run(colocated.is_sleeping) == [True, True]
    split.call("wake_up")
    split.assert_serves(1, "A")


def test_a_request_under_way_changes_version_at_the_same_token_on_every_rank(split):
    split.run(colocated.begin_request, 3, 8)
    split.publish("B", 2)
    first, second = split.run(colocated.end_request)
    assert first == second
    assert (len(first[0]), first[1]) == (8, ["1", "2"])
    split.assert_serves(2, "B")


def test_no_commit_is_made_while_another_thread_generates(split):
    split.run(colocated.begin_request_on_another_thread, 3, 8)
    assert all("Another thread is generating" in error for error in split.publish_errors("B", 2))
    assert [versions for _, versions in split.run(colocated.end_request)] == [["1"], ["1"]]
    split.assert_serves(1, "A")


def test_a_bad_value_on_one_rank_changes_no_rank(split):
    state = split.zoo.tensors(SPLIT, "B")
    name = "model.layers.1.mlp.down_proj.weight"
    state[name] = state[name].clone()
    state[name][-1, -1] = torch.nan
    assert all("NaN" in error for error in split.errors(colocated.publish, state, 2, "rows"))
    split.assert_serves(1, "A")
    split.publish("A+", 3)
    split.assert_serves(3, "A+")


def test_a_late_rank_is_an_error_from_which_the_job_recovers(split):
    split.run(sharded.set_limits, grace_s=0.0)
    [error] = split.publish_errors("B", 2, timeout=0.5, on=[0])
    assert "Rank 1 of the trainer did not take part in time" in error
    split.publish_errors("B", 2, timeout=0.5, on=[1])
    split.run(sharded.set_limits)
    split.assert_serves(1, "A")
    split.publish("A+", 3)
    split.assert_serves(3, "A+")


def test_an_engine_attached_after_a_publish_answers_nothing_until_the_next(split):
    split.run(colocated.detach)
    split.run(colocated.attach_again)
    assert all("Publish again" in error for error in split.errors(colocated.look))
    split.publish("A+", 2)
    split.assert_serves(2, "A+")


def test_what_could_leave_a_rank_behind_is_refused_with_a_cure(split):
    for options in (dict(wait=False), dict(min_replicas=0)):
        assert all("Leave out wait=False" in error for error in split.publish_errors("B", 2, **options))
    split.assert_serves(1, "A")
    split.run(colocated.detach)
    assert all("ckptsync.attach(llm, publisher)" in error for error in split.errors(colocated.attach_by_address))
    assert all("Use 'recompute'." in error for error in split.errors(colocated.attach_again, in_flight="wait"))
    split.run(colocated.close)
    assert all("runs on ranks [0, 1]" in error for error in split.errors(colocated.attach, alone=True))


def test_independent_engines_all_serve_when_publish_returns(pair):
    pair.call("sleep", level=2)
    pair.call("wake_up", ["weights"])
    assert [report.replicas for report in pair.publish("B", 2)] == [2, 2]
    pair.call("wake_up", ["kv_cache"])
    pair.assert_serves(2, "B")


def test_a_failure_of_one_independent_engine_is_raised_on_every_rank(pair):
    pair.rpc("fail_next_commit", 1)
    for error in pair.publish_errors("B", 2):
        assert "planted fault. It still serves 1. 1 other replica(s) serve it." in error
    pair.assert_engines_serve((2, "B"), (1, "A"))
    pair.publish("A+", 3)
    pair.assert_serves(3, "A+")


def test_one_process_publishes_to_its_own_engine(pair_job):
    pair_job.run(colocated.attach, alone=True)
    pair_job.publish("A", 1)
    pair_job.call("sleep", level=2, on=[1])
    [report] = pair_job.publish("B", 2, on=[1])
    assert report.replicas == 1
    pair_job.call("wake_up", on=[1])
    pair_job.assert_engines_serve((1, "A"), (2, "B"))
    pair_job.run(colocated.close)


@pytest.mark.more
@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_a_trained_model_is_served_as_a_cold_start_from_its_weights(split, how, tmp_path):
    split.run(sharded.wrap, "dense", 0, how)
    split.call("sleep", level=2)
    split.run(sharded.train_step)
    split.call("wake_up", ["weights"])
    split.run(sharded.publish_model)
    split.call("wake_up", ["kv_cache"])

    (trained := tmp_path / "trained").mkdir()
    (trained / "config.json").write_bytes((split.zoo.bf16(SPLIT, "A") / "config.json").read_bytes())
    state = split.run(sharded.gathered)[0]
    save_file({name.removeprefix("module."): tensor for name, tensor in state.items()}, trained / "model.safetensors")
    quantize_checkpoint(trained, tmp_path / "fp8")
    with running(model=str(tmp_path / "fp8"), **SPLIT.args) as llm:
        cold = observe(llm)
    assert cold.logprobs != split.zoo.cold(SPLIT, "A").logprobs
    split.assert_holds(cold)


@pytest.mark.long
def test_experts_in_parallel_are_served_in_bf16(start, zoo):
    setup = Setup("moe", tp=2, ep=True)
    with running(model=str(zoo.bf16(setup, "B")), **setup.args) as llm:
        cold = observe(llm)
    for job in start(2, setup, format="bf16"):
        job.call("sleep", level=2)
        job.run(colocated.attach)
        job.publish("B", 1, layout="rows")
        job.call("wake_up")
        job.assert_holds(cold)


@pytest.mark.long
def test_four_ranks_make_two_engines_of_two(start):
    for job in start(4, SPLIT):
        job.run(colocated.attach)
        assert [report.replicas for report in job.publish("A", 1, layout="rows")] == [2] * 4
        job.rpc("fail_next_commit", 3)
        assert all("Rank 1: MemoryError" in error for error in job.publish_errors("B", 2, layout="rows"))
        job.assert_engines_serve((2, "B"), (1, "A"))
        job.publish("A+", 3, layout="rows")
        job.assert_serves(3, "A+")


LONE_SCRIPT = """
import json, sys
import ckptsync, vllm
from ckptsync.selftest.engine import observe

start, version, args, result = sys.argv[1:]
args = json.loads(args) | dict(distributed_executor_backend="external_launcher", enable_sleep_mode=True)
llm = vllm.LLM(**ckptsync.vllm_args(start, **args))
publisher = ckptsync.Publisher()
ckptsync.attach(llm, publisher)
llm.sleep(level=2)
publisher.publish(version)
llm.wake_up()
open(result, "w").write(json.dumps(observe(llm)))
"""


@pytest.mark.long
def test_a_lone_script_needs_no_process_group_of_its_own_and_ends_without_closing(zoo, tmp_path):
    launch = dict(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    args = zoo.bf16(ONE, "A"), zoo.bf16(ONE, "B"), json.dumps(ONE.args), tmp_path / "seen"
    subprocess.run([sys.executable, "-c", LONE_SCRIPT, *args], env=os.environ | launch, check=True, timeout=900)
    assert_same(Observation(*json.loads((tmp_path / "seen").read_text())), zoo.cold(ONE, "B"))


@pytest.mark.long
def test_ctrl_c_on_one_rank_does_not_break_off_a_commit(split):
    split.run(colocated.in_next_commit, 1, interrupt_main_thread)
    first, second = split.ranks.start(colocated.publish, split.zoo.tensors(SPLIT, "B"), 2)
    assert first.result().version == 2
    assert isinstance(second.exception(), KeyboardInterrupt)
    split.assert_serves(2, "B")


def interrupt_main_thread():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.5)


@pytest.mark.long
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_dies_in_a_commit_is_an_error_and_the_other_answers_nothing(fresh, rank):
    fresh.run(colocated.in_next_commit, rank, functools.partial(os._exit, 1))
    futures = fresh.ranks.start(colocated.publish, fresh.zoo.tensors(SPLIT, "B"), 2)
    error = futures[1 - rank].exception()
    assert isinstance(error, ckptsync.SyncError)
    assert "has died" in str(error)
    assert "no valid weights" in fresh.errors(colocated.look, on=[1 - rank])[0]


@pytest.mark.more
def test_a_rank_that_stalls_in_a_commit_halts_the_engine_on_every_rank(fresh):
    fresh.run(colocated.set_environment, CKPTSYNC_ENGINE_TIMEOUT="4")
    fresh.run(colocated.in_next_commit, 1, functools.partial(time.sleep, 8))
    assert all("did not vote in 4 s" in error for error in fresh.publish_errors("B", 2))
    assert all("no valid weights" in error for error in fresh.errors(colocated.look))
    assert all("restart the trainer" in error for error in fresh.publish_errors("B", 3))
