"""The delta codec: where bytes changed, and by how much.

A patch is five zstd frames: four byte planes of the gaps between changed positions, and the
differences modulo 256. Most FP8 changes are one step up or down, so differences compress better than XOR.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import zstandard

from ckptsync.device.jit import cached_njit
from ckptsync.errors import ReplicaError
from ckptsync.wire import limits

MAX_GAP = (1 << 32) - 1
PLANES = 5
SAMPLE_STRIDE = 4099  # a prime, so that a sample falls on all columns

Changes = tuple[np.ndarray, np.ndarray]  # rising int64 positions, uint8 differences


@cached_njit(nogil=True)
def _scan(old: Any, new: Any, origin: int, positions: Any, differences: Any) -> int:
    old_words, new_words, count = old.view(np.uint64), new.view(np.uint64), 0
    for word in range(len(old_words)):
        if old_words[word] != new_words[word]:
            if count + 8 > len(positions):
                return -1
            for i in range(8 * word, 8 * word + 8):  # stores blindly, to spare a mispredicted branch
                positions[count], differences[count] = origin + i, new[i] - old[i]
                count += new[i] != old[i]
    return count


def find_changes(old: np.ndarray, new: np.ndarray, origin: int, limit: int) -> Changes | None:
    """Positions count from `origin`. Gives up, with None, once past `limit` changes or if a sample shows far more."""
    if old.shape != new.shape or len(old) % 8:
        raise ValueError("a delta compares whole words of equal buffers")
    sample = slice(None, None, SAMPLE_STRIDE)
    if len(old) > 256 * SAMPLE_STRIDE and np.count_nonzero(old[sample] != new[sample]) * SAMPLE_STRIDE > 2 * limit:
        return None
    positions, differences = np.empty(limit + 8, np.int64), np.empty(limit + 8, np.uint8)
    count = _scan(old, new, origin, positions, differences)
    return None if count < 0 else (positions[:count].copy(), differences[:count].copy())


def compose(steps: Sequence[Changes]) -> Changes:
    """The changes that several steps make together."""
    positions, differences = (np.concatenate(column) for column in zip(*steps, strict=True))
    if len(steps) > 1:
        positions, slots = np.unique(positions, return_inverse=True)
        totals = np.zeros(len(positions), np.uint8)
        np.add.at(totals, slots, differences)
        positions, differences = positions[totals != 0], totals[totals != 0]
    return positions.astype(np.int64), differences


def encode(changes: Changes) -> list[bytes]:
    """The first position travels beside the frames."""
    positions, differences = changes
    gaps = np.diff(positions, prepend=positions[0]).astype("<u4")
    compressor = zstandard.ZstdCompressor(level=1)
    planes = *gaps.view(np.uint8).reshape(-1, 4).T, differences
    # Copied, because zstandard's result keeps a buffer as large as its input.
    return [memoryview(compressor.compress(plane.tobytes())).tobytes() for plane in planes]


def decode(frames: Sequence[Any], first: int, count: int, size: int) -> Changes:
    """Every position that comes back is unique and below `size`."""
    limits.CHANGES.check(count, "A patch")
    try:
        sizes = [zstandard.frame_content_size(frame) for frame in frames]
        if sizes != [count] * PLANES or not 0 <= first < first + count <= size:
            raise ReplicaError("A patch does not match its header.")
        decompressor = zstandard.ZstdDecompressor()
        *planes, differences = (np.frombuffer(decompressor.decompress(frame), np.uint8) for frame in frames)
    except zstandard.ZstdError as error:
        raise ReplicaError(f"A patch is damaged: {error}.") from error
    gaps = np.stack(planes, axis=1).view("<u4")[:, 0]
    positions = first + np.cumsum(gaps, dtype=np.int64)
    if positions[-1] >= size or not gaps[1:].all():
        raise ReplicaError("A patch repeats a position, or reaches past the weights.")
    return positions, differences
