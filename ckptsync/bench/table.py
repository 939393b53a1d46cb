"""A run's results as tables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table

from ckptsync.bench.plan import WORKLOADS
from ckptsync.bench.stats import Rows

# Each measure's heading, and the factor that gives the heading's unit.
COLUMNS = {
    "stall_s": ("stall\nms", 1e3),
    "write_s": ("write\nms", 1e3),
    "pause_s": ("pause\nms", 1e3),
    "total_s": ("in all\nms", 1e3),
    "usual_gap_s": ("usual gap\nms", 1e3),
    "longest_gap_s": ("longest gap\nms", 1e3),
    "commit_gap_s": ("gap at commit\nms", 1e3),
    "staging_tokens": ("tokens in\nstaging", 1),
    "wire_bytes": ("sent\nMB", 1e-6),
    "trainer_bytes": ("trainer\n+MB", 1e-6),
    "worker_bytes": ("worker\nMB", 1e-6),
}


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def tables(result: Mapping[str, Any]) -> Iterator[Table]:
    for name, rows in result["workloads"].items():
        yield rows_table(f"{name}: {WORKLOADS[name].title}", rows)
    yield ratios_table(result["ratios"])


def rows_table(title: str, rows: Rows) -> Table:
    notes = [
        f"{name} {measure.replace('_', ' ')}: {', '.join(row[measure])}"
        for name, row in rows.items()
        for measure in ("commit", "commit_reason")
        if measure in row
    ]
    table = _table(title, "; ".join(notes))
    measures = [measure for measure in COLUMNS if any(measure in row for row in rows.values())]
    table.add_column("median (range)")
    for measure in measures:
        table.add_column(COLUMNS[measure][0], justify="right", overflow="fold")
    for name, row in rows.items():
        table.add_row(name, *(_cell(measure, row[measure]) if measure in row else "" for measure in measures))
    return table


def ratios_table(ratios: Sequence[Mapping[str, Any]]) -> Table:
    table = _table("Ratios of medians")
    for heading in ("", "value", "target", ""):
        table.add_column(heading, justify="right" if heading else "left")
    for ratio in ratios:
        target = [f"{sign} {ratio[key]}" for sign, key in ((">=", "at_least"), ("<=", "at_most")) if ratio[key]]
        verdict = {True: "met", False: "MISSED", None: ""}[ratio["met"]]
        table.add_row(ratio["name"], figure(ratio["value"]), "".join(target), verdict)
    return table


def _table(title: str, caption: str = "") -> Table:
    return Table(title=title, caption=caption, box=box.SIMPLE_HEAD, title_justify="left", caption_justify="left")


def _cell(measure: str, summary: Mapping[str, Any]) -> str:
    median, low, high = (figure(summary[key] * COLUMNS[measure][1]) for key in ("median", "min", "max"))
    return median if low == high or measure.endswith("_bytes") else f"{median} ({low}-{high})"
