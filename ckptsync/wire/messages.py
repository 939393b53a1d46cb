"""The protocol's messages. docs/how-it-works.md shows their order.

A message is a list of frames. The first is `MAGIC`, a version byte and a msgpack header; the rest is payload.
`attempt` is unique to one try at bringing one replica to one version, so a late reply is never mistaken.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from ckptsync.errors import ReplicaError
from ckptsync.wire.slices import Needs

MAGIC = b"CKS"
PROTOCOL = 1
_PREFIX = MAGIC + bytes([PROTOCOL])

Version = int | str
Frames = Sequence[Any]  # buffers
Count = Annotated[int, msgspec.Meta(ge=0)]


class _Message(msgspec.Struct, tag=True, array_like=True, frozen=True):
    pass


class Welcome(_Message, frozen=True):
    """Asks whoever dialled to say hello."""


class Ping(_Message, frozen=True):
    """Finds out whether a peer is still connected. Takes no answer."""


class AgentHello(_Message, frozen=True):
    replica: str
    workers: Count
    version: Version | None


class WorkerHello(_Message, frozen=True):
    replica: str
    rank: Count
    needs: Needs
    digests: list[bytes]

    def __post_init__(self) -> None:
        if len(self.digests) != len(self.needs.slices):
            raise ValueError("there must be a digest for each slice")


class Bye(_Message, frozen=True):
    """The replica leaves on purpose."""


class Begin(_Message, frozen=True):
    attempt: int
    base: bytes  # what the publisher believes the worker to hold


class Piece(msgspec.Struct, array_like=True, frozen=True):
    slice: Count
    offset: Count
    unquantized: bool


class Pieces(_Message, frozen=True):
    """A chunk of plain bytes, a frame for each piece."""

    attempt: int
    chunk: Count
    pieces: list[Piece]


class Patch(_Message, frozen=True):
    """A chunk of changed bytes, at positions in the worker's mirror."""

    attempt: int
    chunk: Count
    first: Count
    count: Count


class Ack(_Message, frozen=True):
    """Makes room for one more chunk."""

    attempt: int
    chunk: Count


class End(_Message, frozen=True):
    attempt: int
    target: bytes  # what the worker must hold now


class Staged(_Message, frozen=True):
    attempt: int


class Abort(_Message, frozen=True):
    attempt: int


class Commit(_Message, frozen=True):
    attempt: int
    version: Version


class Serving(_Message, frozen=True):
    attempt: int
    pause_s: float


class Failed(_Message, frozen=True):
    attempt: int
    reason: str
    stopped: bool = False  # the replica has no valid weights, and serves nothing


Message = (
    Welcome | Ping | Begin | Pieces | Patch | End | Abort | Commit  # from the publisher
    | AgentHello | WorkerHello | Bye | Ack | Staged | Serving | Failed  # from a replica
)  # fmt: skip

_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def pack(message: Message, payload: Frames = ()) -> list[Any]:
    return [_PREFIX + msgspec.msgpack.encode(message), *payload]


def unpack(frames: Frames) -> tuple[Message, Frames]:
    head = memoryview(frames[0])
    if len(head) < len(_PREFIX) or head[: len(MAGIC)] != MAGIC:
        raise ReplicaError("The peer does not speak ckptsync's protocol. Check the address.")
    if (theirs := head[len(MAGIC)]) != PROTOCOL:
        raise ReplicaError(
            f"The peer speaks protocol {theirs} and this side {PROTOCOL}. Install the same ckptsync on both."
        )
    try:
        return _decoder.decode(head[len(_PREFIX) :]), frames[1:]
    except (msgspec.DecodeError, ValueError) as error:
        raise ReplicaError(f"The peer sent a malformed message: {error}.") from error
