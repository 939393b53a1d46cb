"""What ten times the parameters, and ten times the tensors, cost in time and memory.

Each size has a process of its own, which holds the publisher and a plain module as its replica. Memory is the peak
that both together add to the trainer's weights and the module, from the first sync on.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import types
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from rich.console import Console

import ckptsync
from benchmarks.heap import release_free_heap
from benchmarks.workload import Trainer, served_module
from ckptsync.bench.memory import Peak
from ckptsync.bench.ratios import Ratio, judged
from ckptsync.bench.stats import interleave
from ckptsync.bench.table import ratios_table, rows_table
from ckptsync.bench.workload import STEP, Pair

FACTOR, ALLOWED = 10, 11
SMALL_TENSOR = (16, 128)
STEPS = {"standard": STEP, "full": None}

here = types.SimpleNamespace()


def load_kernels():
    """They would count towards both sizes, and flatter the ratios."""
    pair = Pair({"w.weight": (1024, 1024)})
    pair.step(STEP)
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher:
        with ckptsync.attach(served_module(pair.versions[0]), publisher.address):
            for weights in pair.versions:
                publisher.publish(weights)


def start(shapes):
    load_kernels()
    here.pair, here.held = Pair(shapes), 0
    here.pair.step(STEP)
    here.module = served_module(here.pair.versions[0])
    release_free_heap()
    here.peak = Peak()
    here.publisher = ckptsync.Publisher("tcp://127.0.0.1:0")
    here.replica = ckptsync.attach(here.module, here.publisher.address)
    here.publisher.publish(here.pair.versions[0])
    return os.getpid()


def prepare(step):
    if here.held:
        flip()
    here.pair.step(step)
    flip()


def flip():
    here.held ^= 1
    report = here.publisher.publish(here.pair.versions[here.held])
    measures = {field: getattr(report, field) for field in ("total_s", "pause_s", "wire_bytes")}
    return measures | {"trainer_bytes": here.peak.bytes}


def check():
    state = here.module.state_dict()
    for name, weight in here.pair.versions[here.held].items():
        if not torch.equal(state[name].view(torch.uint8), ckptsync.quantize(weight)[0].view(torch.uint8)):
            raise RuntimeError(f"{name} is wrong after the syncs.")


def call(pool, function, *args):
    return pool.submit(function, *args).result()


def measure(sizes, rounds):
    """For each step, a row for each size."""
    results = {}
    with contextlib.ExitStack() as exits:
        spawn = multiprocessing.get_context("spawn")
        pools = {size: exits.enter_context(ProcessPoolExecutor(1, spawn)) for size in sizes}
        pids = [call(pool, start, sizes[size]) for size, pool in pools.items()]
        for name, step in STEPS.items():
            for pool in pools.values():
                call(pool, prepare, step)
            results[name] = interleave({size: partial(call, pool, flip) for size, pool in pools.items()}, rounds, pids)
        for pool in pools.values():
            call(pool, check)
    return results


def ratios(results):
    for axis, steps in results.items():
        for step, rows in steps.items():
            small, large = rows.values()
            for title, measure, statistic in (
                ("time", "total_s", "median"),
                ("pause", "pause_s", "median"),
                ("memory", "trainer_bytes", "max"),
            ):
                name = f"{FACTOR} times the {axis}, {step}: {title}"
                if verdict := judged(Ratio(name, large[measure][statistic], small[measure][statistic], None, ALLOWED)):
                    yield verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=1024, help="1024 gives 48M and 482M parameters")
    parser.add_argument("--tensors", type=int, default=50_000, help="the larger number of weights, each with a scale")
    parser.add_argument("--axes", nargs="+", choices=["parameters", "tensors"], default=["parameters", "tensors"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true", help="print JSON, and the tables on stderr")
    args = parser.parse_args()
    if args.hidden < 128 or args.tensors < FACTOR or args.tensors % FACTOR or args.rounds < 1:
        parser.error(f"--hidden must be at least 128, --tensors a multiple of {FACTOR}, and --rounds at least 1")
    axes = {  # the same number of tensors, each with ten times the rows; and ten times as many of one shape
        "parameters": {
            f"{times}x": {name: (times * rows, cols) for name, (rows, cols) in Trainer(4, args.hidden).shapes.items()}
            for times in (1, FACTOR)
        },
        "tensors": {
            f"{count:,}": {f"w{i}.weight": SMALL_TENSOR for i in range(count)}
            for count in (args.tensors // FACTOR, args.tensors)
        },
    }
    results = {axis: measure(axes[axis], args.rounds) for axis in args.axes}
    verdicts, console = list(ratios(results)), Console(stderr=args.json, width=120)
    for axis, steps in results.items():
        for step, rows in steps.items():
            console.print(rows_table(f"{axis}, {step}", rows))
    console.print(ratios_table(verdicts))
    if args.json:
        print(json.dumps({"results": results, "ratios": verdicts}, indent=2))


if __name__ == "__main__":
    main()
