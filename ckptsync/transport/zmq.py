"""The ZMQ transport, over tcp and ipc: one ROUTER at the publisher, a DEALER for each peer."""

import contextlib
import errno
import hashlib
import math
import os
import resource
import socket
import time
from collections import deque

import zmq
from zmq.utils import z85

from ckptsync.errors import InputError
from ckptsync.transport import base, descriptors, forks, handshakes, users
from ckptsync.transport.base import Payload, Peer
from ckptsync.transport.endpoint import Endpoint, host_of
from ckptsync.transport.gate import Gate
from ckptsync.transport.handshakes import DialerWatch, ListenerWatch
from ckptsync.transport.line import Line, LocalLine, zmq_address
from ckptsync.transport.socket_file import SocketFile
from ckptsync.wire import limits
from ckptsync.wire.messages import Frames, Ping, pack

SILENCE_MS = 60_000  # a connection that stays silent this long is dropped
CONNECT_MS = 5_000  # the kernel alone would wait up to a minute between tries, long after a network has healed
TEND_S = 0.1

_NO_ROOM = "it takes no more replicas"


def _key_pair(token: str, side: str) -> tuple[bytes, bytes]:
    """CURVE's (public, secret) keys. Both sides derive both pairs, so each proves that it has the token."""
    seed = hashlib.scrypt(token.encode(), salt=f"ckptsync {side}".encode(), n=1 << 14, r=8, p=1, dklen=32)
    secret = z85.encode(seed)
    return zmq.curve_public(secret), secret


def _open(context: zmq.Context, kind: int, address: str) -> zmq.Socket:
    sock = context.socket(kind)
    sock.linger = 0
    sock.sndhwm = sock.rcvhwm = 0  # the protocol's own acknowledgements bound the queues
    sock.maxmsgsize = limits.SOCKET_FRAME_BYTES
    sock.heartbeat_ivl, sock.heartbeat_timeout = SILENCE_MS // 10, SILENCE_MS
    sock.tcp_keepalive, sock.tcp_keepalive_idle = 1, forks.KEEPIDLE_MARK
    sock.ipv6 = address.startswith("tcp://[")
    return sock


class ZmqListener:
    def __init__(self, endpoint: Endpoint) -> None:
        self._is_private, self._claim, self._poller = endpoint.is_private, forks.Claim(), zmq.Poller()
        self._gate: Gate | None = None
        self._gate_shut_until = 0.0
        with descriptors.opening(f"it cannot listen on {endpoint.address}"), contextlib.ExitStack() as exits:
            self._exits = exits
            self._set_up(endpoint)
            try:
                self.address = self._bind(endpoint)
            except (zmq.ZMQError, OSError) as error:
                code = error.errno or 0
                cure = "Stop the other publisher, or choose" if code == errno.EADDRINUSE else "Choose"
                raise InputError(
                    f"Cannot listen on {endpoint.address}: {zmq.strerror(code)}. {cure} a free address of this "
                    "machine: an IP number with a port (0 picks one), or a path in a folder that you can write to."
                ) from error
            self._exits = exits.pop_all()

    def _set_up(self, endpoint: Endpoint) -> None:
        context = zmq.Context()
        self._exits.callback(context.destroy, linger=100)
        self._socket = _open(
            context, zmq.ROUTER, f"tcp://{endpoint.interface}" if endpoint.interface else endpoint.address
        )
        self._socket.copy_threshold = 0  # or small frames would be copied for each peer
        self._socket.router_mandatory = True
        self._socket.backlog = socket.SOMAXCONN
        self._socket.zap_domain = b"ckptsync"  # so that ZMQ asks about peers without a token too
        self._replica_key = None
        if endpoint.token:
            self._socket.curve_server = True
            self._socket.curve_secretkey = _key_pair(endpoint.token, "publisher")[1]
            self._replica_key = z85.decode(_key_pair(endpoint.token, "replica")[0])
        self._zap = context.socket(zmq.REP)
        self._zap.bind("inproc://zeromq.zap.01")
        self._watch = ListenerWatch(self._socket, bool(endpoint.token))
        self._exits.callback(self._watch.close)
        bell, clapper = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._bell = self._exits.enter_context(os.fdopen(bell, "rb", buffering=0))
        self._clapper = self._exits.enter_context(os.fdopen(clapper, "wb", buffering=0))
        for source in (self._socket, self._zap, bell):
            self._poller.register(source, zmq.POLLIN)

    def _bind(self, endpoint: Endpoint) -> str:
        if endpoint.socket_file:
            self._bind_unix(endpoint.socket_file, endpoint.address)
            return endpoint.address
        port = endpoint.address.rpartition(":")[2]
        self._socket.bind(f"tcp://{endpoint.interface}:{port}" if endpoint.interface else endpoint.address)
        bound = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        host, _, port = bound.removeprefix("tcp://").rpartition(":")
        self._claim.names.add((host.strip("[]"), int(port)))
        if self._is_private:
            self._bind_unix(users.twin_of(host, port), bound)
        return f"tcp://{host_of(endpoint.address)}:{port}" if endpoint.interface else bound

    def _bind_unix(self, path: str, address: str) -> None:
        # The gate comes first, so that it is the gate that tells a second publisher of this one.
        self._gate = self._exits.enter_context(contextlib.closing(Gate(path, address)))
        file = self._exits.enter_context(contextlib.closing(SocketFile(path, address)))
        self._claim.names |= {forks.name_of(self._gate.socket), forks.name_of(file.socket)}
        self._socket.use_fd = file.socket.detach()  # it listens until its file is gone, so no successor has replaced it
        self._socket.bind(zmq_address(path))

    @property
    def complaint(self) -> str | None:
        return self._watch.complaint if descriptors.has_room(descriptors.SPARE) else descriptors.shortage(_NO_ROOM)

    def receive(self, timeout: float) -> tuple[Peer, Frames] | None:
        self._watch.look(self.address)
        if gate := self._gate:
            self._poller.register(gate.socket.fileno(), zmq.POLLIN if time.monotonic() >= self._gate_shut_until else 0)
        ready = dict(self._poller.poll(int(timeout * 1000)))
        if self._bell.fileno() in ready:
            self._bell.read(4096)
        if self._zap in ready:
            version, request, _, address, *_, key = self._zap.recv_multipart()
            self._zap.send_multipart([version, request, b"%d" % self._judge(address.decode(), key), b"", b"", b""])
        if gate and gate.socket.fileno() in ready and not gate.let_one_in():
            self._gate_shut_until = time.monotonic() + TEND_S
            self._watch.complain(descriptors.shortage(_NO_ROOM))
        if self._socket not in ready:
            return None
        peer, *frames = (frame.buffer for frame in self._socket.recv_multipart(copy=False))
        return bytes(peer), frames if frames[0] else []

    def _judge(self, peer_address: str, key: bytes) -> int:
        if self._gate:
            self._gate.note_arrival()
        turned_away = f"A peer was turned away from {self.address}, because it"
        if self._replica_key and key != self._replica_key:
            self._watch.complain(f"{turned_away} has another token. {handshakes.CURE}")
            return handshakes.STRANGER
        if self._is_private and (wrong := users.stranger(peer_address, self.address, listening=True)):
            self._watch.complain(f"{turned_away} {wrong}. {users.CURE}")
            return handshakes.STRANGER
        if not descriptors.has_room(descriptors.SPARE // 2):  # over TCP, where no gate has held it back
            self._watch.complain(descriptors.shortage(_NO_ROOM))
            return handshakes.FULL
        return handshakes.ADMITTED

    def send(self, peer: Peer, head: bytes, payload: Payload | None = None) -> bool:
        frames = payload.frames if payload else ()
        try:
            self._socket.send_multipart([peer, head, *frames], zmq.NOBLOCK, copy=not frames)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):  # with no queue limit, EAGAIN is a closing pipe
                raise
            return False
        return True

    def wake(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # closed
            self._clapper.write(b"\0")

    def close(self) -> None:
        self._exits.close()


class ZmqDialer:
    """The first address that it dials is the lead's."""

    def __init__(self, token: str | None) -> None:
        self._token, self._poller, self._claim = token, zmq.Poller(), forks.Claim()
        self._keys = (*_key_pair(token, "replica"), _key_pair(token, "publisher")[0]) if token else None
        with descriptors.opening("it cannot dial the publisher"):
            self._context = zmq.Context()
            self._context.set(zmq.MAX_SOCKETS, 4 * limits.SENDERS.most)  # by default 1023; those closing count too
            self._context.socket(zmq.PAIR).close()  # the first socket starts ZMQ's threads
        self._lines: dict[str, Line] = {}
        self._local: dict[str, LocalLine] = {}
        self._ready: deque[str] = deque()
        self._pulses: deque[str] = deque()
        self._tended = self._pulsed = time.monotonic()
        self._over_ipv6: dict[str | None, bool] = {}

    def dial(self, address: str) -> None:
        descriptors.require(descriptors.SPARE // 2, f"it cannot dial {address}")
        sock = _open(self._context, zmq.DEALER, address)
        # Together: nothing queued for one publisher reaches the next, and each new connection announces itself.
        sock.immediate = sock.probe_router = True
        if self._keys:
            sock.curve_publickey, sock.curve_secretkey, sock.curve_serverkey = self._keys
        sock.connect_timeout = CONNECT_MS
        self._lines[address] = line = self._line_for(sock, Endpoint(address, self._token))
        self._poller.register(sock, zmq.POLLIN)
        line.open()

    def _line_for(self, sock: zmq.Socket, endpoint: Endpoint) -> Line:
        address, path = endpoint.address, endpoint.socket_file
        if endpoint.is_private and not path:
            path = users.twin_of(host_of(address) or "", address.rpartition(":")[2])
        if path:
            watch = DialerWatch(sock, bool(self._keys))
            self._local[address] = LocalLine(sock, address, watch, path, endpoint.is_private, self._poller)
            return self._local[address]
        # Watching a line doubles its open files.
        is_watched = len(self._lines) <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 32
        return Line(sock, address, DialerWatch(sock, bool(self._keys)) if is_watched else None, self._over_ipv6)

    def hang_up(self, address: str) -> None:
        line = self._lines.pop(address)
        self._local.pop(address, None)
        self._poller.unregister(line.socket)
        self._ready.clear()
        self._pulses.clear()
        line.close()
        line.socket.close()

    def connected(self, address: str) -> bool:
        return self._lines[address].is_connected

    def receive(self, timeout: float) -> tuple[str, Frames] | None:
        deadline = time.monotonic() + timeout
        while True:
            if not (self._ready or self._pulses):  # each listener gets its turn before any gets a second
                self._tend()
                self._poll(0 if self._pulses else min(TEND_S, max(deadline - time.monotonic(), 0)))
            while self._ready:
                address = self._ready.popleft()
                if (frames := self._lines[address].receive()) is not None:
                    return address, frames
            if self._pulses:
                return self._pulses.popleft(), [memoryview(pack(Ping()))]
            if time.monotonic() >= deadline:
                return None

    def _poll(self, timeout: float) -> None:
        ready = dict(self._poller.poll(math.ceil(timeout * 1000)))
        for line in [line for line in self._local.values() if line.knocking and line.knocking.fileno() in ready]:
            line.enter()
        self._ready.extend(address for address, line in self._lines.items() if line.socket in ready)

    def _tend(self) -> None:
        """A rank that cannot run Python sends no pings, so each line that is up yields one in its stead."""
        if (now := time.monotonic()) < self._tended + TEND_S or not self._lines:
            return
        self._tended, (lead, *ranks) = now, self._lines.values()
        lead.tend(leads=True)
        is_due = now >= self._pulsed + base.PULSE_S
        for line in ranks if is_due else [line for line in self._local.values() if line is not lead]:
            line.tend(leads=False)
        if is_due:
            self._pulsed = now
            self._pulses.extend(line.address for line in ranks if line.is_up)

    def send(self, address: str, head: bytes) -> None:
        self._lines[address].send(head)

    def close(self) -> None:
        for line in self._lines.values():
            line.close()
        self._context.destroy(linger=500)
