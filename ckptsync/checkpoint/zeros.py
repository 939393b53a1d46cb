"""Stretches of a shard that were never written, as a download or copy into a preallocated file leaves them.

Sound models have zeros too: vectors, LoRA factors, padding rows, pruned experts, output projections that start at zero.
Those fill whole rows. A stretch is damage if it starts or ends within a row of dense values, or if it takes most of a
matrix that no model can do without. Sparse probes find the stretches, so a sound file is hardly read.
"""

import os
from collections.abc import Callable, Iterator

import numpy as np

from ckptsync.checkpoint.findings import Finding, error
from ckptsync.checkpoint.names import PROJECTIONS, SHARDED_BY_COLUMNS, experts_of
from ckptsync.checkpoint.shards import FETCH_AGAIN, FileTensor, bits

ALLOW = "CKPTSYNC_ALLOW_ZEROS"
PROBE_BYTES = 256
STRIDE = 1 << 20  # between probes, where the bytes are being read anyway
WIDE_STRIDE = 8 << 20  # where a probe may be a read of its own. Downloaders fetch parts of at least this size.
LEAST_PROBES = 1024  # in a file, so a small one is searched more closely
LEAST_MARGIN = 16  # bytes of zeros within a row that are no accident
SCAN_BYTES = 8 << 20

Read = Callable[[int, int], bytes]  # a file's bytes, from start to stop

_VITAL = (PROJECTIONS - SHARDED_BY_COLUMNS) | {"embed_tokens", "lm_head"}


def check_end(read: Read, tensors: list[FileTensor]) -> Iterator[Finding]:
    """Probes the end of a file for zeros, as a transfer that stopped early leaves it. `tensors` are in file order."""
    matrices = list(filter(_is_searched, tensors))
    for tensor in reversed(matrices):
        if not _is_zero(read(tensor.stop - PROBE_BYTES, tensor.stop)):
            return
        if _looks_blank(read, tensor):
            start, stop = tensor.start, tensor.stop
        else:
            start, stop = _stretch(read, tensor, tensor.stop - PROBE_BYTES)
        if _is_damage(read, tensor, start, stop):
            yield _zeroed(tensor, start, stop)
            return
        if start > tensor.start:
            return
    if len(matrices) > 1:  # and every one is zero
        yield _zeroed(matrices[0], matrices[0].start, matrices[0].stop)


def check_tensor(read: Read, tensor: FileTensor, file_bytes: int, stride: int) -> Iterator[Finding]:
    """Finds an unwritten stretch anywhere in the tensor, if the stretch is longer than `stride`."""
    if not _is_searched(tensor):
        return
    stride = max(PROBE_BYTES, min(stride, file_bytes // LEAST_PROBES))
    stop = 0
    for position in range(tensor.start + -tensor.start % stride, tensor.stop, stride):
        probe = min(position, tensor.stop - PROBE_BYTES)
        if probe >= stop and _is_zero(read(probe, probe + PROBE_BYTES)):
            start, stop = _stretch(read, tensor, probe)
            if _is_damage(read, tensor, start, stop):
                yield _zeroed(tensor, start, stop)
                return


def _is_searched(tensor: FileTensor) -> bool:
    is_weight = tensor.name.endswith(("weight", "weight_packed", "_blocks", "_proj")) and "lora_" not in tensor.name
    is_matrix = len(tensor.shape) > 1 and tensor.nbytes >= PROBE_BYTES
    return is_weight and is_matrix and os.environ.get(ALLOW) != "1"


def _is_zero(content: bytes) -> bool:
    return content == bytes(len(content))


def _looks_blank(read: Read, tensor: FileTensor) -> bool:
    """Whether every probe of a large tensor finds zeros. That spares reading the whole of a file never written."""
    probes = range(tensor.start, tensor.stop - PROBE_BYTES, STRIDE)
    return tensor.nbytes > SCAN_BYTES and all(_is_zero(read(probe, probe + PROBE_BYTES)) for probe in probes)


def _stretch(read: Read, tensor: FileTensor, position: int) -> tuple[int, int]:
    """Where the zeros around `position` start and stop, within the tensor."""
    start = stop = position
    step = PROBE_BYTES
    while start > tensor.start:
        content = read(max(tensor.start, start - step), start)
        if not _is_zero(content):
            start -= len(content) - len(content.rstrip(b"\0"))
            break
        start, step = max(tensor.start, start - step), min(4 * step, SCAN_BYTES)
    step = PROBE_BYTES
    while stop < tensor.stop:
        content = read(stop, min(tensor.stop, stop + step))
        if not _is_zero(content):
            stop += len(content) - len(content.lstrip(b"\0"))
            break
        stop, step = min(tensor.stop, stop + step), min(4 * step, SCAN_BYTES)
    return start, stop


def _is_damage(read: Read, tensor: FileTensor, start: int, stop: int) -> bool:
    """Whether the zeros from `start` to `stop` are damage, by the rules at the top of this module."""
    size, module = tensor.nbytes, tensor.name.rpartition(".")[0]
    if 2 * (stop - start) > size and module.rpartition(".")[2] in _VITAL and not experts_of(module):
        return True
    row = size // (tensor.shape[0] if len(tensor.shape) == 2 else tensor.shape[0] * tensor.shape[1])
    if stop - start < row or row <= LEAST_MARGIN:
        return False
    width = max(1, bits(tensor.dtype) // 8)
    start, stop = start + (tensor.start - start) % width, stop - (stop - tensor.start) % width
    # A row's length of bytes beside the stretch has every column once. Those of the margin are at its far end.
    margin = (tensor.start - start) % row
    if margin >= LEAST_MARGIN:
        before = read(max(tensor.start, start - row), start)
        if _is_dense(before, width) and _is_dense(before[:margin], width):
            return True
    margin = (stop - tensor.start) % row
    if margin >= LEAST_MARGIN:
        after = read(stop, min(tensor.stop, stop + row))
        return _is_dense(after, width) and _is_dense(after[-margin:], width)
    return False


def _is_dense(content: bytes, width: int) -> bool:
    return bool(np.frombuffer(content, "u1").reshape(-1, width).any(axis=1).mean() > 0.9)


def _zeroed(tensor: FileTensor, start: int, stop: int) -> Finding:
    message = (
        f"{tensor.file} is filled with zeros, as an unfinished download or copy leaves a file: {stop - start:,} bytes "
        f"of {tensor.name}, from byte {start:,} of the file."
    )
    return error("shard-zeroed", tensor.file, message, f"{FETCH_AGAIN} If the zeros are meant, set {ALLOW}=1.")
