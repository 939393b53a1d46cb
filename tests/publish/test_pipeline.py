"""Encoding, sending and staging overlap, and a version is still all or nothing."""

import gc
import os
import stat
import weakref

import pytest
import torch

import ckptsync
from benchmarks.workload import served_module
from ckptsync.replica.mirror import Mirror
from ckptsync.transport import shared
from tests.support.modules import Served, assert_holds, wait_until, weights


def version(seed):
    generator = torch.Generator().manual_seed(seed)
    return {f"{n}.weight": torch.randn(1024, 4096, generator=generator).bfloat16() for n in range(8)}


@pytest.fixture(scope="module")
def versions():
    return version(1), version(2)


@pytest.fixture
def synced(versions):
    module = served_module(versions[0])
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(module, publisher.address) as replica:
        publisher.publish(versions[0])
        yield publisher, module, replica


@pytest.fixture
def writes(monkeypatch):
    seen, write = [], Mirror.write
    monkeypatch.setattr(Mirror, "write", lambda *args: (write(*args), seen.append(args[2])))
    return seen


@pytest.mark.parametrize("ending", ["whole", "nan", "missing", "raises", "interrupted"])
def test_a_replica_stages_while_the_source_is_read_and_keeps_it_only_if_all_is_well(synced, versions, writes, ending):
    (publisher, module, replica), (old, new) = synced, versions

    def source():
        *first, (name, last) = reversed(new.items())
        yield from first
        wait_until(lambda: writes)
        if ending in ("raises", "interrupted"):
            raise {"raises": ZeroDivisionError, "interrupted": KeyboardInterrupt}[ending]
        if ending != "missing":
            yield name, last * torch.nan if ending == "nan" else last

    if ending == "whole":
        publisher.publish(source())
        assert_holds(module, new)
        return
    with pytest.raises({"raises": ZeroDivisionError, "interrupted": KeyboardInterrupt}.get(ending, ValueError)):
        publisher.publish(source())
    assert replica.version == 1
    assert_holds(module, old)
    report = publisher.publish(old)
    assert (report.version, report.wire_bytes < 200) == (2, True)  # the mirror went back too


def test_without_waiting_host_weights_are_read_and_checked_before_the_call_returns(synced, versions):
    (publisher, module, _), state = synced, {name: weight.clone() for name, weight in versions[1].items()}
    pending = publisher.publish(state, wait=False)
    for weight in state.values():
        weight[7, 9] = torch.inf
    pending.result()
    assert_holds(module, versions[1])
    with pytest.raises(ValueError, match=r"0.weight has 1 infinite value \(first at \[7, 9\]\)"):
        publisher.publish(state, wait=False)


@pytest.mark.parametrize("how", ["on", "off", "another machine"])
def test_whole_tensors_go_through_shared_memory_where_the_worker_can_open_it(versions, monkeypatch, how):
    read, frames = [], shared.RingReader.read
    monkeypatch.setattr(shared.RingReader, "read", lambda view, *span: read.append(span) or frames(view, *span))
    monkeypatch.setenv("CKPTSYNC_SHARED_MEMORY", "0" if how == "off" else "1")
    module = served_module(versions[0])
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher:
        if how == "another machine":  # where those numbers are some other file's
            publisher._loop._ring.door = publisher._loop._ring.door._replace(name="ckptsync-other")
        with ckptsync.attach(module, publisher.address):
            report = publisher.publish(versions[0])
    assert_holds(module, versions[0])
    assert report.wire_bytes > 32 << 20
    assert (sum(stop - start for start, stop in read) > 32 << 20) if how == "on" else not read


def test_shared_memory_is_private_and_ends_with_its_ring():
    ring = shared.Ring()
    assert stat.S_IMODE(os.fstat(ring.door.descriptor).st_mode) == 0o600
    assert shared.RingReader.open(ring.door)
    ring.close()
    assert shared.RingReader.open(ring.door) is None


def test_an_old_version_is_freed_without_the_garbage_collector():
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(Served(), publisher.address):
        gc.disable()
        try:
            publisher.publish(weights(0), wait=False).result()
            first = weakref.ref(publisher._passes.mirror.log[0])
            for seed in (1, 2):
                publisher.publish(weights(seed), wait=False).result()
            wait_until(lambda: first() is None)
        finally:
            gc.enable()
