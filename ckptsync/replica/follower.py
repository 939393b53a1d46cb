"""The agent of a replica whose address is a store: it serves the newest version there, or the pinned one."""

import time
from collections.abc import Callable

from ckptsync.handoff import Bell
from ckptsync.processes import this_process
from ckptsync.replica.agent import Agent
from ckptsync.replica.catchup import Catchup, reportable
from ckptsync.replica.reporter import Reporter
from ckptsync.replica.watcher import Sighting, Watcher
from ckptsync.store.chain import Chain, Record
from ckptsync.store.reports import ReplicaReport
from ckptsync.transport.messages import Check, Label


class Follower:
    """Loads and commits what the watcher finds, and keeps the replica's report. It runs on the agent's thread."""

    def __init__(self, agent: Agent, chain: Chain, pin: Label | None) -> None:
        self._agent, self._is_pinned, self._bell = agent, pin is not None, Bell()
        first = ReplicaReport(
            name=agent.name, place=agent.place, process=this_process(), workers=agent.workers, pinned=self._is_pinned
        )
        self._watcher, self._reporter = Watcher(chain, pin, self._bell.ring), Reporter(chain, first, self._bell.ring)
        self._catchup = Catchup(agent, self._reporter)
        self._heard: Sighting | None = None
        self._damaged_after: int | None = None  # how many commits there had been when a check last failed

    def follow(self, orderly: Callable[[], bool]) -> None:
        """Follows the store until the replica closes."""
        agent = self._agent
        agent.closing.wakers.add(self._bell.ring)
        try:
            while not agent.closing.is_set():
                self._bell.wait(self._step())
        finally:
            self._reporter.stop(orderly())
            self._watcher.stop()

    def _step(self) -> float:
        agent, reporter, catchup = self._agent, self._reporter, self._catchup
        agent.idle(time.monotonic())
        reporter.tell(version=agent.version, stamp=agent.stamp)
        if (sighting := self._watcher.sighting) and sighting != self._heard:
            self._hear(sighting)
        if (ticket := reporter.ticket) != reporter.report.ticket:
            self._check(ticket)
        self._watcher.has_settled = self._is_pinned and catchup.served is not None
        return catchup.advance(self._due())

    def _due(self) -> Record | None:
        served, wanted = self._catchup.served, self._heard.wanted if self._heard else None
        if self._is_pinned and served:
            wanted = served
        is_intact = self._agent.version is not None and self._catchup.commits != self._damaged_after
        return None if wanted == served and is_intact else wanted

    def _hear(self, sighting: Sighting) -> None:
        standing, last, self._heard = self._agent.standing, self._heard or Sighting(), sighting
        if sighting.is_reached and not last.is_reached:
            standing.connect()
        elif last.is_reached and not sighting.is_reached:
            standing.disconnect()
        if sighting.wanted:
            if sighting.wanted != last.wanted:
                standing.hear(sighting.wanted.manifest.label)
        elif sighting.is_reached and not self._is_pinned:
            if not sighting.problem:
                standing.hear(None)
            elif self._agent.version is None:
                standing.withhold(f"The store has versions, but none that it can read. {sighting.problem}")
        self._catchup.note_problem(sighting.problem)
        self._reporter.allow(sighting.is_reached)  # last, since a trainer that sees the report may send requests

    def _check(self, ticket: int) -> None:
        """Checks the live weights, and reports the outcome. Damage is repaired by loading the version again."""
        check = self._agent.check(ticket).check
        if check.problem:
            self._damaged_after = self._catchup.commits
            self._reporter.note(error=reportable(f"A check failed. {check.problem}"))
        self._reporter.tell(ticket=ticket, check=Check(check.version, check.problem and reportable(check.problem)))
