import contextlib
import os
import socket
import stat
from pathlib import Path

import pytest
import zmq

import ckptsync
from ckptsync.transport import Endpoint, dialer, listen
from ckptsync.transport.base import Payload
from ckptsync.transport.zmq import _key_pair
from tests.support.modules import Served, assert_holds, wait_until, weights
from tests.support.peers import accept, eventually


@pytest.fixture
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("s") / "w"


@pytest.mark.parametrize(
    "address", ["127.0.0.1:5557", "tcp://127.0.0.1", "tcp://127.0.0.1:70000", "http://127.0.0.1:1", "ipc://", "", 5557]
)
def test_a_malformed_address_is_refused_with_the_form_to_use(address):
    with pytest.raises(ckptsync.SyncError, match="tcp://HOST:PORT or ipc://PATH"):
        ckptsync.Publisher(address)


def test_an_address_beyond_loopback_needs_a_token_or_an_opt_out(monkeypatch):
    address = "tcp://*:5557"  # only parsed
    with pytest.raises(ckptsync.SyncError, match="CKPTSYNC_TOKEN"):
        Endpoint.parse(address, listening=True)
    with pytest.raises(ckptsync.SyncError, match=r"under 16 characters.*openssl rand"):
        Endpoint.parse(address, "secret", listening=True)
    assert "secret" not in repr(Endpoint.parse(address, "secret" * 3, listening=True))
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
    assert not list(path.parent.iterdir())


def test_a_users_file_is_never_replaced_by_a_socket(path):
    path.write_text("notes")
    with pytest.raises(ckptsync.SyncError, match="not a socket"):
        ckptsync.Publisher(f"ipc://{path}")
    assert path.read_text() == "notes"


def test_a_socket_file_is_private_from_the_start_whatever_the_umask(path, monkeypatch):
    modes, listen = [], socket.socket.listen
    monkeypatch.setattr(
        socket.socket, "listen", lambda s, n: (modes.append(os.stat(s.getsockname()).st_mode), listen(s, n))
    )
    umask = os.umask(0)
    try:
        ckptsync.Publisher(f"ipc://{path}").close()
    finally:
        os.umask(umask)
    assert list(map(stat.S_IMODE, modes)) == [0o600, 0o600]


def test_closing_leaves_a_successors_socket_file_alone(path):
    with ckptsync.Publisher(f"ipc://{path}") as first:
        for file in path.parent.iterdir():
            file.unlink()
        with ckptsync.Publisher(f"ipc://{path}"):
            first.close()
            assert path.exists()


def test_a_token_from_a_file_is_the_same_token_and_a_bad_one_is_not_shown(monkeypatch):
    monkeypatch.setenv("CKPTSYNC_TOKEN", "\ufeffsecret\r\n")
    assert Endpoint.parse("tcp://127.0.0.1:1") == Endpoint.parse("tcp://127.0.0.1:1", "secret")
    for token in ("", " \n", "sec\nret", "secret\udcff", b"secret"):
        with pytest.raises(ckptsync.SyncError, match="one line of printable text") as refusal:
            Endpoint.parse("tcp://127.0.0.1:1", token)
        assert "sec" not in str(refusal.value)


@pytest.mark.parametrize(
    ("ours", "theirs", "we_say", "they_say"),
    [
        ("s3cret", "0ther", "has another token", "as a publisher with another token does"),
        ("s3cret", None, "has no token, and this side has one", "has a token, and this side has none"),
        (None, "0ther", "has a token, and this side has none", "has no token, and this side has one"),
    ],
)
def test_only_a_replica_with_the_same_token_gets_in_and_both_sides_say_why(ours, theirs, we_say, they_say, caplog):
    friend, stranger = Served(), Served()
    with (
        ckptsync.Publisher("tcp://127.0.0.1:0", token=ours) as publisher,
        ckptsync.attach(stranger, publisher.address, token=theirs) as outsider,
        ckptsync.attach(friend, publisher.address, token=ours),
    ):
        publisher.publish(weights(1))
        wait_until(lambda: f"because it {we_say}" in caplog.text and they_say in caplog.text)
        with pytest.raises(TimeoutError, match=rf"1 of 2 .* {we_say}.* same token"):
            publisher.wait_for(2, timeout=0)
        assert not stranger.up.weight.view(dtype=friend.steps.dtype).any()

        publisher.close()
        with ckptsync.Publisher(publisher.address, token=theirs) as corrected:
            corrected.publish(weights(2), timeout=30)
            shown = caplog.text + repr([vars(party) for party in (publisher, corrected, outsider)])
    assert_holds(stranger, weights(2))
    assert "s3cret" not in shown
    assert "0ther" not in shown
    assert_holds(friend, weights(1))


@pytest.mark.parametrize("knows_token", [True, False])
def test_the_publishers_public_key_alone_does_not_get_in(knows_token):
    with ckptsync.Publisher("tcp://127.0.0.1:0", token="secret") as publisher, zmq.Context() as context:
        with context.socket(zmq.DEALER) as peer:
            peer.linger, peer.probe_router = 0, True
            peer.curve_publickey, peer.curve_secretkey = _key_pair("secret" if knows_token else "guess", "replica")
            peer.curve_serverkey = _key_pair("secret", "publisher")[0]
            peer.connect(publisher.address)
            assert bool(peer.poll(10_000 if knows_token else 1000)) == knows_token


def io_threads():
    """The CPU time of each of ZMQ's I/O threads in this process, in clock ticks."""
    found = {}
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has ended
            name, _, fields = (task / "stat").read_text().rpartition(")")
            if "ZMQbg/IO" in name:
                found[task.name] = sum(map(int, fields.split()[11:13]))
    return found


def opened(exits, make, *args):
    """A listener or a dialer, and the threads that came with it."""
    before = set(os.listdir("/proc/self/task"))
    end = exits.enter_context(contextlib.closing(make(*args)))
    return end, set(os.listdir("/proc/self/task")) - before


def shares_of(threads, streams):
    """Of their work, largest first, while each (listener, peer, link) carries 96 MiB."""
    payload, before = Payload([bytes(2 << 20)]), io_threads()
    for _ in range(48):
        for listener, peer, _ in streams:
            assert listener.send(peer, b"chunk", payload)
        for *_, link in streams:
            assert len(eventually(lambda link=link: link.receive(5))[1][1]) == 2 << 20
    spent = [ticks - before[thread] for thread, ticks in io_threads().items() if thread in threads]
    return sorted((ticks / sum(spent) for ticks in spent), reverse=True)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_several_threads_encrypt_for_several_replicas():
    with contextlib.ExitStack() as exits:
        listener, threads = opened(exits, listen, Endpoint("tcp://127.0.0.1:0", "secret"))
        streams = []
        for _ in range(4):  # an agent, then its worker, and so on
            link, _ = opened(exits, dialer, Endpoint(listener.address, "secret"))
            link.dial(listener.address)
            streams.append((listener, accept(listener, link), link))
        assert shares_of(threads, streams[1::2])[0] < 0.8


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_several_threads_decrypt_what_several_ranks_send():
    with contextlib.ExitStack() as exits:
        ranks = [opened(exits, listen, Endpoint("tcp://127.0.0.1:0", "secret"))[0] for _ in range(2)]
        link, threads = opened(exits, dialer, Endpoint(ranks[0].address, "secret"))
        for rank in ranks:
            link.dial(rank.address)
        assert shares_of(threads, [(rank, accept(rank, link), link) for rank in ranks])[0] < 0.8


def test_a_peer_of_another_protocol_is_named_and_does_no_harm(path):
    with ckptsync.Publisher(f"ipc://{path}") as publisher, zmq.Context() as context:
        with context.socket(zmq.DEALER) as peer:
            peer.connect(publisher.address)
            peer.send(b"CKS\x01")
            with pytest.raises(TimeoutError, match="speaks protocol 1"):
                publisher.wait_for(1, timeout=1)
        with ckptsync.attach(Served(), publisher.address):
            assert publisher.publish(weights(1)).replicas == 1
