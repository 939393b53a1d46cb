"""The process that listens on the user's address: it settles the terms of each call, and submits the version."""

import itertools
import secrets
import time
from collections.abc import Collection
from concurrent.futures import Future

from ckptsync.errors import DeadlineError, InputError
from ckptsync.publish.call import Call, Request, Terms, refuse_deadlock, too_few
from ckptsync.publish.catalog import Catalog
from ckptsync.publish.entry import Entry
from ckptsync.publish.history import History
from ckptsync.publish.hub import STUCK, STUCK_S, Connected, Hub
from ckptsync.publish.labels import Labels
from ckptsync.publish.omissions import Omissions
from ckptsync.publish.snapshot import Snapshot
from ckptsync.publish.update import Offer, Report, Update
from ckptsync.wire.digests import digest


class Lead:
    def __init__(self, hub: Hub, address: str) -> None:
        self._hub, self._address = hub, address
        self._serials = itertools.count(secrets.randbits(31))  # unlike those of ranks left over from an earlier job
        self._catalog, self._labels, self._stamp = Catalog(()), Labels(), 0
        self._open: dict[Future[Report], Update] = {}
        self._lost: str | None = None

    def lose_rank(self, reason: str) -> None:
        """From any thread. Versions that other ranks have a share in then fail."""
        self._lost = reason

    def wait_for(self, replicas: int, timeout: float) -> dict[str, Connected]:
        self._wait_for(replicas, time.monotonic(), timeout)
        return self._hub.roster

    def _wait_for(self, replicas: int, started: float, timeout: float) -> None:
        hub = self._hub
        hub.call_roll(started + timeout)
        if len(hub.roster) < replicas:
            refuse_deadlock(self._address)
        if not hub.until(lambda: len(hub.roster) >= replicas, started + timeout):
            error = too_few(len(hub.roster), replicas, self._address, timeout, hub.hints())
            hub.miss_the_absent()
            raise error

    def open_call(self, request: Request) -> Call:
        hub = self._hub
        if request.partial and self._open:  # it must not build on a version that may yet be refused
            refuse_deadlock(self._address)
            self._wait_for_pending(request)
        time.sleep(max(min(hub.met_all_at, request.started + request.timeout / 2) - time.monotonic(), 0))
        # The replicas decide the format, so one must be there first.
        self._wait_for(1 if request.min_replicas is None else request.min_replicas, request.started, request.timeout)
        with hub.lock:
            roster, expected, previous, in_use = hub.roster, hub.expected, hub.head, hub.in_use
        labels = [replica.version for replica in roster.values() if replica.version is not None]
        version = request.version
        if version is None:
            version = self._labels.next([previous.update.version] if previous else labels, hub.highest_label)
        state = f"still serve {', '.join(sorted(set(map(repr, labels))))}" if labels else "are unchanged"
        unsent = f"Version {version!r} was not sent; replicas {state}."
        terms = Terms(next(self._serials), version, previous.update.serial if previous else None, in_use, unsent)
        self._stamp = stamp = max(time.time_ns(), self._stamp + 1, *(r.stamp + 1 for r in roster.values()))

        # With no worker connected, it is made for those of the previous version, which may be restarting.
        before = previous.snapshot.catalog.layouts if previous else {}
        layouts = {needs.key: needs for needs in expected} or before
        if request.partial and previous and not layouts.keys() <= before.keys():
            raise InputError(
                "A replica with a new layout or format has joined, and lacks the version that this partial "
                f"update builds on. Publish the whole model once. {unsent}"
            )
        if layouts.keys() != self._catalog.layouts.keys():
            self._catalog = Catalog(layouts.values())
        omissions = _omissions(previous, request.partial, roster.values())
        base = _with_scales(previous.snapshot if previous else None, self._catalog, omissions, roster.values())

        def submit(snapshot: Snapshot, senders: tuple[str, ...]) -> Future[Report]:
            update = Update(
                serial=terms.serial,
                version=version,
                stamp=stamp,
                encoding=request.encoding,
                started=request.started,
                timeout=request.timeout,
                stall_s=None if request.wait else time.monotonic() - request.started,
                min_replicas=request.min_replicas,
                encoded=snapshot.done,
                lost=lambda: self._lost if senders else None,
            )
            self._labels.use(version, snapshot.done)
            update.future.add_done_callback(lambda done: self._open.pop(done, None))
            try:
                self._open[update.future] = update
                hub.submit(Offer(update, snapshot, senders, omissions))
            except BaseException:
                self._open.pop(update.future, None)
                raise
            return update.future

        return Call(terms, self._catalog, base, submit, workers=[replica.workers for replica in roster.values()])

    def _wait_for_pending(self, request: Request) -> None:
        for update in list(self._open.values()):
            if not update.future.wait(request.started + request.timeout - time.monotonic()):
                raise DeadlineError(
                    f"This partial update builds on version {update.version!r}, which was still pending after "
                    f"{request.timeout:g} s. Nothing was sent. Wait for that version's future, or raise timeout."
                )

    def wait(self, future: Future[Report]) -> None:
        """The hub's thread keeps an update's deadline. This is in case that thread is stuck."""
        if update := self._open.get(future):
            update.encoded.wait()  # this process's own work
            if not update.future.wait(max(update.started + update.timeout - time.monotonic(), 0) + STUCK_S):
                raise DeadlineError(f"Version {update.version!r} was not confirmed. {STUCK}")

    def finish(self) -> None:
        for future in list(self._open):
            self.wait(future)


def _omissions(previous: Offer | None, partial: bool, roster: Collection[Connected]) -> Omissions:
    if previous is None:
        return Omissions(has_weights=not partial, stamp=max((replica.stamp for replica in roster), default=0))
    snapshot = previous.snapshot
    return previous.omissions.followed_by(partial, snapshot.given, snapshot.catalog.wanted)


def _with_scales(
    previous: Snapshot | None, catalog: Catalog, omissions: Omissions, roster: Collection[Connected]
) -> Snapshot | None:
    """What the next version builds on: the one before, and the scales that only replicas have."""
    if previous and previous.catalog is catalog:
        return previous
    known = previous.catalog.wanted if previous else {}
    omissions.learn(
        (replica.stamp, piece, data)
        for replica in roster
        for scales in replica.scales
        for piece, data in scales.items()
        if piece.name not in known
    )
    base = Snapshot(previous.catalog if previous else Catalog(()), previous.history if previous else History())
    if previous:
        base.division, base.entries = dict(previous.division), dict(previous.entries)
        base.unfit = previous.unfit
    for name, _, _ in omissions.learned:
        for piece in catalog.wanted.get(name, ()):
            if piece not in base.division and (data := omissions.scale(piece)) is not None:
                base.division[piece], base.entries[piece] = (piece,), Entry(data, digest(data))
    return base
