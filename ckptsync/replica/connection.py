"""The loop that keeps an agent or a receiver in touch with the publisher."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Protocol

from ckptsync.errors import SyncError, describe, printable
from ckptsync.transport import Dialer, Endpoint, dialer
from ckptsync.transport.messages import Bye, Failed, Frames, Message, pack, unpack

IDLE_S = 1.0
RETRY_S = 1.0
LEAD = ""  # stands for the address that the user gave. The trainer's other ranks go by their own.

Replies = list[tuple[str, Message]]  # each with its addressee

log = logging.getLogger("ckptsync")


class Stop(threading.Event):
    """An event that ends a loop. Setting it also wakes the threads that sleep on something else."""

    def __init__(self) -> None:
        super().__init__()
        self.wakers: set[Callable[[], None]] = set()

    def set(self) -> None:
        super().set()
        self.stir()

    def stir(self) -> None:
        """Wakes those threads without setting the event."""
        for wake in self.wakers.copy():
            wake()


class Party(Protocol):
    """What `converse` drives: an agent or a receiver."""

    senders: frozenset[str]  # the other ranks to stay connected to

    def handle(self, sender: str, message: Message, payload: Frames) -> Replies: ...

    def idle(self, now: float) -> Replies:
        """Does what is due by the clock. It is called every IDLE_S or so, while no message is waiting."""


def converse(
    endpoint: Endpoint,
    party: Party,
    stop: Stop,
    attend: Callable[[Dialer], Dialer] = lambda lines: lines,
    rest_s: Callable[[], float] = lambda: IDLE_S,
) -> None:
    """Until `stop` is set, passes each message to `party` and sends what that returns.

    After an error it dials anew. To both sides that is a broken connection, from which they know how to recover.
    """
    complaint = None
    while not stop.is_set():
        try:
            _talk(endpoint, attend(dialer(endpoint)), party, stop, rest_s)
        except Exception as error:
            if complaint != (complaint := printable(describe(error))):
                trace = not isinstance(error, SyncError)
                log.error("Dialling %s anew after an error. %s", endpoint.address, complaint, exc_info=trace)
            stop.wait(RETRY_S)


def _talk(endpoint: Endpoint, lines: Dialer, party: Party, stop: Stop, rest_s: Callable[[], float]) -> None:
    dialled, due = frozenset[str](), time.monotonic() + rest_s()
    stop.wakers.add(lines.wake)
    try:
        lines.dial(endpoint.address)
        while not stop.is_set():
            if event := lines.receive(due - time.monotonic()):
                replies = _handle(party, lines, endpoint, *event)
            elif stop.is_set():
                break
            else:
                replies, due = party.idle(time.monotonic()), time.monotonic() + rest_s()
            if party.senders is not dialled:
                for address in dialled - party.senders:
                    lines.hang_up(address)
                for address in party.senders - dialled:
                    lines.dial(address)
                dialled = party.senders
            for sender, reply in replies:
                if sender == LEAD or sender in dialled:
                    lines.send(sender or endpoint.address, pack(reply))
        lines.send(endpoint.address, pack(Bye()))
    finally:
        stop.wakers.discard(lines.wake)
        lines.close()


def _handle(party: Party, lines: Dialer, endpoint: Endpoint, address: str, frames: Frames) -> Replies:
    sender = LEAD if address == endpoint.address else address
    try:
        message, payload = unpack(frames)
    except SyncError as error:
        log.error("Ignoring %s: %s", printable(address), printable(str(error)))
        return [(sender, Bye())]  # shows the peer which protocol is spoken here
    try:
        return party.handle(sender, message, payload)
    except Exception as error:
        if (attempt := getattr(message, "attempt", None)) is not None:
            lines.send(endpoint.address, pack(Failed(attempt, describe(error))))
        raise
