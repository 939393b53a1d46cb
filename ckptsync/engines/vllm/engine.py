"""A vLLM engine, as the agent drives it."""

import math
import time
from collections.abc import Callable
from typing import Any

from ckptsync.engines.vllm import internals
from ckptsync.engines.vllm.pause import DRAIN_CALL, PAUSE_CALL, TIMED_RPC_CALL
from ckptsync.engines.vllm.support import check_engine, check_front_end, check_in_flight, check_process, check_store
from ckptsync.engines.vllm.turns import OWES_TURN_CALL
from ckptsync.errors import ReplicaError
from ckptsync.replica.commit import Step, Vote
from ckptsync.replica.standing import View
from ckptsync.transport.messages import Label
from ckptsync.vllm_release import check_release

POLL_S = 0.01
TURN_S = 300.0  # the most that a commit is held back: half of the time that `publish` gives it by default


class VllmEngine:
    """The `Engine` of an `LLM` or an `AsyncLLM`. Making one refuses the settings that cannot be kept exact."""

    def __init__(self, target: Any, in_flight: str, uses_store: bool) -> None:
        check_release()
        from ckptsync.engines.vllm.core import core_of  # which may not import on another release

        self._core, self._in_flight = core_of(target), in_flight
        self._draining = False
        check_engine(self._core.config)
        check_front_end(self._core.config, self._core.engines)
        check_process(self._core.config, self._core.in_process)
        check_in_flight(self._core.config, in_flight, self._core.in_process)
        if uses_store:
            check_store(self._core.config)

    @property
    def serving(self) -> bool:
        return internals.is_serving(self._core.client, self._core.config)

    @property
    def has_died(self) -> bool:
        return not self._core.in_process and bool(self._core.client.resources.engine_dead)

    def heed(self, view: View) -> None:
        internals.refuse_requests(self._core.client, view.refusal)

    def _call(self, method: str, *args: Any) -> list[Any]:
        """Calls a method of every core, and returns their results."""
        return self._core.call(method, *args)

    def step(self, step: Step, *args: Any) -> list[Vote]:
        by_core = self._call(TIMED_RPC_CALL, internals.STEP_RPC, (step, *args))
        votes = [vote for replies, _ in by_core for vote in replies]
        if len(votes) != (workers := self._core.engines * self._core.config.parallel_config.world_size):
            raise ReplicaError(f"{len(votes)} of the engine's {workers} workers answered. Restart the replica.")
        if not all(isinstance(vote, dict) and vote.get("step") == step for vote in votes):
            raise ReplicaError("vLLM gives stale replies, since an earlier call failed on a rank. Restart the replica.")
        for vote in votes:
            vote["held_s"] = max(seconds for _, seconds in by_core)
        return votes

    def _pause_mode(self, recompute: bool) -> str:
        return "recompute" if recompute and self._in_flight == "keep" else self._in_flight

    def pause(self, recompute: bool, check: Callable[[], None]) -> float:
        mode = self._pause_mode(recompute)
        began = time.perf_counter()
        if mode == "recompute":
            self._wait_while(OWES_TURN_CALL, check, began + TURN_S)
        served_s = time.perf_counter() - began
        if mode == "wait":
            self._draining = True
            self._wait_while(DRAIN_CALL, check, math.inf)
        self._call(PAUSE_CALL, mode)
        self._draining = False
        return served_s

    def _wait_while(self, question: str, check: Callable[[], None], deadline: float) -> None:
        while any(self._call(question)) and time.perf_counter() < deadline:
            check()
            time.sleep(POLL_S)

    def resume(self, version: Label | None) -> None:
        if self._draining:  # engines that step together can resume only from a pause that they have agreed on
            self._call(PAUSE_CALL, "still")
            self._draining = False
        self._call(internals.SERVING_CALL, True, None if version is None else str(version))
        internals.mark_serving(self._core.client, True)

    def halt(self) -> None:
        internals.mark_serving(self._core.client, False)
        self._call(internals.SERVING_CALL, False, None)
        if not self._core.in_process:  # which would never tell its caller of the abort
            self._call(PAUSE_CALL, "halt")

    def needs_this_thread(self) -> bool:
        return self._core.needs_this_thread()

    def release(self) -> None:
        """Ends the refusal of requests. The core's lock stays, since another thread may hold it."""
        internals.refuse_requests(self._core.client, None)
