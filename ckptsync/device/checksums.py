"""Noticing live bytes that have changed since the last commit. A patch is right only on top of that commit."""

from collections.abc import Sequence

import numpy as np
import torch

from ckptsync.device import SideStream, host
from ckptsync.device.patch import Patch
from ckptsync.device.threads import run_split


def device_sum(data: torch.Tensor) -> torch.Tensor:
    in_words = len(data) % 4 == 0 and data.data_ptr() % 4 == 0
    return (data.view(torch.int32) if in_words else data).sum(dtype=torch.int32)


class Checksums:
    def __init__(self, spans: list[torch.Tensor], stream: SideStream | None) -> None:
        """`spans` are flat bytes. `stream` is None for host memory."""
        self._spans, self._stream = spans, stream
        starts = np.array([span.data_ptr() for span in spans], np.int64)
        self._order = np.argsort(starts)  # the arrays below go by address
        self._place = np.argsort(self._order)
        self._starts = starts[self._order]
        self._sizes = np.array([len(span) for span in spans], np.int64)[self._order]
        self._sums: np.ndarray | None = None

    def _read(self, places: np.ndarray) -> np.ndarray:
        sums = np.empty(len(places), np.uint64)
        if self._stream is None:
            starts, sizes = self._starts[places], self._sizes[places]
            ends = np.cumsum(sizes)

            def read(start: int, stop: int) -> None:
                own = slice(*np.searchsorted(ends, [start + (start > 0), stop + 1]))
                host.weighted_sums(starts[own], sizes[own], sums[own])

            run_split(read, int(sizes.sum()), int(sizes.sum()))
        elif len(places):
            self._stream.follow_caller()
            with self._stream.use():
                sums[:] = torch.stack([device_sum(self._spans[at]) for at in self._order[places]]).cpu().numpy()
        return sums

    def take(self) -> None:
        self._sums = self._read(np.arange(len(self._spans)))

    def follow(self, patch: Patch, rewritten: Sequence[int] | np.ndarray = ()) -> None:
        """After a commit that wrote `patch`, and the spans `rewritten` in some other way."""
        if self._sums is None or self._stream is not None or not self._spans:
            self.take()
            return
        host.adjust_sums(self._starts, self._sizes, self._sums, patch.addresses, patch.replaced, patch.values)
        places = self._place[np.asarray(rewritten, np.int64)]
        self._sums[places] = self._read(places)

    def drifted(self) -> np.ndarray:
        """For each span, whether it has changed."""
        if self._sums is None:
            return np.ones(len(self._spans), bool)
        return np.asarray(self._read(np.arange(len(self._spans))) != self._sums)[self._place]
