"""A run's results as Markdown tables."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ckptsync.bench.agenda import WORKLOADS
from ckptsync.bench.stats import Rows

# Each measure's heading, and the factor that gives the heading's unit.
COLUMNS = {
    "stall_s": ("Stall, ms", 1e3),
    "write_s": ("Write, ms", 1e3),
    "pause_s": ("Pause, ms", 1e3),
    "total_s": ("In all, ms", 1e3),
    "usual_gap_s": ("Usual gap, ms", 1e3),
    "longest_gap_s": ("Longest gap, ms", 1e3),
    "commit_gap_s": ("Gap at commit, ms", 1e3),
    "staging_tokens": ("Tokens in staging", 1),
    "wire_bytes": ("Sent, MB", 1e-6),
    "trainer_bytes": ("Trainer, +MB", 1e-6),
    "worker_bytes": ("Worker, MB", 1e-6),
    "commit": ("Commit", 1),
    "commit_reason": ("Because", 1),
}


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def markdown(headings: Sequence[str], rows: Iterable[Sequence[str | float]]) -> str:
    """Returns a table that ends with a line break. It is padded, so that it also reads well in a terminal."""
    lines = [headings, *([cell if isinstance(cell, str) else figure(cell) for cell in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def tables(result: Mapping[str, Any]) -> Iterator[str]:
    idle = {name: rows for name, rows in result["workloads"].items() if name != "stream"}
    if idle:
        yield rows_table({f"{WORKLOADS[name].title}: {key}": idle[name][key] for name in idle for key in idle[name]})
    if "stream" in result["workloads"]:
        yield rows_table(result["workloads"]["stream"], WORKLOADS["stream"].title)
    yield ratios_table(result["ratios"])


def rows_table(rows: Rows, title: str = "Median (range)") -> str:
    measures = [measure for measure in COLUMNS if any(measure in row for row in rows.values())]
    lines = ([name, *(_cell(measure, row.get(measure, [])) for measure in measures)] for name, row in rows.items())
    return markdown([title, *(COLUMNS[measure][0] for measure in measures)], lines)


def ratios_table(ratios: Sequence[Mapping[str, Any]]) -> str:
    lines = []
    for ratio in ratios:
        aim = [f"{key.replace('_', ' ')} {ratio[key]}" for key in ("at_least", "at_most") if ratio[key]]
        verdict = {True: "met", False: "**missed**", None: ""}[ratio["met"]]
        lines.append([ratio["name"], ratio["value"], "".join(aim), verdict])
    return markdown(["Ratio", "Measured", "Aim", ""], lines)


def _cell(measure: str, summary: Mapping[str, Any] | list[str]) -> str:
    if isinstance(summary, list):
        return ", ".join(summary)
    median, low, high = (figure(summary[key] * COLUMNS[measure][1]) for key in ("median", "min", "max"))
    return median if low == high or measure.endswith("_bytes") else f"{median} ({low}-{high})"
