"""All of the device memory that a receiver uses, reserved at the start so that no sync competes with the model."""

import torch

from ckptsync.device import SideStream, byte_limit, has_kernels
from ckptsync.errors import InputError, ReplicaError

DEVICE_BYTES = 1 << 30  # the most that a receiver takes, unless CKPTSYNC_DEVICE_BYTES says otherwise
MIN_DEVICE_BYTES = 1 << 15
BUFFER_BYTES = 64 << 20  # a power of two, since torch rounds pinned memory up to one
BYTES_PER_CHANGE = 9  # an address and a value
DENSE = 1 / 32  # past this share of the bytes, most cache lines change, and copying is faster than scattering


def capacity(model_bytes: int) -> int:
    """The most changes that a patch should have."""
    return int(model_bytes * DENSE)


def device_budget() -> int:
    if (budget := byte_limit("CKPTSYNC_DEVICE_BYTES", DEVICE_BYTES)) < MIN_DEVICE_BYTES:
        raise InputError(f"CKPTSYNC_DEVICE_BYTES must be at least {MIN_DEVICE_BYTES}, not {budget}.")
    return budget


class Arena:
    """Device memory for patches, in equal slots. They alternate between two streams, so copies overlap kernels."""

    def __init__(self, device: torch.device, model_bytes: int) -> None:
        from ckptsync.device.scatter import TILE, padded

        budget, most = device_budget(), padded(capacity(model_bytes))
        self.slot_changes = min(min(BUFFER_BYTES, budget // 2) // BYTES_PER_CHANGE // TILE * TILE, most)
        self.slot_bytes = self.slot_changes * BYTES_PER_CHANGE
        self.slots = min(budget // self.slot_bytes, -(-most // self.slot_changes))
        self.nbytes = self.slots * self.slot_bytes
        self.stream = SideStream(device)
        self._streams = self.stream, SideStream(device)
        self._memory: torch.Tensor | None = None
        self.claims = 0  # the slots' contents are intact for as long as this stays the same
        self.reserve()

    def reserve(self) -> None:
        if self._memory is not None:
            return
        try:
            with self.stream.use(), torch.inference_mode(False):
                self._memory = torch.empty(self.nbytes, dtype=torch.uint8, device=self.stream.device)
        except torch.OutOfMemoryError as error:
            raise ReplicaError(
                f"{self.stream.device} lacks the {self.nbytes} bytes that ckptsync reserves for syncs. Free some of "
                "its memory, or start with a lower CKPTSYNC_DEVICE_BYTES."
            ) from error

    def release(self) -> None:
        """Gives the memory back to the driver, for another process to use."""
        self.claim()
        self._memory = None
        self.stream.empty_cache()

    def claim(self) -> int:
        """Waits until the slots may be overwritten, and returns the new value of `claims`."""
        self.finish()
        self.claims += 1
        return self.claims

    def slot(self, number: int) -> tuple[torch.Tensor, SideStream]:
        """Returns a slot's bytes, and the only stream that may touch them. Numbers wrap around."""
        if self._memory is None:
            raise ReplicaError("The device memory for syncs was released at a sleep. Wake the engine's weights first.")
        number %= self.slots
        return self._memory[number * self.slot_bytes : (number + 1) * self.slot_bytes], self._streams[number % 2]

    def finish(self) -> None:
        for stream in self._streams:
            stream.finish()


def arena_for(device: torch.device, model_bytes: int) -> Arena | None:
    """Reserves an arena, or returns None for the host and for accelerators that take no patches."""
    return Arena(device, model_bytes) if has_kernels(device) else None
