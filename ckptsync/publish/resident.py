"""Encoding GPU tensors where they are, against a copy of the previous version that the GPU can reach.

The trainer waits for one pass over its weights, on a side stream. A background thread then brings the bytes that
changed to the host, and applies them to a copy of the host's previous version.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ckptsync.device import SideStream, byte_limit, has_kernels
from ckptsync.errors import InputError
from ckptsync.publish.entry import RELEASED, Entry, Step
from ckptsync.publish.shard import Shard
from ckptsync.quant.checks import is_finite
from ckptsync.quant.dispatch import uses_triton
from ckptsync.quant.scheme import FLOATS
from ckptsync.wire.digests import digest
from ckptsync.wire.slices import Slice

FREE_SHARE = 0.25  # of a GPU's free memory at the first sync; the optimizer's state may be yet to come
WINDOW_WORDS = 1 << 20  # of a bitmap, read at a time, which bounds the scratch memory
DENSE = 0.25  # past this share of changed groups, bringing the whole slice is cheaper


@dataclass
class Resident:
    """A slice's bytes, on the device or in pinned host memory."""

    stream: SideStream
    data: torch.Tensor
    bitmap: torch.Tensor
    values: torch.Tensor  # views of `data`
    scales: torch.Tensor | None
    entry: Entry | None = None  # the same bytes on the host, if they have been brought there


class _Taken(NamedTuple):
    name: str
    source: Shard | None  # None if it may have been overwritten since
    extremes: torch.Tensor  # float32, finite if the whole slice is
    parent: Entry | None


class Residents:
    def __init__(self) -> None:
        self._residents: dict[Slice, Resident] = {}
        self._streams: dict[torch.device, SideStream] = {}
        self._room: dict[torch.device, int] = {}
        self._taken: dict[Slice, _Taken] = {}

    def begin(self, wanted: Callable[[Slice], bool]) -> None:
        self._taken = {}
        for piece in [piece for piece in self._residents if not wanted(piece)]:
            self._release(piece)

    def accepts(self, piece: Slice, tensor: torch.Tensor) -> bool:
        if not has_kernels(tensor.device) or tensor.dtype not in FLOATS or piece in self._taken:
            return False
        if piece.scheme:
            return uses_triton(tensor.device, piece.scheme)
        return piece.role == "weight" and piece.torch_dtype in FLOATS

    def take(self, piece: Slice, shard: Shard) -> None:
        """Only queues the work."""
        from ckptsync.device import changes
        from ckptsync.quant import gpu

        resident, tensor = self._residents.get(piece), shard.tensor
        if resident is None or resident.stream.device != tensor.device:
            resident = self._move_in(piece, tensor.device)
        parent, resident.entry = resident.entry, None
        stream, part = resident.stream, piece.part_of(tensor, shard.box)
        stream.follow_caller()
        with stream.use():
            if piece.scheme and (extremes := resident.scales) is not None:
                gpu.launch(part, piece.scheme, resident.values, extremes, resident.bitmap)
            else:
                part = part.to(piece.torch_dtype).contiguous().view(-1)
                changes.diff(part.view(torch.uint8), resident.data[: piece.value_bytes], resident.bitmap)
                extremes = torch.stack(part.aminmax()).float()
        if not shard.lasting:
            stream.hold_up_caller()  # the source is about to reuse or free this memory
        self._taken[piece] = _Taken(shard.name, shard if shard.lasting else None, extremes.view(-1), parent)

    def _move_in(self, piece: Slice, device: torch.device) -> Resident:
        from ckptsync.device import changes
        from ckptsync.quant import gpu

        if piece in self._residents:
            self._release(piece)
        if device not in self._streams:
            free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
            self._room[device] = byte_limit("CKPTSYNC_PUBLISHER_DEVICE_BYTES", int(free * FREE_SHARE))
            self._streams[device] = SideStream(device)
        stream = self._streams[device]
        if piece.scheme:
            words = gpu.bitmap_words(piece.extent, piece.scheme)
        else:
            words = changes.bitmap_words(piece.value_bytes)
        nbytes = piece.nbytes + 2 * words
        with stream.use():
            if nbytes <= self._room[device]:
                memory = torch.zeros(nbytes, dtype=torch.uint8, device=device)
            else:  # the kernels reach it over the bus, and write only what changes
                memory = stream.host_bytes(nbytes).zero_()
        self._room[device] -= nbytes * (memory.device == device)
        data, bitmap = memory[: piece.nbytes], memory[piece.nbytes :].view(torch.int16)
        scales = piece.scales(data) if piece.scheme else None
        self._residents[piece] = Resident(stream, data, bitmap, piece.values(data), scales)
        return self._residents[piece]

    def _release(self, piece: Slice) -> None:
        resident = self._residents.pop(piece)
        if resident.data.device == resident.stream.device:
            self._room[resident.stream.device] += resident.data.nbytes + resident.bitmap.nbytes

    def drain(self) -> None:
        """After this, the source's tensors may change."""
        for stream in self._streams.values():
            stream.finish()

    def check(self) -> None:
        """Call it after `drain`. Refuses NaN and infinity."""
        taken = self._taken
        for device in {item.extremes.device for item in taken.values()}:
            if not is_finite(torch.cat([item.extremes for item in taken.values() if item.extremes.device == device])):
                piece, item = next((piece, item) for piece, item in taken.items() if not is_finite(item.extremes))
                if item.source is not None:
                    item.source.refuse_non_finite((piece.unquantized() if piece.scheme else piece).torch_dtype)
                raise InputError(f"{item.name} has NaN or infinite values. Check the training step for divergence.")

    def hand_over(self) -> dict[Slice, tuple[str, Entry | None]]:
        """For `read_back`: the slices taken since `begin`, each with its tensor's name and its earlier entry."""
        taken, self._taken = self._taken, {}
        return {piece: (item.name, item.parent) for piece, item in taken.items()}

    def read_back(self, piece: Slice, parent: Entry | None, keep: Callable[[Entry], Entry]) -> None:
        resident = self._residents[piece]
        with resident.stream.use():
            resident.entry = keep(_read(piece, resident, parent))

    def close(self) -> None:
        self._residents.clear()


def _changed_values(piece: Slice, resident: Resident) -> tuple[np.ndarray, np.ndarray] | None:
    """Rising positions and new bytes. None if there are too many."""
    from ckptsync.device import changes
    from ckptsync.quant import gpu

    found = []
    for first in range(0, len(resident.bitmap), WINDOW_WORDS):
        window = resident.bitmap[first : first + WINDOW_WORDS]
        if window.count_nonzero() > DENSE * len(window):
            return None
        if piece.scheme:
            positions = gpu.changed_positions(window, first, piece.extent, piece.scheme)
        else:
            positions = changes.set_bits(window, first)
        found.append((positions << 8 | resident.data[positions]).cpu().numpy())
    records = np.sort(np.concatenate(found))
    return records >> 8, records.astype(np.uint8)


def _read(piece: Slice, resident: Resident, parent: Entry | None) -> Entry:
    changed = _changed_values(piece, resident) if parent and parent.data is not RELEASED else None
    if parent is None or changed is None:
        data = piece.allocate()
        torch.from_numpy(data).copy_(resident.data)
        return Entry(data, digest(data))

    scales = resident.data[piece.value_bytes :].cpu().numpy()  # a few bytes a block, so they come whole
    moved = np.flatnonzero(scales != parent.data[piece.value_bytes :])
    positions = np.concatenate([changed[0], piece.value_bytes + moved])
    if not len(positions):
        return parent
    data = parent.data.copy()
    data[positions] = np.concatenate([changed[1], scales[moved]])
    differences = data[positions] - parent.data[positions]
    return Entry(data, digest(data), steps=(Step(parent.digest, (positions, differences)),))
