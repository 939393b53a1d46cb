import os
import socket
import stat

import pytest
import zmq

import ckptsync
from ckptsync.transport import Endpoint
from ckptsync.transport.zmq import _key_pair
from tests.support.modules import Served, assert_holds, weights


@pytest.fixture
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("s") / "w"


@pytest.mark.parametrize(
    "address", ["127.0.0.1:5557", "tcp://127.0.0.1", "tcp://127.0.0.1:70000", "http://127.0.0.1:1", "ipc://", "", None]
)
def test_a_malformed_address_is_refused_with_the_form_to_use(address):
    with pytest.raises(ckptsync.SyncError, match="tcp://HOST:PORT or ipc://PATH"):
        ckptsync.Publisher(address)


def test_an_address_beyond_loopback_needs_a_token_or_an_opt_out(monkeypatch):
    address = "tcp://*:5557"  # only parsed
    with pytest.raises(ckptsync.SyncError, match="CKPTSYNC_TOKEN"):
        Endpoint.parse(address, listening=True)
    assert "secret" not in repr(Endpoint.parse(address, "secret", listening=True))
    monkeypatch.setenv("CKPTSYNC_INSECURE", "1")
    assert Endpoint.parse(address, listening=True).address == address


def test_a_second_publisher_on_an_address_is_refused(path):
    for address in ("tcp://localhost:0", f"ipc://{path}"):
        with ckptsync.Publisher(address) as first:
            with pytest.raises(ckptsync.SyncError, match=r"already (in use|listens)"):
                ckptsync.Publisher(first.address)


def test_a_socket_file_is_private_replaces_a_stale_one_and_is_removed(path):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    with ckptsync.Publisher(f"ipc://{path}"):
        assert stat.S_IMODE(os.stat(path).st_mode) == 0o600
    assert not path.exists()


def test_a_users_file_is_never_replaced_by_a_socket(path):
    path.write_text("notes")
    with pytest.raises(ckptsync.SyncError, match="not a socket"):
        ckptsync.Publisher(f"ipc://{path}")
    assert path.read_text() == "notes"


@pytest.mark.parametrize(("ours", "theirs"), [("secret", "other"), ("secret", None), (None, "secret")])
def test_only_a_replica_with_the_same_token_gets_in(ours, theirs):
    friend, stranger = Served(), Served()
    with (
        ckptsync.Publisher("tcp://127.0.0.1:0", token=ours) as publisher,
        ckptsync.attach(stranger, publisher.address, token=theirs),
        ckptsync.attach(friend, publisher.address, token=ours),
    ):
        with pytest.raises(TimeoutError, match=r"1 of 2 .* same token"):
            publisher.wait_for(2, timeout=2)
        publisher.publish(weights(1))
    assert_holds(friend, weights(1))
    assert not stranger.up.weight.view(dtype=friend.steps.dtype).any()


@pytest.mark.parametrize("knows_token", [True, False])
def test_the_publishers_public_key_alone_does_not_get_in(knows_token):
    with ckptsync.Publisher("tcp://127.0.0.1:0", token="secret") as publisher, zmq.Context() as context:
        with context.socket(zmq.DEALER) as peer:
            peer.linger, peer.probe_router = 0, True
            peer.curve_publickey, peer.curve_secretkey = _key_pair("secret" if knows_token else "guess", "replica")
            peer.curve_serverkey = _key_pair("secret", "publisher")[0]
            peer.connect(publisher.address)
            assert bool(peer.poll(10_000 if knows_token else 1000)) == knows_token


def test_a_peer_of_another_protocol_is_named_and_does_no_harm():
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, zmq.Context() as context:
        with context.socket(zmq.DEALER) as peer:
            peer.connect(publisher.address)
            peer.send(b"CKS\x01")
            with pytest.raises(TimeoutError, match="speaks protocol 1"):
                publisher.wait_for(1, timeout=1)
        with ckptsync.attach(Served(), publisher.address):
            assert publisher.publish(weights(1)).replicas == 1
