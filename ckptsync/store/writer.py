"""The lead's part in writing a store: one writer at a time, manifests, and when an anchor is due."""

import contextlib
import secrets
import time

import msgspec
import numpy as np

from ckptsync.checkpoint.config import CONFIG
from ckptsync.errors import DamageError, InputError, StoreError, SyncError, UnsupportedError
from ckptsync.handoff import Ticker
from ckptsync.processes import has_ended, this_process
from ckptsync.store import documents, reports
from ckptsync.store.chain import Chain, Record, sha_of
from ckptsync.store.documents import LEASE, MARKER, Anchor, Manifest, Marker, Parent, StoredModel, StoredTensor
from ckptsync.store.files import File, index_of
from ckptsync.store.packer import Written
from ckptsync.transport.messages import Label, Name
from ckptsync.weights.layout import Layout

BEAT_S = 3.0
SILENT_BEATS = 4  # after which a writer is taken for dead
ANCIENT_S = 600.0  # a lease that is older by this machine's clock is not watched at all
STOP_S = 5.0

LONGEST_CHAIN = 128  # versions from one anchor to the next
FRAMES_SHARE = 0.5  # of the model: frames of that size cost a reader more than an anchor does
WHOLE_COPIES = 8  # of the model. Whole tiles cost a reader nothing more, but a clean-up needs anchors.


class Lease(msgspec.Struct, frozen=True):
    writer: Name
    process: Name
    time: float


def model_of(layout: Layout, files: dict[str, str]) -> StoredModel:
    """Describes the model for a store. `layout` must have each tensor whole."""
    try:
        tensors = [
            StoredTensor(s.name, s.shape, s.dtype, s.scheme.block if s.scheme else None, s.optional)
            for s in layout.slices
        ]
        return StoredModel(tensors, layout.aliases, {key: values[0] for key, values in layout.config.items()}, files)
    except ValueError as error:
        raise UnsupportedError(f"The model cannot be stored: {error}.") from error


class ChainWriter:
    """Holds the store's lease, and adds versions to its chain. One thread appends, and another may finish anchors."""

    def __init__(self, chain: Chain) -> None:
        self._chain, self._name = chain, secrets.token_hex(8)
        self._establish()
        self._await_turn()
        numbers = chain.numbers()
        self._next = numbers[-1] + 1 if numbers else 0
        self.last = last = next(filter(None, map(chain.readable, reversed(numbers))), None)  # by any writer
        self._inherited = last.manifest.stamp if last else -1
        # Of the numbered labels so far. Each later manifest is damaged, and has probably taken one more.
        self.highest = last.manifest.highest + numbers[-1] - last.manifest.number if last else len(numbers)
        self._parent: Record | None = None
        self._model = ""
        self._damaged_base = -1  # of a chain whose description was found damaged
        self._fenced: str | None = None
        self._anchored = -1  # the stamp of the last version that has an anchor, or is getting one
        self._cost, self._owes_anchor, self._complaint = 0.0, False, -1
        try:
            self._renew()
        except BaseException:
            self._release()
            raise
        self._ticker = Ticker(self._beat, "ckptsync-lease")

    def _establish(self) -> None:
        chain, marker = self._chain, self._chain.sealed(MARKER, Marker())
        if chain.read(MARKER, Marker) is None:
            self._check_no_strangers()
            chain.bucket.create(MARKER, marker)
        if chain.bucket.create(MARKER, marker):
            raise UnsupportedError(
                f"{chain.address} ignores create-only writes, so two writers could overwrite each other's versions. "
                "Use a store that honours If-None-Match, or a folder."
            )

    def _check_no_strangers(self) -> None:
        """Raises if a place that is no store yet has files with our names, which we would overwrite or delete."""
        try:
            self._chain.read(LEASE, Lease)
            self._chain.newest()
        except DamageError as error:
            raise InputError(
                f"{self._chain.address} is not a store, and has a file in the way of one: {error} Nothing was written. "
                "Move that file, or use another address."
            ) from error

    def _lease(self) -> Lease | None:
        return self._chain.read_if_intact(LEASE, Lease)

    def _await_turn(self) -> None:
        """Raises if another writer is still renewing its lease.

        This only spares a running job. What keeps the chain whole is that each manifest can be created only once.
        """
        lease, deadline = self._lease(), time.monotonic() + SILENT_BEATS * BEAT_S
        if lease is None or has_ended(lease.process) or time.time() - lease.time > ANCIENT_S:
            return
        while time.monotonic() < deadline:
            time.sleep(BEAT_S / 10)
            if (now := self._lease()) is None:
                return
            if now != lease:
                raise InputError(
                    f"Another publisher is writing to {self._chain.address}. Stop it, or give this one another address."
                )

    def _renew(self) -> None:
        self._chain.write(LEASE, Lease(self._name, this_process(), time.time()))

    def _beat(self) -> float:
        with contextlib.suppress(SyncError):  # the next version will say so
            if not self._fenced:
                self._renew()
                if self._chain.read(MARKER, Marker) is None:  # without which no replica follows
                    self._establish()
                self._complaint = reports.last_complaint(self._chain)
        return BEAT_S

    def close(self) -> None:
        self._ticker.stop(STOP_S)
        self._release()

    def _release(self) -> None:
        with contextlib.suppress(SyncError):
            if (lease := self._lease()) and lease.writer == self._name:
                self._chain.bucket.delete([LEASE])

    # Versions

    def check_not_fenced(self) -> None:
        if self._fenced:
            raise StoreError(self._fenced)

    def _fence(self) -> StoreError:
        self._fenced = (
            f"Another publisher has written to {self._chain.address}, so this one no longer may. Stop one of the two, "
            "or give each its own address."
        )
        return StoreError(self._fenced)

    def append(
        self, label: Label, stamp: int, layout: Layout, files: dict[str, bytes], shares: list[Written]
    ) -> Record | None:
        """Makes a version visible, once every rank has written its share.

        Returns None if the shares build on what the store no longer has. After that, or a failure, all must be whole.
        """
        self.check_not_fenced()
        parent, self._parent = self._parent, None
        if all(share.is_whole for share in shares):
            parent = None
            self._begin_chain(layout, files)
        elif parent is None or not self._can_build_on(parent):
            return None
        if self._next >= documents.NUMBERS:
            raise StoreError(f"{self._chain.address} has no number left for a version. Use a new address.")
        self._check_visible(stamp, shares)
        digests = np.frombuffer(b"".join(share.digest for share in shares), np.uint64).reshape(-1, 2)
        manifest = Manifest(
            number=self._next,
            label=label,
            stamp=stamp,
            highest=max(self.highest, label if isinstance(label, int) else 0),
            writer=self._name,
            base=parent.manifest.base if parent else self._next,
            parent=parent and Parent(parent.sha, parent.manifest.digest),
            digest=documents.spelled(digests.sum(0, dtype=np.uint64)),
            model=self._model,
            shares=[share.share for share in shares],
            size=sum(share.size for share in shares),
            written=sum(share.nbytes for share in shares),
        )
        self._parent = self.last = record = self._create(manifest)
        self._next, self.highest = self._next + 1, manifest.highest
        frames, whole = sum(share.frame_bytes for share in shares), sum(share.whole for share in shares)
        self._cost += max(1 / LONGEST_CHAIN, (frames / FRAMES_SHARE + whole / WHOLE_COPIES) / max(manifest.size, 1))
        return record

    def _can_build_on(self, parent: Record) -> bool:
        return parent.manifest.base != self._damaged_base and self._chain.readable(parent.manifest.number) == parent

    def _check_visible(self, stamp: int, shares: list[Written]) -> None:
        """Checks that the lead sees each rank's first share, since a rank may have another folder at the same path."""

        def check(rank: int) -> None:
            try:
                path = documents.index_path(documents.share_path(stamp, rank, for_anchor=False))
                self._chain.index(path, shares[rank].share.index)
            except DamageError as error:
                raise StoreError(
                    f"The lead does not see what rank {rank} wrote: {error} Give a store that all ranks share."
                ) from error

        self._chain.each(check, [rank for rank, share in enumerate(shares) if share.is_whole])

    def _begin_chain(self, layout: Layout, files: dict[str, bytes]) -> None:
        """Stores the model's description for a new base, and finds the next number anew.

        A manifest may have arrived after its request had failed, and the store may have been emptied.
        """
        self._establish()
        if numbers := self._chain.numbers():
            newest = self._chain.readable(numbers[-1])
            is_news = newest and (numbers[-1] >= self._next or newest.manifest.stamp > self._inherited)
            if newest and is_news and newest.manifest.writer != self._name:
                raise self._fence()
            self._next = max(self._next, numbers[-1] + 1)
        blobs = dict(zip(files, self._chain.each(self._chain.put_blob, files.values()), strict=True))
        self._model = self._chain.put_blob(msgspec.json.encode(model_of(layout, blobs)))

    def _create(self, manifest: Manifest) -> Record:
        chain, path = self._chain, documents.manifest_path(manifest.number)
        content = chain.sealed(path, manifest)
        record = Record(manifest, sha_of(content))
        try:
            if chain.bucket.create(path, content):
                return record
        except StoreError:
            if chain.readable(manifest.number) != record:  # only the answer may have been lost
                raise
            return record
        found = chain.record(manifest.number)
        if found.manifest.writer != self._name:
            raise self._fence()
        if found != record:
            raise StoreError("An earlier version that had timed out has arrived in its place. Publish again.")
        return record

    # Anchors

    def claim_anchor(self, record: Record, is_idle: bool) -> bool:
        """Decides whether this version gets an anchor. A replica that cannot read the chain may ask for one."""
        is_asked_for = self._anchored <= self._complaint < record.manifest.stamp
        is_due = self._cost >= 1 or self._owes_anchor or is_asked_for
        if record.manifest.parent and not (is_due and is_idle):
            return False
        self._cost, self._owes_anchor, self._anchored = 0.0, False, record.manifest.stamp
        return True

    def owe_anchor(self) -> None:
        self._owes_anchor = True

    def read_description(self, record: Record) -> dict[str, bytes]:
        """Checks a version's blobs, and returns the model's other files.

        No anchor can mend a blob, so after damage the next version starts a new chain.
        """
        chain, manifest = self._chain, record.manifest
        try:
            chain.each(chain.blob, {manifest.model, *(share.cut for share in manifest.shares)})
            return chain.model_files(manifest.model)
        except DamageError:
            self._damaged_base = manifest.base
            raise

    def finish_anchor(self, record: Record, packed: Anchor, files: list[File], others: dict[str, bytes]) -> None:
        """Completes an anchor whose files all ranks have written. The config comes last, so no loader takes a part."""
        chain, folder = self._chain, documents.anchor_folder(record.manifest.number)
        others = index_of(files) | others
        for name in sorted(others, key=lambda name: name == CONFIG):
            chain.bucket.put(f"{folder}/{name}", others[name])
        places = [(len(file.header), file.numbers) for file in files]
        chain.bucket.flush(folder)  # packs are deleted on the strength of it
        path = documents.anchor_path(record.manifest.number)
        chain.write(path, msgspec.structs.replace(packed, files=places))
        chain.bucket.flush(path)
