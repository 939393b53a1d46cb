"""The headers of safetensors files, which Hugging Face calls shards, and faults such as a file that is cut short.

The safetensors library opens only whole, local files and gives no offsets, so headers are decoded here.
"""

import functools
import math
import re
from collections.abc import Iterator
from operator import attrgetter
from pathlib import PurePosixPath
from typing import Annotated, Any, NamedTuple

import msgspec
import torch

from ckptsync.checkpoint.findings import Finding, error
from ckptsync.checkpoint.repos import Repo

INDEX = "model.safetensors.index.json"
LFS_POINTER = b"version https://git-lfs"
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
FETCH_AGAIN = "Download or save the checkpoint again."
LFS_PULL = "Run `git lfs pull`."
ABSENT, INCOMPLETE = "shard-missing", "tensor-missing"

DTYPES = {
    **{"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64, "BOOL": torch.bool},
    **{"U8": torch.uint8, "U16": torch.uint16, "U32": torch.uint32, "U64": torch.uint64, "C64": torch.complex64},
}
# These can be read from a file, but not kept in a store.
READABLE_DTYPES = DTYPES | {"F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz}

NUMBERED = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.\w+)")
_Size = Annotated[int, msgspec.Meta(ge=0)]


class FileTensor(NamedTuple):
    """A tensor as a file's header describes it. `start` and `stop` count bytes from the start of the file."""

    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    file: str = ""
    start: int = 0
    stop: int = 0

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.stop - self.start


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


@functools.lru_cache(64)
def bits(dtype: str) -> int:
    """The width of a value, from the name that safetensors gives its dtype."""
    return int(match[1]) if (match := re.match(r"[A-Z]+(\d\d?)", dtype)) else 8


def siblings(name: str, first: int = 1) -> list[str]:
    """All the files of the numbered set that `name` belongs to, counting from `first`: some exporters start at 0."""
    if not (match := NUMBERED.fullmatch(name)):
        return [name]
    return [f"{match[1]}{number:0{len(match[2])}}{match[3]}" for number in range(first, first + int(match[4]))]


def by_file(tensors: dict[str, FileTensor]) -> list[list[FileTensor]]:
    files: dict[str, list[FileTensor]] = {}
    for tensor in tensors.values():
        files.setdefault(tensor.file, []).append(tensor)
    return list(files.values())


def missing(repo: Repo, name: str) -> Finding:
    if target := repo.link(name):
        cure = "Download it again. A snapshot of the Hub's cache must be copied with `cp -L`, which follows links."
        return error(ABSENT, name, f"{name} is a link to {target}, which is not there.", cure)
    return error(ABSENT, name, f"{name} is part of the checkpoint, but is not there.", FETCH_AGAIN)


def truncated(name: str, size: int, needed: int) -> Finding:
    message = f"{name} is cut short: it has {size:,} bytes, and needs at least {needed:,}."
    return error("shard-truncated", name, message, FETCH_AGAIN)


def unreadable(name: str, why: object, cure: str = FETCH_AGAIN) -> Finding:
    return error("shard-unreadable", name, f"{name} cannot be read: {why}.", cure)


def read_shards(repo: Repo, files: list[str], index: dict[str, Any]) -> tuple[dict[str, FileTensor], list[Finding]]:
    """The tensors of every sound file, and the faults of the others. `index` is the weight map, or empty."""
    tensors: dict[str, FileTensor] = {}
    findings, whole = [], set()
    for file, content in zip(files, repo.map(lambda file: _read_shard(repo, file), files), strict=True):
        if isinstance(content, Finding):
            findings.append(content)
            continue
        whole.add(file)
        for tensor in content:
            if other := tensors.get(tensor.name):
                message = f"{tensor.name} is in both {other.file} and {file}, and vLLM takes whichever it reads last."
                findings.append(error("tensor-duplicate", tensor.name, message, "Remove the stale one."))
            tensors[tensor.name] = tensor
    for name, file in index.items():
        # Old indexes list rotary buffers and tied heads that were never saved.
        if file in whole and name not in tensors and not name.endswith(("inv_freq", "lm_head.weight")):
            findings.append(error(INCOMPLETE, name, f"{INDEX} puts {name} in {file}, which lacks it.", FETCH_AGAIN))
    return tensors, findings


def _read_shard(repo: Repo, file: str) -> list[FileTensor] | Finding:
    if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
        return unreadable(file, "it lies outside the checkpoint's folder", f"Correct {INDEX}.")
    if (size := repo.size(file)) is None:
        return missing(repo, file)
    if size < 9:
        return truncated(file, size, 10)
    head = repo.read(file, 0, min(size, 32))
    if head.startswith(LFS_POINTER):
        return unreadable(file, "it is a Git LFS pointer", LFS_PULL)
    if not any(head):
        return unreadable(file, "it starts with zeros, as an unfinished download or copy leaves a file")
    base = 8 + int.from_bytes(head[:8], "little")
    if base > MAX_HEADER_BYTES or head[8:9] != b"{":
        return unreadable(file, "it does not start with a safetensors header")
    if base > size:
        return truncated(file, size, base)
    try:
        tensors = sorted(_decode(repo.read(file, 8, base), file, base), key=attrgetter("start", "stop"))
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


def _decode(header: bytes, file: str, base: int) -> Iterator[FileTensor]:
    decoder = msgspec.json.Decoder(_Entry)
    for name, raw in msgspec.json.decode(header, type=dict[str, msgspec.Raw]).items():
        if name != "__metadata__":
            entry = decoder.decode(raw)
            start, stop = entry.data_offsets
            yield FileTensor(name, entry.dtype, entry.shape, file, base + start, base + stop)
