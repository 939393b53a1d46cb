"""What goes wrong between a replica and its store or its publisher."""

import contextlib
import socket
import threading
import types

import torch

import ckptsync
from ckptsync.replica import catchup, fallback, reporter, store_receiver, watcher
from ckptsync.replica.loader import StoreLoader
from tests.support.modules import Served, assert_holds, nudged, wait_until, weights
from tests.support.proxies import serving


def hurry(monkeypatch):
    monkeypatch.setattr(catchup, "FIRST_RETRY_S", 0.01)
    monkeypatch.setattr(fallback, "NEAR_AWAY_S", 0.2)
    monkeypatch.setattr(fallback, "IDLE_S", 0.05)
    monkeypatch.setattr(catchup, "IDLE_S", 0.05)
    monkeypatch.setattr(reporter, "TICKET_S", 0.05)
    for name in ("FOLDER_POLL_S", "BUCKET_POLL_S", "RETRY_S"):
        monkeypatch.setattr(watcher, name, 0.02)


def be_impatient_at_close(monkeypatch):
    for module, name in ((watcher, "STOP_S"), (reporter, "STOP_S"), (store_receiver, "LOAD_END_S")):
        monkeypatch.setattr(module, name, 0.1)


def states(count, seed=1):
    """Each a small step from the last."""
    found = [weights(seed)]
    while len(found) < count:
        found.append(nudged(found[-1], len(found)))
    return found


def fill(store, versions, **options):
    """`versions` has pairs of a label and a state."""
    with ckptsync.Publisher(store, **{"like": Served()} | options) as publisher:
        for label, state in versions:
            publisher.publish(state, label)


def refusal(module):
    """Why it gives no answer. None if it does."""
    try:
        module(torch.ones(1, 256))
    except ckptsync.SyncError as error:
        return str(error)
    return None


def holds(module, state):
    with contextlib.suppress(AssertionError):
        assert_holds(module, state)
        return True
    return False


def await_version(replica, module, label, state):
    wait_until(lambda: replica.version == label and holds(module, state))
    assert refusal(module) is None


def view(replica):
    return replica._agent.standing.view


def stays(condition, seconds=0.3):
    for _ in range(int(seconds / 0.01)):
        assert condition()
        threading.Event().wait(0.01)


def own_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("ckptsync")}


@contextlib.contextmanager
def held_loads(monkeypatch, turn_number=2):
    """The next load stands still before that turn at the mirror, as if a request hung. The first changes nothing."""
    hold = types.SimpleNamespace(reached=threading.Event(), released=threading.Event())
    load = StoreLoader.load

    def held(self, number, sha, turn):
        if hold.reached.is_set():
            return load(self, number, sha, turn)
        turns = iter(range(1, 1 << 30))

        def slow_turn():
            if next(turns) == turn_number:
                hold.reached.set()
                hold.released.wait()
            return turn()

        return load(self, number, sha, slow_turn)

    monkeypatch.setattr(StoreLoader, "load", held)
    try:
        yield hold
    finally:
        hold.reached.set()
        hold.released.set()


class Link:
    """A way to a port on loopback, which can be cut, or made to hold back all that is sent."""

    def __init__(self, address):
        self._port, self._sockets = int(address.rpartition(":")[2]), []
        self._is_cut, self._flowing = False, threading.Event()
        self._flowing.set()
        self._server = serving(self._forward)

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self._flowing.wait()
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def _forward(self, near):
        with socket.create_connection(("127.0.0.1", self._port)) as far:
            self._sockets += [near, far]
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if not self._is_cut:
                threading.Thread(target=self._copy, args=(near, far), daemon=True).start()
                self._copy(far, near)

    def cut(self):
        self._is_cut = True
        while self._sockets:
            with contextlib.suppress(OSError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)

    def freeze(self):
        self._flowing.clear()

    def mend(self):
        self._is_cut = False
        self._flowing.set()

    def __enter__(self):
        self.address = self._server.__enter__()
        self.url = self.address.replace("tcp://", "http://")
        return self

    def __exit__(self, *exception):
        self._flowing.set()
        self.cut()
        self._server.__exit__(*exception)


@contextlib.contextmanager
def attached_as(monkeypatch, environment, module, address, **options):
    """A client reads its settings when it is first used, so this waits until the replica has a version."""
    with monkeypatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        replica = ckptsync.attach(module, address, **options)
        wait_until(lambda: replica.version is not None)
    with replica:
        yield replica
