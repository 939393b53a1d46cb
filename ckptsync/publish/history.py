"""Earlier versions of a rank's share, kept as differences so that the rank holds its share only once."""

from collections.abc import Collection

import numpy as np

from ckptsync.publish.entry import RELEASED, Entries, Entry, Step
from ckptsync.wire import delta
from ckptsync.wire.slices import Slice

STEPS_SHARE = 0.35  # of a part's size, the most that its steps may take
MAX_STEPS = 8
BYTES_PER_CHANGE = 5
SPARE_BYTES = 16 << 20  # of parts that changed too much for a step, and are kept whole for the version before
SMALL_BYTES = 1 << 16  # parts up to this size always are


class History:
    """A lone publisher never calls `keep`, and so holds each version whole."""

    def __init__(self) -> None:
        self._latest: Entries = {}
        self._spare = 0

    def begin(self) -> None:
        self._spare = SPARE_BYTES

    def keep(self, part: Slice, new: Entry) -> Entry:
        """Returns the entry to use, and releases the bytes of the one that it replaces."""
        old = self._latest.get(part)
        if old and old.digest == new.digest:
            return old
        new.steps = _steps(old, new) if old else ()
        self._latest[part] = new
        if old and (new.steps or not self._can_spare(len(old.data))):
            old.data = RELEASED
        if old:
            old.steps = ()
        return new

    def _can_spare(self, nbytes: int) -> bool:
        self._spare -= nbytes * (nbytes > SMALL_BYTES)
        return self._spare >= 0 or nbytes <= SMALL_BYTES

    def restored(self, part: Slice, entry: Entry) -> Entry | None:
        """A copy of the entry that has its bytes, and keeps them. None if they are lost."""
        for source in (entry, self._latest.get(part, entry)):
            if (data := source.data) is RELEASED:
                continue
            if source.digest == entry.digest:
                return Entry(data, entry.digest, entry.unquantized, source.steps)
            if (changes := source.changes_since(entry.digest)) is not None:
                data = data.copy()
                data[changes[0]] -= changes[1]
                return Entry(data, entry.digest)
        return None

    def renewed(self, part: Slice, entry: Entry) -> Entry | None:
        """For a new version that has an earlier one's entry."""
        if entry.data is not RELEASED and self._latest.get(part, entry) is entry:
            return entry
        return self.keep(part, restored) if (restored := self.restored(part, entry)) else None

    def keep_only(self, parts: Collection[Slice]) -> None:
        for part in [part for part in list(self._latest) if part not in parts]:
            del self._latest[part]


def _steps(old: Entry, new: Entry) -> tuple[Step, ...]:
    if old.unquantized or new.unquantized or len(new.data) > np.iinfo(np.uint32).max:
        return ()
    room = int(len(new.data) * STEPS_SHARE / BYTES_PER_CHANGE)
    changes = new.changes_since(old.digest) or delta.find_changes(old.data, new.data, 0, room)
    if changes is None:
        return ()
    steps = []
    for step in (Step(old.digest, (changes[0].astype(np.uint32), changes[1])), *old.steps[: MAX_STEPS - 1]):
        if (room := room - len(step.changes[0])) < 0:
            break
        steps.append(step)
    return tuple(steps)
