"""Seeded schedules of faults. `python -m tests.protocol.schedules COUNT [FIRST_SEED]` runs many.

A schedule runs real publishers, agents, receivers and mirrors on a 1 KiB model. Test code stands in for the sockets,
the clock, the engine and torch.distributed. The trainer's threads are greenlets, so a seed fixes their order.

After every step, each replica that serves must hold exactly the version on its label, whatever the faults. Once the
faults stop, all replicas must converge, on these conditions:

1. A connection that lost, repeated or reordered a message breaks at some time. Neither real transport does those things
   to a connection that lasts, so nothing is ever sent again on one.
2. A trainer that has lost a rank restarts, and a restarted trainer publishes.
3. A replica that refused the version on offer gets one more full publish. Each flipped bit may cost two more.
"""

import gc
import sys
import time
from collections import Counter

import numpy as np
import torch

from ckptsync.errors import InputError
from ckptsync.publish.ranks.group import GRACE_S
from ckptsync.publish.update import Report
from ckptsync.transport.messages import (
    Ack,
    AgentHello,
    Begin,
    Changes,
    Commit,
    Describe,
    End,
    Failed,
    Fetch,
    Gone,
    Relist,
    Serving,
    Staged,
    Verified,
    Whole,
    WorkerHello,
)
from ckptsync.weights.memory import at_address
from tests.protocol import model
from tests.protocol.outside import require
from tests.protocol.replicas import INJECTED
from tests.protocol.world import World, kind_of

STORMS, TURNS = 3, 130
WEIGHTS = {
    "cut": 5,
    "partition": 2,
    "stall": 3,
    "delay": 3,
    "verify": 1,
    "sleep": 2,
    "replica crash": 1,
    "replica leaves": 0.5,
    "trainer restart": 0.7,
    "rank crash": 1,
    "new layout": 1.5,
    "worker's mirror flipped": 1.5,
    "trainer's mirror flipped": 1.5,
}
FAULTS = tuple(WEIGHTS)
# Damage that gives bytes the values that they are about to get. Chance does that once in thousands of schedules.
FORESIGHT = {"worker's mirror foresees": 5, "trainer's mirror foresees": 5}
UNRULY_FAULTS = ("loss", "duplicate", "echo", "reorder")  # no transport does these to a connection that lasts
COMMIT_FAULTS = {
    "refused commit": 0.15,
    "failed pause": 0.3,
    "failed write": 0.35,
    "failed encoding": 0.25,
    "engine timeout": 0.1,
}
MOMENTS = (AgentHello, WorkerHello, Begin, Fetch, Describe, Relist, Whole, Changes, Ack, End, End, Staged, Failed)
MOMENTS += (Commit, Serving) * 2

# A replica is not given the same version again after these.
TRUE_CAUSES = (INJECTED, "sent nothing for", "publisher gave up")
PASSING_CAUSES = ("dropped when the connection broke", "that rank has ended", "publisher was lost")
SOURCE_CAUSES = (INJECTED, "NaN", "non-finite", "must be positive")
GROUP_CAUSES = ("did not take part", "other ranks was lost", "between the trainer's ranks failed", "did not say how")
DAMAGE = ("found damaged", "do not match the publisher's digest", "It holds no real")
OVERWRITTEN = "was overwritten by a version that then failed"


def _kind(frames):
    return kind_of(frames[0]) if frames else None


class Schedule(World):
    """Storms with calm between them. Each has only some kinds of fault, so that rare orders get their turn."""

    def __init__(self, seed, faults=FAULTS + UNRULY_FAULTS, moments=MOMENTS):
        """With fewer `faults` and `moments`, what only those bring about comes sooner."""
        super().__init__(seed)
        known = WEIGHTS | FORESIGHT
        self.weights, self.moments = {fault: known[fault] for fault in faults if fault in known}, moments
        self.unruly_faults = [fault for fault in faults if fault in UNRULY_FAULTS]

    def play(self):
        self.unruly = self.rng.random() < 0.4 and bool(self.unruly_faults)
        self.calm()
        if self.rng.random() < 0.7:
            self.come_to_rest()
        for _ in range(STORMS):
            self.storm()
            self.calm()
            self.come_to_rest()
            self.wake_all()
            self.check_converged()
        self.miss_the_dead()
        self.pass_time(1000)
        self.come_to_rest()
        require(not self.trainer.coordinator.open, "an update has outlived its deadline")
        self.check_converged()
        for _ in range(1 + 2 * self.flips):  # one publish may come upon the damage, and another upon its source
            last = self.publish()
            self.come_to_rest()
            if isinstance(last.verdict, Report) and last.verdict.replicas == len(self.replicas):
                break
        self.wake_all()
        self.check_all_serve(last)

    @property
    def flips(self):
        return self.trainer.flips + sum(replica.flips for replica in self.replicas)

    def miss_the_dead(self):
        """A replacement that came before the loss showed does not count as one, so one publish may fail."""
        self.pass_time(1000)
        self.come_to_rest()
        if any(member.awaited and not member.connected for member in self.trainer.coordinator.members.values()):
            self.publish()
            self.come_to_rest()

    def storm(self):
        """Some faults come at any step. Others lie in wait for a kind of message, and strike its connection."""
        rng = self.rng
        self.faults = rng.choices(list(self.weights), self.weights.values(), k=rng.randint(1, 4))
        self.faults += rng.choices(self.unruly_faults, k=6) if self.unruly else []
        self.ambushes = {kind: rng.choices(self.faults, k=rng.randint(1, 2)) for kind in rng.sample(self.moments, 3)}
        self.odds = {fault: odds for fault, odds in COMMIT_FAULTS.items() if rng.random() < 0.25}
        self.fault_rate, self.haste = rng.choice([0, 0.01, 0.03, 0.1]), rng.choice([0.01, 0.05, 0.2])
        end = self.steps + rng.randrange(TURNS // 4, TURNS)
        while self.steps < end:
            self.turn()

    def calm(self):
        self.faults, self.ambushes, self.odds, self.haste = [], {}, {}, None
        for link in self.links:
            if link.unruly:
                self.cut(link)
        if not self.trainer.is_whole:
            self.restart_trainer()

    def wake_all(self):
        for replica in self.replicas:
            if replica.asleep:
                replica.wake()
        self.check()

    def turn(self):
        rng = self.rng
        committing = any(party.busy for party in self.parties)  # short, and where most can go wrong
        if self.faults and self.links and rng.random() < self.fault_rate * (3 if committing else 1):
            links = [link for link in self.links if link.line.link is link] or self.links
            link = rng.choice(links)
            self._strike(rng.choice(self.faults), link, rng.choice([link.up, link.line.down]))
        idle = not self.step()
        if self.haste and self.trainer.is_free and (idle or rng.random() < self.haste):
            names = [name for name in model.SHAPES if name != model.KV_SCALE or rng.random() < 0.7]
            self.publish(
                names=tuple(rng.sample(names, 1 if rng.random() < 0.15 else len(names))),
                wait=rng.random() < 0.5,
                timeout=rng.choice([5, 600]),
                min_replicas=rng.choice([None, None, None, 0, 1]),
                fails=self.strikes("failed encoding"),
            )
        elif self.haste and idle and rng.random() < 0.1:
            self._strike("delay", None, None)

    def to_trainer(self, link):
        if not self._ambushed(link, link.up):
            super().to_trainer(link)

    def to_replica(self, line):
        if not (line.link and self._ambushed(line.link, line.down)):
            super().to_replica(line)

    def _ambushed(self, link, queue):
        if not (self.ambushes and (kind := _kind(queue[0])) in self.ambushes and self.rng.random() < 0.5):
            return False
        for fault in self.ambushes.pop(kind) if self.rng.random() < 0.5 else self.ambushes[kind]:
            self._strike(fault, link, queue)
        return True

    def _strike(self, fault, link, queue):
        rng, trainer = self.rng, self.trainer
        known = [*queue.past, *queue] if fault in UNRULY_FAULTS else ()
        match fault:
            case "cut":
                self.cut(link)
            case "partition":
                replica = link.line.party.replica
                replica.cut_off_until = self.steps + rng.randrange(20, 150)
                for own in [own for own in self.links if own.line.party.replica is replica]:
                    self.cut(own)
            case "sleep" if not (replica := rng.choice(self.replicas)).in_step:
                replica.wake() if replica.asleep and rng.random() < 0.7 else replica.sleep(rng.choice([1, 2]))
            case "stall":  # a frozen process or a slow path. It may outlast its connection.
                queue.stalled_until = self.steps + rng.randrange(10, 80)
                if rng.random() < 0.3:
                    self.cut(link)
            case "delay":
                self.pass_time(rng.choice([6, 6, 40, 700]))
            case "verify":  # no fault, but it sets aside what is staged
                self.ask(verify=True)
            case "replica crash" | "replica leaves":
                self.stop_replica(replica := rng.choice(self.replicas), on_purpose=fault == "replica leaves")
                self.start_replica(replica.size if rng.random() < 0.8 else 1, rng.choice([replica.place, None]))
            case "rank crash" if trainer.is_whole and len(trainer.ranks) > 1:
                self.stop_rank(rank := rng.choice(trainer.ranks[1:]))
                trainer.crash(rank)
            case "new layout":
                sizes = {1, 2, 4} - {replica.size for replica in self.replicas}
                if len(self.replicas) > 2:
                    self.stop_replica(rng.choice(self.replicas), on_purpose=True)
                self.start_replica(min(sizes, default=2))
            case "worker's mirror flipped" if resting := self._resting_workers():
                rng.choice(resting).flip(rng, (trainer.state + 1) % len(model.STATES))
            case "trainer's mirror flipped" if (mirror := rng.choice(trainer.ranks).mirror).valid.any():
                tile = rng.choice(np.flatnonzero(mirror.valid))
                data = at_address(int(mirror.boxes["address"][tile]), mirror.tiles[tile].nbytes)
                data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
                trainer.flips += 1
            case "worker's mirror foresees" if resting := self._resting_workers():
                rng.choice(resting).foresee(rng, (trainer.state + rng.randrange(2)) % len(model.STATES))
            case "trainer's mirror foresees" if (mirror := rng.choice(trainer.ranks).mirror).valid.any():
                tile = rng.choice(np.flatnonzero(mirror.valid))
                coming = model.tile_bytes(mirror.tiles[tile], (trainer.state + 1) % len(model.STATES))
                data = at_address(int(mirror.boxes["address"][tile]), len(coming))
                for at in np.flatnonzero(data != coming)[:1]:
                    data[at] = coming[at]
                    trainer.flips += 1
            case "trainer restart":
                self.restart_trainer()
            case "loss" if queue:
                del queue[rng.randrange(len(queue))]
            case "duplicate" if known:  # of the last message of some kind
                latest = list({_kind(frames): frames for frames in known[-12:]}.values())
                queue.insert(rng.choice([0, rng.randint(0, len(queue))]), rng.choice(latest))
            case "echo" if known:  # of an old one like the next, even from an earlier connection or trainer
                alike = [frames for frames in queue.past if queue and _kind(frames) is _kind(queue[0])]
                queue.appendleft(rng.choice(alike or known))
            case "reorder" if len(queue) > 1:
                queue.rotate(rng.randrange(1, len(queue)))
            case _:
                return
        if fault in UNRULY_FAULTS:
            (link.line.link or link if queue is link.line.down else link).unruly = True
        self.seen.update([fault, *["fault within a commit"] * any(party.busy for party in self.parties)])

    def _resting_workers(self):
        """Between a worker's check and its write, nothing could notice a flip."""
        return [worker for replica in self.replicas for worker in replica.workers if not worker.receiver._staging]

    def _is_damage(self, reason, replica):
        return any(cause in reason for cause in DAMAGE) and (replica.flips or any(t.flips for t in self.trainers))

    def said(self, party, reply):
        replica = party.replica
        if isinstance(reply, Verified) and "differs" in (problem := reply.check.problem or ""):
            require(replica.halted or (replica.flips and "mirror" in problem), f"a check found damage: {problem}")
        if isinstance(reply, Failed) and not self.unruly:
            causes = TRUE_CAUSES + PASSING_CAUSES
            if "encoding it failed" in reply.reason:  # the version is withdrawn, and `returned` judges why
                causes += (*SOURCE_CAUSES, *GROUP_CAUSES, OVERWRITTEN)
            is_damage = self._is_damage(reply.reason, replica)
            self.seen["damage found"] += bool(is_damage)
            require(
                is_damage or any(c in reply.reason for c in causes), f"an update failed for no reason: {reply.reason}"
            )

    def returned(self, version, outcome):
        trainer, text = self.trainer, str(outcome)
        if isinstance(outcome, InputError):
            is_lost = OVERWRITTEN in text and (self.short_log or trainer.flips)
            is_bad = (version.nan or version.interrupted) and any(cause in text for cause in SOURCE_CAUSES)
            require(is_lost or is_bad, f"a source was refused for no reason: {text}")
        if trainer.is_whole and self.now < version.started + GRACE_S:
            kinds = {isinstance(outcome, Report) for outcome in version.outcomes.values()}
            require(len(kinds) == 1, f"the ranks disagree on how a publish went: {version.outcomes}")

    def check_converged(self):
        """With no further publish: all serve the version on offer, but for those that have said why they cannot."""
        trainer, head = self.trainer, self.trainer.coordinator.head
        connected = {name for name, member in trainer.coordinator.members.items() if member.connected}
        require(trainer.roster.keys() == connected, "the lead remembers part of a replica")
        require(trainer.roster.keys() == {replica.name for replica in self.replicas}, "the lead has lost a replica")
        done = [serial for serial, version in trainer.publications.items() if isinstance(version.verdict, Report)]
        require(not done or (head and head.serial >= max(done)), "a version was withdrawn after its report")
        for replica in self.replicas:
            member, label = trainer.roster[replica.name], None if replica.halted else replica.label
            require(not member.attempt and not replica.paused, "an attempt hangs")
            require(replica.agent.version == label, "the agent names a version that is not served")
            require(member.version == label, "the lead names a version that is not served")
            if replica.label is None and done:
                require(not replica.answers, "a replica answers from start-up weights after a version was published")
            if head and (replica.halted or trainer.publications[head.serial] not in self.versions_held(replica)):
                require(member.refused == head.serial, "a replica is stale, and the lead does not know")
                require(self._has_cause(replica, head), f"a replica is left stale for no reason: {replica.refusal}")
                self.seen["needs the next publish"] += 1
            elif head and not head.was_made_for(member.layouts):
                self.seen["new layout served at once"] += 1

    def _has_cause(self, replica, head):
        refusal = replica.refusal
        if self.unruly or not head.catalog.layouts:  # the second: it was made with no replica there
            return True
        if isinstance(refusal, Gone):  # a withdrawn version overwrote it, and the way back was lost
            return self.short_log or self.trainer.flips
        return refusal and (any(c in refusal.reason for c in TRUE_CAUSES) or self._is_damage(refusal.reason, replica))


def run(seeds, *focus):
    """Returns how often each thing happened."""
    total = Counter()
    for seed in seeds:
        schedule = Schedule(seed, *focus)
        try:
            seen = schedule.run()
        except BaseException as error:
            again = f"seed {seed} with {focus}" if focus else f"`python -m tests.protocol.schedules 1 {seed}`"
            error.add_note(f"At step {schedule.steps} of {again}")
            raise
        most = max(seen.pop("most steps to rest"), total["most steps to rest"])
        total.update(seen, step=schedule.steps, schedule=1)
        total["most steps to rest"] = most
    return total


if __name__ == "__main__":
    torch.set_num_threads(1)
    gc.freeze()  # or each collection walks all of torch
    count, first = int(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0
    for event, times in sorted(run(range(first, first + count)).items()):
        print(f"{times:>12,}  {event}")
    print(f"No rule was broken, in {time.process_time():.0f} s of CPU time.")
