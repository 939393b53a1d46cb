"""A plain module's commit: the changed bytes land in one call, and tensors that cannot take them are copied whole."""

import numpy as np
import torch

from ckptsync.device.arena import Arena, capacity
from ckptsync.device.checksums import Checksums
from ckptsync.device.patch import Patch, flat_bytes
from ckptsync.device.upload import Copy, Uploader
from ckptsync.engines.routes import Routes
from ckptsync.receive.mirror import Mirror


class Patcher:
    """A patch is right only on top of the version before it, so a tensor that has drifted is written whole."""

    def __init__(self, mirror: Mirror, copies: list[Copy], uploader: Uploader, arena: Arena | None) -> None:
        self._mirror, self._uploader, self._routes = mirror, uploader, Routes(mirror, copies)
        self._arena, self._copies = arena, copies
        self._sizes = np.array([live.nbytes for live, _ in copies])
        self._capacity = capacity(int(self._sizes.sum()))

        # Forward passes may change a buffer at any time, so only weights take patches.
        weights = np.array([mirror.needs.slices[number].role == "weight" for number in self._routes.slices])
        self._numbers = np.flatnonzero(weights & self._routes.routed & [live.is_contiguous() for live, _ in copies])
        spans = [copies[number][0].detach().view(-1).view(torch.uint8) for number in self._numbers]
        self._checksums = Checksums(spans, arena.stream if arena else None)

        # An empty commit compiles the kernels now, rather than in a pause.
        self._whole = np.zeros(len(copies), bool)
        self._patch = Patch([self._routes.edits([], self._whole)], self._arena)
        self._checksums.take()
        self.write()
        self.settle(patched=True)

    def stage(self) -> str | None:
        """While the module serves. Returns why most of the bytes will be copied whole, if they will."""
        rewritten, positions = self._mirror.staged
        usable = np.zeros(len(self._sizes), bool)
        if sum(map(len, positions)) > self._capacity:
            reason = "too many bytes changed for a patch"
        else:
            usable[self._numbers] = ~np.isin(self._routes.slices[self._numbers], rewritten)
            reason = "most tensors arrived whole, or are buffers or not contiguous"
            if self._is_most(usable):
                reason = "the live weights are not those of the last commit"
            if usable.any():
                usable[self._numbers] &= ~self._checksums.drifted()
        self._whole, self._patch = ~usable, Patch([self._routes.edits(positions, usable)], self._arena)
        if not self._mirror.touched:
            return self._check_unchanged()
        return None if self._is_most(usable) else reason

    def _check_unchanged(self) -> str | None:
        """For a version with the same bytes. What has no checksum that still fits is compared with the mirror."""
        for number in np.flatnonzero(self._whole):
            live, mirrored = self._copies[number]
            if not torch.equal(flat_bytes(live.cpu()), flat_bytes(mirrored)):
                return "the live weights are not those of the last commit"
        return None

    def _is_most(self, chosen: np.ndarray) -> bool:
        return bool(2 * self._sizes[chosen].sum() >= self._sizes.sum())

    def write(self) -> None:
        """Under the pause, once the device is idle."""
        self._patch.write()
        self._uploader.upload(np.flatnonzero(self._whole).tolist())

    def settle(self, patched: bool) -> None:
        """Once the module holds the mirror's version. `patched` says that `write` made it so."""
        if patched:
            self._checksums.follow(self._patch, np.flatnonzero(self._whole[self._numbers]))
        else:
            self._checksums.take()
        self._patch = Patch([], None)  # lets go of its memory
