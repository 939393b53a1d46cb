"""Telling a worker's receiver when vLLM unmaps the weights, and when it maps them again."""

import functools
from typing import Any

from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.executor.abstract import SLEEP_TAGS

from ckptsync.engines.vllm.internals import is_target
from ckptsync.errors import ReplicaError


def watch_sleep(config: Any) -> None:
    """Wraps the worker's own `sleep` and `wake_up`, since some frameworks call those and not the engine's."""
    kind = resolve_obj_by_qualname(config.parallel_config.worker_cls)
    if vars(kind).get("ckptsync_watched"):
        return
    sleep, wake_up = kind.sleep, kind.wake_up

    @functools.wraps(sleep)
    def tell_and_sleep(worker: Any, level: int = 1) -> Any:
        before = _sleeping(worker)
        _tell(worker, set(SLEEP_TAGS), "sleep", level)
        try:
            _fit_memory(worker, set(SLEEP_TAGS))
            return sleep(worker, level)
        except BaseException:
            _fit_memory(worker, before)
            _tell_awake(worker, before)
            raise

    def wake_and_tell(worker: Any, tags: list[str] | None) -> Any:
        sleeping = _sleeping(worker) - set(SLEEP_TAGS if tags is None else tags)
        _fit_memory(worker, sleeping)  # first, so that a failure leaves all asleep and the wake can be tried again
        result = wake_up(worker, tags)
        _tell_awake(worker, sleeping)
        return result

    @functools.wraps(wake_up)
    def wake_together(worker: Any, tags: list[str] | None = None) -> Any:
        """Wakes all ranks of a colocated engine or none, since one alone would wait for the others in its step."""
        if not is_target(worker.vllm_config):
            return wake_up(worker, tags)
        return worker.weight_transfer_engine.peers.run(lambda: wake_and_tell(worker, tags))[0]

    kind.sleep, kind.wake_up, kind.ckptsync_watched = tell_and_sleep, wake_together, True


def _sleeping(worker: Any) -> set[str]:
    return getattr(worker, "ckptsync_sleeping", set())


def _fit_memory(worker: Any, sleeping: set[str]) -> None:
    """Releases or reserves the device memory for syncs, which comes and goes with the weights."""
    if not is_target(worker.vllm_config) or not (arena := worker.weight_transfer_engine.arena):
        return
    if "weights" in sleeping:
        arena.release()
    else:
        arena.reserve()


def _tell_awake(worker: Any, sleeping: set[str]) -> None:
    worker.ckptsync_sleeping = sleeping
    if "weights" not in sleeping:
        _tell(worker, sleeping, "wake", not sleeping)


def _tell(worker: Any, sleeping: set[str], *step: Any) -> None:
    """Runs a step of the receiver's. It raises if that fails, so that vLLM leaves the scheduler paused."""
    worker.ckptsync_sleeping = sleeping
    if is_target(worker.vllm_config) and (error := worker.weight_transfer_engine.step(worker, *step)["error"]):
        raise ReplicaError(f"The weights could not be restored, so the engine stays asleep. {error}")
