"""Bringing an engine to a stored version: its workers load that, and the agent then commits it."""

import secrets
import time
from dataclasses import dataclass

from ckptsync import limits
from ckptsync.errors import describe, printable
from ckptsync.replica.agent import Agent, errors_in
from ckptsync.replica.connection import IDLE_S
from ckptsync.replica.reporter import Reporter
from ckptsync.replica.store_receiver import DISPLACED
from ckptsync.store.chain import Record
from ckptsync.transport.messages import Commit, Failed, Timings

SOONEST_S, LATEST_S = 0.002, 0.25  # between two questions to the workers, each of which costs the engine a moment
FIRST_RETRY_S, LAST_RETRY_S = 0.25, 60.0
# Failures in a row, after which a cause is not taken for a passing one. A mounted store may show an object late.
STUCK, STUCK_AT_DAMAGE = 3, 5


@dataclass
class _Attempt:
    id: int
    record: Record
    started: float
    batches: int = 0


def reportable(text: str) -> str:
    return printable(text)[: limits.TEXT.most]


class Catchup:
    """Takes an engine to stored versions, step by step. It runs on the agent's thread, and never waits for a store."""

    def __init__(self, agent: Agent, reporter: Reporter | None = None) -> None:
        self._agent, self._reporter = agent, reporter
        self._attempt: _Attempt | None = None
        self.served: Record | None = None  # the last that it committed
        self.failures = 0  # since then
        self.commits = 0
        self.batches = 0  # that the workers have ever taken from the store
        self._failed: Record | None = None
        self._tries, self._failed_at = 0, 0.0  # at that version
        self._problem: str | None = None

    @property
    def is_busy(self) -> bool:
        return self._attempt is not None

    def give_up(self) -> None:
        self._attempt = None

    def note_problem(self, problem: str | None) -> None:
        """Logs and reports a problem with the store, unless it is the same as the last."""
        if problem and problem != self._problem:
            self._agent.standing.fail(problem)
            if self._reporter:
                self._reporter.tell(error=reportable(problem))
        self._problem = problem

    def advance(self, wanted: Record | None) -> float:
        """Takes a step towards that version, or ends the one under way. Returns how soon to take the next step."""
        now, attempt = time.monotonic(), self._attempt
        if attempt is None:
            if wanted is None:
                return IDLE_S
            if (rest_s := self._retry_at(wanted) - now) > 0:
                return min(rest_s, IDLE_S)
        try:
            if attempt:
                votes = self._agent.engine.step("progress", attempt.id)
            else:
                assert wanted
                attempt = self._attempt = _Attempt(secrets.randbits(62), wanted, now)
                self._show("receiving")
                votes = self._agent.engine.step("load", attempt.id, wanted.manifest.number, wanted.sha)
        except Exception as error:
            return self._refuse(f"The engine failed: {describe(error)}")
        if any(vote["error"] == DISPLACED for vote in votes):  # a publisher is back, as the agent is about to hear
            self.give_up()
            return FIRST_RETRY_S
        if reason := errors_in(votes):
            return self._refuse(reason, any(vote["damaged"] for vote in votes))
        batches = sum(vote["batches"] for vote in votes)
        self.batches, attempt.batches = self.batches + batches - attempt.batches, batches
        if not all(vote["loaded"] for vote in votes):
            return min(max((now - attempt.started) / 16, SOONEST_S), LATEST_S)
        return self._commit(attempt)

    def _retry_at(self, wanted: Record) -> float:
        """When to try next. The wait doubles with each failure, unless there is another version to try."""
        if self._failed is None:
            return 0.0
        doublings = min(self._tries - 1, 16) if wanted == self._failed else 0
        return self._failed_at + min(FIRST_RETRY_S * (1 << doublings), LAST_RETRY_S)

    def _show(self, state: str) -> None:
        if self._reporter:
            self._reporter.note(state=state)

    def _commit(self, attempt: _Attempt) -> float:
        manifest = attempt.record.manifest
        self._show("committing")
        outcome = self._agent.commit(Commit(attempt.id, manifest.label, manifest.stamp), is_stored=True)
        if isinstance(outcome, Failed):
            return self._count_failure(outcome.reason)
        self._attempt, self.served, self._failed, self.failures = None, attempt.record, None, 0
        self.commits += 1
        if self._reporter:
            reloaded = outcome.reloaded and reportable(outcome.reloaded)
            self._reporter.tell(
                state="idle",
                version=manifest.label,
                number=manifest.number,
                stamp=manifest.stamp,
                last=Timings(outcome.pause_s, outcome.write_s, time.monotonic() - attempt.started, reloaded),
                stale=outcome.stale,
                served_at=time.time(),
                stuck_at=0,
            )
        return 0.0

    def _refuse(self, reason: str, is_damage: bool = False) -> float:
        assert self._attempt
        label = self._attempt.record.manifest.label
        self._agent.refuse(Failed(0, reason), f"Version {label!r} was not loaded. {reason}")
        return self._count_failure(reason, is_damage)

    def _count_failure(self, reason: str, is_damage: bool = False) -> float:
        assert self._attempt
        record, self._attempt = self._attempt.record, None
        self._tries = self._tries + 1 if record == self._failed else 1
        self._failed, self._failed_at, self.failures = record, time.monotonic(), self.failures + 1
        if reporter := self._reporter:
            manifest, is_stuck = record.manifest, self._tries >= (STUCK_AT_DAMAGE if is_damage else STUCK)
            reporter.tell(
                state="idle",
                version=self._agent.version,
                stamp=self._agent.stamp,
                error=reportable(f"Version {manifest.label!r}: {reason}"),
                stuck_at=manifest.stamp if is_stuck else 0,
            )
            if is_damage and self.failures >= STUCK_AT_DAMAGE and not reporter.report.pinned:
                reporter.complain(manifest.stamp)
        return 0.0
