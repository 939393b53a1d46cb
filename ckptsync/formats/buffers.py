"""Host buffers for results, recycled once nothing refers to them.

Faulting in fresh pages can take longer than quantizing into them, and a trainer asks for the same sizes at every step.
"""

import weakref
from collections import deque

import numpy as np

MIN_BYTES = 1 << 17  # malloc recycles smaller ones well enough
MAX_IDLE_BYTES = 512 << 20


class Pool:
    """Lends byte arrays, and takes each back when its last view is gone.

    It has no lock, because a finalizer can run inside any allocation. Each use of a dict or deque is one atomic call.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._idle: dict[int, deque[np.ndarray]] = {}  # by size

    @property
    def idle_bytes(self) -> int:
        return sum(size * len(blocks) for size, blocks in self._idle.copy().items())

    def take(self, nbytes: int) -> np.ndarray:
        if not MIN_BYTES <= nbytes <= self._limit:
            return np.empty(nbytes, np.uint8)
        try:
            block = self._idle[nbytes].pop()
        except LookupError:
            block = np.empty(nbytes, np.uint8)
        # Views of `lent` keep `lent` itself alive, because a memoryview stands between it and the block.
        lent = np.frombuffer(block.data, np.uint8)
        weakref.finalize(lent, self._give_back, block).atexit = False
        return lent

    def _give_back(self, block: np.ndarray) -> None:
        self._idle.setdefault(len(block), deque()).append(block)
        while self.idle_bytes > self._limit:
            size, blocks = next(iter(self._idle.copy().items()), (0, deque()))
            try:
                blocks.popleft()
            except IndexError:
                self._idle.pop(size, None)


COMMON = Pool(MAX_IDLE_BYTES)
