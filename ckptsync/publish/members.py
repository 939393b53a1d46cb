"""Who belongs to the fleet: replicas join, leave, vanish and are replaced."""

import enum
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptsync import limits
from ckptsync.errors import InputError, printable
from ckptsync.processes import has_ended
from ckptsync.publish.update import Update
from ckptsync.transport.base import Peer
from ckptsync.transport.messages import AgentHello, Current, Label, WorkerHello
from ckptsync.weights.layout import Layout
from ckptsync.weights.slice import Slice


class Presence(enum.Enum):
    """Whether a replica is there. The values are the states that `ckptsync status` shows."""

    JOINING = "connecting"  # it has not yet had all of its connections
    PRESENT = "idle"
    LOST = "lost"  # a connection ended without a goodbye, so `publish` waits for it
    MISSED = "missed"  # a publish has failed over its absence, and later ones only name it
    REPLACED = "replaced"  # another joined in its absence, but it may still run
    LEFT = "left"  # it has said goodbye


def still_serves(version: Label | None) -> str:
    return "It has never synced." if version is None else f"It still serves {version!r}."


def last_served(version: Label | None) -> str:
    return "It had not synced." if version is None else f"It was last known to serve {version!r}."


class Worker(NamedTuple):
    peer: Peer
    layout: Layout
    scales: dict[Slice, bytes]  # as they were when it connected


@dataclass
class Attempt:
    id: int
    update: Update
    staging: dict[Peer, Layout]  # the workers that are not done
    kept: list[tuple[Slice, bytes]] = field(default_factory=list)  # the digests of what no rank sent
    committing: bool = False
    disturbed: bool = False  # a worker connected anew meanwhile, which drops what it has staged


@dataclass
class Member:
    """What the lead knows of one replica."""

    name: str
    presence: Presence = Presence.JOINING
    agent: Peer | None = None
    last_agent: Peer | None = None  # whose goodbye may be read after the connection is known to have ended
    size: int = 0
    workers: dict[int, Worker] = field(default_factory=dict)
    layouts: tuple[Layout, ...] = ()  # of its workers, when it was last complete
    place: str = ""
    process: str = ""
    version: Label | None = None
    stamp: int = 0
    told: Current | None = None  # the last that its agent's connection was sent
    confirmed: bool = False  # it was told that it may serve its start-up weights
    error: str | None = None  # the last, even if a later sync succeeded
    attempt: Attempt | None = None
    serves: int | None = None  # the serial of the update that it is known to serve
    refused: int | None = None  # the serial of the last update that it did not take
    may_retry: bool = False  # it serves nothing, so it gets one more try at a version that others serve
    # Connections whose place another has taken. The hello of a dead one may arrive after its successor's.
    displaced: deque[Peer] = field(default_factory=lambda: deque(maxlen=limits.WORKERS.most))

    def peer_at(self, rank: int | None) -> Peer | None:
        """The connection of the worker with that rank, or of the agent for None."""
        if rank is None:
            return self.agent
        worker = self.workers.get(rank)
        return worker.peer if worker else None

    @property
    def connected(self) -> bool:
        return self.agent is not None or bool(self.workers)

    @property
    def complete(self) -> bool:
        return self.agent is not None and 0 < self.size == len(self.workers)

    @property
    def may_answer(self) -> bool:
        """Whether it may be answering requests, for all that the lead knows."""
        return self.version is not None or self.confirmed or self.last_agent is None

    @property
    def awaited(self) -> bool:
        """Whether `publish` waits for it."""
        if self.presence is Presence.JOINING:
            return self.may_answer
        return self.presence in (Presence.PRESENT, Presence.LOST)

    @property
    def still(self) -> str:
        return still_serves(self.version)

    @property
    def doing(self) -> str:
        """Why it does not serve the newest version, as the end of a sentence."""
        if self.attempt and self.attempt.committing:
            return f"is still committing version {self.attempt.update.version!r}, and may yet serve it."
        if self.complete:
            return f"has not received it all. {self.still}"
        if self.agent:
            return f"has connected {len(self.workers)} of its {self.size} worker(s); see its log. {self.still}"
        if self.last_agent is None:
            return "has connected workers but no agent; see its log."
        last = last_served(self.version)
        if self.presence is Presence.REPLACED:
            return f"vanished without a goodbye, and another has joined. Stop it if it still runs. {last}"
        return f"vanished without a goodbye, and neither it nor a replacement has connected. {last}"


class Members(dict[str, Member]):
    """The fleet, by name. A replica that vanishes is forgotten only once it is replaced and known to have ended."""

    def __init__(self) -> None:
        self.peers: dict[Peer, Member] = {}
        self._layouts = weakref.WeakValueDictionary[bytes, Layout]()  # one copy, however many workers have it

    def admit(self, peer: Peer, hello: AgentHello | WorkerHello) -> Member:
        name, rank = printable(hello.replica), hello.rank if isinstance(hello, WorkerHello) else None
        member = self.get(name) or Member(name)
        self._make_room(member, hello)
        scales = _scales(hello) if isinstance(hello, WorkerHello) else {}
        self[name] = member
        if (old := member.peer_at(rank)) and old != peer:
            del self.peers[old]
            member.displaced.append(old)
        self.peers[peer] = member
        if isinstance(hello, WorkerHello):
            member.workers[hello.rank] = Worker(peer, self._layouts.setdefault(hello.layout.key, hello.layout), scales)
        else:
            member.agent = member.last_agent = peer
            member.size, member.version, member.stamp = hello.workers, hello.version, hello.stamp
            member.place, member.process, member.told = hello.place, hello.process, None
            if member.presence in (Presence.MISSED, Presence.REPLACED, Presence.LEFT):
                member.presence = Presence.LOST  # its workers are about to follow
        if member.complete:
            if not member.layouts:
                self._replace_with(member)
            member.presence = Presence.PRESENT
            member.layouts = tuple(worker.layout for worker in member.workers.values())
        elif member.presence is Presence.PRESENT:
            member.presence = Presence.LOST
        return member

    def _make_room(self, member: Member, hello: AgentHello | WorkerHello) -> None:
        if member.name not in self and len(self) >= limits.REPLICAS.most:
            self.pop(next((other.name for other in self.values() if not other.connected), member.name), None)
        limits.REPLICAS.check(len(self) + (member.name not in self), "The fleet")
        if isinstance(hello, WorkerHello):
            limits.WORKERS.check(len(member.workers) + (hello.rank not in member.workers), "The replica")
            limits.LAYOUTS.check(len(self._layouts) + (hello.layout.key not in self._layouts), "The fleet")

    def _replace_with(self, newcomer: Member) -> None:
        """Lets a new replica replace an absent one: that whose place it has, or else the one that matters most."""
        absent = [m for m in self.values() if m.presence in (Presence.LOST, Presence.MISSED) and m is not newcomer]
        if absent:
            chosen = max(
                absent,
                key=lambda m: (_same_place(m, newcomer), m.presence is Presence.LOST, has_ended(m.process)),
            )
            chosen.presence, chosen.layouts = Presence.REPLACED, ()
        for member in [m for m in self.values() if m.presence is Presence.REPLACED and not m.connected]:
            if _same_place(member, newcomer) or has_ended(member.process):
                del self[member.name]

    def say_goodbye(self, peer: Peer) -> None:
        """Marks a replica as having left on purpose. Only its agent's word counts."""
        for member in [member for member in self.values() if member.last_agent == peer]:
            member.presence = Presence.LEFT
            self._forget_if_gone(member)

    def disconnect(self, peer: Peer) -> Member | None:
        if (member := self.peers.pop(peer, None)) is None:
            return None
        if member.agent == peer:
            member.agent = None
        member.workers = {rank: worker for rank, worker in member.workers.items() if worker.peer != peer}
        if member.presence is Presence.PRESENT:
            member.presence = Presence.LOST
        elif member.presence is Presence.JOINING and member.last_agent:
            member.presence = Presence.LOST if member.may_answer else Presence.MISSED
        if not member.connected:
            member.serves = None
        self._forget_if_gone(member)
        return member

    def _forget_if_gone(self, member: Member) -> None:
        if member.connected:
            return
        names = list(self)
        later = (self[name] for name in names[names.index(member.name) + 1 :])
        succeeded = any(other.complete and _same_place(member, other) for other in later)  # before the loss showed
        ended = member.presence is Presence.REPLACED and has_ended(member.process)
        if succeeded or ended or member.presence in (Presence.JOINING, Presence.LEFT):
            del self[member.name]


def _same_place(one: Member, other: Member) -> bool:
    return bool(one.place) and one.place == other.place


def _scales(hello: WorkerHello) -> dict[Slice, bytes]:
    slices = hello.layout.slices
    for number, data in hello.scales.items():
        if number >= len(slices) or not slices[number].optional or len(data) != slices[number].nbytes:
            raise InputError("Its scales do not fit its layout.")
    return {slices[number]: data for number, data in hello.scales.items()}
