"""Bringing a mirror's bytes into live tensors, of a plain module or of vLLM: as a patch, or as whole copies."""

import time
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ckptsync.device.arena import DENSE, Arena, capacity
from ckptsync.device.checksums import Checksums
from ckptsync.device.patch import Edits, Patch, Runs, flat_bytes
from ckptsync.device.upload import Copy, Uploader
from ckptsync.handoff import Promise, in_background
from ckptsync.replica.mirror import Mirror
from ckptsync.replica.routes import Routes
from ckptsync.weights.boxes import ranges

FRESH_S = 2.0  # a drift check that ended longer ago than this is made again
SMALL_BYTES = 4096  # of a slice. Up to here, a patch of every byte costs a device less than a copy of its own.


class NoPatchError(Exception):
    """Says why a layer, or the whole model, must be reloaded."""


class Writer:
    """Writes the mirror into live tensors, and keeps their checksums, since a patch needs them to be as last committed.

    Whoever asks for whole copies checks their slices of the mirror first, while the model still serves.
    """

    def __init__(
        self, mirror: Mirror, copies: list[Copy], arenas: list[Arena | None], guard: Callable[[], None] = lambda: None
    ) -> None:
        """There is an arena for each device. `guard` raises if the live memory is no longer there to be touched."""
        self._mirror, self.copies, self._arena, self._guard = mirror, copies, arenas[0], guard
        self.routes, self._uploader = Routes(mirror, copies), Uploader(copies, mirror.pinnable, arenas)
        self._offsets = np.asarray(mirror.layout.offsets)
        self._checksums = Checksums([], None)
        self._ahead: Promise[tuple[np.ndarray, float]] | None = None
        self._reloads = 0  # in a row

    def watch(self, spans: list[torch.Tensor]) -> None:
        """Takes the checksums of `spans`, and compiles what a pause runs.

        The spans are flat bytes on one device, and must hold the mirror's version.
        """
        self._checksums = Checksums(spans, self._arena.stream if self._arena else None)
        self._checksums.take()
        none = np.arange(0)
        empty = self.patch([self.routes.follow([]).of(none)])
        self.write(empty, none)
        self.settle(empty)

    def look_ahead(self) -> None:
        """Starts the drift check, unless it is likely to go unused. Use or `forget` it before any write."""
        self.forget()
        if self._reloads < 2:
            self._ahead = in_background(lambda: (self._compare(), time.monotonic()), "ckptsync-drift")

    def forget(self) -> None:
        """Discards the drift check that `look_ahead` started. Returns once it no longer reads the live memory."""
        if self._ahead:
            self._ahead.wait()
        self._ahead = None

    def drifted(self) -> np.ndarray:
        """For each watched span, whether it has changed since the last commit."""
        ahead, self._ahead = self._ahead, None
        if ahead:
            drifted, ended_at = ahead.result()
            if time.monotonic() - ended_at < FRESH_S:
                return drifted
        return self._compare()

    def _compare(self) -> np.ndarray:
        self._guard()
        return self._checksums.drifted()

    def differing(self, copies: np.ndarray) -> list[int]:
        """Those of the copies whose live bytes are not the mirror's. It reads them all."""
        if len(copies):
            self._guard()
        pairs = ((number, *self.copies[number]) for number in copies.tolist())
        return [n for n, live, mirrored in pairs if not torch.equal(flat_bytes(live.cpu()), flat_bytes(mirrored))]

    def room(self, positions: list[np.ndarray], slack: int = 0) -> int:
        """How many more changes than these a patch may have. `slack` is a reload's fixed cost, in bytes."""
        if (room := capacity(len(self._mirror.data) + slack) - sum(map(len, positions))) < 0:
            raise NoPatchError("too many bytes changed for a patch")
        return room

    def all_of(self, slices: np.ndarray) -> np.ndarray:
        """The positions of slices that arrived whole, as small ones often do, to write them as part of a patch."""
        starts, stops = self._offsets[slices], self._offsets[slices + 1]
        if (share := (stops - starts).sum() / len(self._mirror.data)) > DENSE:
            raise NoPatchError(f"{share:.0%} of the bytes arrived whole, not as a delta")
        return ranges(starts, stops)

    def small(self, slices: np.ndarray, room: int) -> np.ndarray:
        """Those of these slices that are better patched than copied, as far as there is `room`."""
        if self._arena is None:  # only a device gains by it
            return slices[:0]
        sizes = np.diff(self._offsets)[slices]
        is_small = sizes <= SMALL_BYTES
        return slices[is_small][sizes[is_small].cumsum() <= room]

    def patch(self, parts: Sequence[Edits | Runs]) -> Patch:
        return Patch(parts, self._arena, self._checksums.spans)

    def write(self, patch: Patch | None = None, copies: np.ndarray | None = None) -> None:
        """Writes the patch and then these copies, or with neither all copies. The device must be paused and idle."""
        self._guard()
        if patch:
            patch.write()
        if patch is None or copies is not None:
            self._uploader.upload(copies)

    def settle(self, patch: Patch | None = None, rewritten: Sequence[int] | np.ndarray = ()) -> None:
        """Updates the checksums after a reload, or after a patch and whatever has rewritten those spans."""
        if patch is None or len(rewritten):
            self._guard()
        if patch:
            self._checksums.follow(patch, rewritten)
        else:
            self._checksums.take()
        self._reloads = 0 if patch else self._reloads + 1
