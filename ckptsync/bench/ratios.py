"""The ratios that ckptsync is held to. Each is between medians of the same interleaved rounds."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ckptsync.bench.agenda import FROM_FP8, MAPPED, NO_CHANGE, NO_WAIT, OURS, RELOAD, SPARSE, WORKLOADS
from ckptsync.bench.stats import Rows
from ckptsync.bench.yardsticks import COPY_BF16, COPY_FP8, PYZMQ, QUANTIZE

# The most time until served, over the mapped reload's. That file is in shared memory, so TCP has no aim against it.
SERVED_AIMS = {"standard": 1, "dense": 1.5, "denser": 1.5, "full": 1.5, "full-tcp": None}


class Ratio(NamedTuple):
    name: str
    numerator: float | None  # None where the run did not measure it
    denominator: float | None
    at_least: float | None = None
    at_most: float | None = None


def judged(ratios: Iterable[Ratio]) -> list[dict[str, Any]]:
    verdicts = []
    for name, numerator, denominator, at_least, at_most in ratios:
        if numerator is not None and denominator:
            value = numerator / denominator
            has_aim = at_least or at_most
            met = (at_least or 0) <= value <= (at_most or math.inf) if has_aim else None
            verdicts.append({"name": name, "value": value, "at_least": at_least, "at_most": at_most, "met": met})
    return verdicts


def ratios(results: Mapping[str, Rows]) -> list[dict[str, Any]]:
    return judged(_ratios(results))


def _ratios(results: Mapping[str, Rows]) -> Iterator[Ratio]:
    def median(workload: str, contender: str, measure: str = "total_s") -> float | None:
        return results.get(workload, {}).get(contender, {}).get(measure, {}).get("median")

    def standard(contender: str, measure: str = "total_s") -> float | None:
        return median("standard", contender, measure)

    def least(workload: str, contenders: list[str], measure: str) -> float | None:
        return min(filter(None, (median(workload, name, measure) for name in contenders)), default=None)

    baselines = [RELOAD, MAPPED, SPARSE]
    for workload, aim in SERVED_AIMS.items():
        title, served = WORKLOADS[workload].title, median(workload, OURS)
        for name in baselines:
            at_most = aim if name == MAPPED else None
            yield Ratio(f"{title}, until served: ours / {name}", served, median(workload, name), at_most=at_most)
        best, pause = least(workload, baselines, "pause_s"), median(workload, OURS, "pause_s")
        yield Ratio(f"{title}, pause: best baseline / ours", best, pause, 10 if workload == "standard" else None)
    # A write of zero seconds was not timed, and must not pass for a fast one.
    yield Ratio("write / copy of FP8", standard(OURS, "write_s") or None, standard(COPY_FP8), at_most=0.25)
    gap = median("stream", OURS, "longest_gap_s")
    yield Ratio("longest gap / that with no change", gap, median("stream", NO_CHANGE, "longest_gap_s"), at_most=1.25)
    yield Ratio("longest gap: best baseline / ours", least("stream", baselines, "longest_gap_s"), gap)
    yield Ratio("until served / quantizing", standard(OURS), standard(QUANTIZE))
    sent = standard(OURS, "wire_bytes")
    yield Ratio(f"bytes: {MAPPED} / ours", standard(MAPPED, "wire_bytes"), sent, at_least=633)  # 0.845 MB of 535
    yield Ratio(f"bytes: {SPARSE} / ours", standard(SPARSE, "wire_bytes"), sent, at_least=2.5)
    yield Ratio("stall with wait=False / copy of BF16", standard(NO_WAIT, "stall_s"), standard(COPY_BF16), at_most=1.5)

    tcp = results.get("full-tcp", {})
    bare = max((_rate(row) for name, row in tcp.items() if name.startswith(PYZMQ)), default=None)
    for name, source, target in ((FROM_FP8, "FP8", 0.7), (OURS, "BF16", None)):
        if name in tcp:
            yield Ratio(f"wire rate from {source} weights / {PYZMQ}'s", _rate(tcp[name]), bare, target)

    fewest = results.get("stream", {}).get(OURS, {}).get("staging_tokens", {}).get("min")
    yield Ratio("fewest tokens during staging", fewest, 1, at_least=1)


def _rate(row: Mapping[str, Any]) -> float:
    """Bytes a second over all of a sync but its pause, so reading, hashing and staging count against the wire."""
    return row["wire_bytes"]["median"] / (row["total_s"]["median"] - row.get("pause_s", {}).get("median", 0))
