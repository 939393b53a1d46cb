"""The old bytes of what one update overwrites in a mirror."""

import numpy as np

from ckptsync.receive.memory import allocate

SMALLEST_BLOCK = 1 << 20

Run = tuple[np.ndarray, np.ndarray]  # some bytes of the mirror, and their copy


class Backup:
    """It doubles as it fills. So it takes at most twice what it has held, and never more than `limit` bytes."""

    def __init__(self, limit: int, sharers: int) -> None:
        self._limit, self._sharers = limit, sharers
        self._blocks: list[np.ndarray] = []
        self._unused: list[np.ndarray] = []

    def save(self, data: np.ndarray) -> list[Run]:
        runs = []
        while len(data):
            if not self._unused:
                self._grow(len(data))
            room = self._unused.pop(0)
            size = min(len(room), len(data))
            room[:size] = data[:size]
            runs.append((data[:size], room[:size]))
            if size < len(room):
                self._unused.insert(0, room[size:])
            data = data[size:]
        return runs

    def _grow(self, needed: int) -> None:
        taken = sum(map(len, self._blocks))
        block = allocate(min(max(needed, taken, SMALLEST_BLOCK), self._limit - taken), self._sharers)
        self._blocks.append(block)
        self._unused.append(block)

    def rewind(self) -> None:
        """Gives up the copies, and keeps their memory for the next ones."""
        self._unused = list(self._blocks)

    def free(self) -> None:
        self._blocks, self._unused = [], []
