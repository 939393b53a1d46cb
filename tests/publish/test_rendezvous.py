"""A Publisher that is given no address."""

import subprocess
import sys

import pytest

import ckptsync
from tests.chaos.network import isolated, why_not
from tests.conftest import ROOT
from tests.support.modules import Served, assert_holds, weights


@pytest.mark.parametrize("token", [None, "a token of the user's"])
def test_it_listens_on_loopback_and_any_target_can_follow_it(token):
    module = Served()
    with ckptsync.Publisher(token=token) as publisher, ckptsync.attach(module, publisher):
        assert publisher.address.startswith("tcp://127.0.0.1:")
        publisher.publish(weights(1), timeout=60)
    assert_holds(module, weights(1))


def test_a_second_token_is_refused():
    with ckptsync.Publisher() as publisher, pytest.raises(ckptsync.SyncError, match="Leave out token="):
        ckptsync.attach(Served(), publisher, token="another")


@pytest.mark.long
def test_ranks_on_two_machines_find_each_other_and_share_a_token_that_the_store_never_sees():
    if reason := why_not():
        pytest.skip(reason)
    subprocess.run(isolated(sys.executable, "-m", "tests.support.two_machines"), cwd=ROOT, check=True, timeout=900)
