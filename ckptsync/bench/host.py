"""The process that holds the front end of every vLLM engine. Each engine's core is a process of its own.

It is apart from the trainer so that neither a replica's agent nor the streaming client waits for the trainer's GIL.
"""

import asyncio
import contextlib
import time
import uuid
from typing import Any

import psutil
from vllm import AsyncEngineArgs, SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from ckptsync.bench.model import POSITIONS, VOCABULARY
from ckptsync.child import answer_calls
from ckptsync.engines.attach import attach
from ckptsync.engines.vllm.backports import keeping_input_cache
from ckptsync.engines.vllm.settings import vllm_args
from ckptsync.errors import ReplicaError

PROMPT = [(7 * i + 3) % VOCABULARY for i in range(20)]  # fills a page of the prefix cache, so stale cache would show
STREAM_PROMPT = PROMPT[:4]  # short, so that recomputing it hides little of the pause
SETTLED_TOKENS = 3  # that a stream yields before an update starts, and after it ends


class HostedEngine:
    def __init__(self, args: dict[str, Any], follows: str | None, exits: contextlib.ExitStack) -> None:
        others = set(psutil.Process().children(recursive=True))
        self._llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**(vllm_args(**args) if follows else args)))
        exits.callback(self._llm.shutdown)
        self._processes = set(psutil.Process().children(recursive=True)) - others
        if follows:
            exits.enter_context(attach(self._llm, follows))

    async def pids(self) -> list[int]:
        """Returns the engine's processes that still run. Some of those that a start-up spawns soon end."""
        return [process.pid for process in self._processes if process.is_running()]

    async def rpc(self, method: str, *args: Any) -> None:
        await self._llm.collective_rpc(method, args=args)

    async def update(self, label: int, calls: list[tuple[str, dict[str, Any]]]) -> dict[str, float]:
        """Runs workers' methods under the pause that ckptsync uses: `pause_generation` would add a sleep of 20 ms."""
        core = self._llm.engine_core
        paused = time.perf_counter()
        await core.call_utility_all_async("pause_scheduler", "keep", True, True, *keeping_input_cache().values())
        writing = time.perf_counter()
        for method, kwargs in calls:
            await self._llm.collective_rpc(method, kwargs=kwargs)
        written = time.perf_counter()
        await self._llm.update_weight_version(str(label))
        await core.call_utility_all_async("resume_scheduler")
        return {"pause_s": time.perf_counter() - paused, "write_s": written - writing}

    async def logprobs(self) -> list[tuple[int, float]]:
        """Returns the whole vocabulary's logprobs after one prompt, which stale cache would change."""
        sampling = SamplingParams(temperature=0, max_tokens=1, logprobs=VOCABULARY, detokenize=False)
        [*_, last] = [out async for out in self._llm.generate({"prompt_token_ids": PROMPT}, sampling, uuid.uuid4().hex)]
        return sorted((token, entry.logprob) for token, entry in last.outputs[0].logprobs[0].items())

    async def start_stream(self) -> None:
        self._request = uuid.uuid4().hex
        self._arrivals: list[float] = []
        self._stream = asyncio.create_task(self._read_stream())
        await self._settle()

    async def stop_stream(self) -> tuple[list[float], int]:
        """Returns each token's arrival on the monotonic clock, and how many the old weights made."""
        await self._settle()
        await self._llm.abort(self._request)
        spans = await self._stream
        return self._arrivals, spans[0].end

    async def _read_stream(self) -> Any:
        sampling = SamplingParams(
            temperature=0,
            max_tokens=POSITIONS - len(STREAM_PROMPT),
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        async for output in self._llm.generate({"prompt_token_ids": STREAM_PROMPT}, sampling, self._request):
            self._arrivals += [time.monotonic()] * len(output.outputs[0].token_ids)
        return output.outputs[0].weight_versions

    async def _settle(self) -> None:
        wanted = len(self._arrivals) + SETTLED_TOKENS
        while len(self._arrivals) < wanted:
            if (await asyncio.wait([self._stream], timeout=0.02))[0]:
                self._stream.result()
                raise ReplicaError("The stream ended before the update did. Try a larger --size-mb.")


async def serve() -> None:
    """Answers the calls of `EngineHandle`s. Requests are awaited on another thread, so that streams go on."""
    engines: dict[str, HostedEngine] = {}
    loop = asyncio.get_running_loop()

    async def call(method: str, name: str, *args: Any) -> Any:
        if method != "start":
            return await getattr(engines[name], method)(*args)
        engines[name] = HostedEngine(args[0], args[1], exits)
        return None

    def answer(*request: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(call(*request), loop).result()

    with contextlib.ExitStack() as exits:
        await asyncio.to_thread(answer_calls, answer)


if __name__ == "__main__":
    asyncio.run(serve())
