"""The GPU path, as JSON: quantization against a device copy and torch.compile, and syncs of 8B parameters.

Needs about 55 GB of GPU memory and 30 GB of RAM. With less, pass fewer --layers; each has 193M parameters.
"""

import argparse
import json
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))  # so that it runs from a bare checkout

import ckptsync
from benchmarks import quantize
from benchmarks.workload import matrices, served_module
from ckptsync.bench.stats import summarize
from ckptsync.bench.workload import STEP, Pair
from ckptsync.formats import reference
from ckptsync.formats.scheme import Scheme

TIMES = {
    "stall_s": "trainer stall ms",
    "write_s": "patch written ms",
    "pause_s": "pause ms",
    "total_s": "until served ms",
}


def measure_quantization(device, shape, rounds):
    rate = quantize.measure(device, shape, rounds)
    return {
        "GB/s of input": rate,
        # For each value a copy reads and writes four bytes, and quantizing three.
        "share of a device copy": 3 / 4 * rate[quantize.OURS] / rate[quantize.COPY],
        "times torch.compile": rate[quantize.OURS] / rate[quantize.COMPILED],
    }


def measure_sync(device, layers, hidden, rounds):
    """The standard workload, from a trainer on the GPU to a plain module on the same GPU, over loopback."""
    pair = Pair(matrices(layers, hidden), device)
    pair.step(STEP)
    weights, others = pair.versions
    module, samples = served_module(weights), []
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(module, publisher.address):
        torch.cuda.empty_cache()
        publisher.publish(weights)
        for _ in range(rounds + 1):
            for name, weight in weights.items():  # in place, as an optimizer would
                before = weight.clone()
                weight.copy_(others[name])
                others[name] = before
            torch.get_device_module(device).synchronize()
            report = publisher.publish(weights, wait=False).result()
            samples.append({field: getattr(report, field) for field in (*TIMES, "wire_bytes")})

    state = module.state_dict()
    for name, weight in weights.items():  # a fast sync that is wrong is worth nothing
        for live, expected in zip(
            (state[name], state[f"{name}_scale_inv"]), reference.quantize(weight, Scheme()), strict=True
        ):
            if not torch.equal(live.view(torch.uint8), expected.view(torch.uint8)):
                raise SystemExit(f"{name} differs from the reference after the syncs.")
    row, parameters = summarize(samples[1:]), sum(weight.numel() for weight in weights.values())
    return {
        "parameters": parameters,
        **{title: round(1000 * row[field]["median"], 3) for field, title in TIMES.items()},
        "times smaller than BF16": round(2 * parameters / row["wire_bytes"]["median"]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=42)
    layers = parser.parse_args().layers
    if layers < 1:
        parser.error("--layers must be at least 1")
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs an NVIDIA GPU that torch can see.")
    device = torch.device("cuda", 0)
    result = {"device": torch.cuda.get_device_name(device), "torch": torch.__version__}
    result["quantization of 32768x16384 BF16"] = measure_quantization(device, (32768, 16384), rounds=15)
    result["sync on the standard workload"] = measure_sync(device, layers, hidden=4096, rounds=5)
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
