"""Requests that run across a sync, on an AsyncLLM."""

import asyncio
import contextlib

import pytest
import torch
from vllm import AsyncEngineArgs, SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

import ckptsync
from tests.support.engines import PROMPT, Setup, use_fork_server

SETUP = Setup("dense")
TOKENS = 300


@pytest.fixture(scope="module")
def loop():
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture(scope="module")
def engine(loop, zoo):
    async def start():
        use_fork_server()
        args = ckptsync.vllm_args(zoo.bf16(SETUP, "A"), **SETUP.args, enable_prefix_caching=False)
        return AsyncLLM.from_engine_args(AsyncEngineArgs(**args))

    engine = loop.run(start())
    yield engine
    engine.shutdown()
    loop.run(asyncio.sleep(0.1))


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
