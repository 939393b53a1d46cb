"""One call of `publish` on every rank. They meet four times, and any rank's failure is raised on all."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import msgspec

from ckptsync.errors import InputError
from ckptsync.publish.call import Call, Request, Terms
from ckptsync.publish.catalog import Catalog, Group
from ckptsync.publish.encode import Encoder
from ckptsync.publish.entry import Entry
from ckptsync.publish.history import History
from ckptsync.publish.hub import Hub
from ckptsync.publish.lead import Lead
from ckptsync.publish.ranks.follower import Follower
from ckptsync.publish.ranks.share import Checksums, Share
from ckptsync.publish.ranks.team import Team
from ckptsync.publish.snapshot import Snapshot
from ckptsync.publish.sources import Stream, first_fit
from ckptsync.publish.sources.calibration import Readings
from ckptsync.publish.tools import Tools
from ckptsync.publish.update import Report
from ckptsync.wire.slices import Needs, Slice


class _Opening(NamedTuple):
    arguments: str
    address: str
    terms: Terms | None  # from the lead
    layouts: bytes
    replicas: list[Group]  # from the lead
    kv_readings: Readings


class Collective:
    def __init__(self, team: Team, role: Lead | Follower, hub: Hub, tools: Tools) -> None:
        self._team, self._role, self._hub, self._tools = team, role, hub, tools
        self._share, self.history = Share(team), History()
        self._catalog, self._layouts = Catalog(()), b""
        self._replicas: list[Group] = []

    def open_call(self, request: Request, kv_readings: Readings) -> Call:
        team, role = self._team, self._role
        self._hub.check_running()
        call = role.open_call(request) if isinstance(role, Lead) else None
        if call and (call.catalog is not self._catalog or not self._layouts):
            self._catalog = call.catalog
            self._layouts = team.share("layouts", msgspec.msgpack.encode(list(call.catalog.layouts.values())))
        arguments = f"version={request.version!r}, partial={request.partial}, encoding={request.encoding!r}"
        replicas = call.catalog.group(call.workers) if call else []
        terms = call.terms if call else None
        own = _Opening(arguments, team.listener.address, terms, self._layouts, replicas, kv_readings)
        openings = team.gather("opening", own, _Opening)
        self._replicas = [group for opening in openings for group in opening.replicas]

        for rank, opening in enumerate(openings):
            if opening.arguments != openings[0].arguments:
                raise InputError(
                    f"Rank 0 publishes with {openings[0].arguments}, but rank {rank} with {opening.arguments}. "
                    "Pass the same on every rank. Nothing was sent."
                )
        readings = tuple(opening.kv_readings for opening in openings)
        if isinstance(role, Lead):
            assert call
            senders = tuple(opening.address for opening in openings if not opening.terms)
            return call._replace(senders=senders, kv_readings=readings)
        [(lead, terms, layouts)] = [(rank, o.terms, o.layouts) for rank, o in enumerate(openings) if o.terms]
        if layouts != self._layouts:
            self._catalog = Catalog(msgspec.msgpack.decode(team.fetch("layouts", lead, layouts), type=list[Needs]))
            self._layouts = layouts
        return role.join_call(request, terms, self._catalog)._replace(kv_readings=readings)

    def encode(
        self, source: Stream, call: Call, request: Request, snapshot: Snapshot, offer: Callable[[], object]
    ) -> Future[None] | None:
        """Calls `offer` once workers may begin to fetch. Returns the work that is left."""
        team, history = self._team, self.history
        fit = first_fit(source, call.catalog, self._replicas, call.previous if request.partial else None)
        own: set[Slice] | None = None

        def keep(part: Slice, entry: Entry) -> Entry:
            return snapshot.add(part, history.keep(part, entry)) if own is None or part in own else entry

        history.begin()
        encoder = Encoder(fit, request.encoding != "bf16", self._tools, keep=keep)
        plan = self._share.plan(source, encoder, fit, request.partial)
        kept = snapshot.build_on(call.previous, plan.names, request.partial, fit.catalog)
        snapshot.divide(kept | plan.division, call.previous)
        own = {part for parts in snapshot.division.values() for part in parts}
        snapshot.drop_all_but(own)  # copies that were encoded before it was known that another rank sends them
        history.keep_only(own)
        if not team.leads:
            self._hub.sender.add(call.terms.serial, snapshot)
        team.gather("planned", None, type(None))
        if team.leads:
            offer()
        checksums = self._share.encode(encoder)
        encoder.check()
        outcomes = team.gather("encoded", (checksums, fit.unfit), tuple[Checksums, dict[bytes, str]])
        for _, unfit in outcomes:
            fit.take_over(unfit)
        self._share.compare([sums for sums, _ in outcomes])
        rest = encoder.finish()
        snapshot.unfit = fit.unfit
        return rest

    def conclude(self, future: Future[Report]) -> None:
        team, number = self._team, self._team.call
        if team.leads:
            future.add_done_callback(lambda done: team.tell_verdict(number, done.exception() or done.result()))
