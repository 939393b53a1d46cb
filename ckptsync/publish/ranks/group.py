"""The ranks that opened a Publisher on one address. One of them, the lead, listens there."""

import contextlib
import logging
import os
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import msgspec
import torch.distributed as dist
import xxhash

from ckptsync import limits
from ckptsync.errors import DeadlineError, InputError, ReplicaError, SyncError
from ckptsync.handoff import Promise
from ckptsync.publish.ranks.board import LOST, Board, wait_until
from ckptsync.publish.ranks.consultation import AmongRanks, Consultation, Seat, Topic
from ckptsync.publish.ranks.fault import Fault
from ckptsync.publish.ranks.lifelines import Berth, LeadsEnd, Lifelines, Loss, RanksEnd
from ckptsync.publish.update import Report
from ckptsync.transport import Endpoint, Listener, listen
from ckptsync.transport.siblings import is_here, meeting_place, resolved, sibling, way_to

OPEN_S = 600.0  # for the lead to open its Publisher
GRACE_S = 30.0  # beyond `timeout`, so that the lead's own reason arrives first
CLOSE_S = 5.0
LONGEST_S = 1e7  # that a collective is given: torch has no wait without end
KEPT_CALLS = 256  # of those that the lead made alone, for a rank that is yet to open its Publisher
TOO_LATE = b"\xc1"  # in place of a rank's note. No msgpack starts so.

WHO = (
    "Open a Publisher with the same address on every rank and call publish on each, or pass the ranks that do as "
    "group=. For one alone, that is torch.distributed.new_group([rank], use_local_synchronization=True)."
)

T = TypeVar("T")

log = logging.getLogger("ckptsync")

_opened: dict[tuple[str, str], int] = {}  # how often this process has opened each address, in each group


class _Lead(NamedTuple):
    """What the lead tells the other ranks when it opens."""

    address: str
    machine: str
    fault: Fault | None
    has_token: bool = False  # nothing of the token itself goes to the store, which anyone may read
    berth: Berth | None = None


class Group:
    """The ranks that publish together. This base class is a group of one, which has nobody to wait for."""

    rank, size, leads = 0, 1, True

    def __init__(self, address: str) -> None:
        self.address = self.own_address = address  # the lead's, and this rank's
        self._notes: dict[str, bytes] = {}

    def begin(self, timeout: float) -> None:
        """Starts a call of `publish`."""

    def gather(self, step: str, value: T, kind: type[T]) -> list[T]:
        """Every rank's value. Raises if any rank has failed in this call."""
        return [value]

    def post(self, topic: str, content: bytes) -> bytes:
        """Posts something large that seldom changes. Returns the key by which ranks `fetch` it in this call."""
        self._notes[topic] = content
        return xxhash.xxh3_128_digest(content)

    def fetch(self, topic: str, rank: int, key: bytes) -> bytes:
        """What a rank has posted under this key."""
        return self._notes[topic]

    def consult(self, topic: Topic) -> Consultation:
        """Starts a consultation. It works from any thread, and outside the calls of `publish`."""
        return Consultation()

    def loss(self) -> str | None:
        """Why some rank can no longer send, if one cannot. Any thread may ask."""
        return None

    def go_ahead(self, arguments: str) -> None:
        """Tells the other ranks that the lead makes this call without them."""

    def fail(self, error: BaseException) -> None:
        """Tells the other ranks that this one has failed. They raise at their next `gather`."""

    def tell_replicas(self, count: int) -> None:
        """Tells the other ranks how many replicas there are. The lead calls it, from any thread."""

    def tell_verdict(self, future: Promise[Report]) -> None:
        """Tells the other ranks how this call went, once that is known. Only the lead calls it."""

    def close(self) -> None:
        pass


class Ranks(Group):
    """A group of several ranks. All make the same calls in the same order, apart from those that say otherwise."""

    def __init__(self, endpoint: Endpoint, group: Any) -> None:
        self.is_together = group is not None  # in this call, and in all later ones
        self._process, self._lifelines = os.getpid(), Lifelines()
        self.process_group = group = group or cast(Any, dist.group.WORLD)
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        limits.SENDERS.check(self.size, "The process group")
        store, prefix = group.get_group_store(), f"ckptsync/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        self._registry, self._name = Board(store, prefix), endpoint.address
        # A rank that sat out earlier publishers learns their number from the store.
        opened = group.group_name, self._name
        self._number = _opened[opened] = max(self._registry.count(self._name), _opened.get(opened, -1) + 1)
        self._board = Board(store, f"{prefix}/{self._name}/{self._number}", self._dead_lead)
        self.call, self._deadline = 0, 0.0
        self._litter: list[str] = []  # this rank's notes, which last until every rank has made the next call
        self._old_litter: list[str] = []
        self._posted: dict[str, tuple[bytes, list[str]]] = {}
        self._consulted: dict[str, list[str]] = {}  # the litter of each series of consultations

        # Any rank may publish alone. A TCP address that is not plainly this machine's means rank 0's.
        may_lead = self.rank == 0 or is_here(endpoint) or not endpoint.address.startswith("tcp://")
        self.leads = may_lead and int(self._board.claim("leader", b"%d" % self.rank)) == self.rank
        self.listener, self.address = self._lead(endpoint) if self.leads else self._follow(endpoint)
        self.own_address = self.listener.address

    def _lead(self, endpoint: Endpoint) -> tuple[Listener, str]:
        try:
            listener = listen(endpoint := resolved(endpoint))
        except SyncError as error:
            self._board.post("lead", msgspec.msgpack.encode(_Lead("", "", Fault.of(error))))
            raise
        berth = None
        with self._unwatched_on_failure():
            self._lifelines = end = LeadsEnd(meeting_place(endpoint), self.rank)
            berth = end.berth
        lead = _Lead(listener.address, socket.gethostname(), None, bool(endpoint.token), berth)
        self._board.post("lead", msgspec.msgpack.encode(lead))
        return listener, listener.address

    def _follow(self, endpoint: Endpoint) -> tuple[Listener, str]:
        self._board.post("company", b"1")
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
            listener = listen(sibling(Endpoint(lead.address, endpoint.token), lead.machine, self.rank))
        except SyncError as error:
            self.call += 1  # the others' first publish, which would wait for this rank
            self.fail(error)
            raise
        if berth := lead.berth:
            with self._unwatched_on_failure():
                berth = berth._replace(host=way_to(berth.host, endpoint, lead.machine))
                self._lifelines = RanksEnd(berth, self.rank, int(self._board.read(["leader"])[0]))
        return listener, lead.address

    @contextlib.contextmanager
    def _unwatched_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SyncError) as error:
            log.warning("Rank %d will notice the death of another only at its timeout: %s", self.rank, error)

    def _dead_lead(self) -> Loss | None:
        loss = self._lifelines.lead
        return loss if loss and not loss.closed else None

    def loss(self) -> str | None:
        lost = self._lifelines.first
        return f"{LOST}: {lost.result()}" if lost.done() else None

    def wait_on_lead(self, condition: Callable[[], object], deadline: float) -> bool:
        """Waits for something that the lead brings about, or for the deadline. Raises if the lead has gone."""
        wait_until(lambda: self._lifelines.lead or condition(), deadline)
        loss = self._lifelines.lead
        if condition():
            return True
        if loss:
            raise ReplicaError(f"{LOST}: {loss}")
        return False

    def has_company(self) -> bool:
        """Whether another rank has opened its Publisher. Only the lead asks. Without a store, none can take part."""
        with contextlib.suppress(SyncError):
            return self._board.has("company")
        return False

    def call_together(self) -> None:
        """Tells the other ranks that all publish together from this call on. Only the lead calls it."""
        self._board.post("together", b"%d" % self.call)
        self.is_together = True

    def go_ahead(self, arguments: str) -> None:
        with contextlib.suppress(SyncError):
            self._board.post(f"{self.call}/alone", arguments.encode())
            if (old := self.call - KEPT_CALLS) > 0:
                self._board.remove([f"{old}/alone", f"{old}/verdict"])

    def await_lead(self) -> str | None:
        """Waits for the lead's call. Returns its arguments if it makes it alone, and None if all make it together."""
        board, alone, verdict = self._board, f"{self.call}/alone", f"{self.call}/verdict"
        if not self.wait_on_lead(lambda: any(map(board.has, ("together", alone, verdict))), self._deadline):
            raise DeadlineError(f"The rank that listens on {self.address} did not take part in time. {WHO}")
        if (since := board.peek("together")) and int(since) <= self.call:
            self.is_together = True
            return None
        if note := board.peek(alone):
            return note.decode()
        if fault := board.peek(verdict):  # before there were terms
            raise msgspec.msgpack.decode(fault, type=Fault).error()
        raise InputError(f"Rank {self.rank} is over {KEPT_CALLS} calls of publish behind the lead. {WHO}")

    def tell_replicas(self, count: int) -> None:
        with contextlib.suppress(SyncError):
            self._board.post("replicas", b"%d" % count)

    def count_replicas(self) -> int:
        """How many replicas the lead has. Any rank may ask, at any time."""
        return int(self._board.peek("replicas") or 0)

    def begin(self, timeout: float) -> None:
        self.call += 1
        self._deadline = time.monotonic() + timeout + GRACE_S
        self._old_litter += self._litter
        self._litter = []

    @property
    def seconds_left(self) -> float:
        return min(max(self._deadline - time.monotonic(), 1.0), LONGEST_S)

    def gather(self, step: str, value: T, kind: type[T]) -> list[T]:
        board, failed = self._board, f"{self.call}/failed"
        keys = [f"{self.call}/{step}/{rank}" for rank in range(self.size)]
        board.claim(keys[self.rank], msgspec.msgpack.encode(value))
        self._litter.append(keys[self.rank])
        lost = self._lifelines.first
        wait_until(lambda: board.has(*keys) or board.has(failed) or lost.done(), self._deadline)
        if not board.has(*keys):
            if fault := board.peek(failed):
                raise msgspec.msgpack.decode(fault, type=Fault).error()
            if lost.done():
                raise ReplicaError(f"{LOST}: {lost.result()}")
            for key in keys:  # so that a rank that comes now cannot go on without this one
                board.claim(key, TOO_LATE)
        notes = board.read(keys)
        if late := ", ".join(str(rank) for rank, note in enumerate(notes) if note == TOO_LATE):
            raise DeadlineError(f"Rank {late} of the trainer did not take part in time. {WHO}")
        board.remove(self._old_litter)
        self._old_litter = []
        return [msgspec.msgpack.decode(note, type=kind) for note in notes]

    def post(self, topic: str, content: bytes) -> bytes:
        key = xxhash.xxh3_128_digest(content)
        if (posted := self._posted.get(topic)) is None or posted[0] != key:
            pages = self._board.post_large(f"{topic}/{self.rank}/{key.hex()}", content)
            self._old_litter = [page for page in self._old_litter if page not in pages]
            self._litter += posted[1] if posted else []
            self._posted[topic] = key, pages
        return key

    def fetch(self, topic: str, rank: int, key: bytes) -> bytes:
        return self._board.read_large(f"{topic}/{rank}/{key.hex()}")

    def consult(self, topic: Topic) -> Consultation:
        seat = Seat(self._board, self._lifelines, self.rank, self.size, self.leads)
        return AmongRanks(seat, topic, self._consulted.setdefault(topic.series, []))

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(SyncError):
            note = msgspec.msgpack.encode(Fault.of(error, f"On rank {self.rank} of the trainer: "))
            if self.leads and not self.is_together:
                self._board.post(f"{self.call}/verdict", note)
            elif self._board.claim(key := f"{self.call}/failed", note) == note:
                self._litter.append(key)

    def tell_verdict(self, future: Promise[Report]) -> None:
        call = self.call
        future.add_done_callback(lambda done: self._post_verdict(call, done.exception() or done.result()))

    def _post_verdict(self, call: int, verdict: Report | BaseException) -> None:
        with contextlib.suppress(SyncError):
            note = verdict if isinstance(verdict, Report) else Fault.of(verdict)
            self._board.post(f"{call}/verdict", msgspec.msgpack.encode(note))

    def verdict_reader(self, stopped: Callable[[], bool]) -> Callable[[], Report]:
        """A function that waits, on any thread, for the lead's report of this call. It is for the other ranks."""
        board, key, failed, deadline = self._board, f"{self.call}/verdict", f"{self.call}/failed", self._deadline
        together = self.is_together  # or else no other rank's failure bears on the call

        def read() -> Report:
            self.wait_on_lead(lambda: stopped() or board.has(key) or (together and board.has(failed)), deadline)
            if together and (fault := board.peek(failed)):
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
        """Leaves the group. It waits a moment for the others, who may need the store that this process hosts."""
        if os.getpid() != self._process:  # a forked child, whose connection to the store is its parent's
            return
        self._lifelines.close()
        with contextlib.suppress(SyncError):
            if self.leads:
                self._registry.post(self._name, b"%d" % (self._number + 1))
            if self._board.count("closed", 1) < self.size and (self.is_together or self._board.has("company")):
                wait_until(lambda: self._board.count("closed") >= self.size, time.monotonic() + CLOSE_S)


def has_ranks(group: Any) -> bool:
    """Whether a Publisher with this `group=` has other ranks. It refuses what is no process group."""
    if not (dist.is_available() and dist.is_initialized()):
        if group is not None:
            raise InputError("group needs torch.distributed, which has not been initialized.")
        return False
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise InputError(f"group must be a torch.distributed process group that has this rank, not {group!r:.80}.")
    return dist.get_world_size(group) > 1
