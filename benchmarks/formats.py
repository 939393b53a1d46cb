"""For each format that ckptsync quantizes to: the kernel's speed, a step's bytes and time, and NVFP4's moving scale.

Times are CPU time, of the publisher and a plain module together, so that other load on the machine matters little.
"""

import argparse
from statistics import median

import torch

import ckptsync
from benchmarks.harness import cpu_timed
from benchmarks.workload import matrices, module_of, served_module
from ckptsync.bench.table import markdown
from ckptsync.bench.workload import STD, STEP, Pair
from ckptsync.checkpoint import compressed
from ckptsync.formats.block_fp8 import BlockFp8
from ckptsync.formats.choices import GROUPED
from ckptsync.formats.scheme import Scheme

FACTORS = (1, 10, 100)  # of the standard step
ROUNDS = 3


def module_in(name, weights):
    if name == "fp8":
        return served_module(weights)
    forms = {key: GROUPED[name].of(key) for key in weights}
    return module_of(
        {k: torch.zeros_like(t, device="cpu") for k, t in compressed.grouped_headers(weights, forms).items()}
    )


def kernel_speed(name, weight):
    """In billions of values a second, with any pass that the statistics take."""
    form = BlockFp8.of("w", Scheme()) if name == "fp8" else GROUPED[name].of("w")
    times = [cpu_timed(lambda: form.encode(weight, (0, 0), compressed.measure(form, weight)))[1] for _ in range(6)]
    return weight.numel() / median(times[1:]) / 1e9


def with_peaks_raised(weights):
    """The largest value of each grows by 1%, which is one or two steps of BF16, and nothing else changes."""
    raised = {name: weight.clone() for name, weight in weights.items()}
    for weight in raised.values():
        weight.view(-1)[weight.abs().argmax()] *= 1.01
    return raised


def measure(name, base, others):
    """The bytes of all that is served, and those and the seconds of a step to each of `others`."""
    module, steps = module_in(name, base), []
    with ckptsync.Publisher("tcp://127.0.0.1:0", encoding="delta") as pub, ckptsync.attach(module, pub.address):
        pub.publish(base)
        for other in others:
            runs = [cpu_timed(pub.publish, version) for _ in range(ROUNDS) for version in (other, base)]
            steps.append((runs[-1][0].wire_bytes, median(seconds for _, seconds in runs)))
    return sum(tensor.nbytes for tensor in module.parameters()), steps


def share_of_moves(step, values=4096 * 4096, count=200, steps=500):
    """In how many steps NVFP4's overall scale moves, for a matrix of so many values. Only its largest are followed."""
    form, random = GROUPED["nvfp4"].of("w"), torch.Generator().manual_seed(0)
    tails = torch.empty(count, 8, dtype=torch.float64).exponential_(generator=random).cumsum(1) / (2 * values)
    walks = step * torch.randn(steps, count, 8, generator=random).cumsum(0)
    scales = form.overall((-STD * torch.special.ndtri(tails).float() + walks).amax(2))
    return (scales[1:] != scales[:-1]).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--hidden", type=int, default=2048)
    args = parser.parse_args()
    torch.set_num_threads(1)
    pair, others = Pair(matrices(args.layers, args.hidden)), []
    base = pair.versions[0]
    for factor in FACTORS:
        pair.step(factor * STEP)
        others.append({name: weight.clone() for name, weight in pair.versions[1].items()})
    others.append(with_peaks_raised(base))

    rows = []
    for name in ("fp8", *GROUPED):
        whole, steps = measure(name, base, others)
        speed = kernel_speed(name, max(base.values(), key=torch.numel))
        shares = [f"{nbytes / whole:.3%}" for nbytes, _ in steps]
        rows.append([name, f"{whole / 1e6:.1f}", *shares, f"{speed:.2f}", f"{steps[0][1] * 1e3:.0f}"])
    steps = [f"Step x{factor}" for factor in FACTORS]
    print(f"{sum(map(torch.numel, base.values())):,} values. A delta is given as a share of the whole.")
    print(markdown(["Format", "Whole, MB", *steps, "Peaks raised", "Kernel, G values/s", "Step x1, CPU ms"], rows))
    for factor in FACTORS:
        print(f"Step x{factor}: NVFP4's overall scale moves for {share_of_moves(factor * STEP):.2%} of the matrices.")


if __name__ == "__main__":
    main()
