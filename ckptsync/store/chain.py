"""Reading and writing a store's documents. Nothing that it returns has gone unchecked."""

import functools
import hashlib
import hmac
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from ckptsync import limits
from ckptsync.errors import DamageError, InputError, StoreError, printable
from ckptsync.formats.base import Box
from ckptsync.handoff import ahead
from ckptsync.store import documents
from ckptsync.store.bucket import Bucket
from ckptsync.store.documents import (
    ENTRY,
    FORMAT,
    HEADER,
    MAGIC,
    SEAL_BYTES,
    Anchor,
    Cut,
    Manifest,
    StoredModel,
    StoredTensor,
)
from ckptsync.transport.endpoint import Endpoint, is_insecure
from ckptsync.transport.messages import Label
from ckptsync.weights.boxes import is_flat, is_tiling
from ckptsync.weights.slice import Slice

REQUESTS = 16  # at once

T = TypeVar("T")
R = TypeVar("R")


class Record(NamedTuple):
    """A stored version's manifest, with the hash by which others name it."""

    manifest: Manifest
    sha: str


class _FormatNumber(msgspec.Struct):
    format: int


class _Envelope(msgspec.Struct):
    format: int
    signed: bool
    seal: documents.Sha
    body: msgspec.Raw


def sha_of(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()


def seal_of(content: Any) -> bytes:
    return hashlib.sha256(content).digest()[:SEAL_BYTES]


def _tile(tensor: StoredTensor, box: Box) -> Slice:
    tile = Slice(tensor.name, tensor.shape, box, tensor.dtype)
    limits.TILE_BYTES.check(tile.nbytes, tensor.name)
    if not is_flat(tile):
        raise ValueError(f"{box} of {tensor.name} is not a matrix")
    return tile


class Chain:
    """A store's versions and the documents that describe them. Any thread may call it."""

    def __init__(self, endpoint: Endpoint, is_writer: bool = False) -> None:
        self.bucket, self.address, self._token = Bucket(endpoint.address), endpoint.address, endpoint.token
        self.is_signed = self._token is not None
        self._is_writer = is_writer  # without the token, it would spoil a signed store for all that have it
        self.model = functools.lru_cache(1)(self._model)

    def each(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Maps `work` over `items` on several threads, for work that waits for requests."""
        return list(ahead(work, items if isinstance(items, Sequence) else list(items), REQUESTS))

    def delete_each(self, paths: list[str]) -> None:
        """Deletes objects, several at a time and in no order."""
        self.each(lambda path: self.bucket.delete([path]), paths)

    # Documents: JSON, sealed under their paths

    def _seal(self, path: str, body: bytes, signed: bool) -> str:
        message = b"ckptsync %d %s\n%s" % (FORMAT, path.encode(), body)
        if signed and self._token:
            return hmac.new(self._token.encode(), message, "sha256").hexdigest()
        return sha_of(message)

    def sealed(self, path: str, document: msgspec.Struct) -> bytes:
        body = msgspec.json.encode(document)
        seal = self._seal(path, body, self.is_signed)
        return msgspec.json.encode(_Envelope(FORMAT, self.is_signed, seal, msgspec.Raw(body)))

    def write(self, path: str, document: msgspec.Struct) -> None:
        self.bucket.put(path, self.sealed(path, document))

    def read(self, path: str, kind: type[T]) -> T | None:
        content = self.bucket.get(path, limits.DOCUMENT_BYTES.most)
        return None if content is None else self._opened(path, content, kind)

    def read_if_intact(self, path: str, kind: type[T]) -> T | None:
        """As `read`, but a damaged document counts as none."""
        try:
            return self.read(path, kind)
        except DamageError:
            return None

    def _opened(self, path: str, content: bytes, kind: type[T]) -> T:
        theirs = self._decoded(path, content, _FormatNumber).format
        if theirs != FORMAT and not self._is_sealed(path, content):
            self._check_format(path, theirs)
        envelope = self._decoded(path, content, _Envelope)
        if self.is_signed and not envelope.signed:
            raise self.bucket.damaged(path, "was written without a token, and this side has one. Use it on all sides")
        if envelope.signed and not self.is_signed and (self._is_writer or not is_insecure()):
            raise self.bucket.damaged(
                path, "was written with a token. Give this side the same token= or CKPTSYNC_TOKEN"
            )
        if theirs != FORMAT:
            raise self.bucket.damaged(path, "is damaged")
        seal = self._seal(path, bytes(envelope.body), envelope.signed)
        if envelope.signed == self.is_signed and not hmac.compare_digest(seal, envelope.seal):
            how = "is damaged, or was written with another token" if envelope.signed else "is damaged"
            raise self.bucket.damaged(path, how)
        return self._decoded(path, envelope.body, kind)

    def _is_sealed(self, path: str, content: bytes) -> bool:
        """Whether a document has a valid seal of this format. That tells a damaged format number from a later one."""
        try:
            envelope = self._decoded(path, content, _Envelope)
        except DamageError:
            return False
        return hmac.compare_digest(self._seal(path, bytes(envelope.body), envelope.signed), envelope.seal)

    def _decoded(self, path: str, content: Any, kind: Any) -> Any:
        try:
            return msgspec.json.decode(content, type=kind)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise self.bucket.damaged(path, f"is damaged: {printable(str(error)[:300]).rstrip('.')}") from error

    def _check_format(self, path: str, theirs: int) -> None:
        if theirs < FORMAT:
            raise self.bucket.damaged(path, "is damaged")
        if theirs > FORMAT:
            raise StoreError(
                f"{self.bucket.locate(path)} is in stored format {theirs}, and this ckptsync reads format {FORMAT}. "
                "Install a later ckptsync."
            )

    # Binary objects, known by their SHA-256

    def _binary(self, path: str, sha: str) -> bytes:
        if (content := self.bucket.get(path, limits.DOCUMENT_BYTES.most)) is None:
            raise self.bucket.damaged(path, "is missing")
        if sha_of(content) != sha or len(content) < len(HEADER) or not content.startswith(MAGIC):
            raise self.bucket.damaged(path, "is damaged")
        self._check_format(path, content[len(MAGIC)])
        return content[len(HEADER) :]

    def blob(self, sha: str) -> bytes:
        return self._binary(documents.blob_path(sha), sha)

    def put_blob(self, content: bytes) -> str:
        content = HEADER + content
        limits.DOCUMENT_BYTES.check(len(content), "The model's description")
        sha = sha_of(content)
        self.bucket.put(documents.blob_path(sha), content)
        return sha

    def _model(self, sha: str) -> StoredModel:
        model: StoredModel = self._decoded(documents.blob_path(sha), self.blob(sha), StoredModel)
        return model

    def model_files(self, model: str) -> dict[str, bytes]:
        """The model's files other than weights, such as its config and tokenizer, by name."""
        return {name: self.blob(sha) for name, sha in self.model(model).files.items()}

    def cut(self, sha: str) -> Cut:
        cut: Cut = self._decoded(documents.blob_path(sha), self.blob(sha), Cut)
        return cut

    def tiles(self, manifest: Manifest, names: Collection[str]) -> dict[str, list[Slice]]:
        """The tiles of a version, by tensor. Every tensor that it has is there, but only `names` get their tiles."""
        tensors = {tensor.name: tensor for tensor in self.model(manifest.model).tensors}
        shares, tiles, count = manifest.shares, dict[str, list[Slice]](), 0
        for share, cut in zip(shares, ahead(self.cut, [share.cut for share in shares], REQUESTS), strict=True):
            try:
                count += sum(len(boxes) for _, boxes in cut)
                limits.TILES.check(count, "The version")
                for name, boxes in cut:
                    tensor, own = tensors[name], tiles.setdefault(name, [])
                    if name in names:
                        own += [_tile(tensor, box) for box in boxes]
            except (KeyError, ValueError) as error:
                how = f"does not fit its model: {printable(str(error)[:300]).rstrip('.')}"
                raise self.bucket.damaged(documents.blob_path(share.cut), how) from error
        for name, own in tiles.items():
            if name in names and not is_tiling([tile.box for tile in own], tensors[name].shape):
                raise self.bucket.damaged("", f"has a version whose tiles do not make up {name}")
        return tiles

    def index(self, path: str, sha: str) -> tuple[np.ndarray, np.ndarray]:
        """The entries of a share's index, and their seals, which are zeros without a token."""
        content = self._binary(path, sha)
        count = int.from_bytes(content[:8], "little")
        end = 8 + count * ENTRY.itemsize
        if len(content) not in (end, end + count * SEAL_BYTES):
            raise self.bucket.damaged(path, "is damaged")
        seals = np.frombuffer(content[end:] or bytes(count * SEAL_BYTES), np.uint8).reshape(count, SEAL_BYTES)
        return np.frombuffer(content, ENTRY, count, 8), seals

    # Versions

    def _numbered(self, folder: str) -> list[int]:
        matches = (re.fullmatch(rf"{folder}/([0-9]{{10}})\.json", one.path) for one in self.bucket.listing(folder))
        return sorted(int(match[1]) for match in matches if match)

    def numbers(self) -> list[int]:
        return self._numbered(documents.VERSIONS)

    def anchors(self) -> list[int]:
        return self._numbered(documents.ANCHORS)

    def look_up(self, number: int) -> Record | None:
        path = documents.manifest_path(number)
        if (content := self.bucket.get(path, limits.DOCUMENT_BYTES.most)) is None:
            return None
        manifest = self._opened(path, content, Manifest)
        is_base = manifest.base == number
        if manifest.number != number or is_base != (manifest.parent is None) or manifest.base > number:
            raise self.bucket.damaged(path, "does not belong in that place")
        return Record(manifest, sha_of(content))

    def record(self, number: int) -> Record:
        if (record := self.look_up(number)) is None:
            raise self.bucket.damaged(documents.manifest_path(number), "is missing")
        return record

    def readable(self, number: int) -> Record | None:
        try:
            return self.look_up(number)
        except DamageError:
            return None

    def anchor(self, number: int) -> Anchor:
        path = documents.anchor_path(number)
        if (anchor := self.read(path, Anchor)) is None:
            raise self.bucket.damaged(path, "is missing")
        return anchor

    def newest(self) -> Record | None:
        return self.record(numbers[-1]) if (numbers := self.numbers()) else None

    def labelled(self, label: Label, numbers: list[int]) -> Record | None:
        """The last of these versions with that label, as a number or as text. It raises at a damaged one."""
        for stop in range(len(numbers), 0, -REQUESTS):
            batch = numbers[max(stop - REQUESTS, 0) : stop][::-1]
            for number, found in zip(batch, self.each(self.readable, batch), strict=True):
                if (record := found or self.look_up(number)) and str(record.manifest.label) == str(label):
                    return record
        return None

    def check_exists(self) -> None:
        if self.read(documents.MARKER, documents.Marker) is None:
            raise InputError(f"{self.address} is not a store: no publisher has opened it. Check the address.")
