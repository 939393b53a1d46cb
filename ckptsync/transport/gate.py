"""Where a peer asks before it dials a listener's Unix socket.

libzmq aborts the process if it has no descriptor with which to accept on such a socket. So peers wait at a second
one, which is answered only while there is room.
"""

import contextlib
import socket
import time
from collections import deque

from ckptsync.transport import descriptors
from ckptsync.transport.socket_file import SocketFile

SUFFIX = ".gate"
ARRIVAL_S = 5.0  # for how long room is kept for a peer that was let in


class Gate:
    def __init__(self, path: str, address: str) -> None:
        self._file = SocketFile(path + SUFFIX, address)
        self.socket = self._file.socket
        self._expected: deque[float] = deque()

    def let_one_in(self) -> bool:
        """False if it has to go on waiting."""
        while self._expected and self._expected[0] < time.monotonic() - ARRIVAL_S:
            self._expected.popleft()
        if not descriptors.has_room(descriptors.SPARE + len(self._expected)):
            return False
        with contextlib.suppress(OSError), self.socket.accept()[0] as visitor:
            visitor.send(b"1", socket.MSG_NOSIGNAL)
            self._expected.append(time.monotonic())
        return True

    def note_arrival(self) -> None:
        if self._expected:
            self._expected.popleft()

    def close(self) -> None:
        self._file.close()


def knock(path: str) -> socket.socket:
    """What it returns becomes readable when the listener has answered, or gone. Raises OSError if there is none."""
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.setblocking(False)
        sock.connect(path + SUFFIX)
    except OSError:
        sock.close()
        raise
    return sock


def was_let_in(knocking: socket.socket) -> bool:
    try:
        return bool(knocking.recv(1))
    except OSError:
        return False
