"""The engine under test, and what can be observed of one."""

import asyncio
import threading
import time
import uuid
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, NamedTuple

import psutil

PROMPT = [(7 * i + 3) % 500 for i in range(150)]  # long enough to fill a block of the prefix cache
OBSERVED_TOKENS = 4

Logprobs = list[list[list[float]]]  # for each position, [token, logprob] of the likeliest tokens


class Observation(NamedTuple):
    contents: list[dict[str, str]]
    logprobs: Logprobs


def greedy(max_tokens: int) -> Any:
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=5, ignore_eos=True, detokenize=False)


def logprobs_of(output: Any) -> Logprobs:
    return [sorted([token, entry.logprob] for token, entry in step.items()) for step in output.outputs[0].logprobs]


def observe(llm: Any) -> Observation:
    """Returns all that the model of a `ThreadedEngine` or an `LLM` holds, on each rank, and what it computes."""
    outputs = llm.generate([{"prompt_token_ids": PROMPT}], greedy(OBSERVED_TOKENS), use_tqdm=False)
    llm.reset_prefix_cache()  # so that observing twice computes the same thing twice
    logprobs = [step for output in outputs for step in logprobs_of(output)]
    assert len(logprobs) == OBSERVED_TOKENS * getattr(llm, "engines", 1), "The engine did not answer in full."
    return Observation(llm.collective_rpc("contents"), logprobs)


def shut_down(core: Any) -> None:
    try:
        core.shutdown()
    except psutil.NoSuchProcess:  # a slow process ended just as vLLM went to kill it
        core.resources()  # the step that the error skipped


class ThreadedEngine:
    """An `AsyncLLM`, as servers use, on a thread of its own and called like an `LLM`.

    With data parallelism, each call reaches every one of its engines.
    """

    def __init__(self, **args: Any) -> None:
        from vllm import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        async def start() -> Any:
            return AsyncLLM.from_engine_args(AsyncEngineArgs(**args))

        self.engines: int = args.get("data_parallel_size", 1)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.target = self.submit(start()).result()

    def submit(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def complete(self, prompt: Any, sampling: Any, engine: int, started: threading.Event | None = None) -> Any:
        async for output in self.target.generate(prompt, sampling, uuid.uuid4().hex, data_parallel_rank=engine):
            last = output
            if started:
                started.set()
        return last

    def generate(self, prompts: list[Any], sampling: Any, use_tqdm: bool = False) -> list[Any]:
        [prompt] = prompts
        return [self.submit(self.complete(prompt, sampling, engine)).result() for engine in range(self.engines)]

    def _call(self, *call: Any) -> Any:
        return self.submit(self.target.engine_core.call_utility_all_async(*call)).result()

    def collective_rpc(self, method: str, args: tuple[Any, ...] = ()) -> list[Any]:
        return [reply for replies in self._call("collective_rpc", method, None, args) for reply in replies]

    def reset_prefix_cache(self) -> None:
        self._call("reset_prefix_cache")

    def get_weight_version(self) -> str:
        [version] = set(self._call("get_weight_version"))
        return str(version)

    def close(self) -> None:
        shut_down(self.target.engine_core)
        self.target.shutdown()
        self.submit(asyncio.sleep(0.1)).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class OpenRequest:
    """A request that runs until it is stopped, so that a commit is sure to meet it."""

    def __init__(self, engine: ThreadedEngine, max_tokens: int) -> None:
        self._engine, self._name, self._tokens = engine, uuid.uuid4().hex, 0
        self._reading = engine.submit(self._read(max_tokens))
        self.advance(1)

    async def _read(self, max_tokens: int) -> Any:
        prompt, sampling = {"prompt_token_ids": PROMPT}, greedy(max_tokens)
        async for output in self._engine.target.generate(prompt, sampling, self._name, data_parallel_rank=0):
            self._tokens = len(output.outputs[0].token_ids)
        return output

    def advance(self, tokens: int) -> None:
        """Waits for that many more tokens, or for the request's end."""
        wanted = self._tokens + tokens
        while self._tokens < wanted and not self._reading.done():
            time.sleep(0.005)

    def stop(self) -> Any:
        """Aborts the request, and returns all of its output."""
        self._engine.submit(self._engine.target.abort(self._name)).result()
        return self._reading.result()
