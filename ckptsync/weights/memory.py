"""Large host buffers that do not get the process killed."""

import contextlib
import ctypes
import errno
import logging
import math
import mmap
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ckptsync import descriptors
from ckptsync.errors import ReplicaError
from ckptsync.weights.slice import aligned

HEADROOM = 0.9  # of the available memory, the share that buffers may take
SMALLEST_BLOCK, LARGEST_BLOCK = 1 << 20, 256 << 20

log = logging.getLogger("ckptsync")


def _field(file: Path, name: str) -> int:
    match = re.search(rf"^{name}:?\s+(\d+)", file.read_text(), re.MULTILINE)
    return int(match[1]) if match else 0


def _free_under_each_limit(root: Path) -> Iterator[int]:
    yield _field(root / "proc/meminfo", "MemAvailable") << 10
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # cgroup v2
            mount, limit, usage, cache = "", "memory.max", "memory.current", "inactive_file"
        elif "memory" in controllers.split(","):
            mount, limit, usage = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"
            cache = "total_inactive_file"
        else:
            continue
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):  # any ancestor may set the limit
            folder = root / "sys/fs/cgroup" / mount / level
            if (folder / limit).exists() and (allowed := (folder / limit).read_text().strip()) != "max":
                yield int(allowed) - int((folder / usage).read_text()) + _field(folder / "memory.stat", cache)


def available_bytes(root: Path = Path("/")) -> int:
    """What this process can still take, within the machine's memory and its cgroups' limits."""
    try:
        return min(_free_under_each_limit(root))
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        raise ReplicaError(descriptors.shortage("it cannot find out how much memory is free")) from error


def allocate(nbytes: int, sharers: int = 1) -> np.ndarray:
    """Zeroed bytes: in RAM if `sharers` such buffers fit there, and otherwise in a mapped file."""
    available = available_bytes()
    if nbytes * sharers <= available * HEADROOM:
        pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)  # shared with no other buffer, so they can be pinned
        with contextlib.suppress(OSError):  # a kernel without huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(pages, np.uint8)
    folder = os.environ.get("CKPTSYNC_SPILL_DIR") or "/var/tmp"  # /tmp is often RAM itself
    shortage = f"{nbytes * sharers / 2**30:.2f} GiB of weights do not fit in {available / 2**30:.2f} GiB of free RAM"
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, nbytes)  # a full disk fails here, not as SIGBUS later
            data = np.asarray(np.memmap(file, np.uint8, "r+", shape=nbytes))
    except OSError as error:
        raise ReplicaError(
            f"{shortage}, nor in {folder} ({error.strerror}). Free some memory, or point CKPTSYNC_SPILL_DIR at "
            "a disk with room."
        ) from error
    log.warning("%s, so they are kept in a file under %s. Syncs will be slower.", shortage, folder)
    return data


def in_ram(data: np.ndarray) -> bool:
    """Whether a buffer from `allocate` is in RAM, and not in a mapped file."""
    return not isinstance(data.base, np.memmap)


def discard(addresses: np.ndarray, sizes: np.ndarray) -> None:
    """Gives the whole pages within these spans of `allocate`'s memory back to the system."""
    madvise, page = ctypes.CDLL(None).madvise, mmap.PAGESIZE
    for start, stop in zip((-(-addresses // page)).tolist(), ((addresses + sizes) // page).tolist(), strict=True):
        if start < stop:
            madvise(ctypes.c_void_p(start * page), ctypes.c_size_t((stop - start) * page), mmap.MADV_DONTNEED)


class Room:
    """Memory that is handed out a span at a time, to any thread. It doubles as it fills."""

    def __init__(self, sharers: int = 1, expected: float = math.inf) -> None:
        """`sharers` is as for `allocate`. The room grows past `expected` bytes only if it must."""
        self._sharers, self._expected, self._lock = sharers, expected, threading.Lock()
        self.blocks: list[np.ndarray] = []  # whoever holds this list keeps every span alive
        self._block = self._used = self.taken = 0

    def take(self, sizes: np.ndarray) -> np.ndarray:
        """Hands out a span of each size, and returns their addresses."""
        padded = aligned(sizes)
        addresses, first = np.empty(len(sizes), np.int64), 0
        with self._lock:
            while first < len(sizes):
                ends = np.cumsum(padded[first:])
                if self._block == len(self.blocks):
                    usual = min(max(self.taken, SMALLEST_BLOCK), LARGEST_BLOCK, self._expected - self.taken)
                    self.blocks.append(allocate(int(max(ends[-1], usual)), self._sharers))
                block = self.blocks[self._block]
                if count := int(np.searchsorted(ends, len(block) - self._used, side="right")):
                    addresses[first : first + count] = block.ctypes.data + self._used + ends[:count]
                    first, self._used = first + count, self._used + int(ends[count - 1])
                    self.taken += int(ends[count - 1])
                else:
                    self._block, self._used = self._block + 1, 0
        return np.asarray(addresses - padded)

    def rewind(self) -> None:
        """Gives up the spans, and keeps their memory for the next ones, since fresh pages cost more than a copy."""
        self._block = self._used = self.taken = 0

    def trim(self) -> None:
        """Frees what is not in use."""
        self.blocks = self.blocks[: self._block + 1] if self.taken else []


def at_address(address: int, nbytes: int) -> np.ndarray:
    """An array over the memory at an address, which the caller must keep alive."""
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8)), (nbytes,))
