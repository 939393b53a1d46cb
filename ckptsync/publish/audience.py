"""The replicas that follow a store, as far as the trainer can tell from their reports."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ckptsync.errors import DeadlineError, ReplicaError, StoreError, SyncError, printable
from ckptsync.handoff import Promise, in_background
from ckptsync.publish.members import last_served, still_serves
from ckptsync.publish.request import QUIET_S, Request, refuse_deadlock, say_waiting, too_few
from ckptsync.publish.update import Report, Update
from ckptsync.store.chain import Chain, Record
from ckptsync.store.reports import LOST, ReplicaReport, Reports, status_of
from ckptsync.transport.messages import Status

FOLDER_POLL_S, BUCKET_POLL_S = 0.02, 0.2
ANSWER_S = 2.0  # by which a store that hangs may hold up a scrape, or a wait beyond its deadline
HINT = "Check that they run, with this address and the same token, and that they may write there."

log = logging.getLogger("ckptsync")


class _Seen(NamedTuple):
    """The replicas that are not pinned, as of the last look at the store that had an answer."""

    alive: list[ReplicaReport]
    lost: list[ReplicaReport]
    problem: str | None  # with the looks since then


class Audience:
    """Waits for the replicas of a store. Any thread may call it.

    All waiting threads share one look at the store, and a store that hangs holds none of them far past its deadline.
    """

    def __init__(self, chain: Chain, newest: Callable[[], Record | None], check: Callable[[], None]) -> None:
        """`check` raises once the publisher has closed."""
        self._address, self._newest, self._check = chain.address, newest, check
        self._reports = Reports(chain, tidies=True)
        self._poll_s = FOLDER_POLL_S if chain.bucket.folder else BUCKET_POLL_S
        self._turn = threading.Lock()
        self._looking: Promise[list[ReplicaReport]] | None = None
        self._look_at = 0.0
        self.failures = 0  # versions that were stored, and that too few replicas took

    def _read(self) -> list[ReplicaReport]:
        try:
            return self._reports.all()
        finally:
            self._look_at = time.monotonic() + self._poll_s  # from its end, so that a slow answer is still used

    def _look(self, patience_s: float) -> list[ReplicaReport]:
        with self._turn:
            if self._looking is None or (self._looking.done() and time.monotonic() >= self._look_at):
                self._looking = in_background(self._read, "ckptsync-audience")
            looking = self._looking
        if not looking.wait(patience_s):
            raise StoreError(f"{self._address} has not answered in {patience_s:g} s.")
        return looking.result()

    def status(self) -> Status:
        return status_of(self._look(ANSWER_S), self._newest())

    def _watch(self, is_enough: Callable[[list[ReplicaReport]], bool], deadline: float) -> _Seen:
        """Reads the reports until they are enough or the deadline has passed, even if the store fails meanwhile."""
        seen = _Seen([], [], None)
        while True:
            self._check()
            try:
                reports = [report for report in self._look(ANSWER_S) if not report.pinned]
            except StoreError as error:
                seen = seen._replace(problem=f"The replicas' reports cannot be read. {error}")
            else:
                seen = _Seen([r for r in reports if r.state != LOST], [r for r in reports if r.state == LOST], None)
                if is_enough(seen.alive):
                    return seen
            if time.monotonic() >= deadline:
                return seen
            time.sleep(self._poll_s)

    def wait_for(self, replicas: int, timeout: float, started: float) -> None:
        def is_enough(alive: list[ReplicaReport]) -> bool:
            if len(alive) < replicas:
                refuse_deadlock(self._address)
            return len(alive) >= replicas

        if not replicas:
            return
        seen = self._watch(is_enough, started + min(timeout, QUIET_S))
        if len(seen.alive) < replicas and timeout > QUIET_S:
            say_waiting(len(seen.alive), replicas, self._address, timeout)
            seen = self._watch(is_enough, started + timeout)
        if len(seen.alive) < replicas:
            raise too_few(len(seen.alive), replicas, self._address, timeout, [seen.problem or HINT])

    def served(self, update: Update, request: Request) -> Promise[Report]:
        """The update's report, once `min_replicas` serve it."""

        def report() -> Report:
            stored = update.future.result()
            try:
                return self._await(stored, update, request)
            except SyncError as error:
                self.failures += 1
                if not request.wait:  # nobody may ever look at the future
                    log.error("%s", error)
                raise

        return in_background(report, "ckptsync-audience")

    def _serves(self, report: ReplicaReport, stamp: int) -> bool:
        """Whether a replica serves that version or a later one.

        A stamp beyond the newest does not count: it comes from a store that was at this address before.
        """
        newest = self._newest()
        return newest is not None and stamp <= report.stamp <= newest.manifest.stamp

    def _await(self, report: Report, update: Update, request: Request) -> Report:
        stamp, least = update.stamp, request.least_replicas

        def is_decided(alive: list[ReplicaReport]) -> bool:
            behind = [own for own in alive if not self._serves(own, stamp)]
            is_hopeless = len(alive) >= least and all(own.stuck_at >= stamp for own in behind)
            return len(alive) - len(behind) >= least or is_hopeless

        seen = self._watch(is_decided, update.deadline)
        serving = [own for own in seen.alive if self._serves(own, stamp)]
        behind = {printable(own.name): _why_behind(own) for own in seen.alive + seen.lost if own not in serving}
        if len(serving) < least:
            causes = [f"Replica {name}: {why}" for name, why in behind.items()]
            if seen.problem or len(seen.alive) < least:
                causes.append(seen.problem or HINT)
            count = f"Version {update.version!r} is stored, but {len(serving)} of {least} replica(s) serve it"
            if is_decided(seen.alive):
                raise ReplicaError(f"{count}. " + "\n".join(causes))
            raise DeadlineError(f"{count} after {request.timeout:g} s. " + "\n".join(causes))
        commits, total_s = [own.last for own in serving if own.last], time.monotonic() - request.started
        reloaded = next((printable(last.reloaded) for last in commits if last.reloaded), None)
        return replace(
            report,
            stall_s=total_s if request.wait else report.stall_s,
            pause_s=max((last.pause_s for last in commits), default=0.0),
            total_s=total_s,
            replicas=len(serving),
            stale=tuple(sorted({printable(part) for own in serving for part in own.stale})),
            write_s=max((last.write_s for last in commits), default=0.0),
            commit="reload" if reloaded else "patch",
            commit_reason=reloaded,
            stragglers=behind,
        )


def _why_behind(report: ReplicaReport) -> str:
    if report.state == LOST:
        return f"It vanished without a goodbye. {last_served(report.version)}"
    still = still_serves(report.version)
    if report.stuck_at:
        return printable(f"{report.error} {still}")
    return printable(f"{still} Its last error was: {report.error}" if report.error else still)
