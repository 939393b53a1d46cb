"""The listening socket of an ipc:// address. ZMQ's own replaces whatever is at the path, and starts out public."""

import contextlib
import errno
import os
import socket
import stat

from ckptsync.errors import InputError


class SocketFile:
    def __init__(self, path: str) -> None:
        self._path = path
        with socket.socket(socket.AF_UNIX) as sock:
            os.fchmod(sock.fileno(), 0o600)  # the file takes this mode, so it is never open to others
            try:
                sock.bind(path)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                _remove_if_stale(path)
                sock.bind(path)
            sock.listen(socket.SOMAXCONN)
            sock.setblocking(False)
            self._file, self.descriptor = os.lstat(path), sock.detach()

    def remove(self) -> None:
        """Unless another publisher's has taken its place."""
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.lstat(self._path), self._file):
                os.unlink(self._path)


def _remove_if_stale(path: str) -> None:
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise InputError(f"{path} exists and is not a socket. Choose another path.")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)  # a frozen listener's queue may be full
        if probe.connect_ex(path) != errno.ECONNREFUSED:
            raise InputError(f"Another process already listens on ipc://{path}. Stop it, or choose another path.")
    os.unlink(path)
