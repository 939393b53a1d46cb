"""A commit's pause, inside vLLM's engine core. It is the same on 0.34 to 0.36.

The user may pause, sleep or wake the engine at any moment, also between two steps of a commit. So a commit holds the
scheduler: what others ask of it meanwhile is noted, and decides whether it runs afterwards.
"""

import functools
import threading
import time
from collections import deque
from typing import Any

from ckptsync.engines.vllm.backports import keeping_input_cache
from ckptsync.engines.vllm.prefix_cache import forget_cache, forget_encodings
from ckptsync.engines.vllm.turns import begin_turn, watch_turns

PAUSE_CALL = "ckptsync_pause"
DRAIN_CALL = "ckptsync_drain"
TIMED_RPC_CALL = "ckptsync_timed_rpc"


class _Hold:
    """A commit's hold on a scheduler. It notes the user's pauses and resumes, and so whether to resume at the end."""

    def __init__(self, core: Any) -> None:
        self.pause, self.resume_after = core.pause_scheduler, not core.is_scheduler_paused()
        self.recomputes = self.keeps = False

        @functools.wraps(self.pause)
        def pause_for_longer(*args: Any, **kwargs: Any) -> Any:
            self.resume_after = False
            return self.pause(*args, **kwargs)

        def resume_later() -> None:
            self.resume_after = True

        vars(core).update(ckptsync_hold=self, pause_scheduler=pause_for_longer, resume_scheduler=resume_later)


def _drain(core: Any) -> bool:
    """Queues new requests, and says whether any still runs. Unlike vLLM's pause in mode "wait", it can be given up."""
    from vllm.v1.core.sched.interface import PauseState

    held = vars(core).get("ckptsync_hold")
    if held is None:
        held = _Hold(core)
        if held.resume_after:
            core.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    return bool(held.resume_after and core.scheduler.has_unfinished_requests())


def hold(core: Any, in_flight: str) -> Any:
    """Pauses the scheduler for a commit, as the in-flight setting says.

    Besides the user's settings there are "still", which leaves requests and cache alone, and "halt", which aborts even
    on a paused engine. Unlike pause_generation, it queues new requests in every mode, and does not sleep for 20 ms.
    """
    was_paused = core.is_scheduler_paused()
    held = vars(core).get("ckptsync_hold") or _Hold(core)
    held.recomputes = in_flight == "recompute"
    pause = held.pause
    if in_flight == "still":
        return pause("keep", clear_cache=False)
    if core.batch_queue and _is_in_process(core):
        pause("keep", clear_cache=False)
        _collect_batches(core)
    if in_flight == "keep":
        paused = pause("keep", clear_cache=False)
        held.keeps = True
        forget_cache(core.scheduler)
        return paused
    aborts = in_flight == "halt" or (in_flight == "abort" and not was_paused)
    return pause("abort" if aborts else "keep", clear_cache=True, **keeping_input_cache())


def _is_in_process(core: Any) -> bool:
    from vllm.v1.engine.core import EngineCoreProc

    return not isinstance(core, EngineCoreProc)


def _collect_batches(core: Any) -> None:
    """Finishes the batches that an in-process core has in flight, which it would label with its next step's version.

    Their outputs, or their error, are kept for the caller's next steps.
    """
    collected = vars(core).setdefault("ckptsync_collected", deque())
    try:
        while core.batch_queue:
            by_client, model_executed = core.step_fn()
            core.post_step(model_executed)
            collected.extend((by_client or {}).values())
    except Exception as error:
        collected.append(error)
        raise


def _hand_out_collected_batches() -> None:
    """Has an in-process core's steps return those outputs first, and note which thread takes them."""
    from vllm.v1.engine.core_client import InprocClient

    step = InprocClient.get_output

    @functools.wraps(step)
    def collected_or_step(client: Any) -> Any:
        client.engine_core.ckptsync_stepped_by = threading.get_ident()
        if not (collected := vars(client.engine_core).get("ckptsync_collected")):
            return step(client)
        if isinstance(outputs := collected.popleft(), Exception):
            raise outputs
        return outputs

    InprocClient.get_output = collected_or_step


def is_run_by_another_thread(core: Any, thread: int) -> bool:
    """Whether an in-process core has requests under way, and took its last step on another thread than this one."""
    return bool(
        core.scheduler.get_num_unfinished_requests() and vars(core).get("ckptsync_stepped_by", thread) != thread
    )


def release(core: Any) -> None:
    """Ends a commit's hold, if there is one. The scheduler goes on unless the user has paused it."""
    if held := vars(core).pop("ckptsync_hold", None):
        del core.pause_scheduler, core.resume_scheduler
        if held.keeps:
            forget_encodings(core)
        if held.resume_after:
            core.resume_scheduler()
            if held.recomputes:
                begin_turn(core)


def _timed_rpc(core: Any, method: str, args: Any) -> tuple[list[Any], float]:
    """The workers' replies, and how long the core scheduled nothing for them. A wait for its turn is not in that."""
    started = time.perf_counter()
    # No timeout: a call that the core gave up on would leave its replies for the next one.
    replies = core.collective_rpc(method, None, tuple(args))
    return replies, time.perf_counter() - started


def add_pause_call() -> None:
    """Adds this module's calls to every engine core."""
    from vllm.v1.engine.core import EngineCore

    setattr(EngineCore, PAUSE_CALL, hold)
    setattr(EngineCore, DRAIN_CALL, _drain)
    setattr(EngineCore, TIMED_RPC_CALL, _timed_rpc)
    _hand_out_collected_batches()
    watch_turns()
