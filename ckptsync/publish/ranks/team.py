"""The ranks that opened a Publisher on one address. One of them, the lead, listens there."""

import contextlib
import os
import socket
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import msgspec
import torch.distributed as dist

from ckptsync.errors import DeadlineError, InputError, SyncError, describe
from ckptsync.publish.ranks.board import Board, wait_until
from ckptsync.publish.update import Report
from ckptsync.transport import Endpoint, Listener, listen
from ckptsync.transport.siblings import is_here, resolved, sibling
from ckptsync.wire import limits
from ckptsync.wire.digests import digest

OPEN_S = 600.0  # for the lead to open its Publisher
JOIN_S = 10.0  # after it has, for a second rank to show that the lead is not alone
GRACE_S = 30.0  # beyond `timeout`, so that the lead's own reason arrives first
CLOSE_S = 5.0
LONGEST_S = 1e7  # that a collective is given: torch has no wait without end

T = TypeVar("T")

_opened: dict[tuple[str, str], int] = {}  # how often this process has opened each address, in each group


class Fault(NamedTuple):
    kind: str
    text: str

    @classmethod
    def of(cls, error: BaseException, prefix: str = "") -> "Fault":
        return cls(type(error).__name__ if isinstance(error, SyncError) else "SyncError", prefix + describe(error))

    def error(self) -> SyncError:
        return next((kind for kind in SyncError.__subclasses__() if kind.__name__ == self.kind), SyncError)(self.text)


class _Lead(NamedTuple):
    address: str
    machine: str
    fault: Fault | None
    has_token: bool = False  # nothing of the token itself goes to the store, which anyone may read


class Team:
    """Every rank makes the same calls in the same order, apart from those that say otherwise."""

    def __init__(self, endpoint: Endpoint, group: Any) -> None:
        self._is_certain = group is not None
        self.group = group = group or cast(Any, dist.group.WORLD)
        self.rank, self.size = dist.get_rank(self.group), dist.get_world_size(self.group)
        limits.SENDERS.check(self.size, "The process group")
        store, prefix = self.group.get_group_store(), f"ckptsync/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        self._registry, self._name = Board(store, prefix), endpoint.address
        # A rank that sat out earlier publishers learns their number from the store.
        opened = self.group.group_name, self._name
        self._number = _opened[opened] = max(self._registry.count(self._name), _opened.get(opened, -1) + 1)
        self._board = Board(store, f"{prefix}/{self._name}/{self._number}")
        self._since, self.call, self._deadline = time.monotonic(), 0, 0.0
        self._is_team: bool | None = None
        self._litter: list[str] = []  # this rank's notes, which last until every rank has made the next call
        self._old_litter: list[str] = []
        self._posted: dict[str, tuple[bytes, list[str]]] = {}

        # Any rank may publish alone. A TCP address that is not plainly this machine's means rank 0's.
        may_lead = self.rank == 0 or is_here(endpoint) or not endpoint.address.startswith("tcp://")
        self.leads = may_lead and int(self._board.claim("leader", b"%d" % self.rank)) == self.rank
        self.listener, self.address = self._lead(endpoint) if self.leads else self._follow(endpoint)

    def _lead(self, endpoint: Endpoint) -> tuple[Listener, str]:
        try:
            listener = listen(resolved(endpoint))
        except SyncError as error:
            self._board.post("lead", msgspec.msgpack.encode(_Lead("", "", Fault.of(error))))
            raise
        lead = _Lead(listener.address, socket.gethostname(), None, bool(endpoint.token))
        self._board.post("lead", msgspec.msgpack.encode(lead))
        return listener, listener.address

    def _follow(self, endpoint: Endpoint) -> tuple[Listener, str]:
        if self._board.claim("mode", b"team") != b"team":
            raise InputError(
                f"Another rank has already published to {endpoint.address} alone, since rank {self.rank} opened its "
                f"Publisher over {JOIN_S:g} s later. Pass group=torch.distributed.group.WORLD on every rank."
            )
        self._is_team = True
        if not wait_until(lambda: self._board.has("lead"), time.monotonic() + OPEN_S):
            raise DeadlineError(
                f"No rank began to listen on {endpoint.address} within {OPEN_S:g} s, and it does not name the host "
                f"of rank {self.rank}. Open a Publisher with the same address on every rank."
            )
        lead = msgspec.msgpack.decode(self._board.read(["lead"])[0], type=_Lead)
        if lead.fault:
            raise lead.fault.error()
        try:
            if lead.has_token != bool(endpoint.token):
                raise InputError(
                    f"Of rank {self.rank} and the rank that listens on {lead.address}, only one has a token. Give "
                    "every rank the same token= or CKPTSYNC_TOKEN."
                )
            return listen(sibling(Endpoint(lead.address, endpoint.token), lead.machine, self.rank)), lead.address
        except SyncError as error:
            self.call += 1  # the others' first publish, which would wait for this rank
            self.fail(error)
            raise

    def is_collective(self, sharded: bool) -> bool:
        """Settled at the first publish: a lead that nobody has joined by then publishes alone."""
        if self._is_team is None:
            certain = self._is_certain or sharded
            wait_until(lambda: certain or self._board.has("mode"), self._since + JOIN_S)
            self._is_team = self._board.claim("mode", b"team" if certain else b"alone") == b"team"
        return self._is_team

    def tell_replicas(self, count: int) -> None:
        """Only the lead, from any thread."""
        with contextlib.suppress(SyncError):
            self._board.post("replicas", b"%d" % count)

    def count_replicas(self) -> int:
        """Any rank, at any time."""
        return int(self._board.peek("replicas") or 0)

    def begin(self, timeout: float) -> None:
        """Starts a call of `publish`."""
        self.call += 1
        self._deadline = time.monotonic() + timeout + GRACE_S
        self._old_litter += self._litter
        self._litter = []

    @property
    def seconds_left(self) -> float:
        return min(max(self._deadline - time.monotonic(), 1.0), LONGEST_S)

    def gather(self, step: str, value: T, kind: type[T]) -> list[T]:
        """Every rank's value. Raises if any rank has failed in this call."""
        board, failed = self._board, f"{self.call}/failed"
        keys = [f"{self.call}/{step}/{rank}" for rank in range(self.size)]
        board.post(keys[self.rank], msgspec.msgpack.encode(value))
        self._litter.append(keys[self.rank])
        wait_until(lambda: board.has(*keys) or board.has(failed), self._deadline)
        if not board.has(*keys):
            if fault := board.peek(failed):
                raise msgspec.msgpack.decode(fault, type=Fault).error()
            late = ", ".join(str(rank) for rank, key in enumerate(keys) if not board.has(key))
            raise DeadlineError(
                f"Rank {late} of the trainer did not take part in time. Open a Publisher with the same address on "
                "every rank and call publish on each, or pass the ranks that do as group=."
            )
        board.remove(self._old_litter)
        self._old_litter = []
        return [msgspec.msgpack.decode(note, type=kind) for note in board.read(keys)]

    def share(self, topic: str, content: bytes) -> bytes:
        """Posts something large that seldom changes. Returns the key by which other ranks `fetch` it in this call."""
        key = digest(content)
        if (posted := self._posted.get(topic)) is None or posted[0] != key:
            pages = self._board.post_large(f"{topic}/{self.rank}/{key.hex()}", content)
            self._old_litter = [page for page in self._old_litter if page not in pages]
            self._litter += posted[1] if posted else []
            self._posted[topic] = key, pages
        return key

    def fetch(self, topic: str, rank: int, key: bytes) -> bytes:
        return self._board.read_large(f"{topic}/{rank}/{key.hex()}")

    def fail(self, error: BaseException) -> None:
        """Only the ranks that have failed. The others then raise at their next `gather`."""
        if self._is_team is False:
            return
        with contextlib.suppress(SyncError):
            note = msgspec.msgpack.encode(Fault.of(error, f"On rank {self.rank} of the trainer: "))
            if self._board.claim(key := f"{self.call}/failed", note) == note:
                self._litter.append(key)

    def tell_verdict(self, call: int, verdict: Report | BaseException) -> None:
        """Only the lead, from any thread."""
        with contextlib.suppress(SyncError):
            note = verdict if isinstance(verdict, Report) else Fault.of(verdict)
            self._board.post(f"{call}/verdict", msgspec.msgpack.encode(note))

    def verdict_reader(self, stopped: Callable[[], bool]) -> Callable[[], Report]:
        """For the other ranks. What it returns may be called from any thread, and waits."""
        board, key, failed, deadline = self._board, f"{self.call}/verdict", f"{self.call}/failed", self._deadline

        def read() -> Report:
            wait_until(lambda: stopped() or board.has(key) or board.has(failed), deadline)
            if fault := board.peek(failed):
                raise msgspec.msgpack.decode(fault, type=Fault).error()
            if (note := board.peek(key)) is None:
                raise DeadlineError(
                    f"The rank that listens on {self.address} did not say how the sync went, so replicas may serve "
                    "either version. See that rank's log, and ask `ckptsync status`."
                )
            if board.count(f"{key}/read", 1) == self.size - 1:
                board.remove([key, f"{key}/read"])
            if isinstance(verdict := msgspec.msgpack.decode(note, type=Report | Fault), Fault):
                raise verdict.error()
            return verdict

        return read

    def close(self) -> None:
        """Waits a moment for the others, who may still need the store that this process hosts."""
        with contextlib.suppress(SyncError):
            if self.leads:
                self._registry.post(self._name, b"%d" % (self._number + 1))
            if self._board.count("closed", 1) < self.size and self._is_team:
                wait_until(lambda: self._board.count("closed") >= self.size, time.monotonic() + CLOSE_S)


def has_ranks(group: Any) -> bool:
    if not (dist.is_available() and dist.is_initialized()):
        if group is not None:
            raise InputError("group needs torch.distributed, which has not been initialized.")
        return False
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise InputError(f"group must be a torch.distributed process group that has this rank, not {group!r:.80}.")
    return dist.get_world_size(group) > 1
