"""The most that a peer, a source or a target can make us hold or loop over.

Input past a limit is refused before anything is allocated for it. Each leaves room for a 1T model with Kimi K2's
shapes, which needs 140,760 tensors, 22.3 MiB of names and shapes, and up to 384 workers. The limits stop a mistaken
peer and not a hostile one: ZMQ does not bound the number of frames or of queued messages.

The numba and Triton kernels check no bounds. So every box, size and offset from a peer or a store must also be checked
against its tensor before it reaches one, and no address ever travels.
"""

import re
from typing import NamedTuple

import msgspec

from ckptsync.errors import InputError


class Limit(NamedTuple):
    most: int
    what: str

    def __str__(self) -> str:
        return f"the limit of {self.most:,} {self.what}"

    def check(self, amount: int, subject: str) -> None:
        if amount > self.most:
            shown = subject if len(subject) <= 100 else f"{subject[:100]}..."
            raise InputError(f"{shown} is over {self}: it has {amount:,}.")

    @property
    def length(self) -> msgspec.Meta:
        """The limit as a constraint on a message's field, which the decoder checks before it allocates."""
        return msgspec.Meta(max_length=self.most)


FRAME_BYTES = Limit(96 << 20, "bytes in a frame")
CHANGES = Limit(1 << 24, "changes in a chunk")  # each takes nine bytes once it is decoded

TENSORS = Limit(1 << 19, "tensors")
NAME = Limit(1024, "characters in a name")
DIMENSIONS = Limit(8, "dimensions")
VALUES = Limit(1 << 40, "values in a tensor")  # so that every place in one fits the kernels' 64 bits
LAYOUT_BYTES = Limit(72 << 20, "bytes of names and shapes")  # so that a hello fits in a frame
COPIES = Limit(16, "copies of a tensor in one worker's slices")
PARTS = Limit(1 << 20, "parts from one rank to one worker")

SENDERS = Limit(1 << 14, "trainer ranks")
WORKERS = Limit(2048, "workers in a replica")
REPLICAS = Limit(8192, "replicas")
LAYOUTS = Limit(3072, "distinct worker layouts")

LABEL = Limit(256, "characters in a version label")
NOTES = Limit(64, "notes in a report")
TEXT = Limit(1 << 15, "characters in a reason")  # a longer one is cut, not refused

DOCUMENT_BYTES = Limit(128 << 20, "bytes in a store's manifest, index or description")
TILES = Limit(1 << 23, "tiles in a stored version")
TILE_BYTES = Limit(1 << 30, "bytes in a stored tile")

SOCKET_FRAME_BYTES = 256 << 20  # ZMQ hangs up on a larger frame without reading it
MAX_COUNT = 1 << 48  # of bytes or chunks: every rank's can be added up in 63 bits

ALL = tuple(value for value in list(globals().values()) if isinstance(value, Limit))


def passed_in(error: msgspec.ValidationError) -> Limit | None:
    """The limit for which the decoder refused a field. Its error has only the number, so no two limits share one."""
    match = re.match(r"Expected `\w+` (?:of length )?<= (\d+)", str(error))
    if match is None:
        return None
    return next((limit for limit in ALL if limit.most == int(match[1])), None)
