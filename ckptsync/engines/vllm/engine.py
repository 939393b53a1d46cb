"""A vLLM engine, as the agent drives it."""

from typing import Any

from ckptsync.engines.vllm import internals
from ckptsync.engines.vllm.pause import PAUSE_CALL, TIMED_RPC_CALL
from ckptsync.engines.vllm.support import check_engine, check_front_end, check_in_flight
from ckptsync.errors import ReplicaError
from ckptsync.receive.receiver import Step, Vote
from ckptsync.vllm_release import check_release
from ckptsync.wire.messages import Version


class VllmEngine:
    def __init__(self, target: Any, in_flight: str) -> None:
        check_release()
        from ckptsync.engines.vllm.core import core_of  # which may not import on another release

        self._core, self._in_flight = core_of(target), in_flight
        check_engine(self._core.config)
        check_front_end(self._core.config, self._core.engines)
        check_in_flight(self._core.config, in_flight, self._core.in_process)

    @property
    def serving(self) -> bool:
        return internals.is_serving(self._core.client, self._core.config)

    def step(self, step: Step, *args: Any) -> list[Vote]:
        by_engine = self._core.call(TIMED_RPC_CALL, internals.STEP_RPC, (step, *args))
        votes = [vote for replies, _ in by_engine for vote in replies]
        if len(votes) != (workers := self._core.engines * self._core.config.parallel_config.world_size):
            raise ReplicaError(f"{len(votes)} of the engine's {workers} workers answered. Restart the replica.")
        if not all(isinstance(vote, dict) and vote.get("step") == step for vote in votes):
            raise ReplicaError("vLLM gives stale replies, since an earlier call failed on a rank. Restart the replica.")
        for vote in votes:
            vote["held_s"] = max(seconds for _, seconds in by_engine)
        return votes

    def pause(self, recompute: bool) -> None:
        mode = "recompute" if recompute and self._in_flight == "keep" else self._in_flight
        self._core.call(PAUSE_CALL, mode, drains=mode == "wait")

    def resume(self, version: Version | None) -> None:
        self._core.call(internals.SERVING_CALL, True, None if version is None else str(version))
        internals.mark_serving(self._core.client, True)

    def halt(self) -> None:
        internals.mark_serving(self._core.client, False)
        self._core.call(internals.SERVING_CALL, False, None)
        if not self._core.in_process:  # which would never tell its caller of the abort
            self._core.call(PAUSE_CALL, "halt")

    def needs_this_thread(self) -> bool:
        return self._core.needs_this_thread()

    def release(self) -> None:
        """The core's lock stays: another thread may hold it."""
