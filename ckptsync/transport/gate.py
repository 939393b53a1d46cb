"""A listener's Unix socket, and the gate at which a peer asks before it dials that.

libzmq aborts the process if it has no descriptor with which to accept on such a socket. So peers wait at a second
one, which is answered only while there is room.
"""

import contextlib
import errno
import os
import socket
import stat
import time
from collections import deque

from ckptsync import descriptors
from ckptsync.errors import InputError

SUFFIX = ".gate"
ARRIVAL_S = 5.0  # for how long room is kept for a peer that was let in


class SocketFile:
    """A listening Unix socket whose file only this user can open. A path that starts with a null has no file.

    ZMQ could make it, but would replace whatever is at the path, and start it out public.
    """

    def __init__(self, path: str, address: str) -> None:
        self._path, self.socket = path, socket.socket(socket.AF_UNIX)
        is_abstract = path.startswith("\0")
        try:
            os.fchmod(self.socket.fileno(), 0o600)  # the file takes this mode, so it is never open to others
            try:
                self.socket.bind(path)
            except OSError as error:
                if error.errno != errno.EADDRINUSE or is_abstract:
                    raise
                _remove_if_stale(path, address)
                self.socket.bind(path)
            self.socket.listen(socket.SOMAXCONN)
            self.socket.setblocking(False)
            self._file = None if is_abstract else os.lstat(path)
        except BaseException:
            self.socket.close()
            raise

    def close(self) -> None:
        """Closes the socket and removes its file, unless another publisher's has taken its place."""
        with contextlib.suppress(FileNotFoundError):
            if self._file and os.path.samestat(os.lstat(self._path), self._file):
                os.unlink(self._path)
        self.socket.close()


def _remove_if_stale(path: str, address: str) -> None:
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise InputError(f"{path} exists and is not a socket. Choose another path.")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)  # a frozen listener's queue may be full
        answer = probe.connect_ex(path)
    if answer == errno.EACCES:
        raise InputError(f"Another user has taken {address}. Choose a path in a folder of your own.")
    if answer != errno.ECONNREFUSED:
        raise InputError(f"Another process already listens on {address}. Stop it, or choose another path.")
    os.unlink(path)


class SocketGate(SocketFile):
    def __init__(self, path: str, address: str) -> None:
        super().__init__(path + SUFFIX, address)
        self._expected: deque[float] = deque()

    def let_one_in(self) -> bool:
        """Tells one waiting peer to dial. Returns False if there is no descriptor to spare for it."""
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


def knock(path: str) -> socket.socket:
    """Asks at a listener's gate. The result becomes readable once the listener has answered or gone.

    Raises OSError if there is no gate.
    """
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.setblocking(False)
        sock.connect(path + SUFFIX)
    except OSError:
        sock.close()
        raise
    return sock
