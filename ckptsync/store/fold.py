"""Making tiles' bytes from a trail: each base is read and checked, and then takes all its frames."""

import functools
from collections.abc import Generator
from typing import Any

import numpy as np
from numpy import int64 as i64
from numpy import uint8 as u8

from ckptsync import limits
from ckptsync.device.jit import cached_njit
from ckptsync.device.native import pointer, scratch, table
from ckptsync.device.threads import thread_count
from ckptsync.handoff import ahead
from ckptsync.store.chain import REQUESTS
from ckptsync.store.spans import IN_FILE, by_object
from ckptsync.store.trail import Trail
from ckptsync.weights import digest, frame
from ckptsync.weights.boxes import BOX, batches, end_to_end
from ckptsync.weights.memory import available_bytes

BATCH_BYTES = 8 << 20  # that one thread reads and folds
LEAST_THREADS = 4  # for a folder, which may be a mount that makes them wait
# Frames are fetched in rounds, each of which may have to ask every pack again. So a round is as large as memory allows.
LEAST_ROUND_BYTES = 256 << 20
ROUND_SHARE = 1 / 16  # of free memory


def batched(trail: Trail, tiles: np.ndarray) -> list[np.ndarray]:
    """Splits tiles into batches, each of which is all held or lies in one object.

    Strips that lie among each other in a file stay in one batch, so that they are read together.
    """
    held, stored = tiles[trail.is_held[tiles]], tiles[~trail.is_held[tiles]]
    work = [held[run] for run in batches(trail.selection.sizes[held], BATCH_BYTES)]
    for numbers in by_object(trail.bases.take(stored)):
        own = stored[numbers]
        starts = trail.bases["offset"][own]
        stops = np.maximum.accumulate(starts + trail.bases["size"][own])
        edges = np.concatenate([[0], np.flatnonzero(starts[1:] >= stops[:-1]) + 1, [len(own)]])
        runs = batches(stops[edges[1:] - 1] - starts[edges[:-1]], BATCH_BYTES)
        work += [own[edges[run.start] : edges[run.stop]] for run in runs]
    return work


def folded(trail: Trail, work: list[np.ndarray]) -> Generator[tuple[np.ndarray, np.ndarray], None, None]:
    """Yields each batch of tiles, with their checked bytes end to end."""
    if not work:
        return
    threads = min(max(thread_count() + 1, LEAST_THREADS), REQUESTS) if trail.selection.chain.bucket.folder else REQUESTS
    lengths = np.array([trail.frame_bytes[tiles].sum() for tiles in work], np.int64)
    addresses, most = np.zeros(len(trail.frames), np.int64), LEAST_ROUND_BYTES
    if lengths.sum() > most:
        most = max(most, int(ROUND_SHARE * available_bytes()))
    for run in batches(lengths, most):
        numbers, _ = trail.frames_of(np.concatenate(work[run]))
        addresses[numbers], memory = trail.objects.read_frames(trail.frames.take(numbers))
        yield from ahead(functools.partial(_fold, trail, addresses, memory), work[run], threads)
        del memory


def _fold(trail: Trail, addresses: np.ndarray, _alive: object, tiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    selection = trail.selection
    data, digests = _bases(trail, tiles)
    numbers, counts = trail.frames_of(tiles)
    if len(numbers):
        boxes, sizes = end_to_end(selection.boxes.take(tiles), data), trail.frames["size"][numbers]
        most = min(8 * int(sizes.max()), int(selection.sizes[tiles].max()), limits.CHANGES.most)
        work, frames = scratch(frame.WORK + 9 * most), (table(counts, i64), addresses[numbers], table(sizes, i64))
        if not _add_frames(table(boxes, BOX), *frames, most, digests.ctypes.data, work.ctypes.data):
            raise trail.damaged("builds on a damaged delta")
    if len(wrong := tiles[~digest.equal(digests, trail.digests[tiles])]):
        raise trail.misfit(wrong[0])
    return tiles, data


def _bases(trail: Trail, tiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bases of a batch of tiles: their bytes end to end, and their digests."""
    sources, sizes, bases = trail.selection.boxes.take(tiles), trail.selection.sizes[tiles], trail.bases.take(tiles)
    data = np.empty(sizes.sum(), np.uint8)
    if trail.is_held[tiles[0]]:
        return data, digest.copy(sources, end_to_end(sources, data))
    sources["address"], _alive = trail.objects.read(bases)
    sources["pitch"] = np.where(bases["kind"] == IN_FILE, sources["stride"], sources["width"])
    digests = digest.copy(sources, end_to_end(sources, data))
    if not digest.equal(digests, bases["digest"]).all():
        raise trail.objects.damaged(bases[0])
    trail.objects.check_seals(bases, data, sizes)
    return data, digests


@cached_njit(nogil=True)
def _add_frames(boxes: Any, counts: Any, starts: Any, sizes: Any, most: int, sums: int, work: int) -> bool:
    """Applies to each box its count of frames, and digests it anew. Returns whether all frames were well-formed.

    One digest of the box costs less than following it through every change, as `delta.apply` does.
    """
    offsets_at, differences_at, first = work + frame.WORK, work + frame.WORK + 8 * most, 0
    offsets, differences = pointer(offsets_at, i64), pointer(differences_at, u8)
    for i in range(len(boxes)):
        size, memory = boxes[i].rows * boxes[i].width, pointer(boxes[i].address, u8)
        for j in range(first, first + counts[i]):
            start, stop = starts[j], starts[j] + sizes[j]
            count = frame.count_of(start, stop)
            if not (0 < count <= most and frame.decode(start, stop, size, offsets_at, differences_at, work)):
                return False
            for change in range(count):
                memory[offsets[change]] += differences[change]
        if counts[i]:
            pointer(sums, i64)[2 * i] = pointer(sums, i64)[2 * i + 1] = 0
            digest.fill(boxes[i], i64(0), size, i64(0), i64(0), sums + 16 * i)
        first += counts[i]
    return True
