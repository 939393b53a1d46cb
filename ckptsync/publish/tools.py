"""What a publisher keeps from one encoding to the next."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from ckptsync.publish.resident import Residents
from ckptsync.quant.buffers import Pool


class Tools:
    def __init__(self) -> None:
        self.residents, self.pool = Residents(), Pool()
        self._background = ThreadPoolExecutor(1, thread_name_prefix="ckptsync-encoder")
        self._last: Future[None] | None = None

    def later(self, work: Callable[[], None]) -> Future[None]:
        self._last = self._background.submit(work)
        return self._last

    def next_round(self) -> None:
        """Waits for the last encoding, which reads the memory that the next is about to overwrite."""
        if last := self._last:
            self._last = None
            last.exception()
        self.pool.next_round()

    def close(self) -> None:
        self._background.shutdown()
        self.residents.close()
        self.pool.close()
