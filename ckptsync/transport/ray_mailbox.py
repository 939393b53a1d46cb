"""The named actor behind a Ray address. It passes on heads and object references, and never fetches a payload.

It is sent to its process by value and uses only the standard library, so that process does not import torch.
"""

import asyncio
import contextlib
import time
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

SPREAD_BYTES = 64 << 10  # for smaller payloads, waiting for a turn costs more than it saves
PATIENCE_S = 0.5  # a node that takes longer over a fetch no longer holds up the others

Letter = tuple[bytes, Any, list[int]]  # a head, and its payload's reference (or None) and frame sizes
News = tuple[bytes, bytes | None]  # a peer and its head, which is empty when it has connected and None when gone


class Turns:
    """Lets only as many nodes fetch an object at once as already hold it.

    Ray pulls from a random holder. Asked by all nodes at once, it knows of none but the first.
    """

    def __init__(self, origin: str) -> None:
        self._holders = {origin}
        self._fetching: dict[str, float] = {}
        self.changed = asyncio.Event()

    def take(self, node: str, now: float) -> bool:
        if node in self._holders or node in self._fetching:
            return True
        if sum(now - since < PATIENCE_S for since in self._fetching.values()) >= len(self._holders):
            return False
        self._fetching[node] = now
        return True

    def done(self, node: str) -> None:
        self._fetching.pop(node, None)
        self._holders.add(node)
        self.changed.set()
        self.changed.clear()


class InOrder:
    """Puts numbered items back in order, since Ray may run an async actor's calls in any order."""

    def __init__(self) -> None:
        self._next = 0
        self._early: dict[int, Any] = {}

    def add(self, number: int, item: Any) -> Iterator[Any]:
        self._early[number] = item
        while self._next in self._early:
            self._next += 1
            yield self._early.pop(self._next - 1)


class MailboxLine:
    """One dialer's connection."""

    def __init__(self, node: str) -> None:
        self.node = node
        self.said = InOrder()
        self.letters: deque[tuple[Letter, Turns | None]] = deque()
        self.fetching: dict[bytes, Turns] = {}
        self.stirred = asyncio.Event()


class Mailbox:
    def __init__(self, node: str) -> None:
        self._node = node
        self._lines: dict[bytes, MailboxLine] = {}
        self._holds: dict[bytes, asyncio.Event] = {}
        self._watches: set[asyncio.Task[None]] = set()
        self._turns: weakref.WeakValueDictionary[bytes, Turns] = weakref.WeakValueDictionary()
        self._posted = InOrder()
        self._news: list[News] = []
        self._has_news = asyncio.Event()

    # The listener's calls.

    async def collect(self) -> list[News]:
        await self._has_news.wait()
        self._has_news.clear()
        news, self._news = self._news, []
        return news

    async def post(self, number: int, peer: bytes, letter: Letter) -> None:
        for addressee, (head, ref, sizes) in self._posted.add(number, (peer, letter)):
            if line := self._lines.get(addressee):
                turns = self._turns.setdefault(ref.binary(), Turns(self._node)) if sum(sizes) >= SPREAD_BYTES else None
                line.letters.append(((head, ref, sizes), turns))
                line.stirred.set()

    async def drain(self) -> None:
        """Returns once every letter has been handed over."""
        while True:
            emptied = not any(line.letters for line in self._lines.values())
            await asyncio.sleep(0.02)  # also lets the last replies leave
            if emptied:
                return

    # A dialer's calls.

    async def hold(self, peer: bytes) -> None:
        """Stays pending for as long as the connection lasts."""
        await self._holds.setdefault(peer, asyncio.Event()).wait()
        del self._holds[peer]

    async def connect(self, peer: bytes, node: str, hold: list[Any]) -> None:
        """Opens a connection. `hold` has the pending result of `hold()`, which Ray fails if the dialer dies."""
        self._lines[peer] = MailboxLine(node)
        self._tell(peer, b"")
        watch = asyncio.create_task(self._watch(peer, hold[0]))
        self._watches.add(watch)
        watch.add_done_callback(self._watches.discard)

    async def say(self, peer: bytes, number: int, head: bytes | None) -> None:
        """Passes a message on to the listener. None hangs up, after all that was said before."""
        if (line := self._lines.get(peer)) is None:
            return
        for said in line.said.add(number, head):
            if said is None:
                self._drop(peer)
            else:
                self._tell(peer, said)

    async def cut(self, peer: bytes) -> None:
        """Hangs up at once, because an earlier call may have been lost."""
        self._drop(peer)
        self._holds.setdefault(peer, asyncio.Event()).set()  # in case this has overtaken `connect`

    async def poll(self, peer: bytes) -> list[Letter] | None:
        """The next letters. None once the connection has ended."""
        while line := self._lines.get(peer):
            if letters := list(self._due(line)):
                return letters
            if line.letters and (turns := line.letters[0][1]):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(turns.changed.wait(), PATIENCE_S / 4)
                del turns
            else:
                line.stirred.clear()
                await line.stirred.wait()
        return None

    async def fetched(self, peer: bytes, key: bytes) -> None:
        if (line := self._lines.get(peer)) and (turns := line.fetching.pop(key, None)):
            turns.done(line.node)

    def _due(self, line: MailboxLine) -> Iterator[Letter]:
        while line.letters:
            letter, turns = line.letters[0]
            if turns:
                if not turns.take(line.node, time.monotonic()):
                    return
                line.fetching[letter[1].binary()] = turns
            line.letters.popleft()
            yield letter

    async def _watch(self, peer: bytes, hold: Any) -> None:
        with contextlib.suppress(Exception):
            await hold
        self._drop(peer)

    def _drop(self, peer: bytes) -> None:
        if line := self._lines.pop(peer, None):
            line.letters.clear()
            line.stirred.set()
            self._holds.setdefault(peer, asyncio.Event()).set()
            self._tell(peer, None)

    def _tell(self, peer: bytes, head: bytes | None) -> None:
        self._news.append((peer, head))
        self._has_news.set()
