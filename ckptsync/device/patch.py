"""Single bytes for any number of live tensors: made ready while the model serves, and written in one call."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from ckptsync.device import SideStream, has_kernels, host
from ckptsync.device.arena import BYTES_PER_CHANGE, Arena
from ckptsync.device.threads import run_split

ELEMENTS_PER_CHANGE = 16  # a missed cache line, in the unit of work by which threads are woken


class Edits(NamedTuple):
    addresses: np.ndarray  # int64
    values: np.ndarray  # uint8


NO_EDITS = Edits(np.empty(0, np.int64), np.empty(0, np.uint8))


def can_patch(device: torch.device) -> bool:
    return device.type == "cpu" or has_kernels(device)


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Its values in row-major order."""
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """All of the memory that a tensor lies in."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class Piece(NamedTuple):
    addresses: np.ndarray
    values: np.ndarray
    replaced: np.ndarray  # the bytes that `write` found


def _regrouped(edits: list[Edits], size: int) -> Iterator[list[Edits]]:
    """Views of `edits`, in groups of `size` changes but for the last. There is always a group."""
    group, room = [NO_EDITS], size
    for addresses, values in edits:
        while len(values) > room:
            yield [*group, Edits(addresses[:room], values[:room])]
            addresses, values = addresses[room:], values[room:]
            group, room = [], size
        group.append(Edits(addresses, values))
        room -= len(values)
    yield group


def _columns(packed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """(addresses, values)"""
    edge = len(packed) - len(packed) // BYTES_PER_CHANGE
    return packed[:edge].view(torch.int64), packed[edge:]


class Patch:
    """The addresses are not checked: the caller must hold the tensors that they lie in, and give none twice.

    For a device, the pieces are packed in pinned memory, and as many as fit are copied into the arena at once.
    """

    def __init__(self, edits: list[Edits], arena: Arena | None) -> None:
        """`arena` is None for host memory."""
        self._arena = arena
        self.pieces: list[Piece] = []
        self._pinned: list[tuple[torch.Tensor, torch.Tensor]] = []  # for each piece: packed edits, replaced bytes
        if arena is None:
            addresses, values = (np.concatenate(column) for column in zip(NO_EDITS, *edits, strict=True))
            self.pieces.append(Piece(addresses, values, values.copy()))  # copying maps the pages now
            return
        for group in _regrouped(edits, arena.slot_changes):
            self._pack(group, arena.stream)
        self._claim = arena.claim()
        try:
            for number in range(min(len(self.pieces), arena.slots)):
                self._send(number, arena)
        finally:
            arena.finish()

    def _pack(self, group: list[Edits], stream: SideStream) -> None:
        from ckptsync.device.scatter import padded

        count = sum(len(edits.values) for edits in group)
        packed, replaced = stream.host_bytes(BYTES_PER_CHANGE * padded(count)), stream.host_bytes(padded(count))
        piece = Piece(*(column.numpy()[:count] for column in (*_columns(packed), replaced)))
        np.concatenate([edits.addresses for edits in group], out=piece.addresses)
        np.concatenate([edits.values for edits in group], out=piece.values)
        self.pieces.append(piece)
        self._pinned.append((packed, replaced))

    def _send(self, number: int, arena: Arena) -> None:
        (slot, stream), (packed, _) = arena.slot(number), self._pinned[number]
        with stream.use():
            slot[: len(packed)].copy_(packed, non_blocking=True)

    def write(self) -> None:
        """Once the device is idle. Returns when the bytes are in place."""
        if (arena := self._arena) is None:
            count = len(self.pieces[0].values)
            run_split(self._exchange, count, count * ELEMENTS_PER_CHANGE)
            return
        from ckptsync.device.scatter import scatter

        staged = arena.slots if arena.claims == self._claim else 0  # a sleep, say, has come between
        arena.claim()
        try:
            for number, (packed, replaced) in enumerate(self._pinned):
                if number >= staged:
                    self._send(number, arena)
                slot, stream = arena.slot(number)
                with stream.use():
                    scatter(*_columns(slot[: len(packed)]), replaced, len(self.pieces[number].values))
        finally:
            arena.finish()

    def _exchange(self, start: int, stop: int) -> None:
        host.exchange(*(column[start:stop] for column in self.pieces[0]))
