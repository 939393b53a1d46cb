"""One published version, kept as the base of the next delta and for replicas that come late."""

from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property

from ckptsync.errors import InputError
from ckptsync.publish.catalog import Catalog
from ckptsync.publish.encode import Encoder
from ckptsync.publish.entry import Entries
from ckptsync.publish.resident import Residents
from ckptsync.publish.sources import Stream, shards
from ckptsync.wire.slices import Needs, Slice


@dataclass(eq=False)
class Snapshot:
    layouts: dict[bytes, Needs]  # the workers that it was checked against and encoded for, by `Needs.key`
    ready: Entries
    pending: Future[Entries] | None  # still on their way from a GPU
    # The digests of weights that this publisher has never been given, as the first replica had them. Replicas that
    # hold others would serve different weights under the same label.
    assumed: dict[Slice, bytes]

    def is_settled(self) -> bool:
        return self.pending is None or self.pending.done()

    def failure(self) -> BaseException | None:
        return self.pending.exception() if self.pending else None

    @cached_property
    def entries(self) -> Entries:
        """Waits for those that are pending."""
        return self.ready | self.pending.result() if self.pending else self.ready


def take_snapshot(
    source: Stream,
    workers: Iterable[Needs],
    previous: Snapshot | None,
    partial: bool,
    quantize: bool,
    residents: Residents,
) -> Snapshot:
    """With no worker connected, it is made for those of the previous version, which may be restarting."""
    layouts = {needs.key: needs for needs in workers} or (previous.layouts if previous else {})
    if partial and previous and not layouts.keys() <= previous.layouts.keys():
        raise InputError(
            "A replica with a new layout or format has joined, and lacks the version that this partial "
            "update builds on. Publish the whole model once."
        )
    catalog = Catalog(layouts.values())
    ready, pending = Encoder(catalog, quantize, residents=residents).encode(shards(source, catalog), partial)
    if previous is None:
        return Snapshot(layouts, ready, pending, {})
    before = previous.entries if partial else previous.ready  # kv scales never wait on a GPU
    slices = (piece for needs in layouts.values() for piece in needs.slices if partial or piece.role == "kv_scale")
    kept = {piece: before[piece] for piece in slices if piece in before}
    return Snapshot(layouts, kept | ready, pending, dict(previous.assumed) if partial else {})
