"""The headers of safetensors files, and files that are missing or cut short.

The safetensors library opens only whole, local files and gives no offsets, so headers are decoded here.
"""

import math
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Annotated, Any, NamedTuple

import msgspec

from ckptsync.checkpoint.files import INDEX
from ckptsync.doctor.findings import Finding, Severity, error, finding
from ckptsync.doctor.stores import Store

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
FETCH_AGAIN = "Download or save the checkpoint again."

_NUMBERED = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.\w+)")
_Size = Annotated[int, msgspec.Meta(ge=0)]


class Tensor(NamedTuple):
    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    file: str = ""
    start: int = 0
    stop: int = 0

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


def bits(dtype: str) -> int:
    return int(match[1]) if (match := re.match(r"[A-Z]+(\d\d?)", dtype)) else 8


def siblings(name: str) -> list[str]:
    """All the files of the numbered set that `name` belongs to."""
    if not (match := _NUMBERED.fullmatch(name)):
        return [name]
    return [f"{match[1]}{number:0{len(match[2])}}{match[3]}" for number in range(1, int(match[4]) + 1)]


def unindexed_shards(names: list[str]) -> list[str]:
    """The files of a folder that has no index, with any that their numbers imply."""
    found = [name for name in names if name.endswith(".safetensors")]
    found = [name for name in found if not name.startswith("consolidated")] or found  # Mistral ships a second copy
    sets: dict[str, list[str]] = {}
    for name in found:
        sets.setdefault(_NUMBERED.sub(r"\1\3", name), []).append(name)
    # Some exporters count from zero, so a set that is large enough is whole.
    implied = [siblings(files[0]) for files in sets.values() if len(files) < len(siblings(files[0]))]
    return sorted({*found, *(name for files in implied for name in files)})


def missing(name: str) -> Finding:
    return error("shard-missing", name, f"{name} is part of the checkpoint, but is not there.", FETCH_AGAIN)


def truncated(name: str, size: int, needed: int) -> Finding:
    message = f"{name} is truncated: it has {size:,} bytes, and needs at least {needed:,}."
    return error("shard-truncated", name, message, FETCH_AGAIN)


def unreadable(name: str, why: object, cure: str = FETCH_AGAIN) -> Finding:
    return error("shard-unreadable", name, f"{name} cannot be read: {why}.", cure)


def read_shards(store: Store, files: list[str], index: dict[str, Any]) -> tuple[dict[str, Tensor], list[Finding]]:
    """Every tensor of the files that are whole. `index` is the weight map, or empty."""
    tensors: dict[str, Tensor] = {}
    findings, whole = [], set()
    for file, content in zip(files, store.map(lambda file: _read_shard(store, file), files), strict=True):
        if isinstance(content, Finding):
            findings.append(content)
            continue
        whole.add(file)
        for tensor in content:
            if other := tensors.get(tensor.name):
                message = f"{tensor.name} is in both {other.file} and {file}, and vLLM takes whichever it reads last."
                severity: Severity = "warning" if index else "error"
                findings.append(finding(severity, "tensor-duplicate", tensor.name, message, "Remove the stale copy."))
            tensors[tensor.name] = tensor
    for name, file in index.items():
        # Old indexes list rotary buffers and tied heads that were never saved.
        if file in whole and name not in tensors and not name.endswith(("inv_freq", "lm_head.weight")):
            findings.append(
                error("tensor-missing", name, f"{INDEX} puts {name} in {file}, which lacks it.", FETCH_AGAIN)
            )
    return tensors, findings


def _read_shard(store: Store, file: str) -> list[Tensor] | Finding:
    if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
        return unreadable(file, "it lies outside the checkpoint's folder", f"Correct {INDEX}.")
    if (size := store.size(file)) is None:
        return missing(file)
    if size < 9:
        return truncated(file, size, 10)
    head = store.read(file, 0, min(size, 32))
    if head.startswith(b"version https://git-lfs"):
        return unreadable(file, "it is a Git LFS pointer", "Run `git lfs pull`.")
    base = 8 + int.from_bytes(head[:8], "little")
    if base > MAX_HEADER_BYTES or head[8:9] != b"{":
        return unreadable(file, "it does not start with a safetensors header")
    if base > size:
        return truncated(file, size, base)
    try:
        tensors = sorted(_decode(store.read(file, 8, base), file, base), key=lambda tensor: tensor[-2:])
    except (ValueError, msgspec.MsgspecError, RecursionError) as why:
        return unreadable(file, f"its header is damaged ({why})")
    end = base
    for tensor in tensors:
        if tensor.start != end or 8 * (tensor.stop - end) != tensor.numel * bits(tensor.dtype):
            return unreadable(file, f"the offsets of {tensor.name} do not fit its shape or its neighbours")
        end = tensor.stop
    if size > end:
        return unreadable(file, f"it has {size - end:,} bytes after its last tensor")
    return tensors if size == end else truncated(file, size, end)


def _decode(header: bytes, file: str, base: int) -> Iterator[Tensor]:
    decoder = msgspec.json.Decoder(_Entry)
    for name, raw in msgspec.json.decode(header, type=dict[str, msgspec.Raw]).items():
        if name != "__metadata__":
            entry = decoder.decode(raw)
            yield Tensor(
                name, entry.dtype, entry.shape, file, base + entry.data_offsets[0], base + entry.data_offsets[1]
            )
