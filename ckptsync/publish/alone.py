"""One call of `publish` in a process that holds the whole model."""

from collections.abc import Callable
from concurrent.futures import Future

from ckptsync.publish.call import Call, Request
from ckptsync.publish.encode import Encoder
from ckptsync.publish.history import History
from ckptsync.publish.lead import Lead
from ckptsync.publish.snapshot import Division, Snapshot
from ckptsync.publish.sources import Stream, first_fit, fitted, read
from ckptsync.publish.sources.calibration import Readings
from ckptsync.publish.tools import Tools
from ckptsync.publish.update import Report


class Alone:
    def __init__(self, lead: Lead, tools: Tools) -> None:
        self._lead, self._tools, self.history = lead, tools, History()

    def open_call(self, request: Request, kv_readings: Readings) -> Call:
        return self._lead.open_call(request)._replace(kv_readings=(kv_readings,))

    def encode(
        self, source: Stream, call: Call, request: Request, snapshot: Snapshot, offer: Callable[[], object]
    ) -> Future[None] | None:
        """Calls `offer` once workers may begin to fetch, if that is before the end. Returns the work that is left."""
        base = call.previous if request.partial else None
        fit = first_fit(source, call.catalog, call.catalog.group(call.workers), base)
        if not request.partial:  # so every slice is a part, though kv scales may turn out to be left as they are
            wanted = fit.catalog.wanted
            snapshot.divide({piece: (piece,) for pieces in wanted.values() for piece in pieces}, call.previous)
            offer()
        encoder = Encoder(fit, request.encoding != "bf16", self._tools, keep=snapshot.add, defer=not request.wait)
        names = encoder.take_all(fitted(read(source, fit.catalog), source.stable, fit), request.partial)
        kept = snapshot.build_on(call.previous, names, request.partial, fit.catalog)
        if request.partial:
            given: Division = {piece: (piece,) for name in names for piece in fit.catalog.wanted.get(name, ())}
            snapshot.divide(kept | given, call.previous)
        rest = encoder.finish()
        snapshot.unfit = fit.unfit
        return rest

    def conclude(self, future: Future[Report]) -> None:
        pass
