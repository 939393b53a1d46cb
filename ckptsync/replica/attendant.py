"""Minding an agent's connection while the agent's own thread is in a commit."""

import threading
from collections import deque
from collections.abc import Callable

from ckptsync.errors import SyncError
from ckptsync.replica.agent import Agent
from ckptsync.replica.connection import IDLE_S, Stop
from ckptsync.transport import Dialer
from ckptsync.transport.messages import Bye, Frames, pack, unpack

LOOK_S = 0.05  # between looks at the connection, while the agent is busy
LAST_REPLY_S = 1.0  # for a commit that is about to end, before the goodbye goes without its outcome

_BYE = pack(Bye())


class Attendant:
    """A dialer with a thread of its own, which uses it whenever the agent does not.

    So the agent learns that a commit is no longer wanted, and an engine that is slow cannot keep back its goodbye.
    """

    def __init__(self, lines: Dialer, address: str, agent: Agent, stop: Stop, orderly: Callable[[], bool]) -> None:
        self._lines, self._address, self._agent, self._stop, self._orderly = lines, address, agent, stop, orderly
        self._turn = threading.RLock()
        self._unread: deque[tuple[str, Frames]] = deque()
        self._error: Exception | None = None  # that this thread met, for the agent's to raise
        self._closed, self._stirred = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._attend, name="ckptsync-attendant", daemon=True)

    def dial(self, address: str) -> None:
        self._lines.dial(address)
        self._thread.start()

    def hang_up(self, address: str) -> None:
        self.close()

    def connected(self, address: str) -> bool:
        with self._turn:
            return not self._closed.is_set() and self._lines.connected(address)

    def receive(self, timeout: float) -> tuple[str, Frames] | None:
        with self._turn:
            if self._error:
                raise self._error
            if self._closed.is_set():
                return None
            event = self._unread.popleft() if self._unread else self._receive(timeout)
        if event:  # which may keep the agent busy
            self._stirred.set()
        return event

    def wake(self) -> None:
        self._lines.wake()
        self._stirred.set()

    def _receive(self, timeout: float) -> tuple[str, Frames] | None:
        event = self._lines.receive(timeout)
        if not event and not self._lines.connected(self._address):
            self._agent.lose_publisher()
        return event

    def send(self, address: str, head: bytes) -> None:
        with self._turn:
            if not self._closed.is_set() and (head != _BYE or self._orderly()):
                self._lines.send(address, head)

    def close(self) -> None:
        with self._turn:
            if not self._closed.is_set():
                self._closed.set()
                self._stirred.set()
                self._lines.close()
                if not self._stop.is_set():
                    self._agent.lose_publisher()

    def _attend(self) -> None:
        while not (self._stop.is_set() or self._closed.is_set()):
            self._stirred.clear()
            while not self._stop.wait(LOOK_S) and self._stand_in():
                pass
            if not (self._stop.is_set() or self._closed.is_set()):
                self._stirred.wait(5 * IDLE_S)  # the agent may also get stuck with no message to handle
        if not self._closed.wait(LAST_REPLY_S):
            self.send(self._address, _BYE)
            self.close()

    def _stand_in(self) -> bool:
        """Listens in the agent's place. Returns False if the agent is back, or there is nothing more to hear."""
        if self._error or self._closed.is_set() or not self._turn.acquire(blocking=False):
            return False
        try:
            self._listen()
        except Exception as error:
            self._error = error
            self._agent.lose_publisher()
        finally:
            self._turn.release()
        return True

    def _listen(self) -> None:
        while not self._closed.is_set() and (event := self._receive(0)):
            try:
                settled = self._agent.overhear(unpack(event[1])[0])
            except SyncError:  # reported when the agent reads it
                settled = False
            if not settled:
                self._unread.append(event)
