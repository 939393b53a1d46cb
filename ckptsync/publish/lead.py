"""The process that listens on the user's address: it settles the terms of each call, and submits the version."""

import itertools
import secrets
import threading
import time
from concurrent import futures
from concurrent.futures import Future

from ckptsync.errors import DeadlineError, InputError
from ckptsync.publish.call import Call, Request, Terms, refuse_deadlock, too_few
from ckptsync.publish.catalog import Catalog
from ckptsync.publish.fleet import Offer
from ckptsync.publish.hub import STUCK, STUCK_S, Connected, Hub
from ckptsync.publish.snapshot import Snapshot
from ckptsync.publish.update import Report, Update
from ckptsync.wire.messages import Version


class Lead:
    def __init__(self, hub: Hub, address: str) -> None:
        self._hub, self._address = hub, address
        self._serials = itertools.count(secrets.randbits(31))  # unlike those of ranks left over from an earlier job
        self._catalog = Catalog(())
        self._open: dict[Future[Report], Update] = {}

    def wait_for(self, replicas: int, timeout: float) -> dict[str, Connected]:
        hub = self._hub
        hub.call_roll()
        if len(hub.roster) < replicas:
            refuse_deadlock(self._address)
        with hub.changed:
            hub.changed.wait_for(lambda: hub.ended or len(hub.roster) >= replicas, min(timeout, threading.TIMEOUT_MAX))
            hub.check_running()
            if len(hub.roster) < replicas:
                raise too_few(len(hub.roster), replicas, self._address, timeout, hub.hints())
            return hub.roster

    def open_call(self, request: Request) -> Call:
        if request.partial and self._open:  # it must not build on a version that may yet be refused
            refuse_deadlock(self._address)
            self.finish()
        # The replicas decide the format, so one must be there first.
        roster = self.wait_for(1 if request.min_replicas is None else request.min_replicas, request.timeout)
        with self._hub.changed:
            previous, in_use = self._hub.head, self._hub.in_use
        version = _label(request.version, previous, roster)
        serving = sorted({repr(replica.version) for replica in roster.values() if replica.version is not None})
        state = f"still serve {', '.join(serving)}" if serving else "are unchanged"
        unsent = f"Version {version!r} was not sent; replicas {state}."
        terms = Terms(next(self._serials), version, previous.update.serial if previous else None, in_use, unsent)

        # With no worker connected, it is made for those of the previous version, which may be restarting.
        before = previous.snapshot.catalog.layouts if previous else {}
        layouts = {needs.key: needs for replica in roster.values() for needs in replica.workers} or before
        if request.partial and previous and not layouts.keys() <= before.keys():
            raise InputError(
                "A replica with a new layout or format has joined, and lacks the version that this partial "
                f"update builds on. Publish the whole model once. {unsent}"
            )
        if layouts.keys() != self._catalog.layouts.keys():
            self._catalog = Catalog(layouts.values())
        assumed = previous.assumed if previous else {}
        assumed = dict(assumed) if request.partial and assumed is not None else None

        def submit(snapshot: Snapshot, senders: tuple[str, ...]) -> Future[Report]:
            update = Update(
                serial=terms.serial,
                version=version,
                encoding=request.encoding,
                started=request.started,
                timeout=request.timeout,
                stall_s=None if request.wait else time.monotonic() - request.started,
                waiting=set(roster),
                min_replicas=request.min_replicas,
                encoded=snapshot.done,
            )
            self._hub.submit(Offer(update, snapshot, senders, assumed))
            self._open[update.future] = update
            update.future.add_done_callback(self._open.pop)
            return update.future

        return Call(terms, self._catalog, previous.snapshot if previous else None, submit)

    def wait(self, future: Future[Report]) -> None:
        """The hub's thread keeps an update's deadline. This is in case that thread is stuck."""
        if update := self._open.get(future):
            futures.wait([update.encoded])  # this process's own work
            left = max(update.started + update.timeout - time.monotonic(), 0) + STUCK_S
            if not futures.wait([future], min(left, threading.TIMEOUT_MAX)).done:
                raise DeadlineError(f"Version {update.version!r} was not confirmed. {STUCK}")

    def finish(self) -> None:
        for future in list(self._open):
            self.wait(future)


def _label(version: Version | None, previous: Offer | None, roster: dict[str, Connected]) -> Version:
    if version is not None:
        return version
    last = [previous.update.version] if previous else [r.version for r in roster.values() if r.version is not None]
    if any(isinstance(label, str) for label in last):
        raise InputError(f"Cannot count on from version {last[0]!r}. Pass version=.")
    return max(map(int, last), default=0) + 1
