"""This process's connection to Ray. Importing this module does not import Ray.

The uses of Ray's internals, all for Ray 2.55 to 2.61, are here.
"""

import contextlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any

from ckptsync.errors import InputError, ReplicaError, describe, how_to_install

PROBE_S = 5.0

_CURE = "Start one with `ray start` or `ray.init()`, or set RAY_ADDRESS to its head's HOST:PORT."
_inherited = False  # this process is a fork of a connected one, and lacks the threads that Ray needs


def _note_fork() -> None:
    global _inherited
    _inherited = bool((ray := sys.modules.get("ray")) and hasattr(ray, "is_initialized") and ray.is_initialized())


os.register_at_fork(after_in_child=_note_fork)


def join(cluster: str | None = None) -> str:
    """Connects to a running cluster unless this process has one, and returns its address. Never starts one."""
    try:
        import ray
        from ray._private.worker import _connect_or_shutdown_lock
    except ImportError as error:
        raise InputError(f"A ray+actor:// address needs Ray ({error}). {how_to_install('ray')}") from error
    if _inherited:
        raise InputError(
            "This process was forked from one that is connected to Ray, so it cannot use Ray. Start it by spawning: "
            "for vLLM, set VLLM_WORKER_MULTIPROC_METHOD=spawn."
        )
    if ray.util.client.ray.is_connected():
        raise InputError("Ray Client (ray://) has no object store here. Run this process on a node of the cluster.")
    with _connect_or_shutdown_lock:
        if not ray.is_initialized():
            _connect(_locate(cluster))
        return ray.get_runtime_context().gcs_address


def _locate(cluster: str | None) -> str:
    from ray._private.services import find_gcs_addresses, get_ray_address_from_environment

    find_gcs_addresses.cache_clear()
    try:
        cluster = cluster or get_ray_address_from_environment("auto", None)
    except ConnectionError:
        raise InputError(f"No Ray cluster is running on this machine, and ckptsync starts none. {_CURE}") from None
    host, _, port = cluster.rpartition(":")
    # Ray would take "local" as an order to start a cluster, and a URL as one to use Ray Client.
    if "/" in host or not (host and port.isdecimal() and int(port) < 1 << 16):
        raise InputError(f"RAY_ADDRESS is {cluster!r}, which does not name a running Ray cluster. {_CURE}")
    try:  # Ray itself would keep trying for minutes
        socket.create_connection((host.strip("[]"), int(port)), PROBE_S).close()
    except OSError as error:
        raise InputError(f"No Ray cluster answers at {cluster}: {error.strerror or error}. {_CURE}") from None
    return cluster


def _connect(cluster: str) -> None:
    import ray

    on_term = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address=cluster, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        raise InputError(
            f"Cannot join the Ray cluster at {cluster}. This machine must be one of its nodes, and have its "
            f"authentication token and its versions of Ray and Python. {describe(error)}"
        ) from error
    finally:  # Ray replaces the handler by which a server shuts down in order
        if on_term is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_term)


class Disconnected(ReplicaError):
    """`ray.shutdown()` was called."""


class Session:
    """The time from one `ray.init` to its `ray.shutdown`. Handles and references do not outlast it."""

    def __init__(self) -> None:
        self._id = _worker_id()

    @property
    def is_open(self) -> bool:
        return self._id is not None and self._id == _worker_id()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keeps Ray from being shut down. Every call of Ray's needs it: one after a shutdown starts a new cluster."""
        from ray._private.worker import _connect_or_shutdown_lock

        with _connect_or_shutdown_lock:
            if not self.is_open:
                raise Disconnected("Ray was shut down in this process.")
            yield


def _worker_id() -> Any:
    from ray._private.worker import _connect_or_shutdown_lock, global_worker

    with _connect_or_shutdown_lock:
        return global_worker.worker_id if global_worker.connected else None
