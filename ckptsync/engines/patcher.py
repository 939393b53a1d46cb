"""A plain module's commit on a GPU: the changed bytes go to the device while it serves, and land in one launch."""

import numpy as np
import torch

from ckptsync.device import SideStream
from ckptsync.device.scatter import padded, scatter
from ckptsync.device.upload import Copy, Uploader, device_budget
from ckptsync.receive.mirror import Mirror

BYTES_PER_CHANGE = 9  # an address and a value


def _can_patch(live: torch.Tensor) -> bool:
    return live.is_contiguous() and live.nbytes % 4 == 0 and live.data_ptr() % 4 == 0  # as a checksum needs


class Patcher:
    """A patch is right only on top of the version before it, so a tensor that has drifted is written whole."""

    def __init__(self, mirror: Mirror, copies: list[Copy], uploader: Uploader, device: torch.device) -> None:
        self._mirror, self._copies, self._uploader = mirror, copies, uploader
        self._stream, self._budget = SideStream(device), device_budget() // 2
        starts = np.array([mirrored.data_ptr() - mirror.data.ctypes.data for _, mirrored in copies])
        self._slices = np.searchsorted(mirror.needs.offsets, starts, side="right") - 1

        # Tensors that take patches, in the mirror's order. Forward passes may change a buffer at any time.
        _, first_at_each_start = np.unique(starts, return_index=True)
        weights = np.array([mirror.needs.slices[number].role == "weight" for number in self._slices])
        self._numbers = np.array([n for n in first_at_each_start if weights[n] and _can_patch(copies[n][0])], np.int64)
        self._lives = [copies[number][0] for number in self._numbers]
        self._starts = starts[self._numbers]
        self._sizes = np.array([live.nbytes for live in self._lives], np.int64)
        self._addresses = np.array([live.data_ptr() for live in self._lives], np.int64)

        self._sums: np.ndarray | None = None
        self._whole: list[int] = []
        self._stage_on_device(np.empty(0, np.int64), np.empty(0, np.uint8))
        self.write()  # compiles the kernel now, rather than in a pause
        self.settle()

    def _checksums(self) -> np.ndarray:
        self._stream.follow_caller()
        with self._stream.use():
            sums = [live.view(-1).view(torch.int32).sum(dtype=torch.int32) for live in self._lives]
            return torch.stack(sums).cpu().numpy() if sums else np.empty(0, np.int32)

    def stage(self) -> None:
        """While the module serves."""
        rewritten, patches = self._mirror.staged
        usable = ~np.isin(self._slices[self._numbers], rewritten)
        usable &= self._sums is not None and self._checksums() == self._sums

        positions = np.concatenate([np.empty(0, np.int64), *patches])
        owner = np.searchsorted(self._starts, positions, side="right") - 1
        positions, owner = positions[owner >= 0], owner[owner >= 0]
        inside = (positions - self._starts[owner] < self._sizes[owner]) & usable[owner]
        positions, owner = positions[inside], owner[inside]
        if padded(len(positions)) * BYTES_PER_CHANGE > self._budget:
            usable[owner] = False
            positions, owner = positions[:0], owner[:0]

        self._whole = np.setdiff1d(np.arange(len(self._copies)), self._numbers[usable]).tolist()
        self._stage_on_device(self._addresses[owner] + (positions - self._starts[owner]), self._mirror.data[positions])

    def _stage_on_device(self, addresses: np.ndarray, values: np.ndarray) -> None:
        self._count = len(values)
        with self._stream.use():
            arrays = (np.pad(array, (0, padded(self._count) - self._count)) for array in (addresses, values))
            self._patch = [torch.from_numpy(array).to(self._stream.device) for array in arrays]

    def write(self) -> None:
        """Under the pause, once the device is idle."""
        self._sums = None
        try:
            with self._stream.use():
                scatter(self._patch[0], self._patch[1], self._count)
            self._uploader.upload(self._whole)
        finally:
            self._stream.finish()

    def settle(self) -> None:
        """Once the module holds the mirror's version."""
        self._patch, self._sums = [], self._checksums()
