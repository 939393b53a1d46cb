"""What a transport provides. It moves frames, in order for each connection, and knows no tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from ckptsync.handoff import Bell
from ckptsync.transport.messages import Frames

PULSE_S = 5.0  # between the pings that a dialer makes up

Peer = bytes  # names one connection: whoever reconnects is a new peer


@dataclass(eq=False)
class Payload:
    """Frames that many peers may be sent, without a copy for each."""

    frames: Frames
    stored: Any = None  # the transport's own handle on them, which lasts as long as the payload


Send = Callable[[Peer, bytes, Payload | None], object]  # as `Listener.send`


class Listener(Protocol):
    """The publisher's end. Only `wake` and `complaint` are for a second thread."""

    address: str

    @property
    def complaint(self) -> str | None:
        """Why the last peer that could not connect was turned away."""

    def receive(self, timeout: float) -> tuple[Peer, Frames | None] | None:
        """The next message, with its peer. It sleeps until there is one, but may return None early.

        Empty frames mean that the peer has just connected. None in their place means that its connection has ended:
        that comes once, after all of its messages.
        """

    def send(self, peer: Peer, head: bytes, payload: Payload | None = None) -> bool:
        """Sends `head` and then the payload's frames, without waiting for the peer.

        Returns False if the peer is gone, though `receive` may still have its last messages.
        """

    def wake(self) -> None:
        """Makes `receive` return early."""

    def close(self) -> None: ...


class Nobody:
    """The listener of a store's address, which no replica dials."""

    complaint = None

    def __init__(self, address: str) -> None:
        self.address, self._bell = address, Bell()

    def receive(self, timeout: float) -> None:
        self._bell.wait(timeout)

    def send(self, peer: Peer, head: bytes, payload: Payload | None = None) -> bool:
        return False

    def wake(self) -> None:
        self._bell.ring()

    def close(self) -> None:
        pass


class Dialer(Protocol):
    """A replica's end. Only `wake` is for a second thread. A worker dials every rank of a trainer, the lead first."""

    def dial(self, address: str) -> None:
        """Starts to connect, and redials until `hang_up`. It returns at once."""

    def hang_up(self, address: str) -> None: ...

    def connected(self, address: str) -> bool:
        """Whether there is a connection, as far as the last `receive` has shown."""

    def receive(self, timeout: float) -> tuple[str, Frames] | None:
        """The next message from any listener, with the address that it was dialled by.

        It may make up a ping for any but the lead, if it knows that the listener's process is there. It returns None
        early when the lead's connection has ended.
        """

    def send(self, address: str, head: bytes) -> None:
        """Sends a message without waiting for the listener. While there is no connection, the message is dropped."""

    def wake(self) -> None:
        """Makes `receive` return early."""

    def close(self) -> None:
        """Hangs up, after giving what was sent a moment to arrive."""
