"""Encoding, sending and staging overlap, and a version is still all or nothing."""

import gc
import os
import stat
import threading
import weakref

import numpy as np
import pytest
import torch

import ckptsync
from benchmarks.workload import served_module
from ckptsync.publish import encode
from ckptsync.receive.mirror import Mirror
from ckptsync.transport import shared
from ckptsync.transport.base import Payload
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


def test_without_waiting_host_weights_are_only_copied_and_checked(synced, versions, monkeypatch):
    (publisher, module, _), state = synced, {name: weight.clone() for name, weight in versions[1].items()}
    release, quantize = threading.Event(), encode.quantize_into
    monkeypatch.setattr(encode, "quantize_into", lambda *args: release.wait(30) and quantize(*args))
    pending = publisher.publish(state, wait=False)
    for weight in state.values():
        weight[7, 9] = torch.inf
    release.set()
    pending.result()
    assert_holds(module, versions[1])
    with pytest.raises(ValueError, match=r"0.weight has 1 infinite value \(first at \[7, 9\]\)"):
        publisher.publish(state, wait=False)


def test_without_room_for_a_copy_the_trainer_waits_for_the_quantizer(synced, versions, monkeypatch):
    (publisher, module, _), threads, quantize = synced, set(), encode.quantize_into
    monkeypatch.setattr(encode, "available_bytes", lambda: 80 << 20)
    monkeypatch.setattr(encode, "quantize_into", lambda *args: threads.add(threading.get_ident()) or quantize(*args))
    publisher.publish(versions[1], wait=False).result()
    assert_holds(module, versions[1])
    assert threading.get_ident() in threads
    assert len(threads) == 2


@pytest.mark.parametrize("how", ["on", "off", "another machine"])
def test_whole_tensors_go_through_shared_memory_where_the_worker_can_open_it(versions, monkeypatch, how):
    read, frames = [], shared.View.frames
    monkeypatch.setattr(shared.View, "frames", lambda view, spans: read.extend(spans) or frames(view, spans))
    monkeypatch.setenv("CKPTSYNC_SHARED_MEMORY", "0" if how == "off" else "1")
    module = served_module(versions[0])
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher:
        if how == "another machine":  # where those numbers are some other file's
            publisher._hub._ring.door = publisher._hub._ring.door._replace(name="ckptsync-other")
        with ckptsync.attach(module, publisher.address):
            report = publisher.publish(versions[0])
    assert_holds(module, versions[0])
    assert report.wire_bytes > 32 << 20
    assert (sum(stop - start for start, stop in read) > 32 << 20) if how == "on" else not read


def test_a_slot_is_private_shared_by_its_readers_and_reused_only_after_the_last():
    ring = shared.Ring()
    assert stat.S_IMODE(os.fstat(ring.door.descriptor).st_mode) == 0o600
    view, payloads = shared.View.open(ring.door), [Payload([np.full(5, n, np.uint8)]) for n in range(shared.SLOTS + 1)]
    spans = [ring.put(payload, ("first", n)) for n, payload in enumerate(payloads)]
    assert (spans[-1], ring.put(payloads[3], "second")) == (None, spans[3])
    ring.release(("first", 3))
    assert ring.put(payloads[-1], "third") is None
    assert [bytes(view.frames(own)[0]) for own in spans[:-1]] == [bytes([n] * 5) for n in range(shared.SLOTS)]
    ring.release("second")
    assert ring.put(payloads[-1], "third") == spans[3]
    ring.close()
    assert shared.View.open(ring.door) is None


def test_a_deferred_version_is_freed_without_the_garbage_collector():
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(Served(), publisher.address):
        gc.disable()
        try:
            publisher.publish(weights(0), wait=False).result()
            first = weakref.ref(publisher._hub.head.snapshot)
            for seed in (1, 2):
                publisher.publish(weights(seed), wait=False).result()
            wait_until(lambda: first() is None)
        finally:
            gc.enable()
