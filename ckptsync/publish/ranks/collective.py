"""One call of `publish` on every rank. They meet three times, and any rank's failure is raised on all."""

from concurrent.futures import Future
from typing import NamedTuple

import msgspec

from ckptsync.errors import InputError
from ckptsync.publish.catalog import Catalog
from ckptsync.publish.encode import Encoder
from ckptsync.publish.history import History
from ckptsync.publish.hub import Hub
from ckptsync.publish.ranks.share import Checksums, Share
from ckptsync.publish.ranks.team import Team
from ckptsync.publish.resident import Residents
from ckptsync.publish.roles import Call, Follower, Lead, Request, Terms
from ckptsync.publish.snapshot import Snapshot
from ckptsync.publish.sources import Stream, shards
from ckptsync.publish.update import Report
from ckptsync.wire.slices import Needs


class _Opening(NamedTuple):
    arguments: str
    address: str
    terms: Terms | None  # from the lead
    layouts: bytes


class Collective:
    def __init__(self, team: Team, role: Lead | Follower, hub: Hub, residents: Residents) -> None:
        self._team, self._role, self._hub, self._residents = team, role, hub, residents
        self._share, self._history = Share(team), History()
        self._catalog, self._layouts = Catalog(()), b""
        self._senders: tuple[str, ...] = ()

    def open_call(self, request: Request) -> Call:
        team, role = self._team, self._role
        self._hub.check_running()
        call = role.open_call(request) if isinstance(role, Lead) else None
        if call and (call.catalog is not self._catalog or not self._layouts):
            self._catalog = call.catalog
            self._layouts = team.share("layouts", msgspec.msgpack.encode(list(call.catalog.layouts.values())))
        arguments = f"version={request.version!r}, partial={request.partial}, encoding={request.encoding!r}"
        own = _Opening(arguments, team.listener.address, call.terms if call else None, self._layouts)
        openings = team.gather("opening", own, _Opening)

        for rank, opening in enumerate(openings):
            if opening.arguments != openings[0].arguments:
                raise InputError(
                    f"Rank 0 publishes with {openings[0].arguments}, but rank {rank} with {opening.arguments}. "
                    "Pass the same on every rank. Nothing was sent."
                )
        self._senders = tuple(opening.address for opening in openings if not opening.terms)
        if isinstance(role, Lead):
            assert call
            return call
        [(lead, terms, layouts)] = [(rank, o.terms, o.layouts) for rank, o in enumerate(openings) if o.terms]
        if layouts != self._layouts:
            self._catalog = Catalog(msgspec.msgpack.decode(team.fetch("layouts", lead, layouts), type=list[Needs]))
            self._layouts = layouts
        return role.join_call(request, terms, self._catalog)

    def take_snapshot(self, source: Stream, call: Call, request: Request) -> Snapshot:
        catalog, history = call.catalog, self._history
        history.begin()
        encoder = Encoder(catalog, request.encoding != "bf16", residents=self._residents, keep=history.keep)
        plan, checksums = self._share.encode(shards(source, catalog), encoder, catalog, request.partial)
        ready, pending = encoder.finish()
        own = {part for parts in plan.division.values() for part in parts}  # without copies that other ranks send
        snapshot = Snapshot(
            catalog, dict(plan.division), {p: e for p, e in ready.items() if p in own}, pending, history
        )
        if call.previous:
            snapshot.build_on(call.previous, plan.names, request.partial)
        history.keep_only(own | snapshot.ready.keys())
        if isinstance(self._role, Follower):  # workers may come for it as soon as the lead knows that all are done
            self._hub.sender.add(call.terms.serial, snapshot)
        self._share.compare(self._team.gather("encoded", checksums, Checksums))
        return snapshot

    def submit(self, call: Call, snapshot: Snapshot) -> Future[Report]:
        team, number = self._team, self._team.call
        if not team.leads:
            return call.submit(snapshot, self._senders)
        try:
            future = call.submit(snapshot, self._senders)
        except Exception as error:
            team.tell_verdict(number, error)
            raise
        future.add_done_callback(lambda done: team.tell_verdict(number, done.exception() or done.result()))
        return future
