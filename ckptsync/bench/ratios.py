"""The ratios that ckptsync is held to. Each is between medians of the same interleaved rounds."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckptsync.bench.plan import FROM_FP8, MAPPED, NO_CHANGE, NO_WAIT, OURS, RELOAD, SPARSE
from ckptsync.bench.stats import Rows
from ckptsync.bench.yardsticks import COPY_BF16, COPY_FP8, PYZMQ, QUANTIZE


class Ratio(NamedTuple):
    name: str
    above: float | None  # None where the run did not measure it
    below: float | None
    at_least: float | None = None
    at_most: float | None = None


def judged(ratio: Ratio) -> dict[str, Any] | None:
    if ratio.above is None or not ratio.below:
        return None
    value = ratio.above / ratio.below
    met = None
    if ratio.at_least is not None:
        met = value >= ratio.at_least
    if ratio.at_most is not None:
        met = value <= ratio.at_most
    return {"name": ratio.name, "value": value, "at_least": ratio.at_least, "at_most": ratio.at_most, "met": met}


def ratios(results: Mapping[str, Rows]) -> list[dict[str, Any]]:
    return [verdict for ratio in _ratios(results) if (verdict := judged(ratio))]


def _ratios(results: Mapping[str, Rows]) -> Iterator[Ratio]:
    def median(workload: str, contender: str, measure: str = "total_s") -> float | None:
        return results.get(workload, {}).get(contender, {}).get(measure, {}).get("median")

    def standard(contender: str, measure: str = "total_s") -> float | None:
        return median("standard", contender, measure)

    def least(workload: str, contenders: list[str], measure: str) -> float | None:
        return min(filter(None, (median(workload, name, measure) for name in contenders)), default=None)

    baselines = [RELOAD, MAPPED, SPARSE]
    # A write of zero seconds was not timed, and must not pass for a fast one.
    yield Ratio("write / copy of FP8", standard(OURS, "write_s") or None, standard(COPY_FP8), at_most=0.25)
    pause = standard(OURS, "pause_s")
    yield Ratio("idle pause: best baseline / ours", least("standard", baselines, "pause_s"), pause, at_least=8)
    gap = median("stream", OURS, "longest_gap_s")
    yield Ratio("longest gap / that with no change", gap, median("stream", NO_CHANGE, "longest_gap_s"), at_most=1.25)
    yield Ratio("longest gap: best baseline / ours", least("stream", baselines, "longest_gap_s"), gap)
    for name in baselines:
        yield Ratio(f"until served: {name} / ours", standard(name), standard(OURS), at_least=2.5)
    yield Ratio("until served / quantizing", standard(OURS), standard(QUANTIZE), at_most=2)
    sent = standard(OURS, "wire_bytes")
    yield Ratio(f"bytes: {SPARSE} / ours", standard(SPARSE, "wire_bytes"), sent, at_least=2.5)
    yield Ratio("stall with wait=False / copy of BF16", standard(NO_WAIT, "stall_s"), standard(COPY_BF16), at_most=1.5)
    for workload in ("dense", "denser"):
        for measure, title in (("pause_s", "pause"), ("total_s", "until served")):
            best = least(workload, baselines, measure)
            yield Ratio(f"{workload}, {title}: best baseline / ours", best, median(workload, OURS, measure))
    # The baselines' files are in shared memory, so only the first of these compares like with like.
    for workload, target in (("full", 1.0), ("full-tcp", None)):
        for name in (RELOAD, MAPPED):
            yield Ratio(
                f"{workload}, until served: {name} / ours", median(workload, name), median(workload, OURS), target
            )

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
