"""What is particular to Ray. test_conformance.py has the rest."""

import collections
import contextlib
import gc
import json
import os
import secrets
import socket
import subprocess
import sys
import textwrap
import threading
import time

import psutil
import pytest
import torch

import ckptsync
from benchmarks.ranks import Ranks
from ckptsync.publish import sender, transfer
from ckptsync.transport import Endpoint, dialer, listen
from ckptsync.transport.base import Payload
from ckptsync.transport.messages import Ping, pack
from ckptsync.transport.ray_mailbox import PATIENCE_S, InOrder, Turns
from tests.conftest import ROOT
from tests.support import sharded
from tests.support.engines import Server, Setup, served_logprobs
from tests.support.modules import Served, assert_holds, holding, weights
from tests.support.peers import accept, eventually, heard, remote

pytestmark = pytest.mark.more

MIB = 1 << 20
PING = pack(Ping())


@pytest.fixture
def address(cluster):
    return f"ray+actor://test-{secrets.token_hex(4)}"


@contextlib.contextmanager
def listening(address):
    with contextlib.closing(listen(Endpoint.parse(address, listening=True))) as listener:
        yield listener


@contextlib.contextmanager
def dialling(address):
    with contextlib.closing(dialer(Endpoint.parse(address))) as link:
        link.dial(address)
        yield link


@pytest.fixture
def no_garbage_collection():
    """Or an object that only a reference cycle holds would seem to have been released."""
    gc.disable()
    yield
    gc.enable()


def mailbox(address):
    import ray

    return ray.get_actor(address.removeprefix("ray+actor://"), "ckptsync")


def store_stats():
    """Of the object stores of all nodes, as Ray's own daemons count."""
    from ray._private.internal_api import get_memory_info_reply, get_state_from_address

    return get_memory_info_reply(get_state_from_address()).store_stats


def stored_bytes():
    return store_stats().object_store_bytes_used


def run(script, *args, env=None):
    command = [sys.executable, "-c", textwrap.dedent(script), *args]
    result = subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.usefixtures("no_garbage_collection")
def test_a_payload_is_stored_once_as_plain_bytes_and_released_with_its_last_user(address):
    import ray

    eventually(lambda: stored_bytes() == 0)
    with listening(address) as listener, contextlib.ExitStack() as stack:
        peers = {accept(listener, link := stack.enter_context(dialling(address))): link for _ in range(4)}
        payload = Payload([data := secrets.token_bytes(8 * MIB)])
        for peer in peers:
            listener.send(peer, b"chunk", payload)
        assert ray.get(payload.stored[0]) == data
        assert 8 * MIB <= stored_bytes() < 9 * MIB

        # One reads it, two walk away from it, and one reads it only after the sender has let go.
        reader, leaver, closer, slow = peers.values()
        assert heard(reader)[1] == [b"chunk", data]
        leaver.hang_up(address)
        closer.close()
        del payload
        assert heard(slow)[1] == [b"chunk", data]
        assert [heard(listener)[1] for _ in range(2)] == [None, None]
        eventually(lambda: not any(end.receive(0.01) for end in (listener, leaver, slow)) and stored_bytes() == 0)


@pytest.mark.long
@pytest.mark.usefixtures("no_garbage_collection")
def test_what_a_killed_dialer_had_not_read_is_released(address):
    with listening(address) as listener, remote("dial", address) as (process, _):
        peer, _ = heard(listener)
        psutil.Process(process.pid).suspend()
        for _ in range(4):
            listener.send(peer, b"chunk", Payload([bytes(8 * MIB)]))
        time.sleep(0.5)
        assert stored_bytes() >= 32 * MIB
        process.kill()
        assert heard(listener) == (peer, None)
        eventually(lambda: listener.receive(0.01) is None and stored_bytes() == 0)


@pytest.mark.usefixtures("no_garbage_collection")
def test_a_stream_of_payloads_keeps_only_its_window_in_the_store(address):
    eventually(lambda: stored_bytes() == 0)
    with listening(address) as listener, dialling(address) as link:
        peer, window, held = accept(listener, link), collections.deque(), []
        for number in range(40):
            window.append(Payload([bytes([number]) * (2 * MIB)]))
            listener.send(peer, b"chunk", window[-1])
            if len(window) == 4:
                assert heard(link)[1] == [b"chunk", window.popleft().frames[0]]
                link.send(address, b"ack")
                assert heard(listener) == (peer, [b"ack"])
                held.append(store_stats().object_store_bytes_primary_copy)  # the rest Ray may evict at once
                print(round(time.time() % 100, 1), held[-1] >> 20, stored_bytes() >> 20, end="; ")
        assert 6 * MIB <= max(held) < 20 * MIB  # of 80
        while window:
            assert heard(link)[1] == [b"chunk", window.popleft().frames[0]]
        eventually(lambda: stored_bytes() == 0)  # with no further call at either end, as when both sleep


@pytest.mark.usefixtures("no_garbage_collection")
def test_a_full_update_keeps_a_few_chunks_in_the_store_and_not_the_model(address, monkeypatch):
    from ckptsync.transport import ray as transport

    def store(frames, real=transport._store):
        stored = real(frames)
        held.append(store_stats().object_store_bytes_primary_copy)
        return stored

    monkeypatch.setattr(transport, "_store", store)
    monkeypatch.setattr(sender, "CHUNK_BYTES", MIB)
    state, held = {f"w{number}": torch.randn(512, 512) for number in range(48)}, []
    modules = [holding({name: torch.zeros_like(tensor) for name, tensor in state.items()}) for _ in range(2)]
    with ckptsync.Publisher(address) as publisher, contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(ckptsync.attach(module, address))
        publisher.wait_for(2, timeout=60)
        assert publisher.publish(state, timeout=120).replicas == 2
        eventually(lambda: stored_bytes() == 0)
    assert len(held) >= 48
    assert MIB <= max(held) <= (2 * sender.WINDOW + transfer.RECENT + 4) * MIB  # 4 whose release is on its way
    for module in modules:
        torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)


@pytest.mark.long
def test_nothing_stays_in_the_store_after_versions_are_served(address):
    with ckptsync.Publisher(address, encoding="fp8") as publisher, ckptsync.attach(Served(), address):
        for seed in range(5):
            assert publisher.publish(weights(seed), timeout=30).wire_bytes > 150_000
        eventually(lambda: stored_bytes() < 2 * 170_000)  # the publisher may keep the newest for latecomers
    del publisher
    gc.collect()
    eventually(lambda: stored_bytes() == 0)


def test_pings_are_answered_on_the_spot_and_never_pile_up(address):
    with listening(address) as listener, dialling(address) as link:
        peer = accept(listener, link)
        assert all(listener.send(peer, PING) for _ in range(10_000))
        listener.send(peer, b"after the pings")
        assert heard(link)[1] == [b"after the pings"]


def test_a_killed_mailbox_fails_its_publisher_and_replicas_follow_the_next(address):
    import ray

    module = Served()
    with ckptsync.attach(module, address) as replica:
        with ckptsync.Publisher(address) as publisher:
            publisher.publish(weights(1), timeout=30)
            ray.kill(mailbox(address))
            with pytest.raises(ckptsync.SyncError, match=r"no longer listens: its Ray actor died .* new Publisher"):
                publisher.wait_for(2, timeout=30)
        assert replica.version == 1
        with ckptsync.Publisher(address) as publisher:
            publisher.publish(weights(2), timeout=30)
    assert_holds(module, weights(2))


def test_a_mailbox_is_a_small_actor_on_its_listeners_node_and_addresses_cost_a_dialer_no_thread(address):
    import ray

    @ray.remote(num_cpus=0, resources={"node1": 1})
    class Rank:
        def listen(self, addresses):
            self.listeners = [listen(Endpoint.parse(address, listening=True)) for address in addresses]
            return ray.get_runtime_context().get_node_id()

        def greet(self):
            for listener in self.listeners:
                listener.send(heard(listener)[0], b"chunk", Payload([listener.address.encode() * 10_000]))

    def describe(_):
        context = ray.get_runtime_context()
        return context.get_node_id(), context.get_assigned_resources(), "torch" in sys.modules

    rank, addresses = Rank.remote(), [f"{address}.{rank}" for rank in range(3)]
    node = ray.get(rank.listen.remote(addresses))
    assert node != ray.get_runtime_context().get_node_id()
    assert ray.get(mailbox(addresses[0]).__ray_call__.remote(describe)) == (node, {}, False)

    threads, greeted = threading.active_count(), rank.greet.remote()
    with dialling(addresses[0]) as link:
        for other in [*addresses[1:], *(f"{address}.{rank}" for rank in range(3, 64))]:
            link.dial(other)
        assert dict(heard(link) for _ in addresses) == {a: [b"chunk", a.encode() * 10_000] for a in addresses}
        assert threading.active_count() <= threads
    ray.get(greeted)


def test_as_many_nodes_fetch_at_once_as_hold_the_object_and_a_stuck_one_loses_its_turn():
    turns = Turns("origin")
    assert [turns.take(node, now=0) for node in ("a", "a", "origin", "b")] == [True, True, True, False]
    turns.done("a")
    assert [turns.take(node, now=0) for node in "bcd"] == [True, True, False]
    assert turns.take("d", now=PATIENCE_S)


def test_calls_that_ray_reorders_take_effect_in_order():
    order = InOrder()
    assert [list(order.add(number, number)) for number in (2, 0, 1, 3)] == [[], [0], [1, 2], [3]]


@pytest.mark.parametrize("name", ["", "a/b", "a b", "host:6379"])
def test_a_malformed_name_is_refused(name):
    with pytest.raises(ckptsync.SyncError, match="needs a name"):
        ckptsync.Publisher(f"ray+actor://{name}")


def test_a_token_is_refused_because_it_would_protect_nothing(monkeypatch):
    with pytest.raises(ckptsync.SyncError, match="A token cannot protect"):
        ckptsync.Publisher("ray+actor://weights", token="secret")
    monkeypatch.setenv("CKPTSYNC_TOKEN", "secret")
    with pytest.raises(ckptsync.SyncError, match="unset CKPTSYNC_TOKEN"):
        ckptsync.attach(Served(), "ray+actor://weights")


@pytest.fixture
def dead_address():
    with socket.socket() as unused:  # bound but not listening, so that it refuses
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


def test_without_a_usable_cluster_both_sides_say_so_and_start_none(cluster, dead_address, tmp_path):
    script = """
        import os, sys, pytest, ckptsync
        from unittest import mock
        from tests.support.modules import Served

        def refused(why):
            with pytest.raises(ckptsync.SyncError, match=why):
                ckptsync.Publisher("ray+actor://weights")
            with pytest.raises(ckptsync.SyncError, match=why):
                ckptsync.attach(Served(), "ray+actor://weights")

        assert "ray" not in sys.modules
        with mock.patch.dict(sys.modules, ray=None):
            refused(r"pip install .*\\[ray]")
        import ray
        for setting, why in {sys.argv[1]: "No Ray cluster answers", "local": "does not name"}.items():
            with mock.patch.dict(os.environ, RAY_ADDRESS=setting):
                refused(why)
        no_daemons = mock.patch("ray._private.services.find_gcs_addresses", return_value=())
        with no_daemons, mock.patch.dict(os.environ, RAY_ADDRESS="", RAY_TMPDIR=sys.argv[2]):
            refused("No Ray cluster is running")
        assert not ray.is_initialized()
    """
    run(script, dead_address, str(tmp_path))


def test_a_worker_process_joins_its_agents_cluster_and_is_not_changed_by_that(address, dead_address):
    script = """
        import os, signal, sys, time, pytest, ckptsync
        from ckptsync.transport import Endpoint
        from ckptsync.transport import dialer
        from tests.support.peers import heard

        terms = []
        signal.signal(signal.SIGTERM, lambda *_: terms.append(1))
        link = dialer(endpoint := Endpoint(*sys.argv[1:]))
        link.dial(endpoint.address)
        assert heard(link)[1] == [b"welcome"]
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.2)
        assert terms == [1]

        if not os.fork():
            try:
                dialer(endpoint)
            except ckptsync.SyncError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()

        import ray
        os.environ["RAY_ADDRESS"] = endpoint.token  # so that Ray would connect again if anything called it
        ray.shutdown()
        link.send(endpoint.address, b"anyone there?")
        assert link.receive(1.5) is None
        link.close()
        assert not ray.is_initialized()
    """

    def welcome():
        listener.send(eventually(lambda: listener.receive(1), timeout=180)[0], b"welcome")

    with listening(address) as listener:
        (host := threading.Thread(target=welcome, daemon=True)).start()
        result = run(script, address, Endpoint.parse(address).token, env={"RAY_ADDRESS": dead_address})
        host.join()
    assert "VLLM_WORKER_MULTIPROC_METHOD=spawn" in result.stdout
    assert "Ray was shut down" in result.stderr


@pytest.mark.long
def test_a_server_with_two_worker_processes_follows_over_ray(address, zoo, tmp_path):
    setup = Setup("dense", tp=2)
    cold, flags = zoo.cold(setup, "B"), ["-tp", "2", "--load-format=dummy"]
    with ckptsync.Publisher(address) as publisher:
        with Server.ckptsync(zoo.bf16(setup, "A"), address, tmp_path / "log", *flags) as server:
            server.wait_for(publisher)
            for version in "AB":
                publisher.publish(zoo.bf16(setup, version))
            assert served_logprobs(server.complete()) == cold.logprobs
        assert server.process.returncode == 0, server.log.read_text()


@pytest.mark.long
def test_four_replicas_cost_the_publishers_node_less_than_four_times_one():
    command = [sys.executable, "-m", "benchmarks.fanout", "--hidden=1024", "--updates=16", "--encodings=fp8"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows = json.loads(result.stdout)["fp8"]
    for case, row in rows.items():  # the counters account for every copy that had to travel
        copies = {"ray, 1 replica": 1, "ray, 4 on one node": 1, "tcp, 1 replica": 1}.get(case, 4)
        travelled = row["leaving the publisher"] + row["other object managers"]
        assert travelled == pytest.approx(copies * row["size of an update"], rel=0.05), case
    assert rows["tcp, 4 on four nodes"]["times one replica"] > 3.9
    assert rows["ray, 4 on one node"]["times one replica"] < 1.1
    assert rows["ray, 4 on four nodes"]["times one replica"] < 3
    assert rows["ray, 4 on four nodes"]["publisher's process"] < 0.05 * rows["ray, 1 replica"]["size of an update"]


@pytest.mark.long
def test_the_ranks_of_a_sharded_trainer_publish_over_ray(address):
    with Ranks(2) as ranks, ckptsync.attach(module := Served(), address):
        ranks.run(sharded.open_publisher, address)
        ranks.run(sharded.publish, weights(1))
        ranks.run(sharded.close_publisher)
    assert_holds(module, weights(1))
