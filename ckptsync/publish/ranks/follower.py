"""A rank that does not lead: it takes the lead's terms, sends its share, and waits for the lead's verdict."""

import time
from concurrent.futures import Future
from dataclasses import replace
from typing import cast

from ckptsync.handoff import Promise, in_background
from ckptsync.publish.call import Call, Request, Terms, refuse_deadlock, too_few
from ckptsync.publish.catalog import Catalog
from ckptsync.publish.hub import Hub
from ckptsync.publish.ranks.team import Team
from ckptsync.publish.snapshot import Snapshot
from ckptsync.publish.update import Report


class Follower:
    def __init__(self, hub: Hub, team: Team) -> None:
        self._hub, self._team = hub, team
        self._open: set[Promise[Report]] = set()

    def wait_for(self, replicas: int, timeout: float) -> None:
        self._hub.check_running()
        if self._team.count_replicas() < replicas:
            refuse_deadlock(self._team.address)
        if not self._team.wait_on_lead(lambda: self._team.count_replicas() >= replicas, time.monotonic() + timeout):
            raise too_few(self._team.count_replicas(), replicas, self._team.address, timeout)

    def join_call(self, request: Request, terms: Terms, catalog: Catalog) -> Call:
        sender = self._hub.sender
        sender.keep_only(terms.in_use)

        def submit(snapshot: Snapshot, senders: tuple[str, ...]) -> Future[Report]:
            read = self._team.verdict_reader(stopped=lambda: self._hub.ended is not None)
            stall_s = time.monotonic() - request.started

            def report() -> Report:
                try:
                    theirs = read()
                finally:
                    sender.close(terms.serial)
                return replace(theirs, stall_s=time.monotonic() - request.started if request.wait else stall_s)

            self._open.add(future := in_background(report, "ckptsync-verdict"))
            future.add_done_callback(self._open.discard)
            return future

        # It has no share of a version that the lead published alone.
        return Call(terms, catalog, None if terms.previous is None else sender.snapshots.get(terms.previous), submit)

    def wait(self, future: Future[Report]) -> None:
        cast(Promise[Report], future).wait()  # whose thread has the deadline

    def finish(self) -> None:
        for future in list(self._open):
            future.wait()
