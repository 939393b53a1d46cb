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
from collections.abc import Container

import zmq
from zmq.utils import z85

from ckptsync import descriptors, limits
from ckptsync.errors import InputError
from ckptsync.transport import base, forks, handshakes, users
from ckptsync.transport.base import Payload, Peer
from ckptsync.transport.endpoint import Endpoint, host_of
from ckptsync.transport.gate import SocketFile, SocketGate
from ckptsync.transport.handshakes import DialerWatch, ListenerWatch
from ckptsync.transport.line import Line, LocalLine, zmq_address
from ckptsync.transport.messages import Frames, Ping, pack

SILENCE_MS = 60_000  # a connection that stays silent this long is dropped
CONNECT_MS = 5_000  # the kernel alone would wait up to a minute between tries, long after a network has healed
TEND_S = 0.1  # between tries, while a connection is missing
# A thread encrypts about 0.8 GB/s, and a connection has one. Both numbers are odd: see `_context`.
LISTENER_THREADS, DIALER_THREADS = 11, 5

_NO_ROOM = "it takes no more replicas"


def _key_pair(token: str, side: str) -> tuple[bytes, bytes]:
    """CURVE's (public, secret) keys. Both sides derive both pairs, so each proves that it has the token."""
    seed = hashlib.scrypt(token.encode(), salt=f"ckptsync {side}".encode(), n=1 << 14, r=8, p=1, dklen=32)
    secret = z85.encode(seed)
    return zmq.curve_public(secret), secret


def _context(endpoint: Endpoint, most: int) -> zmq.Context:
    """A ZMQ context with an I/O thread for each core. A private address, which has shared memory, gets only one.

    The number is odd because a listener deals its connections out in turn. With an even number, those of agents could
    take one half of the threads and leave all the work to the other.
    """
    threads = min(len(os.sched_getaffinity(0)) | 1, most)
    return zmq.Context(1 if endpoint.is_private or not descriptors.has_room(descriptors.PLENTY) else threads)


def _open(context: zmq.Context, kind: int, address: str) -> zmq.Socket:
    sock = context.socket(kind)
    sock.linger = 0
    sock.sndhwm = sock.rcvhwm = 0  # the protocol's own acknowledgements bound the queues
    sock.maxmsgsize = limits.SOCKET_FRAME_BYTES
    sock.heartbeat_ivl, sock.heartbeat_timeout = SILENCE_MS // 10, SILENCE_MS
    sock.tcp_keepalive, sock.tcp_keepalive_idle = 1, forks.KEEPIDLE_MARK
    sock.ipv6 = address.startswith("tcp://[")
    return sock


class _Alarm:
    """Lets another thread end a poll."""

    def __init__(self, poller: zmq.Poller) -> None:
        self._descriptor, clapper = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._bell, self._clapper = os.fdopen(self._descriptor, "rb", 0), os.fdopen(clapper, "wb", 0)
        poller.register(self._descriptor, zmq.POLLIN)

    def ring(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # closed
            self._clapper.write(b"\0")

    def has_rung(self, ready: Container[object]) -> bool:
        return self._descriptor in ready and bool(self._bell.read(4096))

    def close(self) -> None:
        self._clapper.close()
        self._bell.close()


def _poll(poller: zmq.Poller, timeout: float) -> dict[object, int]:
    return dict(poller.poll(math.ceil(1000 * min(max(timeout, 0), 3600))))


class ZmqListener:
    def __init__(self, endpoint: Endpoint) -> None:
        self._is_private, self._claim, self._poller = endpoint.is_private, forks.Claim(), zmq.Poller()
        self._gate: SocketGate | None = None
        self._gate_shut_until = 0.0
        self._news: deque[tuple[Peer, Frames | None]] = deque()
        self._peers: dict[int, Peer] = {}  # the last whose connection has had each descriptor
        self._alive: set[Peer] = set()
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
        context = _context(endpoint, LISTENER_THREADS)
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
        self._watch = ListenerWatch(self._socket)
        self._exits.callback(self._watch.close)
        self._alarm = self._exits.enter_context(contextlib.closing(_Alarm(self._poller)))
        for source in (self._socket, self._zap, self._watch.events):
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
        self._gate = self._exits.enter_context(contextlib.closing(SocketGate(path, address)))
        file = self._exits.enter_context(contextlib.closing(SocketFile(path, address)))
        self._claim.names |= {forks.name_of(self._gate.socket), forks.name_of(file.socket)}
        self._socket.use_fd = file.socket.detach()  # it listens until its file is gone, so no successor has replaced it
        self._socket.bind(zmq_address(path))

    @property
    def complaint(self) -> str | None:
        return self._watch.complaint if descriptors.has_room(descriptors.SPARE) else descriptors.shortage(_NO_ROOM)

    def receive(self, timeout: float) -> tuple[Peer, Frames | None] | None:
        if not self._news:
            self._wait(timeout)
        return self._news.popleft() if self._news else None

    def _wait(self, timeout: float) -> None:
        if gate := self._gate:
            shut_s = self._gate_shut_until - time.monotonic()
            self._poller.register(gate.socket.fileno(), 0 if shut_s > 0 else zmq.POLLIN)
            timeout = min(timeout, shut_s) if shut_s > 0 else timeout
        ready = _poll(self._poller, timeout)
        self._alarm.has_rung(ready)
        if self._zap in ready or self._watch.events in ready:
            self._note_endings()
        if self._zap in ready:
            version, request, _, address, *_, key = self._zap.recv_multipart()
            self._zap.send_multipart([version, request, b"%d" % self._judge(address.decode(), key), b"", b"", b""])
        if gate and gate.socket.fileno() in ready and not gate.let_one_in():
            self._gate_shut_until = time.monotonic() + TEND_S
            self._watch.complain(descriptors.shortage(_NO_ROOM))
        if self._socket in ready:
            self._read()

    def _read(self) -> bool:
        """Queues one message. Returns whether there was one."""
        try:
            name, *frames = self._socket.recv_multipart(zmq.NOBLOCK, copy=False)
        except zmq.Again:
            return False
        peer, descriptor, is_new = name.bytes, int(frames[0].get(zmq.SRCFD)), not len(frames[0])
        if is_new or self._peers.get(descriptor) != peer:
            self._peers[descriptor] = peer
            self._alive.add(peer)
        if peer in self._alive:  # ZMQ may deliver more after cutting off a faulty peer
            self._news.append((peer, [] if is_new else [frame.buffer for frame in frames]))
        return True

    def _note_endings(self) -> None:
        """Queues the news of connections that have ended, after their last messages.

        ZMQ names such a connection only by its descriptor, which the next one may get. That one sends nothing until it
        is admitted. So this runs before each admission, and the two are never confused.
        """
        ended = self._watch.read(self.address)
        while ended and self._read():
            pass
        for descriptor in ended:
            if (peer := self._peers.get(descriptor)) in self._alive:
                self._alive.remove(peer)
                self._news.append((peer, None))

    def _judge(self, peer_address: str, key: bytes) -> int:
        """Decides whether to admit a peer, and returns ZAP's status code."""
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
        if peer not in self._alive:
            return False
        frames = payload.frames if payload else ()
        try:
            self._socket.send_multipart([peer, head, *frames], zmq.NOBLOCK, copy=not frames)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):  # with no queue limit, EAGAIN is a closing pipe
                raise
            return False
        return True

    def wake(self) -> None:
        self._alarm.ring()

    def close(self) -> None:
        self._exits.close()


class ZmqDialer:
    def __init__(self, lead: Endpoint) -> None:
        self._token, self._poller, self._claim = lead.token, zmq.Poller(), forks.Claim()
        self._keys = (*_key_pair(lead.token, "replica"), _key_pair(lead.token, "publisher")[0]) if lead.token else None
        with descriptors.opening("it cannot dial the publisher"):
            self._context = _context(lead, DIALER_THREADS)
            self._context.set(zmq.MAX_SOCKETS, 4 * limits.SENDERS.most)  # by default 1023; those closing count too
            self._context.socket(zmq.PAIR).close()  # the first socket starts ZMQ's threads
            self._alarm = _Alarm(self._poller)
        self._lines: dict[str, Line] = {}
        self._tended: dict[str, Line] = {}  # the lead's and the local ones. The others are tended with each pulse.
        self._ready: deque[str] = deque()
        self._pulses: deque[str] = deque()
        self._tried = self._pulsed = time.monotonic()
        self._has_lead = self._stirred = False
        self._over_ipv6: dict[str | None, bool] = {}

    def dial(self, address: str) -> None:
        descriptors.require(descriptors.SPARE // 2, f"it cannot dial {address}")
        sock = _open(self._context, zmq.DEALER, address)
        # Together: nothing queued for one publisher reaches the next, and each new connection announces itself.
        sock.immediate = sock.probe_router = True
        if self._keys:
            sock.curve_publickey, sock.curve_secretkey, sock.curve_serverkey = self._keys
        sock.connect_timeout = CONNECT_MS
        # Left to itself, ZMQ gives one thread all the lines that are dialled before the first has connected.
        sock.affinity = 1 << (len(self._lines) % int(self._context.get(zmq.IO_THREADS)))
        self._lines[address] = line = self._line_for(sock, Endpoint(address, self._token))
        self._poller.register(sock, zmq.POLLIN)
        if line.watch and (len(self._lines) == 1 or isinstance(line, LocalLine)):
            self._tended[address] = line
            self._poller.register(line.watch.events, zmq.POLLIN)
        line.open()

    def _line_for(self, sock: zmq.Socket, endpoint: Endpoint) -> Line:
        address, path = endpoint.address, endpoint.socket_file
        if endpoint.is_private and not path:
            path = users.twin_of(host_of(address) or "", address.rpartition(":")[2])
        if path:
            return LocalLine(sock, endpoint, path, self._poller)
        # Watching a line doubles its open files.
        is_watched = len(self._lines) <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 32
        return Line(sock, address, DialerWatch(sock, address) if is_watched else None, self._over_ipv6)

    def hang_up(self, address: str) -> None:
        line = self._lines.pop(address)
        if self._tended.pop(address, None) and line.watch:
            self._poller.unregister(line.watch.events)
        self._poller.unregister(line.socket)
        self._ready.clear()
        self._pulses.clear()
        line.close()
        line.socket.close()

    def connected(self, address: str) -> bool:
        return self._lines[address].is_connected

    def receive(self, timeout: float) -> tuple[str, Frames] | None:
        deadline, is_over = time.monotonic() + timeout, False
        while True:
            while self._ready:  # each listener gets its turn before any gets a second
                address = self._ready.popleft()
                if (frames := self._lines[address].receive()) is not None:
                    return address, frames
            if self._pulses:
                return self._pulses.popleft(), [memoryview(pack(Ping()))]
            if is_over:
                self._stirred = False
                return None
            until = min(deadline, self._tend())
            self._wait(0 if self._pulses or self._stirred else until - time.monotonic())
            is_over = self._stirred or time.monotonic() >= deadline

    def _wait(self, timeout: float) -> None:
        ready = _poll(self._poller, timeout)
        self._stirred |= self._alarm.has_rung(ready)
        for line in self._tended.values():
            line.notice(ready)
        self._ready.extend(address for address, line in self._lines.items() if line.socket in ready)

    def _tend(self) -> float:
        """Redials, and makes up a ping for each rank that is up, however busy. Returns when it is next due."""
        if not self._lines:
            return math.inf
        now, lead = time.monotonic(), next(iter(self._lines.values()))
        self._stirred |= self._has_lead and not lead.is_up
        if len(self._lines) > 1 and now >= self._pulsed + base.PULSE_S:
            self._pulsed = now
            for line in list(self._lines.values())[1:]:
                line.tend(leads=False)
                if line.is_up:
                    self._pulses.append(line.address)
        if now >= self._tried + TEND_S:
            self._tried = now
            for line in self._tended.values():
                if not line.is_up:
                    line.tend(leads=line is lead)
        self._has_lead = lead.is_up
        if not all(line.is_up for line in self._tended.values()):
            return self._tried + TEND_S
        return self._pulsed + base.PULSE_S if len(self._lines) > 1 else math.inf

    def wake(self) -> None:
        self._alarm.ring()

    def send(self, address: str, head: bytes) -> None:
        self._lines[address].send(head)

    def close(self) -> None:
        for line in self._lines.values():
            line.close()
        self._context.destroy(linger=500)
        self._alarm.close()
