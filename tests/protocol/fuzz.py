"""Syncs in which some messages are mutated on their way. `python -m tests.protocol.fuzz SECONDS [FIRST_SEED]`.

No exception but ckptsync's own may arise, a refusal must leave the mirror as it was, and live bytes may change only in
a commit. After each round, an honest trainer's sync must be exact. There is no coverage guidance.
"""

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
from ckptsync.publish.coordinator import HIGHEST_NUMBER
from ckptsync.transport.messages import Changes, Failed, Fetch, Relist, Welcome, WorkerHello, unpack
from ckptsync.weights import delta
from tests.protocol.mutations import Mutator, box_over
from tests.protocol.outside import require
from tests.protocol.world import World

TURNS = 600
DECODED_ONLY = 2  # mutations of each real message that go no further than the decoders
MEMORY_BYTES = 1 << 30  # that a long run may take, beyond what it starts with


class _Mutant(list):
    pass


class Fuzz(World):
    """A forged message may give a version any label, or mix two. But nothing may be written without a commit."""

    def play(self):
        self.mutator, self.served, self.rate = Mutator(self.rng), {}, 0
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
        if self.default_labels and self.trainer.coordinator.highest_label == HIGHEST_NUMBER:  # which was forged
            require("Pass version=" in str(last.verdict), f"a label past the last was not refused: {last.verdict}")
            self.default_labels = False
            last = self.publish()
            self.come_to_rest()
        self.check_all_serve(last)

    def turn(self):
        if self.step() or not self.rate:
            return
        hanging = [member.agent for member in self.trainer.coordinator.members.values() if member.attempt]
        if not self.trainer.is_whole:
            self.restart_trainer()
        elif self.trainer.is_free and self.trainer.roster and not hanging and self.rng.random() < 0.8:
            self.publish()
        elif self.rng.random() < 0.15:  # its layout may be new to the version on offer
            self.stop_replica(self.rng.choice(self.replicas), on_purpose=True)
            self.start_replica(self.rng.choice([1, 2]))
        else:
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
            message = unpack(frames)[0]
            describes = isinstance(message, WorkerHello) or (isinstance(message, Fetch) and message.described)
            weighty = len(frames) > 1 or describes or isinstance(message, Relist)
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
        self.seen["delivered described"] += isinstance(message, Fetch) and message.described is not None
        return message, payload

    def _decode(self, frames):
        self.seen["decoded"] += 1
        with contextlib.suppress(SyncError):
            message, payload = unpack(frames)
            if isinstance(message, Changes) and payload:
                data, size = np.zeros(4096, np.uint8), 256
                delta.apply(box_over(data[:size]), payload[0], message.sizes[:1])
                require(not data[size:].any(), "a frame changed bytes outside its box")

    def said(self, party, reply):
        if isinstance(reply, Failed) and party.logic is not party.replica.agent:
            self.seen["refused"] += 1
            require(party.logic._staging is None, "a refused update is still staged")

    def check_served(self, replica):
        require(replica.live == self.served.get(replica, replica.start_up), "live bytes changed without a commit")

    def committed(self, replica):
        self.seen["commit"] += 1
        self.served[replica] = replica.live
        require(replica.live == replica.mirrored, "a commit wrote something other than the mirror")

    def chose(self, version, label):
        """A forged message may hide any label from the lead."""

    def reported(self, version):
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
