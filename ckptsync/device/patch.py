"""A patch: single bytes for any number of live tensors, made ready while the model serves and written in one call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ckptsync.device import has_kernels, host
from ckptsync.device.arena import BYTES_PER_CHANGE, Arena
from ckptsync.device.threads import run_split

ELEMENTS_PER_CHANGE = 16  # a missed cache line, in the unit of work by which threads are woken


class Edits(NamedTuple):
    addresses: np.ndarray  # int64
    values: np.ndarray  # uint8


NO_EDITS = Edits(np.empty(0, np.int64), np.empty(0, np.uint8))


class Runs(NamedTuple):
    """Changes whose addresses follow from their positions, so that those need not be stored.

    A row of the table has the address of a run's int64 positions, that of its values, and their number. Then comes
    its route: a first position, the address of that, the bytes in a row, and the pitch of the rows in positions and
    in addresses. A position between two rows has no address.
    """

    table: np.ndarray  # int64 [runs, 8]
    memory: object  # which the table points into

    @classmethod
    def joined(cls, parts: "Sequence[Edits | Runs]") -> "Runs":
        tables: list[Any] = []
        for part in (NO_EDITS, *parts):  # so that there is always a row
            if isinstance(part, Runs):
                tables.append(part.table)
            else:  # its addresses serve as positions, on a route that leaves them as they are
                tables.append([[part.addresses.ctypes.data, part.values.ctypes.data, len(part.values), 0, 0, 1, 1, 1]])
        return cls(np.concatenate(tables), parts)

    def edits(self) -> Edits:
        ends = self.table[:, 2].cumsum()
        most = int(ends[-1]) if len(ends) else 0
        addresses, values = np.empty(most, np.int64), np.empty(most, np.uint8)
        count = host.spell(self.table, ends, 0, most, addresses, values)
        return Edits(addresses[:count], values[:count])


Spans = tuple[np.ndarray, np.ndarray]  # int64: their addresses, which rise, and their sizes
NO_SPANS = NO_EDITS.addresses, NO_EDITS.addresses


def can_patch(device: torch.device) -> bool:
    return device.type == "cpu" or has_kernels(device)


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the bytes of a tensor's values, in row-major order."""
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a view of all the memory that a tensor lies in."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class _Load(NamedTuple):
    """What one slot of the arena takes at a time, in pinned memory."""

    packed: torch.Tensor
    replaced: torch.Tensor  # the bytes that `write` found
    changes: int


def _columns(packed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Splits a load's bytes into its addresses and its values."""
    edge = len(packed) - len(packed) // BYTES_PER_CHANGE
    return packed[:edge].view(torch.int64), packed[edge:]


class Patch:
    """Changed bytes and their live addresses, ready to be written.

    For a device they are packed in pinned memory, and as many as fit are copied into the arena at once. The addresses
    are not checked: the caller must hold the tensors that they lie in, and give none twice.
    """

    def __init__(self, parts: Sequence[Edits | Runs], arena: Arena | None, spans: Spans = NO_SPANS) -> None:
        """Packs the changes. `arena` is None for host memory, where `write` also updates the sums of `spans`."""
        self._arena, self._spans, self._runs = arena, spans, Runs.joined(parts)
        self._ends = self._runs.table[:, 2].cumsum()
        self.changes = int(self._ends[-1])  # at most
        self._moved: list[np.ndarray] = []  # by each thread that wrote
        self._loads: dict[int, _Load] = {}
        if arena is None:
            return
        loads = max(-(-self.changes // arena.slot_changes), 1)

        def pack(start: int, stop: int) -> None:
            for number in range(start, stop):
                self._pack(number, arena)

        run_split(pack, loads, self.changes)
        self._claim = arena.claim()
        try:
            for number in range(min(loads, arena.slots)):
                self._send(number, arena)
        finally:
            arena.finish()

    def _pack(self, number: int, arena: Arena) -> None:
        from ckptsync.device.scatter import padded

        first, last = number * arena.slot_changes, min((number + 1) * arena.slot_changes, self.changes)
        room = padded(last - first)
        packed, replaced = arena.stream.host_bytes(BYTES_PER_CHANGE * room), arena.stream.host_bytes(room)
        count = host.spell(self._runs.table, self._ends, first, last, *(column.numpy() for column in _columns(packed)))
        self._loads[number] = _Load(packed, replaced, count)

    def _send(self, number: int, arena: Arena) -> None:
        (slot, stream), packed = arena.slot(number), self._loads[number].packed
        with stream.use():
            slot[: len(packed)].copy_(packed, non_blocking=True)

    def write(self) -> None:
        """Writes the bytes, and returns when they are in place. The device must be idle."""
        arena = self._arena
        if arena is None:
            run_split(self._write_on_host, self.changes, self.changes * ELEMENTS_PER_CHANGE)
            return
        from ckptsync.device.scatter import padded, scatter

        staged = arena.slots if arena.claims == self._claim else 0  # a sleep, say, has come between
        arena.claim()
        try:
            for number, (packed, replaced, count) in sorted(self._loads.items()):
                if number >= staged:
                    self._send(number, arena)
                slot, stream = arena.slot(number)
                with stream.use():
                    (addresses, values), room = _columns(slot[: len(packed)]), padded(count)
                    scatter(addresses[:room], values[:room], replaced[:room], count)
        finally:
            arena.finish()

    def _write_on_host(self, first: int, last: int) -> None:
        moved = np.zeros(len(self._spans[0]), np.uint64)
        self._moved.append(moved)
        host.write_runs(self._runs.table, self._ends, first, last, *self._spans, moved)

    def adjust(self, spans: Spans, sums: np.ndarray) -> None:
        """Updates the checksums of these spans for what `write` has changed."""
        for moved in self._moved:
            sums += moved
        for packed, replaced, count in self._loads.values():
            addresses, values, old = (column.numpy()[:count] for column in (*_columns(packed), replaced))
            host.adjust_sums(*spans, sums, addresses, old, values)
