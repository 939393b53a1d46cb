"""A listening Unix socket. ZMQ's own replaces whatever is at the path, and starts out public."""

import contextlib
import errno
import os
import socket
import stat

from ckptsync.errors import InputError


class SocketFile:
    """A path that starts with a null is abstract: it has no file, and ends with its socket."""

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
        """Leaves the file if another publisher's has taken its place."""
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
