"""Under `recompute`, the requests that one commit has set back get their turn before the next.

Otherwise a prompt whose prefill outlasts the time between two syncs would never finish. A turn lasts until their
cache is rebuilt, and then as long again, so that rebuilding takes at most half of the engine's time.
"""

import functools
import time
from typing import Any

OWES_TURN_CALL = "ckptsync_owes_turn"
IDLE_S = 0.5  # without a step. An engine that its caller steps by hand may not run at all during a sync.


class _Turn:
    """The time that is owed to the requests which one commit has set back."""

    def __init__(self, requests: list[Any]) -> None:
        self._requests = requests
        self._rebuilding = [(request, request.num_output_tokens) for request in requests]
        self._stepped_at, self._rebuild_s = time.monotonic(), 0.0
        self._ends_at: float | None = None  # None while they rebuild

    def note_step(self) -> None:
        now, before = time.monotonic(), len(self._rebuilding)
        step_s = now - self._stepped_at
        self._stepped_at = now
        self._rebuilding = [
            (request, tokens)
            for request, tokens in self._rebuilding
            if request.num_output_tokens <= tokens and not request.is_finished()
        ]
        # One that waits for room in the cache loses nothing by a commit.
        under_way = any(request.num_computed_tokens for request, _ in self._rebuilding)
        if under_way or len(self._rebuilding) < before or self._ends_at is None:
            self._rebuild_s += step_s
            self._ends_at = None if under_way else now + self._rebuild_s

    @property
    def is_over(self) -> bool:
        return not self._rebuilding and self._ends_at is not None and time.monotonic() >= self._ends_at

    @property
    def is_owed(self) -> bool:
        now = time.monotonic()
        if now - self._stepped_at > IDLE_S or all(request.is_finished() for request in self._requests):
            return False
        return self._ends_at is None or now < self._ends_at


def begin_turn(core: Any) -> None:
    """Starts the turn of the requests that lost their cache. Call it as a commit lets the scheduler go on."""
    requests = core.scheduler.requests.values()
    set_back = [request for request in requests if request.num_preemptions and not request.num_computed_tokens]
    core.ckptsync_turn = _Turn(set_back) if set_back else None


def _owes_turn(core: Any) -> bool:
    turn = vars(core).get("ckptsync_turn")
    return bool(turn and not core.is_scheduler_paused() and turn.is_owed)


def watch_turns() -> None:
    """Has every core count its steps towards the turn, and answer `OWES_TURN_CALL`."""
    from vllm.v1.engine.core import EngineCore

    post_step = EngineCore.post_step

    @functools.wraps(post_step)
    def note_step(core: Any, *args: Any, **kwargs: Any) -> None:
        post_step(core, *args, **kwargs)
        if turn := vars(core).get("ckptsync_turn"):
            turn.note_step()
            if turn.is_over:
                core.ckptsync_turn = None

    EngineCore.post_step = note_step
    setattr(EngineCore, OWES_TURN_CALL, _owes_turn)
