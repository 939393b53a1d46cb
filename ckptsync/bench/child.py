"""A Python process that answers calls, and ends with all of its descendants."""

import contextlib
import os
import signal
import subprocess
import sys
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from ckptsync.errors import ReplicaError

GRACE_S = 10


class Child:
    """Runs `python ARGUMENTS FD`. On that connection it answers each request with (error, result) until it closes."""

    def __init__(self, arguments: list[str], log: Path, environment: dict[str, str] | None = None) -> None:
        self._connection, theirs = Pipe()
        self._log = log
        with theirs, log.open("w") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", *arguments, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def call(self, *request: Any) -> Any:
        try:
            self._connection.send(request)
            error, result = self._connection.recv()
        except (EOFError, OSError):
            error = "Its process ended."
        if error:
            tail = "\n".join(self._log.read_text(errors="replace").splitlines()[-30:])
            raise ReplicaError(f"The benchmark's call {request[0]!r} failed. {error}\nThe end of its log:\n{tail}")
        return result

    def close(self) -> None:
        self._connection.close()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(GRACE_S)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
