"""What Ctrl-C leaves behind."""

import contextlib
import os
import signal

import psutil

from tests.support.modules import wait_until


def shared_memory(processes):
    """The named segments that they have mapped. A memfd has no name, and goes with its last user."""
    return {m.path for process in processes for m in process.memory_maps() if m.path.startswith("/dev/shm/")}


def interrupt(process):
    """As a terminal does. Returns what the process and its descendants leave behind."""
    family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
    sockets = {c.laddr for member in family for c in member.net_connections("unix") if c.laddr.startswith("/")}
    files = {path for path in sockets | shared_memory(family) if os.path.exists(path)}
    os.killpg(process.pid, signal.SIGINT)
    process.wait(120)

    def alive(member):
        with contextlib.suppress(psutil.NoSuchProcess):
            return member.is_running() and member.status() != psutil.STATUS_ZOMBIE

    with contextlib.suppress(AssertionError):
        wait_until(lambda: not any(map(alive, family)))
    return [*filter(alive, family), *filter(os.path.exists, files)]
