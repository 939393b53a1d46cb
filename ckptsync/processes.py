"""Naming a process so that another one on the same machine can tell that it has ended."""

import os
from pathlib import Path

import psutil


def _space() -> str:
    """Names the boot, the pid namespace and the user. Processes that agree on these agree on process ids."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}/{os.getuid()}"


def this_process() -> str:
    return f"{_space()}/{os.getpid()}"


def has_ended(process: str) -> bool:
    """Whether a process that `this_process` named has ended. False where that cannot be seen from here."""
    space, _, pid = process.rpartition("/")
    if space != _space() or not (pid.isascii() and pid.isdigit() and len(pid) < 10):
        return False
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
