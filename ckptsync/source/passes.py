"""Running the pass over the mirror: on the host's threads, or on a GPU with only its results brought over."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import torch

from ckptsync.device.threads import MOST_SHARED_THREADS, run_each, share_cores, thread_count
from ckptsync.errors import ReplicaError
from ckptsync.handoff import Lanes, Promise
from ckptsync.source import host_pass, resident
from ckptsync.weights import delta
from ckptsync.weights.boxes import batches, grown
from ckptsync.weights.digest import equal
from ckptsync.weights.mirror import IDLE_SHARE, LOG_BYTES, Mirror
from ckptsync.weights.version import UNTOUCHED, WRITING, Version

BATCH_BYTES = 8 << 20  # that a thread takes at a time at the start and the end of a pass
MOST_BATCHES = 6  # that it takes at a time in between, since Python runs slowly after the pass has emptied the caches
NEWS_BYTES = 1 << 18  # of frames or whole tiles, for each time that the sender is woken
SAMPLE_BYTES = 16 << 20  # of a model, before a whole step may be judged dense
TILE_DENSEST = 0.25  # past this share of changed bytes, a frame saves too little
# Measured, beside the time on the link. A byte that goes whole passes one thread on each side. A change costs CPU time,
# which the threads of both sides share.
WHOLE_S, CHANGE_S, BYTES_A_CHANGE = 0.45e-9, 40e-9, 1.2

T = TypeVar("T")


def densest_for(encoding: str, seconds_a_byte: float | None) -> float | None:
    """The share of changed bytes at which a delta takes as long as sending everything, on a link of that speed.

    `seconds_a_byte` is None for a store, where bytes cost room as well as time. The result is None if `encoding` asks
    for deltas always, and 0 if for none.
    """
    if encoding != "auto":
        return None if encoding == "delta" else 0.0
    if seconds_a_byte is None:
        return TILE_DENSEST
    change_s = CHANGE_S / min(max(thread_count(), 2), MOST_SHARED_THREADS)
    return min((WHOLE_S + seconds_a_byte) / (change_s + BYTES_A_CHANGE * seconds_a_byte), TILE_DENSEST)


def tiles_of(jobs: np.ndarray) -> np.ndarray:
    """The numbers of the tiles that the jobs write, their scales included."""
    return np.concatenate([jobs["tile"], jobs["scales"][jobs["scales"] >= 0]])


def _schedule(lengths: np.ndarray, threads: int) -> list[slice]:
    """Divides jobs into runs: small at first to show a dense step early, and at the end so threads finish together."""
    total = int(lengths.sum())
    small = batches(lengths, min(BATCH_BYTES, max(total // threads, BATCH_BYTES // 16)))
    runs, at = [], 0
    while at < len(small):
        count = max(min(at // threads, (len(small) - at) // (2 * threads), MOST_BATCHES), 1)
        runs.append(slice(small[at].start, small[at + count - 1].stop))
        at += count
    return runs


class Pass:
    """Writes one version. Its methods run on a thread of their own, where no Ctrl-C can stop them halfway."""

    def __init__(
        self,
        mirror: Mirror,
        version: Version,
        base: Version | None,
        wake: Callable[[], None],
        densest: float | None,
        keeps_old_bytes: bool,
    ) -> None:
        """`densest` is the share of changed bytes past which the step goes whole: 0 for always, and None for never."""
        self.mirror, self.version, self._base, self._wake, self._densest = mirror, version, base, wake, densest
        self.tile_densest = 1.0
        if densest is not None:
            self.tile_densest = TILE_DENSEST if densest else 0.0
        size = mirror.nbytes
        self._sample = max(SAMPLE_BYTES, size // 32)
        self._room = np.inf if keeps_old_bytes else IDLE_SHARE * size + LOG_BYTES
        self._main_dtype = mirror.main_dtype
        self._counts: list[tuple[int, int]] = []  # bytes of that dtype compared, and changed
        self._goes_whole, self._untold = densest == 0, 0
        self.abandoned = False

    def run(self, jobs: np.ndarray) -> np.ndarray:
        """Does jobs whose sources are in host memory. Returns the tiles of those that met NaN or infinity."""
        if self._base:
            self.mirror.inherit(tiles_of(jobs), self._base)
        faults = [np.empty(0, np.int64)]

        def write(run: slice) -> None:
            if not self.abandoned:
                faults.append(self._run_batch(jobs[run]))

        run_each(write, _schedule(self.mirror.sizes[jobs["tile"]], thread_count()))
        return np.concatenate(faults)

    def _run_batch(self, jobs: np.ndarray) -> np.ndarray:
        mirror, version = self.mirror, self.version
        is_valid = mirror.valid[jobs["tile"]] & (mirror.valid[jobs["scales"]] | (jobs["scales"] < 0))
        finite, whole = np.ones(len(jobs), bool), ~is_valid | self._goes_whole
        mirror.open(version, tiles_of(jobs))
        if len(compared := jobs[~whole]):
            changes, finite[~whole], dense = host_pass.step(compared, mirror.boxes, self.tile_densest, mirror.digests)
            mirror.note_delta(version, tiles_of(compared[~dense]), changes)
            self._judge(compared, changes, dense)
            self._tell(len(changes.frames))
            whole[~whole] = dense
        if whole.any():
            finite[whole] = self._replace(jobs[whole], is_valid[whole])
            self._tell(int(mirror.sizes[jobs["tile"][whole]].sum()))
        return np.asarray(jobs["tile"][~finite])

    def _tell(self, nbytes: int) -> None:
        """Wakes the sender once enough new bytes are ready."""
        self._untold += nbytes
        if self._untold >= NEWS_BYTES:
            self._untold = 0
            self.version.news += 1
            self._wake()

    def _judge(self, jobs: np.ndarray, changes: delta.Delta, dense: np.ndarray) -> None:
        """Decides whether the rest of the step goes whole.

        Only tiles of the model's main dtype count. What a quantized model keeps in BF16 changes far more often, and
        tends to come first.
        """
        if self._densest and (self.mirror.dtypes[jobs["tile"]] == self._main_dtype).all():
            lengths = self.mirror.sizes[jobs["tile"]]
            self._counts.append((int(lengths.sum()), changes.count + int(lengths[dense].sum() * TILE_DENSEST)))
            compared, changed = map(sum, zip(*self._counts[-64:], strict=True))
            self._goes_whole |= compared >= min(self._sample, 32 * BATCH_BYTES) and changed > self._densest * compared

    def _replace(self, jobs: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
        """Writes tiles whole, and saves their old bytes as far as there is room. Returns which jobs were finite."""
        mirror, version = self.mirror, self.version
        tiles = np.column_stack([jobs["tile"], jobs["scales"]])
        real, saves = tiles >= 0, np.zeros(tiles.shape, np.int64)
        lengths = mirror.sizes[tiles] * (real & is_valid[:, None])
        kept = (lengths > 0) & (np.cumsum(lengths.sum(1)) <= self._room - version.saved.taken)[:, None]
        with contextlib.suppress(ReplicaError):  # no memory: the version before is then lost, which is no harm
            saves[kept] = version.saved.take(lengths[kept])
        digests, finite = host_pass.overwrite(jobs, mirror.boxes, saves)
        mirror.note_replaced(version, tiles[real], digests[real], saves[real])
        return finite

    def record(self, found: resident.Found) -> None:
        """Writes a GPU's changes to the mirror. A tile stays open if they do not add up: a copy of it is damaged."""
        ends = np.cumsum(found.counts)

        def write(run: slice) -> None:
            own, tiles = slice(ends[run.start] - found.counts[run.start], ends[run.stop - 1]), found.numbers[run]
            self.mirror.open(self.version, tiles)
            changes = delta.record(
                self.mirror.boxes, tiles, found.counts[run], found.offsets[own], found.values[own], found.moves[run]
            )
            self.mirror.note_delta(self.version, changes.numbers, changes)
            self._tell(len(changes.frames))

        run_each(write, batches(found.counts, NEWS_BYTES))


class Device:
    """One GPU's copy of the mirror, and which of its tiles are known to equal the host's."""

    def __init__(self, device: torch.device, mirror: Mirror, free_share: float) -> None:
        share_cores(max(torch.accelerator.device_count(), 1))  # torchrun, too, gives each rank one thread
        self._mirror, self.resident = mirror, resident.Resident(device, mirror.boxes[:0], free_share)
        self._digests = np.zeros((0, 2), np.uint64)  # that the host's tiles had when they were equal
        self._known, self._launched = np.zeros(0, bool), np.zeros(0, bool)

    def begin(self) -> None:
        self.resident.forget()
        self.resident.keep(self._mirror.valid[: len(self._known)])
        self._known[self._launched] = False
        self._launched[:] = False

    def launch(self, jobs: np.ndarray) -> None:
        if (count := len(self._mirror.tiles)) > len(self._known):
            self.resident.grow(self._mirror.boxes[:count])
            columns = self._digests, self._known, self._launched
            self._digests, self._known, self._launched = (grown(column, count) for column in columns)
        self._launched[tiles_of(jobs)] = True
        self.resident.launch(jobs)

    def bring_over(self, writer: Pass) -> None:
        mirror, tiles, count = self._mirror, np.flatnonzero(self._launched), len(self._known)
        current = self._known & mirror.valid[:count] & equal(self._digests, mirror.digests[:count])

        def arrivals() -> Iterator[resident.Found | np.ndarray]:
            yield from self.resident.collect(~current, writer.tile_densest)
            yield from self.resident.fetch(tiles[writer.version.state[tiles] == WRITING])

        for found in arrivals():
            if writer.abandoned:
                return
            if isinstance(found, resident.Found):
                writer.record(found)
            else:
                writer.run(found)
        mirror.note_same(writer.version, tiles[writer.version.state[tiles] == UNTOUCHED])
        self._digests[tiles], self._known[tiles], self._launched[:] = mirror.digests[tiles], True, False


class Passes:
    """What a publisher keeps from one pass to the next."""

    def __init__(self) -> None:
        self.mirror = Mirror()
        self.devices: dict[torch.device, Device] = {}
        self.free_share = resident.FREE_SHARE  # of a GPU's free memory, which its copy of the mirror may take
        self._lane = Lanes("ckptsync-encoder")
        self._current: Pass | None = None

    def later(self, work: Callable[..., T], *args: object) -> Promise[T]:
        return self._lane.submit(functools.partial(work, *args))

    def wait(self) -> None:
        self._lane.drain()

    def begin(
        self,
        version: Version,
        base: Version | None,
        wake: Callable[[], None],
        densest: float | None,
        keeps_old_bytes: bool,
    ) -> Pass:
        if self._current:
            self._current.version.fail(KeyboardInterrupt())  # unless it has ended, as it should have
        for device in self.devices.values():
            device.begin()
        self._current = Pass(self.mirror, version, base, wake, densest, keeps_old_bytes)
        return self._current

    def abandon(self) -> None:
        """Stops the current pass. After this, nothing reads the source or writes the mirror."""
        if self._current:
            self._current.abandoned = True
        for device in self.devices.values():
            device.resident.finish()
        self._lane.drain()

    def close(self) -> None:
        self._lane.close()
        self.devices.clear()
