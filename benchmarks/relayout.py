"""The standard step under a kernel that requantizes and transposes, beside one that keeps the layout."""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path

from ckptsync.bench.agenda import WORKLOADS
from ckptsync.bench.engines import EngineHandle, start_host
from ckptsync.bench.methods import Ckptsync, SyncMethod
from ckptsync.bench.model import RandomQwen3
from ckptsync.bench.ratios import Ratio, judged
from ckptsync.bench.stats import interleave
from ckptsync.bench.table import ratios_table, rows_table
from ckptsync.bench.workload import Pair

CHANGED = "layout changed, UE8M0"
KERNELS = {  # the format of the scales, and vLLM's arguments
    CHANGED: ("ue8m0", {"worker_cls": "benchmarks.relayout_worker.RelayoutWorker"}),
    "layout kept, UE8M0": ("ue8m0", {}),
    "layout kept, float scales": ("float", {}),
}
AIM = 1.5


def start(name, size_mb, pair, host, scratch, exits):
    scale, args = KERNELS[name]
    model, folder = RandomQwen3(size_mb, scale), scratch / scale
    if not folder.exists():
        model.save(model.quantize(pair.versions[0], model.empty_checkpoint()), folder)
    sync = exits.enter_context(contextlib.closing(Ckptsync()))
    args = args | {"model": str(folder), "kv_cache_memory_bytes": 2 * model.cache_bytes}
    return SyncMethod(EngineHandle(host, name, args, sync.address), pair, lambda: sync)


def measure(methods, rounds):
    """Each engine must come back to the logprobs of its start, from others."""
    at_start = {name: method.engine.call("logprobs") for name, method in methods.items()}
    for name, method in methods.items():  # also the warm-up
        method.flip(change=False)
        method.flip()
        if method.engine.call("logprobs") == at_start[name]:
            raise SystemExit(f"A step left the logprobs unchanged with the {name}.")
    pids = [pid for method in methods.values() for pid in method.engine.pids]
    rows = interleave({name: method.flip for name, method in methods.items()}, rounds, pids)
    for name, method in methods.items():
        method.flip(change=bool(method.engine.held))
        if method.engine.call("logprobs") != at_start[name] or rows[name]["commit"] != ["patch"]:
            raise SystemExit(f"The steps were not exact patches with the {name}.")
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size-mb", type=int, default=500, help="of the FP8 weights")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    os.environ.update(CKPTSYNC_CPU="1", PYTHONPATH=str(Path(__file__).parent.parent))

    pair = Pair(RandomQwen3(options.size_mb, "float").shapes)
    pair.step(WORKLOADS["standard"].step)
    with contextlib.ExitStack() as exits:
        scratch = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="ckptsync-bench-")))
        host = exits.enter_context(contextlib.closing(start_host(scratch)))
        methods = {name: start(name, options.size_mb, pair, host, scratch, exits) for name in KERNELS}
        rows = measure(methods, options.rounds)

    served = {name: row["total_s"]["median"] for name, row in rows.items()}
    changed = served.pop(CHANGED)
    ratios = [Ratio(f"Until served, over {name}", changed, kept, at_most=AIM) for name, kept in served.items()]
    print(rows_table(rows), ratios_table(judged(ratios)), sep="\n")


if __name__ == "__main__":
    main()
