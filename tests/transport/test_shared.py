import fcntl
import os

import pytest

import ckptsync
from ckptsync.transport.shared import Ring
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
        assert replica._agent.engine._receiver._views
    assert_holds(module, weights(1))


def test_a_ring_cannot_shrink_under_its_readers_and_no_child_inherits_it():
    ring = Ring()
    try:
        assert not os.get_inheritable(ring.door.descriptor)
        with pytest.raises(PermissionError):
            os.ftruncate(ring.door.descriptor, 0)
    finally:
        ring.close()
