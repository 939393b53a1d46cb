"""The lead's side of the protocol, free of sockets, threads and clocks.

Each replica is brought to the newest version on offer, one attempt at a time, so a slow one skips versions.
The lead only says what to fetch and when to commit: the bytes come from each rank's `Sender`.
"""

import itertools
import logging
import secrets
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptsync.errors import InputError, SyncError, printable
from ckptsync.publish.snapshot import Snapshot
from ckptsync.publish.update import Report, Update
from ckptsync.transport.base import Peer, Send
from ckptsync.wire import limits
from ckptsync.wire.messages import (
    Abort,
    AgentHello,
    Begin,
    Bye,
    Commit,
    Failed,
    Gone,
    Message,
    Refused,
    Serving,
    Staged,
    Traffic,
    Version,
    Welcome,
    WorkerHello,
    pack,
)
from ckptsync.wire.slices import Needs, Slice

LAGGING_VERSIONS = 2  # kept for replicas that are behind, however many those are

log = logging.getLogger("ckptsync")


class Offer(NamedTuple):
    update: Update
    snapshot: Snapshot  # the lead's own share
    senders: tuple[str, ...]  # the other ranks' addresses
    # The digests of weights that this publisher has never been given, as the first replica had them. Replicas that
    # hold others would serve different weights under the same label. None if it has been given them all.
    assumed: dict[Slice, bytes] | None


class Worker(NamedTuple):
    peer: Peer
    needs: Needs


@dataclass
class Attempt:
    id: int
    offer: Offer
    staging: dict[Peer, Needs]  # the workers that are not done
    committing: bool = False
    disturbed: bool = False  # a worker connected anew meanwhile, which drops what it has staged


@dataclass
class Member:
    name: str
    agent: Peer | None = None
    size: int = 0
    workers: dict[int, Worker] = field(default_factory=dict)
    version: Version | None = None
    error: str | None = None  # the last, even if a later sync succeeded
    attempt: Attempt | None = None
    serves: int | None = None  # serials of updates
    refused: int | None = None
    may_retry: bool = False  # it serves nothing, so it gets one more try at a version that others serve
    # Connections whose place another has taken. The hello of a dead one may arrive after its successor's.
    displaced: deque[Peer] = field(default_factory=lambda: deque(maxlen=limits.WORKERS.most))

    def peer_at(self, rank: int | None) -> Peer | None:
        """None stands for the agent."""
        return self.agent if rank is None else worker.peer if (worker := self.workers.get(rank)) else None

    @property
    def complete(self) -> bool:
        return self.agent is not None and 0 < self.size == len(self.workers)

    @property
    def still(self) -> str:
        return "It keeps its start-up weights." if self.version is None else f"It still serves {self.version!r}."


class Fleet:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._layouts = weakref.WeakValueDictionary[bytes, Needs]()  # one copy, however many workers have it
        self.members: dict[str, Member] = {}
        self.peers: dict[Peer, Member] = {}
        self.head: Offer | None = None  # on offer now
        self._served: Offer | None = None  # the newest that stands: what is offered again if the head fails
        self.open: list[Update] = []
        self._attempt_ids = itertools.count(secrets.randbits(62))

    def offer(self, offer: Offer) -> None:
        self.open.append(update := offer.update)
        for name in list(update.waiting):
            if name not in self.members or not self.members[name].complete:
                update.waiting.remove(name)  # it left while the snapshot was taken
        if (head := self.head) and head.update.min_replicas == 0 and head.update.is_encoded:
            self._served = head  # its report is certain, so nothing older may come back if this one fails
        self._put_on_offer(offer)

    def handle(self, peer: Peer, message: Message) -> None:
        if isinstance(message, AgentHello | WorkerHello):
            self._admit(peer, message)
            return
        if (member := self.peers.get(peer)) is None:
            return
        if isinstance(message, Bye):
            self.drop(peer, on_purpose=True)
            return
        attempt = member.attempt
        if attempt is None or getattr(message, "attempt", None) != attempt.id:
            return
        if attempt.committing != (peer == member.agent):  # the workers stage, and the agent commits
            return
        match message:
            case Staged() if peer in attempt.staging:
                self._count_staged(member, attempt, attempt.staging.pop(peer), message)
            case Serving() if attempt.committing:
                self._succeed(member, attempt, message)
            case Gone() if not attempt.committing:  # no failure: the version that displaced it will count instead
                self._abandon(member)
                member.refused = attempt.offer.update.serial
                self._advance(member)
            case Failed(reason=reason, stopped=stopped, version=version):
                member.version = member.version if version is None else version
                if stopped:
                    member.version = member.serves = None
                    member.may_retry = member.refused != attempt.offer.update.serial
                state = "It serves nothing until a sync succeeds." if stopped else member.still
                self._refuse(member, attempt.offer.update, f"{printable(reason).rstrip('.')}. {state}")
                if attempt.disturbed:
                    member.refused = None
                self._advance(member)

    def _admit(self, peer: Peer, hello: AgentHello | WorkerHello) -> None:
        name, rank = printable(hello.replica), hello.rank if isinstance(hello, WorkerHello) else None
        if (member := self.peers.get(peer)) and (member.name, member.peer_at(rank)) != (name, peer):
            self.drop(peer)  # a connection has one place
        try:
            self._check_room(member := self.members.get(name) or Member(name), hello)
        except InputError as error:
            log.error("Replica %s is not admitted. %s", name, error)
            self._send(peer, pack(Refused(str(error))), None)
            return
        self.members[name] = member
        if (old := member.peer_at(rank)) and old != peer:
            del self.peers[old]
            member.displaced.append(old)
        if isinstance(hello, AgentHello):
            member.agent, member.size, member.version = peer, hello.workers, hello.version
        else:
            member.workers[hello.rank] = Worker(peer, self._layouts.setdefault(hello.needs.key, hello.needs))
        self.peers[peer] = member
        member.refused = None  # the broken connection may have been the cause
        if member.attempt and member.attempt.committing and rank is not None:
            member.attempt.disturbed = True
        else:
            self._lose_track(member)  # the attempt was made for a state that no longer holds
        self._advance(member)

    def _check_room(self, member: Member, hello: AgentHello | WorkerHello) -> None:
        limits.REPLICAS.check(len(self.members) + (member.name not in self.members), "The fleet")
        if isinstance(hello, WorkerHello):
            limits.WORKERS.check(len(member.workers) + (hello.rank not in member.workers), "The replica")
            limits.LAYOUTS.check(len(self._layouts) + (hello.needs.key not in self._layouts), "The fleet")

    def _lose_track(self, member: Member) -> None:
        if member.attempt and member.attempt.committing:
            member.serves = None
        self._abandon(member)

    def drop(self, peer: Peer, on_purpose: bool = False) -> None:
        """A connection ended."""
        if (member := self.peers.pop(peer, None)) is None:
            return
        if member.agent == peer:
            member.agent = None
        member.workers = {rank: worker for rank, worker in member.workers.items() if worker.peer != peer}
        unsure = member.attempt is not None and member.attempt.committing
        state = "It was committing, and holds one of the two versions if it lives." if unsure else ""
        if not unsure or member.agent is None:  # otherwise the agent will say how it went
            self._lose_track(member)
        while member.displaced:
            if (other := member.displaced.pop()) not in self.peers:
                self._send(other, pack(Welcome()), None)
        for update in self.open:
            if on_purpose and unsure and member.agent:  # a worker whose engine has died. The agent knows the cause.
                continue
            if on_purpose:
                update.waiting.discard(member.name)
            else:
                update.record(member.name, f"The connection was lost; see its log. {state}".strip())
        if member.agent is None and not member.workers:
            del self.members[member.name]

    def _advance(self, member: Member) -> None:
        """Starts an attempt, if the member is free and behind."""
        offer = self.head
        if offer is None or member.attempt or not member.complete:
            return
        retry = member.may_retry and offer is self._served
        if offer.update.serial == member.serves or (offer.update.serial == member.refused and not retry):
            return
        member.may_retry = False
        layouts = {worker.peer: worker.needs for worker in member.workers.values()}
        if any(needs.key not in offer.snapshot.catalog.layouts for needs in layouts.values()):
            reason = "Its layout or format is new, so it has to wait for the next full publish."
            self._refuse(member, offer.update, f"{reason} {member.still}")
            return
        member.attempt = attempt = Attempt(next(self._attempt_ids), offer, layouts)
        for peer in layouts:
            self._post(attempt, peer, Begin(attempt.id, offer.update.serial, offer.senders))

    def _count_staged(self, member: Member, attempt: Attempt, needs: Needs, staged: Staged) -> None:
        update = attempt.offer.update
        update.traffic += staged.traffic
        if reason := _check_kept(attempt.offer, needs, staged.kept):
            self._refuse(member, update, f"{reason} Publish the whole model. {member.still}")
            self._advance(member)
        elif not attempt.staging:
            assert member.agent is not None
            attempt.committing = True
            self._post(attempt, member.agent, Commit(attempt.id, update.version))

    def _post(self, attempt: Attempt, peer: Peer, message: Message) -> None:
        head = pack(message)
        attempt.offer.update.traffic += Traffic(len(head))
        self._send(peer, head, None)

    def _succeed(self, member: Member, attempt: Attempt, serving: Serving) -> None:
        update = attempt.offer.update
        update.pause_s = max(update.pause_s, serving.pause_s)
        update.write_s = max(update.write_s, serving.write_s)
        update.reloaded = update.reloaded or (serving.reloaded and printable(serving.reloaded))
        for waiting in self.open:
            waiting.stale.update(map(printable, serving.stale))
        member.attempt, member.version, member.serves = None, update.version, update.serial
        self._record(member, update)
        self._stand(attempt.offer)

    def _record(self, member: Member, update: Update, failure: str | None = None) -> None:
        """An outcome also counts for the earlier updates that the member skipped."""
        for earlier in self.open:
            if earlier.serial <= update.serial:
                earlier.record(member.name, failure)

    def _stand(self, offer: Offer) -> None:
        """Once any replica serves a version, all others are brought to it."""
        if self._served is None or self._served.update.serial < offer.update.serial:
            self._served = offer
        self._put_on_offer(self.head if self.head and self.head.update.serial > offer.update.serial else offer)

    def _put_on_offer(self, offer: Offer | None) -> None:
        self.head = offer
        for member in self.members.values():
            self._advance(member)

    def _refuse(self, member: Member, update: Update, reason: str) -> None:
        log.warning("Replica %s did not take version %r. %s", member.name, update.version, reason)
        self._abandon(member)
        member.refused, member.error = update.serial, f"Version {update.version!r}: {reason}"
        self._record(member, update, reason)

    def _abandon(self, member: Member) -> None:
        if attempt := member.attempt:
            member.attempt = None
            for worker in member.workers.values():
                self._post(attempt, worker.peer, Abort(attempt.id))

    def settle(self, now: float) -> list[tuple[Update, Report | SyncError]]:
        """Closes the updates that have a verdict, and withdraws a failed version that nobody serves."""
        if not self.open:
            return []
        doing = {name: _doing(member) for name, member in self.members.items()}
        closed = [(update, verdict) for update in self.open if (verdict := update.verdict(now, doing))]
        for update, verdict in closed:
            self.open.remove(update)
            if self.head is None or self.head.update is not update or self.head is self._served:
                continue
            if isinstance(verdict, Report):
                self._stand(self.head)
                continue
            for member in self.members.values():
                if member.attempt and member.attempt.offer is self.head and not member.attempt.committing:
                    self._abandon(member)
            self._put_on_offer(self._served)
        return closed

    def in_use(self) -> set[int]:
        """The serials of the versions that may yet be fetched, or be the base of a delta."""
        current = {offer.update.serial for offer in (self.head, self._served) if offer}
        attempts = [member.attempt for member in self.members.values() if member.attempt]
        current |= {attempt.offer.update.serial for attempt in attempts if attempt.committing}  # it may yet stand
        held = {member.serves for member in self.members.values() if member.serves is not None}
        held |= {attempt.offer.update.serial for attempt in attempts}
        return current | set(sorted(held - current)[-LAGGING_VERSIONS:])


def _check_kept(offer: Offer, needs: Needs, kept: dict[int, bytes]) -> str | None:
    for number, held in kept.items():
        if number >= len(needs.slices):
            return "It names a slice that it does not have."
        piece = needs.slices[number]
        if piece.optional:
            continue
        if offer.assumed is None:
            return f"No rank of the trainer sent it {piece.name}."
        if offer.assumed.setdefault(piece, held) != held:
            return f"Its {piece.name} differs from another replica's, and this partial update has none."
    return None


def _doing(member: Member) -> str:
    if member.attempt and member.attempt.committing:
        return f"is still committing version {member.attempt.offer.update.version!r}, and may yet serve it."
    return f"has not received it all. {member.still}"
