"""The model in one vLLM worker, with its mirror."""

import contextlib
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import nn
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload import check_plannable, finish_reload, start_reload
from vllm.model_executor.model_loader.reload.direct import loadable_tensors
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights

from ckptsync.checkpoint.built import headers_from_config
from ckptsync.checkpoint.files import read_headers, read_tensors
from ckptsync.checkpoint.names import nested_towers
from ckptsync.checkpoint.stacks import split_headers
from ckptsync.device.arena import arena_for
from ckptsync.device.threads import share_cores
from ckptsync.engines.vllm import internals
from ckptsync.engines.vllm.arithmetic import Kernels
from ckptsync.engines.vllm.chooser import Chooser, PatchCommit
from ckptsync.engines.vllm.drafter import stale_parts
from ckptsync.engines.vllm.formats import Headers, check_online_blocks, live_schemes
from ckptsync.engines.vllm.kv_scales import KvScales, unset_value
from ckptsync.engines.vllm.model_files import engine_files
from ckptsync.engines.vllm.placement import checkpoint_forms, place
from ckptsync.engines.vllm.probe import probe
from ckptsync.engines.vllm.reloader import Reloader
from ckptsync.engines.vllm.served_config import served_config
from ckptsync.engines.vllm.slot import LoraSlot
from ckptsync.engines.vllm.translator import Translator
from ckptsync.engines.vllm.units import find_units, storage_of
from ckptsync.errors import SyncError, UnsupportedError
from ckptsync.formats.checks import is_power_of_two
from ckptsync.replica.commit import Work
from ckptsync.replica.mirror import Mirror
from ckptsync.source.convert import fill
from ckptsync.source.names import canonical
from ckptsync.source.read import stream

log = logging.getLogger("ckptsync")


def _checkpoint_headers(files: list[Path], model_config: Any) -> Headers:
    """Returns the headers under the served names. Without files, they come from the model's config."""
    headers = read_headers(files) or headers_from_config(model_config.hf_config, model_config.trust_remote_code)
    nested = nested_towers(headers, model_config.hf_config.to_dict())
    return split_headers({nested.get(name, name): header for name, header in headers.items()})


class LiveVllm:
    """Implements `replica.commit.LiveModel`, and the three steps of a reload: `start`, `write` and `finish`."""

    forward_rebinds = True  # rotary caches and workspaces are replaced as they grow
    post_processes = True

    def __init__(
        self,
        model: nn.Module,
        slot: LoraSlot,
        config: Any,
        device: torch.device,
        reload: Callable[[], None],
        after_patch: Callable[[], None],
    ) -> None:
        """Loads the model anew through the mirror, so that even the first sync can be undone.

        `reload` runs `start`, `write` and `finish` with the worker's own bookkeeping around them. The
        model's layers are out of their LoRA wrappers during this call, and during that one.
        """
        self.model, self.reload, self._config, self._device = model, reload, config, device
        self._slot, self._after_patch = slot, after_patch
        self._work: PatchCommit | None = None  # while it is set, `start`, `write` and `finish` do only its part
        self.stale: tuple[str, ...] = stale_parts(config)  # what syncs leave at its start-up weights
        try:
            check_plannable(model)
        except RuntimeError as error:
            raise UnsupportedError(
                f"ckptsync cannot update {config.model_config.model} in place: {error}. Choose another kernel backend "
                "or format."
            ) from error
        settings, dummy = config.model_config, internals.is_dummy(config)
        files = engine_files(settings, config.load_config, dummy)
        headers, schemes = _checkpoint_headers(files, settings), live_schemes(model, config)
        if internals.is_online(config):
            check_online_blocks(model, schemes)
        self._kv_scales = KvScales(model, config)
        kernels = Kernels(model, internals.is_online(config))

        self.start()
        placement = place(model, config, headers, schemes)
        factors = slot.place(placement.copies)
        layout = msgspec.structs.replace(
            placement.layout,
            slices=(*placement.layout.slices, *dict.fromkeys(piece for piece, _ in factors)),
            kv_scales_fixed=self._kv_scales.are_fixed(),
            config=served_config(settings),
            arithmetic=kernels.arithmetic(placement.copies),
            slot=slot.name,
        )
        if device.type != "cpu":
            share_cores(internals.workers_on_this_host(config))
        self.mirror = Mirror(layout, internals.workers_on_this_host(config))
        self.arena = arena_for(device, len(self.mirror.data))  # held from now on, so vLLM sizes its cache without it
        self._reloader = Reloader(model, self.mirror, placement, factors, self.arena)
        self.writer = self._reloader.writer
        self._kv_values = {
            (c.module, c.tensor): (c.piece.name, c.part(self.mirror.bytes_of(layout.numbers[c.piece])))
            for c in placement.copies
            if c.piece.role == "kv_scale"
        }
        self._kv_slices = np.flatnonzero([piece.role == "kv_scale" for piece in layout.slices])
        self._exponents = next(iter(layout.ue8m0_scales), None)  # one weight's scales, which stand for all
        try:
            self._fill_mirror(files, dummy)
            self._kv_scales.review(self._kv_values, changed=set())
        except SyncError as error:
            raise type(error)(f"Cannot start from {settings.model}: {error}") from None
        forms = checkpoint_forms(model, placement)
        units = find_units(model, forms)
        probed = probe(units)
        self.start()
        self.write()
        self.finish()
        self._kernel_forms = [(tensor, tensor.data) for _, tensor in loadable_tensors(model)]

        written = forms | {(copy.module, copy.tensor): copy.live for copy in placement.copies}
        for (module, name), form in written.items():
            if storage_of(getattr(model.get_submodule(module), name)) != storage_of(form):
                raise UnsupportedError(
                    f"vLLM moves {module}.{name} on every reload, so it cannot be updated in place. "
                    "Choose another kernel backend."
                )
        translator = Translator(self.mirror, placement, self._reloader, probed)
        self._chooser = Chooser(
            model, self.mirror, placement, units, slot, self._reloader, translator, self._kv_scales, device, self.arena
        )

    def _fill_mirror(self, files: list[Path], dummy: bool) -> None:
        """Reads the checkpoint into the mirror.

        A dummy start reads only the kv and activation scales, which a trainer seldom has.
        """
        mirror, numbers = self.mirror, self.mirror.layout.numbers
        for (layer, scale), (_, value) in self._kv_values.items():
            value.fill_(unset_value(self.model.get_submodule(layer), scale))
        optional = {piece.name for piece in numbers if piece.optional}
        tensors = (pair for pair in read_tensors(files, mapped=True) if not dummy or canonical(pair[0]) in optional)
        filled = fill(mirror.layout, mirror.values, stream(tensors), partial=dummy)
        mirror.trust([number for piece, number in numbers.items() if piece in filled or piece.role == "kv_scale"])

    def review(self) -> bool:
        self._warn_of_requantizing()
        self._kv_scales.bring_back_deleted()
        touched = self._kv_slices[np.isin(self._kv_slices, self.mirror.touched)]
        changed = {self.mirror.layout.slices[number].name for number in touched}
        return self._kv_scales.review(self._kv_values, changed)

    def _warn_of_requantizing(self) -> None:
        """Warns, once, of float scales where UE8M0 is wanted. A cold start takes those too."""
        if self._exponents and not is_power_of_two(self.mirror.values(self._exponents)):
            self._exponents = None
            log.warning(
                "This version has float scales, and this engine wants powers of two. Its kernels may quantize the "
                "weights a second time, which adds to the error. Publish them unquantized, or open the store's "
                "Publisher with like= a folder from `ckptsync quantize --scale ue8m0`."
            )

    def settle(self) -> None:
        self._chooser.note_reload()

    def audit(self) -> list[str]:
        return self._chooser.audit()

    def expect_patches(self) -> None:
        self._chooser.expect_patches()

    def plan(self) -> Work:
        work = self._chooser.plan()
        settle = partial(self._chooser.note_patch, work)
        return Work(partial(self._patch, work), settle, post_processes=work.post_processes)

    def _patch(self, work: PatchCommit) -> None:
        """Carries out a patch commit. vLLM's pause has left the device idle."""
        self.writer.write(work.patch, work.factors)
        self._work = work
        try:
            if work.post_processes:
                self.reload()
            else:
                self._refresh(work)
        finally:
            self._work = None
        if work.hooks.unknown and not self._chooser.hooks_stayed_within():
            self.mirror.check()
            self.reload()

    def _refresh(self, work: PatchCommit) -> None:
        """Does what `reload` would, but without the worker's bookkeeping, which costs more than the work."""
        if work.loads or work.hooks.deriving:
            with set_current_vllm_config(self._config), self._slot.unwrapped():
                self.start()
                self.write()
                self.finish()
        self._after_patch()
        self._wait_for_device()

    def start(self) -> None:
        if self._work is None:
            self._kv_scales.bring_back_deleted()
            start_reload(self.model)
        elif self._work.alone:
            internals.view_as_checkpoint(self.model, [t for unit in self._work.alone for t in unit.tensors()])

    @torch.no_grad()
    def write(self) -> None:
        if self._work is None:
            self._kv_scales.reset()
            self._slot.clear()
            self._reloader.write()
        elif self._work.loads:
            with internals.update_in_progress():
                self._reloader.write(self._work.alone)

    @torch.no_grad()
    def finish(self) -> None:
        with internals.without_requantizing() if internals.is_online(self._config) else contextlib.nullcontext():
            if self._work is None:
                internals.waive_load_record(self.model)
                finish_reload(self.model, self._config.model_config, self._device)
            else:
                self._finish_part(self._work)
        self._kv_scales.settle()
        self._wait_for_device()

    def _finish_part(self, work: PatchCommit) -> None:
        for unit in work.alone:
            unit.post_process()
        if work.hooks.unknown:
            self._chooser.watch_hooks()
        if work.hooks.unknown or work.hooks.deriving:
            finalize_model_weights(self.model, self._device)

    def _wait_for_device(self) -> None:
        """Waits for queued kernels, so that a failure reaches this vote and not the next request."""
        if self._device.type != "cpu":
            torch.accelerator.synchronize()

    def abandon(self) -> None:
        """Puts tensors back in kernel form after a failed reload, or every repair would fail its pointer check."""
        for tensor, view in self._kernel_forms:
            if storage_of(tensor) == storage_of(view):
                tensor.data = view
