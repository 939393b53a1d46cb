"""One rank's part in storing each version. It works in the background."""

import functools
import logging
import numbers
import os
import time
from typing import NamedTuple

from torch import nn

from ckptsync.errors import DamageError, DeadlineError, InputError, StoreError, SyncError, describe, shown
from ckptsync.handoff import Lanes, Promise
from ckptsync.publish.anchorer import Anchorer, Upload
from ckptsync.publish.audience import Audience
from ckptsync.publish.ranks.consultation import Topic
from ckptsync.publish.ranks.group import Group
from ckptsync.publish.request import Request
from ckptsync.publish.update import Terms, Update
from ckptsync.source.fit import Fit
from ckptsync.source.like import Like
from ckptsync.store import documents
from ckptsync.store.assembly import tensors_of
from ckptsync.store.bucket import folder_mode
from ckptsync.store.chain import Chain, Record
from ckptsync.store.packer import Packer, Written
from ckptsync.store.writer import ChainWriter, model_of
from ckptsync.transport import Endpoint
from ckptsync.transport.messages import Traffic
from ckptsync.weights.layout import Layout
from ckptsync.weights.mirror import Mirror
from ckptsync.weights.slice import Slice
from ckptsync.weights.version import Version

STOP_S = 30.0

Scales = list[tuple[int, Slice, bytes]]  # each with the stamp of the version that has it

log = logging.getLogger("ckptsync")


class _ToStore(NamedTuple):
    group: Group
    terms: Terms
    update: Update | None  # on the lead
    version: Version
    fit: Fit


class _Decision(NamedTuple):
    number: int | None  # None if the store has lost what the shares build on
    is_anchored: bool = False


def check_storing(store: Endpoint | None, encoding: str, like: object, retain: object) -> None:
    if store is None:
        if like is not None or retain is not None:
            raise InputError(
                "like= and retain= are for a store. Give one as the address or as store=, or leave them out."
            )
        return
    folder_mode()
    if encoding == "bf16":
        raise InputError('A store holds weights as they are served, so it cannot take encoding="bf16". Leave that out.')
    if not (like is None or isinstance(like, nn.Module | str | os.PathLike)):
        raise InputError(f"like must be a model folder, a Hub id or a plain target module, not {shown(like)}.")
    is_count = isinstance(retain, numbers.Integral) and not isinstance(retain, bool) and int(retain) > 0
    if not (retain is None or is_count):
        raise InputError(f"retain must be a number of versions from 1 up, or None to keep all, not {shown(retain)}.")


class Storer:
    def __init__(self, store: Endpoint, mirror: Mirror, leads: bool, is_address: bool, retain: int | None) -> None:
        self._is_closed = False
        self._chain = chain = Chain(store, is_writer=True)
        self._packer = Packer(chain, mirror, self._check_running)
        self._writer = ChainWriter(chain) if leads else None
        self._anchorer = Anchorer(chain, self._packer, self._writer, retain, self._check_running)
        self.audience = Audience(chain, self._newest, self._check_running) if is_address else None
        self.portrait: Like | None = None  # on the lead
        self._scales: Scales = []
        self._lane = Lanes("ckptsync-storer")
        self._storing: Promise[None] | None = None  # until it is done, the mirror must stay as it is
        self._failures = 0
        self._unstored: str | None = None  # why the newest version is not, if no report has said so

    def _check_running(self) -> None:
        if self._is_closed:
            raise StoreError("The publisher was closed.")

    def _newest(self) -> Record | None:
        return self._writer.last if self._writer else None

    @property
    def failures(self) -> int:
        return self._failures + self._anchorer.failures

    @property
    def in_use(self) -> set[int]:
        """The serials of the versions that are yet to be read from the mirror."""
        return self._anchorer.in_use.copy()

    def progress(self) -> tuple[int, int]:
        """The bytes that this rank has written so far, and those of the stored model. Any thread may ask."""
        return self._chain.bucket.bytes_put, self.portrait.layout.offsets[-1] if self.portrait else 0

    # On the trainer's thread

    def settle(self, like: Like) -> None:
        """Fixes the model that is stored. The lead calls it before the first version."""
        model_of(like.layout, {})  # which refuses what cannot be stored
        self._scales = [(0, piece, data) for piece, data in like.scales.items()] + self._stored_scales(like.layout)
        self.portrait = like

    def _stored_scales(self, layout: Layout) -> Scales:
        """The kv and activation scales of the last stored version, which outlast the trainer that published them."""
        last, wanted = self._newest(), {piece.name: piece for piece in layout.slices if piece.optional}
        if not (last and wanted):
            return []
        try:
            tensors = [tensor.whole for tensor in self._chain.model(last.manifest.model).tensors if tensor.optional]
            alike = {t.name for t in tensors if t.name in wanted and t.kind[:3] == wanted[t.name].kind[:3]}
            stored = tensors_of(self._chain, last, alike)
        except DamageError as error:
            raise DamageError(f"The last stored scales cannot be read: {error} Use a new address.") from error
        return [(last.manifest.stamp, wanted[name], data) for name, data in stored.items()]

    def history(self) -> tuple[Layout, Scales, int, int]:
        """The store's layout, scales, last stamp and highest label, for `Coordinator.add_store` on the lead."""
        assert self._writer
        assert self.portrait
        last = self._writer.last
        return self.portrait.layout, self._scales, last.manifest.stamp if last else 0, self._writer.highest

    def wait(self, request: Request) -> None:
        """Waits until the last version is stored, so that the next may be written over the mirror."""
        if self._storing and not self._storing.wait(request.started + request.timeout - time.monotonic()):
            raise DeadlineError(
                f"The last version was still on its way to {self._chain.address} after {request.timeout:g} s. "
                "Nothing was sent. Check the store, or raise timeout."
            )
        if self._writer:
            self._writer.check_not_fenced()

    def store(self, group: Group, terms: Terms, update: Update | None, version: Version, fit: Fit) -> None:
        """Stores a version once it is written. Every rank must call this before the version is `done` on any."""
        self._storing = self._lane.submit(functools.partial(self._store, _ToStore(group, terms, update, version, fit)))

    def finish(self) -> None:
        self._lane.drain()
        self._anchorer.finish()
        unstored, self._unstored = self._unstored, None
        if unstored:
            raise StoreError(unstored)

    def close(self) -> None:
        self._is_closed = True
        if self._storing is None or self._storing.wait(STOP_S):
            self._lane.close()
            self._anchorer.close(STOP_S)
        if self._writer:
            self._writer.close()

    # In the background

    def _store(self, job: _ToStore) -> None:
        try:
            upload, decision = self._offer(job, "first")
            if decision.number is None:
                self._packer.forget()
                upload, decision = self._offer(job, "whole")
        except Exception as error:
            self._note_failure(job, error)
            return
        assert decision.number is not None
        self._packer.confirm(job.version, upload.tiling)
        self._unstored = None
        if decision.is_anchored:
            self._anchorer.start(job.group, decision.number, upload)
        self._anchorer.tidy(decision.number)

    def _offer(self, job: _ToStore, attempt: str) -> tuple[Upload, _Decision]:
        """Every rank writes its share, and the lead then makes the version visible."""
        with job.group.consult(Topic("version", f"{job.terms.serial}/{attempt}", self._check_running)) as ranks:
            upload = self._upload(job)
            shares = ranks.report(upload.written, Written)
            decision = self._append(job.update, shares) if job.update else None
            return upload, ranks.agree(decision, _Decision)

    def _upload(self, job: _ToStore) -> Upload:
        version, key = job.version, job.terms.stored
        assert key
        version.done.result()
        if reason := job.fit.unfit.get(key):
            raise InputError(f"It does not fit the store's model. {reason}")
        tiling = self._packer.tiling(version, job.fit.whole.layouts[key])
        path = documents.share_path(job.terms.stamp, job.group.rank, for_anchor=False)
        return Upload(version, tiling, *self._packer.write(version, tiling, path))

    def _append(self, update: Update, shares: list[Written]) -> _Decision:
        writer, like = self._writer, self.portrait
        assert writer
        assert like
        self._check_running()
        if update.stored and update.future.done():
            raise DeadlineError("It took too long.")
        record = writer.append(update.version, update.stamp, like.layout, like.files, shares)
        if record is None:
            log.warning("%s has lost some of its chain, so version %r goes whole.", self._chain.address, update.version)
            return _Decision(None)
        if update.stored:
            update.stored.set_result(sum((Traffic(s.nbytes, s.patched, s.whole) for s in shares), Traffic()))
        return _Decision(record.manifest.number, writer.claim_anchor(record, self._anchorer.is_idle))

    def _note_failure(self, job: _ToStore, error: Exception) -> None:
        if not job.version.done.exception():  # or else nothing was written, and `publish` has said why
            self._packer.forget()
            self._failures += 1
            if not self.audience:
                self._unstored = f"Version {job.terms.version!r} was not stored. {describe(error)}"
                log.error("%s", self._unstored, exc_info=not isinstance(error, SyncError))
        if job.update and job.update.stored:
            job.update.stored.set_exception(StoreError(describe(error)))
