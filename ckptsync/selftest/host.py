"""The process that runs the checks. It is the trainer, and the front end of every engine."""

import contextlib
import multiprocessing.forkserver
import os
import sys
import traceback
from collections.abc import Generator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ckptsync.errors import describe
from ckptsync.selftest.forks import use_fork_server


def all_checks(folder: Path, engine_args: dict[str, Any]) -> Generator[str, None, None]:
    """Yields each check's name before it runs."""
    use_fork_server()
    multiprocessing.forkserver.ensure_running()  # it imports vLLM while this process does

    from ckptsync.selftest.checks import check_model
    from ckptsync.selftest.models import MODELS

    for model in MODELS:
        for check in check_model(model, folder / model.name, os.environ["CKPTSYNC_CPU"] == "1", engine_args):
            yield f"{check} ({model.name} model)"


def serve(connection: Connection) -> None:
    """Each request runs one check, and is answered with the name of the next. All requests are the same."""
    request = connection.recv()
    with contextlib.closing(all_checks(*request)) as checks:
        while True:
            reply: tuple[str | None, str | None]
            try:
                reply = None, next(checks, None)
            except Exception as error:
                traceback.print_exc()
                reply = describe(error), None
            connection.send(reply)
            connection.recv()


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
