"""What a run can be asked to measure."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ckptsync.bench.workload import STEP
from ckptsync.quant.scheme import ScaleFormat

OURS, RELOAD, MAPPED, SPARSE = METHODS = ("ckptsync", "reload", "reload-mapped", "sparse-disk")
NO_WAIT, NO_CHANGE, FROM_FP8 = (f"{OURS}, {variant}" for variant in ("wait=False", "no change", "from FP8"))


class Workload(NamedTuple):
    title: str
    step: float | None  # None draws new weights
    uniform: bool = False
    most_rounds: int | None = None  # for slow rows on which no target rests


WORKLOADS = {
    "standard": Workload("The standard step, idle engine", STEP),
    "stream": Workload("The standard step, under a streaming client", STEP),
    "dense": Workload("A step of 2e-6 * randn", 2e-6, most_rounds=3),
    "denser": Workload("Every weight moves by 1e-5", 1e-5, uniform=True, most_rounds=3),
    "full": Workload("Every weight changes", None),
    "full-tcp": Workload("Every weight changes, shared memory off", None),
}


@dataclass(frozen=True, kw_only=True)
class Plan:
    size_mb: int
    rounds: int
    methods: list[str]
    workloads: list[str]
    scale: ScaleFormat
    engine_args: dict[str, Any]
    scratch: Path

    def methods_for(self, workload: str) -> list[str]:
        skipped = set()
        if WORKLOADS[workload].step is None:  # its patch would take five bytes a weight, and minutes to apply
            skipped.add(SPARSE)
        if MAPPED in self.methods and workload not in ("standard", "full"):  # it does the same whatever changed
            skipped.add(RELOAD)
        return [name for name in self.methods if name not in skipped]
