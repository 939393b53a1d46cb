"""Shared memory, for chunks whose worker runs on the sender's machine.

It is a memfd, which a worker opens through /proc. So only the same user can read it, a container's small /dev/shm
does not limit it, and no file outlives the processes.
"""

import ctypes
import fcntl
import mmap
import os
import secrets
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ckptsync.transport.base import Payload
from ckptsync.wire.messages import Frames

SLOTS = 8
SLOT_BYTES = 8 << 20

# Linux's own numbers. A Python built against old headers, as conda's is, has neither these nor `os.memfd_create`.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING, _F_ADD_SEALS, _F_SEAL_SHRINK = 1, 2, 1033, 2

Spans = list[tuple[int, int]]  # where each frame starts and stops


class Door(NamedTuple):
    """How to find a ring. It leads nowhere on another machine, since the name is random."""

    process: int
    descriptor: int
    name: str


@dataclass
class _Slot:
    payload: Payload | None = None
    spans: Spans = field(default_factory=list)
    readers: set[Hashable] = field(default_factory=set)


def _create_memfd(name: str) -> int:
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"Cannot create shared memory: {os.strerror(code)}")
    return descriptor


class Ring:
    def __init__(self) -> None:
        name = f"ckptsync-{secrets.token_hex(16)}"
        self.door = Door(os.getpid(), _create_memfd(name), name)
        os.fchmod(self.door.descriptor, 0o600)
        os.ftruncate(self.door.descriptor, SLOTS * SLOT_BYTES)
        fcntl.fcntl(self.door.descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK)
        self._memory = np.frombuffer(mmap.mmap(self.door.descriptor, 0), np.uint8)
        self._slots = [_Slot() for _ in range(SLOTS)]

    def put(self, payload: Payload, reader: Hashable) -> Spans | None:
        """None if there is no room. The frames stay until each of their readers is released."""
        slot = next((slot for slot in self._slots if slot.payload is payload), None)
        if slot is None:
            free = next((number for number, slot in enumerate(self._slots) if not slot.readers), None)
            if free is None or sum(map(len, payload.frames)) > SLOT_BYTES:
                return None
            slot, at = self._slots[free], free * SLOT_BYTES
            slot.payload, slot.spans = payload, []
            for frame in payload.frames:
                self._memory[at : at + len(frame)] = frame
                slot.spans.append((at, at := at + len(frame)))
        slot.readers.add(reader)
        return slot.spans

    def release(self, reader: Hashable) -> None:
        for slot in self._slots:
            slot.readers.discard(reader)
            if not slot.readers:
                slot.payload = None

    def close(self) -> None:
        os.close(self.door.descriptor)
        self._memory = np.empty(0, np.uint8)


class View:
    """A worker's end."""

    def __init__(self, descriptor: int) -> None:
        self._memory = memoryview(mmap.mmap(descriptor, SLOTS * SLOT_BYTES, prot=mmap.PROT_READ))

    @classmethod
    def open(cls, door: Door) -> "View | None":
        """None unless the ring is on this machine, and this process may read it."""
        path = f"/proc/{door.process}/fd/{door.descriptor}"
        try:
            if not door.name.startswith("ckptsync-") or os.readlink(path) != f"/memfd:{door.name} (deleted)":
                return None
            with open(path, "rb", buffering=0) as file:
                return cls(file.fileno())
        except (OSError, ValueError):
            return None

    def frames(self, spans: Spans) -> Frames:
        return [self._memory[start:stop] for start, stop in spans]
