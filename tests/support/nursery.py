"""Real processes that start in milliseconds: forks of one that has imported everything. They run what is asked."""

import contextlib
import gc
import importlib
import os
import signal
import socket
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection

import psutil

PATIENCE_S = 120


def freeze(*processes):
    """Returns once they stand still."""
    for process in processes:
        process.suspend()
    for process in processes:
        while process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
            os.sched_yield()


class Child:
    def __init__(self, line):
        self._line, self._unwanted = line, 0
        self.process = psutil.Process(self.result())

    def start(self, function, *args, **options):
        self._line.send((function, args, options))

    def tell(self, function, *args):
        """For a call whose result nobody waits for."""
        self.start(function, *args)
        self._unwanted += 1

    def result(self, timeout=PATIENCE_S):
        for _ in range(self._unwanted + 1):
            assert self._line.poll(timeout), f"A process gave no answer in {timeout} s."
            value, error = self._line.recv()
        self._unwanted = 0
        if error:
            raise error
        return value

    def call(self, function, *args, **options):
        self.start(function, *args, **options)
        return self.result()

    def freeze(self):
        freeze(self.process)

    def thaw(self):
        self.process.resume()

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()
            self.process.wait(PATIENCE_S)
        self._line.close()


class Nursery:
    """It imports `module`, and calls its `warm_up`."""

    def __init__(self, module, **popen):
        self._line, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-m", __name__, str(theirs.fileno()), module]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], **popen)

    def fork(self):
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._line, [b"."], [theirs.fileno()])
        return Child(Connection(ours.detach()))

    def close(self):
        self._line.close()
        self._process.kill()
        self._process.wait()


def _obey(line):
    line.send((os.getpid(), None))
    while True:
        try:
            function, args, options = line.recv()
        except (EOFError, ConnectionError):
            return
        try:
            line.send((function(*args, **options), None))
        except Exception as error:
            error.add_note(traceback.format_exc())
            line.send((None, error))


def _serve(descriptor, module):
    importlib.import_module(module).warm_up()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=int(descriptor)) as line:
        while lines := socket.recv_fds(line, 1, 1)[1]:
            if not os.fork():
                try:
                    line.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    _obey(Connection(lines[0]))
                finally:
                    os._exit(0)
            os.close(lines[0])


if __name__ == "__main__":
    _serve(*sys.argv[1:])
