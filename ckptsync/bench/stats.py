"""Interleaved rounds, and their medians and spread."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import psutil

Sample = Mapping[str, float | str | None]
Rows = dict[str, dict[str, Any]]  # by contender, then by measure

QUIET_S = 0.1
PATIENCE_S = 3


def interleave(contenders: Mapping[str, Callable[[], Sample]], rounds: int, pids: Sequence[int] = ()) -> Rows:
    """Runs every contender once a round, starting one further along each time. `pids` are their helpers."""
    names = list(contenders)
    samples: dict[str, list[Sample]] = {name: [] for name in names}
    for turn in range(rounds):
        for at in range(len(names)):
            name = names[(turn + at) % len(names)]
            wait_until_quiet(pids)
            samples[name].append(contenders[name]())
    return {name: summarize(taken) for name, taken in samples.items()}


def wait_until_quiet(pids: Sequence[int]) -> None:
    """Waits until this process and `pids` are idle, so that one contender's threads do not slow the next."""

    def busy_s() -> float:
        others = (psutil.Process(pid).cpu_times() for pid in pids)
        return time.process_time() + sum(times.user + times.system for times in others)

    for _ in range(round(PATIENCE_S / QUIET_S)):
        before = busy_s()
        time.sleep(QUIET_S)
        if busy_s() - before < QUIET_S / 4:
            return


def summarize(samples: Sequence[Sample]) -> dict[str, Any]:
    """The median and range of each number, and the distinct values of each text."""
    columns: dict[str, list[Any]] = defaultdict(list)
    for sample in samples:
        for measure, value in sample.items():
            if value is not None:
                columns[measure].append(value)
    return {
        measure: sorted(set(values))
        if isinstance(values[0], str)
        else {"median": statistics.median(values), "min": min(values), "max": max(values), "samples": values}
        for measure, values in columns.items()
    }


def timed(work: Callable[[], object]) -> Sample:
    start = time.perf_counter()
    work()
    return {"total_s": time.perf_counter() - start}
