"""The ways of getting BF16 weights from a trainer into an FP8 engine."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import save_file

from ckptsync.bench.engines import EngineHandle
from ckptsync.bench.memory import Peak
from ckptsync.bench.model import FILE, RandomQwen3
from ckptsync.bench.workload import Pair, Weights
from ckptsync.publish.publisher import Publisher

Measures = dict[str, Any]
Sync = Callable[[Weights], Measures]


class SyncMethod:
    """A way of syncing, and the engine that it updates."""

    def __init__(self, engine: EngineHandle, pair: Pair, make: Callable[[], Sync]) -> None:
        self.engine, self._pair = engine, pair
        trainer = Peak()
        self.sync = make()
        self._kept = trainer.kept  # all methods share the trainer's process, so each counts what it added

    def flip(self, sync: Sync | None = None, change: bool = True) -> Measures:
        """Times a sync to the version that the engine does not hold, or without `change` to the one it does."""
        engine = self.engine
        engine.label += 1
        if change:
            engine.held = 1 - engine.held
        trainer, workers = Peak(), [Peak(pid) for pid in engine.pids]
        measures = (sync or self.sync)(self._pair.versions[engine.held])
        measures["trainer_bytes"] = max(0, self._kept + trainer.bytes)
        measures["worker_bytes"] = max(worker.highest for worker in workers)
        self._kept += trainer.kept
        return measures

    def flip_under_stream(self, change: bool = True) -> Measures:
        self.engine.call("start_stream")
        started = time.monotonic()
        measures = self.flip(change=change)
        arrivals, old = self.engine.call("stop_stream")
        return gaps(arrivals, old, started) | {name: measures[name] for name in ("pause_s", "total_s")}


def gaps(arrivals: list[float], old: int, started: float) -> Measures:
    """What a client saw of an update that `started` during its stream. The first `old` tokens precede the commit."""
    before = sum(arrival < started for arrival in arrivals)
    ending_at = {at: arrivals[at] - arrivals[at - 1] for at in range(1, len(arrivals))}
    return {
        "usual_gap_s": (arrivals[before - 1] - arrivals[0]) / (before - 1),
        "longest_gap_s": max(gap for at, gap in ending_at.items() if at >= before),
        "commit_gap_s": ending_at[old],
        "staging_tokens": old - before,
    }


class Ckptsync:
    def __init__(self) -> None:
        self._publisher = Publisher("tcp://127.0.0.1:0")
        self.address, self._label = self._publisher.address, 0

    def turn_off_shared_memory(self) -> None:
        self.close()
        # Guarded loopback would go by a Unix socket. These weights are random numbers.
        with mock.patch.dict(os.environ, CKPTSYNC_SHARED_MEMORY="0", CKPTSYNC_INSECURE="1"):
            self._publisher = Publisher(self.address)

    def __call__(self, weights: Weights, wait: bool = True) -> Measures:
        self._label += 1
        self._publisher.wait_for(1)
        started = time.perf_counter()
        if wait:
            report = self._publisher.publish(weights, self._label)
            returned = time.perf_counter()
        else:
            pending = self._publisher.publish(weights, self._label, wait=False)
            returned = time.perf_counter()
            report = pending.result()
        measures = {"stall_s": returned - started, "total_s": time.perf_counter() - started}
        fields = ("write_s", "pause_s", "wire_bytes", "encoding", "commit", "commit_reason")
        return measures | {field: getattr(report, field) for field in fields}

    def close(self) -> None:
        self._publisher.close()


class Reload:
    """Quantizes into recycled memory, saves that as safetensors, and has vLLM reload the file directly."""

    def __init__(self, engine: EngineHandle, model: RandomQwen3, folder: Path) -> None:
        self._engine, self._model, self._file = engine, model, folder / FILE
        self._checkpoint = model.empty_checkpoint()
        model.save(self._checkpoint, folder)

    def __call__(self, weights: Weights) -> Measures:
        started = time.perf_counter()
        self._model.quantize(weights, self._checkpoint)
        self._save()
        stall_s = time.perf_counter() - started  # from here on the trainer need not wait
        calls = [("reload_weights", {"weights_path": str(self._file.parent)})]
        measures = self._engine.call("update", self._engine.label, calls)
        total_s = time.perf_counter() - started
        return measures | {"stall_s": stall_s, "total_s": total_s, "wire_bytes": self._file.stat().st_size}

    def _save(self) -> None:
        save_file(self._checkpoint, self._file)


class MappedReload(Reload):
    """A reload at its very best: it quantizes straight into the file, which stays mapped, and saves nothing."""

    def __init__(self, engine: EngineHandle, model: RandomQwen3, folder: Path) -> None:
        super().__init__(engine, model, folder)
        with self._file.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
        data = torch.from_file(str(self._file), shared=True, size=self._file.stat().st_size, dtype=torch.uint8)[start:]
        self._checkpoint = {
            name: data[slice(*header[name]["data_offsets"])].view(like.dtype).view(like.shape)
            for name, like in self._checkpoint.items()
        }

    def _save(self) -> None:
        pass
