"""What a publisher keeps from one encoding to the next."""

from collections.abc import Callable

from ckptsync.handoff import Lanes, Promise
from ckptsync.publish.resident import Residents
from ckptsync.quant.buffers import Pool


class Tools:
    def __init__(self) -> None:
        self.residents, self.pool = Residents(), Pool()
        self._background = Lanes("ckptsync-encoder")

    def later(self, work: Callable[[], None]) -> Promise[None]:
        return self._background.submit(work)

    def next_round(self) -> None:
        """Waits for the last encoding, which reads the memory that the next is about to overwrite."""
        self._background.drain()
        self.pool.next_round()

    def drain(self) -> None:
        """After an error, waits for whatever still reads the source or adds to its snapshot."""
        self.residents.drain()
        self._background.drain()

    def close(self) -> None:
        self._background.close()
        self.residents.close()
        self.pool.close()
