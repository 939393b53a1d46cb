"""A dialer's connection to one listener, and what it takes to keep it up."""

import contextlib
import errno
import os
import socket
import time

import zmq

from ckptsync.transport import descriptors, forks, gate, users
from ckptsync.transport.endpoint import host_of, is_name
from ckptsync.transport.handshakes import DialerWatch, Trouble
from ckptsync.wire.messages import Frames

GATELESS_TRIES = 3  # in a row, before a path is dialled as it is: its publisher may have been opening
SHUN_S = 1.0
NEVER_MS = 2**30


def zmq_address(path: str) -> str:
    return "ipc://" + path.replace("\0", "@")


class Line:
    """Over TCP, where ZMQ does the redialling."""

    def __init__(
        self, sock: zmq.Socket, address: str, watch: DialerWatch | None, over_ipv6: dict[str | None, bool]
    ) -> None:
        """`over_ipv6` is by host name, and shared between lines."""
        self.socket, self.address, self._watch, self._over_ipv6 = sock, address, watch, over_ipv6

    def open(self) -> None:
        self.socket.ipv6 = self._over_ipv6.get(host_of(self.address), self.socket.ipv6)
        self.socket.connect(self.address)

    def tend(self, leads: bool) -> None:
        """ZMQ looks a name up as IPv4 or as IPv6, never as both. So they take turns until the lead answers."""
        if self._watch is None:
            return
        trouble, host = self._watch.look(self.address), host_of(self.address)
        if trouble is Trouble.UNANSWERED and not descriptors.has_room(1):
            self._watch.complain(descriptors.shortage(f"it cannot dial {self.address}"))
        elif trouble is Trouble.UNANSWERED and leads and is_name(host):
            self._over_ipv6[host] = not self._over_ipv6.get(host)
        elif trouble is not Trouble.GIVEN_UP:
            return
        with contextlib.suppress(zmq.ZMQError):
            self.socket.disconnect(self.address)
        self.open()

    @property
    def is_connected(self) -> bool:
        """An `immediate` socket with no queue limit can be written to exactly while it has a connection."""
        return self._is_ready(zmq.POLLOUT)

    @property
    def is_up(self) -> bool:
        """Whether the listener's process is there, however busy. Its kernel and ZMQ's own thread vouch for that."""
        return self.is_connected or bool(self._watch and self._watch.is_connected)

    def _is_ready(self, event: int) -> bool:
        return bool(self.socket.poll(0, event))

    def receive(self) -> Frames | None:
        return [frame.buffer for frame in self.socket.recv_multipart(copy=False)]

    def send(self, head: bytes) -> None:
        with contextlib.suppress(zmq.Again):
            self.socket.send(head, zmq.NOBLOCK)

    def close(self) -> None:
        """Leaves the socket to its dialer."""
        if self._watch:
            self._watch.close()


class LocalLine(Line):
    """To the Unix socket at `path`, each time by way of its gate. If `private`, to a listener of this user only."""

    _watch: DialerWatch

    def __init__(
        self, sock: zmq.Socket, address: str, watch: DialerWatch, path: str, private: bool, poller: zmq.Poller
    ) -> None:
        super().__init__(sock, address, watch, {})
        sock.reconnect_ivl = NEVER_MS  # rather than off, so that ZMQ reports each try that fails
        self._path, self._private, self._poller, self._claim = path, private, poller, forks.Claim()
        self.knocking: socket.socket | None = None
        self._dialled: str | None = None
        self._trusted, self._gateless, self._not_before = False, 0, 0.0

    def open(self) -> None:
        try:
            self.knocking = gate.knock(self._path)
        except OSError as error:
            self._do_without_gate(error.errno)
            return
        self._gateless = 0
        self._poller.register(self.knocking.fileno(), zmq.POLLIN)
        name = self.knocking.getpeername()  # as the listener spells it
        self._claim.names |= {name, name[: -len(gate.SUFFIX)]}

    def _do_without_gate(self, code: int | None) -> None:
        """A tunnel has none, nor has a publisher with a token on loopback. The handshake then tells both sides more."""
        if code in (errno.EMFILE, errno.ENFILE):
            self._watch.complain(descriptors.shortage(f"it cannot dial {self.address}"))
        elif code == errno.EACCES:
            self._watch.complain(f"{self.address} belongs to another user. Choose a path in a folder of your own.")
        elif code != errno.EAGAIN and host_of(self.address):
            self._connect(self.address)
        elif code == errno.ENOENT and os.path.exists(self._path):
            self._gateless += 1
            if self._gateless >= GATELESS_TRIES:
                self._connect(self.address)
        else:
            self._gateless = 0

    def enter(self) -> None:
        """Once `knocking` is readable."""
        assert self.knocking
        welcome = gate.was_let_in(self.knocking)
        self._stop_knocking()
        if welcome:
            self._connect(zmq_address(self._path))

    def _stop_knocking(self) -> None:
        if self.knocking:
            self._poller.unregister(self.knocking.fileno())
            self.knocking.close()
            self.knocking = None

    def _connect(self, target: str) -> None:
        self._watch.start_over(self.address)
        self.socket.connect(target)
        self._dialled, self._gateless = target, 0

    def _disconnect(self) -> None:
        if self._dialled:
            with contextlib.suppress(zmq.ZMQError):
                self.socket.disconnect(self._dialled)
        self._dialled, self._trusted = None, False

    def tend(self, leads: bool) -> None:
        if self._dialled and self._watch.has_ended(self.address) and not self._is_ready(zmq.POLLIN):
            self._disconnect()
        if not (self._dialled or self.knocking) and time.monotonic() >= self._not_before:
            self.open()

    @property
    def is_connected(self) -> bool:
        return (self._trusted or not self._private) and super().is_connected

    @property
    def is_up(self) -> bool:
        return bool(self.knocking or (self._dialled and super().is_up))

    def receive(self) -> Frames | None:
        try:
            frames = self.socket.recv_multipart(zmq.NOBLOCK, copy=False)
        except zmq.Again:
            return None
        is_new = self._private and not self._trusted  # each connection is dialled anew, so one look is enough
        if is_new and (wrong := users.stranger(_peer_address(frames[0]), self.address, listening=False)):
            self._watch.complain(f"The publisher at {self.address} {wrong}. {users.CURE}")
            self._disconnect()
            self._not_before = time.monotonic() + SHUN_S
            return None
        self._trusted = self._dialled is not None
        return [frame.buffer for frame in frames]

    def send(self, head: bytes) -> None:
        if self._trusted or not self._private:
            super().send(head)

    def close(self) -> None:
        self._stop_knocking()
        super().close()


def _peer_address(frame: zmq.Frame) -> str:
    try:
        return str(frame.get("Peer-Address"))
    except zmq.ZMQError:  # an early version of ZMQ's protocol
        return ""
