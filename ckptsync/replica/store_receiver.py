"""Staging a stored version in one worker, which takes turns with what a publisher sends."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from ckptsync.errors import ReplicaError
from ckptsync.handoff import Lanes, Promise, in_background
from ckptsync.replica.connection import Replies
from ckptsync.replica.loader import StoreLoader
from ckptsync.replica.mirror import Mirror
from ckptsync.replica.receiver import Receiver
from ckptsync.store.chain import Chain
from ckptsync.transport import Endpoint

LOAD_END_S = 2.0  # for a request to a store that is under way
DISPLACED = "Another update has taken the place of the stored version."


@dataclass
class _Loading:
    attempt: int
    done: Promise[None] | None = None
    batches: int = 0


class StoreReceiver(Receiver):
    """A receiver that can also load stored versions, on a thread of its own.

    Whatever starts later displaces a load, as a load displaces anything staged.
    """

    def __init__(self, mirror: Mirror, rank: int) -> None:
        super().__init__(mirror, rank)
        self._store: tuple[StoreLoader, Lanes] | None = None
        self._loading: _Loading | None = None
        self._last_load: Promise[None] | None = None

    def open_store(self, store: Endpoint) -> None:
        self._store = StoreLoader(Chain(store), self._mirror), Lanes("ckptsync-loader")

    def close_store(self) -> None:
        if self._store is None:
            return
        (_, loads), self._store = self._store, None
        self.drop()
        with self._turn:
            self._reset()
        last, self._last_load = self._last_load, None
        if last is None or last.wait(LOAD_END_S):
            loads.close()
        else:
            with contextlib.suppress(RuntimeError):  # the interpreter is ending
                in_background(loads.close, "ckptsync-loader")

    def load(self, attempt: int, number: int, sha: str) -> None:
        """Starts to stage a stored version, and returns at once."""
        with self._turn:
            if self._committing or self._store is None:
                raise ReplicaError(f"Worker {self._rank} is still in an earlier commit, or has left the store.")
            loader, loads = self._store
            self._reset()
            self._loading = loading = _Loading(attempt)
            self._begun()
            loading.done = self._last_load = loads.submit(partial(self._load, loader, loading, number, sha))

    def _load(self, loader: StoreLoader, loading: _Loading, number: int, sha: str) -> None:
        @contextlib.contextmanager
        def turn() -> Iterator[None]:
            with self._turn:
                if self._loading is not loading:
                    raise ReplicaError(DISPLACED)
                loading.batches += 1
                yield

        try:
            loader.load(number, sha, turn)
            with turn():
                self._staged()
        except Exception:
            with turn():
                self._reset()
                self._loading = loading  # so that its failure can be asked for
            raise

    @property
    def batches(self) -> int:
        """How many batches of bytes the load under way has brought."""
        return loading.batches if (loading := self._loading) else 0

    def is_loaded(self, attempt: int) -> bool:
        """Whether that attempt's version is staged. Raises if the load has failed, or was displaced."""
        if (loading := self._loading) is None:
            with self._turn:  # in which a load that has failed is put back
                loading = self._loading
        if not (loading and loading.done and loading.attempt == attempt):
            raise ReplicaError(DISPLACED)
        if not loading.done.done():
            return False
        loading.done.result()
        return True

    def _is_staged(self, attempt: int) -> bool:
        is_stored = self._loading is not None and self._loading.attempt == attempt
        return self.is_loaded(attempt) if is_stored else super()._is_staged(attempt)

    def _reset(self) -> Replies:
        self._loading = None
        return super()._reset()
