"""A trainer with a rank on each of two machines, whose Publisher has no address. Run it in namespaces of its own."""

import ctypes
import multiprocessing
import os
import socket

import pytest
import torch.distributed as dist

import ckptsync
from tests.chaos import network
from tests.support.modules import Served, assert_holds, weights

CLONE_NEWUTS = 0x4000000


def train(rank, machine):
    network.move_to(machine.namespace)
    assert ctypes.CDLL(None).unshare(CLONE_NEWUTS) == 0
    socket.sethostname(machine.name)
    # On its own machine, the name of the first often means loopback.
    os.environ.update(GLOO_SOCKET_IFNAME="eth0", MASTER_ADDR="10.0.0.1" if rank else "127.0.1.1")
    store = dist.TCPStore("10.0.0.1", 29500, 2, is_master=rank == 0)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    module = Served()
    with ckptsync.Publisher() as publisher, ckptsync.attach(module, publisher):
        assert publisher.address.startswith("tcp://10.0.0.1:")
        publisher.wait_for(2, timeout=120)
        assert publisher.publish(weights(1)).replicas == 2
        assert_holds(module, weights(1))

        token = publisher.colocation.endpoint.token
        assert len(token) == 64
        dist.barrier()
        notes = store.multi_get(store.list_keys())
        assert not any(token.encode() in note or bytes.fromhex(token) in note for note in notes)
        with ckptsync.attach(Served(), publisher.address, token="not the made one"), pytest.raises(TimeoutError):
            publisher.wait_for(3, timeout=3)
        dist.barrier()


if __name__ == "__main__":
    assert os.getpid() == 1, "This changes the network. Run it through test_rendezvous.py."
    network.set_up()
    machines = [network.Machine(name, number) for number, name in enumerate(("first", "second"), 1)]
    ranks = [multiprocessing.get_context("fork").Process(target=train, args=pair) for pair in enumerate(machines)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    raise SystemExit(any(process.exitcode for process in ranks))
