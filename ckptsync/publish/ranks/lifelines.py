"""Noticing that a rank has gone, by a connection between it and the lead that lies idle until then.

The kernel keeps such a connection up while its process is busy or stopped, and ends it when the process does. So no
timer has to tell slow from dead. All that crosses it is a password and the numbers of ranks.
"""

import contextlib
import logging
import secrets
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from ckptsync import descriptors
from ckptsync.handoff import Promise
from ckptsync.transport import forks

CONNECT_S = 5.0
RETRY_S = 0.5
# A machine that has vanished ends no connection. With these, the kernel gives up on it after 20 s.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 5, socket.TCP_KEEPINTVL: 3, socket.TCP_KEEPCNT: 5}
_HELLO, _LOSS = struct.Struct("!16sI"), struct.Struct("!I?")

log = logging.getLogger("ckptsync")


class Loss(NamedTuple):
    """A rank that has gone."""

    rank: int
    closed: bool  # as opposed to died

    def __str__(self) -> str:
        if self.closed:
            return f"rank {self.rank} has closed its Publisher. See its log, and publish as often on every rank."
        return f"rank {self.rank} has died, or its machine is cut off. See its log, and restart the trainer."


class Berth(NamedTuple):
    """Where the lead takes lifelines."""

    host: str
    port: int
    password: bytes


def _keep_alive(sock: socket.socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        sock.setsockopt(socket.IPPROTO_TCP, option, value)


def _read(line: socket.socket, size: int) -> bytes:
    """Waits for bytes. There are none at the end of the line."""
    try:
        return line.recv(size)
    except OSError:
        return b""


def _tell(line: socket.socket, loss: Loss) -> None:
    with contextlib.suppress(OSError):
        line.send(_LOSS.pack(*loss), socket.MSG_NOSIGNAL)


class Lifelines:
    """The losses that a rank knows of. This base class watches nothing, and so learns of none."""

    def __init__(self) -> None:
        self.first = Promise[Loss]()  # of any other rank
        self.lead: Loss | None = None

    def _start(self, sock: socket.socket, watch: Callable[[], None]) -> None:
        self._claim = forks.Claim(forks.name_of(sock))
        self._thread = threading.Thread(target=watch, name="ckptsync-lifelines", daemon=True)
        self._thread.start()

    def close(self) -> None:
        pass


class LeadsEnd(Lifelines):
    """Takes a line from each other rank, and tells them all of the first loss."""

    def __init__(self, host: str, rank: int) -> None:
        super().__init__()
        self._rank, self._closing = rank, False
        family, both = socket.AF_INET6 if ":" in host else socket.AF_INET, host == "::"
        self._server = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)
        self._server.setblocking(False)
        _keep_alive(self._server)  # which the lines inherit
        self.berth = Berth(host, self._server.getsockname()[1], secrets.token_bytes(16))
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._server, selectors.EVENT_READ)
        self._ranks: dict[socket.socket, int | None] = {}  # None until it has said who it is
        self._start(self._server, self._watch)

    def _watch(self) -> None:
        while not self._closing:
            for key, _ in self._selector.select():
                if key.fileobj is self._server:
                    self._accept()
                elif isinstance(key.fileobj, socket.socket):
                    self._hear(key.fileobj)
        for line in self._ranks:
            _tell(line, Loss(self._rank, closed=True))
            line.close()
        self._selector.close()
        self._server.close()

    def _accept(self) -> None:
        if not descriptors.has_room(descriptors.SPARE):
            time.sleep(RETRY_S)
            return
        with contextlib.suppress(OSError):
            line, _ = self._server.accept()
            self._ranks[line] = None
            self._selector.register(line, selectors.EVENT_READ)

    def _hear(self, line: socket.socket) -> None:
        said, rank = _read(line, _HELLO.size), self._ranks[line]
        if rank is None and len(said) == _HELLO.size and secrets.compare_digest(said[:16], self.berth.password):
            self._ranks[line] = _HELLO.unpack(said)[1]
            if self.first.done():
                _tell(line, self.first.result())
            return
        self._selector.unregister(line)
        del self._ranks[line]
        line.close()
        if rank is not None and not self.first.done():
            loss = Loss(rank, closed=bool(said))
            for other in self._ranks:
                _tell(other, loss)
            self.first.set_result(loss)

    def close(self) -> None:
        self._closing = True
        with contextlib.suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)  # wakes the thread
        self._thread.join(CONNECT_S)


class RanksEnd(Lifelines):
    """Holds one line to the lead, and hears of losses on it."""

    def __init__(self, berth: Berth, rank: int, lead: int) -> None:
        super().__init__()
        self._rank, self._lead = rank, lead
        self._line = socket.create_connection((berth.host, berth.port), CONNECT_S)
        self._line.settimeout(None)
        _keep_alive(self._line)
        self._line.sendall(_HELLO.pack(berth.password, rank))
        self._start(self._line, self._watch)

    def _watch(self) -> None:
        while self.lead is None:
            said = _read(self._line, _LOSS.size)
            loss = Loss(*_LOSS.unpack(said)) if len(said) == _LOSS.size else Loss(self._lead, closed=False)
            if loss.rank == self._lead:
                self.lead = loss
            if not self.first.done():
                self.first.set_result(loss)

    def close(self) -> None:
        _tell(self._line, Loss(self._rank, closed=True))
        with contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_RDWR)
        self._thread.join(CONNECT_S)
        self._line.close()
