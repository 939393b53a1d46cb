"""When `publish` returns, every replica that it knows of serves the version, or is named."""

import contextlib
import ctypes
import subprocess
import sys
import threading

import pytest

import ckptsync
from ckptsync.publish import publisher as publisher_module
from tests.faults import actors
from tests.faults.actors import state
from tests.support.modules import Served, Stuck, assert_holds, wait_until


@pytest.fixture
def publisher():
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(Served(), publisher.address):
        yield publisher


@pytest.fixture
def child(publisher, fork):
    """A second replica, in a process of its own, which serves A."""
    (child := fork()).call(actors.attach, publisher.address)
    publisher.wait_for(2, timeout=60)
    publisher.publish(state("A"), "A")
    return child


def test_a_new_publishers_first_version_reaches_every_running_replica(folder):
    address = f"ipc://{folder}/w"
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(ckptsync.attach(Served(), address)) for _ in range(8)]
        for name in ("A", "B"):
            with ckptsync.Publisher(address) as publisher:
                assert publisher.publish(state(name), name).replicas == 8
                assert {replica.version for replica in replicas} == {name}


def test_a_new_publisher_waits_for_a_replica_that_is_slow_to_redial(folder, fork, monkeypatch):
    monkeypatch.setattr(publisher_module, "NEAR_REDIAL_S", 3 * publisher_module.NEAR_REDIAL_S)  # for a busy machine
    (slow := fork()).call(actors.attach, address := f"ipc://{folder}/w")
    slow.freeze()
    with ckptsync.attach(Served(), address), ckptsync.Publisher(address) as publisher:
        threading.Timer(0.7, slow.thaw).start()
        assert publisher.publish(state("A"), "A").replicas == 2
    slow.call(actors.assert_serves, "A")


def test_a_vanished_replica_fails_one_publish_and_is_then_listed_until_it_is_replaced(publisher, child, fork):
    child.kill()
    with pytest.raises(TimeoutError, match=rf"-{child.process.pid}-\S+ vanished without a goodbye.* serve 'A'"):
        publisher.publish(state("B"), "B", timeout=1)
    for name in ("A", "B"):
        [(straggler, cause)] = publisher.publish(state(name), name, timeout=60).stragglers.items()
        assert f"-{child.process.pid}-" in straggler
        assert "vanished" in cause
    fork().call(actors.attach, publisher.address)
    publisher.wait_for(2, timeout=60)
    assert publisher.publish(state("A"), "A").stragglers == {}


def test_with_min_replicas_a_vanished_replica_is_listed_at_once(publisher, child):
    child.kill()
    [straggler] = publisher.publish(state("B"), "B", min_replicas=1, timeout=60).stragglers
    assert f"-{child.process.pid}-" in straggler


def test_publish_waits_for_a_replacement(publisher, child, fork):
    child.kill()
    pending = publisher.publish(state("B"), "B", wait=False, timeout=60)
    with pytest.raises(TimeoutError):
        pending.result(0.5)
    (successor := fork()).call(actors.attach, publisher.address)
    assert (pending.result(60).replicas, pending.result().stragglers) == (2, {})
    successor.call(actors.assert_serves, "B")


def test_a_replica_that_was_replaced_but_may_still_run_stays_listed(fork, monkeypatch):
    monkeypatch.setattr("ckptsync.transport.zmq.SILENCE_MS", 1000)
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(Served(), publisher.address):
        (child := fork()).call(actors.attach, publisher.address)
        publisher.wait_for(2, timeout=60)
        child.freeze()
        wait_until(lambda: "vanished" in str(publisher.publish(state("A"), "A", min_replicas=1).stragglers))
        with ckptsync.attach(Served(), publisher.address):
            [cause] = publisher.publish(state("B"), "B", timeout=60).stragglers.values()
            assert "another has joined" in cause
            child.thaw()
            wait_until(lambda: publisher.publish(state("B"), "B").replicas == 3)


def test_when_the_only_replica_has_vanished_the_error_names_it(fork):
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher:
        (child := fork()).call(actors.attach, publisher.address)
        publisher.publish(state("A"), "A", timeout=60)
        child.kill()
        with pytest.raises(TimeoutError, match=rf"-{child.process.pid}-\S+ vanished"):
            publisher.publish(state("B"), "B", timeout=1)


def test_a_goodbye_counts_though_the_publisher_reads_it_late(publisher, child):
    child.freeze()
    pending = publisher.publish(state("B"), "B", wait=False, timeout=30)
    child.tell(actors.detach)
    child.thaw()
    ctypes.PyDLL(None).sleep(3)  # it keeps the GIL
    assert pending.result(60).stragglers == {}


def test_the_only_replica_closing_in_a_sync_fails_no_publish():
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher:
        replica = ckptsync.attach(module := Stuck(), publisher.address)
        with module.busy():
            pending = publisher.publish(state("B"), "B", wait=False, timeout=30)
            replica.close()
        assert pending.result(60).replicas == 0
        with ckptsync.attach(module, publisher.address) as replica:
            wait_until(lambda: replica.version == "B")


TRAINER = """
import multiprocessing, sys, torch, ckptsync
from tests.faults.actors import state

def train():
    publisher = ckptsync.Publisher(sys.argv[1])  # never closed
    for name in ("A", "B"):
        publisher.publish(state(name), name, wait=False)

if sys.argv[2] == "script":
    train()
else:
    multiprocessing.get_context("fork").Process(target=train).start()
"""


@pytest.mark.parametrize("kind", ["script", pytest.param("forked process", marks=pytest.mark.long)])
def test_a_script_that_ends_normally_finishes_its_pending_versions(folder, kind):
    with ckptsync.attach(module := Served(), address := f"ipc://{folder}/w") as replica:
        subprocess.run([sys.executable, "-c", TRAINER, address, kind], check=True, timeout=200)
        assert replica.version == "B"
    assert_holds(module, state("B"))


def test_verify_fails_while_a_replica_is_not_on_the_newest_version(publisher):
    def verify():
        command = [sys.executable, "-m", "ckptsync", "status", publisher.address, "--verify"]
        return subprocess.run(command, capture_output=True, text=True, timeout=200)

    publisher.publish(state("A"), "A")
    with ckptsync.attach(Served(), publisher.address, scale="ue8m0"):  # a new format, which has to wait
        publisher.wait_for(2, timeout=60)
        assert (result := verify()).returncode == 1
        assert "never synced, and the newest is 'A'" in result.stdout
        publisher.publish(state("B"), "B")
        assert verify().returncode == 0
