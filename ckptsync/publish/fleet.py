"""The publisher's side of the protocol, free of sockets, threads and clocks.

Each replica is brought to the newest version on offer, one attempt at a time, so a slow one skips versions.
"""

import itertools
import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptsync.errors import SyncError, printable
from ckptsync.publish.snapshot import Snapshot
from ckptsync.publish.transfer import CHUNK_BYTES, Transfer
from ckptsync.publish.update import Report, Update
from ckptsync.transport.base import Peer
from ckptsync.wire.digests import combine
from ckptsync.wire.messages import (
    Abort,
    Ack,
    AgentHello,
    Begin,
    Bye,
    Commit,
    End,
    Failed,
    Frames,
    Message,
    Serving,
    Staged,
    Version,
    WorkerHello,
    pack,
)
from ckptsync.wire.slices import Needs

WINDOW = 4  # chunks that a worker may have unacknowledged, which bounds its queue

log = logging.getLogger("ckptsync")


class Offer(NamedTuple):
    update: Update
    snapshot: Snapshot


@dataclass
class Worker:
    peer: Peer
    needs: Needs
    held: list[bytes]


@dataclass
class Feed:
    """One worker's progress through a transfer."""

    worker: Worker
    transfer: Transfer
    sent: int = 0
    unacknowledged: set[int] = field(default_factory=set)
    ended: bool = False
    staged: bool = False


@dataclass
class Attempt:
    id: int
    offer: Offer
    feeds: dict[Peer, Feed]
    committing: bool = False


@dataclass
class Member:
    name: str
    base: Snapshot | None  # what it probably holds; digests decide
    agent: Peer | None = None
    size: int = 0
    workers: dict[int, Worker] = field(default_factory=dict)
    version: Version | None = None
    attempt: Attempt | None = None
    serves: int | None = None  # serials of updates
    refused: int | None = None
    may_retry: bool = False  # it serves nothing, so it gets one more try at a version that others serve

    @property
    def complete(self) -> bool:
        return self.agent is not None and 0 < self.size == len(self.workers)

    @property
    def still(self) -> str:
        return "It keeps its start-up weights." if self.version is None else f"It still serves {self.version!r}."


class Fleet:
    def __init__(self, send: Callable[[Peer, Frames], object], chunk_bytes: int = CHUNK_BYTES) -> None:
        self._send, self._chunk_bytes = send, chunk_bytes
        self.members: dict[str, Member] = {}
        self.peers: dict[Peer, Member] = {}
        self.head: Offer | None = None  # on offer now
        self._served: Offer | None = None  # the newest that stands: what is offered again if the head fails
        self.open: list[Update] = []
        self._attempt_ids = itertools.count(secrets.randbits(62))

    def offer(self, update: Update, snapshot: Snapshot) -> None:
        self.open.append(update)
        for name in list(update.waiting):
            if name not in self.members or not self.members[name].complete:
                update.waiting.remove(name)  # it left while the snapshot was taken
        self._put_on_offer(Offer(update, snapshot))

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
        match message:
            case Ack(chunk=chunk) if feed := attempt.feeds.get(peer):
                feed.unacknowledged.discard(chunk)
                self._feed(attempt, feed)
            case Staged() if feed := attempt.feeds.get(peer):
                feed.staged = True
                if not attempt.committing and all(feed.staged for feed in attempt.feeds.values()):
                    assert member.agent is not None
                    attempt.committing = True
                    self._post(attempt, member.agent, Commit(attempt.id, attempt.offer.update.version))
            case Serving(pause_s=pause_s) if attempt.committing:
                self._succeed(member, attempt, pause_s)
            case Failed(reason=reason, stopped=stopped):
                if stopped:
                    member.version = member.serves = None
                    member.may_retry = member.refused != attempt.offer.update.serial
                state = "It serves nothing until a sync succeeds." if stopped else member.still
                self._refuse(member, attempt.offer.update, f"{printable(reason).rstrip('.')}. {state}")
                self._advance(member)

    def _admit(self, peer: Peer, hello: AgentHello | WorkerHello) -> None:
        name = printable(hello.replica)
        member = self.members.setdefault(name, Member(name, self._served.snapshot if self._served else None))
        if isinstance(hello, AgentHello):
            self.peers.pop(member.agent or b"", None)
            member.agent, member.size, member.version = peer, hello.workers, hello.version
        else:
            if old := member.workers.get(hello.rank):
                self.peers.pop(old.peer, None)
            member.workers[hello.rank] = Worker(peer, hello.needs, hello.digests)
        self.peers[peer] = member
        if member.attempt and (isinstance(hello, AgentHello) or not member.attempt.committing):
            self._abandon(member)  # it was made for a state that no longer holds
        self._advance(member)

    def drop(self, peer: Peer, on_purpose: bool = False) -> None:
        """A connection ended."""
        if (member := self.peers.pop(peer, None)) is None:
            return
        if member.agent == peer:
            member.agent = None
        member.workers = {rank: worker for rank, worker in member.workers.items() if worker.peer != peer}
        unsure = member.attempt is not None and member.attempt.committing
        if unsure:
            member.serves = None
        state = "It was committing, and holds one of the two versions if it lives." if unsure else ""
        self._abandon(member)
        for update in self.open:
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
        try:
            feeds = {w.peer: Feed(w, self._transfer(offer, member, w)) for w in member.workers.values()}
        except SyncError as error:
            self._refuse(member, offer.update, f"{error} {member.still}")
            return
        member.attempt = attempt = Attempt(next(self._attempt_ids), offer, feeds)
        for peer, feed in feeds.items():
            self._post(attempt, peer, Begin(attempt.id, combine(feed.worker.held)))
            self._feed(attempt, feed)

    def _transfer(self, offer: Offer, member: Member, worker: Worker) -> Transfer:
        if worker.needs.key not in offer.snapshot.layouts:
            raise SyncError("Its layout or format is new, so it has to wait for the next full publish.")
        for other in self.members.values():
            for feed in other.attempt.feeds.values() if other.attempt and other.attempt.offer is offer else ():
                if (feed.worker.needs.key, feed.worker.held) == (worker.needs.key, worker.held):
                    return feed.transfer
        encoding = offer.update.encoding
        return Transfer(worker.needs, worker.held, member.base, offer.snapshot, encoding, self._chunk_bytes)

    def _feed(self, attempt: Attempt, feed: Feed) -> None:
        while not feed.ended and len(feed.unacknowledged) < WINDOW:
            if chunk := feed.transfer.chunk(feed.sent):
                self._post(attempt, feed.worker.peer, chunk.header(attempt.id, feed.sent), chunk.payload)
                feed.unacknowledged.add(feed.sent)
                feed.sent += 1
            elif feed.unacknowledged:
                return
            else:
                feed.ended = True
                self._post(attempt, feed.worker.peer, End(attempt.id, combine(feed.transfer.target)))

    def _post(self, attempt: Attempt, peer: Peer, message: Message, payload: Frames = ()) -> None:
        frames = pack(message, payload)
        attempt.offer.update.wire_bytes += sum(map(len, frames))
        self._send(peer, frames)

    def _succeed(self, member: Member, attempt: Attempt, pause_s: float) -> None:
        update, snapshot = attempt.offer
        for feed in attempt.feeds.values():
            feed.worker.held = feed.transfer.target
            update.covered += feed.transfer.covered
        update.pause_s = max(update.pause_s, pause_s)
        member.attempt, member.base = None, snapshot
        member.version, member.serves = update.version, update.serial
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
        member.refused = update.serial
        self._record(member, update, reason)

    def _abandon(self, member: Member) -> None:
        if attempt := member.attempt:
            member.attempt = None
            for peer in attempt.feeds:
                self._post(attempt, peer, Abort(attempt.id))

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

    def progress(self) -> tuple[int, int]:
        """Bytes of weights sent, and to send, in the attempts under way."""
        feeds = [feed for m in self.members.values() if m.attempt for feed in m.attempt.feeds.values()]
        return sum(feed.transfer.covered.total() for feed in feeds), sum(feed.transfer.size for feed in feeds)


def _doing(member: Member) -> str:
    if member.attempt and member.attempt.committing:
        return f"is still committing version {member.attempt.offer.update.version!r}, and may yet serve it."
    return f"has not received it all. {member.still}"
