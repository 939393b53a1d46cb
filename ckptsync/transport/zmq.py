"""The ZMQ transport, over tcp and ipc: one ROUTER at the publisher, a DEALER for each peer."""

import contextlib
import errno
import hashlib
import socket
from collections import deque

import zmq
from zmq.utils import z85

from ckptsync.errors import InputError
from ckptsync.transport.base import Payload, Peer
from ckptsync.transport.endpoint import Endpoint, host_of, is_name
from ckptsync.transport.handshakes import DialerWatch, ListenerWatch, Trouble
from ckptsync.transport.socket_file import SocketFile
from ckptsync.wire import limits
from ckptsync.wire.messages import Frames

SILENCE_MS = 60_000  # a connection that stays silent this long is dropped
CONNECT_MS = 5_000  # the kernel alone would wait up to a minute between tries, long after a network has healed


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
    sock.ipv6 = address.startswith("tcp://[")
    return sock


def _receive(sock: zmq.Socket) -> list[memoryview]:
    return [frame.buffer for frame in sock.recv_multipart(copy=False)]


class ZmqListener:
    def __init__(self, endpoint: Endpoint) -> None:
        place = endpoint.address
        if endpoint.interface:
            place = f"tcp://{endpoint.interface}:{place.rpartition(':')[2]}"
        self._socket = _open(zmq.Context(), zmq.ROUTER, place)
        self._socket.copy_threshold = 0  # or small frames would be copied for each peer
        self._socket.router_mandatory = True
        self._poller = zmq.Poller()
        self._zap = None
        if endpoint.token:
            self._socket.curve_server = True
            self._socket.curve_secretkey = _key_pair(endpoint.token, "publisher")[1]
            self._replica_key = z85.decode(_key_pair(endpoint.token, "replica")[0])
            self._zap = self._socket.context.socket(zmq.REP)
            self._zap.bind("inproc://zeromq.zap.01")
            self._poller.register(self._zap, zmq.POLLIN)
        self._watch, self._file = ListenerWatch(self._socket, bool(endpoint.token)), None
        try:
            if endpoint.socket_file:
                self._file = SocketFile(endpoint.socket_file)
                self._socket.use_fd = self._file.descriptor
            self._socket.bind(place)
        except (zmq.ZMQError, OSError) as error:
            self._release()
            code = error.errno or 0
            cure = "Stop the other publisher, or choose" if code == errno.EADDRINUSE else "Choose"
            raise InputError(
                f"Cannot listen on {endpoint.address}: {zmq.strerror(code)}. {cure} a free address "
                "of this machine: an IP number with a port (0 picks one), or a path in a folder that exists."
            ) from error
        except BaseException:
            self._release()
            raise
        self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        if endpoint.interface:
            self.address = f"tcp://{host_of(endpoint.address)}:{self.address.rpartition(':')[2]}"
        self._bell, self._clapper = socket.socketpair()
        self._clapper.setblocking(False)
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._bell.fileno(), zmq.POLLIN)

    @property
    def complaint(self) -> str | None:
        return self._watch.complaint

    def receive(self, timeout: float) -> tuple[Peer, Frames] | None:
        self._watch.look(self.address)
        ready = dict(self._poller.poll(int(timeout * 1000)))
        if self._bell.fileno() in ready:
            self._bell.recv(4096)
        if self._zap is not None and self._zap in ready:
            version, request, *_, key = self._zap.recv_multipart()
            self._zap.send_multipart([version, request, b"200" if key == self._replica_key else b"400", b"", b"", b""])
        if self._socket not in ready:
            return None
        peer, *frames = _receive(self._socket)
        return bytes(peer), frames if frames[0] else []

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
        with contextlib.suppress(OSError):  # already ringing, or closed
            self._clapper.send(b"\0")

    def close(self) -> None:
        self._release()
        self._bell.close()
        self._clapper.close()

    def _release(self) -> None:
        if self._file:  # while it still listens, so that no successor has replaced it
            self._file.remove()
        self._watch.close()
        self._socket.context.destroy(linger=100)


class ZmqDialer:
    def __init__(self, token: str | None) -> None:
        self._context, self._poller = zmq.Context(), zmq.Poller()
        self._context.set(zmq.MAX_SOCKETS, 2 * limits.SENDERS.most)  # by default 1023; those closing count too
        self._sockets: dict[str, zmq.Socket] = {}
        self._watches: dict[str, DialerWatch] = {}
        self._ready: deque[str] = deque()
        self._over_ipv6: dict[str | None, bool] = {}  # by host name
        self._keys = (*_key_pair(token, "replica"), _key_pair(token, "publisher")[0]) if token else None

    def dial(self, address: str) -> None:
        self._sockets[address] = sock = _open(self._context, zmq.DEALER, address)
        # Together: nothing queued for one publisher reaches the next, and each new connection announces itself.
        sock.immediate = sock.probe_router = True
        if self._keys:
            sock.curve_publickey, sock.curve_secretkey, sock.curve_serverkey = self._keys
        sock.connect_timeout = CONNECT_MS
        if not self._watches:  # the lead's. Watching thousands of ranks would double the open files.
            self._watches[address] = DialerWatch(sock, bool(self._keys))
        self._connect(address)
        self._poller.register(sock, zmq.POLLIN)

    def _connect(self, address: str) -> None:
        sock = self._sockets[address]
        sock.ipv6 = self._over_ipv6.get(host_of(address), sock.ipv6)
        sock.connect(address)

    def hang_up(self, address: str) -> None:
        self._poller.unregister(sock := self._sockets.pop(address))
        self._ready.clear()
        if watch := self._watches.pop(address, None):
            watch.close()
        sock.close()

    def connected(self, address: str) -> bool:
        """An `immediate` socket with no queue limit can be written to exactly while it has a connection."""
        return bool(self._sockets[address].poll(0, zmq.POLLOUT))

    def receive(self, timeout: float) -> tuple[str, Frames] | None:
        if not self._ready:  # each listener gets its turn before any gets a second
            self._redial()
            ready = dict(self._poller.poll(int(timeout * 1000)))
            self._ready.extend(address for address, sock in self._sockets.items() if sock in ready)
        if not self._ready:
            return None
        address = self._ready.popleft()
        return address, _receive(self._sockets[address])

    def _redial(self) -> None:
        """ZMQ looks a name up as IPv4 or as IPv6, never as both. So they take turns until one is answered."""
        for address, watch in self._watches.items():
            trouble, host = watch.look(address), host_of(address)
            if trouble is Trouble.UNANSWERED and is_name(host):
                self._over_ipv6[host] = not self._over_ipv6.get(host)
            elif trouble is not Trouble.GIVEN_UP:
                continue
            with contextlib.suppress(zmq.ZMQError):
                self._sockets[address].disconnect(address)
            self._connect(address)

    def send(self, address: str, head: bytes) -> None:
        with contextlib.suppress(zmq.Again):
            self._sockets[address].send(head, zmq.NOBLOCK)

    def close(self) -> None:
        for watch in self._watches.values():
            watch.close()
        self._context.destroy(linger=500)
