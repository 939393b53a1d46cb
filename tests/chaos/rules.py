"""The rules that no process can check alone. They are judged from the journal."""

import bisect
import collections
import math

from tests.chaos.record import START


class Judge:
    """Takes events in any order, but for the returns, which one trainer makes at a time."""

    def __init__(self):
        self.counts = collections.Counter()
        self._returns = collections.defaultdict(list)  # by tag: those that did not name it as a straggler
        self._last = {}  # the request that began last, for each replica and version. A refusal has no version.
        self._synced_at = collections.defaultdict(lambda: math.inf)
        self._carried, self._reuses = {}, []

    def add(self, event):
        for tag in event.tags:
            if event.kind == "return":
                self._returns[tag].append(event)
            else:
                self.counts["refusals before a first sync"] += event.kind == "refusal"
                self.counts["answers held to a returned publish"] += self._promised(tag, event.time) != START
                last = self._last.setdefault((tag, event.version), event)
                self._last[tag, event.version] = max(last, event, key=_time)
            if event.version not in (None, START):
                self._synced_at[tag] = min(self._synced_at[tag], event.noted)

        is_chosen = event.label is not None and event.label > 0
        if is_chosen and self._carried.setdefault(event.label, event.version) != event.version:
            self._reuses.append(event)

    def _promised(self, tag, time):
        earlier = bisect.bisect(self._returns[tag], time, key=_time)
        return self._returns[tag][earlier - 1].version if earlier else START

    def breaches(self):
        """The first of each rule by each party."""
        found = {}
        for (tag, version), event in self._last.items():
            if version is None and event.time > self._synced_at[tag]:
                found.setdefault(f"failed request on {event.who}", f"{tag} had synced, but refused as if it had not")
            if version is not None and version < (promised := self._promised(tag, event.time)):
                details = f"{tag} answered from {version}, after the publish of {promised} had returned"
                found.setdefault(f"stale answer on {event.who}", details)
        for event in self._reuses:
            details = f"{self._carried[event.label]} and {event.version} are both {event.label}"
            found.setdefault(f"reused label on {event.who}", details)
        return [f"{what}: {details}" for what, details in found.items()]

    def figures(self):
        """How much the rules had to judge."""
        jobs = {version.job for version in self._carried.values()}
        labels = {"labels that ckptsync chose": len(self._carried), "jobs with such labels": len(jobs)}
        return self.counts + collections.Counter(labels)


def _time(event):
    return event.time
