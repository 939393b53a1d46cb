"""Moving bytes on a device or the host: streams, threads and pinned memory. Triton is imported only for a GPU."""

import functools
import importlib.util
import os
import re
from contextlib import AbstractContextManager
from typing import Any

import torch

from ckptsync.errors import InputError

KERNEL_DEVICES = {"cuda"}  # tests add "cpu", where Triton's interpreter stands in for a GPU


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None and torch.version.hip is None


def has_kernels(device: torch.device) -> bool:
    """Whether the Triton kernels serve this device. Any other accelerator gets plain torch."""
    return device.type in KERNEL_DEVICES and _has_triton()


def byte_limit(variable: str, default: int) -> int:
    text = os.environ.get(variable)
    if not text:
        return default
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise InputError(f"{variable} must be a whole number of bytes, such as {1 << 30}, not {text!r}.")
    return int(text)


class SideStream:
    """A stream of ckptsync's own, so that its work never queues behind the model's unless it must."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._api = device, torch.get_device_module(device)
        self._stream = self._api.Stream(device) if device.type == "cuda" else self._api.Stream()

    def use(self) -> AbstractContextManager[Any]:
        """Makes it, and its device, current."""
        return self._api.stream(self._stream)

    def follow_caller(self) -> None:
        """Later work here starts after all that the calling thread's stream holds now."""
        self._stream.wait_stream(self._api.current_stream(self.device))

    def hold_up_caller(self) -> None:
        """Later work on the calling thread's stream starts after all that this stream holds now."""
        self._api.current_stream(self.device).wait_stream(self._stream)

    def mark(self) -> Any:
        """An event that `synchronize()`s on all that this stream holds now."""
        event = self._api.Event()
        event.record(self._stream)
        return event

    def finish(self) -> None:
        self.mark().synchronize()

    def host_bytes(self, nbytes: int) -> torch.Tensor:
        """Pinned, so that the device reaches it directly."""
        return torch.empty(nbytes, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
