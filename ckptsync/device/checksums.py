"""Noticing live bytes that have changed since the last commit. A patch is right only on top of that commit."""

import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np
import torch

from ckptsync.device import SideStream, has_kernels, host, selected
from ckptsync.device.patch import Patch
from ckptsync.device.threads import run_later, run_split

WINDOW_BYTES = 1 << 22  # that plain torch sums at a time, which bounds its scratch memory

Reading = Callable[[], np.ndarray]  # waits for some spans' sums


def device_sum(data: torch.Tensor) -> torch.Tensor:
    """`host.weighted_sums` of flat bytes on any device, as an int64 there. It only queues work."""
    if has_kernels(data.device):
        from ckptsync.device.sums import sum_span

        with selected(data.device):
            return sum_span(data)
    total = torch.zeros((), dtype=torch.int64, device=data.device)
    for start in range(0, len(data), WINDOW_BYTES):
        window = data[start : start + WINDOW_BYTES]
        words = torch.cat([window, window.new_zeros(-len(window) % 4)]).view(torch.int32).long() & 0xFFFFFFFF
        weights = ((torch.arange(len(words), device=data.device) + start // 4) * host.STEP + host.START) & 0xFFFFFFFF
        total += (words * (weights ^ (weights >> 16 << 1))).sum()
    return total


def _read_on_host(starts: np.ndarray, sizes: np.ndarray) -> Reading:
    sums, ends = np.empty(len(starts), np.uint64), np.cumsum(sizes)

    def read(start: int, stop: int) -> None:
        own = slice(*np.searchsorted(ends, [start + (start > 0), stop + 1]))
        host.weighted_sums(starts[own], sizes[own], sums[own])

    run_split(read, int(sizes.sum()), int(sizes.sum()))
    return lambda: sums


class DeviceReader:
    """Sums any spans in one launch. Its table and results are in pinned memory, so it takes none on the device."""

    def __init__(self, sizes: np.ndarray, stream: SideStream) -> None:
        """`sizes` are those of the most spans that it will read at once."""
        from ckptsync.device import sums

        self._stream, self._chunk_bytes = stream, sums.CHUNK_BYTES
        chunks = int(self._chunks(sizes).sum())
        self._table = stream.host_bytes(24 * chunks).view(torch.int64).view(chunks, 3)
        self._sums = stream.host_bytes(8 * chunks).view(torch.int64)
        # torch does not know that a kernel may still be using them.
        weakref.finalize(self, lambda *_: stream.finish(), self._table, self._sums).atexit = False

    def _chunks(self, sizes: np.ndarray) -> np.ndarray:
        return np.maximum(-(-sizes // self._chunk_bytes), 1)

    def read(self, starts: np.ndarray, sizes: np.ndarray) -> Reading:
        """Only queues the work. The reading before it must have been collected."""
        from ckptsync.device import sums

        counts = self._chunks(sizes)
        firsts, spans = np.cumsum(counts) - counts, np.repeat(np.arange(len(counts)), counts)
        offsets = (np.arange(len(spans)) - firsts[spans]) * self._chunk_bytes
        table, lengths = self._table[: len(spans)], np.minimum(sizes[spans] - offsets, self._chunk_bytes)
        table.numpy()[:] = np.column_stack([starts[spans] + offsets, lengths, offsets])
        self._stream.follow_caller()
        with self._stream.use():
            sums.sum_chunks(table, self._sums)
        done = self._stream.mark()

        def collect() -> np.ndarray:
            self._stream.wait(done)
            return np.add.reduceat(self._sums.numpy()[: len(spans)].view(np.uint64), firsts)

        return collect


class Checksums:
    """`take` and `follow` wait for neither the device nor the arithmetic. The next call collects their results."""

    def __init__(self, spans: list[torch.Tensor], stream: SideStream | None) -> None:
        """`spans` are flat bytes. `stream` is None for host memory."""
        self._spans, self._stream = spans, stream  # which keeps the memory alive
        starts = np.array([span.data_ptr() for span in spans], np.int64)
        order = np.argsort(starts)  # the arrays below go by address
        self._place, self._all = np.argsort(order), np.arange(len(spans))
        self._starts = starts[order]
        self._sizes = np.array([len(span) for span in spans], np.int64)[order]
        self._reader = DeviceReader(self._sizes, stream).read if stream else _read_on_host
        self._sums, self._known = np.zeros(len(spans), np.uint64), False
        self._adjusting: Future[None] | None = None
        self._retaken: tuple[np.ndarray, Reading] | None = None

    def take(self) -> None:
        self._collect()
        self._retake(self._all)
        self._known = True

    def follow(self, patch: Patch, rewritten: Sequence[int] | np.ndarray = ()) -> None:
        """After a commit that wrote `patch`, and the spans `rewritten` in some other way."""
        self._collect()
        if not self._known or not self._spans:
            self.take()
            return
        self._retake(np.unique(self._place[np.asarray(rewritten, np.int64)]))
        self._adjusting = run_later(lambda: self._adjust(patch))

    def drifted(self) -> np.ndarray:
        """For each span, whether it has changed."""
        self._collect()
        if not self._known or not self._spans:
            return np.ones(len(self._spans), bool)
        return np.asarray(self._reader(self._starts, self._sizes)() != self._sums)[self._place]

    def _adjust(self, patch: Patch) -> None:
        for piece in patch.pieces:
            host.adjust_sums(self._starts, self._sizes, self._sums, piece.addresses, piece.replaced, piece.values)

    def _retake(self, places: np.ndarray) -> None:
        if len(places):
            self._retaken = places, self._reader(self._starts[places], self._sizes[places])
            if self._stream:
                self._stream.hold_up_caller()  # or a write that came right after the commit would pass for part of it

    def _collect(self) -> None:
        adjusting, self._adjusting = self._adjusting, None
        retaken, self._retaken = self._retaken, None
        known, self._known = self._known, False  # until both have succeeded
        if adjusting:
            adjusting.result()
        if retaken:
            places, reading = retaken
            self._sums[places] = reading()
        self._known = known
