"""A thread pool for kernels that release the GIL.

numba's own pools will not do: one aborts when two threads enter it, and another after a fork.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from ckptsync.handoff import Lanes, Promise

MIN_ELEMENTS_PER_THREAD = 1 << 18  # below this, waking a thread costs more than it saves
MOST_SHARED_THREADS = 8

T = TypeVar("T")

_least_threads = 1


@functools.cache
def _pool(job: str) -> Lanes:
    return Lanes(f"ckptsync-{job}")


os.register_at_fork(after_in_child=_pool.cache_clear)


def run_later(work: Callable[[], None]) -> Promise[None]:
    return _pool("later").submit(work)  # in a pool of its own, since the work may split itself


def share_cores(processes: int) -> None:
    """Lets a GPU process use a share of its host's cores, although launchers give it one thread of torch's."""
    global _least_threads
    _least_threads = min(len(os.sched_getaffinity(0)) // (2 * processes), MOST_SHARED_THREADS)


def thread_count() -> int:
    return max(torch.get_num_threads(), _least_threads)


def run_each(work: Callable[[T], object], items: Sequence[T]) -> None:
    """Calls `work` on every item, on several threads. Each takes the next item when it is free."""
    remaining = iter(items)

    def take_items(start: int, stop: int) -> None:
        for item in remaining:
            work(item)

    run_split(take_items, len(items), len(items) * MIN_ELEMENTS_PER_THREAD)


def run_split(work: Callable[[int, int], object], units: int, elements: int) -> None:
    """Calls `work(start, stop)` over `range(units)`, on as many threads as `elements` of work are worth."""
    threads = max(1, min(thread_count(), units, elements // MIN_ELEMENTS_PER_THREAD))
    edges = [units * i // threads for i in range(threads + 1)]
    pool = _pool("kernel")
    others = [pool.submit(functools.partial(work, edges[i], edges[i + 1]), threads - 1) for i in range(1, threads)]
    try:
        work(0, edges[1])
    finally:
        for other in others:  # even after an interrupt, since the caller may free the memory next
            other.wait()
    for other in others:
        other.result()
