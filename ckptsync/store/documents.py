"""What a store holds, and under which paths. Every later release must go on reading all of this."""

import math
from typing import Annotated

import msgspec
import numpy as np

from ckptsync import limits
from ckptsync.checkpoint.config import MOST_FILES
from ckptsync.checkpoint.shards import DTYPES
from ckptsync.formats.base import Box, Shape
from ckptsync.transport.messages import Count, FileName, Label, Name, Number
from ckptsync.weights.layout import MOST_SETTINGS, Setting
from ckptsync.weights.slice import Slice, dtype_name, whole

FORMAT = 1
MAGIC = b"CKPTSYN"
HEADER = MAGIC + bytes([FORMAT])  # starts each binary object

Sha = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]
Digest = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]

_DTYPE_NAMES = set(map(dtype_name, DTYPES.values()))


class Marker(msgspec.Struct, frozen=True):
    """Says that the address is a store."""


class StoredTensor(msgspec.Struct, frozen=True, array_like=True):
    name: Name
    shape: Annotated[Shape, limits.DIMENSIONS.length]
    dtype: Name
    block: tuple[int, int] | None  # if it has the values of block FP8
    optional: bool  # a kv or activation scale, which a version may lack

    def __post_init__(self) -> None:
        if self.dtype not in _DTYPE_NAMES or min(self.shape, default=1) < 1:
            raise ValueError(f"safetensors cannot hold {self.name}, which is {self.dtype} of shape {list(self.shape)}")
        limits.VALUES.check(math.prod(self.shape), self.name)

    @property
    def whole(self) -> Slice:
        return Slice(self.name, self.shape, whole(self.shape), self.dtype)


class StoredModel(msgspec.Struct, frozen=True):
    """The model that a store's versions are of."""

    tensors: Annotated[list[StoredTensor], limits.TENSORS.length]
    aliases: Annotated[dict[Name, Name], limits.TENSORS.length]  # a tied name -> the tensor that stands for it
    settings: Annotated[dict[Name, Setting], msgspec.Meta(max_length=MOST_SETTINGS)]
    files: Annotated[dict[FileName, Sha], msgspec.Meta(max_length=MOST_FILES)]  # config.json, the tokenizer and so on

    def __post_init__(self) -> None:
        if len({tensor.name for tensor in self.tensors} - {"__metadata__"}) < len(self.tensors):
            raise ValueError("safetensors cannot hold two tensors of one name, or one that is called __metadata__")


# The tiles of one rank, by tensor. They are numbered in this order.
Cut = Annotated[list[tuple[Name, Annotated[list[Box], limits.PARTS.length]]], limits.TENSORS.length]


class StoredShare(msgspec.Struct, frozen=True, array_like=True):
    """What one rank wrote."""

    cut: Sha
    index: Sha


Shares = Annotated[list[StoredShare], msgspec.Meta(min_length=1, max_length=limits.SENDERS.most)]


class Parent(msgspec.Struct, frozen=True):
    manifest: Sha
    digest: Digest


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """Describes one version, and makes it visible."""

    number: Number  # counts the store's versions, whatever their labels
    label: Label
    stamp: Number  # nanoseconds since 1970, and above that of any earlier version
    highest: Number  # of the numbered labels so far
    writer: Name
    base: Number  # the version that its chain starts with, which has every tile whole
    parent: Parent | None  # the version before, unless this is a base
    digest: Digest  # of all its tensors
    model: Sha
    shares: Shares
    size: Count  # bytes of its tensors
    written: Count  # bytes of its packs and indexes


class Anchor(msgspec.Struct, frozen=True, kw_only=True):
    """Says that a version's checkpoint is complete, and where each tensor lies in it."""

    manifest: Sha
    own_shares: Shares | None  # None where the manifest's have every tile whole
    # For each safetensors file: where its data starts, and its tensors in order, by their numbers in the model.
    files: Annotated[list[tuple[Count, list[Count]]], limits.TENSORS.length]


# An index is HEADER, a count in 8 bytes, one of these for each tile that changed, and with a token a seal for each.
ENTRY = np.dtype(
    [
        ("tile", "<u4"),  # its number in the cut
        ("kind", "<u2"),
        ("pack", "<u2"),
        ("offset", "<u4"),
        ("size", "<u4"),
        ("digest", "<u8", 2),  # of the tile, in this version
        ("replaced", "<u8", 2),  # for a frame: the digest of the bytes that it changes, as they were
    ]
)
SEAL_BYTES = 16  # the start of the SHA-256 of a frame, or of a whole tile
# An anchor's files take the place of the packs with WHOLE tiles. Those with LASTING tiles stay beside them.
FRAME, WHOLE, LASTING = range(3)

NUMBERS = 10**10  # of versions: their paths have ten digits
MARKER, LEASE = "ckptsync.json", "writer.json"
VERSIONS, DATA, ANCHORS, BLOBS, REPLICAS = "versions", "data", "anchors", "blobs", "replicas"


def manifest_path(number: int) -> str:
    return f"{VERSIONS}/{number:010}.json"


def anchor_folder(number: int) -> str:
    return f"{ANCHORS}/{number:010}"


def anchor_path(number: int) -> str:
    return f"{anchor_folder(number)}.json"


def blob_path(sha: str) -> str:
    return f"{BLOBS}/{sha}"


def data_folder(stamp: int) -> str:
    return f"{DATA}/{stamp:019}"


def share_path(stamp: int, rank: int, for_anchor: bool) -> str:
    """What the paths of a share's index and packs start with."""
    return f"{data_folder(stamp)}/{'anchor' if for_anchor else 'rank'}-{rank}"


def index_path(share: str) -> str:
    return f"{share}.index"


def pack_path(share: str, number: int) -> str:
    return f"{share}.{number}.pack"


def spelled(digest: np.ndarray) -> str:
    return digest.astype("<u8").tobytes().hex()
