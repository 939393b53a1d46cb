"""A trainer that waits for replicas says so."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import ckptsync
from ckptsync.publish import audience, rank
from tests.support.modules import Served, wait_until


@pytest.mark.parametrize("scheme", ["ipc", "file"])
def test_a_long_wait_is_logged_once_with_the_address_and_goes_on(scheme, tmp_path_factory, monkeypatch, caplog):
    for module in (audience, rank):
        monkeypatch.setattr(module, "QUIET_S", 0.05)
    address = f"{scheme}://{tmp_path_factory.mktemp('w')}/weights"
    with ThreadPoolExecutor(1) as pool, ckptsync.Publisher(address) as publisher:
        waiting = pool.submit(publisher.wait_for, 1, timeout=120)
        wait_until(lambda: f"120 s for replicas that follow {address}. So far 0 of 1" in caplog.text)
        assert not waiting.done()
        with ckptsync.attach(Served(), address):
            waiting.result()
            publisher.wait_for(1)
    assert caplog.text.count("for replicas that follow") == 1
