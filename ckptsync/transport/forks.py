"""Keeps our sockets out of forked children, such as a DataLoader's workers.

A child's copy would keep an address taken, and a connection open, after this process has let go of it. ZMQ does not
tell which descriptors are its own, so the child looks at each of them.
"""

import contextlib
import os
import resource
import socket
import stat
import weakref

# Marks the TCP connections that ZMQ makes for us. As a keepalive's idle time it is close to the kernel's default.
KEEPIDLE_MARK = 7213

Name = str | bytes | tuple[str, int]  # of a socket, as `getsockname` gives it


class Claim:
    """Marks as ours the sockets that are bound or connected to one of `names`, for as long as it lives."""

    def __init__(self, *names: Name) -> None:
        self.names = set(names)
        _claims.add(self)


_claims = weakref.WeakSet[Claim]()


def name_of(sock: socket.socket) -> Name:
    name: Name = sock.getsockname()
    return name[:2] if isinstance(name, tuple) else name


def _is_ours(descriptor: int, names: set[Name]) -> bool:
    if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        return False
    # Told that it does not block, Python leaves the socket's mode alone, which the parent shares.
    sock = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
    try:
        if sock.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) != socket.SOCK_STREAM:
            return False
        if name_of(sock) in names:
            return True
        if sock.family == socket.AF_UNIX:
            return sock.getpeername() in names
        return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == KEEPIDLE_MARK
    finally:
        sock.detach()


def _descriptors() -> list[int]:
    try:
        return [int(entry) for entry in os.listdir("/proc/self/fd")]
    except OSError:  # none is left to list them with
        return list(range(resource.getrlimit(resource.RLIMIT_NOFILE)[0]))


def _let_go() -> None:
    if not _claims:
        return
    names = {name for claim in _claims for name in claim.names}
    _claims.clear()
    for descriptor in _descriptors():
        with contextlib.suppress(OSError):
            if _is_ours(descriptor, names):
                _blank(descriptor)


def _blank(descriptor: int) -> None:
    """Replaces a socket by /dev/null. The number must stay taken, since an inherited object may yet close it."""
    os.close(descriptor)
    null = os.open(os.devnull, os.O_RDWR)
    if null != descriptor:
        os.dup2(null, descriptor, inheritable=False)
        os.close(null)


os.register_at_fork(after_in_child=_let_go)
