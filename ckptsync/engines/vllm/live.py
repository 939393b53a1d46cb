"""The model in one vLLM worker, with its mirror."""

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

import msgspec
import torch
from torch import nn
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload import check_plannable, finish_reload, start_reload
from vllm.model_executor.model_loader.reload.direct import loadable_tensors

from ckptsync.checkpoint.files import read_headers, read_tensors
from ckptsync.device.arena import arena_for
from ckptsync.device.patch import Patch
from ckptsync.device.upload import Uploader
from ckptsync.engines.vllm import internals
from ckptsync.engines.vllm.catalog import engine_files, headers_from_config
from ckptsync.engines.vllm.drafter import stale_parts
from ckptsync.engines.vllm.formats import check_online_blocks, live_schemes
from ckptsync.engines.vllm.kv_scales import KvScales, unset_value
from ckptsync.engines.vllm.layouts import NoPatchError
from ckptsync.engines.vllm.narrow import FineScales
from ckptsync.engines.vllm.placement import Copy, place
from ckptsync.engines.vllm.planner import Planner, checkpoint_forms
from ckptsync.errors import SyncError, UnsupportedError
from ckptsync.publish.catalog import Catalog
from ckptsync.publish.encode import Encoder
from ckptsync.publish.names import canonical
from ckptsync.publish.sources import shards, stream
from ckptsync.receive.mirror import Mirror
from ckptsync.receive.receiver import Plan
from ckptsync.wire.slices import Slice


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class LiveVllm:
    forward_rebinds = True  # rotary caches and workspaces are replaced as they grow

    def __init__(
        self,
        model: nn.Module,
        config: Any,
        device: torch.device,
        reload: Callable[[], None],
        after_patch: Callable[[], None],
    ) -> None:
        """Loads the model anew through the mirror, so that even the first sync can be undone.

        `reload` runs `start`, `write` and `finish` with the worker's own bookkeeping around them.
        """
        self.model, self.reload, self._config, self._device = model, reload, config, device
        self._after_patch = after_patch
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
        headers = read_headers(files) or headers_from_config(settings.hf_config, settings.trust_remote_code)
        schemes = live_schemes(model, config)
        if internals.is_online(config):
            check_online_blocks(model, schemes)
        self._kv_scales = KvScales(model, config)

        self.start()
        placement = place(model, config, headers, schemes)
        needs = msgspec.structs.replace(placement.needs, kv_scales_fixed=self._kv_scales.are_fixed())
        self.mirror = Mirror(needs, internals.workers_on_this_host(config))
        numbers = {piece: number for number, piece in enumerate(placement.needs.slices)}
        data = {piece: self.mirror.bytes_of(number) for piece, number in numbers.items()}
        copies = [(c.live, c.part(data[c.piece]).view(c.live.shape)) for c in placement.copies]
        self.arena = arena_for(device, len(self.mirror.data))  # held from now on, so vLLM sizes its cache without it
        self._uploader = Uploader(copies, self.mirror.pinnable, [self.arena])
        self._fine_scales = [(f, [piece.scales(data[piece]) for piece in f.pieces]) for f in placement.fine_scales]
        self._start_at_one = internals.padded_expert_scales(model) + internals.expert_input_scales(model)
        self._padded_rows = internals.vocabulary_padding(model)
        self._untraced = [(piece.name, piece.values(data[piece])) for piece in placement.untraced]
        self._kv_values = {
            (c.module, c.tensor): (c.piece.name, c.part(data[c.piece]))
            for c in placement.copies
            if c.piece.role == "kv_scale"
        }
        try:
            self._fill_mirror(numbers, files, dummy)
            self._kv_scales.review(self._kv_values, changed=set())
        except SyncError as error:
            raise type(error)(f"Cannot start from {settings.model}: {error}") from None
        forms = checkpoint_forms(model, placement)
        self.write()
        self.finish()
        self._kernel_layouts = [(tensor, tensor.data) for _, tensor in loadable_tensors(model)]

        parts: list[Copy | FineScales] = [*placement.copies, *placement.fine_scales]
        for part in parts:
            if _storage(getattr(model.get_submodule(part.module), part.tensor)) != _storage(part.live):
                raise UnsupportedError(
                    f"vLLM moves {part.module}.{part.tensor} on every reload, so it cannot be updated in place. "
                    "Choose another kernel backend."
                )
        self._planner = Planner(model, self.mirror, placement, forms, self._kv_scales, device, self.arena)

    def _fill_mirror(self, numbers: dict[Slice, int], files: list[Path], dummy: bool) -> None:
        """A dummy start takes only the kv and activation scales, which a trainer seldom has."""
        mirror = self.mirror
        for (layer, scale), (_, value) in self._kv_values.items():
            value.fill_(unset_value(self.model.get_submodule(layer), scale))
        optional = {piece.name for piece in numbers if piece.optional}
        tensors = (pair for pair in read_tensors(files, mapped=True) if not dummy or canonical(pair[0]) in optional)
        catalog = Catalog([mirror.needs])
        encoder = Encoder(catalog, allocate=lambda piece: mirror.bytes_of(numbers[piece]))
        names = encoder.take_all(shards(stream(tensors), catalog))
        encoder.check()
        entries = encoder.entries
        if not dummy:
            catalog.check_complete(names)
        for piece, number in numbers.items():
            if piece in entries:
                mirror.trust(number, entries[piece].digest)
            elif piece.role == "kv_scale":
                mirror.trust(number)

    def review(self) -> bool:
        self._kv_scales.bring_back_deleted()
        changed = {self.mirror.needs.slices[number].name for number in self.mirror.touched}
        return self._kv_scales.review(self._kv_values, changed)

    def settle(self) -> None:
        self._planner.note_reload()

    def audit(self) -> list[str]:
        return self._planner.audit()

    def expect_patches(self) -> None:
        self._planner.check_layouts()

    def plan(self) -> Plan | str:
        try:
            patch, deriving = self._planner.plan()
        except NoPatchError as reason:
            return str(reason)
        return Plan(partial(self._patch, patch, deriving), partial(self._planner.note_patch, patch))

    @torch.no_grad()
    def _patch(self, patch: Patch, deriving: list[Any]) -> None:
        """vLLM's pause has left the device idle."""
        patch.write()
        if deriving:
            with set_current_vllm_config(self._config):
                for module in deriving:
                    module.process_weights_after_loading()
            self._kv_scales.settle()
        self._after_patch()
        if self._device.type != "cpu":
            torch.accelerator.synchronize()

    def start(self) -> None:
        self._kv_scales.bring_back_deleted()
        start_reload(self.model)

    @torch.no_grad()
    def write(self) -> None:
        self._kv_scales.reset()
        for scales in self._start_at_one:
            scales.fill_(1)
        for rows in self._padded_rows:
            rows.zero_()
        self._uploader.upload()
        for fine, mirrored in self._fine_scales:
            fine.live.copy_(fine.gather(mirrored))
        if self._untraced:
            cast(Any, self.model).load_weights((name, values.clone()) for name, values in self._untraced)

    @torch.no_grad()
    def finish(self) -> None:
        internals.waive_load_record(self.model)
        with internals.without_requantizing() if internals.is_online(self._config) else contextlib.nullcontext():
            finish_reload(self.model, self._config.model_config, self._device)
        self._kv_scales.settle()
        if self._device.type != "cpu":
            torch.accelerator.synchronize()  # a kernel's failure must reach this vote, not the next request

    def abandon(self) -> None:
        """After a failed reload. Tensors left in checkpoint layout would fail the pointer check of every repair."""
        for tensor, view in self._kernel_layouts:
            if _storage(tensor) == _storage(view):
                tensor.data = view
