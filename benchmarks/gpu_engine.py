"""A random model of Qwen3-8B's shape on real vLLM with CUDA graphs: ckptsync's syncs beside vLLM's own reload.

The trainer's weights and both engines share one GPU. It needs about 70 GB there, 100 GB of RAM and 40 GB of scratch.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))  # so that it runs from a bare checkout

from ckptsync.bench.agenda import MAPPED, NO_WAIT, OURS, RELOAD, Agenda
from ckptsync.bench.model import RandomQwen3
from ckptsync.bench.run import Bench
from ckptsync.bench.table import rows_table
from ckptsync.platforms import uses_cpu_platform

QWEN3_8B_MB = 6945  # in FP8: 36 layers of width 4096, with 32 heads, 8 of them for the cache, and an MLP of 12288
QWEN3_VOCABULARY = 151_936
# Without torch.compile, whose tuning may differ between the two engines. Their logprobs must be equal.
GRAPHS = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}


class TrainerOnDevice(Bench):
    def _contenders(self, workload, methods, exits):
        """Without the host's copies as yardsticks, which say nothing about a GPU."""
        if workload != "standard":
            return super()._contenders(workload, methods, exits)
        without_waiting = partial(methods[OURS].flip, partial(self._ours, wait=False))
        return {name: method.flip for name, method in methods.items()} | {NO_WAIT: without_waiting}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size-mb", type=int, default=QWEN3_8B_MB, help="of the FP8 weights")
    parser.add_argument("--vocabulary", type=int, default=QWEN3_VOCABULARY)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--engine-args", type=json.loads, default={}, help="a JSON object, for both engines")
    parser.add_argument("--scratch", type=Path, default=Path("/dev/shm"), help="for the reload's files")
    options = parser.parse_args()
    if min(options.size_mb, options.rounds) < 1 or options.vocabulary < 512:
        parser.error("--size-mb and --rounds must be at least 1, and --vocabulary at least 512")

    on_gpu = not uses_cpu_platform()
    scale = "ue8m0" if on_gpu else "float"  # which vLLM's default kernels would otherwise requantize to
    model = RandomQwen3(options.size_mb, scale, options.vocabulary)
    # The default is a share of the free memory, which here is what two engines and two versions have left.
    os.environ.setdefault("CKPTSYNC_PUBLISHER_DEVICE_BYTES", str(2 * model.fp8_bytes))
    agenda = Agenda(
        size_mb=options.size_mb,
        rounds=options.rounds,
        methods=[OURS, RELOAD, MAPPED],
        workloads=["standard", "stream"],
        scale=scale,
        engine_args=(GRAPHS if on_gpu else {}) | options.engine_args,
        scratch=options.scratch,
    )
    with contextlib.ExitStack() as exits:
        scratch = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="ckptsync-bench-", dir=agenda.scratch)))
        bench = TrainerOnDevice(agenda, model, scratch, exits, "cuda" if on_gpu else "cpu")
        results = {workload: bench.measure(workload) for workload in agenda.workloads}

    for workload, rows in results.items():
        print(rows_table(rows, workload), file=sys.stderr)
    setting = {
        "device": torch.cuda.get_device_name() if on_gpu else "the CPU platform",
        "versions": {name: version(name) for name in ("torch", "vllm")},
        "layers": model.layers,
        "hidden": model.hidden,
        "vocabulary": model.vocabulary,
        "engine_args": agenda.engine_args,
    }
    print(json.dumps({"setting": setting, "workloads": results}, indent=2))
    if (ours := results["standard"][OURS])["commit"] != ["patch"]:
        raise SystemExit(f"A standard step was not committed as a patch: {', '.join(ours['commit_reason'])}.")


if __name__ == "__main__":
    main()
