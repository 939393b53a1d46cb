"""Moving bytes on a device or the host: streams, threads and pinned memory. Triton is imported only for a GPU."""

import contextlib
import functools
import importlib.util
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from ckptsync.device.jit import find_room_for_triton
from ckptsync.errors import InputError

KERNEL_DEVICES = {"cuda"}  # tests add "cpu", where Triton's interpreter stands in for a GPU


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None and torch.version.hip is None and find_room_for_triton()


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


def selected(device: torch.device) -> AbstractContextManager[Any]:
    """Makes a GPU current. A new thread starts on GPU 0, where most CUDA calls would open a needless context.

    Unlike leaving `torch.cuda.stream`, leaving this opens no context on the device that it returns to.
    """
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


class SideStream:
    """A stream of ckptsync's own, so that its work never queues behind the model's unless it must.

    Any thread may call any method: each selects the device first.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._api = device, torch.get_device_module(device)
        with selected(device):
            self._stream = self._api.Stream()

    @contextlib.contextmanager
    def use(self) -> Iterator[None]:
        """Makes this stream, and its device, current."""
        with selected(self.device), self._api.stream(self._stream):
            yield

    def follow_caller(self) -> None:
        """Makes later work on this stream wait for what the calling thread's stream holds now."""
        with selected(self.device):
            self._stream.wait_stream(self._api.current_stream(self.device))

    def hold_up_caller(self) -> None:
        """Makes later work on the calling thread's stream wait for what this stream holds now."""
        with selected(self.device):
            self._api.current_stream(self.device).wait_stream(self._stream)

    def mark(self) -> Any:
        """Returns an event for `wait`, which fires once the work that this stream holds now is done."""
        with selected(self.device):
            event = self._api.Event()
            event.record(self._stream)
        return event

    def wait(self, mark: Any) -> None:
        with selected(self.device):
            mark.synchronize()

    def finish(self) -> None:
        self.wait(self.mark())

    def host_bytes(self, nbytes: int) -> torch.Tensor:
        """Allocates pinned host memory, which the device can reach directly."""
        with selected(self.device), torch.inference_mode(False):
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=self.device.type == "cuda")

    def empty_cache(self) -> None:
        if self.device.type == "cuda":
            with selected(self.device):
                torch.cuda.empty_cache()
