"""What the lead tells an operator about its replicas, free of sockets, threads and clocks."""

import itertools
from collections import deque
from dataclasses import dataclass

from ckptsync.errors import SyncError
from ckptsync.publish.coordinator import Coordinator
from ckptsync.publish.members import Member, Presence
from ckptsync.publish.update import Report
from ckptsync.transport.base import Peer, Send
from ckptsync.transport.messages import (
    Ask,
    Check,
    Message,
    ReplicaStatus,
    Serving,
    Status,
    Timings,
    Verified,
    Verify,
    pack,
)

MAX_LAG = 10_000


@dataclass
class _History:
    last: Timings | None = None
    served_at: float = 0.0
    ticket: int | None = None  # of the check that is under way
    check: Check | None = None


class Overview:
    """Keeps each replica's timings and checks. Any thread may call `status`."""

    def __init__(self, coordinator: Coordinator, send: Send) -> None:
        self._coordinator, self._send = coordinator, send
        self._histories: dict[str, _History] = {}
        self._served: deque[int] = deque(maxlen=MAX_LAG)  # the serials of versions that some replica took
        self._tickets = itertools.count()
        self.syncs = self.failures = self.wire_bytes = 0

    def hear(self, peer: Peer, message: Message, now: float) -> None:
        """Takes note of a message, before the coordinator handles it, and answers an `Ask`."""
        if isinstance(message, Ask):
            if message.verify:
                self._start_checks()
            self._send(peer, pack(self.status(now, message.ticket)), None)
        elif (member := self._coordinator.peers.get(peer)) is None:
            return
        elif isinstance(message, Verified) and (history := self._history(member)).ticket == message.ticket:
            history.ticket, history.check = None, self._against_newest(member, message.check)
        elif isinstance(message, Serving) and (attempt := member.attempt) and attempt.id == message.attempt:
            update, history = attempt.update, self._history(member)
            history.last = Timings(message.pause_s, message.write_s, now - update.request.started, message.reloaded)
            history.served_at, history.check = now, None
            if not self._served or self._served[-1] < update.serial:
                self._served.append(update.serial)

    def _against_newest(self, member: Member, check: Check) -> Check:
        newest = self._coordinator.newest_for(member)
        if check.problem or newest is None or (member.version is not None and member.stamp == newest.stamp):
            return check
        held = "It has never synced" if member.version is None else f"It serves an earlier version, {member.version!r}"
        return Check(check.version, f"{held}, and the newest is {newest.version!r}.")

    def count(self, verdict: Report | SyncError) -> None:
        if isinstance(verdict, Report):
            self.syncs, self.wire_bytes = self.syncs + 1, self.wire_bytes + verdict.wire_bytes
        else:
            self.failures += 1

    def _history(self, member: Member) -> _History:
        if member.name not in self._histories:
            here = {name: history for name, history in self._histories.items() if name in self._coordinator.members}
            self._histories = here | {member.name: _History()}
        return self._histories[member.name]

    def _start_checks(self) -> None:
        for member in self._coordinator.members.values():
            history = self._history(member)
            history.ticket = history.check = None
            if member.agent:
                history.ticket = next(self._tickets)
                self._send(member.agent, pack(Verify(history.ticket)), None)

    def status(self, now: float, ticket: int = 0) -> Status:
        head, serials = self._coordinator.head, set(self._served.copy())
        serials |= {head.serial} if head else set()
        members = (member for _, member in sorted(self._coordinator.members.copy().items()))
        replicas = [self._describe(member, serials, now) for member in members if member.presence is not Presence.LEFT]
        return Status(ticket, head.version if head else None, replicas)

    def _describe(self, member: Member, serials: set[int], now: float) -> ReplicaStatus:
        history, serves, attempt = self._histories.get(member.name, _History()), member.serves, member.attempt
        busy = attempt and ("committing" if attempt.committing else "receiving")
        return ReplicaStatus(
            name=member.name,
            state=busy or member.presence.value,
            workers=member.size,
            version=member.version,
            lag=sum(serves is None or serial > serves for serial in serials),
            last=history.last,
            age_s=now - history.served_at if history.last else None,
            error=member.error,
            checking=history.ticket is not None and member.agent is not None,
            check=history.check,
        )
