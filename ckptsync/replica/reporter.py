"""An agent's thread that leaves its report in a store, and hears there of a wish for a check."""

import logging
import time
from collections.abc import Callable
from typing import Any

import msgspec

from ckptsync.errors import SyncError
from ckptsync.handoff import Promise, Ticker
from ckptsync.store import reports
from ckptsync.store.chain import Chain
from ckptsync.store.reports import Complaint, ReplicaReport, Ticket

TICKET_S = 2.0  # between looks for a ticket
RETRY_S = 1.0
STOP_S = 2.0

log = logging.getLogger("ckptsync")


class Reporter:
    """Keeps a replica's report in the store up to date. A replica that may not write there goes on without one."""

    def __init__(self, chain: Chain, report: ReplicaReport, wake: Callable[[], None]) -> None:
        """`wake` is called when there is a new ticket."""
        self._chain, self._wake = chain, wake
        self.report, self._path = report, reports.path_of(report.name)
        self.ticket = 0  # of the last check that was asked for
        self._old_ticket: int | None = None
        self._has_store = self._has_failed = False
        self._written: ReplicaReport | None = None
        self._complaint: int | None = None
        self._left: Promise[None] | None = None
        self._beat_at = self._ticket_at = self._retry_at = 0.0
        self._ticker = Ticker(self._tick, "ckptsync-reporter")

    def allow(self, has_store: bool) -> None:
        """Says whether the store exists. Until then nothing is written, or a report would create the store's folder."""
        if has_store != self._has_store:
            self._has_store, self._beat_at = has_store, 0.0
            self._ticker.wake()

    def note(self, **fields: Any) -> None:
        """Changes the report without writing it at once, for what is not worth a request unless it lasts."""
        self.report = msgspec.structs.replace(self.report, **fields)

    def tell(self, **fields: Any) -> None:
        """Changes the report, and has it written."""
        before = self.report
        self.note(**fields)
        if self.report != before:
            self._ticker.wake()

    def complain(self, stamp: int) -> None:
        self._complaint = stamp
        self._ticker.wake()

    def stop(self, orderly: bool) -> None:
        """Ends the thread. If `orderly`, that first deletes the report, so that no late write can bring it back."""
        if orderly:
            self._left = Promise()
            self._ticker.wake()
        is_hung = self._left is not None and not self._left.wait(STOP_S)
        self._ticker.stop(0 if is_hung else STOP_S)

    def _tick(self) -> float:
        if self._has_store and not self._left and time.monotonic() >= self._retry_at:
            try:
                self._exchange()
            except SyncError as error:
                if not self._has_failed:
                    log.info("This replica follows the store, but the trainer may not know of it. %s", error)
                self._has_failed = True
                self._retry_at = time.monotonic() + (RETRY_S if self._written else reports.BEAT_S)
        if self._left and not self._left.done():
            self._left.fulfil(lambda: self._chain.bucket.delete([self._path] if self._written else []))
        return TICKET_S

    def _exchange(self) -> None:
        if self._old_ticket is None:  # first, since whoever has seen the report may ask for a check at once
            self._read_ticket()
        report, now = self.report, time.monotonic()
        if report != self._written or now >= self._beat_at:
            self._chain.write(self._path, report)
            self._written, self._beat_at = report, now + reports.BEAT_S
        if stamp := self._complaint:
            self._chain.write(reports.COMPLAINT, Complaint(stamp))
            self._complaint = None
        if now >= self._ticket_at:
            self._read_ticket()

    def _read_ticket(self) -> None:
        ticket = self._chain.read_if_intact(reports.TICKET, Ticket)  # the next one replaces a damaged one
        if ticket and self._old_ticket not in (None, ticket.number):
            self.ticket = ticket.number
            self._wake()
        self._old_ticket = ticket.number if ticket else self._old_ticket or 0
        self._ticket_at = time.monotonic() + TICKET_S / 2
