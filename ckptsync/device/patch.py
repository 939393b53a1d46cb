"""Single bytes for any number of live tensors: made ready while the model serves, and written in one call."""

from typing import NamedTuple

import numpy as np
import torch

from ckptsync.device import SideStream, has_kernels, host
from ckptsync.device.threads import run_split
from ckptsync.device.upload import device_budget

BYTES_PER_CHANGE = 9  # an address and a value
DENSE = 1 / 32  # past this share of the bytes, most cache lines change, and a host copies faster than it scatters
ELEMENTS_PER_CHANGE = 16  # a missed cache line, in the unit of work by which threads are woken


class Edits(NamedTuple):
    addresses: np.ndarray  # int64
    values: np.ndarray  # uint8


NO_EDITS = Edits(np.empty(0, np.int64), np.empty(0, np.uint8))


def can_patch(device: torch.device) -> bool:
    return device.type == "cpu" or has_kernels(device)


def capacity(device: torch.device, model_bytes: int) -> int:
    """The most changes that a patch should have."""
    if not has_kernels(device):
        return int(model_bytes * DENSE)
    from ckptsync.device.scatter import TILE

    return device_budget() // 2 // BYTES_PER_CHANGE // TILE * TILE


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Its values in row-major order."""
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """All of the memory that a tensor lies in."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def edits_between(live: torch.Tensor, new: torch.Tensor, limit: int) -> Edits | None:
    """What turns the flat bytes `live` into `new`. None if that is more than `limit` changes."""
    width, word = (8, torch.int64) if len(live) % 8 == 0 else (1, torch.uint8)
    differs = live.view(word) != new.view(word)
    if differs.count_nonzero() > limit:
        return None
    words = differs.nonzero()[:, 0]
    before, after = (data.view(word)[words].view(torch.uint8).cpu().numpy() for data in (live, new))
    if len(at := np.flatnonzero(before != after)) > limit:
        return None
    return Edits(live.data_ptr() + words.cpu().numpy()[at // width] * width + at % width, after[at])


class Patch:
    """The addresses are not checked: the caller must hold the tensors that they lie in."""

    def __init__(self, edits: list[Edits], stream: SideStream | None) -> None:
        """`stream` is None for host memory."""
        self.addresses, self.values = (np.concatenate(column) for column in zip(NO_EDITS, *edits, strict=True))
        self._stream = stream
        if stream is None:
            self.replaced = self.values.copy()  # the bytes that `write` found. Copying maps the pages now.
            return
        from ckptsync.device.scatter import padded

        padding = (0, padded(len(self.values)) - len(self.values))
        with stream.use():
            arrays = (np.pad(array, padding) for array in (self.addresses, self.values))
            self._on_device = [torch.from_numpy(array).to(stream.device) for array in arrays]

    def write(self) -> None:
        """Once the device is idle. Returns when the bytes are in place."""
        count = len(self.values)
        if self._stream is None:
            run_split(self._exchange, count, count * ELEMENTS_PER_CHANGE)
            return
        from ckptsync.device.scatter import scatter

        try:
            with self._stream.use():
                scatter(self._on_device[0], self._on_device[1], count)
        finally:
            self._stream.finish()

    def _exchange(self, start: int, stop: int) -> None:
        host.exchange(self.addresses[start:stop], self.values[start:stop], self.replaced[start:stop])
