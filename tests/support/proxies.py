"""TCP servers on loopback that stand between a replica and a publisher, or in the place of one."""

import contextlib
import socket
import threading

_kept = contextlib.ExitStack()


@contextlib.contextmanager
def serving(handle):
    """A TCP server on loopback, which passes each connection to `handle` on a thread of its own."""

    def quietly(connection):
        with contextlib.suppress(OSError), connection:
            handle(connection)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=quietly, args=(server.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=accept, daemon=True).start()
        yield f"tcp://127.0.0.1:{server.getsockname()[1]}"
        server.shutdown(socket.SHUT_RDWR)


def tunnel_to(address):
    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def forward(near):
        with socket.socket() as far:  # create_connection imports a codec, which another user may not read
            far.connect(("127.0.0.1", int(address.rpartition(":")[2])))
            threading.Thread(target=copy, args=(near, far), daemon=True).start()
            copy(far, near)

    return serving(forward)


def keep_open(server, *args):
    """In another process, until that ends."""
    return _kept.enter_context(server(*args))


def posing_as(user):
    def field(name, value):
        return bytes([len(name)]) + name + len(value).to_bytes(4) + value

    def pose(connection):
        claim = b"localhost:%d:0:1" % user
        ready = b"\x05READY" + field(b"Socket-Type", b"ROUTER") + field(b"Peer-Address", claim)
        connection.sendall(b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(52, b"\0"))
        heard = b""
        while b"READY" not in heard and (data := connection.recv(256)):
            heard += data
        connection.sendall(bytes([4, len(ready)]) + ready + b"\x00\x05hello")
        while connection.recv(256):
            pass

    return serving(pose)
