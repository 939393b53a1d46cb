"""Reward curves of the GRPO example with FP8 and with BF16 rollouts. Runs already in --out are not repeated."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

EXAMPLE = Path(__file__).parent.parent / "examples/grpo_fp8.py"
ROLLOUTS = {"FP8": ([], "#1f6feb"), "BF16": (["--bf16"], "#bc4c00")}


def run(folder, seed, flags):
    if not (folder / "plot.png").exists():  # which the example writes last
        command = [sys.executable, EXAMPLE, "--seed", str(seed), "--out", folder, *flags]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/rewards"))
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, (flags, colour) in ROLLOUTS.items():
        curves = []
        for seed in range(args.seeds):
            rows = run(args.out / f"{name.lower()}-{seed}", seed, flags)
            curves.append(rewards := [row["reward"] for row in rows])
            axes.plot(rewards, color=colour, linewidth=0.7, alpha=0.4)
            quarter = len(rows) // 4
            result = {"rollouts": name, "seed": seed, "first quarter": statistics.mean(rewards[:quarter])}
            result["last quarter"] = statistics.mean(rewards[-quarter:])
            result["logprob gap"] = statistics.mean(row["logprob_gap"] for row in rows)
            result["median wire bytes"] = statistics.median(row["wire_bytes"] for row in rows)
            print(json.dumps(result), flush=True)
        means = [statistics.mean(step) for step in zip(*curves, strict=True)]
        axes.plot(means, color=colour, linewidth=2, label=f"{name} rollouts: each of {args.seeds} seeds, and the mean")
    axes.set(xlabel="step", ylabel="reward", ylim=(0, 1.02))
    axes.legend(loc="lower right", frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "ckptsync"}):
        figure.savefig(args.out / "rewards.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
