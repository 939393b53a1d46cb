"""What the replicas that follow a store say of themselves there."""

import contextlib
import logging
import re
import time
from typing import Annotated, NamedTuple

import msgspec

from ckptsync import limits
from ckptsync.errors import SyncError, printable
from ckptsync.processes import has_ended
from ckptsync.store.bucket import Listed
from ckptsync.store.chain import Chain, Record, sha_of
from ckptsync.store.documents import REPLICAS
from ckptsync.transport.messages import Check, Count, Label, Name, Number, ReplicaStatus, Status, Timings

BEAT_S = 10.0  # the longest between two reports
LOST_S = 60.0
FORGOTTEN_S = 3600.0
LOST = "lost"
TICKET, COMPLAINT = f"{REPLICAS}/verify.json", f"{REPLICAS}/damage.json"

_REPORT = re.compile(rf"{REPLICAS}/[0-9a-f]{{32}}\.json")

log = logging.getLogger("ckptsync")


class Ticket(msgspec.Struct, frozen=True):
    """Asks every replica to check its live bytes."""

    number: Number


class Complaint(msgspec.Struct, frozen=True):
    """Tells the writer that a replica cannot read a version, so that it writes an anchor."""

    stamp: Number


class ReplicaReport(msgspec.Struct, frozen=True, kw_only=True):
    name: Name
    place: Name = ""  # the same for a server that is started again
    process: Name
    workers: Count
    pinned: bool
    state: Name = "idle"
    version: Label | None = None
    number: Number = 0  # of the version that it serves
    stamp: Number = 0
    last: Timings | None = None
    stale: Annotated[tuple[Name, ...], limits.NOTES.length] = ()
    served_at: float = 0.0
    error: Annotated[str, limits.TEXT.length] | None = None
    stuck_at: Number = 0  # the stamp of a version that it keeps failing at
    ticket: Number = 0
    check: Check | None = None


def path_of(name: str) -> str:
    return f"{REPLICAS}/{sha_of(name.encode())[:32]}.json"


def last_complaint(chain: Chain) -> int:
    complaint = chain.read(COMPLAINT, Complaint)
    return complaint.stamp if complaint else -1


class Asked(NamedTuple):
    """A check, and how things stood when it was asked for."""

    ticket: int
    newest: Record | None
    replicas: frozenset[str]  # one that joins later does not hear of it


class Reports:
    """Reads the replicas' reports, each only once while it is unchanged. One thread calls it at a time."""

    def __init__(self, chain: Chain, tidies: bool = False) -> None:
        """With `tidies`, it deletes reports that have long been forgotten."""
        self._chain, self._tidies = chain, tidies
        self._read: dict[Listed, ReplicaReport] = {}
        self._seen: dict[str, tuple[str, float]] = {}  # by path: its tag, and when that was written by this clock
        self._ignored: set[Listed] = set()

    def _report(self, listed: Listed) -> ReplicaReport | None:
        if listed in self._read:
            return self._read[listed]
        try:
            return self._chain.read(listed.path, ReplicaReport)
        except SyncError as error:
            if listed not in self._ignored:
                log.warning("Ignoring a replica's report. %s", error)
            return None

    def _ages(self, listing: list[Listed]) -> dict[Listed, float]:
        """The age of each report. The store's clock may differ from ours, so one seen to change counts as new."""
        now, before, self._seen = time.time(), self._seen, {}
        for listed in listing:
            tag, written_at = before.get(listed.path, (listed.tag, listed.written_at))
            self._seen[listed.path] = listed.tag, min(written_at, now) if tag == listed.tag else now
        return {listed: now - self._seen[listed.path][1] for listed in listing}

    def all(self) -> list[ReplicaReport]:
        """Every replica's report. A silent one is in the state "lost", until another replica has taken its place."""
        ages = self._ages([one for one in self._chain.bucket.listing(REPLICAS) if _REPORT.fullmatch(one.path)])
        recent = [listed for listed, age in ages.items() if age < FORGOTTEN_S]
        limits.REPLICAS.check(len(recent), "The fleet")
        unread = [listed for listed in recent if listed not in self._read]
        read = self._read | dict(zip(unread, self._chain.each(self._report, unread), strict=True))
        reports = {listed: read[listed] for listed in recent}
        self._read = {listed: report for listed, report in reports.items() if report}
        self._ignored = {*recent} - self._read.keys()
        if self._tidies:
            self._tidies = False
            with contextlib.suppress(SyncError):  # the trainer may not be allowed to delete
                self._chain.bucket.delete([listed.path for listed, age in ages.items() if age > 24 * FORGOTTEN_S])

        alive, lost = list[ReplicaReport](), list[ReplicaReport]()
        for listed, report in self._read.items():
            if ages[listed] > LOST_S or has_ended(report.process):
                lost.append(report)
            else:
                alive.append(report)
        taken = {report.place for report in alive if report.place}
        lost = [msgspec.structs.replace(report, state=LOST) for report in lost if report.place not in taken]
        return sorted(alive + lost, key=lambda report: report.name)

    def ask_for_check(self, newest: Record | None) -> Asked:
        replicas = frozenset(report.name for report in self.all())
        last = self._chain.read_if_intact(TICKET, Ticket)
        # A replica may skip to a later ticket, so their order must hold whatever the clocks say.
        ticket = max(time.time_ns(), (last.number + 1) % (1 << 63) if last else 0)
        self._chain.write(TICKET, Ticket(ticket))
        return Asked(ticket, newest, replicas)


def status_of(reports: list[ReplicaReport], newest: Record | None, asked: Asked | None = None) -> Status:
    return Status(0, newest.manifest.label if newest else None, [_describe(own, newest, asked) for own in reports])


def _describe(report: ReplicaReport, newest: Record | None, asked: Asked | None) -> ReplicaStatus:
    lag = 0
    if newest and report.stamp != newest.manifest.stamp:
        least = 1 if report.stamp < newest.manifest.stamp else 0  # the store may have been begun again
        lag = max(newest.manifest.number - (-1 if report.version is None else report.number), least)
    is_checking = asked is not None and report.name in asked.replicas and report.ticket < asked.ticket
    return ReplicaStatus(
        name=printable(report.name),
        state="pinned" if report.pinned and report.state == "idle" else printable(report.state),
        workers=report.workers,
        version=report.version,
        lag=lag,
        last=report.last,
        age_s=max(time.time() - report.served_at, 0) if report.last else None,
        error=report.error,
        checking=is_checking and report.state != LOST,
        check=_outcome(report, asked) if asked and report.ticket >= asked.ticket else None,
    )


def _outcome(report: ReplicaReport, asked: Asked) -> Check | None:
    check, newest = report.check, asked.newest
    if check is None or check.problem:
        return check
    if report.pinned and check.version is None:
        return Check(None, "It does not have its pinned version yet.")
    if newest and not report.pinned and (check.version is None or report.stamp < newest.manifest.stamp):
        return Check(check.version, f"It does not serve the newest version, {newest.manifest.label!r}.")
    return check
