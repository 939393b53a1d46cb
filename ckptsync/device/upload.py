"""Copying a mirror into live tensors: on a GPU, from pinned memory and on a stream of its own."""

import contextlib
import logging
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from ckptsync.device import KERNEL_DEVICES, SideStream, host, selected
from ckptsync.device.arena import BUFFER_BYTES, Arena, device_budget
from ckptsync.device.storage import reach
from ckptsync.device.threads import run_split

Copy = tuple[torch.Tensor, torch.Tensor]  # (live, mirrored), of one shape and dtype

log = logging.getLogger("ckptsync")


def _split(live: torch.Tensor, mirrored: torch.Tensor, limit: int) -> Iterator[Copy]:
    if mirrored.nbytes <= limit:
        yield live, mirrored
    elif (rows := limit // mirrored[0].nbytes) > 0:
        yield from zip(live.split(rows), mirrored.split(rows), strict=True)
    else:
        for row in zip(live, mirrored, strict=True):
            yield from _split(*row, limit)


def _pin(data: np.ndarray, device: torch.device, owner: object) -> bool:
    """Page-locks `data` for as long as `owner` lives. torch's own pinned memory would round it up to a power of two."""
    runtime = torch.cuda.cudart()
    with selected(device):
        if int(runtime.cudaHostRegister(data.ctypes.data, data.nbytes, 1)):  # 1: for every device
            with contextlib.suppress(RuntimeError):  # the runtime reports the failure again at the next launch
                torch.ones(1, device=device)
            log.warning("Could not pin the mirror's %.1f GiB, so commits will be slower.", data.nbytes / 2**30)
            return False
    weakref.finalize(owner, _unpin, data, device).atexit = False
    return True


def _unpin(data: np.ndarray, device: torch.device) -> None:
    with selected(device):  # the collector may run on any thread
        torch.cuda.cudart().cudaHostUnregister(data.ctypes.data)


def _shaped(memory: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return memory[: like.nbytes].view(like.dtype).view(like.shape)


class _DeviceQueue:
    """Uploads to one device. Without a pinned mirror, the host fills one buffer while the other is drained."""

    def __init__(self, device: torch.device, arena: Arena | None, unpinned_bytes: int) -> None:
        self._arena, self.stream = arena, arena.stream if arena else SideStream(device)
        self._scratch_bytes = arena.slot_bytes if arena else min(BUFFER_BYTES, device_budget())
        buffer_bytes = min(BUFFER_BYTES, unpinned_bytes)
        self._buffers = [self.stream.host_bytes(buffer_bytes) for _ in range(2)] if buffer_bytes else []
        self._drained: list[Any] = [None, None]
        self._turn = 0

    def send(self, copies: list[Copy]) -> None:
        """Queues these copies, and does not wait for them."""
        if self._arena:
            self._arena.claim()
        self.stream.follow_caller()
        with self.stream.use():
            for live, mirrored in copies:
                for part in _split(live, mirrored, BUFFER_BYTES if live.is_contiguous() else self._scratch_bytes):
                    self._send_part(*part)

    def _send_part(self, live: torch.Tensor, mirrored: torch.Tensor) -> None:
        if not self._buffers:
            self._land(live, mirrored)
            return
        turn = self._turn = 1 - self._turn
        if self._drained[turn]:
            self.stream.wait(self._drained[turn])
        self._land(live, _shaped(self._buffers[turn], mirrored).copy_(mirrored))
        self._drained[turn] = self.stream.mark()

    def _land(self, live: torch.Tensor, source: torch.Tensor) -> None:
        if self._arena and not live.is_contiguous():  # torch would allocate a tensor to copy through
            source = _shaped(self._arena.slot(0)[0], live).copy_(source, non_blocking=True)
        live.copy_(source, non_blocking=True)


def _plain_copies(copies: list[Copy]) -> np.ndarray:
    """Returns the target, source and size of each copy, for one native call that makes them all.

    The size is 0, which leaves a copy to torch, unless it fills one stretch of host memory that no other copy writes.
    """
    table = np.zeros((len(copies), 4), np.int64)
    for number, (live, mirrored) in enumerate(copies):
        if live.device.type == "cpu" and "cpu" not in KERNEL_DEVICES and live.numel():
            is_plain = live.is_contiguous() and mirrored.is_contiguous() and live.dtype == mirrored.dtype
            table[number] = live.data_ptr(), mirrored.data_ptr(), live.nbytes if is_plain else 0, reach(live)
    starts, stops = table[:, 0], table[:, 0] + table[:, 3]
    sharers = np.searchsorted(np.sort(starts), stops) - np.searchsorted(np.sort(stops), starts, side="right")
    table[sharers > 1, 2] = 0
    return table[:, :3]


class Uploader:
    def __init__(self, copies: list[Copy], pinnable: np.ndarray | None, arenas: Iterable[Arena | None]) -> None:
        """Prepares these copies. It pins `pinnable`, the mirror's memory, which is None for a mapped file."""
        self._copies, self._plain = copies, _plain_copies(copies)
        devices = list(dict.fromkeys(live.device for live, _ in copies if live.device.type in KERNEL_DEVICES))
        gpus = [device for device in devices if device.type == "cuda"]
        pinned = _pin(pinnable, gpus[0], self) if gpus and pinnable is not None else False
        largest = 0 if pinned else max(mirrored.nbytes for _, mirrored in copies)
        arena_on = {arena.stream.device: arena for arena in arenas if arena}
        self._queues = {device: _DeviceQueue(device, arena_on.get(device), largest) for device in devices}

    def upload(self, which: np.ndarray | None = None) -> None:
        """Makes these copies, or all, after the work on the caller's streams. Returns once they are done."""
        numbers = np.arange(len(self._copies)) if which is None else which
        plain = self._plain[numbers]
        total = int(plain[:, 2].sum())
        run_split(partial(host.copy_spans, plain, plain[:, 2].cumsum()), total, total)
        by_device: dict[torch.device, list[Copy]] = {}
        for number in numbers[plain[:, 2] == 0].tolist():
            by_device.setdefault(self._copies[number][0].device, []).append(self._copies[number])
        try:
            for device, copies in by_device.items():
                if queue := self._queues.get(device):
                    queue.send(copies)
                else:
                    for live, mirrored in copies:
                        live.copy_(mirrored)
        finally:  # also after a failure, because undoing it changes the mirror that the copies read
            for queue in self._queues.values():
                queue.stream.finish()
