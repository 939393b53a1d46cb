"""What became of a ZMQ socket's connections. Left to itself, ZMQ turns peers away in silence."""

import contextlib
import enum
import logging
import math
import secrets
import time

import zmq
from zmq.utils.monitor import parse_monitor_message

from ckptsync.transport import users

LOOK_S = 0.25
REPEAT_S = 60.0  # a peer that is turned away comes back several times a second
CUTS = 3  # of handshakes in a row, before a dialer speaks up: one may have met a publisher that was closing

CURE = "Give both sides the same token= or CKPTSYNC_TOKEN."

ADMITTED, STRANGER, FULL = 200, 400, 500  # ZAP's status codes, which the dialer gets to see

_REFUSALS = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_PROGRESS = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
_ENDINGS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED

log = logging.getLogger("ckptsync")


class Trouble(enum.Enum):
    UNANSWERED = enum.auto()  # every try since the last look has failed
    GIVEN_UP = enum.auto()  # ZMQ never redials a peer that broke its protocol, as one without a token does


class _Watch:
    def __init__(self, sock: zmq.Socket, events: int, has_token: bool) -> None:
        self._socket, self._has_token = sock, has_token
        sock.monitor(name := f"inproc://handshakes-{secrets.token_hex(8)}", events)
        self._events = sock.context.socket(zmq.PAIR)
        self._events.linger = self._events.rcvhwm = 0  # a full queue would stop ZMQ's own thread
        self._events.connect(name)
        self._looked = -math.inf
        self._logged: dict[str, float] = {}
        self.complaint: str | None = None

    def _news(self, every: float = LOOK_S) -> list[tuple[int, int]] | None:
        """Each event with its value. None if the last look was a moment ago."""
        if (now := time.monotonic()) < self._looked + every:
            return None
        self._looked, news = now, []
        with contextlib.suppress(zmq.Again):
            while True:
                event = parse_monitor_message(self._events.recv_multipart(zmq.NOBLOCK))
                news.append((int(event["event"]), event["value"]))
        return news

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
        """Before the socket, whose next event would wait for ever for a reader."""
        self._socket.disable_monitor()
        self._events.close()


class ListenerWatch(_Watch):
    def __init__(self, sock: zmq.Socket, has_token: bool) -> None:
        super().__init__(sock, zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL, has_token)  # its ZAP handler knows the rest

    def look(self, address: str) -> None:
        for event, value in self._news() or ():
            self.complain(f"A peer was turned away from {address}, because it {self._cause(event, value)}")


class DialerWatch(_Watch):
    def __init__(self, sock: zmq.Socket, has_token: bool) -> None:
        super().__init__(sock, _REFUSALS | _PROGRESS | _ENDINGS | zmq.EVENT_CONNECTED, has_token)
        self._cuts, self._ended, self._failed = 0, False, False
        self.is_connected = False  # as far as the kernel goes. The handshake may be waiting for a busy listener.

    def look(self, address: str) -> Trouble | None:
        if (news := self._news()) is None:
            return None
        self._digest(news, address)
        if {event for event, _ in news} == {zmq.EVENT_CONNECT_RETRIED}:
            return Trouble.UNANSWERED
        if not self._ended or news:
            return None
        self._ended = False
        return Trouble.GIVEN_UP

    def start_over(self, address: str) -> None:
        self.has_ended(address)
        self._failed = self.is_connected = False

    def has_ended(self, address: str) -> bool:
        """Whether the try since `start_over` has failed, or its connection has ended."""
        self._digest(self._news(every=0) or [], address)
        return self._failed

    def _digest(self, news: list[tuple[int, int]], address: str) -> None:
        for event, value in news:
            if event & _ENDINGS:
                self._ended, self._failed, self.is_connected = event == zmq.EVENT_DISCONNECTED, True, False
            elif event == zmq.EVENT_CONNECTED:
                self.is_connected = True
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
