"""Notes between a trainer's ranks, through torch.distributed's key-value store.

Unlike a collective, that works on every backend and from any thread, and each wait has a deadline. Only names,
shapes, digests and addresses go there.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

import torch.distributed as dist
import zstandard

from ckptsync.errors import ReplicaError

MAX_NAP_S = 0.05
PAGE_BYTES = 4 << 20  # a TCPStore takes values of up to 8 MiB


@contextlib.contextmanager
def _in_contact() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise ReplicaError(f"Contact with the trainer's other ranks was lost: {str(error).splitlines()[0]}") from error


def wait_until(condition: Callable[[], object], deadline: float) -> bool:
    """Oversleeps by at most a twentieth. The store's own wait would block its other users."""
    started = time.monotonic()
    while not condition():
        if (now := time.monotonic()) >= deadline:
            return False
        time.sleep(min(MAX_NAP_S, 0.0002 + (now - started) / 20))
    return True


class Board:
    def __init__(self, store: dist.Store, prefix: str) -> None:
        self._owner = store  # on one rank, the server lives as long as this object
        self._store = dist.PrefixStore(prefix, store.clone())  # a connection that the trainer's own waits cannot block

    @_in_contact()
    def post(self, key: str, value: bytes) -> None:
        self._store.set(key, value)  # type: ignore[arg-type]

    @_in_contact()
    def claim(self, key: str, value: bytes) -> bytes:
        """Posts `value` unless another is there already. Returns whichever stands."""
        return self._store.compare_set(key, "", value)  # type: ignore[arg-type]

    @_in_contact()
    def count(self, key: str, more: int = 0) -> int:
        return self._store.add(key, more)

    @_in_contact()
    def has(self, *keys: str) -> bool:
        return self._store.check(list(keys))

    @_in_contact()
    def read(self, keys: Sequence[str]) -> list[bytes]:
        return self._store.multi_get(list(keys))

    def peek(self, key: str) -> bytes | None:
        return self.read([key])[0] if self.has(key) else None

    @_in_contact()
    def remove(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._store.delete_key(key)

    def post_large(self, key: str, value: bytes) -> list[str]:
        """Returns the keys that it took."""
        packed = zstandard.compress(value)
        pages = {f"{key}/{at}": packed[at : at + PAGE_BYTES] for at in range(0, len(packed), PAGE_BYTES)}
        for page, content in (pages | {key: b"%d" % len(packed)}).items():
            self.post(page, content)
        return [*pages, key]

    def read_large(self, key: str) -> bytes:
        pages = [f"{key}/{at}" for at in range(0, int(self.read([key])[0]), PAGE_BYTES)]
        return zstandard.decompress(b"".join(self.read(pages)))
