"""The ZMQ transport, over tcp and ipc: one ROUTER at the publisher, a DEALER for each peer."""

import contextlib
import hashlib
import os
import socket
import stat
from collections import deque

import zmq
from zmq.utils import z85

from ckptsync.errors import InputError
from ckptsync.transport.base import Frames, Payload, Peer
from ckptsync.transport.endpoint import Endpoint
from ckptsync.wire import limits

SILENCE_MS = 60_000  # a connection that stays silent this long is dropped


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


def _refuse_taken(path: str) -> None:
    """ZMQ would replace whatever is at the path, be it a user's file or a live publisher's socket."""
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise InputError(f"{path} exists and is not a socket. Choose another path.")
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(path) == 0:
            raise InputError(f"Another process already listens on ipc://{path}. Stop it, or choose another path.")


class ZmqListener:
    def __init__(self, endpoint: Endpoint) -> None:
        self._file = endpoint.socket_file
        if self._file:
            _refuse_taken(self._file)
        self._socket = _open(zmq.Context(), zmq.ROUTER, endpoint.address)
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
        try:
            self._socket.bind(endpoint.address)
        except zmq.ZMQError as error:
            self._socket.context.destroy(linger=0)
            raise InputError(
                f"Cannot listen on {endpoint.address}: {zmq.strerror(error.errno or 0)}. Choose a free address "
                "of this machine: an IP number with a port (0 picks one), or a path in a folder that exists."
            ) from error
        if self._file:
            os.chmod(self._file, 0o600)
        self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._bell, self._clapper = socket.socketpair()
        self._clapper.setblocking(False)
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._bell.fileno(), zmq.POLLIN)

    def receive(self, timeout: float) -> tuple[Peer, Frames] | None:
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
        self._socket.context.destroy(linger=100)
        self._bell.close()
        self._clapper.close()
        if self._file:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._file)


class ZmqDialer:
    def __init__(self, token: str | None) -> None:
        self._context, self._poller = zmq.Context(), zmq.Poller()
        self._context.set(zmq.MAX_SOCKETS, 2 * limits.SENDERS.most)  # by default 1023; those closing count too
        self._sockets: dict[str, zmq.Socket] = {}
        self._ready: deque[str] = deque()
        self._keys = (*_key_pair(token, "replica"), _key_pair(token, "publisher")[0]) if token else None

    def dial(self, address: str) -> None:
        self._sockets[address] = sock = _open(self._context, zmq.DEALER, address)
        # Together: nothing queued for one publisher reaches the next, and each new connection announces itself.
        sock.immediate = sock.probe_router = True
        if self._keys:
            sock.curve_publickey, sock.curve_secretkey, sock.curve_serverkey = self._keys
        sock.connect(address)
        self._poller.register(sock, zmq.POLLIN)

    def hang_up(self, address: str) -> None:
        self._poller.unregister(sock := self._sockets.pop(address))
        self._ready.clear()
        sock.close()

    def receive(self, timeout: float) -> tuple[str, Frames] | None:
        if not self._ready:  # each listener gets its turn before any gets a second
            ready = dict(self._poller.poll(int(timeout * 1000)))
            self._ready.extend(address for address, sock in self._sockets.items() if sock in ready)
        if not self._ready:
            return None
        address = self._ready.popleft()
        return address, _receive(self._sockets[address])

    def send(self, address: str, head: bytes) -> None:
        with contextlib.suppress(zmq.Again):
            self._sockets[address].send(head, zmq.NOBLOCK)

    def close(self) -> None:
        self._context.destroy(linger=500)
