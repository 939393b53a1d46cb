"""Syncs in which some messages are mutated on their way. `python -m tests.protocol.fuzz SECONDS [FIRST_SEED]`."""

import contextlib
import gc
import itertools
import os
import resource
import sys
import time
from collections import Counter

import numpy as np
import psutil
import torch

from ckptsync.errors import SyncError
from ckptsync.wire import delta
from ckptsync.wire.messages import Failed, Patch, Share, Welcome, WorkerHello, unpack
from tests.protocol.mutations import Mutator
from tests.protocol.world import World, require

TURNS = 600
DECODED_ONLY = 2  # mutations of each real message that go no further than the decoders
MEMORY_BYTES = 1 << 30  # that a long run may take, beyond what it starts with


class _Mutant(list):
    pass


class Fuzz(World):
    """A forged message may give a version any label, or mix two. But nothing may be written without a commit."""

    def play(self):
        self.mutator, self.served = Mutator(self.rng), {replica: replica.live for replica in self.replicas}
        self.rate = 0
        if self.rng.random() < 0.6:  # so that the next is a delta
            self.come_to_rest()
            self.publish()
            self.come_to_rest()
        self.rate, end = self.rng.choice([0.02, 0.05, 0.1, 0.3]), self.steps + TURNS
        while self.steps < end:
            self.turn()
        self.rate = 0
        self.restart_trainer()
        for party in self.parties:
            for line in party.lines.values():
                line.down.clear()
        self.come_to_rest()
        last = self.publish()
        self.come_to_rest()
        self.check_all_serve(last)

    def turn(self):
        if self.step() or not self.rate:
            return
        hanging = [member.agent for member in self.trainer.fleet.members.values() if member.attempt]
        if hanging or self.rng.random() < 0.2 or not (self.trainer.is_free and self.publish()):
            for link in self.links:  # which brings new hellos
                if link.peer in hanging or self.rng.random() < 0.2:
                    self.cut(link)
            self.pass_time(1000)
            self.ask(verify=self.rng.random() < 0.3)

    def to_trainer(self, link):
        self._tamper(link.up)
        super().to_trainer(link)

    def to_replica(self, line):
        self._tamper(line.down)
        if not line.party.is_blocked(line):
            super().to_replica(line)

    def _tamper(self, queue):
        """A mutant takes the next message's place, or goes before it."""
        if self.rate and (frames := queue[0]) and not isinstance(frames, _Mutant):
            self.mutator.learn(frames)
            for _ in range(DECODED_ONLY):
                self._decode(self.mutator.mutate(frames))
            weighty = len(frames) > 1 or isinstance(unpack(frames)[0], WorkerHello | Share)
            if self.rng.random() < self.rate * (3 if weighty else 1):
                if self.rng.random() < 0.3:
                    queue.popleft()
                queue.appendleft(_Mutant(self.mutator.mutate(frames)))

    def read(self, frames):
        if not isinstance(frames, _Mutant):
            return unpack(frames)
        try:
            message, payload = unpack(frames)
        except SyncError:
            return None, ()
        if isinstance(message, Welcome) and message.door and message.door[0] != os.getpid():
            return None, ()  # the worker would look at another process's descriptors
        self.seen.update(["delivered", f"delivered {type(message).__name__}"])
        return message, payload

    def _decode(self, frames):
        self.seen["decoded"] += 1
        with contextlib.suppress(SyncError):
            message, payload = unpack(frames)
            if isinstance(message, Patch):
                positions, differences = delta.decode(payload, message.first, message.count, size := 1024)
                inside = positions[0] >= 0 and positions[-1] < size and (np.diff(positions) > 0).all()
                require(inside and len(positions) == len(differences), "a patch was decoded to bad positions")

    def said(self, party, reply):
        if isinstance(reply, Failed) and party.logic is not party.replica.agent:
            self.seen["refused"] += 1
            require(party.logic._staging is None, "a refused update is still staged")

    def check_served(self, replica):
        require(replica.live == self.served[replica], "live bytes changed without a commit")

    def committed(self, replica):
        self.seen["commit"] += 1
        self.served[replica], mirrored = replica.live, []
        for mirror in (worker.mirror for worker in replica.workers):
            for number, piece in enumerate(mirror.needs.slices):
                mirrored += [mirror.bytes_of(number)[: piece.value_bytes], mirror.bytes_of(number)[piece.scale_span]]
        require(replica.live == b"".join(mirrored), "a commit wrote something other than the mirror")

    def chose(self, version, roster):
        """A forged message may hide any label from the lead."""

    def reported(self, version, everyone):
        """The lead has only the replicas' word."""


def run(seeds):
    total = Counter()
    for seed in seeds:
        try:
            total.update(Fuzz(seed).run(), round=1)
        except BaseException as error:
            error.add_note(f"In the first round of `python -m tests.protocol.fuzz 1 {seed}`")
            raise
    del total["most steps to rest"]
    return +total


if __name__ == "__main__":
    torch.set_num_threads(1)
    gc.freeze()  # or each collection walks all of torch
    seconds, first = float(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0
    seen = run([first])  # compiles the kernels
    cap, start, end = psutil.Process().memory_info().vms + MEMORY_BYTES, time.process_time(), time.monotonic() + seconds
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(first + 1)):
        seen += run([seed])
        gc.collect()  # a finished round's shared memory stays mapped until then, and counts against the cap
    for event, times in sorted(seen.items()):
        print(f"{times:>12,}  {event}")
    print(f"No rule was broken, in {time.process_time() - start:.0f} s of CPU time.")
