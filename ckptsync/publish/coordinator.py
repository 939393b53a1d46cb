"""The lead's side of the protocol, free of sockets, threads and clocks.

Each replica is brought to the newest version on offer, one attempt at a time, so a slow one skips versions.
The lead only says what to fetch and when to commit: the bytes come from each rank's `Sender`.

An update is *open* from when it is offered until it has a verdict. The *head* is the one on offer. A version *stands*
once a replica serves it or its publish has succeeded, and it is then never withdrawn.
"""

import itertools
import logging
import secrets
from collections import deque
from typing import NamedTuple

from ckptsync.errors import DeadlineError, InputError, ReplicaError, SyncError, printable
from ckptsync.publish.members import Attempt, Member, Members, Presence
from ckptsync.publish.omissions import Omissions
from ckptsync.publish.request import Request
from ckptsync.publish.update import Report, Terms, Update
from ckptsync.source.catalog import Catalog
from ckptsync.transport.base import Peer, Send
from ckptsync.transport.messages import (
    Abort,
    AgentHello,
    Begin,
    Bye,
    Chosen,
    Commit,
    Current,
    Failed,
    Gone,
    Label,
    Message,
    Refused,
    Serving,
    Staged,
    Traffic,
    Welcome,
    WorkerHello,
    pack,
)
from ckptsync.weights.layout import Layout
from ckptsync.weights.slice import Slice

LAGGING_VERSIONS = 2  # kept for replicas that are behind, however many those are

HIGHEST_NUMBER = (1 << 63) - 1  # of a label or a stamp

log = logging.getLogger("ckptsync")


class Published(NamedTuple):
    stamp: int
    version: Label


class Coordinator:
    def __init__(self, send: Send) -> None:
        self._send = send
        self.members = Members()
        self.peers = self.members.peers
        self.head: Update | None = None  # on offer now
        self._served: Update | None = None  # the newest that stands: what is offered again if the head fails
        self.open: list[Update] = []
        self._published: Published | None = None  # the newest that stands, and whose `publish` has ended
        self._inherited: Published | None = None  # the newest that a replica had of an earlier publisher
        self.highest_label = 0  # that this publisher, or one before it, let any replica commit
        self.has_met_all = False  # running replicas have had time to dial
        self._attempt_ids = itertools.count(secrets.randbits(62))
        self._serials = itertools.count(secrets.randbits(31))  # unlike those of ranks left over from an earlier job
        self._catalog, self._stamp = Catalog(()), 0
        self._spent = 0  # the highest label whose weights passed their checks, whether or not a replica took them
        self._queue: deque[Update] = deque()
        self.exports: dict[Peer, int] = {}  # the serial of the version that each reads
        self._stored: Layout | None = None
        self._stored_scales: list[tuple[int, Slice, bytes]] = []

    def add_store(self, layout: Layout, scales: list[tuple[int, Slice, bytes]], stamp: int, highest: int) -> None:
        """Has every version made for a store's layout too, and goes on from the store's scales, stamp and label."""
        self._stored, self._stored_scales = layout, scales
        self._stamp, self._spent = max(self._stamp, stamp), max(self._spent, highest)

    @property
    def newest(self) -> Update | None:
        """The newest version that stands."""
        return self._served

    @property
    def present(self) -> list[Member]:
        return [member for member in list(self.members.values()) if member.presence is Presence.PRESENT]

    @property
    def pending(self) -> list[Update]:
        return [*self.open, *self._queue]

    def prepare(self, request: Request, time_ns: int) -> Update:
        """Settles the terms of a call. Nothing comes of them before `submit`."""
        present, previous = self.present, self._queue[-1] if self._queue else self.head
        labels = [member.version for member in present if member.version is not None]
        label = request.version
        if label is None:
            label = self._next_label([previous.version] if previous else labels)
        state = f"still serve {', '.join(sorted(set(map(repr, labels))))}" if labels else "are unchanged"
        unsent = f"Version {label!r} was not sent; replicas {state}."
        self._stamp = min(max(time_ns, self._stamp + 1, *(member.stamp + 1 for member in present)), HIGHEST_NUMBER)

        expected = [member.layouts for member in self.members.values() if member.awaited and member.layouts]
        if request.partial and previous and not all(map(previous.suits, expected)):
            raise InputError(
                "A replica with a new format or model has joined, and lacks the version that this partial update "
                f"builds on. Publish the whole model once. {unsent}"
            )
        if request.partial and self._stored and not previous:
            raise InputError(f"A store takes only whole versions, so publish the whole model first. {unsent}")
        # With no worker connected, it is made for those of the previous version, which may be restarting.
        layouts = {layout.key: layout for own in expected for layout in own}
        layouts = layouts or (previous.catalog.layouts if previous else {})
        layouts = layouts | ({self._stored.key: self._stored} if self._stored else {})
        if layouts.keys() != self._catalog.layouts.keys():
            self._catalog = Catalog(layouts.values())
        crews = self._catalog.crews(member.layouts for member in present)
        base, unfit = (previous.serial, previous.unfit if request.partial else {}) if previous else (None, {})
        stored = self._stored.key if self._stored else None
        terms = Terms(next(self._serials), label, base, self.in_use(), crews, unfit, unsent, self._stamp, stored)
        omissions = self._omissions(previous, request.partial)
        return Update(request=request, terms=terms, catalog=self._catalog, omissions=omissions)

    def _next_label(self, current: list[Label]) -> int:
        for label in current:
            if isinstance(label, str):
                raise InputError(f"Cannot count on from version {label!r}. Pass version=.")
        pending = (update for update in self.pending if update.is_encoded or not update.encoded.done())
        numbers = (update.version for update in pending if isinstance(update.version, int))
        if (highest := max(self._spent, self.highest_label, *numbers)) >= HIGHEST_NUMBER:
            raise InputError(f"Cannot count on from version {highest}. Pass version=.")
        return highest + 1

    def _omissions(self, previous: Update | None, partial: bool) -> Omissions:
        present = self.present
        if previous:
            omissions = previous.omissions.followed_by(partial, previous.given, previous.catalog.optional)
        else:
            omissions = Omissions(has_weights=not partial, stamp=max((member.stamp for member in present), default=0))
        if not previous or previous.catalog is not self._catalog:
            known = previous.catalog.wanted if previous else {}
            held = ((m.stamp, *scale) for m in present for w in m.workers.values() for scale in w.scales.items())
            omissions.learn(scale for scale in (*held, *self._stored_scales) if scale[1].name not in known)
        return omissions

    def submit(self, update: Update) -> None:
        self._queue.append(update)

    def _offer(self, update: Update) -> None:
        self.open.append(update)
        if update.encoded.done() and not update.is_encoded:
            return
        update.waiting = {name for name, member in self.members.items() if member.awaited}
        if (head := self.head) and head.request.min_replicas == 0 and head.is_encoded and not head.stored:
            self._served = head  # its report is certain, so nothing older may come back if this one fails
        self._put_on_offer(update)

    def handle(self, peer: Peer, message: Message) -> None:
        if isinstance(message, AgentHello | WorkerHello):
            self._admit(peer, message)
            return
        if isinstance(message, Bye):
            self.members.say_goodbye(peer)
            self.drop(peer)
            return
        if (member := self.peers.get(peer)) is None:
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
                member.refused = attempt.update.serial
                self._advance(member)
            case Failed(reason=reason, stopped=stopped, version=version):
                member.version = member.version if version is None else version
                if stopped:
                    member.version, member.serves, member.stamp = None, None, 0
                    member.may_retry = member.refused != attempt.update.serial
                state = "It serves nothing until a sync succeeds." if stopped else member.still
                reason = attempt.update.why_unfit(member.layouts) or printable(reason)
                self._refuse(member, attempt.update, f"{reason.rstrip('.')}. {state}", peer == member.agent)
                if attempt.disturbed:
                    member.refused = None
                self._advance(member)

    def _admit(self, peer: Peer, hello: AgentHello | WorkerHello) -> None:
        name, rank = printable(hello.replica), hello.rank if isinstance(hello, WorkerHello) else None
        if (member := self.peers.get(peer)) and (member.name, member.peer_at(rank)) != (name, peer):
            self.members.say_goodbye(peer)  # a connection has one place
            self.drop(peer)
        try:
            member = self.members.admit(peer, hello)
        except InputError as error:
            log.error("Replica %s is not admitted. %s", name, error)
            self._send(peer, pack(Refused(str(error))), None)
            return
        if isinstance(hello, AgentHello):
            self._hear_of_earlier_versions(peer, hello)
        member.refused = None  # the broken connection may have been the cause
        if member.attempt and member.attempt.committing and rank is not None:
            member.attempt.disturbed = True
        else:
            self._lose_track(member)  # the attempt was made for a state that no longer holds
        for update in self.open:
            if member.awaited and (member.serves is None or member.serves < update.serial):
                update.expect(name)
        self._tell_current(member)
        self._advance(member)

    def _hear_of_earlier_versions(self, agent: Peer, hello: AgentHello) -> None:
        if hello.chosen < self.highest_label:
            self._send(agent, pack(Chosen(self.highest_label)), None)
        self._reserve(hello.chosen)
        if hello.version is None:
            return
        self._reserve(hello.version)
        is_ours = any(update.stamp == hello.stamp for update in self.open)
        if not is_ours and (self._inherited is None or self._inherited.stamp < hello.stamp):
            self._inherited = Published(hello.stamp, hello.version)

    def _reserve(self, label: Label) -> None:
        """Raises the highest label, and tells every agent, so that the next publisher counts on from it."""
        if isinstance(label, int) and label > self.highest_label:
            self.highest_label = label
            for member in self.members.values():
                if member.agent:
                    self._send(member.agent, pack(Chosen(label)), None)

    def newest_for(self, member: Member) -> Published | None:
        """The version that a replica should serve by now. It may have taken a later one ahead of the others."""
        if member.version is not None and any(update.stamp == member.stamp for update in self.open):
            return Published(member.stamp, member.version)
        return self._published or self._inherited

    def _tell_current(self, member: Member) -> None:
        if member.agent is None or (member.attempt and member.attempt.committing):
            return
        newest = self.newest_for(member)
        if newest is None and (self.head or not self.has_met_all or not member.complete):
            return
        current = Current(newest.version, newest.stamp == member.stamp) if newest else Current(None)
        if current != member.told:
            member.told, member.confirmed = current, member.confirmed or newest is None
            self._send(member.agent, pack(current), None)

    def _lose_track(self, member: Member) -> None:
        if member.attempt and member.attempt.committing:
            member.serves = None
        self._abandon(member)

    def drop(self, peer: Peer) -> None:
        """Takes note that a connection has ended."""
        if (member := self.members.disconnect(peer)) is None:
            return
        if not (member.attempt and member.attempt.committing and member.agent):  # else the agent will say how it went
            self._lose_track(member)
        while member.displaced:
            if (other := member.displaced.pop()) not in self.peers:
                self._send(other, pack(Welcome()), None)

    def _advance(self, member: Member) -> None:
        """Starts an attempt if the member is free and behind, or tells it why it cannot have the version on offer."""
        update = self.head
        if update is None or member.attempt or not member.complete:
            return
        retry = member.may_retry and update is self._served
        if update.serial == member.serves or (update.serial == member.refused and not retry):
            return
        layouts = {worker.peer: worker.layout for worker in member.workers.values()}
        if not update.was_made_for(member.layouts) and not update.is_encoded:
            return
        if not update.suits(member.layouts):
            if not member.may_answer:  # it joined too late, and does no harm
                for other in self.open:
                    other.waiting.discard(member.name)
            reason: str | None = (
                "Its format or model is new to this version, which was made while it was away, so it has to wait for "
                "the next full publish."
            )
        elif update.omissions.must_wait(member.stamp):
            if self._may_yet_set_the_base(update):
                return
            reason = "No replica that held the base of this partial update has taken it. Publish the whole model."
        else:
            reason = update.why_unfit(member.layouts)
        member.may_retry = False
        if reason:
            self._refuse(member, update, f"{reason} {member.still}")
            return
        member.attempt = attempt = Attempt(next(self._attempt_ids), update, layouts)
        for peer in layouts:
            self._post(attempt, peer, Begin(attempt.id, update.serial, update.senders))

    def _may_yet_set_the_base(self, update: Update) -> bool:
        holders = (member for member in self.members.values() if not update.omissions.must_wait(member.stamp))
        return any(member.awaited and member.refused != update.serial for member in holders)

    def _count_staged(self, member: Member, attempt: Attempt, layout: Layout, staged: Staged) -> None:
        update = attempt.update
        update.traffic += staged.traffic
        if any(number >= len(layout.slices) for number in staged.kept):
            self._refuse(member, update, f"It names a slice that it does not have. {member.still}")
            self._advance(member)
            return
        attempt.kept += [(layout.slices[number], held) for number, held in staged.kept.items()]
        if attempt.staging:
            return
        if reason := update.why_unfit(member.layouts) or update.omissions.refusal(attempt.kept, member.stamp):
            self._refuse(member, update, f"{reason} {member.still}")
            self._advance(member)
            return
        assert member.agent is not None
        attempt.committing = True
        self._reserve(update.version)
        self._post(attempt, member.agent, Commit(attempt.id, update.version, update.stamp))

    def _post(self, attempt: Attempt, peer: Peer, message: Message) -> None:
        head = pack(message)
        attempt.update.traffic += Traffic(wire_bytes=len(head))
        self._send(peer, head, None)

    def _succeed(self, member: Member, attempt: Attempt, serving: Serving) -> None:
        update = attempt.update
        update.pause_s = max(update.pause_s, serving.pause_s)
        update.write_s = max(update.write_s, serving.write_s)
        update.reloaded = update.reloaded or (serving.reloaded and printable(serving.reloaded))
        for waiting in self.open:
            waiting.stale.update(map(printable, serving.stale))
        member.attempt, member.version, member.serves = None, update.version, update.serial
        member.stamp = update.stamp
        self._record(member, update)
        self._stand(update)

    def _record(self, member: Member, update: Update, failure: str | None = None) -> None:
        """Notes a member's outcome for an update, and for the earlier ones that it skipped."""
        for earlier in self.open:
            if earlier.serial <= update.serial:
                earlier.record(member.name, failure)

    def _stand(self, update: Update) -> None:
        """Makes a version stand, so that all other replicas are brought to it or to a later one."""
        if self._served is None or self._served.serial < update.serial:
            self._served = update
        self._put_on_offer(self.head if self.head and self.head.serial > update.serial else update)

    def _put_on_offer(self, update: Update | None) -> None:
        self.head = update
        for member in self.members.values():
            self._advance(member)

    def _refuse(self, member: Member, update: Update, reason: str, agent_knows: bool = False) -> None:
        log.warning("Replica %s did not take version %r. %s", member.name, update.version, reason)
        self._abandon(member)
        member.refused, member.error = update.serial, f"Version {update.version!r}: {reason}"
        if member.agent and not agent_knows:
            self._send(member.agent, pack(Refused(member.error)), None)
        self._record(member, update, reason)

    def _abandon(self, member: Member) -> None:
        if attempt := member.attempt:
            member.attempt = None
            for worker in member.workers.values():
                self._post(attempt, worker.peer, Abort(attempt.id))

    def _give_up(self, update: Update) -> None:
        """Tells the replicas that hold requests back for this version's commit to stop waiting."""
        for member in self.members.values():
            if (attempt := member.attempt) and attempt.committing and attempt.update is update and member.agent:
                self._send(member.agent, pack(Abort(attempt.id)), None)

    def miss_the_absent(self) -> None:
        """Stops waiting for the absent replicas, once an error has given the trainer their names."""
        for member in self.members.values():
            if member.awaited and not member.complete:
                member.presence = Presence.MISSED

    def settle(self, now: float) -> list[tuple[Update, Report | SyncError]]:
        """Closes the updates that have a verdict, and tells replicas what is current."""
        # A version that may yet be refused must not displace one that replicas are still to get.
        while self._queue and (self._queue[0].encoded.done() or not self.open):
            self._offer(self._queue.popleft())
        for member in self.members.values():
            attempt = member.attempt
            if attempt and not attempt.committing and (reason := attempt.update.why_unfit(member.layouts)):
                self._refuse(member, attempt.update, f"{reason} {member.still}")
            self._advance(member)
        verdicts = [(update, self._verdict(update, now)) for update in self.open]
        closed = [(update, verdict) for update, verdict in verdicts if verdict]
        for update, verdict in closed:
            self._close(update, verdict)
        if (served := self._served) and served not in self.open:
            self._published = Published(served.stamp, served.version)
        for member in self.members.values():
            self._tell_current(member)
        return closed

    def _verdict(self, update: Update, now: float) -> Report | SyncError | None:
        members = [member for member in self.members.values() if member.presence is not Presence.LEFT]
        update.waiting &= {member.name for member in members if member.awaited}
        verdict = update.verdict(now, {member.name: member.doing for member in members})
        stands = self._served and self._served.serial >= update.serial
        if not isinstance(verdict, Report) or stands or (self.head and self.head is update):
            return verdict
        # Its replicas have all left, and a later version has displaced it. That one decides.
        if self.head and self.head.serial > update.serial and now < update.deadline:
            return None
        return ReplicaError(f"No replica took version {update.version!r}, or the one after it. Publish again.")

    def _close(self, update: Update, verdict: Report | SyncError) -> None:
        """Ends an update that has its verdict. A failed version that nobody serves is withdrawn."""
        self.open.remove(update)
        if update.is_encoded and isinstance(update.version, int):
            self._spent = max(self._spent, update.version)
        if isinstance(verdict, DeadlineError):
            self._give_up(update)
            self.miss_the_absent()
        if self.head is None or self.head is not update or self.head is self._served:
            if isinstance(verdict, Report) and self.head and self.head is not update:
                self._published = Published(update.stamp, update.version)  # though a later one is under way
            return
        if isinstance(verdict, Report):
            self._stand(self.head)
            return
        for member in self.members.values():
            if member.attempt and member.attempt.update is self.head and not member.attempt.committing:
                self._abandon(member)
        self._put_on_offer(self._served)

    def in_use(self) -> set[int]:
        """The serials of the versions that may yet be fetched."""
        current = {update.serial for update in (self.head, self._served, *self._queue) if update}
        attempts = [member.attempt for member in self.members.values() if member.attempt]
        current |= {attempt.update.serial for attempt in attempts if attempt.committing}  # it may yet stand
        lagging = {attempt.update.serial for attempt in attempts} | set(self.exports.values())
        return current | set(sorted(lagging - current)[-LAGGING_VERSIONS:])
