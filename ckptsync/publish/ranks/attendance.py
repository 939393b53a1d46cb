"""Whether a call of `publish` needs every rank. The source decides that, and no clock does.

A whole model is right whoever else has one. So a lead that has one waits for no rank that has yet to open its
Publisher, and such a rank is later told how each call went. From the first call that needs the other ranks, or that
finds one of them there, all publish together.
"""

import itertools
import logging
from collections.abc import Callable

from ckptsync.errors import InputError, SyncError, listed
from ckptsync.publish.ranks.group import WHO, Ranks
from ckptsync.publish.request import Request
from ckptsync.source.catalog import Catalog
from ckptsync.source.read import Stream, is_sharded, shards
from ckptsync.weights.layout import Layout

AwaitLayouts = Callable[[Request], list[tuple[Layout, ...]]]  # waits for the replicas, and gives the layouts of each

log = logging.getLogger("ckptsync")


class Attendance:
    """Decides for each call whether the lead makes it alone."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._was_whole = False  # once is enough: a later source that is not is refused like any lone publisher's

    def require_all(self) -> None:
        """Has all ranks work together from this call on. Every rank calls it."""
        ranks = self._ranks
        if ranks.leads and not ranks.is_together:
            ranks.call_together()
        elif not ranks.is_together and ranks.await_lead() is not None:
            raise InputError(f"Rank {ranks.rank} calls match where the lead has published. Call it on every rank.")

    def is_left_out(self, request: Request, source: Stream) -> bool:
        """Whether the lead makes this call alone. Only the other ranks ask."""
        if self._ranks.is_together or (arguments := self._ranks.await_lead()) is None:
            return False
        if arguments != request.shared:
            raise InputError(
                f"The lead has published a whole model with {arguments}, but rank {self._ranks.rank} publishes with "
                f"{request.shared}. Pass the same on every rank."
            )
        for _ in source.tensors:  # it may run collectives, in which the lead would wait for this rank
            pass
        return True

    def may_go_alone(self, request: Request, source: Stream, crews: AwaitLayouts) -> tuple[bool, Stream]:
        """Whether the lead, which asks, makes this call alone. Returns the source too, since it may have read it."""
        ranks = self._ranks
        if ranks.is_together:
            return False, source
        if not ranks.has_company():
            reason, source = self._why_not_alone(request, source, crews)
            if reason is None:
                return True, source
            log.warning("Rank %d waits for the trainer's other ranks, because %s. %s", ranks.rank, reason, WHO)
        ranks.call_together()
        return False, source

    def _why_not_alone(self, request: Request, source: Stream, crews: AwaitLayouts) -> tuple[str | None, Stream]:
        """Why the lead must wait for the other ranks, if it must, and the source to go on with."""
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
            return "the source is sharded" if is_sharded(first[0][1]) else None, source

        tensors = list(source.tensors)
        models = {frozenset(layout.key for layout in crew): crew for crew in crews(request)}
        gaps = [_gap(source._replace(tensors=iter(tensors)), workers) for workers in models.values()]
        self._was_whole = None in gaps
        reason = None if self._was_whole else next((gap for gap in gaps if gap), None)
        return reason, source._replace(tensors=iter(tensors))


def _gap(source: Stream, workers: tuple[Layout, ...]) -> str | None:
    """What the source lacks of one replica's model. Empty if it is wrong in a way that no other rank can mend."""
    try:
        catalog = Catalog(workers)
        dtypes = {shard.name: shard.tensor.dtype for shard in shards(source, catalog)}
        converted = {name for name, dtype in dtypes.items() if catalog.converts(name, dtype)}
        names = catalog.covered_by(set(dtypes), converted)
    except SyncError:
        return ""
    missing = catalog.lacking(names)
    return f"the source is missing {listed(missing)}" if missing else None
