"""Shared memory, for chunks whose worker runs on the sender's machine.

It is a memfd, which a worker opens through /proc. So only the same user can read it, a container's small /dev/shm
does not limit it, and no file outlives the processes.
"""

import ctypes
import fcntl
import mmap
import os
import secrets
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ckptsync.errors import ReplicaError

SLOTS = 8
SLOT_BYTES = 8 << 20

# Linux's own numbers. A Python built against old headers, as conda's is, has neither these nor `os.memfd_create`.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING, _F_ADD_SEALS, _F_SEAL_SHRINK = 1, 2, 1033, 2


class Door(NamedTuple):
    """How to find a ring. It leads nowhere on another machine, since the name is random."""

    process: int
    descriptor: int
    name: str


@dataclass(eq=False)
class RingSlot:
    """Room for one chunk. It is free again once nothing refers to it, or to any view of its memory."""

    memory: np.ndarray  # SLOT_BYTES of uint8
    start: int  # in the ring


def _create_memfd(name: str) -> int:
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"Cannot create shared memory: {os.strerror(code)}")
    return descriptor


class Ring:
    """A sender's shared memory, in slots of one chunk each."""

    def __init__(self) -> None:
        name = f"ckptsync-{secrets.token_hex(16)}"
        self.door = Door(os.getpid(), _create_memfd(name), name)
        os.fchmod(self.door.descriptor, 0o600)
        os.ftruncate(self.door.descriptor, SLOTS * SLOT_BYTES)
        fcntl.fcntl(self.door.descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK)
        self._memory = np.frombuffer(mmap.mmap(self.door.descriptor, 0), np.uint8)
        self._taken = weakref.WeakValueDictionary[int, np.ndarray]()  # by start

    def take(self) -> RingSlot | None:
        """A free slot, or None if all are in use."""
        for start in range(0, len(self._memory), SLOT_BYTES):
            if start not in self._taken:
                # By way of a memoryview, so that this array is the base of all its views.
                memory = self._taken[start] = np.frombuffer(self._memory.data, np.uint8, SLOT_BYTES, start)
                return RingSlot(memory, start)
        return None

    def close(self) -> None:
        os.close(self.door.descriptor)
        self._memory = np.empty(0, np.uint8)


class RingReader:
    """A worker's read-only mapping of a sender's ring."""

    def __init__(self, descriptor: int) -> None:
        self._memory = memoryview(mmap.mmap(descriptor, SLOTS * SLOT_BYTES, prot=mmap.PROT_READ))

    @classmethod
    def open(cls, door: Door) -> "RingReader | None":
        """Maps the ring, or returns None if it is on another machine or this process may not read it."""
        path = f"/proc/{door.process}/fd/{door.descriptor}"
        try:
            if not door.name.startswith("ckptsync-") or os.readlink(path) != f"/memfd:{door.name} (deleted)":
                return None
            with open(path, "rb", buffering=0) as file:
                return cls(file.fileno())
        except (OSError, ValueError):
            return None

    def read(self, start: int, stop: int) -> np.ndarray:
        """A span of the ring as read-only uint8. It keeps its bytes until the sender hears that they were read."""
        if not 0 <= start <= stop <= len(self._memory):
            raise ReplicaError(f"A chunk names bytes {start} to {stop} of shared memory that has {len(self._memory)}.")
        return np.frombuffer(self._memory[start:stop], np.uint8)
