"""Reading a local checkpoint's files and tensors. Unlike `contents`, it raises when something is wrong."""

import io
import logging
import mmap
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ckptsync.checkpoint.choice import UNMERGED
from ckptsync.checkpoint.config import CONFIG
from ckptsync.checkpoint.contents import Contents, read_contents
from ckptsync.checkpoint.documents import ENCODING, read_object
from ckptsync.checkpoint.findings import Finding, merged
from ckptsync.checkpoint.repos import Folder
from ckptsync.checkpoint.shards import FETCH_AGAIN, INCOMPLETE, READABLE_DTYPES, FileTensor, read_shards
from ckptsync.checkpoint.zeros import STRIDE, WIDE_STRIDE, Read, check_tensor
from ckptsync.errors import InputError, UnsupportedError, printable

Shapes = dict[str, tuple[int, ...]]

# Larger tensors are mapped. Copies are safer, since a mapped file that is cut short meanwhile ends the process.
LARGEST_COPY = 4 << 30

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)  # named from Python 3.13 on

log = logging.getLogger("ckptsync")


def read_json(path: Path) -> dict[str, Any]:
    return read_object(Folder(path.parent), path.name)


def weight_files(path: Path) -> list[Path]:
    """The checked files of a source: a safetensors file, or a folder of them. It may hold only part of a model."""
    if path.is_dir():
        config = read_json(path / CONFIG) if os.path.lexists(path / CONFIG) else {}
        return usable_files(path, read_contents(Folder(path), config), tolerated={ENCODING, INCOMPLETE})
    if not path.is_file() and not path.is_symlink():
        raise InputError(f"{path} does not exist. Give a safetensors file, or a folder that holds some.")
    return usable_files(path.parent, read_contents(Folder(path.parent), {}, path.name))


def usable_files(folder: Path, contents: Contents, tolerated: Collection[str] = ()) -> list[Path]:
    """The paths of a checkpoint's files. It raises if there is an error whose code is not `tolerated`."""
    refuse(folder, (fault for fault in contents.faults if fault.code not in tolerated))
    if not contents.files:
        raise InputError(f"{folder} holds no .safetensors file. Save the model with save_pretrained().")
    return [folder / file for file in contents.files]


def refuse(folder: Path, faults: Iterable[Finding]) -> None:
    """Raises the first error among `faults`. If there is none, it logs the warnings."""
    for fault in merged(faults):
        if fault.code == UNMERGED:
            raise UnsupportedError(f"{fault.message} {fault.cure}")
        if fault.severity == "error":
            raise InputError(f"Cannot use {folder}: {fault.message} {fault.cure}")
        log.warning("%s", printable(f"In {folder}, {fault.message} {fault.cure}"))


def _tensors_of(file: Path) -> dict[str, FileTensor]:
    tensors, faults = read_shards(Folder(file.parent), [file.name], {})
    refuse(file.parent, faults)
    return tensors


def as_meta(tensor: FileTensor) -> torch.Tensor:
    """A tensor of the same shape and dtype, on the meta device."""
    if tensor.dtype == "F4" and tensor.shape:  # torch holds two values in an element
        shape = (*tensor.shape[:-1], tensor.shape[-1] // 2)
        return torch.empty(shape, dtype=torch.float4_e2m1fn_x2, device="meta")
    if tensor.dtype not in READABLE_DTYPES:
        raise InputError(
            f"{tensor.name} in {tensor.file} is {tensor.dtype}, which torch lacks. Save it in another dtype."
        )
    return torch.empty(tensor.shape, dtype=READABLE_DTYPES[tensor.dtype], device="meta")


def read_headers(files: Iterable[Path]) -> dict[str, torch.Tensor]:
    """Each tensor's shape and dtype, on the meta device. No values are read."""
    return {name: as_meta(tensor) for file in files for name, tensor in _tensors_of(file).items()}


def shapes_of(tensors: dict[str, torch.Tensor]) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


class ShardReader:
    """Reads tensors from one open safetensors file, which may be larger than memory.

    The safetensors library is not used, since it maps a file so that Linux reserves as much memory as the file is long.
    """

    def __init__(self, opened: io.FileIO):
        self._opened = opened
        self._pages: mmap.mmap | None = None

    def read(self, tensor: FileTensor) -> torch.Tensor:
        """Copies a tensor into memory."""
        content = torch.empty(tensor.nbytes, dtype=torch.uint8)
        rest = content.numpy().data
        self._opened.seek(tensor.start)
        while len(rest):
            if not (count := self._opened.readinto(rest)):
                raise OSError(f"it ends within {tensor.name}")
            rest = rest[count:]
        return _typed(content, tensor)

    def map(self, tensor: FileTensor) -> torch.Tensor:
        """A view of the file, whose pages are read as they are touched. Writing to it leaves the file alone."""
        if not tensor.nbytes or tensor.start % as_meta(tensor).itemsize:
            return self.read(tensor)
        if self._pages is None:
            try:
                self._pages = mmap.mmap(self._opened.fileno(), 0, mmap.MAP_PRIVATE | _NO_RESERVE)
            except OSError:  # a host that never overcommits, or a file system that cannot map
                return self.read(tensor)
        if tensor.stop > len(self._pages):
            raise OSError(f"it ends within {tensor.name}")
        content = torch.frombuffer(self._pages, dtype=torch.uint8, count=tensor.nbytes, offset=tensor.start)
        return _typed(content, tensor)


def _typed(content: torch.Tensor, tensor: FileTensor) -> torch.Tensor:
    like = as_meta(tensor)
    return content.view(like.dtype).view(like.shape) if tensor.nbytes else torch.empty_like(like, device="cpu")


@contextmanager
def open_shard(file: Path) -> Iterator[ShardReader]:
    try:
        with open(file, "rb", buffering=0) as opened:
            yield ShardReader(opened)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror or error}. {FETCH_AGAIN}") from error


@contextmanager
def _probing(file: Path) -> Iterator[Read]:
    with open(file, "rb", buffering=0) as opened:
        if hasattr(os, "posix_fadvise"):  # so that a probe reads one page, and nothing ahead
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        yield lambda start, stop: os.pread(opened.fileno(), stop - start, start)


def read_tensors(files: Iterable[Path], mapped: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields one tensor at a time. With `mapped`, or for a huge tensor, only what the caller touches is read.

    Each tensor is searched for unwritten stretches after it has been yielded, when its bytes are in the page cache. So
    the caller must commit nothing before the end.
    """
    for file in files:
        tensors = _tensors_of(file)
        with open_shard(file) as shard, _probing(file) as read:
            size = file.stat().st_size
            for name, tensor in tensors.items():
                yield name, shard.map(tensor) if mapped or tensor.nbytes > LARGEST_COPY else shard.read(tensor)
                refuse(file.parent, check_tensor(read, tensor, size, WIDE_STRIDE if mapped else STRIDE))
