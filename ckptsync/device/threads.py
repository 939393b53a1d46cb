"""A thread pool for kernels that release the GIL.

numba's own pools will not do: one aborts when two threads enter it, and another after a fork.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

MIN_ELEMENTS_PER_THREAD = 1 << 18  # below this, waking a thread costs more than it saves


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="ckptsync-kernel")


os.register_at_fork(after_in_child=_pool.cache_clear)


def run_later(work: Callable[[], None]) -> Future[None]:
    return _pool().submit(work)


def run_split(work: Callable[[int, int], object], units: int, elements: int) -> None:
    """Calls `work(start, stop)` over `range(units)`, on as many threads as torch may use."""
    threads = max(1, min(torch.get_num_threads(), units, elements // MIN_ELEMENTS_PER_THREAD))
    edges = [units * i // threads for i in range(threads + 1)]
    others = [_pool().submit(work, edges[i], edges[i + 1]) for i in range(1, threads)]
    work(0, edges[1])
    for other in others:
        other.result()
