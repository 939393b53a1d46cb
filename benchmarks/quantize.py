"""Block quantization against torch.compile of the reference and a plain copy, interleaved in one run."""

import json
import statistics
import time

import torch

import ckptsync
from ckptsync.quant import reference
from ckptsync.quant.dispatch import quantize_into
from ckptsync.quant.scheme import Scheme

SHAPE = (8192, 4096)
ROUNDS = 15


def main():
    weight = (0.02 * torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))).bfloat16()
    scheme, copy = Scheme(), torch.empty_like(weight)
    values, scales = ckptsync.quantize(weight)
    compiled = torch.compile(reference.quantize)
    contenders = {
        "ckptsync.quantize": lambda: ckptsync.quantize(weight),
        "the same, into fresh pages": lambda: quantize_into(weight, scheme, torch.empty_like(values), scales),
        "torch.compile of the reference": lambda: compiled(weight, scheme),
        "the reference": lambda: reference.quantize(weight, scheme),
        "copy_, output reused": lambda: copy.copy_(weight),
        "clone": weight.clone,
    }
    seconds = {name: [] for name in contenders}
    for _ in range(ROUNDS + 1):
        for name, run in contenders.items():
            time.sleep(0.05)  # torch's threads spin for a while after a call, and would slow the next contender
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    rate = {name: weight.nbytes / statistics.median(times[1:]) / 1e9 for name, times in seconds.items()}
    result = {
        "threads": torch.get_num_threads(),
        "GB/s of input": {name: round(value, 2) for name, value in rate.items()},
        "times torch.compile": round(rate["ckptsync.quantize"] / rate["torch.compile of the reference"], 2),
        "share of a plain copy": round(rate["ckptsync.quantize"] / rate["copy_, output reused"], 2),
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
