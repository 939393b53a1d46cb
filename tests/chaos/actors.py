"""What the forked processes do: a trainer that publishes without end, and plain modules that answer requests."""

import collections
import logging
import os
import random
import threading
import time
import types

import torch
import xxhash
from safetensors.torch import load_file
from torch import nn

import ckptsync
from ckptsync.quant.scheme import Scheme
from ckptsync.transport import zmq
from tests.chaos.network import move_to
from tests.chaos.record import CONTENTS, Label, checkpoint_of, violation
from tests.faults import actors
from tests.support import traps
from tests.support.modules import FP8, checkpoint

SILENCE_S = 2  # in place of a minute, so that long faults end connections
TIMEOUT_S = 1.5
TAMPERED = "model.layers.1.mlp.down_proj.weight"

here = types.SimpleNamespace(counts=collections.Counter(), label=Label(0, 0), tamper=False, replica=None)


def digest(state):
    return {name: xxhash.xxh3_64_intdigest(tensor.view(torch.uint8).numpy()) for name, tensor in state.items()}


class Model(nn.Module):
    """Has the served model's tensors. Its answer to a request is its label, and a digest of each."""

    def __init__(self, state):
        super().__init__()
        for name, tensor in state.items():
            owner, (*path, leaf) = self, name.split(".")
            for part in path:
                if not hasattr(owner, part):
                    owner.add_module(part, nn.Module())
                owner = getattr(owner, part)
            if name.endswith("_proj.weight"):
                owner.weight_scale_inv = nn.Parameter(torch.ones(Scheme().grid(tensor.shape)), requires_grad=False)
                tensor = tensor.to(FP8)
            owner.register_parameter(leaf, nn.Parameter(tensor.clone(), requires_grad=False))
        self.load_state_dict(checkpoint(state, self))

    def forward(self):
        return here.replica.version, digest(self.state_dict())


def warm_up():
    actors.warm_up()
    zmq.SILENCE_MS = SILENCE_S * 1000
    here.states = [load_file(checkpoint_of(content) / "model.safetensors") for content in range(CONTENTS)]
    here.model = Model(here.states[0])
    here.digests = [digest(checkpoint(state, here.model)) for state in here.states]  # by the reference quantizer


def move_in(name, namespace):
    move_to(namespace)
    here.name = name
    logging.basicConfig(format=f"%(asctime)s {name}[%(process)d] %(message)s")
    threading.excepthook = lambda args: violation("crash", name, f"{args.thread.name}: {args.exc_value!r}")


def status():
    counts, here.counts = here.counts, collections.Counter()
    return here.label, collections.Counter(dict(counts))


def serve(address):
    here.replica = ckptsync.attach(here.model, address)
    threading.Thread(target=_ask).start()


def _ask():
    while True:
        time.sleep(0.02)
        try:
            text, held = here.model()
        except Exception as error:
            violation("failed request", here.name, repr(error))
            continue
        if wrong := held.items() - here.digests[(label := Label.parse(text)).content].items():
            violation("mixed version", here.name, f"{label} differs in {sorted(dict(wrong))}")
        here.label = label
        here.counts["module requests"] += 1


def open_publisher(address, encoding, shares_memory):
    os.environ["CKPTSYNC_SHARED_MEMORY"] = str(int(shares_memory))
    here.publisher = ckptsync.Publisher(address, encoding=encoding)
    here.publisher._hub.sender._chunk_bytes = 256 << 10  # so that the tiny model takes more than a window of chunks


def train(first, rank, size):
    here.label = first
    threading.Thread(target=_train, args=(first, rank, size)).start()


def _train(label, rank, size):
    choices = random.Random(str(label))  # the same on every rank
    while True:
        here.label = label = Label(label.job, label.step + 1)
        state = here.states[label.content]
        if here.tamper:
            state = state | {TAMPERED: here.states[label.content ^ 1][TAMPERED]}
        options = choices.choice([{}, {}, {"min_replicas": 1}, {"min_replicas": 1, "wait": False}])
        try:
            own = dict(list(state.items())[rank::size])
            outcome = here.publisher.publish(own, str(label), timeout=TIMEOUT_S, **options)
            time.sleep(choices.uniform(0, 0.2))
            here.counts["versions served"] += isinstance(outcome, ckptsync.Report) or not outcome.exception()
        except ckptsync.SyncError as error:
            logging.error("publish raised: %s", error)
            here.counts["publishes that raised"] += 1


def arm_for(point, pid):
    """Only for a message to the replica whose agent has this pid."""
    peers = here.publisher._hub._fleet.peers
    traps.arm(point, lambda peer: peer in peers and f"-{pid}-" in peers[peer].name)


def tamper(on):
    here.tamper = on


def halt():
    here.replica._agent.engine.halt()
