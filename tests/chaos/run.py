"""The run itself: a seeded plan of faults, and after each the demand that every replica serves something newer."""

import collections
import contextlib
import itertools
import json
import os
import random
import secrets
import statistics
import time
from typing import NamedTuple

import tests.conftest  # noqa: F401 (it keeps vLLM quiet, and on the CPU)
from tests.chaos import actors, network, references
from tests.chaos.record import CONTENTS, WORK, Label, checkpoint_of, violation, violations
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
SERVER_REST = 30  # faults after such a kill that leave the server to start


class Hang(Exception):
    pass


class Fault(NamedTuple):
    victim: str
    kind: str
    part: int  # picks among the victim's processes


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
        names = ["trainer", "trainer", *MODULES] + ["vllm"] * (2 * (with_vllm and made >= spared_until))
        faults = []
        if kills and made >= kills[0]:
            faults, spared_until = [Fault("vllm", "kill", 0)], kills.pop(0) + SERVER_REST
        for _ in range(len(faults), 1 + (rng.random() < 0.35)):
            victim = rng.choice([name for name in names if not faults or name != faults[0].victim])
            kinds = ["freeze", "partition"] + ["kill"] * (victim != "vllm")
            faults.append(Fault(victim, rng.choice(kinds), rng.randrange(6)))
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
        self.pid = self.children[0].process.pid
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

    def restart(self):
        for child in self.children:  # as torchrun ends a job that has lost a rank
            child.kill()
        self.start()


class Module(Forked):
    def start(self):
        self._fork(1)
        self.children[0].call(actors.serve, ADDRESS)


class Trainer(Forked):
    def __init__(self, machine, nursery, seed):
        super().__init__(machine, nursery)
        self._rng, self._label = random.Random(seed), Label(0, 0)

    def status(self):
        self._label, counts = super().status()
        return self._label, counts

    def start(self):
        """From an older step, alone or as two ranks, and in any encoding."""
        rng = self._rng
        self._fork(size := rng.choice([1, 1, 2]))
        if size > 1:
            port = self.children[0].call(host_store)
            for rank, child in enumerate(self.children):
                child.start(join_ranks, rank, size, port)
            for child in self.children:
                child.result()
        settings = rng.choice(["auto", "auto", "delta", "fp8", "bf16"]), rng.random() < 0.3
        self._label = Label(self._label.job + 1, max(0, self._label.step - rng.randrange(6)))
        for child in self.children:
            child.call(actors.open_publisher, ADDRESS, *settings)
        for rank, child in enumerate(self.children):
            child.call(actors.train, self._label, rank, size)


class Cluster:
    def __init__(self, parties):
        self.parties = {party.name: party for party in parties}
        self.trainer, self.replicas = parties[0], parties[1:]
        self.counts, self.recoveries = collections.Counter(), []

    def _label_of(self, party):
        label, counts = party.status()
        self.counts += counts
        return label

    def await_progress(self, replicas, patience_s=PATIENCE_S):
        """Until each that has started answers a request from a version that is yet to be published."""
        since, deadline = self._label_of(self.trainer), time.monotonic() + patience_s
        while replicas := [r for r in replicas if (label := self._label_of(r)) is not None and label <= since]:
            if time.monotonic() > deadline:
                states = {party.name: str(self._label_of(party)) for party in (self.trainer, *replicas)}
                raise Hang(f"nothing newer than {since} after {patience_s} s: {states}")
            time.sleep(0.03)

    def await_start(self):
        wait_for(lambda: all(self._label_of(replica) is not None for replica in self.replicas), START_S, "a start")

    def play(self, episode):
        first, *others = episode.faults
        if any(fault.victim == "vllm" for fault in episode.faults):
            self.await_start()
        holder, victim = self.parties[episode.holder].children[0], self.parties[first.victim]
        if episode.holder == "trainer" and victim is not self.trainer:
            holder.call(actors.arm_for, episode.point, victim.pid)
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
            if episode.seconds > actors.SILENCE_S and "trainer" not in struck:
                self.await_progress([replica for replica in self.replicas if replica.name not in struck])
        repaired = time.monotonic()
        self.await_progress(self.replicas)
        self.recoveries.append(time.monotonic() - repaired)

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
        else:
            victim.kill(fault.part)
            repairs.callback(victim.restart)

    def prove_detectors(self):
        """Plants each thing that the run looks for. Returns what was then found."""
        module, trainer, found = self.parties[MODULES[0]], self.trainer, []

        def expect(kind, name, plant=lambda: None):
            def seen():
                plant()
                return any(line.startswith(f"{kind} on {name}:") for line in violations())

            wait_for(seen, PATIENCE_S, f"a planted {kind} on {name} to be found")
            found.append(f"{kind} on {name}")

        for child in trainer.children:
            child.call(actors.tamper, True)  # one tensor is a small step away from what the label says
        for replica in self.replicas:
            expect("mixed version", replica.name)
        expect("failed request", module.name, lambda: module.children[0].call(actors.halt))
        if server := self.parties.get("vllm"):
            server.kill(announced=False)
            expect("failed request", server.name)
        module.children[0].call(traps.arm, "Begin")
        module.children[0].call(traps.sprung, PATIENCE_S)
        try:
            self.await_progress([module], patience_s=3)
        except Hang:
            return [*found, f"hang on {module.name}"]
        raise AssertionError("A planted hang was not found.")


def prepare(with_vllm, log):
    """Writes the contents. Returns what a cold start from each computes."""
    for content in range(CONTENTS):
        save_model(checkpoint_of(content), "dense", seed=content // 2)
        if content % 2:
            take_small_step(checkpoint_of(content), powers_of_two=False)
    traces = []
    if with_vllm:
        with contextlib.closing(Nursery(references.__name__, stdout=log, stderr=log)) as nursery:
            for content in range(CONTENTS):
                traces.append((child := nursery.fork()).call(references.cold_start, content))
                child.kill()
    return traces


def run(seed, count, with_vllm, out):
    started = time.monotonic()
    network.set_up()
    WORK.mkdir()
    (WORK / "violations").touch()
    out.mkdir(parents=True, exist_ok=True)
    os.environ.update(CKPTSYNC_TOKEN=secrets.token_hex(16), TMPDIR=str(WORK), OMP_NUM_THREADS="1")
    with open(out / "actors.log", "w") as log, open(out / "vllm.log", "w") as server_log:
        traces = prepare(with_vllm, server_log)
        nursery, machines = Nursery(actors.__name__, stderr=log), itertools.count(1)
        parties = [Trainer(network.Machine("trainer", next(machines)), nursery, seed)]
        parties += [Module(network.Machine(name, next(machines)), nursery) for name in MODULES]
        if with_vllm:
            parties.append(server := Server(network.Machine("vllm", next(machines)), ADDRESS, traces, server_log))
        cluster = Cluster(parties)
        try:
            for party in reversed(parties):
                party.start()
            cluster.await_progress(cluster.replicas)
            for episode in plan(seed, count, with_vllm):
                faults = ", ".join(f"{fault.kind} {fault.victim}" for fault in episode.faults)
                print(f"{time.strftime('%X')} {episode.holder} at {episode.point}: {faults}", flush=True)
                cluster.play(episode)
                if violations():
                    break
            cluster.await_start()
            cluster.await_progress(cluster.replicas)
        except Hang as hang:
            violation("hang", "the cluster", hang)

        summary = {"seed": seed, "violations": violations(), **dict(sorted(cluster.counts.items()))}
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
