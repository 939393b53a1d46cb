"""What the host mirror costs a colocated engine, against calling `load_weights` for each tensor, as TRL does.

Each contender is a trainer with a vLLM engine, in a process of its own with one torch thread. A sync's cost is that
process's CPU time. Asleep, it counts from when the weights' memory is back until the engine could generate. On the CPU
platform the engine's memory is the host's, so `load_weights` is one plain copy.

The last table is a PROJECTION from counted bytes and published bandwidths. Nothing here has run on a GPU.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

import ckptsync
from benchmarks.heap import release_free_heap
from benchmarks.projection import EFFICIENCY, GPU_MEMORY, GPUS_PER_HOST, MODELS, PCIE
from benchmarks.ranks import Ranks
from ckptsync.bench.agenda import WORKLOADS
from ckptsync.bench.memory import Peak
from ckptsync.bench.model import RandomQwen3
from ckptsync.bench.stats import interleave, wait_until_quiet
from ckptsync.bench.table import markdown
from ckptsync.bench.workload import Pair
from ckptsync.selftest.forks import use_fork_server

BASELINE = "load_weights"
FORMATS = {BASELINE: None, "ckptsync, BF16": "bf16", "ckptsync, FP8": "fp8"}
STEPS = ("standard", "denser", "full")
CHECKED = "model.layers.0.mlp.down_proj.weight"
ENGINE = dict(
    distributed_executor_backend="external_launcher",
    enable_sleep_mode=True,
    skip_tokenizer_init=True,
    max_model_len=256,
    max_num_seqs=4,
    kv_cache_memory_bytes=32 << 20,
)
NVLINK = 450e9  # an H100's, each way, in bytes a second


class Contender:
    """Its weights go back and forth between the two versions of a pair."""

    current = None  # in each contender's process

    def __init__(self, shapes, args, is_ours):
        from vllm import LLM

        self._pair, self._held = Pair(shapes), 0
        self._pair.step(0.0)
        self._weights = {name: weight.clone() for name, weight in self._pair.versions[0].items()}
        release_free_heap()
        self._peak = Peak()
        self._llm = LLM(**args)
        self._model = self._llm.llm_engine.model_executor.driver_worker.get_model()
        self._publisher = ckptsync.Publisher() if is_ours else None
        if self._publisher:
            ckptsync.attach(self._llm, self._publisher)

    def choose(self, workload):
        self._pair.step(workload.step, workload.uniform)

    def step(self, sleeps):
        if sleeps:
            self._llm.sleep(level=2)
        self._held ^= 1
        for name, weight in self._weights.items():
            weight.copy_(self._pair.versions[self._held][name])
        if sleeps:
            self._llm.wake_up(["weights"])
        started = time.process_time()
        commit = self._sync()
        if sleeps:
            self._llm.wake_up(["kv_cache"])
        wait_until_quiet([])
        cpu_s = time.process_time() - started
        self._check()
        return {"cpu_s": cpu_s, "commit": commit}

    def _sync(self):
        if self._publisher:
            return self._publisher.publish(self._weights).commit
        for pair in self._weights.items():
            self._model.load_weights([pair])
        self._llm.reset_prefix_cache()
        return None

    def _check(self):
        live, weight = self._model.get_parameter(CHECKED), self._weights[CHECKED]
        expected = weight if live.dtype == weight.dtype else ckptsync.quantize(weight)[0]
        if not torch.equal(live.view(torch.uint8), expected.view(torch.uint8)):
            raise RuntimeError("The engine does not hold the trainer's weights, so the figures cannot be trusted.")

    def memory(self):
        """What the process has grown by since before the engine, less the weights that a GPU would hold."""
        release_free_heap()
        served = sum(parameter.nbytes for parameter in self._model.parameters())
        return {"served": served, "host": self._peak.kept - served}


def start(*args):
    os.environ.update(RANK="0", LOCAL_RANK="0")
    Contender.current = Contender(*args)


def call(method, *args):
    return method(Contender.current, *args)


def ask(process, method, *args):
    return process.run(call, method, *args)[0]


def save_unquantized(model, folder):
    model.save(Pair(model.shapes).versions[0], folder)
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))


def measure(size_mb, rounds):
    model, times, memory = RandomQwen3(size_mb, "float"), {}, {}
    use_fork_server()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model")
        save_unquantized(model, folder)
        processes = {}
        for name, served in FORMATS.items():
            args = ckptsync.vllm_args(folder, format=served, **ENGINE) if served else ENGINE | {"model": str(folder)}
            processes[name] = stack.enter_context(Ranks(1, multiprocessing.get_context("forkserver")))
            processes[name].run(start, model.shapes, args, bool(served))
        for step in STEPS:
            for process in processes.values():
                ask(process, Contender.choose, WORKLOADS[step])
            for state, sleeps in (("awake", False), ("asleep", True)):
                steps = {name: partial(ask, process, Contender.step, sleeps) for name, process in processes.items()}
                interleave(steps, 2)  # so that both versions have been sent, and every kernel has run
                times[f"{WORKLOADS[step].title}, {state}"] = interleave(steps, rounds)
            memory[WORKLOADS[step].title] = {
                name: ask(process, Contender.memory) for name, process in processes.items()
            }
    return {"times": times, "memory": memory}


def measured_tables(result):
    ours = [name for name in FORMATS if name != BASELINE]
    lines = []
    for title, rows in result["times"].items():
        baseline_s = rows[BASELINE]["cpu_s"]["median"]
        ratios = [rows[name]["cpu_s"]["median"] / baseline_s for name in ours]
        lines.append([title, 1e3 * baseline_s, *ratios, ", ".join(rows[ours[-1]]["commit"])])
    yield markdown(["CPU time", f"{BASELINE}, ms", *(f"{name} / that" for name in ours), "FP8's commit"], lines)

    lines = [
        [title, *((rows[name]["host"] - rows[BASELINE]["host"]) / rows[name]["served"] for name in ours)]
        for title, rows in result["memory"].items()
    ]
    yield markdown([f"Host memory beyond {BASELINE}'s / served weights", *ours], lines)


def projected_table():
    """For each of a host's GPUs, each with a whole engine. The times are floors: they count one link, and no host."""
    weights = MODELS["Qwen3-8B"]
    fp8, bf16 = sum(kind.nbytes for kind in weights), sum(kind._replace(fp8=False).nbytes for kind in weights)
    share, memory = 1 / GPUS_PER_HOST, GPU_MEMORY["H100"]
    rows = [
        (f"{BASELINE}, DDP", "GPU memory", 2 * bf16, memory, 0),
        (f"{BASELINE}, FSDP2", "NVLink", bf16 * (1 - share), NVLINK, 0),
        # The check for drift reads the engine's weights, and the pass reads the trainer's share in both forms.
        (
            "ckptsync, FP8, never asleep, standard step",
            "GPU memory",
            fp8 + (bf16 + fp8) * share,
            memory,
            fp8 * (1 + share),
        ),
        # The engine's weights go up whole. The trainer's share stays in pinned memory, and is read from there.
        ("ckptsync, FP8, asleep, standard step", "PCIe", fp8 * (1 + share), PCIE, fp8 * (1 + 2 * share)),
        ("ckptsync, BF16, asleep, standard step", "PCIe", bf16 * (1 + share), PCIE, bf16 * (1 + 2 * share)),
    ]
    lines = [
        [title, link, nbytes / 1e9, 1e3 * nbytes / (EFFICIENCY * rate), host * GPUS_PER_HOST / 1e9]
        for title, link, nbytes, rate, host in rows
    ]
    title = f"PROJECTION: Qwen3-8B on {GPUS_PER_HOST} H100s"
    return markdown([title, "Slowest link", "GB over it, each GPU", "At least, ms", "Host memory, GB"], lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size-mb", type=int, default=250, help="millions of weights")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    os.environ.update(CKPTSYNC_CPU="1", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")
    print(*measured_tables(measure(options.size_mb, options.rounds)), projected_table(), sep="\n")


if __name__ == "__main__":
    main()
