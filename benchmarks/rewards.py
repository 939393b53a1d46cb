"""Reward curves of the GRPO example, for each kind of rollout. Runs already in --out are not repeated."""

import argparse
import functools
import gc
import json
import statistics
import sys
from contextlib import redirect_stdout
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

import ckptsync
from benchmarks.heap import release_free_heap
from examples import grpo_fp8 as example

# By the name of its folders: the label, the served format, whether the trainer matches it, and the colour.
ROLLOUTS = {
    "bf16": ("BF16", "bf16", False, "#bc4c00"),
    "fp8": ("FP8", "fp8", False, "#8c959f"),
    "fp8-matched": ("FP8, matched", "fp8", True, "#1f6feb"),
    "int4-matched": ("INT4, matched", "int4", True, "#1a7f37"),
}


def run(out, name, seeds):
    """The seeds share a server."""
    _, format, is_matched, _ = ROLLOUTS[name]
    missing = [seed for seed in range(seeds) if not (out / f"{name}-{seed}/plot.png").exists()]  # it is written last
    if not missing:
        return
    args = example.make_parser("").parse_args([] if is_matched else ["--no-match"])
    with (
        redirect_stdout(sys.stderr),
        ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
        example.fp8_server(args.model, publisher, out / f"{name}.log", ["--format", format]) as client,
    ):
        for args.seed in missing:
            (folder := out / f"{name}-{args.seed}").mkdir(exist_ok=True)
            example.record(example.train(args, publisher, functools.partial(example.roll_out, client)), folder)
            gc.collect()
            release_free_heap()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/rewards"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rollouts", nargs="+", choices=ROLLOUTS, default=list(ROLLOUTS))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    for name in args.rollouts:
        run(args.out, name, args.seeds)
        (label, _, _, colour), curves = ROLLOUTS[name], []
        for seed in range(args.seeds):
            rows = list(map(json.loads, (args.out / f"{name}-{seed}/metrics.jsonl").read_text().splitlines()))
            curves.append(rewards := [row["reward"] for row in rows])
            axes.plot(rewards, color=colour, linewidth=0.7, alpha=0.4)
            quarter = len(rows) // 4
            result = {"rollouts": label, "seed": seed, "first quarter": statistics.mean(rewards[:quarter])}
            result["last quarter"] = statistics.mean(rewards[-quarter:])
            result["logprob gap"] = statistics.mean(row["logprob_gap"] for row in rows)
            result["median wire bytes"] = statistics.median(row["wire_bytes"] for row in rows)
            print(json.dumps(result), flush=True)
        means = [statistics.mean(step) for step in zip(*curves, strict=True)]
        axes.plot(means, color=colour, linewidth=2, label=label)
    axes.set(xlabel="step", ylabel="reward", ylim=(0, 1.02))
    axes.legend(loc="lower right", frameon=False, title=f"Each of {args.seeds} seeds, and the mean")
    with matplotlib.rc_context({"svg.hashsalt": "ckptsync"}):
        figure.savefig(args.out / "rewards.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
