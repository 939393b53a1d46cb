"""A trainer: the real fleet, and a real sender and history for each rank.

What `Hub`, `Lead`, `Alone` and `Collective` do on threads happens here in steps.
"""

import functools
from collections import deque
from dataclasses import dataclass, field

from ckptsync.errors import InputError
from ckptsync.publish.catalog import Catalog
from ckptsync.publish.encode import Encoder
from ckptsync.publish.entry import Entry
from ckptsync.publish.fleet import Fleet
from ckptsync.publish.history import History
from ckptsync.publish.labels import Labels
from ckptsync.publish.members import Members
from ckptsync.publish.omissions import Omissions
from ckptsync.publish.overview import Overview
from ckptsync.publish.ranks.plan import Holding, make_plan
from ckptsync.publish.sender import Sender
from ckptsync.publish.shard import Shard
from ckptsync.publish.snapshot import Snapshot
from ckptsync.publish.update import Offer, Report, Update
from ckptsync.receive.connection import LEAD
from ckptsync.transport.shared import Ring
from ckptsync.wire.slices import whole
from tests.protocol import model
from tests.protocol.replicas import INJECTED

_plans = {}


def _division(catalog, names, rank, size):
    """Ranks hold rows, as under FSDP. Three of them cut blocks."""
    if size == 1:
        return {piece: (piece,) for name in names for piece in catalog.wanted.get(name, ())}
    if (key := (*catalog.layouts, names, rank, size)) not in _plans:
        holdings = [
            [Holding(n, model.SHAPES[n], model.box_of(n, other, size, dim=0), "float32", False, False) for n in names]
            for other in range(size)
        ]
        _plans[key] = make_plan(catalog, holdings, rank).division
    return _plans[key]


@functools.lru_cache(maxsize=10_000)
def _encoded(part, name, state, quantize):
    tensor, encoder = model.STATES[state][name], Encoder(Catalog(()), quantize)
    encoder.take(Shard(name, tensor.shape, whole(tensor.shape), tensor, lasting=False), [part])
    return encoder.entries[part]


@dataclass(eq=False)
class Publication:
    serial: int
    label: int
    content: tuple[int, ...]
    served: set[str] = field(default_factory=set)  # those that have committed it, or a later one
    verdict: object = None


class Rank:
    def __init__(self, address, encoding, chunk_bytes, shared):
        self.address, self.links, self.alive, self.history = address, {}, True, History()
        self.ring = Ring() if shared else None
        self.sender = Sender(self.send, encoding, chunk_bytes, self.ring)

    def send(self, peer, head, payload=None):
        if link := self.links.get(peer):
            link.line.down.append([head, *(payload.frames if payload else ())])
        return link is not None


class Trainer:
    def __init__(self, world, label, state):
        self.world, self.label, self.state, rng = world, label, state, world.rng
        self.encoding = rng.choice(["auto", "auto", "delta", "fp8", "bf16"])
        chunk_bytes, shared = rng.choice([64, 256, 1024, 1024]), rng.random() < 0.2
        port = rng.randrange(2)  # the other ranks may or may not come back at their old addresses
        addresses = [LEAD, *(f"rank{rank}:{port}" for rank in range(1, rng.choice([1, 2, 2, 3])))]
        self.ranks = [Rank(address, self.encoding, chunk_bytes, shared) for address in addresses]
        self.fleet = Fleet(self.ranks[0].send, Members(has_ended=lambda process: False))
        self.labels = Labels() if world.default_labels else None
        self.known, self.met_all_at = set(), world.steps + rng.choice([0, 30])
        self.overview = Overview(self.fleet, self.ranks[0].send)
        self.publications, self.job, self.awake = {}, None, False
        self._inbox, self._catalog, self._awaited = deque(), Catalog(()), None

    @property
    def is_whole(self):
        return all(rank.alive for rank in self.ranks)

    @property
    def is_free(self):
        return self.is_whole and not self.job and not (self._awaited and self._awaited.verdict is None)

    @property
    def roster(self):
        return {name: member for name, member in self.fleet.members.items() if member.complete}

    def _in_use(self):
        return self.fleet.in_use() | {offer.update.serial for offer in self._inbox}

    def wake(self):
        self.awake = True

    def publish(self, names=tuple(model.SHAPES), wait=True, timeout=600, min_replicas=None, fails=False):
        """Leaves a `job`, unless the real call would be refused or would have to wait."""
        partial, roster = len(names) < len(model.SHAPES), self.roster
        previous = self._inbox[-1] if self._inbox else self.fleet.head
        before = previous.snapshot.catalog.layouts if previous else {}
        expected = (member for member in self.fleet.members.values() if member.awaited)
        layouts = {needs.key: needs for member in expected for needs in member.layouts} or before
        if len(roster) < (1 if min_replicas is None else min_replicas):
            return None
        if partial and (self._inbox or self.fleet.open or not previous or not layouts.keys() <= before.keys()):
            return None
        if layouts.keys() != self._catalog.layouts.keys():
            self._catalog = Catalog(layouts.values())
        base = self.publications[previous.update.serial].content if partial else (None,) * len(model.SHAPES)
        content = tuple(self.state if name in names else old for name, old in zip(model.SHAPES, base, strict=True))
        self.label = self.labels.next([], self.fleet.highest_label) if self.labels else self.label + 1
        publication = Publication(self.world.next_number(), self.label, content)

        snapshots = []
        try:
            for name in names:
                self._catalog.check_shape(name, model.SHAPES[name])
            self._catalog.check_complete(model.SHAPES)
            for number, rank in enumerate(self.ranks):
                snapshots.append(self._plan(number, rank, previous, names, partial))
        except InputError as error:
            self.world.seen["refused source"] += 1
            publication.verdict = error
            return publication
        for rank, snapshot in list(zip(self.ranks, snapshots, strict=True))[1:]:
            rank.sender.add(publication.serial, snapshot)
        update = Update(
            serial=publication.serial,
            version=publication.label,
            encoding=self.encoding,
            started=self.world.now,
            timeout=timeout,
            stall_s=None,
            stamp=publication.serial,
            min_replicas=min_replicas,
            encoded=snapshots[0].done,
        )
        offer = Offer(update, snapshots[0], tuple(rank.address for rank in self.ranks[1:]), Omissions())
        if self.labels:
            self.labels.use(publication.label, snapshots[0].done)
            self.world.chose(publication, roster)
        self.publications[publication.serial], self._awaited = publication, publication if wait else None
        self.job = self._encode(publication, offer, snapshots, names, self.state, wait, fails)
        self.world.seen["partial update"] += partial
        return publication

    def _plan(self, number, rank, previous, names, partial):
        if number:
            rank.sender.keep_only(self._in_use())
        before = previous and (rank.sender.snapshots[previous.update.serial] if number else previous.snapshot)
        snapshot = Snapshot(self._catalog, rank.history, self.wake)
        rank.history.begin()
        division = _division(self._catalog, names, number, len(self.ranks))
        snapshot.divide(snapshot.build_on(before, names, partial) | division, before)
        rank.history.keep_only({part for parts in snapshot.division.values() for part in parts})
        return snapshot

    def _encode(self, publication, offer, snapshots, names, state, wait, fails):
        rng, sharded = self.world.rng, len(self.ranks) > 1
        if wait:
            self._inbox.append(offer)
        work = [
            (rank, snapshot, name, part)
            for rank, snapshot in zip(self.ranks, snapshots, strict=True)
            for name in names
            for piece in snapshot.catalog.wanted.get(name, ())
            for part in snapshot.division.get(piece, ())
        ]
        failure = InputError(INJECTED) if fails else None
        try:
            for rank, snapshot, name, part in rng.sample(work, rng.randint(0, len(work)) if fails else len(work)):
                made = _encoded(part, name, state, self.encoding != "bf16")
                entry = Entry(made.data, made.digest, made.unquantized)
                snapshot.add(part, rank.history.keep(part, entry) if sharded else entry)
                if rng.random() < 0.4:
                    yield
        except InputError as error:
            failure = error
        if not failure:  # the ranks have met, and all is well on each
            self.world.published[publication.label].append(publication)
        for snapshot in rng.sample(snapshots, len(snapshots)):
            snapshot.fail(failure) if failure else snapshot.finish(None)
            yield
        if not wait and not failure:
            self._inbox.append(offer)

    def work(self):
        self.wake()
        if next(self.job, True):
            self.job = None

    def tick(self):
        self.awake, fleet, lead = False, self.fleet, self.ranks[0].sender
        while self._inbox and (self._inbox[0].snapshot.done.done() or not fleet.open):
            update, snapshot, *_ = offer = self._inbox.popleft()
            if snapshot.done.done() and snapshot.done.exception():
                self._conclude(update, update.verdict(0, {}))
                continue
            lead.add(update.serial, snapshot)
            fleet.offer(offer)
        fleet.has_met_all = self.world.steps >= self.met_all_at
        for update, verdict in fleet.settle(self.world.now):
            self._conclude(update, verdict)
        lead.keep_only(self._in_use())
        for rank in self.ranks:
            if rank.alive:
                rank.sender.resume()

    def _conclude(self, update, verdict):
        self.wake()
        publication = self.publications[update.serial]
        publication.verdict = verdict
        for rank in self.ranks:
            rank.sender.close(update.serial)
        self.world.seen[type(verdict).__name__] += 1
        if isinstance(verdict, Report):
            self.world.seen[f"{verdict.encoding} sync"] += bool(verdict.replicas)
            self.world.reported(publication, everyone=update.min_replicas is None)
