"""Without a token, a publisher and its replicas admit only processes of their own user."""

import os
import tempfile
from pathlib import Path

import pytest

import ckptsync
from ckptsync.replica.commit import Committer
from tests.faults import actors
from tests.faults.actors import state
from tests.support import guests
from tests.support.modules import Served, assert_holds, wait_until
from tests.support.proxies import keep_open, posing_as, tunnel_to

LOOPBACK, OTHER = "tcp://127.0.0.1:0", 54321


@pytest.fixture
def other(fork):
    """A process of another user."""
    process = fork()
    process.call(guests.keep_log)
    try:
        process.call(guests.become, OTHER)
    except OSError:
        pytest.skip("only root can start a process as another user")
    return process


@pytest.fixture
def common():
    """A folder in which anyone may make files, as in /tmp."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o1777)
        yield Path(name)


def test_another_user_cannot_read_the_weights(other):
    with ckptsync.Publisher(LOOPBACK) as publisher, ckptsync.attach(Served(), publisher.address):
        other.call(actors.attach, publisher.address)
        wait_until(lambda: "CKPTSYNC_TOKEN" in other.call(guests.logged))
        assert publisher.publish(state("A")).replicas == 1
        with pytest.raises(TimeoutError, match=f"runs as user {OTHER}.* CKPTSYNC_TOKEN"):
            publisher.wait_for(2, timeout=0)
        assert other.call(actors.version) is None


@pytest.mark.parametrize("address", [LOOPBACK, "ipc://{}/w"])
def test_another_user_who_took_the_address_cannot_replace_them(other, common, address, caplog):
    other.call(guests.set_environment, CKPTSYNC_INSECURE="1")  # so its own side turns nobody away
    address = other.call(actors.open_publisher, address.format(common))
    with ckptsync.attach(Served(), address) as replica:
        wait_until(lambda: f"runs as user {OTHER}" in caplog.text)
        with pytest.raises(TimeoutError, match="0 of 1"):
            other.call(actors.publish, "A", 0.5)
        assert replica.version is None


def test_a_path_of_another_user_is_named_as_such(other, common):
    with ckptsync.Publisher(address := f"ipc://{common}/w"):
        with pytest.raises(ckptsync.SyncError, match="Another user has taken"):
            other.call(actors.open_publisher, address)
        other.call(actors.attach, address)
        wait_until(lambda: "belongs to another user" in other.call(guests.logged))


def test_a_token_lets_two_users_work_together(other):
    address = other.call(actors.open_publisher, LOOPBACK, token="secret")
    with ckptsync.attach(module := Served(), address, token="secret"):
        other.call(actors.publish, "A")
    assert_holds(module, state("A"))


def test_the_same_user_needs_no_folder_in_common(fork):
    trainer = fork()
    trainer.call(guests.set_environment, **dict.fromkeys(("HOME", "TMPDIR", "XDG_RUNTIME_DIR"), "/nonexistent"))
    with ckptsync.attach(module := Served(), trainer.call(actors.open_publisher, LOOPBACK)):
        trainer.call(actors.publish, "A")
    assert_holds(module, state("A"))


def test_another_users_tunnel_is_refused_with_the_cure(other):
    with ckptsync.Publisher(LOOPBACK) as publisher:
        other.call(actors.attach, other.call(keep_open, tunnel_to, publisher.address))
        wait_until(lambda: "does not take" in other.call(guests.logged))

        def names_the_user():  # a try that the tunnel has already dropped shows no user, and the next one does
            with pytest.raises(TimeoutError, match=r"0 of 1 .* set the same CKPTSYNC_TOKEN") as refusal:
                publisher.wait_for(1, timeout=0)
            return f"runs as user {OTHER}" in str(refusal.value)

        wait_until(names_the_user)


@pytest.mark.parametrize("setting", [{}, {"CKPTSYNC_TOKEN": "secret"}, {"CKPTSYNC_INSECURE": "1"}], ids=str)
def test_a_tunnel_of_ones_own_works(monkeypatch, setting):
    for variable, value in setting.items():
        monkeypatch.setenv(variable, value)
    with ckptsync.Publisher(LOOPBACK) as publisher, tunnel_to(publisher.address) as near:
        with ckptsync.attach(module := Served(), near):
            publisher.publish(state("A"), timeout=30)
    assert_holds(module, state("A"))


def test_a_server_that_only_claims_to_be_this_user_is_not_believed(other, caplog):
    with ckptsync.attach(Served(), other.call(keep_open, posing_as, os.geteuid())):
        wait_until(lambda: f"runs as user {OTHER}" in caplog.text)
    assert "Ignoring" not in caplog.text  # as it would a message that it had read


def test_the_token_reaches_a_worker_without_crossing_the_engines_rpc(monkeypatch):
    crossed, step, token = [], Committer.step, "a token to look for"
    monkeypatch.setattr(Committer, "step", lambda self, *call: crossed.append(call) or step(self, *call))
    with ckptsync.Publisher(LOOPBACK, token=token) as publisher:
        with ckptsync.attach(Served(), publisher.address, token=token):
            assert publisher.publish(state("A"), timeout=30).replicas == 1
    assert "connect" in repr(crossed)
    assert token not in repr(crossed)
