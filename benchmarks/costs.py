"""What a sync costs the trainer and a worker: CPU time, the number of tensors, memory, the wire, and standing idle.

This process is the trainer, and changes its weights in place. The worker is a plain module in a process of its own.
Each has one torch thread, except on the wire. CPU time is a whole process's, until both have fallen quiet again.
"""

import argparse
import contextlib
import os
import secrets
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import torch

import ckptsync
from benchmarks.harness import Worker, expect, keep_following, leave, medians, progress, report
from benchmarks.heap import release_free_heap
from benchmarks.workload import fingerprint, module_of, quantized, served_module
from ckptsync.bench.agenda import WORKLOADS
from ckptsync.bench.memory import Peak
from ckptsync.bench.model import RandomQwen3
from ckptsync.bench.ratios import Ratio
from ckptsync.bench.stats import wait_until_quiet
from ckptsync.bench.table import markdown, ratios_table
from ckptsync.bench.workload import STEP, Pair
from ckptsync.bench.yardsticks import on_the_wire
from ckptsync.source import catalog

STEPS = ("standard", "dense", "denser")
FEW_WEIGHTS = 64
SPARSE_STEPS = 10  # enough to fill a publisher's log
ALL_THREADS = torch.get_num_threads()


def follow(address, shapes, token):
    module = served_module({name: torch.empty(shape, dtype=torch.uint8) for name, shape in shapes.items()})
    keep_following(module, address, token)


class CostedWorker(Worker):
    def set_threads(self, count):
        """On both sides."""
        torch.set_num_threads(count)
        self.call(torch.set_num_threads, count)

    def cpu_during(self, work):
        """Returns what `work` does, with the CPU time that both sides spend on it and on what it leaves running."""
        worker, trainer = self.call(time.process_time), time.process_time()
        sample = work()
        wait_until_quiet([self.pid])
        trainer = time.process_time() - trainer
        worker = self.call(time.process_time) - worker
        return sample | {"trainer_s": trainer, "worker_s": worker, "both_s": trainer + worker}


class Trainer:
    """Weights that go back and forth between the versions of a pair, in place as under an optimizer."""

    def __init__(self, shapes):
        self.shapes, self.pair, self._held = shapes, Pair(shapes), 0
        self.weights = {name: weight.clone() for name, weight in self.pair.versions[0].items()}
        self.fp8_bytes = sum(weight.numel() for weight in self.weights.values())
        self.pair.step(STEP)

    def flip(self):
        self._held ^= 1
        self.copy()

    def copy(self):
        """Also the yardstick: a plain copy of the BF16 weights into existing memory."""
        started = time.thread_time()
        for name, weight in self.weights.items():
            weight.copy_(self.pair.versions[self._held][name])
        return {"trainer_s": time.thread_time() - started}

    def count_changes(self):
        """What differs between the two versions. In FP8, that includes the scales."""

        def differing(before, after, dtype):
            return int(torch.count_nonzero(before.view(dtype) != after.view(dtype)))

        bf16 = list(zip(*(version.values() for version in self.pair.versions), strict=True))
        fp8 = zip(*map(quantized, self.pair.versions), strict=True)
        return {
            "bf16_values_changed": sum(differing(*both, torch.int16) for both in bf16),
            "bf16_bytes_changed": sum(differing(*both, torch.uint8) for both in bf16),
            "fp8_bytes_changed": sum(differing(before, after, torch.uint8) for (_, before), (_, after) in fp8),
        }


class Link:
    """A publisher of the trainer's weights, which a module of the worker's follows."""

    def __init__(self, trainer, worker, *, token=None, encoding="auto"):
        self._trainer, self._worker, self.source = trainer, worker, trainer.weights
        self._publisher = ckptsync.Publisher("tcp://127.0.0.1:0", token=token, encoding=encoding)
        worker.call(follow, self._publisher.address, trainer.shapes, token)
        self.publish()

    def publish(self):
        sync = self._publisher.publish(self.source)
        return {"total_s": sync.total_s, "wire_bytes": sync.wire_bytes}

    def step(self):
        self._trainer.flip()
        return self._worker.cpu_during(self.publish)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        with self._publisher:
            if kind is None:
                served = self._worker.call(leave, self._publisher.address)
                expect(served == fingerprint(quantized(self._trainer.weights)), "The worker")


def warmed_medians(contenders, rounds, worker):
    for warm_up in contenders.values():
        warm_up()
    return medians(contenders, rounds, [worker.pid])


def measure_memory_and_idling(trainer, worker, idle_s):
    """Must come first, while the process has no freed memory to draw on. The loading of kernels is counted apart."""
    small = Trainer({"w.weight": (1024, 1024)})
    release_free_heap()
    loading = Peak()
    with Link(small, worker) as link:
        link.step()
    release_free_heap()
    memory, extra = {"kernels": loading.kept}, Peak()
    with Link(trainer, worker) as link:
        wait_until_quiet([worker.pid])
        memory["first sync"] = extra.bytes
        Peak()  # resets the high-water mark
        for _ in range(SPARSE_STEPS):
            link.step()
        memory["sparse steps"] = extra.bytes
        started = time.monotonic()
        idle = worker.cpu_during(lambda: time.sleep(idle_s) or {})
        return memory, idle | {"total_s": time.monotonic() - started}


def measure_steps(trainer, worker, rounds):
    """Deltas are asked for, since on loopback a dense step might go whole, and then says nothing about a change."""
    results = {}
    with Link(trainer, worker, encoding="delta") as link:
        for name in STEPS:
            trainer.pair.step(WORKLOADS[name].step, WORKLOADS[name].uniform)
            contenders = {"step": link.step, "copy": trainer.copy}
            if name == "standard":
                contenders["no change"] = partial(worker.cpu_during, link.publish)
            rows = warmed_medians(contenders, rounds, worker)
            copy = {"copy_s": rows["copy"]["trainer_s"]}
            if "no change" in rows:
                results["no change"] = rows["no change"] | copy
            results[name] = rows["step"] | copy | trainer.count_changes()
    return results


def io_seconds():
    """The CPU time of each of ZMQ's I/O threads, which do the encrypting."""
    seconds = Counter()
    for thread in psutil.Process().threads():
        with contextlib.suppress(OSError):  # it has ended
            if Path(f"/proc/self/task/{thread.id}/comm").read_text().startswith("ZMQbg/IO"):
                seconds[thread.id] = thread.user_time + thread.system_time
    return seconds


def measure_wire(trainer, worker, rounds):
    trainer.pair.step(None)
    worker.set_threads(ALL_THREADS)
    with (
        mock.patch.dict(os.environ, CKPTSYNC_SHARED_MEMORY="0"),
        Link(trainer, worker, token=secrets.token_hex(32)) as link,
        tempfile.TemporaryDirectory(prefix="ckptsync-bench-") as scratch,
        on_the_wire(trainer.fp8_bytes, Path(scratch), curve=True) as bare,
    ):

        def update():
            before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
            earlier = io_seconds()
            sample = link.step()
            spent = (io_seconds() - earlier).values()
            if psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before < sample["wire_bytes"]:
                raise SystemExit("The update did not go over TCP, so it cannot be compared with pyzmq.")
            return sample | {"io_threads": sum(seconds >= sum(spent) / 10 for seconds in spent)}

        rows = warmed_medians({"ckptsync": update} | bare, rounds, worker)
    worker.set_threads(1)
    return {"ckptsync": rows.pop("ckptsync"), "pyzmq": min(rows.values(), key=lambda row: row["total_s"])}


def measure_tensors(count, worker, rounds):
    """The standard step on `count` weights of 128x128, and on the same bytes in a few."""
    shapes = {
        "many": {f"layers.{i // 128}.experts.{i % 128}.weight": (128, 128) for i in range(count)},
        "few": {f"layers.{i}.weight": (count * 128 * 128 // FEW_WEIGHTS // 2048, 2048) for i in range(FEW_WEIGHTS)},
    }
    results = {"weights": {size: len(shapes[size]) for size in shapes}}
    with contextlib.ExitStack() as exits:
        links = {size: exits.enter_context(Link(Trainer(shapes[size]), worker)) for size in shapes}
        steps = {size: link.step for size, link in links.items()}
        results["mapping"] = warmed_medians(steps, rounds, worker)
        for link in links.values():
            link.source = module_of(link.source)
        results["module"] = warmed_medians(steps, rounds, worker)
        with mock.patch.multiple(catalog, TILE_BYTES=128 * 128, WIDEST_TILE_BYTES=128 * 128):  # as many ranks cut them
            cut = exits.enter_context(Link(Trainer(shapes["few"]), worker))
        cut.source = module_of(cut.source)
        results["boxes"] = warmed_medians({"many": cut.step, "few": steps["few"]}, rounds, worker)
    return results


def measure(options):
    say = progress()
    with CostedWorker() as worker:
        worker.set_threads(1)
        trainer = Trainer(RandomQwen3(options.size_mb, "float").quantized)
        result = {"fp8_bytes": trainer.fp8_bytes, "threads": ALL_THREADS}
        say("memory and idling")
        result["memory"], result["idle"] = measure_memory_and_idling(trainer, worker, options.idle_s)
        say("steps")
        result["steps"] = measure_steps(trainer, worker, options.rounds)
        say("the wire")
        result["wire"] = measure_wire(trainer, worker, options.rounds)
        del trainer
        say("tensors")
        result["tensors"] = measure_tensors(options.tensors, worker, options.rounds)
    say("done, and the worker always ended with the trainer's weights")
    return result


def rate(row):
    return row["wire_bytes"] / row["total_s"]


def ratios(result):
    step, fp8_bytes = result["steps"]["standard"], result["fp8_bytes"]
    yield Ratio("Standard step: the trainer's CPU time / a copy's", step["trainer_s"], step["copy_s"], at_most=2.2)
    yield Ratio("Standard step: the worker's CPU time / a copy's", step["worker_s"], step["copy_s"], at_most=0.65)
    sizes = "{many:,} weights / {few}".format(**result["tensors"]["weights"])
    for source in ("mapping", "module"):
        rows = result["tensors"][source]
        for measure, title in (("both_s", "CPU time of both sides"), ("total_s", "until served")):
            yield Ratio(f"{sizes}, from a {source}: {title}", rows["many"][measure], rows["few"][measure], at_most=2)
    memory = result["memory"]
    yield Ratio("The trainer's extra memory on sparse steps / FP8", memory["sparse steps"], fp8_bytes, at_most=1.3)
    yield Ratio("The same in the first, full sync", memory["first sync"], fp8_bytes)
    ours, bare = result["wire"]["ckptsync"], result["wire"]["pyzmq"]
    yield Ratio("A full update's rate with a token / bare pyzmq's with CURVE", rate(ours), rate(bare), at_least=0.7)
    several = 1 if result["threads"] > 1 else None
    yield Ratio("Cores that it keeps busy, on both sides", ours["both_s"], ours["total_s"], at_least=several)


def tables(result):
    fp8_bytes, steps = result["fp8_bytes"], result["steps"]
    titles = {"no change": "No change"} | {name: WORKLOADS[name].title for name in STEPS}
    yield ratios_table(result["ratios"])

    lines = []
    for name, row in steps.items():
        seconds = [row["copy_s"], row["trainer_s"], row["worker_s"]]
        lines.append([titles[name], *(1e3 * s for s in seconds), *(s / row["copy_s"] for s in seconds[1:])])
    yield markdown(["CPU time", "A copy, ms", "Trainer, ms", "Worker, ms", "Trainer / copy", "Worker / copy"], lines)

    lines = []
    for name in STEPS:
        sent, changes = steps[name]["wire_bytes"], steps[name]["fp8_bytes_changed"]
        percent = [100 * count / fp8_bytes for count in (steps[name]["bf16_values_changed"], changes)]
        lines.append([titles[name], *percent, sent / changes, 2 * fp8_bytes / sent])
    headings = ["BF16 values changed, %", "FP8 bytes changed, %", "Bytes sent a change", "Times smaller than BF16"]
    yield markdown(["", *headings], lines)

    lines = []
    for source in ("mapping", "module"):
        for size, row in result["tensors"][source].items():
            title = f"{result['tensors']['weights'][size]:,} weights, from a {source}"
            lines.append([title, *(1e3 * row[measure] for measure in ("trainer_s", "worker_s", "total_s"))])
    yield markdown(["Standard step", "Trainer's CPU, ms", "Worker's CPU, ms", "Until served, ms"], lines)

    memory, idle, (ours, bare) = result["memory"], result["idle"], result["wire"].values()
    lines = [
        ["The model in FP8, MB", fp8_bytes / 1e6],
        ["The trainer's extra memory at its peak: the first sync, MB", memory["first sync"] / 1e6],
        [f"The same in the next {SPARSE_STEPS} standard steps, MB", memory["sparse steps"] / 1e6],
        ["Besides those, the package's code and kernels, MB", memory["kernels"] / 1e6],
        ["A full update over TCP with a token, from the call until served, MB/s", rate(ours) / 1e6],
        ["Bare pyzmq with CURVE, MB/s", rate(bare) / 1e6],
        [
            f"Cores that the trainer keeps busy in that update, of {result['threads']}",
            ours["trainer_s"] / ours["total_s"],
        ],
        ["Cores that the worker does", ours["worker_s"] / ours["total_s"]],
        ["The trainer's I/O threads that each do a tenth or more of the sending", ours["io_threads"]],
        ["An idle publisher, % of a core", 100 * idle["trainer_s"] / idle["total_s"]],
        ["An idle replica, % of a core", 100 * idle["worker_s"] / idle["total_s"]],
    ]
    yield markdown(["Memory, the wire and idling", ""], lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size-mb", type=int, default=500, help="the least size of the FP8 weights")
    parser.add_argument("--tensors", type=int, default=16_384, help="how many weights of 128x128")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--idle-s", type=float, default=10, help="how long to watch the idle processes")
    parser.add_argument("--out", type=Path, default=Path("out/costs.json"), help="for benchmarks.projection")
    options = parser.parse_args()
    if min(options.size_mb, options.rounds, options.tensors, options.idle_s) <= 0 or options.tensors % 1024:
        parser.error("--size-mb, --rounds and --idle-s must be positive, and --tensors a positive multiple of 1024")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    result = measure(options)
    report(result, ratios(result), tables, options.out)


if __name__ == "__main__":
    main()
