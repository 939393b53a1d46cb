import fcntl
import os

import pytest

import ckptsync
from ckptsync.transport.shared import SLOT_BYTES, SLOTS, Ring, RingReader
from tests.support.modules import Served, assert_holds, weights


@pytest.fixture(autouse=True)
def python_built_against_old_headers(monkeypatch):
    for module, prefixes in ((os, ("memfd_", "MFD_")), (fcntl, ("F_ADD_SEALS", "F_GET_SEALS", "F_SEAL_"))):
        for name in [name for name in vars(module) if name.startswith(prefixes)]:
            monkeypatch.delattr(module, name)


def test_a_python_without_memfd_create_syncs_through_shared_memory():
    with (
        ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
        ckptsync.attach(module := Served(), publisher.address) as replica,
    ):
        publisher.publish(weights(1))
        assert replica._agent.engine._receiver._rings
    assert_holds(module, weights(1))


def test_a_slot_is_read_in_place_and_is_free_once_nothing_refers_to_it():
    ring = Ring()
    try:
        view, slots = RingReader.open(ring.door), [ring.take() for _ in range(SLOTS)]
        assert ring.take() is None
        for number in range(SLOTS):
            slots[number].memory[-2:] = number
        ends = [slot.start + SLOT_BYTES for slot in slots]
        assert [view.read(end - 2, end).tolist() for end in ends] == [[number] * 2 for number in range(SLOTS)]
        assert not view.read(0, 1).flags.writeable
        for span in ((-1, 1), (2, 1), (0, max(ends) + 1)):
            with pytest.raises(ckptsync.SyncError, match="of shared memory"):
                view.read(*span)

        start, tail = slots[3].start, slots[3].memory[5:][5:]
        del slots[3]
        assert ring.take() is None
        del tail
        assert ring.take().start == start
    finally:
        ring.close()


def test_a_ring_cannot_shrink_under_its_readers_and_no_child_inherits_it():
    ring = Ring()
    try:
        assert not os.get_inheritable(ring.door.descriptor)
        with pytest.raises(PermissionError):
            os.ftruncate(ring.door.descriptor, 0)
    finally:
        ring.close()
