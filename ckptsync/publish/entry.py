"""One slice of one version, as the publisher keeps it on the host."""

from typing import NamedTuple

import numpy as np

from ckptsync.wire.delta import Changes
from ckptsync.wire.slices import Slice


class Entry(NamedTuple):
    """Never changed once made."""

    data: np.ndarray
    digest: bytes
    unquantized: bool = False
    # Where a GPU has already found what differs from an earlier entry: that entry's digest, and the changes.
    parent: bytes | None = None
    changes: Changes | None = None


Entries = dict[Slice, Entry]
