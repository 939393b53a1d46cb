"""A server's Prometheus metrics. vLLM's /metrics shows them, whichever API server answers."""

import os
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import REGISTRY, Counter, Gauge, Histogram, multiprocess
from prometheus_client.core import GaugeMetricFamily, Metric

from ckptsync.errors import printable
from ckptsync.replica.standing import View
from ckptsync.transport.messages import Failed, Serving, Verified, number

PAUSES_S = (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30)
LABEL_CHARACTERS = 256


class _StandingCollector:
    def __init__(self, read: Callable[[], View]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        view = self._read()
        yield GaugeMetricFamily("ckptsync_version", "The label being served, if a number.", number(view.version))
        yield GaugeMetricFamily("ckptsync_newest_version", "The newest known label, if a number.", number(view.newest))
        yield GaugeMetricFamily("ckptsync_connected", "Whether a publisher is connected.", view.connected)
        yield GaugeMetricFamily("ckptsync_serving", "Whether requests are answered.", not view.refusal)
        texts = {"version": view.version, "newest": view.newest, "last_error": view.last_error}
        info = GaugeMetricFamily("ckptsync_info", "The labels and the last error, as text.", labels=list(texts))
        info.add_metric(["" if text is None else printable(str(text))[:LABEL_CHARACTERS] for text in texts.values()], 1)
        yield info


def export_standing(read: Callable[[], View]) -> None:
    """Adds the replica's standing to the metrics, by calling `read` at each scrape.

    A labelled gauge will not do: with several processes, it would keep a series for every label that it ever had.
    """
    collector = _StandingCollector(read)
    if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
        REGISTRY.register(collector)
        return
    # vLLM then makes a registry of its own, with this one collector, and keeps it to itself.
    collect = multiprocess.MultiProcessCollector.collect

    def collect_with_standing(files: Any) -> list[Metric]:
        return [*collect(files), *collector.collect()]

    multiprocess.MultiProcessCollector.collect = collect_with_standing  # type: ignore[method-assign]


class Metrics:
    def __init__(self) -> None:
        self._served_at = Gauge(
            "ckptsync_last_commit_timestamp_seconds", "When the last commit ended.", multiprocess_mode="livemostrecent"
        )
        self._commits = Counter("ckptsync_commits", "Commits, by their kind.", ["commit"])
        self._failures = Counter("ckptsync_commit_failures", "Commits that were refused or undone.")
        self._unverified = Counter("ckptsync_verify_failures", "Checks that did not confirm the live weights.")
        self._pauses = Histogram("ckptsync_pause_seconds", "How long commits held the engine.", buckets=PAUSES_S)

    def observe(self, outcome: Serving | Failed | Verified) -> None:
        if isinstance(outcome, Serving):
            self._served_at.set_to_current_time()
            self._commits.labels("reload" if outcome.reloaded else "patch").inc()
            self._pauses.observe(outcome.pause_s)
        elif isinstance(outcome, Failed):
            self._failures.inc()
        elif outcome.check.problem:
            self._unverified.inc()
