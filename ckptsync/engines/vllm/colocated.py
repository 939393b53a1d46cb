"""A vLLM engine under the `external_launcher` executor, as each rank's agent drives it."""

import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ckptsync.engines.vllm import internals
from ckptsync.engines.vllm.engine import VllmEngine
from ckptsync.engines.vllm.pause import PAUSE_CALL, TIMED_RPC_CALL, is_run_by_another_thread
from ckptsync.engines.vllm.peers import Peers
from ckptsync.replica.commit import Step, Vote

BUSY = (
    "Another thread is generating on the engine, so its ranks could pause at different steps. Publish between two "
    "calls of generate, or from the thread that steps the engine."
)


class ColocatedVllm(VllmEngine):
    """Each call runs on this rank's core, and then waits for the other ranks' results."""

    def __init__(self, target: Any, in_flight: str) -> None:
        super().__init__(target, in_flight, uses_store=False)
        self._peers: Peers = target.llm_engine.model_executor.driver_worker.weight_transfer_engine.peers
        self.ranks = self._peers.ranks
        self.is_first = dist.get_rank() == self.ranks[0]
        self.sleeps = bool(self._core.config.model_config.enable_sleep_mode)
        self.caller = threading.get_ident()

    @property
    def loss(self) -> str | None:
        return self._peers.loss

    def _call(self, method: str, *args: Any) -> list[Any]:
        return self._peers.run(lambda: self._core.call(method, *args)[0])

    def first_ranks(self, text: str) -> str:
        return str(self._peers.run(lambda: text)[0])

    def step(self, step: Step, *args: Any) -> list[Vote]:
        if step == "disconnect":  # each rank closes in its own time
            [(votes, _)] = self._core.call(TIMED_RPC_CALL, internals.STEP_RPC, (step,))
            return list(votes)
        is_busy = step == "prepare" and len(self.ranks) > 1 and any(self._peers.run(self._is_busy))
        votes = super().step(step, *args)
        for vote in votes if is_busy else ():
            vote["error"] = BUSY
        return votes

    def _is_busy(self) -> bool:
        return is_run_by_another_thread(self._core.client.engine_core, self.caller)

    def pause(self, recompute: bool, check: Callable[[], None]) -> float:
        """No request is owed a turn: the trainer decides when they run, and a clock would differ between the ranks."""
        self._call(PAUSE_CALL, self._pause_mode(recompute))
        return 0.0
