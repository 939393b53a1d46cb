"""The run itself: a seeded plan of faults, and after each the demand that every replica serves something newer."""

import collections
import contextlib
import functools
import itertools
import json
import os
import random
import secrets
import shutil
import statistics
import time
from typing import NamedTuple

import tests.conftest  # noqa: F401 (it keeps vLLM quiet, and on the CPU)
from tests.chaos import actors, network, record, references
from tests.chaos.record import CONTENTS, START, WORK, Version, checkpoint_of, violation
from tests.chaos.rules import Judge
from tests.chaos.server import Server, distance
from tests.faults.actors import host_store, join_ranks
from tests.support import traps
from tests.support.models import save_model, take_small_step
from tests.support.nursery import Nursery

ADDRESS = "tcp://10.0.0.1:5557"
MODULES = ["module1", "module2", "module3"]
PATIENCE_S = 90
START_S = 400
SERVER_KILLS = (0.3, 0.65)  # how far into the run: a restart is dear
SERVER_REST = 0.1  # the share of the run after such a kill that leaves the server to start
SLEEPS = {"sleep at level 1": 1, "sleep at level 2": 2}


class Hang(Exception):
    pass


class Fault(NamedTuple):
    victim: str
    kind: str
    part: int  # picks among the victim's processes, or its ways to sleep and wake


class Episode(NamedTuple):
    holder: str  # who is held at `point` while the first fault strikes
    point: str
    faults: list[Fault]  # a second strikes while the first lasts
    seconds: float


def wait_for(condition, patience_s, what):
    deadline = time.monotonic() + patience_s
    while not condition():
        if time.monotonic() > deadline:
            raise Hang(f"waited {patience_s} s for {what}")
        time.sleep(0.05)


def plan(seed, count, with_vllm):
    rng, made, spared_until = random.Random(seed), 0, 0
    kills = [int(count * share) for share in SERVER_KILLS] if with_vllm else []
    while made < count:
        names = ["trainer", "trainer", *MODULES] + ["vllm"] * (4 * (with_vllm and made >= spared_until))
        faults = []
        if kills and made >= kills[0]:
            faults, spared_until = [Fault("vllm", "kill", 0)], kills.pop(0) + count * SERVER_REST
        for _ in range(len(faults), 1 + (rng.random() < 0.35)):
            victim = rng.choice([name for name in names if not faults or name != faults[0].victim])
            kinds = ["freeze", "partition"] + ([*SLEEPS, "freeze"] if victim == "vllm" else ["kill"])
            faults.append(Fault(victim, rng.choice(kinds), rng.randrange(30)))
        holders = {"trainer": ["trainer", rng.choice(MODULES)], "vllm": ["trainer"]}
        holder = rng.choice(holders.get(victim := faults[0].victim, ["trainer", victim, victim]))
        point = rng.choice([*traps.TRAINER_POINTS, "Commit"] if holder == "trainer" else traps.REPLICA_POINTS)
        seconds = actors.SILENCE_S + 1 if rng.random() < 0.2 else rng.uniform(0, 0.4)
        made += len(faults)
        yield Episode(holder, point, faults, seconds)


class Forked:
    """One machine's processes. Each method takes any number for `part`, and picks one of them by it."""

    def __init__(self, machine, nursery):
        self.machine, self.name, self._nursery, self.children = machine, machine.name, nursery, []

    def _fork(self, count):
        self.children = [self._nursery.fork() for _ in range(count)]
        self.tag = str(self.children[0].process.pid)
        for child in self.children:
            child.call(actors.move_in, self.name, self.machine.namespace)

    def status(self):
        return self.children[0].call(actors.status)

    def freeze(self, part):
        self._frozen = self.children[part % len(self.children)]
        self._frozen.freeze()

    def thaw(self):
        self._frozen.thaw()

    def kill(self, part):
        self.children[part % len(self.children)].kill()

    def restart(self, *plants):
        for child in self.children:  # as torchrun ends a job that has lost a rank
            child.kill()
        self.start(*plants)

    def plant(self, *plants):
        for child, plant in itertools.product(self.children, plants):
            child.call(plant)


class Module(Forked):
    def start(self, *plants):
        self._fork(1)
        self.plant(*plants)
        self.children[0].call(actors.serve, ADDRESS)


class Trainer(Forked):
    def __init__(self, machine, nursery, seed):
        super().__init__(machine, nursery)
        self._rng, self._version = random.Random(seed), START

    def status(self):
        self._version, counts = super().status()
        return self._version, counts

    def start(self, *plants):
        """From an older step, alone or as two ranks, in any encoding, and mostly with default labels."""
        rng = self._rng
        self._fork(size := rng.choice([1, 1, 2]))
        self.plant(*plants)
        if size > 1:
            port = self.children[0].call(host_store)
            for rank, child in enumerate(self.children):
                child.start(join_ranks, rank, size, port)
            for child in self.children:
                child.result()
        settings = rng.choice(["auto", "auto", "delta", "fp8", "bf16"]), rng.random() < 0.3
        gives_labels = rng.random() < 0.25 and not plants
        self._version = Version(self._version.job + 1, max(0, self._version.step - rng.randrange(6)))
        for child in self.children:
            child.call(actors.open_publisher, ADDRESS, *settings)
        for rank, child in enumerate(self.children):
            child.call(actors.train, self._version, rank, size, gives_labels)


class Cluster:
    def __init__(self, parties):
        self.parties = {party.name: party for party in parties}
        self.trainer, self.replicas = parties[0], parties[1:]
        self.counts, self.recoveries = collections.Counter(), []
        self._journal, self.judge = record.Journal(), Judge()

    def violations(self):
        for event in self._journal.news():
            self.judge.add(event)
        return record.violations() + self.judge.breaches()

    def _version_of(self, party):
        version, counts = party.status()
        self.counts += counts
        return version

    def await_progress(self, replicas, patience_s=PATIENCE_S):
        """Until each that has started answers a request from a version that is yet to be published."""
        since, deadline = self._version_of(self.trainer), time.monotonic() + patience_s
        while replicas := [r for r in replicas if (version := self._version_of(r)) is not None and version <= since]:
            if time.monotonic() > deadline:
                states = {party.name: str(self._version_of(party)) for party in (self.trainer, *replicas)}
                raise Hang(f"nothing newer than {since} after {patience_s} s: {states}")
            time.sleep(0.03)

    def await_start(self):
        """Until all have synced."""
        wait_for(lambda: all(self._version_of(replica) is not None for replica in self.replicas), START_S, "a start")
        self.await_progress([replica for replica in self.replicas if self._version_of(replica) == START])

    def play(self, episode):
        first, *others = episode.faults
        if any(fault.victim == "vllm" for fault in episode.faults):
            self.await_start()
        holder, victim = self.parties[episode.holder].children[0], self.parties[first.victim]
        if episode.holder == "trainer" and victim is not self.trainer:
            holder.call(actors.arm_for, episode.point, victim.tag)
        else:
            holder.call(traps.arm, episode.point)
        self.counts["episodes begun at their chosen point"] += holder.call(traps.sprung, 5)
        self.counts["episodes"] += 1
        if first.victim == "vllm":  # which has no traps, so it is given a moment to get into the commit
            time.sleep(random.uniform(0, 0.03))

        with contextlib.ExitStack() as repairs:
            self._strike(first, repairs)
            if holder.process.is_running():
                holder.tell(traps.release)  # a frozen one reads that later
            for fault in others:
                time.sleep(random.uniform(0, 0.1))
                self._strike(fault, repairs)
            time.sleep(episode.seconds)
            struck = {fault.victim for fault in episode.faults}
            if "trainer" not in struck and any(fault.kind in SLEEPS for fault in episode.faults):
                self._await_version_in_sleep()
            if episode.seconds > actors.SILENCE_S and "trainer" not in struck:
                self.await_progress([replica for replica in self.replicas if replica.name not in struck])
        repaired = time.monotonic()
        self.await_progress(self.replicas)
        self.recoveries.append(time.monotonic() - repaired)

    def _await_version_in_sleep(self):
        server = self.parties["vllm"]
        label = server.label()
        wait_for(lambda: server.label() != label, PATIENCE_S, "a sleeping engine to take a version")
        self.counts["sleeps in which a version was taken"] += 1

    def _strike(self, fault, repairs):
        victim = self.parties[fault.victim]
        self.counts[f"{fault.kind} of {fault.victim.rstrip('123')}"] += 1
        self.counts["faults"] += 1
        if fault.kind == "partition":
            victim.machine.cut_off()
            repairs.callback(victim.machine.reconnect)
        elif fault.kind == "freeze":
            victim.freeze(fault.part)
            repairs.callback(victim.thaw)
        elif fault.kind in SLEEPS:
            victim.sleep(SLEEPS[fault.kind], fault.part)
            repairs.callback(victim.wake, fault.part)
        else:
            victim.kill(fault.part)
            repairs.callback(victim.restart)

    def prove_detectors(self):
        """Plants each thing that the run looks for. Returns what was then found."""
        module, newcomer, trainer, found = self.parties[MODULES[0]], self.parties[MODULES[1]], self.trainer, []
        server = self.parties.get("vllm")

        def finding(kind, party):
            return next((line for line in self.violations() if line.startswith(f"{kind} on {party.name}:")), None)

        def expect(kind, parties, plant, again=False):
            early = [finding(kind, party) for party in parties]
            assert not any(early), f"Found before it was planted: {early}"
            plant()
            for party in parties:

                def seen(party=party):
                    if again:
                        plant()
                    time.sleep(0.2)
                    return finding(kind, party)

                wait_for(seen, PATIENCE_S, f"a planted {kind} on {party.name} to be found")
                found.append(f"{kind} on {party.name}")
                print(f"{time.strftime('%X')} planted and found: {found[-1]}", flush=True)

        # Reports leave out replicas that are cut off, and one that goes on answering from its start-up weights.
        laggards = [module, server] if server else [module]

        def hide_laggards():
            trainer.plant(actors.hide_stragglers)
            for laggard in laggards:
                laggard.machine.cut_off()
            newcomer.restart(actors.ignore_what_is_current, functools.partial(traps.arm, "Begin"))

        expect("stale answer", [*laggards, newcomer], hide_laggards)
        newcomer.restart()
        for laggard in laggards:
            laggard.machine.reconnect()

        expect("mixed version", self.replicas, lambda: trainer.plant(actors.tamper))  # one tensor is a small step away
        expect("reused label", self.replicas, lambda: trainer.restart(actors.stop_counting))
        expect("failed request", [module], lambda: module.plant(actors.halt), again=True)
        if server:
            expect("failed request", [server], lambda: server.kill(announced=False))
        module.children[0].call(traps.arm, "Begin")
        module.children[0].call(traps.sprung, PATIENCE_S)
        try:
            self.await_progress([module], patience_s=3)
        except Hang:
            return [*found, f"hang on {module.name}"]
        raise AssertionError("A planted hang was not found.")


def prepare(workers, log):
    """Writes the contents. Returns what a cold start from each computes."""
    for content in range(CONTENTS):
        save_model(checkpoint_of(content), "dense", seed=content // 2)
        if content % 2:
            take_small_step(checkpoint_of(content), powers_of_two=False)
    traces = []
    if workers:
        with contextlib.closing(Nursery(references.__name__, stdout=log, stderr=log)) as nursery:
            child = nursery.fork()
            for content in range(CONTENTS):
                child.start(references.cold_start, content, workers)
                traces.append(child.result(START_S))
            child.kill()
    return traces


def run(seed, count, workers, out):
    """`workers` are vLLM's. With none, there is no server."""
    started, with_vllm = time.monotonic(), workers > 0
    network.set_up()
    record.set_up()
    out.mkdir(parents=True, exist_ok=True)
    os.environ.update(CKPTSYNC_TOKEN=secrets.token_hex(16), TMPDIR=str(WORK), OMP_NUM_THREADS="1")
    with open(out / "actors.log", "w") as log, open(out / "vllm.log", "w") as server_log:
        traces = prepare(workers, server_log)
        nursery, machines = Nursery(actors.__name__, stderr=log), itertools.count(1)
        parties = [Trainer(network.Machine("trainer", next(machines)), nursery, seed)]
        parties += [Module(network.Machine(name, next(machines)), nursery) for name in MODULES]
        if with_vllm:
            server = Server(network.Machine("vllm", next(machines)), ADDRESS, workers, traces, server_log)
            parties.append(server)
        cluster = Cluster(parties)
        try:
            for party in reversed(parties):
                party.start()
            cluster.await_progress(cluster.replicas)
            for episode in plan(seed, count, with_vllm):
                faults = ", ".join(f"{fault.kind} {fault.victim}" for fault in episode.faults)
                print(f"{time.strftime('%X')} {episode.holder} at {episode.point}: {faults}", flush=True)
                cluster.play(episode)
                if cluster.violations():
                    break
            cluster.await_start()
            cluster.await_progress(cluster.replicas)
        except Hang as hang:
            violation("hang", "the cluster", hang)

        shutil.copy(WORK / "journal", out / "journal.jsonl")
        summary = {"seed": seed, "violations": cluster.violations()}
        summary |= sorted((cluster.counts + cluster.judge.figures()).items())
        (out / "summary.json").write_text(json.dumps(summary, indent=2))  # in case that a plant is not found
        if not summary["violations"]:
            summary["median recovery, s"] = round(statistics.median(cluster.recoveries), 2)
            summary["longest recovery, s"] = round(max(cluster.recoveries), 2)
            if with_vllm:
                pairs = itertools.combinations([trace["stream"] for trace in traces], 2)
                gaps = [statistics.median(map(distance, *pair)) for pair in pairs]
                summary["largest logprob error"] = round(server.worst, 4)
                summary["median logprob gap between the closest versions"] = round(min(gaps), 4)
            summary["planted and found"] = cluster.prove_detectors()
    summary["seconds"] = round(time.monotonic() - started)
    (out / "summary.json").write_text(text := json.dumps(summary, indent=2))
    print(text)
    return int(bool(summary["violations"]))
