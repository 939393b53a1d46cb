"""The GPU path, as JSON: quantization against a device copy and torch.compile, and syncs of 8B parameters.

Needs about 50 GB of GPU memory and 40 GB of RAM. With less, pass fewer --layers; each has 193M parameters.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))  # so that it runs from a bare checkout

import ckptsync
from benchmarks.workload import Trainer, served_module
from ckptsync.engines.patcher import Patcher
from ckptsync.quant import gpu, reference
from ckptsync.quant.scheme import Scheme


def median_ms(seconds):
    return round(1000 * statistics.median(seconds), 3)


def measure_quantization(device, shape, rounds):
    """Interleaved. Each timing spans several launches, so that the host's share of it is small."""
    synchronize, launches = torch.get_device_module(device).synchronize, 10 if device.type == "cuda" else 1
    weight, scheme = (0.02 * torch.randn(shape, device=device)).bfloat16(), Scheme()
    copy, (values, scales) = torch.empty_like(weight), ckptsync.quantize(weight)
    bitmap = torch.empty(gpu.bitmap_words(shape, scheme), dtype=torch.int16, device=device)
    compiled, count = torch.compile(reference.quantize), weight.numel()
    contenders = {  # each with the bytes that it must read and write
        "device copy": (lambda: copy.copy_(weight), 4 * count),
        "quantize": (lambda: gpu.launch(weight, scheme, values, scales), 3 * count + scales.nbytes),
        "quantize and diff": (lambda: gpu.launch(weight, scheme, values, scales, bitmap), 3 * count + bitmap.nbytes),
        "torch.compile of the reference": (lambda: compiled(weight, scheme), 3 * count + scales.nbytes),
    }
    rates = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, (run, nbytes) in contenders.items():
            synchronize()
            start = time.perf_counter()
            for _ in range(launches):
                run()
            synchronize()
            rates[name].append(launches * nbytes / (time.perf_counter() - start) / 1e9)
    rate = {name: statistics.median(samples[1:]) for name, samples in rates.items()}
    return {
        "GB/s read and written": {name: round(value, 1) for name, value in rate.items()},
        "share of a device copy": rate["quantize"] / rate["device copy"],
        "times torch.compile": rate["quantize"] / rate["torch.compile of the reference"],
    }


def measure_sync(device, layers, hidden, rounds):
    """The standard workload, from a trainer on the GPU to a plain module on the same GPU, over loopback."""
    trainer, reports, writes, write = Trainer(layers, hidden, device), [], [], Patcher.write
    weights = trainer.version()
    module = served_module(weights)

    def timed_write(patcher):
        start = time.perf_counter()
        write(patcher)  # returns once the device has finished
        writes.append(time.perf_counter() - start)

    with mock.patch.object(Patcher, "write", timed_write), ckptsync.Publisher("tcp://127.0.0.1:0") as publisher:
        with ckptsync.attach(module, publisher.address):
            torch.cuda.empty_cache()
            publisher.publish(weights)
            for _ in range(rounds + 1):
                trainer.step()
                weights.clear()
                weights = trainer.version()
                torch.get_device_module(device).synchronize()
                reports.append(publisher.publish(weights, wait=False).result())
            in_host_memory = sum(r.data.device != device for r in publisher._tools.residents._residents.values())

    state = module.state_dict()
    for name, weight in weights.items():  # a fast sync that is wrong is worth nothing
        for live, expected in zip(
            (state[name], state[f"{name}_scale_inv"]), reference.quantize(weight, Scheme()), strict=True
        ):
            if not torch.equal(live.view(torch.uint8), expected.view(torch.uint8)):
                raise SystemExit(f"{name} differs from the reference after the syncs.")
    reports, parameters = reports[1:], sum(weight.numel() for weight in weights.values())
    return {
        "parameters": parameters,
        "tensors whose previous version is in host memory": in_host_memory,
        "trainer stall ms": median_ms([report.stall_s for report in reports]),
        "patch written ms": median_ms(writes[-rounds:]),
        "pause ms": median_ms([report.pause_s for report in reports]),
        "until served ms": median_ms([report.total_s for report in reports]),
        "times smaller than BF16": round(2 * parameters / statistics.median(r.wire_bytes for r in reports)),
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
