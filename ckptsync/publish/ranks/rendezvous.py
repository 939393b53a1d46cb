"""Choosing an address for a Publisher that was given none.

Ranks on one machine use loopback, where only processes of the same user get in. Ranks on several use an IP number of
rank 0 and a token, which rank 0 makes and encrypts to each of the others, since anyone may read the store.
"""

import os
import secrets
import socket
import time
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch.distributed as dist

from ckptsync.errors import DeadlineError, InputError, SyncError
from ckptsync.publish.ranks.board import Board, wait_until
from ckptsync.publish.ranks.group import has_ranks
from ckptsync.transport.endpoint import Endpoint, is_loopback
from ckptsync.transport.sealing import Recipient, Sealed, seal
from ckptsync.transport.siblings import route_to

MEET_S = 600.0
LOOPBACK = "tcp://127.0.0.1:0"


class _Card(NamedTuple):
    """What a rank says of itself."""

    network: str  # the same for ranks that share a loopback interface
    host: str | None  # its IP number, if it knows one that is not loopback
    key: str
    has_token: bool


class _Choice(NamedTuple):
    host: str | None
    token: Sealed | None


def choose_endpoint(token: str | None, group: Any) -> Endpoint:
    """Where to listen. Every rank of the group calls it, and all get the same."""
    local = Endpoint.parse(LOOPBACK, token, listening=True)
    if not has_ranks(group):
        return local
    group = group or dist.group.WORLD
    rank, recipient = dist.get_rank(group), Recipient()
    board = _new_board(group, rank)
    own = _Card(_network(), _own_host(), recipient.public, bool(local.token))
    board.post(str(rank), msgspec.msgpack.encode(own))
    cards = [msgspec.msgpack.decode(note, type=_Card) for note in _await(board, range(dist.get_world_size(group)))]
    if len({card.has_token for card in cards}) > 1:
        raise InputError("Only some of the trainer's ranks have a token. Give the same to all of them, or to none.")
    if len({card.network for card in cards}) == 1:
        return local

    if rank == 0:
        sealed = None if local.token else seal(secrets.token_hex(32), [card.key for card in cards])
        board.post("0/choice", msgspec.msgpack.encode(_Choice(own.host or _host_towards(cards), sealed)))
    [note] = _await(board, range(1), "/choice")
    choice = msgspec.msgpack.decode(note, type=_Choice)
    if choice.host is None:
        raise InputError(
            "The trainer's ranks are on several machines, and rank 0 cannot tell by which IP number the others reach "
            "it. Set CKPTSYNC_HOST to each rank's own, or give Publisher an address."
        )
    return Endpoint.parse(f"tcp://{choice.host}:0", local.token or recipient.open(choice.token), listening=True)


def _new_board(group: Any, rank: int) -> Board:
    """One that no earlier Publisher of this group has used."""
    store, prefix = group.get_group_store(), f"ckptsync/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/rendezvous"
    return Board(store, f"{prefix}/{Board(store, prefix).count(f'opened/{rank}', 1)}")


def _await(board: Board, ranks: range, suffix: str = "") -> list[bytes]:
    keys = [f"{rank}{suffix}" for rank in ranks]
    if not wait_until(lambda: board.has(*keys), time.monotonic() + MEET_S):
        late = next((rank for rank, key in zip(ranks, keys, strict=True) if not board.has(key)), 0)
        raise DeadlineError(
            f"Rank {late} of the trainer did not open a Publisher within {MEET_S:g} s. One without an address must be "
            "opened on every rank, or on all those of its group=."
        )
    return board.read(keys)


def _network() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()}/{boot}/{os.stat('/proc/self/ns/net').st_ino}"


def _own_host() -> str | None:
    return os.environ.get("CKPTSYNC_HOST") or _outer_route(os.environ.get("MASTER_ADDR") or socket.gethostname())


def _host_towards(cards: list[_Card]) -> str | None:
    """For a rank 0 on whose machine MASTER_ADDR means loopback: its IP number as another rank sees it."""
    routes = (_outer_route(card.host) for card in cards if card.host)
    return next((route for route in routes if route), None)


def _outer_route(towards: str) -> str | None:
    try:
        host = route_to(towards)
    except SyncError:
        return None
    return None if is_loopback(host) else host
