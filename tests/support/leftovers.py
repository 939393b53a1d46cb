"""What Ctrl-C leaves behind."""

import contextlib
import os
import signal

import psutil

from tests.support.modules import wait_until


def shared_memory(processes):
    """The named segments that they have mapped. A memfd has no name, and goes with its last user."""
    return {m.path for process in processes for m in process.memory_maps() if m.path.startswith("/dev/shm/")}


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def interrupt(process):
    """As a terminal does. Returns what the process and its descendants leave behind."""
    family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
    sockets = {c.laddr for member in family for c in member.net_connections("unix") if c.laddr.startswith("/")}
    files = {path for path in sockets | shared_memory(family) if os.path.exists(path)}
    os.killpg(process.pid, signal.SIGINT)
    process.wait(120)

    with contextlib.suppress(AssertionError):
        wait_until(lambda: not any(map(is_alive, family)))
    return [*filter(is_alive, family), *filter(os.path.exists, files)]
