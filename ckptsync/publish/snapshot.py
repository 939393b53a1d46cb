"""This process's share of one published version, kept as the base of deltas and for replicas that come late."""

from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property

from ckptsync.errors import InputError
from ckptsync.publish.catalog import Catalog
from ckptsync.publish.entry import Entries
from ckptsync.publish.history import History
from ckptsync.wire.parts import Parts
from ckptsync.wire.slices import Slice

Division = dict[Slice, tuple[Slice, ...]]  # a worker's slice -> the parts of it that this process sends


@dataclass(eq=False)
class Snapshot:
    catalog: Catalog  # of the workers that it was checked against and encoded for
    division: Division
    ready: Entries
    pending: Future[Entries] | None  # still on their way from a GPU
    history: History
    _parts: dict[bytes, Parts] = field(default_factory=dict)

    def is_settled(self) -> bool:
        return self.pending is None or self.pending.done()

    def failure(self) -> BaseException | None:
        return self.pending.exception() if self.pending else None

    @cached_property
    def entries(self) -> Entries:
        """Waits for those that are pending."""
        return self.ready | self.pending.result() if self.pending else self.ready

    def parts_for(self, layout: bytes) -> Parts:
        if layout not in self._parts:
            needs = self.catalog.layouts[layout]
            listing = [
                (number, None if part == piece else part.box)
                for number, piece in enumerate(needs.slices)
                for part in self.division.get(piece, ())
            ]
            self._parts[layout] = Parts(needs, listing)
        return self._parts[layout]

    def build_on(self, previous: "Snapshot", given: Collection[str], partial: bool) -> None:
        """Takes over what no rank was `given` this time: the kv scales, and in a partial update all the rest."""
        wanted = self.catalog.wanted
        absent = (piece for name in wanted if name not in given for piece in wanted[name])
        if kept := [p for p in absent if (partial or p.role == "kv_scale") and p in previous.division]:
            renewed = {piece for name in given for piece in wanted.get(name, ())}  # under another name, if tied
            before = previous.entries if partial else previous.ready  # kv scales never wait on a GPU
            for piece in (piece for piece in kept if piece not in renewed):
                self.division[piece] = previous.division[piece]
                for part in previous.division[piece]:
                    if (entry := self.history.renewed(part, before[part])) is None:
                        raise InputError(
                            f"The last {part.name} was overwritten by a version that then failed, so this partial "
                            "update has nothing to build on. Publish the whole model once."
                        )
                    self.ready[part] = entry
        if self.catalog is previous.catalog and self.division == previous.division:
            self._parts = previous._parts
