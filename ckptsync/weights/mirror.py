"""A trainer rank's share of the model in checkpoint form, and the log that leads back to earlier versions."""

import enum
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import torch

from ckptsync.weights import delta, digest
from ckptsync.weights.boxes import BOX, end_to_end, grown, sizes, table
from ckptsync.weights.memory import Room, at_address, discard
from ckptsync.weights.slice import Kind, Slice, overlap
from ckptsync.weights.version import PATCHED, REPLACED, SAME, WRITING, Version

LOG_SHARE = 0.35  # of the mirror's size: the most that the log takes, beside whole copies that are still fetched
LOG_BYTES = 16 << 20  # on top of that
IDLE_SHARE = 0.1  # the most that it takes for versions that nobody is known to need
IDLE_VERSIONS = 8


class ReadOutcome(enum.Enum):
    DONE = enum.auto()
    BUSY = enum.auto()  # a later version is being written over it
    LOST = enum.auto()  # the log no longer leads back to it
    DAMAGED = enum.auto()  # the newest version's bytes do not have their digests


class Mirror:
    """A rank's slices, called tiles. They are overwritten in place, and take memory only once they are written.

    Several threads may write different tiles, and any may read. A reader takes no lock: it checks the digests.
    """

    def __init__(self) -> None:
        self.tiles: list[Slice] = []
        self.numbers: dict[Slice, int] = {}
        self.of_kind: dict[Kind, list[int]] = defaultdict(list)
        self.log: list[Version] = []  # the oldest first
        self._room = Room()
        # For each tile, and some spare rows.
        self.boxes, self.digests = np.zeros(0, BOX), np.zeros((0, 2), np.uint64)
        self.valid, self.optional, self.sizes = np.zeros(0, bool), np.zeros(0, bool), np.zeros(0, np.int64)
        self.dtypes = np.zeros(0, np.int64)  # as numbered in `_dtype_numbers`
        self._dtype_numbers: dict[str, int] = {}

    @property
    def nbytes(self) -> int:
        return int(self.sizes[self.valid].sum())

    @property
    def main_dtype(self) -> int:
        """The number of the dtype that most of the mirror's bytes have."""
        return int(np.bincount(self.dtypes, self.sizes * self.valid, minlength=1).argmax())

    def add(self, tiles: Sequence[Slice]) -> None:
        """Adds empty tiles, each of which must be flat. Nothing may be being written meanwhile."""
        first, count = len(self.tiles), len(self.tiles) + len(tiles)
        if count > len(self.boxes):
            length = max(count, 2 * len(self.boxes))
            for version in self.log:
                version.grow(length)
            self.digests, self.valid, self.optional, self.sizes, self.boxes = (
                grown(column, length) for column in (self.digests, self.valid, self.optional, self.sizes, self.boxes)
            )
            self.dtypes = grown(self.dtypes, length)
        self.boxes[first:count] = table((tile, tile.box, 0) for tile in tiles)
        self.sizes[first:count] = sizes(self.boxes[first:count])
        self.optional[first:count] = [tile.optional for tile in tiles]
        self.tiles.extend(tiles)
        for number, tile in enumerate(tiles, first):
            self.of_kind[tile.kind].append(number)
            self.numbers[tile] = number
            self.dtypes[number] = self._dtype_numbers.setdefault(tile.dtype, len(self._dtype_numbers))

    def values(self, number: int) -> torch.Tensor:
        tile = self.tiles[number]
        return tile.values(at_address(int(self.boxes["address"][number]), tile.nbytes))

    def find(self, serial: int | None) -> Version | None:
        return next((version for version in self.log if version.serial == serial and version.is_fetchable), None)

    def begin(self, serial: int, in_use: Collection[int]) -> Version:
        """Starts a version, and trims the log to those `in_use` by workers. Nothing may be being written meanwhile."""
        for version in self.log:
            version.is_fetchable &= version.serial in in_use
        spare = self._trim_log()
        spare.rewind()
        self._release_tiles()
        version = Version(serial, len(self.boxes), spare)
        self.log = [*self.log, version]
        return version

    def _trim_log(self) -> Room:
        """Frees what the log need not or cannot keep. Returns the largest room that it freed, to be used again."""
        size, spare = self.nbytes, Room()
        most = LOG_SHARE * size + LOG_BYTES
        # A version's frames and old bytes lead back to the versions before it, so only those can need them.
        needed = [any(earlier.is_fetchable for earlier in self.log[:at]) for at in range(len(self.log))]
        covered = True  # each fetchable version so far has a large copy after it already
        for version, is_needed in zip(self.log, needed, strict=True):
            is_large = version.saved.taken > most
            if not is_needed or (is_large and covered):
                spare = max(spare, version.give_up_saved(), key=lambda room: room.taken)
            covered = (covered or is_large) and not version.is_fetchable
        spent = 0
        for age, (version, is_needed) in enumerate(reversed(list(zip(self.log, needed, strict=True)))):
            spent += version.nbytes if version.saved.taken <= most else 0
            idle_room = IDLE_SHARE * size if age < IDLE_VERSIONS else 0
            if spent > (most if is_needed else idle_room):
                version.give_up_frames()
                version.give_up_saved()
        self.log = [
            version for version in self.log if version.is_fetchable or version.nbytes or version is self.log[-1]
        ]
        return spare

    def _release_tiles(self) -> None:
        """Frees the tiles that no version has any more: those of an earlier format or way of cutting."""
        dead = self.valid.copy()
        for version in self.log:
            if version.is_fetchable or version is self.log[-1]:
                dead &= version.state < SAME
        self.valid[dead] = False
        discard(self.boxes["address"][dead], self.sizes[dead])

    # Writing

    def open(self, version: Version, tiles: np.ndarray) -> None:
        """Marks tiles as being written, and gives them memory. A tile that is left open is no longer trusted."""
        version.before[tiles], version.state[tiles] = self.digests.take(tiles, 0), WRITING
        self.valid[tiles] = False
        self._place(tiles)

    def _place(self, tiles: np.ndarray) -> None:
        new = tiles[self.boxes["address"][tiles] == 0]
        self.boxes["address"][new] = self._room.take(self.sizes[new])

    def note_delta(self, version: Version, tiles: np.ndarray, changes: delta.Delta) -> None:
        """Logs the frames that patched some tiles. Those of `tiles` that are not in `changes` are unchanged."""
        numbers, lengths = changes.numbers, np.diff(changes.ends, prepend=0)
        version.frames.append(changes.frames)
        version.address[numbers], version.size[numbers] = changes.frames.ctypes.data + changes.ends - lengths, lengths
        version.replaced[numbers] = changes.replaced
        self.digests[numbers] += changes.written - changes.replaced
        self._close(version, tiles, np.where(version.size[tiles] > 0, PATCHED, SAME))

    def note_replaced(self, version: Version, tiles: np.ndarray, digests: np.ndarray, saves: np.ndarray) -> None:
        """Logs tiles that were written whole. `saves` has the address of each one's old bytes, or 0."""
        self.digests[tiles], version.address[tiles] = digests, saves
        self._close(version, tiles, np.where(digest.equal(digests, version.before[tiles]), SAME, REPLACED))

    def note_same(self, version: Version, tiles: np.ndarray) -> None:
        version.before[tiles] = self.digests[tiles]
        self._close(version, tiles, SAME)

    def _close(self, version: Version, tiles: np.ndarray, states: np.ndarray | int) -> None:
        version.after[tiles], self.valid[tiles] = self.digests.take(tiles, 0), True
        version.state[tiles] = states

    def inherit(self, tiles: np.ndarray, base: Version) -> None:
        """Fills empty tiles from those that `base` cut in another way, so that workers still get a delta."""
        if self.valid[tiles].all():
            return
        is_held = np.zeros(len(self.boxes), bool)
        is_held[base.held] = True
        for number in tiles[~self.valid[tiles] & ~is_held[tiles]].tolist():
            tile = self.tiles[number]
            sources = [(old, part) for old, part in self.overlapping(tile) if is_held[old]]
            if sum(part.nbytes for _, part in sources) != tile.nbytes:
                continue
            self._place(np.array([number]))
            for old, part in sources:
                if (values := self.values_in(base, old)) is None:
                    break
                part.part_of(self.values(number), tile.box).copy_(part.part_of(values, self.tiles[old].box))
            else:
                self.digests[number], self.valid[number] = digest.digests(self.boxes[[number]])[0], True

    def overlapping(self, piece: Slice) -> Iterator[tuple[int, Slice]]:
        """Each tile that overlaps a slice, with the part that they share."""
        for number in self.of_kind.get(piece.kind, ()):
            if (box := overlap(piece.box, self.tiles[number].box)) is not None:
                yield number, piece.narrowed(box)

    # Reading

    def values_in(self, version: Version, number: int) -> torch.Tensor | None:
        """A copy of a tile as it was in a version, or None if that can no longer be had."""
        data = np.empty(self.tiles[number].nbytes, np.uint8)
        outcome = self.read(version, np.array([number]), data)
        return self.tiles[number].values(data) if outcome is ReadOutcome.DONE else None

    def read(self, version: Version, tiles: np.ndarray, out: np.ndarray) -> ReadOutcome:
        """Copies a version's tiles end to end into `out`, taking back any later changes, and checks their digests."""
        later = self._since(version)
        _alive = [(other.frames, other.saved.blocks) for other in later]  # first, since the log may give them up
        steps = [(other.state[tiles], other.address[tiles]) for other in later]
        sources, first_whole = self.boxes[tiles], np.full(len(tiles), len(later))
        for at, (states, addresses) in reversed(list(enumerate(steps))):
            saved = (states != PATCHED) & (states >= SAME) & (addresses != 0)
            sources["address"][saved], first_whole[saved] = addresses[saved], at
        targets = end_to_end(sources, out)
        digests = digest.copy(sources, targets)
        for at, (states, addresses) in reversed(list(enumerate(steps))):
            if (patched := (states == PATCHED) & (addresses != 0) & (at < first_whole)).any():
                lengths = later[at].size[tiles[patched]]
                frames = digest.gather(addresses[patched], lengths)
                undone = delta.apply(targets[patched], frames, np.cumsum(lengths), backwards=True)
                digests[patched] += undone.written - undone.replaced

        wrong = ~digest.equal(digests, version.after[tiles])
        if not wrong.any():
            return ReadOutcome.DONE
        now = [other.state[tiles] for other in self._since(version)]
        moved = len(now) != len(steps) or any((a != b).any() for a, (b, _) in zip(now, steps, strict=False))
        if moved or (now and (now[-1] == WRITING).any() and not self.log[-1].done.done()):
            return ReadOutcome.BUSY
        self.audit(tiles[wrong])
        return ReadOutcome.LOST if later else ReadOutcome.DAMAGED

    def audit(self, tiles: np.ndarray) -> None:
        """Marks damaged tiles, so that the next pass writes them whole. One that is being written may be marked too."""
        tiles = tiles[self.valid[tiles]]
        self.valid[tiles[~digest.equal(digest.digests(self.boxes[tiles]), self.digests[tiles])]] = False

    def _since(self, version: Version) -> list[Version]:
        log = self.log
        return log[log.index(version) + 1 :] if version in log else log
