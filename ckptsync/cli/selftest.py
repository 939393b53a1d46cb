"""`ckptsync selftest`, and the self-test that `serve` runs first on a build of vLLM that has not passed one."""

import os
from typing import Annotated, Any

import typer

from ckptsync.builds import installed_version
from ckptsync.cli.terminal import cleaning_up_on_sigterm, parse_object, say
from ckptsync.errors import InputError, ReplicaError, how_to_install
from ckptsync.platforms import uses_cpu_platform
from ckptsync.selftest.run import run
from ckptsync.vllm_release import check_not_too_old, clear_workers, failed_selftest, may_run


def selftest(
    engine_args: Annotated[str, typer.Option(help="A JSON object of vLLM arguments for every engine.")] = "{}",
) -> None:
    """Check that a synced engine equals a cold start, on this vLLM and device. Takes about two minutes."""
    args = parse_object("--engine-args", engine_args)
    prepare_for_vllm()
    if failure := _run(args):
        raise ReplicaError(f"The self-test failed. {failure}")
    say("the self-test passed")


def prepare_for_vllm() -> None:
    """Refuses a vLLM that cannot work, and settles the platform for this process and those that it starts."""
    if installed_version() is None:
        raise InputError(f"This command needs vLLM. {how_to_install('vllm')}")
    check_not_too_old()
    if uses_cpu_platform():
        os.environ["CKPTSYNC_CPU"] = "1"
        say("using the CPU platform (CKPTSYNC_CPU=1), which is for trying things out without an accelerator")


def selftest_if_needed() -> None:
    """Runs the self-test unless this build may run. A failed one is run again: its cause may have been a full GPU."""
    if may_run():
        return
    say(f"this build of vLLM {installed_version()} has not passed the self-test yet, so that runs first")
    if failure := _run({}):
        raise failed_selftest(failure)
    say("the self-test passed")
    clear_workers()  # in case the pass could not be recorded


def _run(engine_args: dict[str, Any]) -> str | None:
    with cleaning_up_on_sigterm():
        return run(engine_args, say)
