"""Running the self-test in a process of its own, so that a crash or a hang is a verdict too."""

import contextlib
import json
import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ckptsync.builds import Build, this_build, write_record
from ckptsync.child import Child, local_environment
from ckptsync.engines.vllm.keys import NAME
from ckptsync.vllm_release import CLEARED

CHECK_S = 1200.0  # for one check. A GPU's first start compiles kernels.
DEFAULTS = {
    "VLLM_LOGGING_LEVEL": "INFO",  # only the log hears it
    "VLLM_DEEP_GEMM_WARMUP": "skip",  # it compiles for every batch size, and few occur here
    "CKPTSYNC_DEVICE_BYTES": str(256 << 20),
}


def run(engine_args: dict[str, Any], say: Callable[[str], None]) -> str | None:
    """Runs the checks, and returns the first failure, if any. Either way it records the verdict for this build."""
    build = this_build()
    say(f"testing vLLM {build.vllm} with torch {build.torch} on {build.device}")
    descriptor, name = tempfile.mkstemp(prefix="ckptsync-selftest-", suffix=".log")
    os.close(descriptor)
    log, failure = Path(name), None
    try:
        with tempfile.TemporaryDirectory(prefix="ckptsync-selftest-") as folder:
            arguments = ["-m", "ckptsync.selftest.host", folder, json.dumps(engine_args)]
            with contextlib.closing(Child(arguments, log, _environment(build))) as host:
                failure = _first_failure(host, log, say)
    finally:
        if failure is None:
            log.unlink()
    try:
        write_record(build, failure)
    except OSError as error:
        say(f"warning: the result was not recorded ({error}). Set XDG_CACHE_HOME to a folder that can be written to.")
    return failure


def _environment(build: Build) -> dict[str, str]:
    variables = DEFAULTS | local_environment() | {CLEARED: build.digest, "HF_HUB_OFFLINE": "1"}
    if "VLLM_PLUGINS" in variables:
        variables["VLLM_PLUGINS"] += f",{NAME}"
    return variables


def _first_failure(host: Child, log: Path, say: Callable[[str], None]) -> str | None:
    check: str | None = "set-up"
    while check:
        started, logged = time.monotonic(), log.stat().st_size
        error, following = host.ask((), CHECK_S)
        if error:
            lines = [f"The check that failed is {check}. {error}", *_root_cause(log, logged, error)]
            if check.startswith("cold start"):
                lines.append("This is vLLM alone. If it needs settings here, use `ckptsync selftest --engine-args`.")
            return "\n".join([*lines, f"The log is {log}."])
        say(f"passed: {check}, in {time.monotonic() - started:.0f} s")
        check = following
    return None


def _root_cause(log: Path, start: int, error: str) -> list[str]:
    """Finds the first error logged since `start`, because vLLM's front end says only that an engine died."""
    if not re.match(r"\w+(Error|Exception): |Its process", error):  # ckptsync's own errors say it all
        return []
    _, _, traceback = log.read_bytes()[start:].decode(errors="replace").partition("Traceback (most recent call last)")
    first = re.search(r"\b\w+(Error|Exception)(: .*)?$", traceback, re.MULTILINE)
    return [f"The first error in the log: {first[0][:500]}"] if first and first[0] not in error else []
