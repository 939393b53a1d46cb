"""A PROJECTION of a sync on fleets of GPUs, from counted bytes, published bandwidths and the host's measured costs.

Nothing here has run on a GPU. `benchmarks.costs` measures the host's costs, and the hosts' cores are assumed to be as
fast as those. The cost of a change errs high, since it includes finding and writing the change, which a GPU would do.

The trainer has BF16 weights. Its ranks shard rows, with the experts in 16 groups. Workers have whole experts, and cut
most other weights. The network runs at CURVE's rate on 4 threads, or at an eighth of a 400 Gbit/s port if that is less.

The published figures are from:

- GPU memory: https://openmetal.io/resources/blog/how-the-h200-is-built-for-memory-bound-ai-workloads/
- PCIe: https://livebook.manning.com/learn/concepts/pcie--standard/cuda-for-llms
- Ports, and 14 cores for each GPU:
  https://docs.nvidia.com/dgx-basepod/reference-architecture-infrastructure-foundation-enterprise-ai/latest/core-components.html
- A delta of 20.3 GiB in 1,024: https://fireworks.ai/blog/frontier-rl-is-cheaper-than-you-think
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ckptsync.bench.agenda import WORKLOADS
from ckptsync.bench.table import figure, markdown

# Published, in bytes a second.
GPU_MEMORY = {"H100": 3.35e12, "H200": 4.8e12}
PCIE = 64e9  # Gen5 x16, each way
GPUS_PER_HOST = 8
FIREWORKS_DELTA = 0.02  # of the checkpoint's bytes

# Counted.
DOWNLOAD_BYTES, UPLOAD_BYTES = 5, 9  # over PCIe, for each change
SCATTER_BYTES = 64  # a lone byte costs the GPU a read and a write of its 32-byte sector
PATCH_SHARE = 1 / 32  # of a worker's bytes; more changes than that are a reload
UPLOAD_ROOM = 1 << 30  # what a worker can upload before its pause

# Assumed.
EFFICIENCY = 0.7  # the share of a published bandwidth that is reached
PEER_S = 0.2e-3  # the messages between one rank and one worker, on each side
COMMIT_S = 0.05  # the forward pass under way, the votes and the reset of the cache
BOX_BYTES = 4 << 20
GOAL_S = 1


class Weights(NamedTuple):
    """`count` weights of one shape."""

    count: int
    rows: int
    cols: int = 1
    fp8: bool = True
    split: str = "rows"  # among a replica's workers: by "rows", by "columns", each "expert" to one of them, or "none"

    @property
    def nbytes(self):
        blocks = -(-self.rows // 128) * -(-self.cols // 128)
        return self.count * (self.rows * self.cols + 4 * blocks if self.fp8 else 2 * self.rows * self.cols)


def qwen3(layers, heads, kv_heads, mlp):
    return [
        Weights(layers, heads * 128, 4096),
        Weights(layers, 4096, heads * 128, split="columns"),
        Weights(2 * layers, kv_heads * 128, 4096),
        *mlp,
        Weights(2, 151_936, 4096, fp8=False),
        Weights(2 * layers + 1, 4096, fp8=False, split="none"),
        Weights(2 * layers, 128, fp8=False, split="none"),
    ]


MODELS = {
    "Qwen3-8B": qwen3(36, 32, 8, [Weights(2 * 36, 12_288, 4096), Weights(36, 4096, 12_288, split="columns")]),
    "Qwen3-235B": qwen3(
        94, 64, 4, [Weights(3 * 94 * 128, 1536, 4096, split="expert"), Weights(94, 128, 4096, fp8=False, split="none")]
    ),
    "Kimi K2": [
        Weights(3 * 60 * 384, 2048, 7168, split="expert"),
        Weights(2 * 60, 2048, 7168),  # the shared experts
        Weights(60, 7168, 2048, split="columns"),
        Weights(2, 18_432, 7168),  # the dense layer
        Weights(1, 7168, 18_432, split="columns"),
        Weights(61, 1536, 7168, split="none"),  # attention: q_a, kv_a, q_b, kv_b and o
        Weights(61, 576, 7168, split="none"),
        Weights(61, 64 * 192, 1536),
        Weights(61, 64 * 256, 512),
        Weights(61, 7168, 64 * 128, split="columns"),
        Weights(2, 163_840, 7168, fp8=False),
        Weights(60, 384, 7168, fp8=False, split="none"),  # the routers, then their biases and the norms
        Weights(60, 384, fp8=False, split="none"),
        Weights(2 * 61 + 1, 7168, fp8=False, split="none"),
        Weights(61, 1536, fp8=False, split="none"),
        Weights(61, 512, fp8=False, split="none"),
    ],
}


class Fleet(NamedTuple):
    model: str
    gpu: str
    ranks: int
    expert_groups: int  # a rank has some rows of each expert of its group, and of every other weight
    replicas: int
    workers: int  # of each replica

    @property
    def title(self):
        return f"{self.model}, {self.replicas} x {self.workers}"


FLEETS = [
    Fleet("Qwen3-8B", "H100", ranks=8, expert_groups=1, replicas=8, workers=1),
    Fleet("Qwen3-235B", "H100", ranks=64, expert_groups=16, replicas=4, workers=8),
    Fleet("Kimi K2", "H200", ranks=256, expert_groups=16, replicas=4, workers=16),
    Fleet("Kimi K2", "H200", ranks=256, expert_groups=16, replicas=2, workers=64),
]


class Load(NamedTuple):
    """What one process holds."""

    values: float
    fp8_bytes: float
    bf16_bytes: float

    @property
    def nbytes(self):
        return self.fp8_bytes + self.bf16_bytes


def load(model: Sequence[Weights], shares, replicate=False):
    """Of one of `shares` processes. Each of a replica's workers holds all of a weight that is not split."""
    parts = [(w, 1 if replicate and w.split == "none" else 1 / shares) for w in model]
    return Load(
        values=sum(w.count * w.rows * w.cols * part for w, part in parts),
        fp8_bytes=sum(w.nbytes * part for w, part in parts if w.fp8),
        bf16_bytes=sum(w.nbytes * part for w, part in parts if not w.fp8),
    )


def loads(fleet):
    """A trainer rank's and a worker's."""
    model = MODELS[fleet.model]
    return load(model, fleet.ranks), load(model, fleet.workers, replicate=True)


def boxes(fleet):
    """How many boxes of weights a rank sends and a worker takes.

    The edges of the ranks' shards and of the workers' slices cut a weight, and so does a box's greatest size.
    """
    ranks, workers, sent, taken = fleet.ranks, fleet.workers, 0, 0
    for weights in MODELS[fleet.model]:
        cuts = {"rows": max(ranks, workers), "columns": ranks * workers, "expert": ranks // fleet.expert_groups}
        count = max(weights.count * cuts.get(weights.split, min(ranks, weights.rows)), weights.nbytes / BOX_BYTES)
        sent += count / ranks
        taken += count if weights.split == "none" else count / workers
    return sent, taken


class Step(NamedTuple):
    fp8_share: float  # of the bytes, that change
    bf16_share: float
    frame_bytes: float  # for each change

    def changes(self, held):
        return self.fp8_share * held.fp8_bytes + self.bf16_share * held.bf16_bytes


class Host(NamedTuple):
    """One thread's costs, in seconds."""

    trainer_change: float
    worker_change: float
    trainer_box: float
    worker_box: float
    curve_byte: float
    copy_byte: float


def host_of(costs):
    """A change costs the slope from the standard step to a denser one, whichever slope is steeper.

    That leaves out the passes over the model, which a GPU makes. It still has the host finding each change on the
    trainer's side and writing it on the worker's, which a GPU does too.
    """
    steps, tensors = costs["steps"], costs["tensors"]

    def per_change(side):
        return max(
            (steps[name][side] - steps["standard"][side])
            / (steps[name]["fp8_bytes_changed"] - steps["standard"]["fp8_bytes_changed"])
            for name in ("dense", "denser")
        )

    def per_box(side):
        rows, weights = tensors["boxes"], tensors["weights"]
        return max(0, rows["many"][side] - rows["few"][side]) / (weights["many"] - weights["few"])

    bare, sides = costs["wire"]["pyzmq"], ("trainer_s", "worker_s")
    if min(map(per_change, sides)) <= 0:
        raise ValueError("denser steps cost no more than the standard one in it, so it is too small or too noisy")
    copy_byte = steps["standard"]["copy_s"] / (2 * costs["fp8_bytes"])
    return Host(*map(per_change, sides), *map(per_box, sides), bare["total_s"] / bare["wire_bytes"], copy_byte)


def steps_of(costs):
    def step(name):
        row, values = costs["steps"][name], costs["fp8_bytes"]
        changes = row["fp8_bytes_changed"]
        return Step(changes / values, row["bf16_bytes_changed"] / (2 * values), row["wire_bytes"] / changes)

    standard, dense, denser = map(step, ("standard", "dense", "denser"))
    share = FIREWORKS_DELTA / denser.frame_bytes
    return {
        WORKLOADS["standard"].title: standard,
        WORKLOADS["dense"].title: dense,
        "A delta of 2%": Step(share, share, denser.frame_bytes),
        WORKLOADS["denser"].title: denser,
        "Every weight": None,
    }


def project(fleet, step, host, options):
    """Each stage's seconds, with none overlapping but the drift check. Without a step, all bytes travel as they are."""
    rank, worker = loads(fleet)
    memory, pcie = EFFICIENCY * GPU_MEMORY[fleet.gpu], EFFICIENCY * PCIE
    wire = min(options.io_threads / host.curve_byte, EFFICIENCY * options.network_gbit * 1e9 / 8 / GPUS_PER_HOST)
    if step:
        found, applied = step.changes(rank), step.changes(worker)
        written, download, received = SCATTER_BYTES * found, DOWNLOAD_BYTES * found, step.frame_bytes * applied
        frames_s = found * host.trainer_change / options.trainer_threads
        apply_s = applied * host.worker_change / options.worker_threads
    else:
        written, download, received = rank.nbytes, rank.nbytes, worker.nbytes
        frames_s, apply_s = 0, worker.nbytes * host.copy_byte / options.worker_threads
    if step and applied <= PATCH_SHARE * worker.nbytes:
        early = min(UPLOAD_BYTES * applied, UPLOAD_ROOM)
        write_s = (UPLOAD_BYTES * applied - early) / pcie + SCATTER_BYTES * applied / memory
    else:
        early, write_s = 0, worker.nbytes / pcie
    sent, taken = boxes(fleet)
    workers = fleet.replicas * fleet.workers
    stages = {
        "Bookkeeping": sent * host.trainer_box + taken * host.worker_box + (workers + fleet.ranks) * PEER_S,
        "GPU pass": (options.source_bytes * rank.values + rank.nbytes + written) / memory,
        "PCIe": (download + early) / pcie,
        "Frames": frames_s,
        "Network": max(received, received * workers / fleet.ranks) / wire,  # into a worker, or out of a rank
        "Apply": apply_s,
        "Pause": COMMIT_S + write_s,
    }
    hidden_by = stages["GPU pass"] + download / pcie + frames_s + stages["Network"] + apply_s
    return stages | {"Drift check": max(0, worker.nbytes / memory - hidden_by)}


def verdict(fleet, name, stages, step):
    total, bound = sum(stages.values()), max(stages, key=stages.get)
    text = f"- {fleet.title}, {name.lower()}: **{'met' if total < GOAL_S else 'not met'}**, at {figure(total)} s."
    if total < GOAL_S:
        return text
    if step and (room := GOAL_S - total + stages["Apply"]) > 0:
        allowed_ns = 1e9 * room / step.changes(loads(fleet)[1])
        return f"{text} A worker would have to apply a change every {figure(allowed_ns)} ns."
    others = total - stages[bound]
    return f"{text} Without its longest stage ({bound}) it would take {figure(others)} s."


def report(costs, options):
    host, steps = host_of(costs), steps_of(costs)
    yield "**This is a projection, not a measurement.**\n"

    lines = []
    for fleet in FLEETS:
        model, (rank, worker) = MODELS[fleet.model], loads(fleet)
        whole = [load(model, 1).values / 1e9, sum(weights.count for weights in model)]
        trainer = [f"{fleet.ranks} {fleet.gpu}", rank.nbytes / 1e9]
        servers = [f"{fleet.replicas * fleet.workers} {fleet.gpu}", worker.nbytes / 1e9, boxes(fleet)[1]]
        lines.append([fleet.title, *whole, *trainer, *servers])
    headings = ["Parameters, billions", "Weights", "Trainer", "A rank's GB", "Servers", "A worker's GB", "Its boxes"]
    yield markdown(["Model, replicas x workers", *headings], lines)

    yield markdown(
        ["One host thread, as measured", "Trainer", "Worker"],
        [
            ["A change, ns", 1e9 * host.trainer_change, 1e9 * host.worker_change],
            ["A box, us", 1e6 * host.trainer_box, 1e6 * host.worker_box],
            ["CURVE, GB/s", 1e-9 / host.curve_byte, 1e-9 / host.curve_byte],
            ["A plain copy, GB/s", "", 1e-9 / host.copy_byte],
        ],
    )

    lines, verdicts = [], []
    for fleet in FLEETS:
        for name, step in steps.items():
            stages = project(fleet, step, host, options)
            milliseconds = [f"{1e3 * seconds:,.0f}" for seconds in stages.values()]
            total = f"**{1e3 * sum(stages.values()):,.0f}**"
            lines.append([fleet.title, name, *milliseconds, total, max(stages, key=stages.get)])
            if fleet.model == "Kimi K2":
                verdicts.append(verdict(fleet, name, stages, step))
    yield markdown(["Projected, ms", "Update", *stages, "Until served", "Bound by"], lines)

    yield (
        f"The goal is a 1T fleet that serves the next version in under {GOAL_S} s. Assumed here: "
        f"{8 * options.source_bytes}-bit trainer weights,\n{options.network_gbit:g} Gbit/s for each host, "
        f"{options.trainer_threads} threads for a rank's frames, {options.io_threads} I/O threads on each side, and "
        f"{options.worker_threads} for a worker to apply changes.\n"
    )
    yield "\n".join(verdicts)


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--costs", type=Path, default=Path("out/costs.json"), help="what benchmarks.costs wrote")
    parser.add_argument("--source-bytes", type=int, choices=[2, 4], default=2, help="2 for BF16 weights, 4 for FP32")
    parser.add_argument("--network-gbit", type=float, default=400, help="for each host of eight GPUs")
    parser.add_argument("--trainer-threads", type=int, default=8, help="that make a rank's frames")
    parser.add_argument("--io-threads", type=int, default=4, help="of each rank and each worker")
    parser.add_argument("--worker-threads", type=int, default=4, help="that apply changes; ckptsync uses up to 8")
    options = parser.parse_args(arguments)
    if min(options.network_gbit, options.trainer_threads, options.io_threads, options.worker_threads) <= 0:
        parser.error("--network-gbit and the numbers of threads must be positive")
    return options


def main():
    options = parse()
    try:
        parts = list(report(json.loads(options.costs.read_text()), options))
    except (OSError, ValueError, KeyError) as error:
        raise SystemExit(f"Cannot use {options.costs}: {error}. Run `python -m benchmarks.costs` first.") from None
    print(*parts, sep="\n")


if __name__ == "__main__":
    main()
