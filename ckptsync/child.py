"""A Python process that answers calls, and ends with all of its descendants."""

import contextlib
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ckptsync.errors import ReplicaError, describe
from ckptsync.platforms import uses_cpu_platform

GRACE_S = 10
LOCAL = {
    "VLLM_NO_USAGE_STATS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def local_environment() -> dict[str, str]:
    """This process's variables, for a child whose engines stay on loopback and report nothing."""
    platform = {"CKPTSYNC_CPU": "1" if uses_cpu_platform() else "0", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    return dict(os.environ) | LOCAL | platform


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

    def ask(self, request: tuple[Any, ...], timeout: float | None = None) -> tuple[str | None, Any]:
        """Sends a request, and returns (error, result)."""
        try:
            self._connection.send(request)
            if not self._connection.poll(timeout):
                return f"Its process gave no answer in {timeout:g} s.", None
            error, result = self._connection.recv()
        except (EOFError, OSError):
            return "Its process ended.", None
        return error, result

    def call(self, *request: Any) -> Any:
        error, result = self.ask(request)
        if error:
            tail = "\n".join(self._log.read_text(errors="replace").splitlines()[-30:])
            raise ReplicaError(f"The call {request[0]!r} failed. {error}\nThe end of its log:\n{tail}")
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


def answer_calls(answer: Callable[..., Any]) -> None:
    """The child's side: replies to each request with `answer(*request)`, or with its error, until the parent closes."""
    connection = Connection(int(sys.argv[-1]))
    with contextlib.suppress(EOFError, OSError):
        while True:
            request = connection.recv()
            try:
                error, result = None, answer(*request)
            except Exception as failure:
                traceback.print_exc()
                error, result = describe(failure), None
            connection.send((error, result))
