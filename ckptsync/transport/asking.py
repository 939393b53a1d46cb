"""Putting questions to a publisher, for a command that is no replica."""

import time
from collections.abc import Callable

from ckptsync.errors import DeadlineError
from ckptsync.transport.base import Dialer
from ckptsync.transport.messages import Message, Welcome, pack, unpack

POLL_S = 0.1


class Asker:
    def __init__(self, lines: Dialer, address: str) -> None:
        """Dials `address`. The caller closes `lines`."""
        self._lines, self._address = lines, address
        self.welcome: Welcome | None = None  # of the latest connection
        lines.dial(address)

    def ask(self, question: Message, is_answer: Callable[[Message], bool], timeout: float) -> Message:
        """Sends a question, again on each new connection, and returns the first message that answers it."""
        deadline = time.monotonic() + timeout
        if self.welcome:
            self._lines.send(self._address, pack(question))
        while time.monotonic() < deadline:
            if (event := self._lines.receive(POLL_S)) is None:
                continue
            message, _ = unpack(event[1])
            if isinstance(message, Welcome):
                self.welcome = message
                self._lines.send(self._address, pack(question))
            elif is_answer(message):
                return message
        raise DeadlineError(
            f"No publisher answered at {self._address} in {timeout:g} s. Check that one runs there, and that "
            "CKPTSYNC_TOKEN is the same."
        )
