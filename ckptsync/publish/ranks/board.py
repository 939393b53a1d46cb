"""Notes between a trainer's ranks, through torch.distributed's key-value store.

Unlike a collective, that works on every backend and from any thread, and each wait has a deadline. Only names,
shapes, digests and addresses go there.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
import zstandard

from ckptsync.errors import ReplicaError
from ckptsync.handoff import in_background

MAX_NAP_S = 0.05
PAGE_BYTES = 4 << 20  # a TCPStore takes values of up to 8 MiB
ANSWER_S = 60.0
LOOKS = 30  # within that time. They are counted, since this process may itself stand still for longer.
LOST = "Contact with the trainer's other ranks was lost"

T = TypeVar("T")


def wait_until(condition: Callable[[], object], deadline: float) -> bool:
    """Polls until the condition holds, and returns False at the deadline. It oversleeps by at most a twentieth.

    The store's own wait would block its other users.
    """
    started = time.monotonic()
    while not condition():
        if (now := time.monotonic()) >= deadline:
            return False
        time.sleep(min(MAX_NAP_S, 0.0002 + (now - started) / 20))
    return True


class Board:
    """The keys under one prefix. A store that is gone or silent gives an error, and never an endless wait."""

    def __init__(self, store: dist.Store, prefix: str, loss: Callable[[], object] = lambda: None) -> None:
        """Once `loss` gives a reason why the store may be gone, it is not waited for."""
        self._loss = loss
        self._owner = store  # on one rank, the server lives as long as this object
        self._overdue: Future[Any] | None = None
        # A connection that the trainer's own waits cannot block.
        self._store = dist.PrefixStore(prefix, self._ask(store.clone))

    def _ask(self, question: Callable[..., T], *args: Any) -> T:
        """Calls the store from another thread, since its own timeout does not cover a frozen or cut-off server."""
        cure = "Check rank 0 and its machine."
        if self._overdue is None or self._overdue.done():
            answer = in_background(partial(question, *args), "ckptsync-store")
            for _ in range(LOOKS):
                if answer.wait(ANSWER_S / LOOKS):
                    if isinstance(error := answer.exception(), dist.DistError):
                        reason = self._loss() or f"{str(error).splitlines()[0].rstrip('.')}. {cure}"
                        raise ReplicaError(f"{LOST}: {reason}") from error
                    return answer.result()
                if self._loss():
                    break
            self._overdue = answer
        reason = self._loss() or f"torch.distributed's store gave no answer in {ANSWER_S:g} s. {cure}"
        raise ReplicaError(f"{LOST}: {reason}")

    def post(self, key: str, value: bytes) -> None:
        self._ask(self._store.set, key, value)

    def claim(self, key: str, value: bytes) -> bytes:
        """Posts `value` unless another is there already. Returns whichever stands."""
        return self._ask(self._store.compare_set, key, "", value)

    def count(self, key: str, more: int = 0) -> int:
        """Adds to a counter, and returns it."""
        return self._ask(self._store.add, key, more)

    def has(self, *keys: str) -> bool:
        return self._ask(self._store.check, list(keys))

    def read(self, keys: Sequence[str]) -> list[bytes]:
        return self._ask(self._store.multi_get, list(keys))

    def peek(self, key: str) -> bytes | None:
        return self.read([key])[0] if self.has(key) else None

    def remove(self, keys: Sequence[str]) -> None:
        if keys:
            self._ask(lambda: [self._store.delete_key(key) for key in keys])

    def post_large(self, key: str, value: bytes) -> list[str]:
        """Posts a value of any size, compressed and in pages. Returns the keys that it took."""
        packed = zstandard.compress(value)
        pages = {f"{key}/{at}": packed[at : at + PAGE_BYTES] for at in range(0, len(packed), PAGE_BYTES)}
        for page, content in (pages | {key: b"%d" % len(packed)}).items():
            self.post(page, content)
        return [*pages, key]

    def read_large(self, key: str) -> bytes:
        pages = [f"{key}/{at}" for at in range(0, int(self.read([key])[0]), PAGE_BYTES)]
        return zstandard.decompress(b"".join(self.read(pages)))
