"""Copying the mirror into the model's tensors while they are in checkpoint layout: all of them, or some units'."""

from collections.abc import Iterable
from typing import Any

import torch

from ckptsync.device.arena import Arena
from ckptsync.device.upload import Copy, Uploader
from ckptsync.engines.vllm import internals
from ckptsync.engines.vllm.placement import Placement
from ckptsync.engines.vllm.units import Unit, storage_of
from ckptsync.receive.mirror import Mirror


class Loader:
    def __init__(self, model: Any, mirror: Mirror, placement: Placement, arena: Arena | None) -> None:
        """Call it while the model is in checkpoint layout."""
        data = {piece: mirror.bytes_of(number) for number, piece in enumerate(mirror.needs.slices)}
        self._model = model
        self.copies: list[Copy] = [(c.live, c.part(data[c.piece]).view(c.live.shape)) for c in placement.copies]
        self.fine_scales = [(f, [piece.scales(data[piece]) for piece in f.pieces]) for f in placement.fine_scales]
        self._uploader = Uploader(self.copies, mirror.pinnable, [arena])
        self._storages = [storage_of(live) for live, _ in self.copies]
        self._untraced = [(piece.name, piece.values(data[piece])) for piece in placement.untraced]
        ones = internals.padded_expert_scales(model) + internals.expert_input_scales(model)
        self._fills = [(scales, 1) for scales in ones] + [(rows, 0) for rows in internals.vocabulary_padding(model)]

    @torch.no_grad()
    def write(self, units: Iterable[Unit] | None = None) -> None:
        """The untraced tensors are always written."""
        chosen = None if units is None else {storage_of(tensor) for unit in units for tensor in unit.tensors()}

        def is_chosen(storage: int) -> bool:
            return chosen is None or storage in chosen

        for tensor, value in self._fills:
            if is_chosen(storage_of(tensor)):
                tensor.fill_(value)
        self._uploader.upload([number for number, storage in enumerate(self._storages) if is_chosen(storage)])
        for fine, mirrored in self.fine_scales:
            if is_chosen(storage_of(fine.live)):
                fine.live.copy_(fine.gather(mirrored))
        if self._untraced:
            self._model.load_weights((name, values.clone()) for name, values in self._untraced)
