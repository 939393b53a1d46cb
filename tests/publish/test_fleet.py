"""The protocol with no sockets: a fleet, receivers and an agent, and a test that carries their messages."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptsync.engines.module import ModuleEngine
from ckptsync.publish.catalog import Catalog
from ckptsync.publish.encode import Encoder
from ckptsync.publish.fleet import Fleet
from ckptsync.publish.history import History
from ckptsync.publish.omissions import Omissions
from ckptsync.publish.sender import WINDOW, Sender
from ckptsync.publish.snapshot import Snapshot
from ckptsync.publish.sources import shards, stream
from ckptsync.publish.update import Offer, Report, Update
from ckptsync.receive.agent import Agent
from ckptsync.receive.connection import LEAD
from ckptsync.wire.messages import Abort, Ack, Fetch, Patch, Pieces, Serving, Staged, Welcome, pack, unpack
from tests.support.modules import Served, assert_holds, nudged, weights

A, B = weights(1), weights(2)


class Wire:
    def __init__(self, chunk_bytes=4096):
        self.module, self.queue, self.serial = Served(), [], 0
        engine = ModuleEngine(self.module, (128, 128), "float")
        self.receiver, agent = engine._receiver, Agent(engine)
        self.receiver._replica, agent.workers = agent.name, 1
        self.peers = {b"agent": agent.handle, b"worker": self.receiver.handle}
        self.fleet, self.sender = Fleet(self.send), Sender(self.send, "auto", chunk_bytes)
        self.replies, self.most_in_flight = [], 0
        for peer in self.peers:
            self.deliver(peer, Welcome(), ())

    def send(self, peer, head, payload):
        self.queue.append((peer, *unpack([head, *(payload.frames if payload else ())])))

    def deliver(self, peer, message, payload):
        for _, reply in self.peers[peer](LEAD, message, payload):
            self.replies.append((peer, reply))
            self.answer(peer, unpack([pack(reply)])[0])

    def answer(self, peer, reply):
        (self.sender if isinstance(reply, Fetch | Ack | Abort) else self.fleet).handle(peer, reply)

    def offer(self, state, encoding="auto"):
        self.serial += 1
        [member] = self.fleet.members.values()
        catalog = Catalog([member.workers[0].needs])
        snapshot = Snapshot(catalog, History())
        snapshot.divide({piece: (piece,) for piece in member.workers[0].needs.slices}, None)
        Encoder(catalog, encoding != "bf16", keep=snapshot.add).take_all(shards(stream(state), catalog))
        snapshot.finish(None)
        self.sender.add(self.serial, snapshot)
        self.sender._encoding = encoding
        settings = dict(started=0, timeout=10, stall_s=None, min_replicas=None)
        update = Update(serial=self.serial, version=self.serial, encoding=encoding, encoded=snapshot.done, **settings)
        self.fleet.offer(Offer(update, snapshot, (), Omissions()))

    def run(self, rng=None, tamper=lambda payload: payload):
        """With `rng`, chunks overtake each other and some come twice."""
        while self.queue:
            chunks = [i for i, (_, message, _) in enumerate(self.queue) if isinstance(message, Pieces | Patch)]
            self.most_in_flight = max(self.most_in_flight, len(chunks))
            shuffle = rng and chunks and chunks[0] == 0
            peer, message, payload = self.queue.pop(rng.choice(chunks) if shuffle else 0)
            for _ in range(rng.randint(1, 2) if shuffle else 1):
                self.deliver(peer, message, tamper(payload) if payload else payload)
        return [verdict for _, verdict in self.fleet.settle(now=1)]

    def publish(self, state, encoding="auto", **options):
        self.offer(state, encoding)
        [verdict] = self.run(**options)
        return verdict


@settings(max_examples=30)
@given(
    chunk_bytes=st.sampled_from([1024, 4096, 1 << 16, 1 << 20]),
    steps=st.lists(st.tuples(st.sampled_from("AaB"), st.sampled_from(["auto", "bf16", "fp8", "delta"])), max_size=5),
    seed=st.integers(0, 2**32),
)
def test_chunks_of_any_size_in_any_order_give_the_same_result_within_the_window(chunk_bytes, steps, seed):
    wire, rng = Wire(chunk_bytes), random.Random(seed)
    for which, encoding in [("B", "auto"), *steps]:
        state = {"A": A, "a": nudged(A), "B": B}[which]
        assert isinstance(wire.publish(state, encoding, rng=rng), Report)
        assert_holds(wire.module, state)
    assert 0 < wire.most_in_flight <= WINDOW


def flip_a_bit(payload):
    last = np.frombuffer(payload[-1], np.uint8).copy()
    last[len(last) // 2] ^= 1
    return [*payload[:-1], last]


@pytest.mark.parametrize("encoding", ["bf16", "fp8", "delta"])
def test_a_damaged_chunk_is_refused_and_leaves_the_mirror_as_it_was(encoding):
    wire = Wire()
    wire.publish(A)
    before = wire.receiver._mirror.data.copy()
    assert "still serves 1" in str(wire.publish(nudged(A), encoding, tamper=flip_a_bit))
    assert np.array_equal(wire.receiver._mirror.data, before)
    assert_holds(wire.module, A)
    assert wire.publish(nudged(A)).encoding == "delta"
    assert_holds(wire.module, nudged(A))


def test_a_delta_onto_a_corrupted_mirror_is_refused_and_the_next_sync_heals_it():
    wire = Wire()
    wire.publish(A)
    mirror = wire.receiver._mirror
    mirror.bytes_of([piece.name for piece in mirror.needs.slices].index("up.weight"))[100] ^= 1
    assert "do not match the publisher's digest" in str(wire.publish(nudged(A)))
    assert_holds(wire.module, A)
    assert isinstance(wire.publish(nudged(A)), Report)
    assert_holds(wire.module, nudged(A))


def test_replies_to_an_earlier_update_do_not_count_for_a_later_one():
    wire = Wire()
    wire.publish(A)
    stale = [(peer, reply) for peer, reply in wire.replies if isinstance(reply, Ack | Staged | Serving)]
    wire.offer(B)
    queued = len(wire.queue)
    for peer, reply in stale:
        wire.answer(peer, reply)
    assert (len(wire.queue), wire.fleet.settle(now=1)) == (queued, [])
    assert wire.run()[0].version == 2


def test_an_update_that_times_out_while_staging_never_lands():
    wire = Wire()
    wire.publish(A)
    wire.offer(B)
    for _ in range(3):
        wire.deliver(*wire.queue.pop(0))
    [(_, verdict)] = wire.fleet.settle(now=11)
    assert isinstance(verdict, TimeoutError)
    wire.run()
    assert_holds(wire.module, A)
    wire.publish(A | {"steps": torch.tensor(9)})
    assert_holds(wire.module, A | {"steps": torch.tensor(9)})
