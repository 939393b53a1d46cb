"""Handing work and results between threads, in ways that Ctrl-C cannot break.

Python raises KeyboardInterrupt on entering any function written in Python, and after any call. The standard conditions,
events and executors take their locks in such functions, so an interrupt can leave one held for good. These use only
locks and queues that are written in C.
"""

import _thread
import functools
import operator
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Bell:
    """Wakes one waiting thread from any other. A ring is kept until it is heard."""

    def __init__(self) -> None:
        self._rings = queue.SimpleQueue[None]()

    def ring(self, *_: object) -> None:
        self._rings.put(None)

    def wait(self, timeout: float = threading.TIMEOUT_MAX) -> bool:
        try:
            self._rings.get(timeout=min(max(timeout, 0), threading.TIMEOUT_MAX / 2))
        except queue.Empty:
            return False
        return True


class _Condition(threading.Condition):
    """A condition whose `with` calls the lock's own methods, with no Python frame for Ctrl-C to break."""

    __enter__: Any = property(operator.attrgetter("_lock.__enter__"))
    __exit__: Any = property(operator.attrgetter("_lock.__exit__"))


class Promise(Future[T]):
    """A future that cannot be cancelled."""

    def __init__(self) -> None:
        super().__init__()
        self._condition = _Condition()
        self.set_running_or_notify_cancel()

    def wait(self, timeout: float = threading.TIMEOUT_MAX) -> bool:
        if not self.done():
            bell = Bell()
            self.add_done_callback(bell.ring)
            bell.wait(timeout)
        return self.done()

    def fulfil(self, work: Callable[[], T]) -> None:
        try:
            result = work()
        except BaseException as error:
            self.set_exception(error)
            del self  # which the traceback's frame would hold in a cycle
        else:
            self.set_result(result)


class Lanes:
    """Threads that take jobs in order. They start when they are first needed."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs = queue.SimpleQueue[tuple[Promise[Any], Callable[[], object]] | None]()
        self._threads: list[threading.Thread] = []
        self._growing, self._used = threading.Lock(), False

    def submit(self, work: Callable[[], T], lanes: int = 1) -> Promise[T]:
        """Queues a job, and starts threads until there are `lanes` of them."""
        self._used = True
        if len(self._threads) < lanes:
            _thread.start_new_thread(self._grow, (lanes,))  # where no interrupt reaches
        promise = Promise[T]()
        self._jobs.put((promise, work))
        return promise

    def _grow(self, lanes: int) -> None:
        with self._growing:
            while len(self._threads) < lanes:
                thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                self._threads.append(thread)
                thread.start()

    def _run(self) -> None:
        while job := self._jobs.get():
            Promise.fulfil(*job)
            del job  # or its tensors would live until the next

    def drain(self) -> None:
        """Waits for every job so far and for their callbacks. That holds only where there is one thread."""
        if self._used:
            self.submit(lambda: None).wait()

    def close(self) -> None:
        """Finishes the jobs, and ends the thread. Like `drain`, it is for a single thread."""
        self.drain()
        with self._growing:
            self._used = False
            while self._threads:
                self._jobs.put(None)
                self._threads.pop().join()


def in_background(work: Callable[[], T], name: str) -> Promise[T]:
    """Runs `work` on a thread of its own, which does not keep the process from ending."""
    promise = Promise[T]()
    _thread.start_new_thread(threading.Thread(target=promise.fulfil, args=(work,), name=name, daemon=True).start, ())
    return promise


def ahead(work: Callable[[T], R], items: Sequence[T], threads: int, most: int | None = None) -> Iterator[R]:
    """Maps `work` over `items` on several threads, and yields the results in order.

    It holds at most `most` results that have not been taken, or else one for each thread. Unlike an executor, it still
    works while the interpreter exits.
    """
    if len(items) < 2:
        yield from map(work, items)
        return
    jobs, running = queue.SimpleQueue[tuple[Promise[Any], T] | None](), deque[Promise[R]]()
    is_wanted, threads = True, min(threads, len(items))

    def serve() -> None:
        while job := jobs.get():
            Promise.fulfil(job[0], functools.partial(work, job[1]) if is_wanted else lambda: None)
            del job  # or its result would live until the next

    try:
        for _ in range(threads):
            in_background(serve, "ckptsync-ahead")
        for item in items:
            promise = Promise[R]()
            jobs.put((promise, item))
            running.append(promise)
            if len(running) == (most or threads):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        is_wanted = False
        for _ in range(threads):
            jobs.put(None)
        for promise in running:  # the caller may free their memory next
            promise.wait()


class Ticker:
    """Does some work on a thread of its own, again and again. The work returns how many seconds to rest."""

    def __init__(self, work: Callable[[], float], name: str) -> None:
        self._work, self._bell, self._stopping = work, Bell(), False
        self._ended = in_background(self._run, name)

    def _run(self) -> None:
        while not self._stopping:
            self._bell.wait(self._work())

    def wake(self) -> None:
        self._bell.ring()

    def stop(self, timeout: float) -> None:
        self._stopping = True
        self.wake()
        self._ended.wait(timeout)
