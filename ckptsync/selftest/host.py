"""The process that runs the checks. It is the trainer, and the front end of every engine.

Its arguments are a scratch folder and the engines' settings as JSON. Each request runs one check, and is answered with
the name of the next.
"""

import contextlib
import json
import multiprocessing.forkserver
import os
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

from ckptsync.selftest.forks import use_fork_server


def all_checks(folder: Path, engine_args: dict[str, Any]) -> Generator[str, None, None]:
    """Yields each check's name before it runs."""
    from ckptsync.selftest.checks import check_model
    from ckptsync.selftest.models import MODELS

    for model in MODELS:
        for check in check_model(model, folder / model.name, os.environ["CKPTSYNC_CPU"] == "1", engine_args):
            yield f"{check} ({model.name} model)"


if __name__ == "__main__":
    use_fork_server()
    multiprocessing.forkserver.ensure_running()  # it imports torch and vLLM while this process does

    from ckptsync.child import answer_calls

    with contextlib.closing(all_checks(Path(sys.argv[1]), json.loads(sys.argv[2]))) as checks:
        answer_calls(lambda: next(checks, None))
