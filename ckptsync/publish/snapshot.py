"""This process's share of one published version, kept as the base of deltas and for replicas that come late."""

from collections.abc import Callable, Collection
from concurrent.futures import Future

from ckptsync.errors import InputError, ReplicaError, describe
from ckptsync.handoff import Promise
from ckptsync.publish.catalog import Catalog
from ckptsync.publish.entry import Entries, Entry
from ckptsync.publish.history import History
from ckptsync.wire.parts import Parts
from ckptsync.wire.slices import Slice

Division = dict[Slice, tuple[Slice, ...]]  # a worker's slice -> the parts of it that this process sends

NEWS_BYTES = 8 << 20  # of new entries, for each time that the sender is woken


class Snapshot:
    """It may be sent while it is still being made. No worker is told that it has all before `done` has succeeded."""

    def __init__(self, catalog: Catalog, history: History, wake: Callable[[], None] = lambda: None) -> None:
        self.catalog, self.history, self._wake = catalog, history, wake
        self.division: Division = {}  # fixed before any worker can fetch it
        self.entries: Entries = {}
        self.made: list[Slice] = []  # the keys of `entries`, for another thread to follow
        self.given: Collection[str] = ()  # the names in the source, on all ranks
        self.unfit: dict[bytes, str] = {}  # by `Needs.key`: why workers of that layout cannot take this version
        self.done = Promise[None]()
        self.done.add_done_callback(lambda _: wake())
        self._parts: dict[bytes, Parts] = {}
        self._untold = 0

    def add(self, part: Slice, entry: Entry) -> Entry:
        """The first entry for a part stands."""
        if part not in self.entries:
            self.entries[part] = entry
            self.made.append(part)
            self._untold += len(entry.data)
            if self._untold >= NEWS_BYTES:
                self._untold = 0
                self._wake()
        return entry

    def drop_all_but(self, parts: Collection[Slice]) -> None:
        """Before any worker can fetch it."""
        self.made = [part for part in self.made if part in parts]
        self.entries = {part: self.entries[part] for part in self.made}

    def finish(self, rest: Future[None] | None) -> None:
        """`rest` is work that goes on in the background."""
        if rest is None:
            self.done.set_result(None)
        else:
            rest.add_done_callback(lambda it: self.fail(error) if (error := it.exception()) else self.finish(None))

    def fail(self, error: BaseException) -> None:
        # Without its traceback, which would keep the source's tensors and this snapshot alive.
        self.done.set_exception(ReplicaError(f"encoding it failed: {describe(error)}"))

    def divide(self, division: Division, previous: "Snapshot | None") -> None:
        self.division = division
        if previous and self.catalog is previous.catalog and division == previous.division:
            self._parts = previous._parts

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

    def build_on(
        self, previous: "Snapshot | None", given: Collection[str], partial: bool, fitting: Catalog | None = None
    ) -> Division:
        """Takes over what no rank was `given` this time: the kv scales, and in a partial update all the rest.

        `fitting` has the layouts that can take this version, if not all can.
        """
        self.given = given
        wanted, division = (fitting or self.catalog).wanted, Division()
        if previous is None:
            return division
        absent = (piece for name in wanted if name not in given for piece in wanted[name])
        kept = [piece for piece in absent if (partial or piece.optional) and piece in previous.division]
        renewed = {piece for name in given for piece in wanted.get(name, ())} if kept else ()  # if tied
        for piece in kept:
            if piece in renewed or any(part not in previous.entries for part in previous.division[piece]):
                continue
            division[piece] = previous.division[piece]
            for part in division[piece]:
                if (entry := self.history.renewed(part, previous.entries[part])) is None:
                    raise InputError(
                        f"The last {part.name} was overwritten by a version that then failed, so this partial "
                        "update has nothing to build on. Publish the whole model once."
                    )
                self.add(part, entry)
        return division
