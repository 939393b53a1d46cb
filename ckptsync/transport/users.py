"""Without a token, only processes of one user talk to each other. The kernel says whose a Unix socket's other end is.

It does not say so for TCP. A loopback address therefore has a Unix socket that is named after it, and peers use that.
The name is abstract, so it needs no file and is seen wherever that loopback is.
"""

import ipaddress
import os
import re
from pathlib import Path

from ckptsync.errors import InputError

CURE = (
    "Without a token, only processes of one user on one machine connect. For another user, a container or an ssh "
    "tunnel, set the same CKPTSYNC_TOKEN on both sides."
)

_UNIX_PEER = re.compile(r"localhost:(\d+):\d+:\d+")  # libzmq's Peer-Address: user, group and process


def twin_of(host: str, port: int | str) -> str:
    """The Unix socket of a listener on loopback, or on every interface."""
    number = ipaddress.ip_address(host.strip("[]"))
    return f"\0ckptsync/{'127.0.0.1' if number.is_unspecified else number}:{port}"


def stranger(peer_address: str) -> str | None:
    """What is wrong with a peer, unless it is a process of this user."""
    if not (match := _UNIX_PEER.fullmatch(peer_address)):
        return "is reached over TCP, where its user cannot be told"
    if int(match[1]) != os.geteuid():
        return f"runs as user {match[1]}, and this side as user {os.geteuid()}"
    return None


def check_distinct() -> None:
    """In a user namespace, every user from outside it has one and the same number."""
    try:
        is_catch_all = os.geteuid() == int(Path("/proc/sys/kernel/overflowuid").read_text())
        maps_all = Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]
    except OSError:
        return
    if is_catch_all and not maps_all:
        raise InputError(
            f"In this container, other users of the machine cannot be told from user {os.geteuid()}. Run as another "
            "user, or set the same CKPTSYNC_TOKEN on both sides."
        )
