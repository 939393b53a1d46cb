"""What a store costs: the bytes kept and read, requests, the trainer's stall, and a late replica's time.

It runs on a folder, on a folder with a token, and on SeaweedFS if that is installed, which shares this machine's cores.
Every reader is compared with the trainer's weights, bit for bit.
"""

import argparse
import contextlib
import os
import secrets
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

import ckptsync
from benchmarks import s3_server
from benchmarks.harness import Worker, cpu_timed, expect, keep_following, leave, medians, progress, report
from benchmarks.stored import Reader, bytes_read, chain_at, counted, sharded
from benchmarks.workload import fingerprint, module_of, quantized, served_module
from ckptsync.bench.agenda import WORKLOADS
from ckptsync.bench.model import RandomQwen3
from ckptsync.bench.ratios import Ratio
from ckptsync.bench.table import markdown, ratios_table
from ckptsync.bench.workload import STEP, Pair
from ckptsync.engines.live_module import LiveModule
from ckptsync.replica.commit import Committer
from ckptsync.source.ignore import Ignore
from ckptsync.source.like import like_of
from ckptsync.transport import Endpoint

STEPS, BEHIND, FEW_WEIGHTS = 100, 50, 64
SIZES = (2, 8, 16)  # of tensor parallelism
FOLDER, SIGNED, S3 = "Folder", "Folder with a token", "S3"
SOCKETS, ADDRESS, BESIDE = "sockets", "the store as the address", "store= beside sockets"
FOLLOWED = "the store as the address, until a replica serves"
ANCHOR, WARM, COLD = "an anchor", f"{BEHIND} deltas", f"an anchor and {BEHIND} deltas"
LOOPBACK = "tcp://127.0.0.1:0"


class Place(NamedTuple):
    name: str
    root: str
    token: str | None = None

    def address(self, run):
        return f"{self.root}/{run}"

    def publisher(self, run, like):
        return ckptsync.Publisher(self.address(run), like=like, token=self.token)

    def sizes(self, run):
        """Of every object, by its path."""
        from obstore.store import from_url

        return {meta["path"]: meta["size"] for meta in from_url(self.address(run)).list().collect()}


def write_history(places, model, pair, like):
    """One anchor, and then standard steps that never return to an earlier version. Returns the late one's weights."""
    with contextlib.ExitStack() as exits:
        publishers = {place: exits.enter_context(place.publisher("history", like)) for place in places}
        for step in range(STEPS + 1):
            pair.step(step * STEP)
            for place, publisher in publishers.items():
                if step <= BEHIND or not place.token:
                    publisher.publish(pair.versions[1])
            if step == BEHIND:
                late = model.quantize(pair.versions[1], model.empty_checkpoint())
    return late


def measure_reads(place, layout, first):
    """For each size of tensor parallelism, what a worker reads of an anchor, and its CPU time for a step."""
    chain, rows = chain_at(place.address("history"), place.token), {}
    records = [chain.record(number) for number in range(6)]
    for size in SIZES:
        read, step_s = [], []
        for rank in range(size) if size == 2 else [size - 1]:
            reader = Reader(place.address("history"), sharded(layout, rank, size), place.token)
            with counted() as requests:
                reader.load(records[0])
            read.append(bytes_read(requests))
            expect(not reader.differing(first), f"A worker at TP={size}")
            step_s += [cpu_timed(reader.load, record)[1] for record in records[1:]]
        rows[size] = {"bytes": max(read), "step_cpu_s": statistics.median_high(step_s)}
    return rows


def catch_up(place, module, held, number, expected):
    """A new replica, timed from when it hears of the version. Its own start-up would only flatter the ratios."""
    for tensor in module.state_dict().values():
        tensor.view(torch.uint8).zero_()
    endpoint = Endpoint.parse(place.address("history"), place.token)
    worker, chain = Committer(LiveModule(module, (128, 128), "float")), chain_at(endpoint.address, place.token)
    worker.hold_pointers()
    worker.open_store(endpoint)

    def serve(record):
        started, cpu = time.perf_counter(), time.process_time()
        worker.load(1, record.manifest.number, record.sha)
        while not worker.is_loaded(1):
            time.sleep(0.002)
        staged = time.perf_counter()
        for step in (("prepare", 1), ("write",), ("accept", record.manifest.label, record.manifest.stamp)):
            if error := worker.step(*step)["error"]:
                raise SystemExit(error)
        total_s = time.perf_counter() - started
        return {"staged_s": staged - started, "total_s": total_s, "cpu_s": time.process_time() - cpu}

    if held is not None:
        serve(chain.record(held))
    sample = serve(chain.record(number))
    worker.close_store()
    expect(fingerprint(module.state_dict()) == expected, "A late replica")
    return sample


def measure_late(place, module, first, late, rounds):
    first, late = fingerprint(first), fingerprint(late)
    cases = {ANCHOR: (None, 0, first), WARM: (0, BEHIND, late), COLD: (None, BEHIND, late)}
    if place.name == FOLDER:
        catch_up(place, module, *cases[COLD])  # loads the kernels
    return medians({name: partial(catch_up, place, module, *case) for name, case in cases.items()}, rounds)


def follow(address, size_mb, token):
    module = module_of(RandomQwen3(size_mb, "float").empty_checkpoint())
    keep_following(module, address, token)


class Link:
    """A publisher that goes back and forth between the versions of a pair."""

    def __init__(self, publisher, pair):
        self.publisher, self._pair, self.held = publisher, pair, 1

    def step(self, wait=True, **options):
        self.held ^= 1
        started = time.perf_counter()
        outcome = self.publisher.publish(self._pair.versions[self.held], wait=wait, **options)
        stall_s = time.perf_counter() - started
        return {"stall_s": stall_s, "wire_bytes": (outcome if wait else outcome.result()).wire_bytes}


def measure_stalls(place, pair, like, worker, options, fingerprints):
    """The replica is in another process. That of the store joins last, since its work is no part of storing."""
    pids, address, token = [worker.pid], place.address("stalls"), place.token
    pair.step(STEP)

    def join(link, at):
        worker.call(follow, at, options.size_mb, token)
        link.step(min_replicas=1)

    with contextlib.ExitStack() as exits:
        publishers = {
            SOCKETS: ckptsync.Publisher(LOOPBACK, token=token),
            ADDRESS: place.publisher("stalls", like),
            BESIDE: ckptsync.Publisher(LOOPBACK, token=token, store=place.address("beside")),
        }
        links = {name: Link(exits.enter_context(publisher), pair) for name, publisher in publishers.items()}
        for name, link in links.items():
            if name != ADDRESS:
                join(link, link.publisher.address)
            link.step()
            link.step()
        for run in ("stalls", "beside"):
            while not chain_at(place.address(run), token).anchors():
                time.sleep(0.1)
        contenders = {(name, wait): partial(link.step, wait) for name, link in links.items() for wait in (True, False)}
        rows = medians(contenders, options.rounds, pids)
        stalls = {f"wait={wait}": {name: rows[name, wait]["stall_s"] for name in links} for wait in (True, False)}
        join(links[ADDRESS], address)
        followed = medians({FOLLOWED: partial(links[ADDRESS].step, min_replicas=1)}, options.rounds, pids)
        stalls["wait=True"][FOLLOWED] = followed[FOLLOWED]["stall_s"]
        for link in links.values():
            expect(worker.call(leave, link.publisher.address) == fingerprints[link.held], "A replica")
    return stalls


def measure_step_sizes(place, pair, like):
    sizes = {}
    with place.publisher("dense", like) as publisher:
        for name in ("standard", "dense", "denser"):
            pair.step(WORKLOADS[name].step, WORKLOADS[name].uniform)
            publisher.publish(pair.versions[0])
            sizes[name] = publisher.publish(pair.versions[1]).wire_bytes
    return sizes


def measure_requests(place, count, values):
    """Of a steady step, for the writer and for a worker at TP=2, with `values` in `count` weights."""
    names = (f"layers.{i // 128}.experts.{i // 2 % 64}.{('up', 'down')[i % 2]}_proj.weight" for i in range(count))
    pair = Pair(
        dict.fromkeys(names, (values // count // 256, 256) if count > FEW_WEIGHTS else (values // count // 2048, 2048))
    )
    pair.step(STEP)
    like, address = served_module(pair.versions[0]), place.address(f"tensors-{count}")
    reader = Reader(address, sharded(like_of(like, Ignore()).layout, 1, 2), place.token)
    with place.publisher(f"tensors-{count}", like) as publisher:
        link = Link(publisher, pair)
        link.step()
        while not reader.chain.anchors() or not settled(reader):
            time.sleep(0.1)
        for _ in range(3):
            with counted() as written:
                link.step()
            record = reader.chain.newest()
            with counted() as read:
                _, step_s = cpu_timed(reader.load, record)
    expect(not reader.differing(dict(quantized(pair.versions[link.held]))), "A worker")
    return {"writer": len(written), "worker": len(read), "worker_cpu_s": step_s}


def settled(reader):
    """Whether the writer has stopped deleting the packs that its anchor replaces."""
    before = reader.chain.bucket.listing("data", deep=True)
    time.sleep(0.3)
    return reader.chain.bucket.listing("data", deep=True) == before


@contextlib.contextmanager
def places_of(options):
    with contextlib.ExitStack() as exits:
        folder = exits.enter_context(tempfile.TemporaryDirectory(prefix="ckptsync-bench-", dir=options.scratch))
        places = [
            Place(FOLDER, f"file://{folder}/plain"),
            Place(SIGNED, f"file://{folder}/signed", secrets.token_hex(32)),
        ]
        if options.s3 and s3_server.program():
            server = exits.enter_context(s3_server.s3_server())
            exits.enter_context(mock.patch.dict(os.environ, server.environment()))
            places.append(Place(S3, server.new_address()))
        elif options.s3:
            print(s3_server.ABSENT, file=sys.stderr)
        yield places


def measure(places, options):
    say = progress()
    model = RandomQwen3(options.size_mb, "float")
    pair, module = Pair(model.shapes), module_of(model.empty_checkpoint())
    first = model.quantize(pair.versions[0], model.empty_checkpoint())
    layout, rows = like_of(module, Ignore()).layout, {place.name: {} for place in places}
    say(f"{STEPS} steps")
    late = write_history(places, model, pair, module)
    for place in places:
        say(f"{place.name}: readers")
        sizes, row = place.sizes("history"), rows[place.name]
        anchor = [size for path, size in sizes.items() if path.startswith("anchors/0000000000/")]
        row |= {"anchor_bytes": sum(anchor), "stored_bytes": None if place.token else sum(sizes.values())}
        row["reads"] = measure_reads(place, layout, first)
        row["late"] = measure_late(place, module, first, late, -(-options.rounds // 2))
    pair.step(STEP)
    fingerprints = [fingerprint(first), fingerprint(model.quantize(pair.versions[1], late))]
    del first, late
    with Worker() as worker:
        for place in places:
            say(f"{place.name}: stalls")
            rows[place.name]["stalls"] = measure_stalls(place, pair, module, worker, options, fingerprints)
    say("denser steps, and requests")
    steps, values = measure_step_sizes(places[0], pair, module), options.tensors << 16
    requests = {count: measure_requests(places[0], count, values) for count in (FEW_WEIGHTS, options.tensors)}
    say("done, and every reader ended with the trainer's weights")
    size = sum(tensor.nbytes for tensor in module.state_dict().values())
    return {"checkpoint_bytes": size, "places": rows, "step_bytes": steps, "requests": requests}


def ratios(result):
    size, places = result["checkpoint_bytes"], result["places"]
    for place, row in places.items():
        for count, reads in row["reads"].items():
            title = f"{place}: read by a worker at TP={count} / the anchor"
            yield Ratio(title, reads["bytes"], row["anchor_bytes"], at_most=0.6 if count == 2 else None)
        yield Ratio(f"{place}: stored after {STEPS} steps / a checkpoint", row["stored_bytes"], size, at_most=1.5)
        for wait, stalls in row["stalls"].items():
            for name in list(stalls)[1:]:
                title = f"{place}: stall with {wait}, {name} / sockets"
                yield Ratio(title, stalls[name], stalls[SOCKETS], at_most=None if name == FOLLOWED else 1.2)
        for name in (WARM, COLD):
            late, anchor = row["late"][name], row["late"][ANCHOR]
            yield Ratio(f"{place}: until served, {name} / an anchor", late["total_s"], anchor["total_s"], at_most=1.5)
            yield Ratio(f"{place}: until staged, {name} / an anchor", late["staged_s"], anchor["staged_s"])
    (few, least), (many, most) = result["requests"].items()
    for side in ("writer", "worker"):
        yield Ratio(f"The {side}'s requests in a step: {many:,} weights / {few}", most[side], least[side], at_most=1)
    plain, signed = places[FOLDER], places[SIGNED]
    stalls = (row["stalls"]["wait=True"][ADDRESS] for row in (signed, plain))
    yield Ratio("With a token / without: storing a step", *stalls)
    for name in (ANCHOR, WARM):
        yield Ratio(f"With a token / without: {name}", *(row["late"][name]["total_s"] for row in (signed, plain)))


def tables(result):
    size, places = result["checkpoint_bytes"], result["places"]
    yield ratios_table(result["ratios"])

    lines = [[WORKLOADS[name].title, n / 1e6, 100 * n / size] for name, n in result["step_bytes"].items()]
    yield markdown(["Stored", "MB", f"% of the checkpoint's {size / 1e6:.0f} MB"], lines)

    lines = [
        [f"{n:,}", row["writer"], row["worker"], 1e3 * row["worker_cpu_s"]] for n, row in result["requests"].items()
    ]
    yield markdown(["Weights", "Writer's requests", "Those of a worker at TP=2", "Its CPU time, ms"], lines)

    def across(title, *keys):
        cells = list(places.values())
        for key in keys:
            cells = [cell[key] for cell in cells]
        return [title, *(1e3 * cell for cell in cells)]

    stalls = places[FOLDER]["stalls"]
    lines = [across(f"Stall with {wait}: {name}", "stalls", wait, name) for wait in stalls for name in stalls[wait]]
    for measure, title in (("total_s", "Until served"), ("staged_s", "Until staged"), ("cpu_s", "CPU time")):
        lines += [across(f"{title}: {name}", "late", name, measure) for name in (ANCHOR, WARM, COLD)]
    lines += [across(f"A worker's CPU time for a step at TP={n}", "reads", n, "step_cpu_s") for n in SIZES]
    yield markdown(["Milliseconds", *places], lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size-mb", type=int, default=500, help="the least size of the FP8 weights")
    parser.add_argument("--tensors", type=int, default=2048, help="how many weights of 256x256")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--s3", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--scratch", type=Path, help="where the folders go")
    parser.add_argument("--out", type=Path, default=Path("out/store.json"))
    options = parser.parse_args()
    if min(options.size_mb, options.rounds, options.tensors) <= 0 or options.tensors % 256:
        parser.error("--size-mb and --rounds must be positive, and --tensors a positive multiple of 256")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with places_of(options) as places:
        result = measure(places, options)
    report(result, ratios(result), tables, options.out)


if __name__ == "__main__":
    main()
