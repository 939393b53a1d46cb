"""One part of one version, as the publisher keeps it on the host."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ckptsync.wire import delta
from ckptsync.wire.slices import Slice

RELEASED = np.empty(0, np.uint8)


class Step(NamedTuple):
    parent: bytes  # the digest of the bytes that it starts from
    changes: delta.Changes


@dataclass(eq=False, slots=True)
class Entry:
    """Its bytes are never changed, but a `History` may replace `data` with RELEASED."""

    data: np.ndarray
    digest: bytes
    unquantized: bool = False
    steps: tuple[Step, ...] = ()  # that are known to have led here, the last one first

    def changes_since(self, held: bytes) -> delta.Changes | None:
        steps = self.steps
        for count, step in enumerate(steps, 1):
            if step.parent == held:
                return delta.compose([step.changes for step in steps[:count]])
        return None


Entries = dict[Slice, Entry]
