"""Noticing live bytes that have changed since the last commit. A patch is right only on top of that commit."""

import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np
import torch

from ckptsync.device import SideStream, has_kernels, host, selected
from ckptsync.device.patch import Patch
from ckptsync.device.threads import run_later, run_split

WINDOW_BYTES = 1 << 22  # plain torch sums this much at a time, which bounds its scratch memory

PendingSums = Callable[[], np.ndarray]  # waits for some spans' sums


def device_sum(data: torch.Tensor) -> torch.Tensor:
    """Queues the checksum (`host.weighted_sums`) of flat bytes on any device, and returns it as an int64 there."""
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


def sums_of(spans: Sequence[torch.Tensor]) -> list[int]:
    """Returns the checksums of many spans of flat bytes, with one launch for each device."""
    found = np.zeros(len(spans), np.uint64)
    for device in {span.device for span in spans}:
        own = [number for number, span in enumerate(spans) if span.device == device]
        starts, sizes = np.array([(spans[number].data_ptr(), len(spans[number])) for number in own], np.int64).T.copy()
        if has_kernels(device):
            found[own] = DeviceReader(starts, sizes, SideStream(device)).read(np.arange(len(own)))()
        elif device.type == "cpu":
            found[own] = _sum_on_host(starts, sizes)
        else:
            found[own] = torch.stack([device_sum(spans[number]) for number in own]).cpu().numpy().view(np.uint64)
    return list(found.view(np.int64).tolist())


def _sum_on_host(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    sums, ends = np.empty(len(starts), np.uint64), np.cumsum(sizes)

    def read(start: int, stop: int) -> None:  # each thread takes the spans that end among its bytes
        first = np.searchsorted(ends, start, side="right") if start else 0
        own = slice(first, np.searchsorted(ends, stop, side="right"))
        host.weighted_sums(starts[own], sizes[own], sums[own])

    run_split(read, int(sizes.sum()), int(sizes.sum()))
    return sums


class DeviceReader:
    """Sums spans in one launch. Its table stays on the device, and only sums that have changed cross the bus."""

    def __init__(self, starts: np.ndarray, sizes: np.ndarray, stream: SideStream) -> None:
        from ckptsync.device.sums import CHUNK_BYTES

        counts = np.maximum(-(-sizes // CHUNK_BYTES), 1)
        self._stream, self._firsts = stream, np.cumsum(counts) - counts
        self._owners = spans = np.repeat(np.arange(len(counts)), counts)
        offsets = (np.arange(len(spans)) - self._firsts[spans]) * CHUNK_BYTES
        self._sums = np.zeros(len(spans), np.int64)  # as in the table, unless a reading has not been collected
        self._collected = True
        table = [starts[spans] + offsets, np.minimum(sizes[spans] - offsets, CHUNK_BYTES), offsets, self._sums]
        with stream.use(), torch.inference_mode(False):
            self._table = torch.empty(len(spans), 4, dtype=torch.int64, device=stream.device)
            self._table.copy_(torch.from_numpy(np.column_stack(table)))
            self._count = torch.zeros(1, dtype=torch.int64, device=stream.device)
        pinned = stream.host_bytes(24 * len(spans) + 8).view(torch.int64)
        self._news, self._chosen, self._counted = pinned.split([2 * len(spans), len(spans), 1])
        # torch does not know that a kernel may still be using it.
        weakref.finalize(self, lambda _: stream.finish(), pinned).atexit = False

    def read(self, spans: np.ndarray) -> PendingSums:
        """Queues the sums of the spans with these rising numbers. Earlier pending sums become invalid."""
        from ckptsync.device import sums

        if not self._collected:
            with self._stream.use():
                self._table[:, 3].zero_()
            self._stream.finish()
            self._sums[:] = 0
        self._collected, chosen = False, None
        if len(spans) < len(self._firsts):
            chunks = np.flatnonzero(np.isin(self._owners, spans))
            chosen = self._chosen[: len(chunks)].copy_(torch.from_numpy(chunks))
        self._stream.follow_caller()
        with self._stream.use():
            sums.sum_chunks(self._table, chosen, self._count.zero_(), self._news)
            self._counted.copy_(self._count, non_blocking=True)
        done = self._stream.mark()

        def collect() -> np.ndarray:
            self._stream.wait(done)
            chunks, found = self._news.numpy().reshape(-1, 2)[: self._counted.item()].T
            self._sums[chunks], self._collected = found, True
            return np.add.reduceat(self._sums.view(np.uint64), self._firsts)[spans]

        return collect


class Checksums:
    """The checksums of the live tensors at the last commit.

    On a device, `take` and `follow` only queue their work. The next call collects the results.
    """

    def __init__(self, spans: list[torch.Tensor], stream: SideStream | None) -> None:
        """Watches `spans`, which are flat bytes. `stream` is None for host memory."""
        self._spans, self._stream = spans, stream  # which keeps the memory alive
        starts = np.array([span.data_ptr() for span in spans], np.int64)
        order = np.argsort(starts)  # the arrays below go by address
        self._place, self._all = np.argsort(order), np.arange(len(spans))
        self._starts = starts[order]
        self._sizes = np.array([len(span) for span in spans], np.int64)[order]
        self.spans = self._starts, self._sizes
        self._reader = DeviceReader(self._starts, self._sizes, stream) if stream else None
        self._sums, self._known = np.zeros(len(spans), np.uint64), False
        self._adjusting: Future[None] | None = None
        self._retaken: tuple[np.ndarray, PendingSums] | None = None

    def take(self) -> None:
        self._collect()
        self._retake(self._all)
        self._known = True

    def follow(self, patch: Patch, rewritten: Sequence[int] | np.ndarray = ()) -> None:
        """Updates the sums after a commit that wrote `patch`, and wrote the spans `rewritten` in another way."""
        self._collect()
        if not self._known or not self._spans:
            self.take()
            return
        self._retake(np.unique(self._place[np.asarray(rewritten, np.int64)]))
        self._adjusting = run_later(lambda: patch.adjust(self.spans, self._sums))

    def drifted(self) -> np.ndarray:
        """For each span, whether it has changed."""
        self._collect()
        if not self._known or not self._spans:
            return np.ones(len(self._spans), bool)
        return np.asarray(self._read(self._all)() != self._sums)[self._place]

    def _read(self, places: np.ndarray) -> PendingSums:
        if self._reader:
            return self._reader.read(places)
        sums = _sum_on_host(self._starts[places], self._sizes[places])
        return lambda: sums

    def _retake(self, places: np.ndarray) -> None:
        if len(places):
            self._retaken = places, self._read(places)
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
