"""Recurrent states, encoded images and stored routing do not outlive a commit. One tiny Qwen3.5 has all three.

The tests also run with the reset taken out, to show that they would notice.
"""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
from vllm import LLM

import ckptsync
from ckptsync.engines.vllm import pause, prefix_cache
from ckptsync.selftest.engine import ThreadedEngine, greedy, logprobs_of
from ckptsync.vllm_release import installed_release
from tests.models.families import make_model, save
from tests.models.hybrids import IMAGE_TOKENS, QWEN3_5_MOE, image_prompt
from tests.support.engines import ENGINE, PROMPT, use_fork_server

pytestmark = [
    pytest.mark.more,
    pytest.mark.skipif(installed_release() in ("0.34", "0.35"), reason="the CPU platform needs 0.36 for these"),
]

CHUNK = 72  # a page of 64 tokens, and room for the requests that decode
ARGS = ENGINE | QWEN3_5_MOE.args | dict(enable_return_routed_experts=True, max_num_batched_tokens=CHUNK)
TEXT = {"prompt_token_ids": (PROMPT * 2)[:230]}


class Rig:
    """An engine in this process, stepped by hand."""

    def __init__(self, args):
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        self.versions = {name: make_model(QWEN3_5_MOE, seed) for seed, name in enumerate("AB")}
        self.llm = LLM(**args)
        self.engine, self.core = self.llm.llm_engine, self.llm.llm_engine.engine_core.engine_core
        self.outputs = {}

    @contextlib.contextmanager
    def attached(self, in_flight):
        with (
            ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
            ckptsync.attach(self.llm, publisher.address, in_flight=in_flight),
        ):
            self.publisher = publisher
            yield

    def publish(self, version, without=()):
        """`without` has the resets to take out, each as an object and the name of its function."""
        with contextlib.ExitStack() as stack:
            for reset in without:
                stack.enter_context(mock.patch.object(*reset))
            self.publisher.publish(self.versions[version])

    def start_afresh(self, version):
        """By vLLM's own reset, whatever the commit does."""
        self.finish()
        self.publish(version)
        self.core._reset_caches(reset_mm_cache=False)

    def begin(self, name, prompt, tokens=4):
        self.engine.add_request(name, prompt, greedy(tokens))
        return list(self.core.scheduler.requests.values())[-1]

    def step_until(self, condition):
        while not condition():
            self.outputs |= {output.request_id: output for output in self.engine.step() if output.finished}

    def finish(self):
        self.step_until(lambda: not self.engine.has_unfinished_requests())

    def complete(self, prompt):
        self.outputs.pop("request", None)
        self.begin("request", prompt)
        self.step_until(lambda: "request" in self.outputs)
        return self.outputs["request"]

    def fresh(self, version, prompt):
        self.start_afresh(version)
        return self.complete(prompt)


def routing_of(output):
    return output.outputs[0].routed_experts.tolist()


def answer_of(output):
    return output.num_cached_tokens, logprobs_of(output), routing_of(output)


rigs = []  # the child's one


def with_rig(args, test, in_flight):
    if not rigs:
        rigs.append(Rig(args))
    with rigs[0].attached(in_flight):
        test(rigs[0], in_flight)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """An in-process core leaves torch patched, so it lives in a child process."""
    use_fork_server()
    args = ckptsync.vllm_args(save(QWEN3_5_MOE, make_model(QWEN3_5_MOE, 0), tmp_path_factory.mktemp("hybrid")), **ARGS)
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        yield lambda test, in_flight: pool.submit(with_rig, args, test, in_flight).result()


def recurrent_state(rig, in_flight):
    def across_a_commit(*without):
        rig.fresh("A", TEXT)
        assert rig.complete(TEXT).num_cached_tokens > 0
        rig.publish("B", without)
        return answer_of(rig.complete(TEXT))

    expected = rig.fresh("B", TEXT)
    assert across_a_commit() == answer_of(expected)
    again = rig.complete(TEXT)
    assert again.num_cached_tokens > 0
    assert answer_of(again)[1:] == answer_of(expected)[1:]

    reset = (pause, "forget_cache") if in_flight == "keep" else (rig.core, "reset_prefix_cache")
    assert across_a_commit(reset)[1] != logprobs_of(expected)


def encoded_image(rig, in_flight):
    """Other text comes before the image each time, so only the encoder's cache can have it."""
    prompt = image_prompt(before=PROMPT[5:30])

    def across_a_commit(*without):
        rig.fresh("A", image_prompt())
        rig.publish("B", without)
        return answer_of(rig.complete(prompt))

    expected = answer_of(rig.fresh("B", prompt))
    assert across_a_commit() == expected
    reset = (pause, "forget_encodings") if in_flight == "keep" else (rig.core, "reset_encoder_cache")
    assert across_a_commit(reset)[1] != expected[1]


@pytest.mark.parametrize("in_flight", ["recompute", "keep"])
@pytest.mark.parametrize("cache", [recurrent_state, encoded_image])
def test_a_request_after_a_commit_reuses_nothing_from_before(run, cache, in_flight):
    run(cache, in_flight)


def kept_within_an_image(rig, in_flight):
    prompt = image_prompt()
    expected = answer_of(rig.fresh("B", prompt))
    rig.start_afresh("A")
    request = rig.begin("kept", prompt, tokens=2 * CHUNK)
    rig.step_until(lambda: request.num_computed_tokens)
    rig.publish("B")
    assert 0 < request.num_computed_tokens - request.mm_features[0].mm_position.offset < IMAGE_TOKENS
    rig.finish()
    kept = rig.outputs["kept"]
    assert (request.num_preemptions, len(kept.outputs[0].token_ids)) == (0, 2 * CHUNK)
    assert logprobs_of(kept)[:4] != expected[1]
    assert answer_of(rig.complete(prompt)) == expected

    # Nor does a later turn find the states that it left behind.
    turn = image_prompt(after=[*PROMPT[20:70], *kept.outputs[0].token_ids])
    assert rig.complete(turn).num_cached_tokens <= len(kept.prompt_token_ids)


@pytest.mark.long
def test_a_request_kept_within_an_image_goes_on_and_leaves_nothing_behind(run):
    run(kept_within_an_image, "keep")


def kept_with_routing(rig, in_flight):
    """As the rollouts of one group do, all share a prompt."""
    under = {version: routing_of(rig.fresh(version, TEXT)) for version in "AB"}
    length = len(TEXT["prompt_token_ids"])

    def across_commits():
        rig.fresh("A", TEXT)
        decoding = rig.begin("decoding", TEXT, tokens=CHUNK)
        rig.step_until(lambda: decoding.num_output_tokens)
        rig.publish("B")
        prefilling = rig.begin("prefilling", TEXT, tokens=CHUNK)
        rig.step_until(lambda: prefilling.num_computed_tokens)
        rig.publish("A")
        begun = prefilling.num_computed_tokens
        rig.step_until(lambda: prefilling.num_output_tokens)
        rig.publish("B")
        later = [rig.complete(TEXT) for _ in range(2)]
        assert not decoding.is_finished()
        rig.finish()
        return begun, [*later, rig.complete(TEXT)]

    begun, later = across_commits()
    assert [output.num_cached_tokens > 0 for output in later] == [False, True, True]
    assert [routing_of(output) for output in later] == [under["B"]] * 3
    decoding, prefilling = (routing_of(rig.outputs[name]) for name in ("decoding", "prefilling"))
    assert len(decoding) == len(prefilling) == length + CHUNK - 1
    assert decoding[:length] == under["A"][:length]
    assert prefilling[:begun] == under["B"][:begun]
    assert prefilling[begun:length] != under["B"][begun:length]

    rig.publish("A")
    rig.complete({"prompt_token_ids": PROMPT[:3]})  # its steps tell the worker what to let go of
    rig.complete({"prompt_token_ids": PROMPT[:3]})
    store = rig.core.model_executor.driver_worker.model_runner.aux_output_connector._store
    store._queue.join()
    assert not store._store._references

    with mock.patch.object(prefix_cache, "forget_routing"):
        assert routing_of(across_commits()[1][0]) != under["B"]


@pytest.mark.long
def test_under_keep_each_request_gets_the_routing_that_made_its_own_cache(run):
    run(kept_with_routing, "keep")


@pytest.mark.long
def test_a_crowded_server_keeps_its_requests_through_many_commits(tmp_path):
    """Two workers, a core in a process of its own, and a cache so small that requests are preempted."""
    use_fork_server()
    versions = [make_model(QWEN3_5_MOE, seed) for seed in (0, 1)]
    args = ARGS | dict(tensor_parallel_size=2, max_model_len=320, num_gpu_blocks_override=32)
    prompts = [image_prompt(), TEXT, image_prompt(before=PROMPT[:70])]

    def submit(prompt, tokens):
        return engine.submit(engine.complete(prompt, greedy(tokens), 0))

    def first_tokens():
        """The routing of each prompt, which does not depend on its batch."""
        return [routing_of(submit(prompt, 1).result()) for prompt in prompts]

    with (
        contextlib.closing(
            ThreadedEngine(**ckptsync.vllm_args(save(QWEN3_5_MOE, versions[0], tmp_path), **args))
        ) as engine,
        ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
    ):
        expected, crowd = [], []
        with ckptsync.attach(engine.target, publisher.address):
            for step, version in enumerate(versions):
                publisher.publish(version, step)
                expected.append(first_tokens())
        with ckptsync.attach(engine.target, publisher.address, in_flight="keep"):
            for step in range(2, 8):
                crowd += [submit(prompt, 70) for prompt in prompts * 2]
                submit(prompts[step % 3], 1).result()
                publisher.publish(versions[step % 2], step)
                assert first_tokens() == expected[step % 2]
        outputs = [request.result() for request in crowd]
    assert [len(routing_of(output)) - len(output.prompt_token_ids) for output in outputs] == [69] * len(crowd)
    assert any(len(output.outputs[0].weight_versions) > 1 for output in outputs)
    assert any(output.metrics.num_preemptions for output in outputs)
