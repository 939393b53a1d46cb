"""Keeps the rendezvous of a local engine off the network."""

import contextlib
import functools
import socket
from typing import Any

from torch.distributed import TCPStore

HOST = "127.0.0.1"


@functools.cache
def confine_stores() -> None:
    """Makes a `TCPStore` for 127.0.0.1 listen only there, and not on every interface as torch has it.

    Data parallelism, the Ray executor and a lone colocated engine make such stores.
    """
    start = TCPStore.__init__

    def start_on_loopback(store: TCPStore, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(("host_name", "port", "world_size", "is_master"), args, strict=False)) | kwargs
        if given.get("is_master") and given["host_name"] == HOST and given.get("master_listen_fd") is None:
            with contextlib.suppress(OSError):  # the port is taken: torch shares that server, or says why it cannot
                listener = socket.create_server((HOST, given["port"]))
                given |= {"port": listener.getsockname()[1], "master_listen_fd": listener.detach()}
                args, kwargs = (), given | dict(zip(("timeout", "wait_for_workers"), args[4:], strict=False))
        start(store, *args, **kwargs)

    TCPStore.__init__ = start_on_loopback  # type: ignore[assignment,method-assign]
