"""The tiles that one reader wants, and what a store's indexes say of them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ckptsync.formats.base import Box
from ckptsync.store import documents
from ckptsync.store.chain import Chain, Record
from ckptsync.store.documents import FRAME, LASTING, WHOLE, Anchor, StoredShare
from ckptsync.store.files import places_in
from ckptsync.store.spans import IN_FILE, SPAN, Objects, small_reads
from ckptsync.weights import digest
from ckptsync.weights.boxes import sizes, table
from ckptsync.weights.parts import BLANK
from ckptsync.weights.slice import Slice


class _Index(NamedTuple):
    version: int  # among those that were asked for
    share: str
    sha: str
    tiles: np.ndarray  # for each tile of its cut, the number here, or -1


class Selection:
    def __init__(self, chain: Chain, tiles: Sequence[Slice]) -> None:
        self.chain, self.tiles = chain, tiles
        self.boxes = table((tile, tile.box, 0) for tile in tiles)  # with the addresses of those that the reader holds
        self.sizes, self.held = sizes(self.boxes), np.full((len(tiles), 2), BLANK)  # and their digests
        self._numbers = defaultdict[str, dict[Box, int]](dict)
        for number, tile in enumerate(tiles):
            self._numbers[tile.name][tile.box] = number
        self._cuts: dict[str, np.ndarray | None] = {}

    def audit(self) -> None:
        """Checks the tiles that the reader holds. Damaged ones no longer count as held."""
        held = np.flatnonzero(self.held[:, 0] != BLANK)
        self.held[held[~digest.equal(digest.digests(self.boxes.take(held)), self.held[held])]] = BLANK

    def in_versions(self, records: list[Record], objects: Objects) -> list[np.ndarray]:
        """For each version, the spans of the tiles that it changes."""
        return self._spans([(record.manifest.stamp, record.manifest.shares) for record in records], False, objects)

    def in_anchor(self, record: Record, anchor: Anchor, objects: Objects) -> np.ndarray:
        """The spans of the tiles in an anchor. One that is yet to get its files has them all in packs."""
        manifest = record.manifest
        [spans] = self._spans(
            [(manifest.stamp, anchor.own_shares or manifest.shares)], bool(anchor.own_shares), objects
        )
        if not anchor.files:
            return spans
        folder, moved = documents.anchor_folder(manifest.number), np.flatnonzero(spans["kind"] == WHOLE)
        try:
            places = places_in(self.chain.model(manifest.model), anchor)
            found = [places[self.tiles[tile].name] for tile in spans["tile"][moved].tolist()]
        except LookupError as error:
            raise self.chain.bucket.damaged(documents.anchor_path(manifest.number), "does not fit its model") from error
        boxes = self.boxes[spans["tile"][moved]]
        spans["kind"][moved] = IN_FILE
        spans["object"][moved] = [objects.number(f"{folder}/{file}") for file, _ in found]
        spans["offset"][moved] = np.array([start for _, start in found], np.int64) + boxes["origin"]
        spans["size"][moved] = (boxes["rows"] - 1) * boxes["stride"] + boxes["width"]
        return spans

    def _spans(
        self, versions: list[tuple[int, list[StoredShare]]], for_anchor: bool, objects: Objects
    ) -> list[np.ndarray]:
        """The tiles' spans in each of some versions. It reads no index of a rank that has none of the tiles."""
        new = list({share.cut for _, shares in versions for share in shares} - self._cuts.keys())
        self._cuts.update(zip(new, small_reads(self.chain, self._in_cut, new), strict=True))
        indexes = []
        for version, (stamp, shares) in enumerate(versions):
            for rank, share in enumerate(shares):
                if (tiles := self._cuts[share.cut]) is not None:
                    indexes.append(_Index(version, documents.share_path(stamp, rank, for_anchor), share.index, tiles))
        found = [[np.zeros(0, SPAN)] for _ in versions]
        for index, spans in zip(indexes, small_reads(self.chain, self._in_index, indexes), strict=True):
            packs, places = np.unique(spans["object"], return_inverse=True)
            numbers = [objects.number(documents.pack_path(index.share, pack)) for pack in packs.tolist()]
            spans["object"] = np.array(numbers, np.int64)[places]
            found[index.version].append(spans)
        return [np.concatenate(own, dtype=SPAN) for own in found]

    def _in_cut(self, sha: str) -> np.ndarray | None:
        found: list[int] = []
        for name, boxes in self.chain.cut(sha):
            numbers = self._numbers.get(name)
            found += [numbers.get(box, -1) for box in boxes] if numbers else [-1] * len(boxes)
        return np.array(found, np.int32) if max(found, default=-1) >= 0 else None

    def _in_index(self, index: _Index) -> np.ndarray:
        """The tiles' spans in one index. Their "object" is still the number of a pack within the share."""
        path = documents.index_path(index.share)
        entries, seals = self.chain.index(path, index.sha)
        if (entries["tile"] >= len(index.tiles)).any() or (entries["kind"] > LASTING).any():
            raise self.chain.bucket.damaged(path, "does not fit its cut")
        own = np.flatnonzero(index.tiles[entries["tile"]] >= 0)
        entries, spans = entries.take(own), np.zeros(len(own), SPAN)
        spans["tile"], spans["object"], spans["seal"] = index.tiles[entries["tile"]], entries["pack"], seals[own]
        for name in ("kind", "offset", "size", "digest", "replaced"):
            spans[name] = entries[name]
        size, whole = spans["size"], self.sizes[spans["tile"]]
        if not np.where(spans["kind"] == FRAME, (size > 0) & (size <= 12 * whole + 32), size == whole).all():
            raise self.chain.bucket.damaged(path, "does not fit its cut")
        return spans
