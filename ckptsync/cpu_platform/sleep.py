"""Sleep, as harsh as a GPU's: memory is wiped, and touching it before the wake ends the process. None is freed."""

import ctypes
import mmap
import weakref
from collections.abc import Iterable

import torch

RUBBISH = 0xFF  # NaN in every float type

_libc = ctypes.CDLL(None, use_errno=True)


def _protect(memory: torch.Tensor, access: int) -> None:
    """Sets the access to the pages that this memory has to itself."""
    start, stop = memory.data_ptr(), memory.data_ptr() + len(memory)
    start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
    if start < stop and _libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), access):
        raise OSError(ctypes.get_errno(), "mprotect failed")


def _unprotect(memories: list[torch.Tensor]) -> None:
    for memory in memories:
        _protect(memory, mmap.PROT_READ | mmap.PROT_WRITE)


class Sleeper:
    """Wipes and locks the memory behind some tensors until `wake`. With `keep`, that brings their bytes back."""

    @torch.inference_mode()
    def __init__(self, tensors: Iterable[torch.Tensor], keep: bool, fill: int = RUBBISH) -> None:
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self._memory = [torch.empty(0, dtype=torch.uint8).set_(storage) for storage in storages.values()]
        self._kept = [memory.clone() for memory in self._memory if keep]
        for memory in self._memory:
            _protect(memory.fill_(fill), 0)
        # Also if the engine is dropped while it sleeps, since the allocator hands that memory out again.
        self._unprotect = weakref.finalize(self, _unprotect, self._memory)

    @torch.inference_mode()
    def wake(self) -> None:
        self._unprotect()
        for memory, kept in zip(self._memory, self._kept, strict=False):
            memory.copy_(kept)
