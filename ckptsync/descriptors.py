"""Staying clear of the limit on open files, at which libzmq aborts the process in several places."""

import contextlib
import errno
import fcntl
import os
import resource
import threading
from collections.abc import Iterator

from ckptsync.errors import ReplicaError

SPARE = 16  # descriptors that are left to the rest of the process
TO_OPEN = 16  # descriptors that a listener or a dialer takes, with its context
PLENTY = 128  # descriptors that must be free for ZMQ to get more threads, which take two each

_locks: dict[int, threading.Lock] = {}  # by process, since a fork may copy one that is held


def has_room(wanted: int) -> bool:
    """Whether `wanted` more files can be opened. The test holds two at most, so it does not use them up itself."""
    try:
        first = number = os.open(os.devnull, os.O_RDONLY)
        try:
            for _ in range(wanted - 1):
                number = fcntl.fcntl(first, fcntl.F_DUPFD_CLOEXEC, number + 1)
                os.close(number)
        finally:
            os.close(first)
    except OSError as error:
        return error.errno not in (errno.EMFILE, errno.ENFILE, errno.EINVAL)  # the last for a number past the limit
    return True


def shortage(consequence: str) -> str:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return f"This process is at its limit of {limit} open files, so {consequence}. Raise it with `ulimit -n`."


def require(wanted: int, consequence: str) -> None:
    if not has_room(wanted):
        raise ReplicaError(shortage(consequence))


@contextlib.contextmanager
def opening(consequence: str) -> Iterator[None]:
    """Checks that there is room for a ZMQ context, and keeps other threads from counting on the same room."""
    with _locks.setdefault(os.getpid(), threading.Lock()):
        require(TO_OPEN + SPARE, consequence)
        yield
