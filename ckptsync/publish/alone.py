"""One call of `publish` in a process that holds the whole model."""

from concurrent.futures import Future

from ckptsync.publish.catalog import Catalog
from ckptsync.publish.encode import Encoder
from ckptsync.publish.history import History
from ckptsync.publish.resident import Residents
from ckptsync.publish.roles import Call, Lead, Request
from ckptsync.publish.snapshot import Division, Snapshot
from ckptsync.publish.sources import Stream, shards
from ckptsync.publish.update import Report


class Alone:
    def __init__(self, lead: Lead, residents: Residents) -> None:
        self._lead, self._residents = lead, residents

    def open_call(self, request: Request) -> Call:
        return self._lead.open_call(request)

    def take_snapshot(self, source: Stream, call: Call, request: Request) -> Snapshot:
        quantize = request.encoding != "bf16"
        return take_snapshot(source, call.catalog, call.previous, request.partial, quantize, self._residents)

    def submit(self, call: Call, snapshot: Snapshot) -> Future[Report]:
        return call.submit(snapshot, ())


def take_snapshot(
    source: Stream, catalog: Catalog, previous: Snapshot | None, partial: bool, quantize: bool, residents: Residents
) -> Snapshot:
    encoder = Encoder(catalog, quantize, residents=residents)
    names = encoder.take_all(shards(source, catalog))
    ready, pending = encoder.finish()
    if not partial:
        catalog.check_complete(names)
    division: Division = {piece: (piece,) for name in names for piece in catalog.wanted.get(name, ())}
    snapshot = Snapshot(catalog, division, ready, pending, History())
    if previous:
        snapshot.build_on(previous, names, partial)
    return snapshot
