"""One published version, kept as the base of the next delta and for replicas that come late."""

from collections.abc import Iterable
from dataclasses import dataclass

from ckptsync.errors import InputError
from ckptsync.publish.encode import Encoder, Entry
from ckptsync.publish.sources import Stream
from ckptsync.wire.slices import Needs, Slice


@dataclass(frozen=True, eq=False)
class Snapshot:
    entries: dict[Slice, Entry]
    layouts: dict[bytes, Needs]  # the workers that it was checked against and encoded for, by `Needs.key`


def take_snapshot(
    source: Stream, workers: Iterable[Needs], previous: Snapshot | None, partial: bool, quantize: bool
) -> Snapshot:
    """With no worker connected, it is made for those of the previous version, which may be restarting."""
    layouts = {needs.key: needs for needs in workers} or (previous.layouts if previous else {})
    if partial and previous and not layouts.keys() <= previous.layouts.keys():
        raise InputError(
            "A replica with a new layout or format has joined, and lacks the version that this partial "
            "update builds on. Publish the whole model once."
        )
    entries = Encoder(layouts.values(), quantize).encode(source, partial)
    for needs in layouts.values() if previous else ():
        assert previous
        for piece in needs.slices:  # what the source left out: kv scales, or the rest of a partial update
            if piece not in entries and piece in previous.entries:
                entries[piece] = previous.entries[piece]
    return Snapshot(entries, layouts)
