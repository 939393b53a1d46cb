"""Either side is killed, frozen or restarted. Partitions need namespaces, so they are in tests/chaos."""

import pytest

import ckptsync
from ckptsync.transport import zmq
from tests.faults import actors
from tests.faults.actors import state
from tests.support import traps
from tests.support.modules import Served, assert_holds, wait_until


@pytest.fixture
def publisher():
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(Served(), publisher.address):
        yield publisher


def join(fork, publisher):
    """A second replica, in a process of its own, which serves A."""
    (child := fork()).call(actors.attach, publisher.address)
    publisher.wait_for(2, timeout=60)
    assert publisher.publish(state("A"), "A").stragglers == {}
    return child


def assert_catches_up(child, name):
    wait_until(lambda: child.call(actors.version) == name)
    child.call(actors.assert_serves, name)


def test_a_frozen_replica_is_named_and_left_behind_and_then_catches_up(publisher, fork):
    child = join(fork, publisher)
    child.freeze()
    with pytest.raises(TimeoutError, match=rf"Replica \S+-{child.process.pid}-\S+ has not .* still serves 'A'"):
        publisher.publish(state("A+"), "A+", timeout=0.5)
    report = publisher.publish(state("B"), "B", min_replicas=1)
    [(name, cause)] = report.stragglers.items()
    assert f"-{child.process.pid}-" in name
    assert (report.replicas, cause) == (1, "It has not received it all. It still serves 'A'.")
    child.thaw()
    assert_catches_up(child, "B")


def test_a_replica_that_stays_silent_is_dropped_and_comes_back_by_itself(fork, monkeypatch):
    monkeypatch.setattr(zmq, "SILENCE_MS", 2000)
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(Served(), publisher.address):
        child = join(fork, publisher)
        child.freeze()
        with pytest.raises(ckptsync.SyncError, match="vanished without a goodbye"):
            publisher.publish(state("B"), "B", timeout=4)
        assert publisher.publish(state("A+"), "A+").replicas == 1
        child.thaw()
        assert_catches_up(child, "A+")


@pytest.mark.parametrize("point", traps.REPLICA_POINTS)
def test_a_sync_whose_replica_is_killed_ends_with_its_successor(publisher, fork, point):
    child = join(fork, publisher)
    child.call(traps.arm, point)
    pending = publisher.publish(state("B"), "B", wait=False, timeout=30)
    assert child.call(traps.sprung, 60)
    child.kill()
    assert not pending.done()
    (child := fork()).call(actors.attach, publisher.address)
    assert (pending.result(60).replicas, pending.result().stragglers) == (2, {})
    child.call(actors.assert_serves, "B")


@pytest.mark.parametrize("point", traps.TRAINER_POINTS)
def test_a_trainer_that_is_killed_in_a_sync_resumes_from_an_older_checkpoint(fork, folder, point):
    module, trainer = Served(), fork()
    address = trainer.call(actors.open_publisher, f"ipc://{folder}/w")
    with ckptsync.attach(module, address) as replica:
        for name in ("A", "A+"):
            trainer.call(actors.publish, name)
        trainer.call(traps.arm, point)
        trainer.call(actors.publish_in_background, "B")
        assert trainer.call(traps.sprung, 60)
        trainer.kill()
        with ckptsync.Publisher(address) as successor:
            successor.wait_for(1, timeout=60)
            assert replica.version in (("A+", "B") if point == "Commit" else ("A+",))
            assert_holds(module, state(replica.version))
            successor.publish(state("A"), "A")
        assert replica.version == "A"
    assert_holds(module, state("A"))


@pytest.mark.parametrize("address", ["tcp://127.0.0.1:0", "ipc://{}/w"])
def test_a_frozen_trainer_keeps_its_address_and_holds_up_no_replica(fork, folder, address):
    module, trainer = Served(), fork()
    address = trainer.call(actors.open_publisher, address.format(folder))
    with ckptsync.attach(module, address):
        trainer.call(actors.publish, "A")
        trainer.call(traps.arm, "chunk")
        trainer.call(actors.publish_in_background, "B")
        assert trainer.call(traps.sprung, 60)
        trainer.freeze()
        with pytest.raises(ckptsync.SyncError, match=r"already (in use|listens).* Stop"):
            ckptsync.Publisher(address)
        module(module.gain.float())
    assert_holds(module, state("A"))

    with ckptsync.attach(module, address) as replica:
        trainer.thaw()
        trainer.call(traps.release)
        wait_until(lambda: replica.version in ("A", "B"))
        trainer.call(actors.publish, "A+")
    assert_holds(module, state("A+"))
