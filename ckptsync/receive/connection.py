"""The loop that keeps an agent or a receiver in touch with the publisher."""

import logging
import threading
from collections.abc import Callable

from ckptsync.errors import SyncError, printable
from ckptsync.transport import Endpoint, dialer
from ckptsync.wire.messages import Bye, Frames, Message, pack, unpack

POLL_S = 0.05

log = logging.getLogger("ckptsync")


def converse(endpoint: Endpoint, handle: Callable[[Message, Frames], Message | None], stop: threading.Event) -> None:
    """Until `stop` is set, passes each message to `handle` and sends back what that returns."""
    link = dialer(endpoint)
    link.dial(endpoint.address)
    try:
        while not stop.is_set():
            if (event := link.receive(POLL_S)) is None:
                continue
            try:
                message, payload = unpack(event[1])
            except SyncError as error:
                log.error("Ignoring %s: %s", endpoint.address, printable(str(error)))
                link.send(endpoint.address, *pack(Bye()))  # shows the peer which protocol is spoken here
                continue
            if reply := handle(message, payload):
                link.send(endpoint.address, *pack(reply))
        link.send(endpoint.address, *pack(Bye()))
    finally:
        link.close()
