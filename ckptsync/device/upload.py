"""Copying a mirror into live tensors: on a GPU, from pinned memory and on a stream of its own."""

import contextlib
import logging
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ckptsync.device import KERNEL_DEVICES, SideStream, byte_limit
from ckptsync.errors import InputError

DEVICE_BYTES = 1 << 30  # the most device memory that a receiver takes, unless CKPTSYNC_DEVICE_BYTES says otherwise
MIN_DEVICE_BYTES = 1 << 10
MAX_CHUNK_BYTES = 64 << 20

Copy = tuple[torch.Tensor, torch.Tensor]  # (live, mirrored), of one shape and dtype

log = logging.getLogger("ckptsync")


def device_budget() -> int:
    """Half of it is for a patch. The other half covers the scratch of a copy into a strided tensor."""
    if (budget := byte_limit("CKPTSYNC_DEVICE_BYTES", DEVICE_BYTES)) < MIN_DEVICE_BYTES:
        raise InputError(f"CKPTSYNC_DEVICE_BYTES must be at least {MIN_DEVICE_BYTES}, not {budget}.")
    return budget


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
    with torch.cuda.device(device):
        if int(runtime.cudaHostRegister(data.ctypes.data, data.nbytes, 1)):  # 1: for every device
            with contextlib.suppress(RuntimeError):  # the runtime reports the failure again at the next launch
                torch.ones(1, device=device)
            log.warning("Could not pin the mirror's %.1f GiB, so commits will be slower.", data.nbytes / 2**30)
            return False
    weakref.finalize(owner, lambda: runtime.cudaHostUnregister(data.ctypes.data)).atexit = False
    return True


class _Lane:
    """One device's stream. Without a pinned mirror, the host fills one buffer while the device drains the other."""

    def __init__(self, device: torch.device, buffer_bytes: int) -> None:
        self.stream = SideStream(device)
        self._buffers = [self.stream.host_bytes(buffer_bytes) for _ in range(2)] if buffer_bytes else []
        self._drained: list[Any] = [None, None]
        self._turn = 0

    def send(self, live: torch.Tensor, mirrored: torch.Tensor) -> None:
        if not self._buffers:
            live.copy_(mirrored, non_blocking=True)
            return
        turn = self._turn = 1 - self._turn
        if self._drained[turn]:
            self._drained[turn].synchronize()
        staged = self._buffers[turn][: mirrored.nbytes].view(mirrored.dtype).view(mirrored.shape)
        live.copy_(staged.copy_(mirrored), non_blocking=True)
        self._drained[turn] = self.stream.mark()


class Uploader:
    def __init__(self, copies: list[Copy], pinnable: np.ndarray | None) -> None:
        """`pinnable` is the memory that the mirrored tensors lie in, unless that is a mapped file."""
        self._copies, self._chunk_bytes = copies, min(MAX_CHUNK_BYTES, device_budget() // 4)
        devices = list(dict.fromkeys(live.device for live, _ in copies if live.device.type in KERNEL_DEVICES))
        gpus = [device for device in devices if device.type == "cuda"]
        pinned = _pin(pinnable, gpus[0], self) if gpus and pinnable is not None else False
        largest = max(mirrored.nbytes for _, mirrored in copies)
        buffer_bytes = 0 if pinned else min(self._chunk_bytes, largest)
        self._lanes = {device: _Lane(device, buffer_bytes) for device in devices}

    def upload(self, which: Iterable[int] | None = None) -> None:
        """Starts after the work on the caller's streams, and returns once the bytes are in place."""
        by_device: dict[torch.device, list[Copy]] = {}
        for copy in self._copies if which is None else (self._copies[number] for number in which):
            by_device.setdefault(copy[0].device, []).append(copy)
        try:
            for device, copies in by_device.items():
                if (lane := self._lanes.get(device)) is None:
                    for live, mirrored in copies:
                        live.copy_(mirrored)
                    continue
                lane.stream.follow_caller()
                with lane.stream.use():
                    for copy in copies:
                        for part in _split(*copy, self._chunk_bytes):
                            lane.send(*part)
        finally:  # also after a failure, because undoing it changes the mirror that the copies read
            for lane in self._lanes.values():
                lane.stream.finish()
