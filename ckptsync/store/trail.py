"""How some tiles reach a stored version: from bytes that the reader holds or that are stored whole, and by frames."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ckptsync.errors import DamageError
from ckptsync.store import documents
from ckptsync.store.chain import Record
from ckptsync.store.documents import FRAME, Anchor
from ckptsync.store.selection import Selection
from ckptsync.store.spans import HELD, NOWHERE, SPAN, Objects, small_reads
from ckptsync.weights import digest
from ckptsync.weights.boxes import ranges
from ckptsync.weights.parts import BLANK

FRAME_COST = 4  # what a byte of a frame costs a reader, over that of a whole byte
FARTHEST = 256  # versions that a reader follows before it looks for an anchor
TRIES = 5


class MisfitError(DamageError):
    """Frames did not lead to their digests. The fault is in them, or in the bytes that the reader holds."""


class Known(NamedTuple):
    """The digests that the tiles have in a version."""

    record: Record
    digests: np.ndarray


class Trail:
    """For each tile a base, which is the last version of it that can be had whole, and the frames from there on."""

    def __init__(self, selection: Selection, record: Record, start: Known | Anchor | None, at: int) -> None:
        """Reads manifests and indexes from version `at` on. With no `start`, that is the chain's base."""
        self.selection, self.objects, self._record = selection, Objects(selection.chain), record
        count = len(selection.tiles)
        self.digests, self.bases = np.full((count, 2), BLANK), np.zeros(count, SPAN)
        self.bases["kind"] = NOWHERE

        records, found = self._records(start, at), [np.zeros(0, SPAN)]
        if isinstance(start, Known):
            self.digests[:] = start.digests
            self._note_held(np.arange(count), at)
        elif start:
            found.append(self._note(selection.in_anchor(records[0], start, self.objects), at))
        later = records[1:] if start else records
        changes = selection.in_versions(later, self.objects)[::-1]
        found += [self._note(changes.pop(), own.manifest.number) for own in later]

        frames = np.concatenate(found, dtype=SPAN)
        needed = np.flatnonzero(frames["number"] > self.bases["number"][frames["tile"]])
        self.frames = frames.take(needed[np.argsort(frames["tile"][needed], kind="stable")])  # the oldest first
        self._firsts = np.searchsorted(self.frames["tile"], np.arange(count + 1))
        self.frame_bytes = np.bincount(self.frames["tile"], self.frames["size"], count).astype(np.int64)
        self.is_held = self.bases["kind"] == HELD  # its frames, if it has any, start from what the reader holds
        self.lacking = np.flatnonzero(self.bases["kind"] == NOWHERE)
        if len(self.lacking) and not isinstance(start, Known):
            raise self.damaged(f"has nothing for some of {selection.tiles[self.lacking[0]].name}")
        has_all = not len(self.lacking) and selection.sizes.sum() == record.manifest.size
        if has_all and documents.spelled(self.digests.sum(0, dtype=np.uint64)) != record.manifest.digest:
            raise self.damaged("does not have the digest that its tiles add up to")

    @property
    def is_dearer_than_all(self) -> bool:
        """Whether following the frames costs more than reading the held tiles whole."""
        return bool(FRAME_COST * self.frame_bytes.sum() > self.selection.sizes[self.is_held].sum())

    def frames_of(self, tiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The numbers in `frames` of some tiles' frames, tile by tile, and how many each tile has."""
        starts, stops = self._firsts[tiles], self._firsts[tiles + 1]
        return ranges(starts, stops), stops - starts

    def damaged(self, how: str) -> DamageError:
        return self.selection.chain.bucket.damaged(documents.manifest_path(self._record.manifest.number), how)

    def misfit(self, tile: int | None = None) -> MisfitError:
        which = "" if tile is None else f" of {self.selection.tiles[tile].name}"
        return MisfitError(*self.damaged(f"builds on a damaged delta{which}").args)

    def _records(self, start: Known | Anchor | None, at: int) -> list[Record]:
        """The manifests from version `at` on, each checked against its parent."""
        chain, last = self.selection.chain, self._record
        records = [start.record] if isinstance(start, Known) else []
        numbers = range(at + len(records), last.manifest.number + 1)
        records += small_reads(chain, chain.record, numbers[:-1]) + ([last] if numbers else [])
        first = start.manifest if isinstance(start, Anchor) else records[0].sha
        parents = [documents.Parent(record.sha, record.manifest.digest) for record in records[:-1]]
        stated = [record.manifest.parent for record in records[1:]]
        if (records[0].sha, stated, records[-1].sha) != (first, parents, last.sha):
            raise self.damaged("does not follow from the versions before it")
        return records

    def _note(self, spans: np.ndarray, number: int) -> np.ndarray:
        """Takes in one version, and returns its frames."""
        tiles, is_frame = spans["tile"], spans["kind"] == FRAME
        if np.bincount(tiles).max(initial=0) > 1:
            raise self.damaged("builds on a version that has a tile twice")
        spans["number"], self.digests[tiles] = number, spans["digest"]
        self.bases[tiles[~is_frame]] = spans.compress(~is_frame)
        self._note_held(tiles, number)
        return spans.compress(is_frame)

    def _note_held(self, tiles: np.ndarray, number: int) -> None:
        held = self.selection.held.take(tiles, 0)
        same = tiles[digest.equal(self.digests.take(tiles, 0), held) & (held[:, 0] != BLANK)]
        self.bases["kind"][same], self.bases["number"][same] = HELD, number


class Tracker:
    """Finds a selection's trail to each version: from the last one that it read, or else from an anchor."""

    def __init__(self, selection: Selection) -> None:
        self._selection, self._chain = selection, selection.chain
        self._known: Known | None = None

    def read(self, record: Record, use: Callable[[Trail], None]) -> np.ndarray:
        """Finds a trail to a version and calls `use` with it. Returns the tiles' digests in that version.

        If `use` meets damage, or loses a race with a clean-up, it is called again with another trail.
        """
        tried, first, is_audited = set[int | None](), None, False
        for attempt in range(TRIES):
            trail = None
            try:
                trail = self._anew(record, tried) if attempt else self._onward(record)
                if trail:
                    use(trail)
                    self._known = Known(record, trail.digests)
                    return trail.digests
            except DamageError as error:
                first = first or error
                if isinstance(error, MisfitError) and trail and trail.is_held.any() and not is_audited:
                    self._selection.audit()
                    is_audited, tried = True, set()  # the same anchor may do, without the reader's own bytes
        assert first
        raise first

    def _anchors(self, first: int, last: int) -> list[int]:
        return [number for number in self._chain.anchors() if first <= number <= last]

    def _onward(self, record: Record) -> Trail | None:
        """The trail from the last version that was read, or None if an anchor is needed or cheaper."""
        if self._known is None:
            return None
        at, number = self._known.record.manifest.number, record.manifest.number
        if not max(record.manifest.base, number - FARTHEST) <= at <= number:
            return None
        trail = Trail(self._selection, record, self._known, at)
        if len(trail.lacking) or (number > at + 1 and trail.is_dearer_than_all and self._anchors(at + 1, number)):
            return None
        return trail

    def _anew(self, record: Record, tried: set[int | None]) -> Trail | None:
        """The trail from the last anchor that has not been tried, or else from the base."""
        base = record.manifest.base
        for at in reversed(self._anchors(base, record.manifest.number)):
            if at not in tried:
                tried.add(at)
                return Trail(self._selection, record, self._chain.anchor(at), at)
        if None in tried:
            return None
        tried.add(None)
        return Trail(self._selection, record, None, base)
