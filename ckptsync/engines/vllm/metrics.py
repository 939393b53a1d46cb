"""A server's Prometheus metrics. vLLM's /metrics shows them, whichever API server answers."""

import functools

from prometheus_client import Counter, Gauge, Histogram

from ckptsync.publish.metrics import number
from ckptsync.wire.messages import Failed, Serving, Verified, Version

PAUSES_S = (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30)


class Metrics:
    def __init__(self) -> None:
        gauge = functools.partial(Gauge, multiprocess_mode="livemostrecent")
        self._version = gauge("ckptsync_version", "The label being served, if that is a number.")
        self._served_at = gauge("ckptsync_last_commit_timestamp_seconds", "When the last commit ended.")
        self._commits = Counter("ckptsync_commits", "Commits, by their kind.", ["commit"])
        self._failures = Counter("ckptsync_commit_failures", "Commits that were refused or undone.")
        self._unverified = Counter("ckptsync_verify_failures", "Checks that did not confirm the live weights.")
        self._pauses = Histogram("ckptsync_pause_seconds", "How long commits held the engine.", buckets=PAUSES_S)
        self._version.set(number(None))

    def observe(self, outcome: Serving | Failed | Verified, version: Version | None) -> None:
        self._version.set(number(version))
        if isinstance(outcome, Serving):
            self._served_at.set_to_current_time()
            self._commits.labels("reload" if outcome.reloaded else "patch").inc()
            self._pauses.observe(outcome.pause_s)
        elif isinstance(outcome, Failed):
            self._failures.inc()
        elif outcome.check.problem:
            self._unverified.inc()
