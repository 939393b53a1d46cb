"""Copies the mirror into the model's tensors while they are in checkpoint form: all of them, or some units'."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ckptsync.device.arena import Arena
from ckptsync.device.upload import Copy
from ckptsync.engines.vllm import internals
from ckptsync.engines.vllm.placement import Placement
from ckptsync.engines.vllm.slot import Factors
from ckptsync.engines.vllm.units import Unit, storage_of
from ckptsync.replica.mirror import Mirror
from ckptsync.replica.writer import Writer


def _storages_of(units: Iterable[Unit]) -> set[int]:
    return {storage_of(tensor) for unit in units for tensor in unit.tensors()}


class Reloader:
    def __init__(self, model: Any, mirror: Mirror, placement: Placement, factors: Factors, arena: Arena | None) -> None:
        """Pairs each live tensor with its bytes in the mirror. The model must be in checkpoint form."""
        data = {piece: mirror.bytes_of(number) for number, piece in enumerate(mirror.layout.slices)}
        self._model = model
        self.copies: list[Copy] = [(c.live, c.part(data[c.piece]).view(c.live.shape)) for c in placement.copies]
        self.copies += [(live, mirror.values(piece)) for piece, live in factors]
        self.fine_scales = [(f, [mirror.values(piece.stored[1]) for piece in f.pieces]) for f in placement.fine_scales]
        self.writer = Writer(mirror, self.copies, [arena])
        self._storages = np.array([storage_of(live) for live, _ in self.copies], np.int64)
        self._untraced = [(piece.name, piece.values(data[piece])) for piece in placement.untraced]
        ones = internals.padded_expert_scales(model) + internals.expert_input_scales(model)
        self._fills = [(scales, 1) for scales in ones] + [(rows, 0) for rows in internals.vocabulary_padding(model)]

        numbers = mirror.layout.numbers
        self.untraced_slices = [numbers[piece] for piece in placement.untraced]
        self._slices: dict[int, list[int]] = defaultdict(list)  # that fill each storage
        for storage, number in zip(self._storages.tolist(), self.writer.routes.slices.tolist(), strict=True):
            self._slices[storage].append(number)
        for fine in placement.fine_scales:
            self._slices[storage_of(fine.live)] += [numbers[piece.stored[1]] for piece in fine.pieces]

    def slices(self, units: Iterable[Unit]) -> np.ndarray:
        """Returns the numbers of the mirror's slices that fill these units."""
        numbers = [number for storage in _storages_of(units) for number in self._slices.get(storage, ())]
        return np.unique(np.array(numbers, np.int64))

    @torch.no_grad()
    def write(self, units: Iterable[Unit] | None = None) -> None:
        """Writes these units, or the whole model if None. The untraced tensors are always written."""
        chosen = None if units is None else _storages_of(units)

        def is_chosen(storage: int) -> bool:
            return chosen is None or storage in chosen

        for tensor, value in self._fills:
            if is_chosen(storage_of(tensor)):
                tensor.fill_(value)
        self.writer.write(copies=None if chosen is None else np.flatnonzero(np.isin(self._storages, list(chosen))))
        for fine, mirrored in self.fine_scales:
            if is_chosen(storage_of(fine.live)):
                fine.live.copy_(fine.gather(mirrored))
        if self._untraced:
            self._model.load_weights((name, values.clone()) for name, values in self._untraced)
