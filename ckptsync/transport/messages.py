"""The protocol's messages. docs/contributing.md shows their order.

A message is a list of frames. The first is `MAGIC`, a version byte and a msgpack header; the rest is payload.
`attempt` is unique to one try at bringing one replica to one version, so a late reply is never mistaken.
"""

import math
import numbers
import re
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from ckptsync import limits
from ckptsync.checkpoint.config import FILE_NAME, MOST_FILES
from ckptsync.errors import InputError, ReplicaError, shown
from ckptsync.weights.layout import Layout
from ckptsync.weights.parts import Listing

MAGIC = b"CKS"
PROTOCOL = 5
_PREFIX = MAGIC + bytes([PROTOCOL])

Label = Annotated[int, msgspec.Meta(le=(1 << 63) - 1)] | Annotated[str, limits.LABEL.length]
Frames = Sequence[Any]  # buffers, which the sender must leave unchanged
Count = Annotated[int, msgspec.Meta(ge=0, le=limits.MAX_COUNT)]
Name = Annotated[str, limits.NAME.length]
FileName = Annotated[str, msgspec.Meta(pattern=FILE_NAME)]
Number = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
Digest = Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]
Numbers = Annotated[list[Count], limits.PARTS.length]
Seconds = Annotated[float, msgspec.Meta(ge=0)]


class _Message(msgspec.Struct, tag=True, array_like=True, frozen=True):
    def __post_init__(self) -> None:
        for field in self.__struct_fields__:  # an engine's error may run to any length, and must still arrive
            if isinstance(text := getattr(self, field), str) and len(text) > limits.TEXT.most:
                msgspec.structs.force_setattr(self, field, text[: limits.TEXT.most])


class Welcome(_Message, frozen=True):
    """Asks whoever dialled to say hello."""

    door: tuple[Count, Count, Name] | None = None  # to the sender's shared memory


class Ping(_Message, frozen=True):
    """Finds out whether a peer is still connected. Takes no answer."""


class AgentHello(_Message, frozen=True):
    replica: Name
    workers: Annotated[int, msgspec.Meta(ge=0, le=limits.WORKERS.most)]
    version: Label | None
    stamp: Number = 0  # of the commit that it serves
    chosen: Number = 0  # the highest label that it has heard of in a `Chosen`
    place: Name = ""  # a server's host and HTTP port, which no other can have while it lives
    process: Name = ""  # see `ckptsync.processes`


class WorkerHello(_Message, frozen=True):
    replica: Name
    rank: Count
    layout: Layout
    # the bytes of the slices that a source may leave out, by number
    scales: Annotated[dict[Count, bytes], limits.TENSORS.length] = {}


class Current(_Message, frozen=True):
    """Tells an agent the newest published version. None means that there is none, so start-up weights may serve."""

    version: Label | None
    is_reached: bool = False  # the lead knows that the replica has that very version, whatever others had its label


class Chosen(_Message, frozen=True):
    """Tells an agent of a numbered label before any replica can serve it, so that no later publisher picks it."""

    label: Number


class Refused(_Message, frozen=True):
    """The lead will not admit this peer, or tells an agent why its replica did not get a version."""

    reason: str


class Bye(_Message, frozen=True):
    """The replica leaves on purpose."""


class Begin(_Message, frozen=True):
    """Tells a worker to fetch a version: from the lead, which sends this, and from the trainer's other ranks."""

    attempt: int
    serial: int  # counts the publisher's versions, whatever their labels
    senders: Annotated[tuple[Name, ...], limits.SENDERS.length]


class Fetch(_Message, frozen=True):
    """Asks a rank for its parts of a version, and says what the worker holds of them."""

    attempt: int
    serial: int
    layout: bytes  # `Layout.key`
    parts: bytes  # `Parts.key`: what the worker expects of this sender
    held: bytes  # the digests that those parts have now
    shared: bool = False  # the worker has opened the sender's shared memory
    described: Layout | None = None  # after a `Describe`


class Describe(_Message, frozen=True):
    """Asks a worker for its layout, which the sender does not know. The worker fetches again, with it."""

    attempt: int


class Relist(_Message, frozen=True):
    """Lists the parts that this sender has, if the worker expected others. The worker then fetches again."""

    attempt: int
    parts: Listing


class Gone(_Message, frozen=True):
    """Says that a newer version has displaced this one. The worker passes that on to the lead."""

    attempt: int


class Whole(_Message, frozen=True):
    """A chunk that has the bytes of some parts, end to end."""

    attempt: int
    chunk: Count
    parts: Numbers
    span: tuple[Count, Count] | None = None  # in shared memory, in place of a payload


class Changes(_Message, frozen=True):
    """A chunk of a delta: a frame for each of some parts, end to end."""

    attempt: int
    chunk: Count
    parts: Numbers
    sizes: Numbers
    replaced: bytes  # the digest of the bytes that they change, as those were


class Ack(_Message, frozen=True):
    """Makes room for one more chunk."""

    attempt: int
    chunk: Count


class Traffic(msgspec.Struct, array_like=True, frozen=True):
    wire_bytes: Count = 0
    patched: Count = 0  # bytes of weights that patches stood for
    whole: Count = 0

    def __add__(self, other: "Traffic") -> "Traffic":
        """Adds field by field, up to the most that a message may carry."""
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return Traffic(*(min(sum(pair), limits.MAX_COUNT) for pair in pairs))


class End(_Message, frozen=True):
    """Tells a worker that a rank has sent everything."""

    attempt: int
    target: bytes  # what the sender's parts must hold now
    absent: Numbers  # those among them that the version turned out not to have
    traffic: Traffic


class Staged(_Message, frozen=True):
    """Tells the lead that a worker's mirror has the version."""

    attempt: int
    traffic: Traffic
    kept: Annotated[dict[Count, Digest], limits.TENSORS.length]  # of the slices that no rank sent, by number


class Abort(_Message, frozen=True):
    """Ends an attempt. To an agent it says that the publisher has given up, so the commit should stop waiting."""

    attempt: int
    misfit: bool = False  # from a worker: a delta was not made against the bytes that it has


class Commit(_Message, frozen=True):
    """Tells an agent to make its engine serve what the workers have staged."""

    attempt: int
    version: Label
    stamp: Number = 0  # orders the versions of all publishers, as labels do not


class Serving(_Message, frozen=True):
    """Tells the lead that the engine serves the version."""

    attempt: int
    pause_s: Seconds
    # what the engine runs that no sync reaches, such as a drafter
    stale: Annotated[tuple[Name, ...], limits.NOTES.length] = ()
    write_s: Seconds = 0.0  # of the pause, what the slowest worker spent on writing
    reloaded: str | None = None  # why a worker reloaded everything; None if all wrote a patch


class Failed(_Message, frozen=True):
    attempt: int
    reason: str
    stopped: bool = False  # the replica has no valid weights, and serves nothing
    version: Label | None = None  # what it serves after an undo, which may have repaired it


class Verify(_Message, frozen=True):
    ticket: int


class Check(msgspec.Struct, frozen=True):
    version: Label | None  # that the replica served when it looked
    problem: Annotated[str, limits.TEXT.length] | None


class Verified(_Message, frozen=True):
    ticket: int
    check: Check


class Ask(_Message, frozen=True):
    """Asks for a `Status`. With `verify` it also starts a check on every replica, whose outcomes later answers have."""

    ticket: int
    verify: bool


class Timings(msgspec.Struct, frozen=True):
    pause_s: float
    write_s: float
    total_s: float
    reloaded: str | None


class ReplicaStatus(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    state: str
    workers: Count
    version: Label | None
    lag: Count
    last: Timings | None
    age_s: float | None
    error: str | None
    checking: bool
    check: Check | None

    @property
    def is_connected(self) -> bool:
        return self.state not in ("lost", "missed", "replaced")


class Status(_Message, frozen=True):
    ticket: int
    version: Label | None
    replicas: Annotated[list[ReplicaStatus], limits.REPLICAS.length]


class AskModel(_Message, frozen=True):
    """Asks for a `Portrait`, on behalf of a reader of the newest version that is no replica."""


class Portrait(_Message, frozen=True):
    """Describes the newest version: the whole model as one layout, its other files, and where to fetch it."""

    version: Label
    begin: Begin
    layout: Layout
    files: Annotated[dict[FileName, bytes], msgspec.Meta(max_length=MOST_FILES)]


Message = (
    Welcome | Refused | Ping | Begin | Describe | Relist | Whole | Changes | End | Commit  # from the publisher
    | Verify | Status | Current | Chosen | Portrait  # from the publisher too
    | AgentHello | WorkerHello | Bye | Fetch | Ack | Staged | Serving | Verified  # from a replica
    | Ask | AskModel  # from `ckptsync status` and `ckptsync export`
    | Abort | Gone | Failed  # from either
)  # fmt: skip

_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def check_label(version: object, name: str = "version") -> Label | None:
    most = limits.LABEL.most
    if isinstance(version, numbers.Integral) and abs(int(version)) < 1 << 63:
        return int(version)
    label = str.__str__(version) if isinstance(version, str) else version
    if label is None or (isinstance(label, str) and 0 < len(label) <= most and label.isprintable()):
        return label
    raise InputError(f"{name} must be an integer, or up to {most} printable characters, not {shown(version)}.")


def parse_label(text: str | None) -> Label | None:
    """A label from a command line: a number if it is spelled as one, and else the text."""
    return int(text) if text and re.fullmatch(r"0|[1-9][0-9]{0,17}", text) else text


def number(label: Label | None) -> float:
    """A label as a metric's value, which is NaN unless the label is a number."""
    return label if isinstance(label, int) else math.nan


def pack(message: Message) -> bytes:
    """Encodes a message as its first frame."""
    return _PREFIX + msgspec.msgpack.encode(message)


def unpack(frames: Frames) -> tuple[Message, Frames]:
    head = memoryview(frames[0] if frames else b"")
    if len(head) < len(_PREFIX) or head[: len(MAGIC)] != MAGIC:
        raise ReplicaError("The peer does not speak ckptsync's protocol. Check the address.")
    if (theirs := head[len(MAGIC)]) != PROTOCOL:
        raise ReplicaError(
            f"The peer speaks protocol {theirs} and this side {PROTOCOL}. Install the same ckptsync on both."
        )
    if len(frames) > 2:
        raise ReplicaError(f"The peer sent a malformed message: it has {len(frames):,} frames, and not one or two.")
    limits.FRAME_BYTES.check(max(map(len, frames)), "The peer's message")
    try:
        return _decoder.decode(head[len(_PREFIX) :]), frames[1:]
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        if isinstance(error, msgspec.ValidationError) and (limit := limits.passed_in(error)):
            raise ReplicaError(f"The peer's message is over {limit}.") from error
        raise ReplicaError(f"The peer sent a malformed message: {str(error)[:2000].rstrip('.')}.") from error
