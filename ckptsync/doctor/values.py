"""Reading the values of many tensors in few requests and little memory, and the check of every value."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from ckptsync.checkpoint.findings import Finding, error, warning
from ckptsync.checkpoint.names import PROJECTIONS
from ckptsync.checkpoint.repos import Folder, Repo
from ckptsync.checkpoint.shards import FETCH_AGAIN, READABLE_DTYPES, FileTensor, by_file
from ckptsync.checkpoint.zeros import STRIDE, WIDE_STRIDE, check_tensor
from ckptsync.doctor.checkpoint import Checkpoint

RUN_BYTES = 8 << 20  # the most that one read takes
GAP_BYTES = 4 << 10  # tensors this close are read together

Progress = Callable[[int, int], None]  # bytes read, and bytes to read

_BYTE_FLOATS = {name: dtype for name, dtype in READABLE_DTYPES.items() if name.startswith("F8_")}
_BYTE_FLOATS["U8"] = torch.float8_e8m0fnu  # as MX formats store their scales
# The type that holds the bits, and the least magnitude that is not finite.
_NOT_FINITE = {
    "F64": ("<u8", 0x7FF << 52),
    "F32": ("<u4", 0xFF << 23),
    "BF16": ("<u2", 0x7F80),
    "F16": ("<u2", 0x7C00),
    "F8_E4M3": ("u1", 0x7F),
    "F8_E5M2": ("u1", 0x7C),
}
DECODABLE = {"F64", "F32", "F16", "BF16", *_BYTE_FLOATS}


@functools.cache
def _table(dtype: str) -> np.ndarray:
    return torch.arange(256, dtype=torch.uint8).view(_BYTE_FLOATS[dtype]).float().numpy()


def decode(dtype: str, content: bytes | memoryview) -> np.ndarray:
    if dtype in _BYTE_FLOATS:
        return _table(dtype)[np.frombuffer(content, "u1")]
    if dtype == "BF16":
        return (np.frombuffer(content, "<u2").astype("<u4") << 16).view("<f4")
    return np.frombuffer(content, {"F64": "<f8", "F32": "<f4", "F16": "<f2"}[dtype])


class _Span(NamedTuple):
    """Bytes of one tensor, counted from the start of its file."""

    tensor: FileTensor
    start: int
    stop: int

    def can_join(self, run: list["_Span"]) -> bool:
        """Whether one read can take the spans of `run` and this one."""
        is_near = self.start - run[-1].stop <= GAP_BYTES and self.stop - run[0].start <= RUN_BYTES
        return is_near and self.tensor.file == run[0].tensor.file


def _read_all(repo: Repo, tensors: Iterable[FileTensor], progress: Progress) -> Iterator[tuple[FileTensor, memoryview]]:
    """Yields each tensor's bytes, those of a large one in several parts. Neighbours are read together."""
    runs: list[list[_Span]] = []
    for tensor in sorted(tensors, key=lambda tensor: (tensor.file, tensor.start)):
        for start in range(tensor.start, tensor.stop, RUN_BYTES):
            span = _Span(tensor, start, min(start + RUN_BYTES, tensor.stop))
            if runs and span.can_join(runs[-1]):
                runs[-1].append(span)
            else:
                runs.append([span])
    done, total = 0, sum(run[-1].stop - run[0].start for run in runs)
    contents = repo.map(lambda run: repo.read(run[0].tensor.file, run[0].start, run[-1].stop), runs)
    for run, content in zip(runs, contents, strict=True):
        for tensor, start, stop in run:
            yield tensor, memoryview(content)[start - run[0].start : stop - run[0].start]
        done += len(content)
        progress(done, total)


def ranges(repo: Repo, tensors: Iterable[FileTensor], progress: Progress) -> dict[str, tuple[float, float]]:
    """The least and the greatest value of each tensor. Both are NaN if any value is."""
    found: dict[str, tuple[float, float]] = {}
    with np.errstate(invalid="ignore"):
        for tensor, content in _read_all(repo, (each for each in tensors if each.dtype in DECODABLE), progress):
            values = decode(tensor.dtype, content)
            low, high = float(values.min()), float(values.max())
            if (before := found.get(tensor.name)) and not math.isnan(high):
                low, high = min(before[0], low), max(before[1], high)  # these keep a NaN that comes first
            found[tensor.name] = low, high
    return found


def check_stretches(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Finds the first unwritten stretch of each file, as a sync would."""
    repo = checkpoint.subject.repo
    stride = STRIDE if isinstance(repo, Folder) else WIDE_STRIDE
    known = {fault.names[0] for fault in checkpoint.faults}

    def search(tensors: list[FileTensor]) -> Finding | None:
        read, size = functools.partial(repo.read, tensors[0].file), tensors[-1].stop
        return next((found for tensor in tensors for found in check_tensor(read, tensor, size, stride)), None)

    files = (tensors for tensors in by_file(checkpoint.tensors) if tensors[0].file not in known)
    return filter(None, repo.map(search, files))


def check_values(checkpoint: Checkpoint, skip: set[str], progress: Progress) -> Iterator[Finding]:
    """Reads every tensor that is not in `skip`, and finds those that are not finite, or all zeros."""
    tensors = [tensor for name, tensor in checkpoint.tensors.items() if name not in skip]
    peaks: dict[str, int] = {}
    for tensor, content in _read_all(checkpoint.subject.repo, tensors, progress):
        words = np.frombuffer(content, _NOT_FINITE.get(tensor.dtype, ("u1",))[0])
        if tensor.dtype in _NOT_FINITE:
            words = words & (np.iinfo(words.dtype).max >> 1)
        peaks[tensor.name] = max(peaks.get(tensor.name, 0), int(words.max()))
    for tensor in tensors:
        if tensor.dtype in _NOT_FINITE and peaks.get(tensor.name, 0) >= _NOT_FINITE[tensor.dtype][1]:
            cure = "The values are lost. Go back to a checkpoint that has none, and quantize that."
            yield error("weight-not-finite", tensor.name, f"{tensor.name} holds NaN or infinite values.", cure)
    for layer in checkpoint.layers.values():
        if layer.weight and layer.projection in PROJECTIONS and peaks.get(layer.weight.name) == 0:
            message = f"{layer.weight.name} is all zeros, as an unfinished download or copy leaves it."
            yield warning("weight-zero", layer.weight.name, message, f"Unless it was pruned: {FETCH_AGAIN}")
