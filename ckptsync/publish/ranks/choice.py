"""Whether a call of `publish` needs every rank. The source decides that, and no clock does.

A whole model is right whoever else has one. So a lead that has one waits for no rank that has yet to open its
Publisher, and such a rank is later told how each call went. From the first call that needs the other ranks, or that
finds one of them there, all publish together.
"""

import itertools
import logging
from collections.abc import Callable
from concurrent.futures import Future

from ckptsync.errors import InputError, SyncError
from ckptsync.publish.alone import Alone
from ckptsync.publish.call import Call, Request, Terms
from ckptsync.publish.catalog import Catalog
from ckptsync.publish.history import History
from ckptsync.publish.hub import Hub
from ckptsync.publish.lead import Lead
from ckptsync.publish.ranks.collective import Collective
from ckptsync.publish.ranks.follower import Follower
from ckptsync.publish.ranks.team import WHO, Team
from ckptsync.publish.snapshot import Snapshot
from ckptsync.publish.sources import Stream, shards
from ckptsync.publish.sources.calibration import Readings
from ckptsync.publish.sources.dtensors import is_dtensor
from ckptsync.publish.tools import Tools
from ckptsync.publish.update import Report
from ckptsync.wire.slices import Needs

log = logging.getLogger("ckptsync")


def _arguments(request: Request) -> str:
    return f"version={request.version!r}, partial={request.partial}, encoding={request.encoding!r}"


class _Ahead(Alone):
    """The lead's call, while no other rank is there."""

    def __init__(self, team: Team, lead: Lead, tools: Tools) -> None:
        super().__init__(lead, tools)
        self._team = team

    def open_call(self, request: Request, kv_readings: Readings) -> Call:
        call = super().open_call(request, kv_readings)
        self._team.go_ahead((_arguments(request), call.terms))
        return call

    def encode(
        self, source: Stream, call: Call, request: Request, snapshot: Snapshot, offer: Callable[[], object]
    ) -> Future[None] | None:
        try:
            return super().encode(source, call, request, snapshot, offer)
        except InputError as error:
            if source.stable or "source is missing" not in str(error):
                raise
            raise InputError(
                f"{error} If other ranks have the rest, pass group=torch.distributed.group.WORLD on each."
            ) from None

    def conclude(self, future: Future[Report]) -> None:
        team, number = self._team, self._team.call
        future.add_done_callback(lambda done: team.tell_verdict(number, done.exception() or done.result()))


class Onlooker:
    """Another rank's call, which the lead has made without it."""

    def __init__(self, follower: Follower, terms: Terms) -> None:
        self._follower, self._terms, self.history = follower, terms, History()

    def open_call(self, request: Request, kv_readings: Readings) -> Call:
        return self._follower.join_call(request, self._terms, Catalog(()))._replace(kv_readings=(kv_readings,))

    def encode(
        self, source: Stream, call: Call, request: Request, snapshot: Snapshot, offer: Callable[[], object]
    ) -> None:
        for _ in source.tensors:  # it may run collectives, in which the lead would wait for this rank
            pass

    def conclude(self, future: Future[Report]) -> None:
        pass


Way = Alone | Collective | Onlooker


class Choice:
    def __init__(self, team: Team, role: Lead | Follower, hub: Hub, tools: Tools) -> None:
        self._team, self._role, self._hub, self._tools = team, role, hub, tools
        self._collective = Collective(team, role, hub, tools)
        if isinstance(role, Lead):
            team.on_loss(role.lose_rank)
        self._was_whole = False  # once is enough: a later source that is not is refused like any lone publisher's

    def choose(self, request: Request, source: Stream) -> tuple[Way, Stream]:
        """Returns the source too, since it may have looked into it."""
        team, role = self._team, self._role
        self._hub.check_running()
        if team.is_together:
            return self._collective, source
        if isinstance(role, Follower):
            return self._follow(role, request), source
        if not team.has_company():
            reason, source = self._why_not_alone(role, request, source)
            if reason is None:
                return _Ahead(team, role, self._tools), source
            log.warning("Rank %d waits for the trainer's other ranks, because %s. %s", team.rank, reason, WHO)
        team.call_together()
        return self._collective, source

    def _follow(self, follower: Follower, request: Request) -> Way:
        if (note := self._team.await_lead(tuple[str, Terms])) is None:
            return self._collective
        arguments, terms = note
        if arguments != _arguments(request):
            raise InputError(
                f"The lead has published a whole model with {arguments}, but rank {self._team.rank} publishes with "
                f"{_arguments(request)}. Pass the same on every rank."
            )
        return Onlooker(follower, terms)

    def _why_not_alone(self, lead: Lead, request: Request, source: Stream) -> tuple[str | None, Stream]:
        if request.partial:
            return "they may have more of this partial update", source
        if source.sharded:
            return "the source is sharded", source
        if self._was_whole:
            return None, source
        if not source.stable:  # it can be read only once, so its first tensor has to speak for it
            first = list(itertools.islice(source.tensors, 1))
            source = source._replace(tensors=itertools.chain(first, source.tensors))
            if not first:
                return "the source is empty", source
            return "the source is sharded" if is_dtensor(first[0][1]) else None, source

        tensors = list(source.tensors)
        roster = lead.wait_for(1 if request.min_replicas is None else request.min_replicas, request.timeout)
        models = {frozenset(needs.key for needs in replica.workers): replica.workers for replica in roster.values()}
        gaps = [_gap(source._replace(tensors=iter(tensors)), workers) for workers in models.values()]
        self._was_whole = None in gaps
        reason = None if self._was_whole else next((gap for gap in gaps if gap), None)
        return reason, source._replace(tensors=iter(tensors))


def _gap(source: Stream, workers: list[Needs]) -> str | None:
    """What the source lacks of one replica's model. Empty if it is wrong in a way that no other rank can mend."""
    try:
        catalog = Catalog(workers)
        dtypes = {shard.name: shard.tensor.dtype for shard in shards(source, catalog)}
        converted = {name for name, dtype in dtypes.items() if catalog.converts(name, dtype)}
        names = catalog.covered_by(set(dtypes), converted)
    except SyncError:
        return ""
    try:
        catalog.check_complete(names)
    except InputError as error:
        return str(error).partition(". ")[0].replace("The", "the", 1)
    return None
