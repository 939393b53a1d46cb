"""What a transport provides. It moves frames, in order for each connection, and knows no tensors."""

from collections.abc import Sequence
from typing import Any, Protocol

Frames = Sequence[Any]  # buffers, which the sender must leave unchanged
Peer = bytes  # names one connection: whoever reconnects is a new peer


class Listener(Protocol):
    """The publisher's end. Only `wake` may be called from a second thread."""

    address: str

    def receive(self, timeout: float) -> tuple[Peer, Frames] | None:
        """No frames means that the peer has just connected."""

    def send(self, peer: Peer, frames: Frames) -> bool:
        """Never blocks. False if the peer is gone."""

    def wake(self) -> None:
        """Makes `receive` return early."""

    def close(self) -> None: ...


class Link(Protocol):
    """A replica's end, which redials for as long as it is open."""

    def receive(self, timeout: float) -> Frames | None: ...

    def send(self, frames: Frames) -> None:
        """Never blocks. Drops the frames while there is no connection."""

    def close(self) -> None: ...
