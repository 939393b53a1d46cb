"""What several benchmarks share: a process for replicas, medians of interleaved rounds, and the report."""

import json
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import ckptsync
from benchmarks.workload import fingerprint
from ckptsync.bench.ratios import judged
from ckptsync.bench.stats import interleave

_followers = {}  # in the worker's process: for each publisher's address, a module and its replica


class Worker(ProcessPoolExecutor):
    """One process, which runs functions on request."""

    def __init__(self):
        super().__init__(1, multiprocessing.get_context("spawn"))
        self.pid = self.call(os.getpid)

    def call(self, function, *args):
        return self.submit(function, *args).result()


def keep_following(module, address, token):
    _followers[address] = module, ckptsync.attach(module, address, token=token)


def leave(address):
    """Closes the replica that follows `address`, and returns the fingerprint of its module."""
    module, replica = _followers.pop(address)
    replica.close()
    return fingerprint(module.state_dict())


def expect(is_right, who):
    if not is_right:
        raise SystemExit(f"{who} does not hold the trainer's weights, so the figures cannot be trusted.")


def cpu_timed(work, *args):
    started = time.process_time()
    return work(*args), time.process_time() - started


def medians(contenders, rounds, pids=()):
    rows = interleave(contenders, rounds, pids)
    return {name: {measure: summary["median"] for measure, summary in row.items()} for name, row in rows.items()}


def progress():
    """Returns a function that prints a line, with the seconds since this call."""
    started = time.monotonic()
    return lambda text: print(f"{time.monotonic() - started:.0f} s: {text}", file=sys.stderr)


def report(result, ratios, tables, path):
    """Adds the verdicts on `ratios` to the result, prints its `tables`, and saves it."""
    result["ratios"] = judged(ratios)
    print(*tables(result), sep="\n")
    path.write_text(json.dumps(result, indent=2))
