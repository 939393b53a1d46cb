"""The chunks that bring one worker's parts from what it holds to a version."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ckptsync import limits
from ckptsync.errors import ReplicaError
from ckptsync.formats.buffers import COMMON
from ckptsync.transport.base import Payload, Peer
from ckptsync.transport.messages import Changes, Message, Whole
from ckptsync.transport.shared import SLOT_BYTES, Ring, RingSlot
from ckptsync.weights import digest
from ckptsync.weights.boxes import batches, cut, end_to_end, is_flat, sizes, table
from ckptsync.weights.layout import Layout
from ckptsync.weights.mirror import Mirror, ReadOutcome
from ckptsync.weights.parts import Listing, combined, key_of
from ckptsync.weights.version import PATCHED, SAME, UNTOUCHED, Version

CHUNK_BYTES = SLOT_BYTES
FRAMES_SHARE = 1 / 8  # of that, for a chunk of changes, so that the worker applies one while the next is made
RECENT = 6  # chunks that are kept for workers that are a little behind the first
PART_BYTES = limits.CHANGES.most  # a larger tile is sent in pieces, and never as a delta
CHAIN_SHARE = 0.25  # of a tile's size: the most that the frames of several steps may take


class GoneError(Exception):
    """The rank no longer has the version."""


class Route:
    """How a version's tiles fall on one layout. Its parts are whole tiles, unless the layout came after the cut."""

    def __init__(self, mirror: Mirror, version: Version, layout: Layout) -> None:
        self._listed = version.listed
        listed = set(version.listed.tolist())  # the mirror may grow meanwhile
        self.listing: Listing = []
        found = []
        for number, piece in enumerate(layout.slices):
            for form in (piece, piece.unquantized()) if piece.scheme else (piece,):
                for tile, shared in mirror.overlapping(form):
                    if tile not in listed:
                        continue
                    is_usual = (shared.nbytes <= PART_BYTES and is_flat(shared)) or form is not piece
                    parts = [shared] if is_usual else cut(shared, (1,) * len(piece.shape), PART_BYTES, PART_BYTES)
                    for part in parts:
                        self.listing.append((number, None if part.box == piece.box else part.box, form is not piece))
                        found.append((part, tile))
        limits.PARTS.check(len(found), "This rank's share")
        self.key = key_of(layout, self.listing)
        self.tiles = np.array([tile for _, tile in found], np.int64)
        self.boxes = table((part, mirror.tiles[tile].box, 0) for part, tile in found)  # each from its tile's start
        self.sizes = sizes(self.boxes)
        self.exact = self.sizes == mirror.sizes[self.tiles]
        self.takes_deltas = self.exact & ~np.array([unquantized for _, _, unquantized in self.listing], bool)

    def serves(self, version: Version) -> bool:
        return version.listed is self._listed or np.array_equal(version.listed, self._listed)


@dataclass(eq=False)
class Chunk:
    header: Callable[[int, int], Message]  # of the attempt and the chunk's number
    data: np.ndarray  # empty if the worker turned out to have it all
    is_whole: bool
    slot: RingSlot | None = None  # where it lies in shared memory

    def __post_init__(self) -> None:
        self.payload = None if self.slot else Payload([self.data])


class _Step(NamedTuple):
    parts: np.ndarray
    version: Version | None  # whose frames they get; None if they go whole


class Transfer:
    """The chunks for all workers that hold the same bytes and fetch the same version.

    It lists them as the version is written, and makes each only when a worker is ready for it.
    """

    def __init__(self, mirror: Mirror, version: Version, route: Route, held: bytes, chunk_bytes: int) -> None:
        if len(held) != 16 * len(route.tiles):
            raise ReplicaError("The worker did not give a digest for each part.")
        self._mirror, self.version, self._route, self._chunk_bytes = mirror, version, route, chunk_bytes
        self._held = np.frombuffer(held, np.uint64).reshape(-1, 2)
        self._target = self._held.copy()
        self._waiting = np.arange(len(route.tiles))  # the parts that the version does not have yet
        self._is_listed, self._news = False, 0
        self._steps: list[_Step] = []
        self._made = weakref.WeakValueDictionary[tuple[int, bool], Chunk]()
        self._recent: deque[Chunk] = deque(maxlen=RECENT)
        self.readers: dict[Peer, int] = {}  # the chunk that each needs next
        self._counted = 0  # the steps whose chunks have been made at least once
        self.size = self.patched = self.whole = 0  # bytes of weights: in all, and carried by each encoding so far

    def catch_up(self) -> None:
        """Lists the chunks for the tiles that have been written since the last call."""
        version, route = self.version, self._route
        if self._is_listed or (version.news == self._news and not version.done.done()):
            return
        self._news = version.news
        if (is_done := version.done.done()) and (failure := version.done.exception()):
            raise ReplicaError(str(failure))
        is_ready = version.state[route.tiles[self._waiting]] >= SAME
        parts, self._waiting, self._is_listed = self._waiting[is_ready], self._waiting[~is_ready], is_done
        self._target[parts] = wanted = version.after.take(route.tiles[parts], 0)
        parts = parts[~(route.exact[parts] & digest.equal(wanted, self._held.take(parts, 0)))]
        if not len(parts):
            return
        self.size += int(route.sizes[parts].sum())
        is_patched, chain = self._chain(parts)
        self.patched += int(route.sizes[parts[is_patched]].sum())
        for earlier, chosen in chain:
            own = parts[chosen & is_patched]
            runs = batches(earlier.size[route.tiles[own]], int(self._chunk_bytes * FRAMES_SHARE))
            self._steps += [_Step(own[run], earlier) for run in runs]
        own = parts[~is_patched]
        self._steps += [_Step(own[run], None) for run in batches(route.sizes[own], self._chunk_bytes)]

    def _chain(self, parts: np.ndarray) -> tuple[np.ndarray, list[tuple[Version, np.ndarray]]]:
        """Finds the parts for which the log leads from the worker's bytes to this version, and the frames that do."""
        tiles, held, log = self._route.tiles[parts], self._held.take(parts, 0), self._mirror.log
        wanted, is_open = self._target.take(parts, 0), self._route.takes_deltas[parts]
        found, nbytes, chain = np.zeros(len(parts), bool), np.zeros(len(parts), np.int64), []
        for earlier in reversed(log[: log.index(self.version) + 1] if self.version in log else []):
            states = earlier.state[tiles]
            has_frame = (states == PATCHED) & (earlier.address[tiles] != 0)
            has_frame &= digest.equal(earlier.after.take(tiles, 0), wanted)
            is_open &= has_frame | (states == SAME) | (states == UNTOUCHED)
            is_first = nbytes == 0
            nbytes += earlier.size[tiles] * (is_open & has_frame)
            is_open &= is_first | (nbytes <= CHAIN_SHARE * self._route.sizes[parts] + 64)
            chosen = is_open & has_frame
            wanted = np.where(chosen[:, None], earlier.before.take(tiles, 0), wanted)
            chain.append((earlier, chosen))
            found |= chosen & digest.equal(wanted, held)
            is_open &= ~found
            if not is_open.any():
                break
        return found, chain[::-1]

    def would_leave_behind(self, number: int) -> bool:
        """Whether making that chunk would drop the one that another worker needs next."""
        is_new = number == self._counted < len(self._steps)
        return is_new and self._steps[number].version is None and number - RECENT in self.readers.values()

    def chunk(self, number: int, ring: Ring | None) -> Chunk | None:
        """The chunk with that number, or None if it cannot be made yet or there are no more."""
        if number >= len(self._steps):
            return None
        parts, earlier = self._steps[number]
        if chunk := self._made.get((number, False)) or (ring and self._made.get((number, True))):
            return chunk
        chunk = self._changes(parts, earlier) if earlier else self._whole(parts, ring)
        if chunk:
            self._made[number, chunk.slot is not None] = chunk
            is_new = number == self._counted
            if is_new and len(self.readers) > 1:
                self._recent.append(chunk)
            if is_new and chunk.is_whole:
                self.whole += len(chunk.data)
            self._counted = max(self._counted, number + 1)
        return chunk

    def _changes(self, parts: np.ndarray, earlier: Version) -> Chunk:
        _alive, tiles = earlier.frames, self._route.tiles[parts]
        addresses, lengths = earlier.address[tiles], earlier.size[tiles]
        if not addresses.all():
            raise GoneError
        replaced = earlier.replaced.take(tiles, 0).sum(0, dtype=np.uint64).tobytes()
        header = partial(Changes, parts=parts.tolist(), sizes=lengths.tolist(), replaced=replaced)
        return Chunk(header, digest.gather(addresses, lengths), is_whole=False)

    def _whole(self, parts: np.ndarray, ring: Ring | None) -> Chunk | None:
        route, nbytes = self._route, int(self._route.sizes[parts].sum())
        slot = ring.take() if ring and nbytes <= SLOT_BYTES else None
        data = slot.memory if slot else COMMON.take(max(nbytes, self._chunk_bytes))
        if route.exact[parts].all():
            if not self._read(route.tiles[parts], data):
                return None
        else:
            tiles, places = np.unique(route.tiles[parts], return_inverse=True)
            spare = np.empty(self._mirror.sizes[tiles].sum(), np.uint8)
            if not self._read(tiles, spare):
                return None
            boxes = route.boxes[parts]
            boxes["address"] += end_to_end(self._mirror.boxes[tiles], spare)["address"][places]
            self._target[parts] = digest.digests(boxes)
            differs = ~digest.equal(self._target[parts], self._held[parts])
            parts, boxes = parts[differs], boxes[differs]
            digest.copy(boxes, end_to_end(boxes, data))
            nbytes = int(sizes(boxes).sum())
        span = (slot.start, slot.start + nbytes) if slot else None
        return Chunk(partial(Whole, parts=parts.tolist(), span=span), data[:nbytes], True, slot)

    def _read(self, tiles: np.ndarray, data: np.ndarray) -> bool:
        outcome = self._mirror.read(self.version, tiles, data)
        if outcome is ReadOutcome.LOST:
            raise GoneError
        if outcome is ReadOutcome.DAMAGED:
            raise ReplicaError("its own copy of the weights was found damaged. Publish the whole model again.")
        return outcome is ReadOutcome.DONE

    def audit(self, chunks: Iterable[int]) -> None:
        """Checks the tiles of some chunks for damage. One did not fit the worker, which may be this side's fault."""
        for number in chunks:
            self._mirror.audit(self._route.tiles[self._steps[number].parts])

    def ending(self, chunks: int) -> tuple[bytes, list[int]] | None:
        """Once `chunks` are all there are: the digest that the parts must have, and those that the version lacks."""
        if not self._is_listed or chunks < len(self._steps):
            return None
        return combined(self._target), self._waiting.tolist()
