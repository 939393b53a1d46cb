"""A dialer's connection to one listener, and what it takes to keep it up."""

import contextlib
import errno
import os
import socket
import time
from collections.abc import Container

import zmq

from ckptsync import descriptors
from ckptsync.transport import forks, gate, users
from ckptsync.transport.endpoint import Endpoint, host_of, is_name
from ckptsync.transport.handshakes import DialerWatch
from ckptsync.transport.messages import Frames

GATELESS_TRIES = 3  # in a row, before a path is dialled as it is: its publisher may have been opening
LOOK_S = 0.25  # in which ZMQ tries more than once
SHUN_S = 1.0
NEVER_MS = 2**30


def zmq_address(path: str) -> str:
    return "ipc://" + path.replace("\0", "@")


class Line:
    """A connection over TCP, where ZMQ does the redialling."""

    def __init__(
        self, sock: zmq.Socket, address: str, watch: DialerWatch | None, over_ipv6: dict[str | None, bool]
    ) -> None:
        """`over_ipv6` says of each host name whether to look it up as IPv6. All lines share it."""
        self.socket, self.address, self.watch, self._over_ipv6 = sock, address, watch, over_ipv6
        self._not_before = 0.0

    def open(self) -> None:
        self.socket.ipv6 = self._over_ipv6.get(host_of(self.address), self.socket.ipv6)
        self.socket.connect(self.address)

    def tend(self, leads: bool) -> None:
        """Redials where ZMQ will not get through by itself.

        ZMQ looks a name up as IPv4 or as IPv6, never as both. So the two take turns until the lead answers.
        """
        if self.watch is None or (now := time.monotonic()) < self._not_before:
            return
        self.watch.read()
        seen, self.watch.seen, self._not_before = self.watch.seen, set(), now + LOOK_S
        is_unanswered, host = seen == {zmq.EVENT_CONNECT_RETRIED}, host_of(self.address)
        if is_unanswered and not descriptors.has_room(1):
            self.watch.complain(descriptors.shortage(f"it cannot dial {self.address}"))
        elif is_unanswered and leads and is_name(host):
            self._over_ipv6[host] = not self._over_ipv6.get(host)
        elif not seen and self.watch.state == zmq.EVENT_DISCONNECTED:
            self.watch.state = 0  # ZMQ never redials a peer that broke its protocol, as one without a token does
        else:
            return
        with contextlib.suppress(zmq.ZMQError):
            self.socket.disconnect(self.address)
        self.open()

    def notice(self, ready: Container[object]) -> None:
        """Takes in what a poll has found, other than messages."""
        if self.watch and self.watch.events in ready:
            self.watch.read()

    @property
    def is_connected(self) -> bool:
        """Whether a message can be sent. An `immediate` socket with no queue limit is writable exactly then."""
        if self.watch:
            self.watch.read()  # it hears of an ending before the socket does
        return (not self.watch or self.watch.is_connected) and self._is_ready(zmq.POLLOUT)

    @property
    def is_up(self) -> bool:
        """Whether the listener's process is there, however busy. Its kernel and ZMQ's own thread vouch for that."""
        return self.watch.is_connected if self.watch else self.is_connected

    def _is_ready(self, event: int) -> bool:
        return bool(self.socket.poll(0, event))

    def receive(self) -> Frames | None:
        return [frame.buffer for frame in self.socket.recv_multipart(copy=False)]

    def send(self, head: bytes) -> None:
        with contextlib.suppress(zmq.Again):
            self.socket.send(head, zmq.NOBLOCK)

    def close(self) -> None:
        """Stops watching the socket. Its dialer closes the socket itself."""
        if self.watch:
            self.watch.close()


class LocalLine(Line):
    """A connection to a Unix socket, made anew each time by way of its gate.

    Without a token, it talks only to a listener of the same user.
    """

    watch: DialerWatch

    def __init__(self, sock: zmq.Socket, endpoint: Endpoint, path: str, poller: zmq.Poller) -> None:
        super().__init__(sock, endpoint.address, DialerWatch(sock, endpoint.address), {})
        sock.reconnect_ivl = NEVER_MS  # rather than off, so that ZMQ reports each try that fails
        self._path, self._private, self._poller, self._claim = path, endpoint.is_private, poller, forks.Claim()
        self._knocking: socket.socket | None = None
        self._dialled: str | None = None
        self._trusted, self._gateless = False, 0

    def open(self) -> None:
        try:
            self._knocking = gate.knock(self._path)
        except OSError as error:
            self._do_without_gate(error.errno)
            return
        self._gateless = 0
        self._poller.register(self._knocking.fileno(), zmq.POLLIN)
        name = self._knocking.getpeername()  # as the listener spells it
        self._claim.names |= {name, name[: -len(gate.SUFFIX)]}

    def _do_without_gate(self, code: int | None) -> None:
        """Deals with a failed knock: it complains, or dials directly, so that the handshake can tell both sides more.

        A tunnel has no gate, nor has a publisher with a token on loopback.
        """
        if code in (errno.EMFILE, errno.ENFILE):
            self.watch.complain(descriptors.shortage(f"it cannot dial {self.address}"))
        elif code == errno.EACCES:
            self.watch.complain(f"{self.address} belongs to another user. Choose a path in a folder of your own.")
        elif code != errno.EAGAIN and host_of(self.address):
            self._connect(self.address)
        elif code == errno.ENOENT and os.path.exists(self._path):
            self._gateless += 1
            if self._gateless >= GATELESS_TRIES:
                self._connect(self.address)
        else:
            self._gateless = 0

    def notice(self, ready: Container[object]) -> None:
        super().notice(ready)
        if not (self._knocking and self._knocking.fileno() in ready):
            return
        with contextlib.suppress(OSError):
            if self._knocking.recv(1):
                self._connect(zmq_address(self._path))
        self._stop_knocking()

    def _stop_knocking(self) -> None:
        if self._knocking:
            self._poller.unregister(self._knocking.fileno())
            self._knocking.close()
            self._knocking = None

    def _connect(self, target: str) -> None:
        self.watch.read()
        self.watch.state = 0
        self.socket.connect(target)
        self._dialled, self._gateless = target, 0

    def _disconnect(self) -> None:
        if self._dialled:
            with contextlib.suppress(zmq.ZMQError):
                self.socket.disconnect(self._dialled)
        self._dialled, self._trusted = None, False

    def tend(self, leads: bool) -> None:
        if self._dialled and self.watch.state not in (0, zmq.EVENT_CONNECTED) and not self._is_ready(zmq.POLLIN):
            self._disconnect()
        if not (self._dialled or self._knocking) and time.monotonic() >= self._not_before:
            self.open()

    @property
    def is_connected(self) -> bool:
        return (self._trusted or not self._private) and super().is_connected

    @property
    def is_up(self) -> bool:
        return bool(self._knocking or (self._dialled and super().is_up))

    def receive(self) -> Frames | None:
        try:
            frames = self.socket.recv_multipart(zmq.NOBLOCK, copy=False)
        except zmq.Again:
            return None
        is_new = self._private and not self._trusted  # each connection is dialled anew, so one look is enough
        if is_new and (wrong := users.stranger(_peer_address(frames[0]), self.address, listening=False)):
            self.watch.complain(f"The publisher at {self.address} {wrong}. {users.CURE}")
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
