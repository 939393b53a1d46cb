"""Without a token, a publisher and its replicas admit only processes of their own user."""

import contextlib
import os
import socket
import tempfile
import threading
from pathlib import Path

import pytest

import ckptsync
from ckptsync.receive.receiver import Receiver
from tests.faults import actors
from tests.faults.actors import state
from tests.support import guests
from tests.support.modules import Served, assert_holds, wait_until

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


@contextlib.contextmanager
def serving(handle):
    """A TCP server on loopback, which passes each connection to `handle` on a thread of its own."""

    def quietly(connection):
        with contextlib.suppress(OSError), connection:
            handle(connection)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=quietly, args=(server.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=accept, daemon=True).start()
        yield f"tcp://127.0.0.1:{server.getsockname()[1]}"
        server.shutdown(socket.SHUT_RDWR)


def tunnel_to(address):
    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def forward(near):
        with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as far:
            threading.Thread(target=copy, args=(near, far), daemon=True).start()
            copy(far, near)

    return serving(forward)


def test_a_tunnel_is_refused_on_both_sides_with_the_cure(caplog):
    with ckptsync.Publisher(LOOPBACK) as publisher, tunnel_to(publisher.address) as near:
        with ckptsync.attach(Served(), near):
            wait_until(lambda: f"The publisher at {near} does not take" in caplog.text)
            with pytest.raises(TimeoutError, match=r"0 of 1 .* over TCP.* ssh tunnel, set the same CKPTSYNC_TOKEN"):
                publisher.wait_for(1, timeout=0)


@pytest.mark.parametrize(("variable", "value"), [("CKPTSYNC_TOKEN", "secret"), ("CKPTSYNC_INSECURE", "1")])
def test_a_tunnel_works_with_a_token_or_the_opt_out(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with ckptsync.Publisher(LOOPBACK) as publisher, tunnel_to(publisher.address) as near:
        with ckptsync.attach(module := Served(), near):
            publisher.publish(state("A"), timeout=30)
    assert_holds(module, state("A"))


def test_a_server_that_only_claims_to_be_this_user_is_not_believed(caplog):
    def field(name, value):
        return bytes([len(name)]) + name + len(value).to_bytes(4) + value

    def pose(connection):
        claim = b"localhost:%d:0:1" % os.geteuid()
        ready = b"\x05READY" + field(b"Socket-Type", b"ROUTER") + field(b"Peer-Address", claim)
        connection.sendall(b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(52, b"\0"))
        heard = b""
        while b"READY" not in heard and (data := connection.recv(256)):
            heard += data
        connection.sendall(bytes([4, len(ready)]) + ready + b"\x00\x05hello")
        while connection.recv(256):
            pass

    with serving(pose) as address, ckptsync.attach(Served(), address):
        wait_until(lambda: "is reached over TCP, where its user cannot be told" in caplog.text)
    assert "Ignoring" not in caplog.text  # as it would a message that it had read


def test_the_token_reaches_a_worker_without_crossing_the_engines_rpc(monkeypatch):
    crossed, step, token = [], Receiver.step, "a token to look for"
    monkeypatch.setattr(Receiver, "step", lambda self, *call: crossed.append(call) or step(self, *call))
    with ckptsync.Publisher(LOOPBACK, token=token) as publisher:
        with ckptsync.attach(Served(), publisher.address, token=token):
            assert publisher.publish(state("A"), timeout=30).replicas == 1
    assert "connect" in repr(crossed)
    assert token not in repr(crossed)
