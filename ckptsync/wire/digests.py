"""Content is identified by digest, never by its version label."""

from collections.abc import Iterable

import numpy as np
import xxhash

SIZE = 16
BLANK = bytes(SIZE)  # stands for a slice that holds nothing valid


def digest(data: bytes | np.ndarray) -> bytes:
    return xxhash.xxh3_128_digest(memoryview(data))  # type: ignore[arg-type]


def combine(digests: Iterable[bytes]) -> bytes:
    """One digest for a worker's whole state, so that an update costs no bytes for each slice."""
    return digest(b"".join(digests))
