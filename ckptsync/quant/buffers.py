"""Host buffers for results, recycled once nothing refers to them.

Faulting in fresh pages takes longer than quantizing into them, and a trainer asks for the same sizes at every step.
"""

import weakref
from collections import deque

import numpy as np

MIN_BYTES = 1 << 20  # malloc recycles smaller ones well enough
MAX_IDLE_BYTES = 512 << 20

# No lock: a finalizer can run inside any allocation, and each use of the deque is one atomic call.
_idle: deque[np.ndarray] = deque()


def empty_bytes(nbytes: int) -> np.ndarray:
    if not MIN_BYTES <= nbytes <= MAX_IDLE_BYTES:
        return np.empty(nbytes, np.uint8)
    for _ in range(len(_idle)):
        if (block := _take_oldest()) is None or len(block) == nbytes:
            break
        _idle.append(block)
    else:
        block = None
    if block is None:
        block = np.empty(nbytes, np.uint8)
    # Views of `lent` keep `lent` itself alive, because a memoryview stands between it and the block.
    lent = np.frombuffer(block.data, np.uint8)
    weakref.finalize(lent, _give_back, block).atexit = False
    return lent


def _take_oldest() -> np.ndarray | None:
    try:
        return _idle.popleft()
    except IndexError:
        return None


def _give_back(block: np.ndarray) -> None:
    _idle.append(block)
    excess = sum(map(len, _idle.copy())) - MAX_IDLE_BYTES
    while excess > 0 and (oldest := _take_oldest()) is not None:
        excess -= len(oldest)
