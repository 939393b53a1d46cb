"""One run: start the engines, then measure each workload in interleaved rounds and check the outcome."""

import contextlib
import os
import platform
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ckptsync.bench import yardsticks
from ckptsync.bench.agenda import FROM_FP8, MAPPED, NO_CHANGE, NO_WAIT, OURS, RELOAD, SPARSE, WORKLOADS, Agenda
from ckptsync.bench.engines import EngineHandle, start_host, vllm_environment
from ckptsync.bench.methods import Ckptsync, MappedReload, Reload, SyncMethod
from ckptsync.bench.model import RandomQwen3
from ckptsync.bench.ratios import ratios
from ckptsync.bench.stats import Rows, Sample, interleave
from ckptsync.bench.workload import Pair
from ckptsync.errors import InputError, ReplicaError

SCRATCH_COPIES = 4  # of the checkpoint: the start, one for each reload, and the one that is being saved


def run(agenda: Agenda, say: Callable[[str], None]) -> dict[str, Any]:
    started, model = time.monotonic(), RandomQwen3(agenda.size_mb, agenda.scale)
    if shutil.disk_usage(agenda.scratch).free < (needed := SCRATCH_COPIES * model.fp8_bytes):
        raise InputError(
            f"{agenda.scratch} has less than {needed / 1e6:,.0f} MB free. Lower --size-mb or move --scratch."
        )
    say(f"building a model of {model.fp8_bytes / 1e6:,.0f} MB in FP8, and starting the engines")
    results = {}
    with contextlib.ExitStack() as exits:
        scratch = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="ckptsync-bench-", dir=agenda.scratch)))
        bench = Bench(agenda, model, scratch, exits)
        for workload in agenda.workloads:
            say(f"{time.monotonic() - started:.0f} s: measuring {workload}")
            results[workload] = bench.measure(workload)
    setting = {
        "fp8_bytes": model.fp8_bytes,
        "layers": model.layers,
        "hidden": model.hidden,
        "scale": agenda.scale,
        "engine_args": agenda.engine_args,
        "cpu_platform": vllm_environment()["CKPTSYNC_CPU"] == "1",
        "machine": platform.machine(),
        "threads": torch.get_num_threads(),
        "versions": {name: version(name) for name in ("torch", "vllm")},
        "run_s": time.monotonic() - started,
    }
    return {"setting": setting, "workloads": results, "ratios": ratios(results)}


class Bench:
    """The engines and methods of one run. Between workloads, every engine serves the first of the two versions."""

    def __init__(
        self,
        agenda: Agenda,
        model: RandomQwen3,
        scratch: Path,
        exits: contextlib.ExitStack,
        trainer_device: str = "cpu",
    ) -> None:
        self._agenda, self._model, self._scratch = agenda, model, scratch
        host = exits.enter_context(contextlib.closing(start_host(scratch)))
        self._pair = pair = Pair(model.shapes, trainer_device)
        model.save(model.quantize(pair.versions[0], model.empty_checkpoint()), scratch / "start")
        args = {"kv_cache_memory_bytes": 2 * model.cache_bytes} | agenda.engine_args | {"model": str(scratch / "start")}

        self._ours = exits.enter_context(contextlib.closing(Ckptsync()))
        self._methods = {OURS: SyncMethod(EngineHandle(host, OURS, args, self._ours.address), pair, lambda: self._ours)}
        if reloads := [name for name in (RELOAD, MAPPED) if name in agenda.methods]:
            engine = EngineHandle(host, RELOAD, args)
            for name in reloads:
                kind = Reload if name == RELOAD else MappedReload
                self._methods[name] = SyncMethod(engine, pair, partial(kind, engine, model, scratch / name))
        if SPARSE in agenda.methods:
            with mock.patch.dict(os.environ, vllm_environment()):
                from ckptsync.bench.sparse import SparseDisk

            engine = EngineHandle(host, SPARSE, args | {"weight_transfer_config": {"backend": "sparse_disk"}})
            make = partial(SparseDisk, engine, model, scratch / SPARSE, pair.versions[0])
            self._methods[SPARSE] = SyncMethod(engine, pair, make)
        self._cold_start = self._methods[OURS].engine.call("logprobs")

    def measure(self, name: str) -> Rows:
        workload = WORKLOADS[name]
        methods = {key: self._methods[key] for key in self._agenda.methods_for(name)}
        self._pair.step(workload.step, workload.uniform)
        if name == "full-tcp":
            self._ours.turn_off_shared_memory()

        expected = [self._cold_start]
        for key, method in methods.items():  # also the warm-up
            if method.engine.held:  # the reloads share an engine
                method.flip()
            method.flip()
            self._check(key, expected)

        with contextlib.ExitStack() as exits:
            pids = list({pid for method in methods.values() for pid in method.engine.pids})
            rows = interleave(self._contenders(name, methods, exits), self._agenda.rounds, pids)

        for engine, key in {method.engine: key for key, method in methods.items()}.items():
            if engine.held:
                methods[key].flip()
            self._check(key, expected)
        return rows

    def _contenders(
        self, workload: str, methods: dict[str, SyncMethod], exits: contextlib.ExitStack
    ) -> dict[str, Callable[[], Sample]]:
        ours, model = methods[OURS], self._model
        extras: dict[str, Callable[[], Sample]] = {}
        if workload == "stream":
            extras[NO_CHANGE] = partial(ours.flip_under_stream, change=False)
            return {name: method.flip_under_stream for name, method in methods.items()} | extras
        if workload == "standard":
            extras[NO_WAIT] = partial(ours.flip, partial(self._ours, wait=False))
            extras |= yardsticks.in_memory(model, self._pair.versions[0])
        if workload == "full-tcp":  # already quantized, so that the time is the wire's
            fp8 = [model.quantize(weights, model.empty_checkpoint()) for weights in self._pair.versions]
            extras[FROM_FP8] = partial(ours.flip, lambda _: self._ours(fp8[ours.engine.held]))
            extras |= exits.enter_context(yardsticks.on_the_wire(model.fp8_bytes, self._scratch))
        for warm_up in extras.values():
            warm_up()
        return {name: method.flip for name, method in methods.items()} | extras

    def _check(self, name: str, expected: list[Any]) -> None:
        """Checks that the first version gives a cold start's logprobs, and the second others, alike everywhere."""
        engine = self._methods[name].engine
        logprobs = engine.call("logprobs")
        if len(expected) == 1:
            expected.append(logprobs)
        if expected[0] == expected[1]:
            raise ReplicaError(f"A step left the logprobs of {name} unchanged, so the timings cannot be trusted.")
        if logprobs != expected[engine.held]:
            raise ReplicaError(
                f"After {name} the logprobs differ from those of {OURS if engine.held else 'a cold start'}, so the "
                "timings cannot be trusted. If the engine's kernels requantize to UE8M0, pass --scale ue8m0."
            )
