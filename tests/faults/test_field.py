"""Faults from other projects' bug reports that the oracle would not name, each on its smallest input."""

import pytest

import ckptsync
from ckptsync.replica.mirror import Mirror
from tests.support.engines import Setup, assert_same, observe
from tests.support.modules import Served, assert_holds, weights

MLA, WITNESS = Setup("mla"), {"worker_extension_cls": "tests.faults.witness.FieldWitness"}


@pytest.fixture(scope="module")
def llm(zoo):
    for version in "AB":
        zoo.cold(MLA, version)
    with zoo.start(MLA, "bf16", **WITNESS) as llm:
        yield llm


@pytest.fixture
def publisher(llm, zoo):
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(llm, publisher.address):
        publisher.publish(zoo.bf16(MLA, "A"), version=1)
        yield publisher


@pytest.mark.parametrize(
    ("sent", "followers"),
    [("kv_b_proj.weight", {"weight", "weight_scale_inv", "W_UV", "W_UK_T"}), ("e_score_correction_bias", None)],
)
def test_one_tensor_arrives_with_all_that_derives_from_it_at_the_old_addresses(llm, zoo, publisher, sent, followers):
    [old], [new] = (zoo.cold(MLA, version).contents for version in "AB")
    addresses = llm.collective_rpc("addresses")
    publisher.publish({name: t for name, t in zoo.tensors(MLA, "B").items() if name.endswith(sent)}, partial=True)
    [live] = llm.collective_rpc("contents")
    changed = {name: content for name, content in live.items() if content != old[name]}
    assert {name.rpartition(".")[2] for name in changed} == (followers or {sent})
    assert changed.items() <= new.items()
    assert llm.collective_rpc("addresses") == addresses


def test_a_prefix_cache_that_cannot_be_reset_fails_the_sync(llm, zoo, publisher):
    llm.collective_rpc("refuse_next_cache_reset")
    with pytest.raises(ckptsync.SyncError, match=r"Failed to reset .* still serves 1"):
        publisher.publish(zoo.bf16(MLA, "B"))
    assert_same(observe(llm), zoo.cold(MLA, "A"))
    publisher.publish(zoo.bf16(MLA, "B"))
    assert_same(observe(llm), zoo.cold(MLA, "B"))


@pytest.mark.long
def test_parameters_keep_their_identity_and_their_loader(zoo):
    setup = Setup("dense", 2, relayout=True)
    with zoo.start(setup, "bf16", **WITNESS) as llm, ckptsync.Publisher("tcp://127.0.0.1:0") as publisher:
        before = llm.collective_rpc("parameters")
        assert all(rank["model.layers.0.self_attn.qkv_proj.weight"][1] for rank in before)
        with ckptsync.attach(llm, publisher.address):
            for version in "BA":
                assert publisher.publish(zoo.bf16(setup, version)).commit == "reload"
                assert llm.collective_rpc("parameters") == before


def test_a_replica_that_raises_on_the_second_chunk_gives_the_trainer_its_cause(monkeypatch):
    write, chunks = Mirror.write, []

    def faulty(mirror, *args):
        chunks.append(mirror)
        if len(chunks) == 2:
            raise OSError("planted fault")
        write(mirror, *args)

    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(module := Served(), publisher.address):
        publisher._loop.sender.chunk_bytes = 4096
        publisher.publish(weights(1))
        monkeypatch.setattr(Mirror, "write", faulty)
        with pytest.raises(ckptsync.SyncError, match=r"OSError: planted fault. It still serves 1"):
            publisher.publish(weights(2))
        assert_holds(module, weights(1))
