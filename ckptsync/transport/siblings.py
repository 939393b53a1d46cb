"""The addresses that follow from the one that the user gave: its other spellings, and those of the other ranks."""

import logging
import os
import socket
from collections.abc import Iterable
from dataclasses import replace

from ckptsync.errors import InputError, ReplicaError
from ckptsync.transport.endpoint import Endpoint, host_of, is_loopback, is_name

_EVERYWHERE = ("*", "0.0.0.0", "[::]")

log = logging.getLogger("ckptsync")


def _numbers(host: str) -> list[str]:
    """What a host stands for on this machine, as an address spells it. IPv4 comes first."""
    try:
        found = [str(where[0]) for *_, where in socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_DGRAM)]
    except OSError:
        return []
    return [number for number in found if ":" not in number] + [f"[{number}]" for number in found if ":" in number]


def _is_masked(host: str) -> bool:
    """Whether `host` is this machine's own name and means loopback here, as Debian's /etc/hosts has it.

    Other machines know the name by another number, which cannot be looked up from here.
    """
    given, own = (name.partition(".")[0].lower() for name in (host, socket.gethostname()))
    return is_name(host) and given == own and own != "localhost" and any(map(is_loopback, _numbers(host)))


def _every_interface() -> str:
    return "[::]" if socket.has_dualstack_ipv6() else "0.0.0.0"


def _can_bind(number: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in number else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.bind((number.strip("[]"), 0))
    except OSError:
        return False
    return True


def route_to(host: str) -> str:
    """This machine's address, as `host` sees it."""
    try:
        family, kind, _, _, where = socket.getaddrinfo(host.strip("[]"), 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(where)  # a datagram socket sends nothing for this
            own = probe.getsockname()[0]
    except OSError as error:
        raise InputError(f"Cannot find a route to {host}: {error}. Set CKPTSYNC_HOST to this rank's IP.") from error
    return f"[{own}]" if ":" in own else own


def is_here(endpoint: Endpoint) -> bool:
    """Whether the address can only mean this machine."""
    if (host := host_of(endpoint.address)) is None or host in _EVERYWHERE:
        return False
    return any(map(_can_bind, _numbers(host)[:1]))


def sibling(lead: Endpoint, lead_machine: str, rank: int) -> Endpoint:
    """Where a rank listens, given where the lead does."""
    if lead.is_store:
        return lead
    host, together = host_of(lead.address), lead_machine == socket.gethostname()
    if not together and (lead.socket_file or (host or "").startswith(("127.", "[::1]"))):
        raise InputError(
            f"Rank {rank} runs on {socket.gethostname()}, where {lead.address} does not lead to {lead_machine}. "
            "Give every rank tcp://HOST:PORT with rank 0's host."
        )
    if host is None:
        return lead.beside(f"{lead.address}.{rank}", listening=True)
    if chosen := os.environ.get("CKPTSYNC_HOST"):
        host = chosen
    elif not together:
        towards = os.environ.get("MASTER_ADDR", lead_machine) if host in _EVERYWHERE else host
        host = route_to(towards)
        if is_loopback(host):
            raise InputError(
                f"On {socket.gethostname()}, {towards} means loopback, where no other host could reach rank {rank}. "
                "Set CKPTSYNC_HOST to this rank's IP."
            )
    elif _is_masked(host):  # the lead listens on every interface, which it does only with a token
        host = _every_interface()
    elif host not in _EVERYWHERE:
        host = route_to(host)
    return resolved(lead.beside(f"tcp://{host}:0", listening=True))


def meeting_place(lead: Endpoint) -> str:
    """An IP number on which the lead can listen for the other ranks, no more widely than it does for replicas."""
    if lead.is_ray or lead.is_store:
        return route_to(os.environ.get("MASTER_ADDR", "127.0.0.1")).strip("[]")
    host = lead.interface or host_of(lead.address) or "127.0.0.1"
    return "0.0.0.0" if host == "*" else host.strip("[]")


def way_to(place: str, lead: Endpoint, lead_machine: str) -> str:
    """The host by which another rank reaches the lead's `meeting_place`."""
    if place not in ("0.0.0.0", "::"):
        return place
    if lead_machine == socket.gethostname():
        return "127.0.0.1"
    host = host_of(lead.address)
    return host if host and is_name(host) else os.environ.get("MASTER_ADDR", lead_machine)


def reachable(lead: Endpoint, addresses: Iterable[str]) -> tuple[str, ...]:
    """The addresses by which a replica dials the other ranks.

    A rank that listens on every interface is on the machine that `lead` reaches.
    """
    result = []
    for address in addresses:
        if address.partition("://")[0] != lead.address.partition("://")[0]:
            raise ReplicaError(f"The publisher names {address!r:.300}, which is not an address of its own kind.")
        if host_of(address) in _EVERYWHERE:
            address = f"tcp://{host_of(lead.address)}:{address.rpartition(':')[2]}"
        result.append(lead.beside(address).address)
    return tuple(result)


def resolved(endpoint: Endpoint) -> Endpoint:
    """The endpoint with an IP number in place of this machine's name. ZMQ dials names, but listens on numbers only."""
    host, port = host_of(endpoint.address), endpoint.address.rpartition(":")[2]
    if not (host and is_name(host) and is_here(endpoint)):
        return endpoint
    number = _numbers(host)[0]
    if not _is_masked(host):
        return replace(endpoint, address=f"tcp://{number}:{port}")
    if not endpoint.token:
        raise InputError(
            f"On this machine {host} means loopback (see /etc/hosts), where no other host could reach the publisher. "
            f"Set CKPTSYNC_TOKEN, and it listens on every interface. Or say where to listen: tcp://IP:{port} with an "
            f"IP of this machine, or tcp://*:{port} for all of them."
        )
    log.warning("On this machine %s means loopback, so the publisher listens on every interface.", host)
    return replace(endpoint, interface=_every_interface())


def leads_to(dialled: Endpoint, listening: str) -> bool:
    """Whether dialling from this machine reaches a listener on it, under whichever of the machine's names."""
    if dialled.address == listening:
        return True
    if not (host := host_of(listening)) or dialled.address.rpartition(":")[2] != listening.rpartition(":")[2]:
        return False
    if not is_here(dialled):
        return False
    return host in _EVERYWHERE or _is_masked(host) or host in _numbers(host_of(dialled.address) or "")
