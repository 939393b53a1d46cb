"""Two hosts, each with its own name, /etc/hosts and network. Nothing leads out of them. test_hosts.py runs this."""

import contextlib
import ctypes
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import ckptsync
from ckptsync.transport import Endpoint, dialer, listen
from ckptsync.transport.siblings import leads_to, reachable, sibling
from tests.chaos import network
from tests.support.modules import Served, assert_holds, wait_until, weights

CLONE_NEWNS, CLONE_NEWUTS = 0x20000, 0x4000000
TOKEN, PORT = "long enough to cross a network", 5557
IPV4, IPV6 = "10.0.0.1 trainer\n", "fd00::1 trainer\n"
DEBIAN = "127.0.1.1 trainer.example trainer\n"


class Host:
    """A thread in namespaces of its own, which the threads that it starts inherit."""

    def __init__(self, name, number, folder):
        self._machine, self._thread, self.hosts = network.Machine(name, number), ThreadPoolExecutor(1), folder / name
        self.hosts.touch()
        (lookups := folder / "nsswitch.conf").write_text("hosts: files\n")
        self.run(self._move_in)
        for command in (
            f"mount --make-rprivate / && mount --bind {self.hosts} /etc/hosts",
            f"mount --bind {lookups} /etc/nsswitch.conf",
            f"ip address add fd00::{number}/64 dev eth0 nodad",
        ):
            self.run(subprocess.run, command, shell=True, check=True)

    def _move_in(self):
        network.move_to(self._machine.namespace)
        assert ctypes.CDLL(None).unshare(CLONE_NEWNS | CLONE_NEWUTS) == 0
        socket.sethostname(self._machine.name)

    def run(self, function, *args, **options):
        return self._thread.submit(function, *args, **options).result()


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    assert os.getpid() == 1, "These checks change the network and the mounts. Run them through test_hosts.py."
    network.set_up()
    folder = tmp_path_factory.mktemp("hosts")
    return Host("trainer", 1, folder), Host("server", 2, folder)


def assert_syncs(publisher, address, *hosts):
    modules = [Served() for _ in hosts]
    with contextlib.ExitStack() as stack:
        for host, module in zip(hosts, modules, strict=True):
            stack.enter_context(host.run(ckptsync.attach, module, address, token=TOKEN))
        publisher.publish(weights(1), min_replicas=len(hosts), timeout=20)
    for module in modules:
        assert_holds(module, weights(1))


@pytest.mark.parametrize(
    ("known_as", "listening"),
    [(IPV6, "trainer"), (IPV4 + IPV6, "trainer"), (IPV4 + IPV6, "[fd00::1]"), (IPV4 + IPV6, "*")],
    ids=["IPv6 alone", "both", "both, with a listener on IPv6", "both, with a listener on IPv4"],
)
def test_a_name_connects_over_the_family_that_answers(hosts, known_as, listening):
    trainer, server = hosts
    for host in hosts:
        host.hosts.write_text(known_as)
    with trainer.run(ckptsync.Publisher, f"tcp://{listening}:{PORT}", token=TOKEN) as publisher:
        assert_syncs(publisher, f"tcp://trainer:{PORT}", server)


def test_a_name_may_come_into_being_late_and_other_ranks_are_dialled_like_the_lead(hosts):
    trainer, server = hosts
    server.hosts.write_text("")
    with contextlib.ExitStack() as stack:
        lines = stack.enter_context(contextlib.closing(server.run(dialer, Endpoint(f"tcp://trainer:{PORT}"))))
        for port in (PORT, PORT + 1):
            listener = stack.enter_context(contextlib.closing(trainer.run(listen, Endpoint(f"tcp://[::]:{port}"))))
            server.run(lines.dial, f"tcp://trainer:{port}")
            if port == PORT:
                assert server.run(lines.receive, 0.3) is None
                server.hosts.write_text(IPV6)
            wait_until(lambda listener=listener: server.run(lines.receive, 0) or listener.receive(0))


@pytest.mark.parametrize("name", ["trainer", "trainer.example"])
@pytest.mark.parametrize("number", ["10.0.0.1", "fd00::1"])
def test_with_debians_hosts_line_the_publisher_is_reached_from_here_and_from_elsewhere(hosts, name, number, caplog):
    trainer, server = hosts
    trainer.hosts.write_text(DEBIAN)
    server.hosts.write_text(f"{number} {name}\n")
    with trainer.run(ckptsync.Publisher, f"tcp://{name}:0", token=TOKEN) as publisher:
        assert_syncs(publisher, publisher.address, trainer, server)
        assert trainer.run(leads_to, Endpoint(publisher.address.replace(name, "127.0.0.1")), publisher.address)
    assert "listens on every interface" in caplog.text


def test_with_debians_hosts_line_every_rank_is_reached_from_elsewhere(hosts):
    trainer, server = hosts
    trainer.hosts.write_text(DEBIAN)
    server.hosts.write_text("127.0.1.1 server\n" + IPV4)
    lead = Endpoint(f"tcp://trainer:{PORT}", TOKEN)

    def assert_reached(home, visitor):
        with contextlib.closing(home.run(lambda: listen(sibling(lead, "trainer", 1)))) as rank:
            [address] = reachable(lead, [rank.address])
            with contextlib.closing(visitor.run(dialer, lead)) as lines:
                visitor.run(lines.dial, address)
                wait_until(lambda: visitor.run(lines.receive, 0) or rank.receive(0))

    assert_reached(trainer, server)
    assert_reached(server, trainer)


def test_a_rank_that_finds_only_loopback_far_from_the_lead_is_refused(hosts, monkeypatch):
    trainer, _ = hosts
    trainer.hosts.write_text(DEBIAN)
    monkeypatch.setenv("MASTER_ADDR", "trainer")
    with pytest.raises(ckptsync.SyncError, match=r"trainer means loopback.* CKPTSYNC_HOST"):
        trainer.run(sibling, Endpoint(f"tcp://0.0.0.0:{PORT}", TOKEN), "server", 0)


def test_without_a_token_a_listener_is_never_widened(hosts, monkeypatch):
    trainer, _ = hosts
    trainer.hosts.write_text(DEBIAN)
    monkeypatch.setenv("CKPTSYNC_INSECURE", "1")
    with pytest.raises(ckptsync.SyncError, match=r"trainer means loopback.* CKPTSYNC_TOKEN.* tcp://IP:5557"):
        trainer.run(ckptsync.Publisher, f"tcp://trainer:{PORT}").close()


def test_another_name_for_loopback_stays_on_loopback(hosts):
    trainer, _ = hosts
    trainer.hosts.write_text("127.0.0.2 private\n")
    with trainer.run(ckptsync.Publisher, f"tcp://private:{PORT}", token=TOKEN) as publisher:
        assert publisher.address == f"tcp://127.0.0.2:{PORT}"
        assert_syncs(publisher, f"tcp://private:{PORT}", trainer)
