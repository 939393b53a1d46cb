"""The receiving process of bare pyzmq. It is run by path, so that it imports nothing but pyzmq."""

import contextlib
import sys
from multiprocessing.connection import Connection

import zmq


def serve(connection: Connection) -> None:
    """Answers "listen" with an address, and "receive" once that many frames have arrived and been dropped."""
    with zmq.Context() as context, context.socket(zmq.PULL) as socket, contextlib.suppress(EOFError, ConnectionError):
        socket.rcvtimeo = 60_000
        socket.bind("tcp://127.0.0.1:0")
        while True:
            _, frames = connection.recv()
            for _ in range(frames):
                socket.recv(copy=False)
            connection.send((None, socket.getsockopt_string(zmq.LAST_ENDPOINT)))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
