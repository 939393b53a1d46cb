"""The live model of a plain `nn.Module`, whose tensors are in checkpoint form."""

from functools import partial

import numpy as np
import torch
from torch import nn

from ckptsync.device import selected
from ckptsync.device.arena import arena_for
from ckptsync.device.patch import Patch, can_patch
from ckptsync.device.upload import Copy
from ckptsync.errors import InputError, ReplicaError, listed
from ckptsync.formats.checks import is_power_of_two
from ckptsync.formats.scheme import ScaleFormat
from ckptsync.replica.commit import Work
from ckptsync.replica.mirror import Mirror
from ckptsync.replica.writer import NoPatchError, Writer
from ckptsync.source.module_layout import State, module_layout, state_of


class _Memory:
    """Notices a storage that was freed or resized, which holding its tensor does not prevent."""

    def __init__(self, state: State) -> None:
        self._names, self._storages = list(state), [tensor.untyped_storage() for tensor in state.values()]
        self._first = self._now()

    def _now(self) -> tuple[list[int], list[int]]:
        return [storage.data_ptr() for storage in self._storages], [storage.nbytes() for storage in self._storages]

    def check(self) -> None:
        if (now := self._now()) != self._first:
            places = zip(self._names, zip(*now, strict=True), zip(*self._first, strict=True), strict=True)
            raise ReplicaError(
                f"The storage of {listed([name for name, new, old in places if new != old])} was freed or resized "
                "after the replica attached. Close the replica before offloading, and attach again afterwards."
            )


class LiveModule:
    """Implements `replica.commit.LiveModel`, which says what each method does."""

    forward_rebinds = post_processes = False
    stale: tuple[str, ...] = ()

    def __init__(self, model: nn.Module, block: tuple[int, int], scale: ScaleFormat) -> None:
        self.model = model
        state = state_of(model)
        self._memory = _Memory(state)
        layout, written = module_layout(model, state, block, scale)
        self.mirror = Mirror(layout)
        by_name = {piece.name: piece for piece in layout.slices}
        self._copies: list[Copy] = [
            (tensor, self.mirror.values(by_name[layout.aliases.get(name, name)])) for name, tensor in written.items()
        ]
        for live, mirrored in self._copies:
            mirrored.copy_(live)
        self.mirror.trust()
        self._exponents = np.array([layout.numbers[scales] for scales in layout.ue8m0_scales], np.int64)

        self._devices = {live.device for live, _ in self._copies}
        self._sizes = np.array([live.nbytes for live, _ in self._copies])
        sizes = {device: sum(t.nbytes for t, _ in self._copies if t.device == device) for device in self._devices}
        arenas = [arena_for(device, size) for device, size in sizes.items()]
        self.writer = Writer(self.mirror, self._copies, arenas, self._memory.check)
        self._takes_patches = len(self._devices) == 1 and all(map(can_patch, self._devices))

        # Forward passes may change a buffer at any time, so only weights are watched and patched.
        routes = self.writer.routes
        self._is_weight = np.array([self.mirror.layout.slices[number].role == "weight" for number in routes.slices])
        self._watched = np.flatnonzero(self._is_weight & routes.routed & [t.is_contiguous() for t, _ in self._copies])
        if self._takes_patches:
            self.writer.watch([self._copies[number][0].view(-1).view(torch.uint8) for number in self._watched])

    def review(self) -> bool:
        self._memory.check()
        for number in np.intersect1d(self._exponents, self.mirror.touched):
            piece = self.mirror.layout.slices[number]
            if not is_power_of_two(self.mirror.values(piece)):
                raise InputError(
                    f'{piece.name} is not all powers of two, but the module was attached with scale="ue8m0". '
                    "Publish weights that were quantized so, or open the store's Publisher with like= a module or a "
                    "checkpoint that holds such scales."
                )
        return False

    def reload(self) -> None:
        self._write()

    def settle(self) -> None:
        self.writer.settle()

    def expect_patches(self) -> None:
        pass

    def audit(self) -> list[str]:
        wrong = self.writer.routes.slices[self.writer.differing(np.flatnonzero(self._is_weight))]
        return [self.mirror.layout.slices[number].name for number in wrong]

    def plan(self) -> Work:
        """Patches what it can, and copies whole each tensor that has drifted or cannot take a patch.

        A tensor that arrived whole is copied too, unless it is small.
        """
        if not self._takes_patches:
            raise NoPatchError("the weights are not all on one device that takes patches")
        writer, slices, touched = self.writer, self.writer.routes.slices, len(self.mirror.touched)
        rewritten, positions = self.mirror.staged
        small = writer.small(rewritten, writer.room(positions))
        patched = np.zeros(len(slices), bool)
        patched[self._watched] = ~np.isin(slices[self._watched], np.setdiff1d(rewritten, small))
        if touched and not self._is_most(patched):
            raise NoPatchError("most tensors arrived whole, or are buffers or not contiguous")
        patched[self._watched] &= ~writer.drifted()
        whole = np.flatnonzero(~patched)
        needs_reload = not self._is_most(patched) if touched else bool(writer.differing(whole))
        if needs_reload:
            raise NoPatchError("the live weights are not those of the last commit")
        self.mirror.check(np.union1d(slices[whole], small))
        patch = writer.patch([writer.routes.follow([*positions, writer.all_of(small)]).of(np.flatnonzero(patched))])
        settle = partial(writer.settle, patch, np.flatnonzero(~patched[self._watched]))
        return Work(partial(self._write, patch, whole), settle)

    def _is_most(self, chosen: np.ndarray) -> bool:
        return bool(2 * self._sizes[chosen].sum() >= self._sizes.sum())

    @torch.inference_mode()
    def _write(self, patch: Patch | None = None, copies: np.ndarray | None = None) -> None:
        for device in self._devices:  # a forward pass returns before its kernels have run, on whichever stream
            if device.type != "cpu":
                with selected(device):
                    torch.accelerator.synchronize(device)
        self.writer.write(patch, copies)
