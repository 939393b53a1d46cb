"""Requests that run across a sync, on an AsyncLLM and on an engine that is stepped by hand."""

import asyncio
import contextlib
import functools
import multiprocessing
import os
import time
from concurrent.futures import Future, ProcessPoolExecutor
from unittest import mock

import pytest
import torch
from vllm import LLM, AsyncEngineArgs, SamplingParams
from vllm.distributed.kv_events import AllBlocksCleared
from vllm.v1.engine.async_llm import AsyncLLM

import ckptsync
from ckptsync.replica.commit import Committer
from tests.support.engines import PROMPT, Setup, shut_down, use_fork_server
from tests.support.models import save_model
from tests.support.modules import Served, weights

SETUP = Setup("dense")
TOKENS = 300
BLOCK = 16
CACHED_PROMPT = len(PROMPT) // BLOCK * BLOCK


@pytest.fixture(scope="module")
def loop():
    with asyncio.Runner() as runner:
        yield runner


def run_engine(loop, zoo, **settings):
    async def start():
        use_fork_server()
        args = ckptsync.vllm_args(zoo.bf16(SETUP, "A"), **SETUP.args | settings)
        return AsyncLLM.from_engine_args(AsyncEngineArgs(**args))

    engine = loop.run(start())
    yield engine
    shut_down(engine.engine_core)
    engine.shutdown()
    loop.run(asyncio.sleep(0.1))


@pytest.fixture(scope="module")
def engine(loop, zoo):
    yield from run_engine(loop, zoo, enable_prefix_caching=False, max_num_batched_tokens=192)


@pytest.fixture
def caching_engine(loop, zoo):
    """One request at a time, so that the others queue, and their batches are those of a cold start."""
    yield from run_engine(loop, zoo, enable_prefix_caching=True, max_num_seqs=1)


async def generate(engine, name, prompt, max_tokens, started=None):
    sampling = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0, detokenize=False)
    async for output in engine.generate({"prompt_token_ids": prompt}, sampling, name):
        completion = output.outputs[0]
        if started:
            started.set()
    return completion


@contextlib.asynccontextmanager
async def attached(engine, in_flight="recompute"):
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher:
        replica = ckptsync.attach(engine, publisher.address, in_flight=in_flight)
        try:
            yield publisher
        finally:
            await asyncio.to_thread(replica.close)


def across_a_sync(loop, engine, zoo, in_flight):
    """Returns a request that ran across the sync from A to B, and one that came during that sync."""

    async def run():
        async with attached(engine, in_flight) as publisher:
            await asyncio.to_thread(publisher.publish, zoo.bf16(SETUP, "A"), "A")
            started = asyncio.Event()
            running = asyncio.create_task(generate(engine, "running", PROMPT, TOKENS, started))
            await started.wait()
            sync = asyncio.create_task(asyncio.to_thread(publisher.publish, zoo.bf16(SETUP, "B"), "B"))
            while not (sync.done() or await engine.is_paused()):
                await asyncio.sleep(0.002)
            late = await generate(engine, "late", PROMPT, 2)
            await sync
            return await running, late

    return loop.run(run())


def gap_to_a_fresh_request(loop, engine, output):
    """How far the first token under B is from what B gives for the same prefix with no cache at all."""
    at = output.weight_versions[1].start
    token = output.token_ids[at]

    async def score():
        sampling = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        prompt = {"prompt_token_ids": [*PROMPT, *output.token_ids[: at + 1]]}
        return [fresh async for fresh in engine.generate(prompt, sampling, "fresh")][-1].prompt_logprobs[-1][token]

    return abs(loop.run(score()).logprob - output.logprobs[at][token].logprob)


@pytest.mark.parametrize(("in_flight", "rebuilt"), [("recompute", True), ("keep", False)])
def test_a_request_carries_on_under_the_new_weights(loop, engine, zoo, in_flight, rebuilt):
    running, late = across_a_sync(loop, engine, zoo, in_flight)
    assert len(running.token_ids) == TOKENS
    assert [span.version for span in running.weight_versions] == ["A", "B"]
    assert [span.version for span in late.weight_versions] == ["B"]
    assert (gap_to_a_fresh_request(loop, engine, running) < 0.05) == rebuilt


def test_wait_lets_a_request_finish_under_the_old_weights_and_queues_new_ones(loop, engine, zoo):
    running, late = across_a_sync(loop, engine, zoo, "wait")
    assert [(span.version, span.end) for span in running.weight_versions] == [("A", TOKENS)]
    assert [(span.version, span.end) for span in late.weight_versions] == [("B", 2)]


def test_abort_ends_a_request_and_queues_new_ones(loop, engine, zoo):
    running, late = across_a_sync(loop, engine, zoo, "abort")
    assert running.finish_reason == "abort"
    assert [(span.version, span.end) for span in late.weight_versions] == [("B", 2)]


@pytest.mark.parametrize("in_flight", ["recompute", "wait", "abort"])
def test_a_version_with_the_same_bytes_only_changes_a_running_requests_label(loop, engine, zoo, in_flight):
    async def run():
        async with attached(engine, in_flight) as publisher:
            await asyncio.to_thread(publisher.publish, zoo.bf16(SETUP, "A"), "A")
            undisturbed = await generate(engine, "alone", PROMPT, TOKENS)
            started = asyncio.Event()
            running = asyncio.create_task(generate(engine, "running", PROMPT, TOKENS, started))
            await started.wait()
            await asyncio.to_thread(publisher.publish, zoo.bf16(SETUP, "A"), "again")
            return undisturbed, await running

    undisturbed, output = loop.run(run())
    assert [span.version for span in output.weight_versions] == ["A", "again"]
    assert output.logprobs == undisturbed.logprobs  # a recompute would round otherwise


@contextlib.asynccontextmanager
async def slowed(engine, seconds):
    await engine.collective_rpc("slow_down", args=(seconds,))
    try:
        yield
    finally:
        await engine.collective_rpc("slow_down", args=(0,))


def test_a_prefill_that_outlasts_the_time_between_syncs_finishes_and_stays_exact(loop, engine, zoo):
    prompt, tokens = (PROMPT * 7)[:990], 20

    async def run():
        async with attached(engine) as publisher, slowed(engine, 0.1):
            await asyncio.to_thread(publisher.publish, zoo.bf16(SETUP, "A"), "A0")
            running = asyncio.create_task(generate(engine, "long", prompt, tokens))
            for step in range(1, tokens):  # one token for each sync would not be enough
                name = "AB"[step % 2]
                await asyncio.to_thread(publisher.publish, zoo.tensors(SETUP, name), f"{name}{step}")
                if running.done():
                    break
            assert running.done()
            output = running.result()
            last = output.weight_versions[-1]
            await asyncio.to_thread(publisher.publish, zoo.bf16(SETUP, last.version[0]), "last")
            fresh = await generate(engine, "fresh", prompt + list(output.token_ids[: last.start]), 1)
            return output, last.start, fresh

    output, at, fresh = loop.run(run())
    assert (len(output.token_ids), len(output.weight_versions) > 1) == (tokens, True)
    token = output.token_ids[at]
    assert output.logprobs[at][token].logprob == pytest.approx(fresh.logprobs[0][token].logprob, abs=0.05)


@pytest.mark.parametrize("end", ["timeout", "close"])
def test_under_wait_the_pause_ends_when_the_publisher_gives_up(loop, engine, zoo, end):
    async def run():
        async with attached(engine, "wait") as publisher, slowed(engine, 0.1):
            await asyncio.to_thread(publisher.publish, zoo.bf16(SETUP, "A"), "A")
            started = asyncio.Event()
            running = asyncio.create_task(generate(engine, "running", PROMPT, 800, started))
            await started.wait()
            options = dict(wait=False, timeout=3 if end == "timeout" else 600)
            pending = await asyncio.to_thread(publisher.publish, zoo.bf16(SETUP, "B"), "B", **options)
            while not (await engine.is_paused() or pending.done()):
                await asyncio.sleep(0.01)
            if end == "close":
                await asyncio.to_thread(publisher._stop)
            queued = await generate(engine, "queued", PROMPT, 2)
            assert not running.done()
            await engine.abort("running")
            await running
            assert isinstance(pending.exception(60), ckptsync.SyncError)
            return queued, await generate(engine, "later", PROMPT, 2)

    assert [span.version for output in loop.run(run()) for span in output.weight_versions] == ["A", "A"]


def test_blocking_the_engines_own_loop_is_an_error_and_not_a_deadlock(loop, engine, zoo):
    async def run():
        async with attached(engine) as publisher:
            with pytest.raises(ckptsync.SyncError, match=r"asyncio.to_thread"):
                publisher.publish(zoo.bf16(SETUP, "A"))

    loop.run(run())


def test_a_v_scale_without_its_k_scale_is_refused_by_name(loop, engine):

    async def run():
        async with attached(engine) as publisher:
            source = {"model.layers.0.self_attn.v_scale": torch.tensor(0.5)}
            with pytest.raises(ckptsync.SyncError, match=r"layers.0.self_attn.v_scale is set, but its k_scale is not"):
                await asyncio.to_thread(publisher.publish, source, "lonely", partial=True)

    loop.run(run())


def greedy(max_tokens):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=5, detokenize=False)


def logprobs_of(output):
    """In the form that `observe` gives."""
    return [sorted([token, entry.logprob] for token, entry in step.items()) for step in output.outputs[0].logprobs]


def test_only_a_kept_request_uses_cache_from_before_the_commit(loop, caching_engine, zoo):
    engine, cold = caching_engine, zoo.cold(SETUP, "B").logprobs

    async def complete(name, tokens, max_tokens=4, started=None, **prompt):
        async for output in engine.generate({"prompt_token_ids": tokens, **prompt}, greedy(max_tokens), name):
            last = output
            if started:
                started.set()
        return last

    async def run():
        async with attached(engine, "keep") as publisher:
            await asyncio.to_thread(publisher.publish, zoo.bf16(SETUP, "A"), "A")
            await complete("salted before", PROMPT, cache_salt="theirs")
            started = asyncio.Event()
            running = asyncio.create_task(complete("kept", PROMPT, TOKENS, started))
            await started.wait()
            waiting = asyncio.create_task(complete("queued", PROMPT))
            await asyncio.to_thread(publisher.publish, zoo.bf16(SETUP, "B"), "B")
            kept, queued = await running, await waiting

        assert [span.version for span in kept.outputs[0].weight_versions] == ["A", "B"]
        assert (queued.num_cached_tokens, logprobs_of(queued)) == (0, cold)
        assert (await complete("later", PROMPT)).num_cached_tokens == CACHED_PROMPT
        salted = await complete("salted", PROMPT, cache_salt="theirs")
        assert (salted.num_cached_tokens, logprobs_of(salted)) == (0, cold)
        assert (await complete("salted again", PROMPT, cache_salt="theirs")).num_cached_tokens == CACHED_PROMPT

        # A hit ends at the first missing block, so this turn leads up to those that were filled after the commit.
        history = [*PROMPT, *kept.outputs[0].token_ids]
        turn = history[: len(PROMPT) + kept.outputs[0].weight_versions[1].start + BLOCK]
        assert len(turn) + 2 * BLOCK < len(history)
        await complete("turn", turn, 1)
        assert (await complete("next turn", history, 1)).num_cached_tokens == len(turn) // BLOCK * BLOCK
        return kept.outputs[0]

    assert gap_to_a_fresh_request(loop, engine, loop.run(run())) > 0.05


CHUNK = 4 * BLOCK
HELD_S = 0.3


@functools.cache
def llm_in_process(model, **settings):
    """An in-process core leaves torch patched, so this and its callers run in a child process."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    args = Setup("dense", fp8_kv=True).args | dict(max_num_batched_tokens=CHUNK) | settings
    llm = LLM(**ckptsync.vllm_args(model, **args))
    assert llm.llm_engine.engine_core.engine_core.batch_queue_size > 1
    return llm


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    hybrid = dict(sliding_window=48, layer_types=["sliding_attention", "full_attention"])
    return [save_model(tmp_path_factory.mktemp(name), "transformers", seed, **hybrid) for seed, name in enumerate("AB")]


@contextlib.contextmanager
def child_process():
    use_fork_server()
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        yield lambda *call, **options: pool.submit(*call, **options).result()


@pytest.fixture(scope="module")
def in_child():
    with child_process() as call:
        yield call


def keep_step_by_step(a, b):
    llm, chunk = llm_in_process(a), CHUNK
    engine, scheduler = llm.llm_engine, llm.llm_engine.engine_core.engine_core.scheduler
    assert scheduler.kv_cache_manager.num_kv_cache_groups == 2
    pool = scheduler.kv_cache_manager.block_pool
    pool.enable_kv_cache_events = True

    def begin(name):
        engine.add_request(name, {"prompt_token_ids": PROMPT}, greedy(2 * BLOCK))
        engine.step()
        return scheduler.running[-1]

    def finish():
        while engine.has_unfinished_requests():
            engine.step()

    def complete():
        [output] = llm.generate([{"prompt_token_ids": PROMPT}], greedy(4), use_tqdm=False)
        return output.num_cached_tokens, logprobs_of(output)

    with (
        ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
        ckptsync.attach(llm, publisher.address, in_flight="keep"),
    ):
        publisher.publish(b, 0)
        cold = complete()

        publisher.publish(a)
        publisher.publish(b)
        request = begin("two commits in its prefill")
        for chunks, version in enumerate([a, b], start=1):
            publisher.publish(version)
            assert request.num_computed_tokens == chunks * chunk
            assert pool.take_events() == [AllBlocksCleared()]
            engine.step()
        finish()
        assert (request.num_preemptions, len(pool.cached_block_hash_to_block)) == (0, 0)
        assert complete() == cold
        assert complete()[0] == CACHED_PROMPT

        sharing = [begin("one"), begin("other")]
        assert all(request.num_computed_tokens >= len(PROMPT) for request in sharing)
        publisher.publish(a)
        publisher.publish(b)
        scheduler._preempt_request(scheduler.running.pop(), time.monotonic())
        engine.step()
        assert sharing[1].num_computed_tokens < chunk, "it found the blocks that it had shared"
        finish()
        assert complete()[0] == CACHED_PROMPT, "it was rebuilt, and should have cached again"

        request = begin("a kv scale changes")
        publisher.publish({f"model.layers.0.self_attn.{x}_scale": torch.tensor(0.5) for x in "kv"}, partial=True)
        assert (request.num_preemptions, request.num_computed_tokens) == (1, 0)
        finish()


@pytest.mark.long
def test_keep_holds_through_chunked_prefill_sliding_windows_and_preemption(in_child, versions):
    in_child(keep_step_by_step, *versions)


def label_batches_in_flight(a, b, in_flight, **settings):
    llm = llm_in_process(a, **settings)
    engine, core = llm.llm_engine, llm.llm_engine.engine_core.engine_core

    def complete(meanwhile):
        engine.add_request("request", {"prompt_token_ids": PROMPT[: BLOCK - 1]}, greedy(12))
        while not (core.batch_queue and any(r.num_output_tokens > 2 for r in core.scheduler.running)):
            engine.step()
        meanwhile()
        outputs = []
        while engine.has_unfinished_requests():
            outputs += engine.step()
        return outputs[-1]

    with (
        ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
        ckptsync.attach(llm, publisher.address, in_flight=in_flight),
    ):
        publisher.publish(a, "A")
        under_a = logprobs_of(complete(lambda: None))
        output = complete(lambda: publisher.publish(b, "B"))
    by_a = [ours == theirs for ours, theirs in zip(logprobs_of(output), under_a, strict=True)]
    labels = [span.version for span in output.outputs[0].weight_versions for _ in range(span.start, span.end)]
    assert labels == ["A" if same else "B" for same in by_a], (labels, by_a)
    assert set(labels) == {"A", "B"}


@pytest.mark.parametrize("in_flight", ["keep", "recompute"])
def test_in_process_each_token_has_the_label_of_the_weights_that_made_it(in_child, versions, in_flight):
    in_child(label_batches_in_flight, *versions, in_flight)


def shut_down_in_process(model, **settings):
    llm_in_process(model, **settings).llm_engine.engine_core.shutdown()


@pytest.mark.long
def test_an_in_process_pipeline_is_emptied_before_a_commit(zoo):
    a, b = (zoo.bf16(SETUP, version) for version in "AB")
    with child_process() as call:
        try:
            for in_flight in ("keep", "recompute"):
                call(label_batches_in_flight, a, b, in_flight, pipeline_parallel_size=2)
        finally:
            call(shut_down_in_process, a, pipeline_parallel_size=2)


def sync_slowly(a, b):
    llm = llm_in_process(a)
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(llm, publisher.address):
        publisher.publish(a, 0)
        step = Committer.step

        def slow(receiver, name, *args):
            time.sleep(HELD_S if name in ("prepare", "accept") else 0)
            return step(receiver, name, *args)

        with mock.patch.object(Committer, "step", slow):
            report = publisher.publish(b)
            with ckptsync.Publisher("tcp://127.0.0.1:0") as other, ckptsync.attach(Served(), other.address):
                return report, other.publish(weights(1))


def test_the_pause_counts_the_steps_that_hold_vllm_and_that_leave_a_module_running(in_child, versions):
    vllm, module = in_child(sync_slowly, *versions)
    assert vllm.write_s + 2 * HELD_S < vllm.pause_s < vllm.total_s
    assert module.pause_s + 2 * HELD_S < module.total_s


def fail_in_flight(a, b):
    llm = llm_in_process(a)
    engine, core = llm.llm_engine, llm.llm_engine.engine_core.engine_core
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(llm, publisher.address):
        publisher.publish(a, "A")
        engine.add_request("request", {"prompt_token_ids": PROMPT}, greedy(4))
        while not core.batch_queue:
            engine.step()
        (failed := Future()).set_exception(MemoryError("planted fault"))
        core.batch_queue[-1] = failed, *core.batch_queue[-1][1:]
        with pytest.raises(ckptsync.SyncError, match="planted fault"):
            publisher.publish(b, "B")
        with pytest.raises(MemoryError, match="planted fault"):
            engine.step()
    shut_down_in_process(a)
    llm_in_process.cache_clear()


def test_the_error_of_a_batch_that_a_commit_collected_reaches_the_caller(in_child, versions):
    in_child(fail_in_flight, *versions)
