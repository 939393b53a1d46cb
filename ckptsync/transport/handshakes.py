"""What became of a ZMQ socket's connections. Left to itself, ZMQ turns peers away in silence."""

import contextlib
import logging
import math
import secrets
import time
from collections.abc import Iterator

import zmq
from zmq.utils.monitor import parse_monitor_message

from ckptsync.transport import users

REPEAT_S = 60.0  # a peer that is turned away comes back several times a second
CUTS = 3  # of handshakes in a row, before a dialer speaks up: one may have met a publisher that was closing

CURE = "Give both sides the same token= or CKPTSYNC_TOKEN."

ADMITTED, STRANGER, FULL = 200, 400, 500  # ZAP's status codes, which the dialer gets to see

_REFUSALS = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_PROGRESS = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
_ENDINGS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED

log = logging.getLogger("ckptsync")


class _SocketWatch:
    """Follows a ZMQ socket's monitor, and logs refusals. `events` is readable while there is news."""

    def __init__(self, sock: zmq.Socket, events: int) -> None:
        self._socket, self._has_token = sock, sock.mechanism == zmq.CURVE
        sock.monitor(name := f"inproc://handshakes-{secrets.token_hex(8)}", events)
        self.events = sock.context.socket(zmq.PAIR)
        self.events.linger = self.events.rcvhwm = 0  # a full queue would stop ZMQ's own thread
        self.events.connect(name)
        self._logged: dict[str, float] = {}
        self.complaint: str | None = None

    def _news(self) -> Iterator[tuple[int, int]]:
        """The monitor's events since the last call, each with its value."""
        with contextlib.suppress(zmq.Again):
            while True:
                event = parse_monitor_message(self.events.recv_multipart(zmq.NOBLOCK))
                yield int(event["event"]), event["value"]

    def _cause(self, event: int, value: int) -> str:
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH and value == FULL:
            return "is at its limit of open files. Raise its `ulimit -n`."
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH and not self._has_token:
            return f"does not take this side for a process of its own user. {users.CURE}"
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH or value == zmq.PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC:
            return f"has another token. {CURE}"
        if value == zmq.PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH:
            tokens = "has no token, and this side has one" if self._has_token else "has a token, and this side has none"
            return f"{tokens}. {CURE}"
        return "does not speak ckptsync's protocol. Check the address."

    def complain(self, complaint: str) -> None:
        self.complaint = complaint
        if (now := time.monotonic()) >= self._logged.get(complaint, -math.inf) + REPEAT_S:
            self._logged[complaint] = now
            log.error("%s", complaint)

    def close(self) -> None:
        """Stops watching. Call it before closing the socket, whose next event would wait for ever for a reader."""
        self._socket.disable_monitor()
        self.events.close()


class ListenerWatch(_SocketWatch):
    def __init__(self, sock: zmq.Socket) -> None:
        # Its ZAP handler knows of the other refusals.
        super().__init__(sock, zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_DISCONNECTED)

    def read(self, address: str) -> list[int]:
        """Logs refusals, and returns the descriptors of the connections that have ended."""
        ended = []
        for event, value in self._news():
            if event == zmq.EVENT_DISCONNECTED:
                ended.append(value)
            else:
                self.complain(f"A peer was turned away from {address}, because it {self._cause(event, value)}")
        return ended


class DialerWatch(_SocketWatch):
    def __init__(self, sock: zmq.Socket, address: str) -> None:
        super().__init__(sock, _REFUSALS | _PROGRESS | _ENDINGS | zmq.EVENT_CONNECTED)
        self._address, self._cuts = address, 0
        self.seen: set[int] = set()  # since its line last cleared it
        self.state = 0  # the last event that began or ended a connection, or a try

    @property
    def is_connected(self) -> bool:
        """Whether the kernel has a connection. The handshake may still be waiting for a busy listener."""
        return self.state == zmq.EVENT_CONNECTED

    def read(self) -> None:
        address = self._address
        for event, value in self._news():
            self.seen.add(event)
            if event & (_ENDINGS | zmq.EVENT_CONNECTED):
                self.state = event
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._cuts = 0
            elif event & _REFUSALS:
                self.complain(f"The publisher at {address} {self._cause(event, value)}")
            else:  # CURVE gives no reason to a peer that lacks the key
                self._cuts += 1
                if self._cuts >= CUTS:
                    self.complain(
                        f"{address} keeps breaking off the handshake, as a publisher with another token does. {CURE}"
                    )
