"""One rank's part in writing a store's anchors, and the clean-up that they allow. It works in the background."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ckptsync.errors import SyncError, describe
from ckptsync.handoff import Lanes, Promise
from ckptsync.publish.ranks.consultation import Topic
from ckptsync.publish.ranks.group import Group
from ckptsync.store import documents
from ckptsync.store.assembly import assemble, files_of
from ckptsync.store.chain import Chain, Record
from ckptsync.store.documents import Anchor, StoredShare
from ckptsync.store.files import File
from ckptsync.store.packer import Packer, StoredTiles, Written
from ckptsync.store.retention import Retention
from ckptsync.store.writer import ChainWriter
from ckptsync.weights.version import Version

DENSE_SHARE = 0.25  # of a version that went whole: the next step would leave no way back to it

log = logging.getLogger("ckptsync")


class Upload(NamedTuple):
    """This rank's share of a version."""

    version: Version
    tiling: StoredTiles
    written: Written
    whole_packs: list[str]


class Anchorer:
    """Writes anchors, and deletes old versions. Only the lead has a `writer`. `check` raises to stop the work."""

    def __init__(
        self, chain: Chain, packer: Packer, writer: ChainWriter | None, retain: int | None, check: Callable[[], None]
    ) -> None:
        self._chain, self._packer, self._writer, self._check = chain, packer, writer, check
        self._retention = Retention(chain, int(retain)) if writer and retain else None
        self.in_use: set[int] = set()  # the serials of the versions that are yet to be read from the mirror
        self.failures = 0
        self._lane = Lanes("ckptsync-anchor")
        self._anchoring: Promise[None] | None = None
        self._last_job: Promise[None] | None = None

    @property
    def is_idle(self) -> bool:
        return self._anchoring is None or self._anchoring.done()

    def start(self, group: Group, number: int, upload: Upload) -> None:
        """Starts an anchor of the version that the mirror holds. Returns once the next may be written over that."""
        written, packed = upload.written, Promise[None]()
        self.in_use.add(upload.version.serial)
        packed.add_done_callback(lambda _: self.in_use.discard(upload.version.serial))
        work = functools.partial(self._anchor, group, number, upload, packed)
        self._last_job = self._anchoring = self._lane.submit(work)
        if written.whole > DENSE_SHARE * written.size and not written.is_whole:
            packed.wait()

    def tidy(self, newest: int) -> None:
        if self._retention:
            self._last_job = self._lane.submit(functools.partial(self._clean, self._retention, newest))

    def finish(self) -> None:
        self._lane.drain()

    def close(self, timeout: float) -> None:
        if self._last_job is None or self._last_job.wait(timeout):
            self._lane.close()

    def _anchor(self, group: Group, number: int, upload: Upload, packed: Promise[None]) -> None:
        """Writes an anchor. Ranks hold parts of tensors, so each first packs its tiles and then fills some files."""
        serial, spent = upload.version.serial, list[str]()
        try:
            with group.consult(Topic("anchor", f"{serial}/packs", self._check)) as ranks:
                try:
                    record = self._chain.record(number)
                    share, spent = self._pack(record, group.rank, upload)
                finally:
                    packed.set_result(None)
                shares = ranks.agree(ranks.report(share, StoredShare), list[StoredShare])
            self._write_files(group, Topic("anchor", f"{serial}/files", self._check), record, shares)
            if not record.manifest.parent:
                spent = upload.whole_packs
        except Exception as error:
            self.failures += 1
            if self._writer:
                self._writer.owe_anchor()
            log.warning("No anchor was written, so the next version gets one. %s", describe(error))
        if self._retention:
            self._retention.note_anchor()
        with contextlib.suppress(SyncError):  # the trainer may not be allowed to delete
            self._chain.delete_each(spent)

    def _pack(self, record: Record, rank: int, upload: Upload) -> tuple[StoredShare, list[str]]:
        """Returns a share that has every tile whole, and the packs that were written only to make the files."""
        if not record.manifest.parent:
            return upload.written.share, []
        path = documents.share_path(record.manifest.stamp, rank, for_anchor=True)
        written, packs = self._packer.write(upload.version, upload.tiling, path, whole=True)
        return written.share, packs

    def _write_files(self, group: Group, topic: Topic, record: Record, shares: list[StoredShare]) -> None:
        chain, writer = self._chain, self._writer
        anchor = Anchor(manifest=record.sha, own_shares=shares if record.manifest.parent else None, files=[])
        with group.consult(topic) as ranks:
            others = writer.read_description(record) if writer else {}
            files, save = files_of(chain, record), functools.partial(self._save, record.manifest.number)
            assemble(chain, record, files[group.rank :: group.size], save, anchor)
            ranks.report(None, type(None))
            if writer:
                writer.finish_anchor(record, anchor, files, others)
            ranks.agree(None, type(None))

    def _save(self, number: int, file: File, content: np.ndarray) -> None:
        self._check()
        self._chain.bucket.put(f"{documents.anchor_folder(number)}/{file.name}", content)

    def _clean(self, retention: Retention, newest: int) -> None:
        try:
            self._check()
            retention.clean(newest)
        except Exception as error:
            log.warning("Old versions were not deleted. %s", describe(error))
