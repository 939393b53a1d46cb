"""Deleting the versions that the user does not want kept. Only paths that a writer makes are ever deleted."""

import re

from ckptsync.checkpoint.convert import shard_name
from ckptsync.checkpoint.shards import INDEX
from ckptsync.store import documents
from ckptsync.store.chain import Chain
from ckptsync.store.documents import ANCHORS, BLOBS, DATA, Manifest

_DATA = re.compile(rf"{DATA}/([0-9]{{19}})/(?:rank|anchor)-[0-9]+\.(?:index|[0-9]+\.pack)")
_IN_ANCHOR = re.compile(rf"{ANCHORS}/([0-9]{{10}})/([^/]+)")
_WEIGHTS = re.compile(r"model(-[0-9]+-of-[0-9]+)?\.safetensors")


class Retention:
    def __init__(self, chain: Chain, versions: int) -> None:
        self._chain, self._versions = chain, versions
        self._anchors: list[int] | None = None
        self._cleaned = -1  # all before this version is gone

    def note_anchor(self) -> None:
        self._anchors = None

    def clean(self, newest: int) -> None:
        """Deletes all versions but the newest few, and those back to the anchor that the first of them needs."""
        chain = self._chain
        if self._anchors is None:
            self._anchors = chain.anchors()
        first = max((number for number in self._anchors if number <= newest + 1 - self._versions), default=-1)
        if first <= self._cleaned:
            return
        in_anchors = [listed.path for listed in chain.bucket.listing(ANCHORS, deep=True)]
        kept = self._secure(first, set(in_anchors))
        old = [number for number in chain.numbers() if number < first]
        anchored = chain.each(chain.readable, (number for number in self._anchors if number < first))
        models = {kept.model, *(record.manifest.model for record in anchored if record)}
        names = {INDEX}.union(*(chain.model(sha).files for sha in models))

        # What makes a version visible goes first, and the newest first, so that whatever is listed can be read.
        paths = [documents.manifest_path(number) for number in reversed(old)]
        paths += [documents.anchor_path(number) for number in self._anchors if number < first]
        chain.bucket.delete(paths)
        rest = []
        for path in in_anchors:
            match = _IN_ANCHOR.fullmatch(path)
            if match and int(match[1]) < first and (match[2] in names or _WEIGHTS.fullmatch(match[2])):
                rest.append(path)
        for listed in chain.bucket.listing(DATA, deep=True):
            if (match := _DATA.fullmatch(listed.path)) and int(match[1]) < kept.stamp:
                rest.append(listed.path)
        chain.delete_each(rest)
        self._cleaned, self._anchors = first, None

    def _secure(self, number: int, in_anchors: set[str]) -> Manifest:
        """Checks and flushes the anchor that takes the place of all earlier versions."""
        chain, folder = self._chain, documents.anchor_folder(number)
        record, anchor = chain.record(number), chain.anchor(number)
        if anchor.manifest != record.sha:
            raise chain.bucket.damaged(documents.anchor_path(number), "is the anchor of another version")
        for at in range(len(anchor.files)):
            if (path := f"{folder}/{shard_name(at, len(anchor.files))}") not in in_anchors:
                raise chain.bucket.damaged(path, "is missing")
        chain.bucket.flush(documents.manifest_path(number), documents.data_folder(record.manifest.stamp), BLOBS)
        return record.manifest
