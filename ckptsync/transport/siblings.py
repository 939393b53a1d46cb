"""The addresses that follow from the one that the user gave: its other spellings, and those of the other ranks."""

import os
import socket
from collections.abc import Iterable
from dataclasses import replace

from ckptsync.errors import InputError, ReplicaError
from ckptsync.transport.endpoint import Endpoint

_EVERYWHERE = ("*", "0.0.0.0", "[::]")


def _host(address: str) -> str | None:
    return address.removeprefix("tcp://").rpartition(":")[0] if address.startswith("tcp://") else None


def _probe(host: str) -> tuple[socket.socket, tuple]:
    """A datagram socket, which sends nothing when it connects."""
    family, kind, _, _, where = socket.getaddrinfo(host.strip("[]"), 9, type=socket.SOCK_DGRAM)[0]
    return socket.socket(family, kind), where


def _route_to(host: str) -> str:
    """This machine's address, as `host` sees it."""
    try:
        probe, where = _probe(host)
        with probe:
            probe.connect(where)
            own = probe.getsockname()[0]
    except OSError as error:
        raise InputError(f"Cannot find a route to {host}: {error}. Set CKPTSYNC_HOST to this rank's IP.") from error
    return f"[{own}]" if ":" in own else own


def is_here(endpoint: Endpoint) -> bool:
    """Whether the address can only mean this machine."""
    if (host := _host(endpoint.address)) is None or host in _EVERYWHERE:
        return False
    try:
        probe, where = _probe(host)
        with probe:
            probe.bind((where[0], 0))
    except OSError:
        return False
    return True


def sibling(lead: Endpoint, lead_machine: str, rank: int) -> Endpoint:
    """Where a rank listens, given where the lead does."""
    host, together = _host(lead.address), lead_machine == socket.gethostname()
    if not together and (lead.socket_file or (host or "").startswith(("127.", "[::1]"))):
        raise InputError(
            f"Rank {rank} runs on {socket.gethostname()}, where {lead.address} does not lead to {lead_machine}. "
            "Give every rank tcp://HOST:PORT with rank 0's host."
        )
    if host is None:
        return lead.beside(f"{lead.address}.{rank}", listening=True)
    if chosen := os.environ.get("CKPTSYNC_HOST"):
        host = chosen
    elif not together or host not in _EVERYWHERE:
        host = _route_to(os.environ.get("MASTER_ADDR", lead_machine) if host in _EVERYWHERE else host)
    return lead.beside(f"tcp://{host}:0", listening=True)


def reachable(lead: Endpoint, addresses: Iterable[str]) -> tuple[str, ...]:
    """For a replica. A rank that listens on every interface is on the machine that `lead` reaches."""
    result = []
    for address in addresses:
        if address.partition("://")[0] != lead.address.partition("://")[0]:
            raise ReplicaError(f"The publisher names {address!r:.300}, which is not an address of its own kind.")
        if _host(address) in _EVERYWHERE:
            address = f"tcp://{_host(lead.address)}:{address.rpartition(':')[2]}"
        result.append(lead.beside(address).address)
    return tuple(result)


def resolved(endpoint: Endpoint) -> Endpoint:
    """ZMQ dials a host by name, but listens only on a number."""
    if (host := _host(endpoint.address)) and not host.replace(".", "").isdigit() and is_here(endpoint):
        return replace(endpoint, address=endpoint.address.replace(f"//{host}:", f"//{_route_to(host)}:"))
    return endpoint


def leads_to(dialled: Endpoint, listening: str) -> bool:
    """Whether dialling from this machine reaches a listener on it, under whichever of the machine's names."""
    if dialled.address == listening:
        return True
    if not (host := _host(listening)) or dialled.address.rpartition(":")[2] != listening.rpartition(":")[2]:
        return False
    if not is_here(dialled):
        return False
    numbers = {where[0] for *_, where in socket.getaddrinfo((_host(dialled.address) or "").strip("[]"), None)}
    return host in _EVERYWHERE or host.strip("[]") in numbers
