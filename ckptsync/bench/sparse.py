"""vLLM's `sparse_disk` as a baseline."""

import time
from collections.abc import Iterator
from pathlib import Path

import torch
from vllm.distributed.weight_transfer.sparse_disk_engine import SparseWeightPatch, save_sparse_patches

from ckptsync.bench.diffing import take_changes
from ckptsync.bench.engines import EngineHandle
from ckptsync.bench.methods import Measures
from ckptsync.bench.model import RandomQwen3
from ckptsync.bench.workload import Weights
from ckptsync.formats.dispatch import quantize_into
from ckptsync.formats.scheme import FP8, SCALE_SUFFIX


class SparseDisk:
    def __init__(self, engine: EngineHandle, model: RandomQwen3, folder: Path, served: Weights) -> None:
        self._engine, self._model, self._folder = engine, model, folder
        self._held = model.quantize(served, model.empty_checkpoint())
        self._scratch = torch.zeros(max(served[name].numel() for name in model.quantized), dtype=FP8)
        folder.mkdir()
        engine.call("rpc", "init_weight_transfer_engine", {"patch_dir": str(folder)})

    def __call__(self, weights: Weights) -> Measures:
        started, label = time.perf_counter(), self._engine.label
        file = save_sparse_patches(self._patches(weights), self._folder, label)
        stall_s = time.perf_counter() - started  # from here on the trainer need not wait
        update = ("update_weights", {"update_info": {"version": label}})
        calls = [("start_weight_update", {}), update, ("finish_weight_update", {})]
        measures = self._engine.call("update", label, calls)
        measures |= {"stall_s": stall_s, "total_s": time.perf_counter() - started, "wire_bytes": file.stat().st_size}
        file.unlink()
        return measures

    def _patches(self, weights: Weights) -> Iterator[SparseWeightPatch]:
        for name, tensor in self._checkpoint_form(weights):
            indices, values = take_changes(tensor, self._held[name])
            if len(indices):
                yield SparseWeightPatch(name, indices, values, tuple(tensor.shape))

    def _checkpoint_form(self, weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
        """Quantizes each weight into one buffer, so that it is still cached when it is compared."""
        for name, weight in weights.items():
            if name in self._model.quantized:
                values = self._scratch[: weight.numel()].view(weight.shape)
                scales = torch.empty_like(self._held[name + SCALE_SUFFIX])
                quantize_into(weight, self._model.scheme, values, scales)
                yield name, values
                yield name + SCALE_SUFFIX, scales
            else:
                yield name, weight
