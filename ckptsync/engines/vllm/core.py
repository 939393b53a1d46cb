"""Calling vLLM's engine cores from the agent's thread, whichever front end owns them.

Data parallelism has several cores. `call` reaches them all at once, as those that step together need, and
returns each one's result in rank order.
"""

import asyncio
import logging
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from vllm import LLM
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import InprocClient

from ckptsync.engines.settings import engine_timeout_s
from ckptsync.errors import DeadlineError, InputError, ReplicaError

POLL_S = 0.2

log = logging.getLogger("ckptsync")


class _Calls:
    """Waits for the answers of a core in another process, which vLLM would do for ever if that dies or freezes.

    A call that runs out of time cannot be taken back. Until its answer comes, no other is sent.
    """

    def __init__(self, client: Any) -> None:
        self._client, self._answer_s = client, engine_timeout_s()
        self._overdue: tuple[Future[Any], str] | None = None

    def make(self, send: Callable[[], Future[Any]], closed: Callable[[], bool] = lambda: False) -> Any:
        def check_alive() -> None:
            if closed():
                raise ReplicaError("The engine's event loop has been closed. Close the replica before that loop.")
            if self._client.resources.engine_dead:
                raise ReplicaError("The engine's core has died or was shut down; see its log. Restart the replica.")

        check_alive()
        if self._overdue and not self._overdue[0].done():
            raise DeadlineError(self._overdue[1])
        reply, deadline = send(), time.monotonic() + self._answer_s
        while not futures.wait([reply], POLL_S).done:
            check_alive()
            if time.monotonic() >= deadline:
                complaint = (
                    f"The engine gave no answer in {self._answer_s:g} s, so one of its processes is frozen or stuck. "
                    "The replica goes on if it answers. For an engine that is only slow, raise CKPTSYNC_ENGINE_TIMEOUT."
                )
                log.error("%s", complaint)
                self._overdue = reply, complaint
                raise DeadlineError(complaint)
        return reply.result()


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class AsyncCore:
    """The cores of an `AsyncLLM`. Each call goes through its event loop, the only place where it may be made."""

    in_process = False

    def __init__(self, engine: Any) -> None:
        self.config, self.client = engine.vllm_config, engine.engine_core
        loop = engine.output_handler.get_loop() if engine.output_handler else _running_loop()
        if loop is None:
            raise InputError("Attach an AsyncLLM from a coroutine, on the event loop that will run it.")
        self._loop, self._calls = loop, _Calls(self.client)
        self.engines = len(self.client.core_engines)

    def call(self, method: str, *args: Any) -> list[Any]:
        def send() -> Future[Any]:
            return asyncio.run_coroutine_threadsafe(self.client.call_utility_all_async(method, *args), self._loop)

        return self._calls.make(send, self._loop.is_closed)

    def needs_this_thread(self) -> bool:
        return _running_loop() is self._loop or not self._loop.is_running()


class SyncCore:
    """The core of an `LLM`. That has no lock, so this adds one: on its socket, or on all of an in-process core."""

    engines = 1

    def __init__(self, llm: Any) -> None:
        self.config, self.client = llm.llm_engine.vllm_config, llm.llm_engine.engine_core
        self.in_process = isinstance(self.client, InprocClient)
        self._calls = _Calls(self.client)
        if not hasattr(self.client, "ckptsync_lock"):  # or else it has been attached before
            self._add_lock()

    def _add_lock(self) -> None:
        self.client.ckptsync_lock = threading.RLock()
        public = [name for name, value in vars(InprocClient).items() if callable(value) and name[0] != "_"]
        for name in public if self.in_process else ["_send_input"]:
            setattr(self.client, name, _locked(getattr(self.client, name), self.client.ckptsync_lock))

    def call(self, method: str, *args: Any) -> list[Any]:
        def send() -> Future[Any]:
            """`call_utility`, without its wait."""
            reply = self.client.utility_results[number := uuid.uuid4().int >> 64] = Future[Any]()
            self.client._send_input(EngineCoreRequestType.UTILITY, (0, number, method, args))
            return reply

        if not self.in_process:
            return [self._calls.make(send)]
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
