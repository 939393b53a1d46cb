"""A server's standing, where each of its API servers can read it without asking the engine."""

import contextlib
import fcntl
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ckptsync.replica.standing import View

STARTING = View(refusal="The server is still starting.")
NOTICE_BYTES = 1 << 15  # always written in full, so that a disk that fills up later cannot refuse a change


class Notice:
    """Holds the standing in memory, for a server of one process."""

    def __init__(self) -> None:
        self._view = STARTING

    def post(self, view: View) -> None:
        self._view = view

    def read(self) -> View:
        return self._view


class SharedNotice:
    """Holds the standing in a file, in the folder that vLLM's API servers share for their metrics."""

    def __init__(self) -> None:
        parent = os.getppid()  # the folder may be the user's, and hold the files of other runs
        name = f"ckptsync-{parent}-{_start_ticks(parent)}.json"
        self._file = os.open(Path(os.environ["PROMETHEUS_MULTIPROC_DIR"], name), os.O_RDWR | os.O_CREAT, 0o600)
        self._lock = threading.Lock()  # a file's lock does not keep a process's own threads apart

    @contextlib.contextmanager
    def _locked(self, kind: int) -> Iterator[None]:
        with self._lock:
            fcntl.flock(self._file, kind)
            try:
                yield
            finally:
                fcntl.flock(self._file, fcntl.LOCK_UN)

    def post(self, view: View) -> None:
        with self._locked(fcntl.LOCK_EX):
            os.pwrite(self._file, msgspec.json.encode(view).ljust(NOTICE_BYTES), 0)

    def read(self) -> View:
        with self._locked(fcntl.LOCK_SH):
            text = os.pread(self._file, NOTICE_BYTES, 0)
        return msgspec.json.decode(text, type=View) if text else STARTING


def _start_ticks(pid: int) -> str:
    """When a process began. Unlike a date, this does not move with the clock."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
