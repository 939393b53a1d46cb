"""A trainer, replicas and the connections between them, in one thread. Each step does one thing, drawn by a seed."""

import contextlib
import itertools
import logging
import random
from collections import Counter, defaultdict, deque
from unittest import mock

from ckptsync.errors import SyncError
from ckptsync.publish.update import Report
from ckptsync.receive import agent, memory
from ckptsync.receive.connection import LEAD
from ckptsync.wire.messages import (
    Abort,
    Ack,
    AgentHello,
    Ask,
    Begin,
    Bye,
    Chosen,
    Failed,
    Fetch,
    Gone,
    Welcome,
    pack,
    unpack,
)
from tests.protocol import model
from tests.protocol.replicas import Killed, Replica
from tests.protocol.trainers import Trainer

MAX_STEPS = 2000  # for everything to come to rest


class Violation(BaseException):
    """No `except Exception` in the product can swallow it."""


def require(condition, rule):
    if not condition:
        raise Violation(rule)


class Queue(deque):
    def __init__(self):
        self.stalled_until, self.past = 0, []

    def take(self):
        self.past.append(frames := self.popleft())
        return frames


class Line:
    """A party's socket for one address. It redials, and what has arrived in it outlasts the connection."""

    def __init__(self, party, address):
        self.party, self.address, self.link, self.down = party, address, None, Queue()


class Link:
    """One connection."""

    def __init__(self, line, rank, peer):
        self.line, self.rank, self.peer, self.up = line, rank, peer, Queue()
        self.unruly = False  # it has lost, repeated or reordered a message


class Party:
    """An agent or a receiver, with its lines."""

    def __init__(self, replica, logic):
        self.replica, self.logic, self.busy = replica, logic, False
        self.lines = {LEAD: Line(self, LEAD)}

    def is_blocked(self, line):
        """Its thread is in a commit, or would wait for one to end."""
        if self.busy or line.address != LEAD or not getattr(self.logic, "_committing", False):
            return self.busy
        with contextlib.suppress(SyncError):
            return isinstance(unpack(line.down[0])[0], Welcome | Begin)
        return False


class _Foreign(logging.Handler):
    """The product catches an exception that it did not expect, and logs its traceback."""

    def emit(self, record):
        if record.exc_info:
            raise Violation(f"a foreign exception: {record.exc_info[1]!r}") from record.exc_info[1]


@contextlib.contextmanager
def _surroundings():
    log = logging.getLogger("ckptsync")
    with (
        mock.patch.multiple(log, handlers=[_Foreign()], propagate=False),
        mock.patch.multiple(memory, available_bytes=lambda: 1 << 30),  # reading /proc would take most of the time
        mock.patch.multiple(agent, this_process=lambda: ""),
    ):
        yield


class World:
    def __init__(self, seed):
        self.rng, self.now, self.steps, self.seen = random.Random(seed), 0.0, 0, Counter()
        self.next_number = itertools.count(1).__next__
        self.odds = {}  # of each fault that `strikes`
        self.unnoticed = {}  # broken connections, each with the step until which the listener cannot tell
        self.published = defaultdict(list)  # by label, which a resumed trainer uses again
        self.links, self.parties, self.replicas = [], [], []
        self.default_labels, self.unruly = self.rng.random() < 0.4, False
        self.trainer = Trainer(self, label=0, state=0)

    def run(self):
        with _surroundings():
            try:
                for _ in range(self.rng.choice([1, 2, 2, 3])):
                    self.start_replica(self.rng.choice([1, 1, 1, 2, 2, 2, 2, 2, 2, 4]))
                self.play()
            except Exception as error:
                raise Violation(f"a foreign exception: {error!r}") from error
            finally:
                self.stop_trainer()
        return self.seen

    def strikes(self, fault):
        struck = self.rng.random() < self.odds.get(fault, 0)
        self.seen[fault] += struck
        return struck

    @contextlib.contextmanager
    def without_faults(self):
        odds, self.odds = self.odds, {}
        yield
        self.odds = odds

    # Processes and connections

    def start_replica(self, size, place=None):
        state, dummy = self.rng.choice([0, 0, 1, 7]), self.rng.random() < 0.15
        name = f"replica{self.next_number()}"
        place = self.rng.choice(["", f"{name}:8000"]) if place is None else place
        self.replicas.append(replica := Replica(self, name, place, size, state, dummy))
        self.parties += [Party(replica, logic) for logic in (replica.agent, *(w.receiver for w in replica.workers))]

    def stop_replica(self, replica, on_purpose=False):
        replica.alive = False
        self.replicas.remove(replica)
        for party in [party for party in self.parties if party.replica is replica]:
            self.parties.remove(party)
            self._post(party, [(LEAD, Bye())] if on_purpose else [])
            for line in party.lines.values():
                self.cut(line.link)

    def stop_rank(self, rank):
        if rank.alive and rank.ring:
            rank.ring.close()
        rank.alive = False
        for link in list(rank.links.values()):
            self.cut(link)
        self.links = [link for link in self.links if link.rank is not rank]

    def stop_trainer(self):
        for rank in self.trainer.ranks:
            self.stop_rank(rank)

    def restart_trainer(self):
        """It resumes from an older checkpoint, so old labels come again with other weights."""
        self.stop_trainer()
        old, back = self.trainer, self.rng.randrange(4)
        self.trainer = Trainer(self, max(old.label - back, 0), max(old.state - self.rng.randrange(4), 0))

    def cut(self, link):
        """Each direction loses its last messages, if any. The listener has yet to notice."""
        if link and link.line.link is link:
            link.line.link = None
            del link.rank.links[link.peer]
            self.unnoticed[link.peer] = self.steps + self.rng.choice([0, 50])
            for queue in (link.up, link.line.down):
                for _ in range(self.rng.randint(0, len(queue))):
                    queue.pop()

    def _connect(self, line, rank):
        line.link = link = Link(line, rank, b"%d" % self.next_number())
        rank.links[link.peer] = link
        link.up.append([])
        self.links.append(link)

    def _notice(self, rank, peer):
        rank.sender.drop(peer)
        if rank.address == LEAD:
            self.trainer.fleet.drop(peer)
            self.trainer.wake()

    # Messages

    def read(self, frames):
        return unpack(frames)

    def to_trainer(self, link):
        rank, fleet = link.rank, self.trainer.fleet
        if not (frames := link.up.take()):
            rank.send(link.peer, pack(Welcome(rank.ring.door if rank.ring else None)))
            return
        message, _ = self.read(frames)
        if isinstance(message, Fetch | Ack | Abort):
            rank.sender.handle(link.peer, message)
        elif message is not None and rank.address == LEAD:
            member = fleet.peers.get(link.peer)
            attempt = member and member.attempt
            self.trainer.overview.hear(link.peer, message, self.now)
            fleet.handle(link.peer, message)
            if isinstance(message, AgentHello):
                self.trainer.known.add(message.replica)
            if isinstance(message, Failed | Gone) and attempt and member.attempt is not attempt:
                link.line.party.replica.refusal = message
            self.trainer.wake()

    def to_replica(self, line):
        party, (message, payload) = line.party, self.read(line.down.take())
        if isinstance(message, Chosen):
            party.replica.numbers.add(message.label)
        if message is not None:
            self._call(party, party.logic.handle, line.address, message, payload)

    def _call(self, party, method, *arguments):
        party.busy = True
        with contextlib.suppress(Killed):
            self._post(party, method(*arguments))
        party.busy = False

    def _post(self, party, replies):
        for address in sorted(party.lines.keys() - party.logic.senders - {LEAD}):
            self.cut(party.lines.pop(address).link)
        for address in sorted(party.logic.senders - party.lines.keys()):
            party.lines[address] = Line(party, address)
        for address, reply in replies:
            self.said(party, reply)
            if (line := party.lines.get(address)) and line.link:
                line.link.up.append([pack(reply)])

    def ask(self, verify):
        self.trainer.overview.hear(b"operator", Ask(0, verify), self.now)

    def said(self, party, reply):
        pass

    def pass_time(self, seconds):
        for now in (self.now, self.now + seconds):
            for party in self.parties:
                if party.logic is not party.replica.agent and not any(line.down for line in party.lines.values()):
                    self._post(party, party.logic.idle(now))
        self.now += seconds
        self.trainer.wake()

    # Steps

    def _actions(self):
        trainer, steps = self.trainer, self.steps
        ranks = {rank.address: rank for rank in trainer.ranks if rank.alive}
        actions = [(self.to_trainer, link) for link in self.links if link.up and link.up.stalled_until <= steps]
        for party in self.parties:
            if getattr(party.logic, "_ending", None) and not party.busy:  # a commit that was broken off
                actions.append((self._call, party, party.logic.idle, steps))
            for line in party.lines.values():
                if line.down and line.down.stalled_until <= steps and not party.is_blocked(line):
                    actions.append((self.to_replica, line))
                if not line.link and line.address in ranks and party.replica.cut_off_until <= steps:
                    actions.append((self._connect, line, ranks[line.address]))
        for rank in ranks.values():
            known = (*rank.sender.feeds, *(trainer.fleet.peers if rank.address == LEAD else ()))
            lost = (peer for peer in known if peer not in rank.links and self.unnoticed.get(peer, 0) <= steps)
            actions += [(self._notice, rank, peer) for peer in lost]
        if trainer.job:
            actions.append((trainer.work,))
        if trainer.awake:
            actions.append((trainer.tick,))
        return actions

    def step(self):
        """False if there was nothing to do."""
        self.steps += 1
        if actions := self._actions():
            action, *arguments = self.rng.choice(actions)
            action(*arguments)
            self.check()
        return bool(actions)

    def meanwhile(self):
        """Within a commit."""
        try:
            self.check()
            while self.rng.random() < 0.5:
                self.turn()
        except Exception as error:
            raise Violation(f"a foreign exception: {error!r}") from error

    def turn(self):
        self.step()

    def come_to_rest(self):
        for link in self.links:
            link.up.stalled_until = 0
        for party in self.parties:
            party.replica.cut_off_until = 0
            for line in party.lines.values():
                line.down.stalled_until = 0
        self.trainer.met_all_at = 0
        self.trainer.wake()
        start = self.steps
        while self.step() or self.unnoticed:
            self.unnoticed.clear()
            require(self.steps - start <= MAX_STEPS, f"the protocol is still busy after {MAX_STEPS} steps")
        self.seen["most steps to rest"] = max(self.seen["most steps to rest"], self.steps - start)

    def publish(self, **options):
        trainer, rng = self.trainer, self.rng
        trainer.state = rng.choice([trainer.state, rng.randrange(99), *[trainer.state + 1] * 4]) % len(model.STATES)
        return trainer.publish(**options)

    # Rules

    def versions_held(self, replica):
        """A sleeping replica will wake with what its mirrors hold."""
        if replica.asleep:
            return [version for version in self.published.get(replica.label, ()) if self._mirrors(replica, version)]
        live, publications = replica.live, self.published.get(replica.label, ())
        return [version for version in publications if model.cold_start(version.content, replica.size) == live]

    def _mirrors(self, replica, version):
        live = b""
        for worker in replica.workers:
            for number, piece in enumerate(worker.mirror.needs.slices):
                data = worker.mirror.bytes_of(number)
                live += data[: piece.value_bytes].tobytes() + data[piece.scale_span].tobytes()
        return live == model.cold_start(version.content, replica.size)

    def wrote(self, replica):
        require(not replica.asleep, "a worker wrote to memory that is asleep")

    def woke(self, vote):
        require(not vote["error"], f"a worker did not wake: {vote['error']}")

    def check(self):
        for replica in self.replicas:
            if not (replica.paused or replica.halted or replica.asleep):
                self.check_served(replica)
            for worker in replica.workers:
                if worker.receiver._staging is None and worker.mirror.complete:
                    require(worker.mirror.data.tobytes() == worker.committed, "a mirror kept bytes that were refused")

    def check_served(self, replica):
        whole = replica.live == replica.start_up if replica.label is None else self.versions_held(replica)
        require(whole, "a replica serves weights that are not the version on its label")

    def committed(self, replica):
        self.seen.update(["commit", *["commit in sleep"] * bool(replica.asleep)])
        replica.numbers.add(replica.label)
        newest = max((version.serial for version in self.versions_held(replica)), default=0)
        for version in self.trainer.publications.values():
            if version.serial <= newest:
                version.served.add(replica.name)

    def chose(self, version, roster):
        """A restarted publisher can know of earlier labels only through the replicas that it has."""
        self.seen["default label"] += 1
        ours = self.trainer.publications.values()
        others = [other for other in self.published.get(version.label, ()) if other.content != version.content]
        told = any(version.label in replica.numbers for replica in self.replicas if replica.name in roster)
        for other in others:
            require(other not in ours and (self.unruly or not told), "two contents carry one default label")

    def reported(self, version, everyone):
        report = version.verdict
        require(len(version.served) >= report.replicas, "a report counts a stale replica")
        for replica in self.replicas:
            if replica.name in self.trainer.known and replica.answers and replica.name not in version.served:
                require(replica.name in report.stragglers, "a stale replica answers, and the report does not name it")
                self.seen["straggler"] += 1
                excuse = self.trainer.fleet.members[replica.name]
                waited = excuse.awaited and excuse.may_answer
                require(not (everyone and waited), "publish did not wait for a replica that it expected")

    def check_all_serve(self, version):
        require(version and isinstance(version.verdict, Report), f"the last publish failed: {version}")
        require(version.verdict.replicas == len(self.replicas), "the last publish missed a replica")
        for replica in self.replicas:
            require(not (replica.paused or replica.halted), "a replica still serves nothing")
            require(version in self.versions_held(replica), "a replica does not hold the last version")
        require(not any(rank.sender.feeds for rank in self.trainer.ranks), "a sender still feeds a worker")
        require(len(self.trainer.ranks[0].sender.snapshots) == 1, "the lead still holds an old version")
