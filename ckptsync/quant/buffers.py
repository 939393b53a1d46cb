"""Host buffers for results, recycled once nothing refers to them.

Faulting in fresh pages can take longer than quantizing into them, and a trainer asks for the same sizes at every step.
"""

import contextlib
import math
import weakref
from collections import deque

import numpy as np

MIN_BYTES = 1 << 17  # malloc recycles smaller ones well enough
MAX_IDLE_BYTES = 512 << 20


class Pool:
    """No lock: a finalizer can run inside any allocation, and each use of a dict or deque here is one atomic call."""

    def __init__(self, limit: float = math.inf) -> None:
        self._limit, self._round = limit, 0
        self._idle: dict[int, deque[tuple[int, np.ndarray]]] = {}  # by size, each with the round that it came back in

    @property
    def idle_bytes(self) -> int:
        return sum(size * len(blocks) for size, blocks in self._idle.copy().items())

    def take(self, nbytes: int) -> np.ndarray:
        if not MIN_BYTES <= nbytes <= self._limit:
            return np.empty(nbytes, np.uint8)
        try:
            _, block = self._idle[nbytes].pop()
        except LookupError:
            block = np.empty(nbytes, np.uint8)
        # Views of `lent` keep `lent` itself alive, because a memoryview stands between it and the block.
        lent = np.frombuffer(block.data, np.uint8)
        weakref.finalize(lent, self._give_back, block).atexit = False
        return lent

    def _give_back(self, block: np.ndarray) -> None:
        self._idle.setdefault(len(block), deque()).append((self._round, block))
        while self._limit < math.inf and self.idle_bytes > self._limit:
            size, blocks = next(iter(self._idle.copy().items()), (0, deque()))
            try:
                blocks.popleft()
            except IndexError:
                self._idle.pop(size, None)

    def next_round(self) -> None:
        """Frees what has lain idle for the whole of the last two rounds."""
        for blocks in self._idle.copy().values():
            with contextlib.suppress(IndexError):
                while blocks[0][0] < self._round - 1:
                    blocks.popleft()
        self._round += 1

    def close(self) -> None:
        self._limit = 0
        self._idle.clear()


COMMON = Pool(MAX_IDLE_BYTES)
