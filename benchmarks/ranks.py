"""Trainer processes on gloo, which run functions on request."""

import datetime
import multiprocessing.context
import os
import socket
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist


def _join(rank, size, port):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    patience = datetime.timedelta(minutes=4)
    store = dist.TCPStore("127.0.0.1", port, timeout=patience)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=patience)


class Ranks:
    def __init__(self, size, context=None):
        listening = socket.create_server(("127.0.0.1", 0))  # the store's own socket would be on every interface
        port = listening.getsockname()[1]
        self._store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listening.detach())
        self.size = size
        self._pools = [ProcessPoolExecutor(1, context or multiprocessing.context.SpawnContext()) for _ in range(size)]
        for joined in [pool.submit(_join, rank, size, port) for rank, pool in enumerate(self._pools)]:
            joined.result()

    def start(self, function, *args, on=None, **options):
        return [self._pools[rank].submit(function, *args, **options) for rank in on or range(self.size)]

    def run(self, function, *args, **options):
        """Each rank's result. `on` picks the ranks."""
        return [future.result() for future in self.start(function, *args, **options)]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for pool in self._pools:
            for process in list(pool._processes.values()):
                process.kill()
            pool.shutdown()
