"""Who is at a connection's other end. Without a token, only processes of one user may talk to each other.

The kernel says whose a Unix socket's other end is. So a loopback address has a Unix socket that is named after it, and
peers use that. The name is abstract, so it needs no file and is seen wherever that loopback is. A tunnel or a proxy
comes over TCP, and is looked up in the kernel's tables.
"""

import ipaddress
import os
import re
from pathlib import Path

from ckptsync.errors import InputError

CURE = (
    "Without a token, only processes of one user on one machine connect. For another user, or a container's published "
    "port, set the same CKPTSYNC_TOKEN on both sides."
)

_OPEN_STATES = ("01", "08")  # established, or closed only by the other end
_IPV4_IN_IPV6 = "0000000000000000FFFF0000"
_UNIX_PEER = re.compile(r"localhost:(\d+):\d+:\d+")  # libzmq's Peer-Address: user, group and process


def twin_of(host: str, port: int | str) -> str:
    """The Unix socket of a listener on loopback."""
    return f"\0ckptsync/{ipaddress.ip_address(host.strip('[]'))}:{port}"


def stranger(peer_address: str, address: str, listening: bool) -> str | None:
    """What is wrong with a peer of `address`, unless it is a process of this user."""
    match = _UNIX_PEER.fullmatch(peer_address)
    users = {int(match[1])} if match else _users_over_tcp(address, listening)
    if not users or None in users:
        return "is reached over TCP, and its user cannot be told"
    others = users - {os.geteuid()}
    return f"runs as user {others.pop()}, and this side as user {os.geteuid()}" if others else None


def _users_over_tcp(address: str, listening: bool) -> set[int | None]:
    """The users at the other ends of all the port's connections, since ZMQ does not say which one a peer has."""
    owners: dict[tuple[str, str], int | None] = {}  # None where no process holds the socket
    accepted = []
    port = f":{int(address.rpartition(':')[2]):04X}" if address.startswith("tcp://") else ":none"
    for table in Path("/proc/self/net").glob("tcp*"):
        for row in table.read_text().splitlines()[1:]:
            _, here, there, state, _, _, _, user, _, inode, *_ = row.replace(f" {_IPV4_IN_IPV6}", " ").split()
            owners[here, there] = None if inode == "0" else int(user)
            if here.endswith(port) and state in _OPEN_STATES:
                accepted.append((here, there))
    ends = [(there, here) if listening else (here, there) for here, there in accepted]
    return {owners.get(end) for end in ends if end not in owners or owners[end] is not None}


def check_distinct() -> None:
    """Raises if this user cannot be told from others: a user namespace gives all users outside it one number."""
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
