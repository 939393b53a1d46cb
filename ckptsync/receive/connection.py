"""The loop that keeps an agent or a receiver in touch with the publisher."""

import logging
import threading
import time
from typing import Protocol

from ckptsync.errors import SyncError, printable
from ckptsync.transport import Endpoint, dialer
from ckptsync.wire.messages import Bye, Frames, Message, pack, unpack

POLL_S = 0.05
LEAD = ""  # stands for the address that the user gave. The trainer's other ranks go by their own.

Replies = list[tuple[str, Message]]  # each with its addressee

log = logging.getLogger("ckptsync")


class Party(Protocol):
    senders: frozenset[str]  # the other ranks to stay connected to

    def handle(self, sender: str, message: Message, payload: Frames) -> Replies: ...

    def idle(self, now: float) -> Replies:
        """Called while no message is waiting."""


def converse(endpoint: Endpoint, party: Party, stop: threading.Event) -> None:
    """Until `stop` is set, passes each message to `party` and sends what that returns."""
    lines, dialled = dialer(endpoint), frozenset[str]()
    try:
        lines.dial(endpoint.address)
        while not stop.is_set():
            event = lines.receive(POLL_S)
            replies = _handle(party, endpoint, *event) if event else party.idle(time.monotonic())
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
        lines.close()


def _handle(party: Party, endpoint: Endpoint, address: str, frames: Frames) -> Replies:
    sender = LEAD if address == endpoint.address else address
    try:
        message, payload = unpack(frames)
    except SyncError as error:
        log.error("Ignoring %s: %s", printable(address), printable(str(error)))
        return [(sender, Bye())]  # shows the peer which protocol is spoken here
    return party.handle(sender, message, payload)
