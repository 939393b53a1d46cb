"""Calling vLLM 0.35's engine cores from the agent's thread, whichever front end owns them.

Data parallelism has several cores. `call` reaches them all at once, as those that step together need, and
returns each one's result in rank order.
"""

import asyncio
import threading
import weakref
from collections.abc import Callable
from concurrent import futures
from typing import Any

from vllm import LLM
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import InprocClient

from ckptsync.errors import InputError, ReplicaError


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class AsyncCore:
    """An `AsyncLLM` may be called only on its own event loop."""

    in_process = False

    def __init__(self, engine: Any) -> None:
        self.config, self.client = engine.vllm_config, engine.engine_core
        loop = engine.output_handler.get_loop() if engine.output_handler else _running_loop()
        if loop is None:
            raise InputError("Attach an AsyncLLM from a coroutine, on the event loop that will run it.")
        self._loop = loop
        self.engines = len(self.client.core_engines)

    def call(self, method: str, *args: Any) -> list[Any]:
        if not self._loop.is_closed():
            reply = asyncio.run_coroutine_threadsafe(self.client.call_utility_all_async(method, *args), self._loop)
            while not self._loop.is_closed():
                if futures.wait([reply], timeout=0.2).done:
                    return reply.result()
        raise ReplicaError("The engine's event loop has been closed.")

    def needs_this_thread(self) -> bool:
        return _running_loop() is self._loop or not self._loop.is_running()


class SyncCore:
    """An `LLM` has no lock, so this gives it one: on its socket, or on the whole of an in-process core."""

    engines = 1

    def __init__(self, llm: Any) -> None:
        self.config, self.client = llm.llm_engine.vllm_config, llm.llm_engine.engine_core
        self.in_process = isinstance(self.client, InprocClient)
        if hasattr(self.client, "ckptsync_lock"):  # attached before
            return
        self.client.ckptsync_lock = threading.RLock()
        public = [name for name, value in vars(InprocClient).items() if callable(value) and name[0] != "_"]
        for name in public if self.in_process else ["_send_input"]:
            setattr(self.client, name, _locked(getattr(self.client, name), self.client.ckptsync_lock))

    def call(self, method: str, *args: Any) -> list[Any]:
        if not self.in_process:
            return [self.client.call_utility(method, *args)]
        with self.client.ckptsync_lock:
            return [getattr(self.client.engine_core, method)(*args)]

    def needs_this_thread(self) -> bool:
        return False


def _locked(method: Any, lock: Any) -> Callable[..., Any]:
    # A strong reference would make a cycle, and `del llm` would no longer free the GPU.
    weak = weakref.WeakMethod(method)

    def call(*args: Any, **kwargs: Any) -> Any:
        with lock:
            return weak()(*args, **kwargs)  # type: ignore[misc]

    return call


def core_of(target: Any) -> AsyncCore | SyncCore:
    if isinstance(target, AsyncLLM):
        return AsyncCore(target)
    if isinstance(target, LLM):
        return SyncCore(target)
    raise InputError(f"Of vLLM's classes, LLM and AsyncLLM can be attached, but not {type(target).__name__}.")
