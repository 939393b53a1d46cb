"""A commit's pause, inside vLLM 0.35's engine core.

The user may pause, sleep or wake the engine at any moment, also between two steps of a commit. So a commit holds the
scheduler: what others ask of it meanwhile is noted, and decides whether it runs afterwards.
"""

import functools
from typing import Any

from ckptsync.engines.vllm.backports import keeping_input_cache
from ckptsync.engines.vllm.prefix_cache import forget_cache

PAUSE_CALL = "ckptsync_pause"


class _Hold:
    def __init__(self, core: Any) -> None:
        self.pause, self.resume_after = core.pause_scheduler, not core.is_scheduler_paused()

        @functools.wraps(self.pause)
        def pause_for_longer(*args: Any, **kwargs: Any) -> Any:
            self.resume_after = False
            return self.pause(*args, **kwargs)

        def resume_later() -> None:
            self.resume_after = True

        vars(core).update(ckptsync_hold=self, pause_scheduler=pause_for_longer, resume_scheduler=resume_later)


def hold(core: Any, in_flight: str) -> Any:
    """Unlike pause_generation, it queues new requests in every mode, and does not sleep for 20 ms."""
    was_paused, pause = core.is_scheduler_paused(), (vars(core).get("ckptsync_hold") or _Hold(core)).pause
    if in_flight == "keep":
        paused = pause("keep", clear_cache=False)
        forget_cache(core.scheduler)
        return paused
    mode = {"halt": "abort", "recompute": "keep"}.get(in_flight, "keep" if was_paused else in_flight)
    return pause(mode, clear_cache=True, **keeping_input_cache())


def release(core: Any) -> None:
    if held := vars(core).pop("ckptsync_hold", None):
        del core.pause_scheduler, core.resume_scheduler
        if held.resume_after:
            core.resume_scheduler()


def add_pause_call() -> None:
    from vllm.v1.engine.core import EngineCore

    setattr(EngineCore, PAUSE_CALL, hold)
