"""How `vllm serve` starts and ends, as far as a replica must know. It is the same on 0.34 to 0.36."""

import asyncio
import functools
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from ckptsync.engines.vllm.keys import NAME
from ckptsync.errors import InputError

# The parent of several API servers sends them SIGTERM also when an engine has died. This tells the two apart.
ORDERLY = signal.SIGUSR2
GOODBYE_S = 3.0  # by default that parent kills them at once


def guard_launch() -> None:
    """With CKPTSYNC_FROM set, makes a server fail without the endpoint plugin, and say goodbye when it ends."""
    from vllm import plugins
    from vllm.v1.utils import APIServerProcessManager

    load, shut_down = plugins.load_endpoint_plugins, APIServerProcessManager.shutdown

    @functools.wraps(load)
    def load_with_ours(*args: Any, **kwargs: Any) -> Any:
        loaded = load(*args, **kwargs)
        if not any(plugin.name == NAME for plugin in loaded):
            raise InputError(
                f"CKPTSYNC_FROM is set, but vLLM has not loaded the {NAME} endpoint plugin, so this server would "
                f"never follow the publisher. Add {NAME} to VLLM_PLUGINS, or use `ckptsync serve`."
            )
        return loaded

    @functools.wraps(shut_down)
    def shut_down_after_goodbye(manager: Any, timeout: float | None = None) -> None:
        if timeout is not None and manager.processes[0].is_alive():  # it has a timeout only if it was asked to end
            os.kill(manager.processes[0].pid, ORDERLY)
            timeout = max(timeout, GOODBYE_S)
        shut_down(manager, timeout)

    plugins.load_endpoint_plugins, APIServerProcessManager.shutdown = load_with_ours, shut_down_after_goodbye


def end_core_with_server() -> None:
    """In an engine core's process, ends it once the server that started it has died.

    After `kill -9`, vLLM leaves the core running with its GPU memory, which a restarted server needs.
    """
    server = multiprocessing.parent_process()
    if server is None or not multiprocessing.current_process().name.startswith("EngineCore"):
        return

    def watch() -> None:
        server.join()
        os.kill(os.getpid(), signal.SIGTERM)  # on which vLLM ends its workers too

    threading.Thread(target=watch, name="ckptsync-server-watch", daemon=True).start()


def on_orderly_end(leave: Callable[[], None], has_siblings: bool) -> None:
    """Calls `leave` on the running loop when the server is asked to end. vLLM's own handlers still run."""
    loop = asyncio.get_running_loop()

    def handle(before: Any, number: int, frame: FrameType | None) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(leave)
        if callable(before):
            before(number, frame)

    for number in (signal.SIGINT, ORDERLY if has_siblings else signal.SIGTERM):
        signal.signal(number, functools.partial(handle, signal.getsignal(number)))
        signal.siginterrupt(number, False)


def log_as_vllm() -> None:
    """Gives ckptsync's logger the level and handlers of vLLM's, without which it shows nothing below a warning."""
    ours, theirs = logging.getLogger(NAME), logging.getLogger("vllm")
    if ours.handlers:
        return
    if not ours.level:
        ours.setLevel(theirs.getEffectiveLevel())
    if theirs.handlers:
        ours.handlers, ours.propagate = list(theirs.handlers), False
