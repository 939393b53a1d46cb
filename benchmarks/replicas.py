"""What a growing number of replicas costs one publisher over ZMQ."""

import collections
import json
import multiprocessing.context
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from unittest import mock

import torch

import ckptsync
from benchmarks.heap import release_free_heap
from benchmarks.workload import Trainer, served_module
from ckptsync.bench.memory import Peak
from ckptsync.publish import encode
from ckptsync.wire import delta

here = {}


def _counted(counts, module, name):
    inner = getattr(module, name)

    def outer(*args):  # a mock would keep the arguments alive
        counts[name] += 1
        return inner(*args)

    return mock.patch.object(module, name, outer)


def versions(hidden):
    trainer = Trainer(layers=2, hidden=hidden)
    return [(trainer.version(), trainer.step())[0] for _ in range(4)]


def start(hidden):
    here.update(versions=versions(hidden), publisher=ckptsync.Publisher("tcp://127.0.0.1:0"))
    ckptsync.quantize(torch.ones(128, 128).bfloat16())
    release_free_heap()
    here["peak"] = Peak()
    return here["publisher"].address


def publish(replicas):
    publisher, counts = here["publisher"], collections.Counter()
    publisher.wait_for(replicas)
    connected, cpu = here["peak"].kept, time.process_time()
    with (
        _counted(counts, encode, "quantize_into"),
        _counted(counts, delta, "find_changes"),
        _counted(counts, delta, "encode"),
    ):
        reports = [publisher.publish(weights) for weights in here["versions"]]
    return {
        "replicas": reports[-1].replicas,
        "calls": dict(counts),
        "extra MiB": round(here["peak"].bytes / 2**20, 1),
        "of that for connections": round(connected / 2**20, 1),
        "CPU s": round(time.process_time() - cpu, 2),
        "wire bytes a replica": [report.wire_bytes // replicas for report in reports],
    }


def measure(modules, hidden, then=lambda address: None):
    """One full sync and three steps of the standard workload, from a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.context.SpawnContext()) as pool:
        address = pool.submit(start, hidden).result()
        replicas = [ckptsync.attach(module, address) for module in modules]
        try:
            result = pool.submit(publish, len(replicas)).result()
            then(address)
        finally:
            with ThreadPoolExecutor(len(replicas)) as closing:
                closing.map(ckptsync.Replica.close, replicas)
    return result


if __name__ == "__main__":
    from benchmarks.replicas import measure  # under the name by which the publisher's process can import it

    like = versions(1024)[0]
    print(json.dumps([measure([served_module(like) for _ in range(n)], 1024) for n in (1, 8, 64)], indent=2))
