"""Where a checkpoint's files lie: in a folder, or on the Hugging Face Hub. Neither is ever written to."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, TypeVar

from ckptsync.errors import InputError, describe

HUB_REQUESTS = 16  # at once

T = TypeVar("T")
R = TypeVar("R")


class Repo(Protocol):
    """Read access to a checkpoint's files."""

    def names(self) -> list[str]:
        """The files at the top level. Broken links are among them, and hidden files are not."""

    def size(self, name: str) -> int | None:
        """A file's size in bytes, or None if there is no such file."""

    def link(self, name: str) -> str | None:
        """The target of a symbolic link, or None for any other file."""

    def read(self, name: str, start: int, stop: int) -> bytes: ...

    def locate(self, name: str) -> str:
        """The file as a message names it."""

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Maps `work`, which reads files, over `items` in order, with as many threads as suit the repo."""


class Folder:
    def __init__(self, path: Path):
        self.path = path

    def names(self) -> list[str]:
        try:
            # Hidden files are the resource forks that macOS leaves beside copies.
            return sorted(name for name in os.listdir(self.path) if name[0] != "." and not (self.path / name).is_dir())
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error

    def size(self, name: str) -> int | None:
        file = self.path / name
        return os.path.getsize(file) if os.path.isfile(file) else None

    def link(self, name: str) -> str | None:
        return os.readlink(self.path / name) if os.path.islink(self.path / name) else None

    def read(self, name: str, start: int, stop: int) -> bytes:
        try:
            with open(self.path / name, "rb") as file:
                file.seek(start)
                return file.read(stop - start)
        except OSError as error:
            raise InputError(f"Cannot read {self.locate(name)}: {error.strerror}.") from error

    def locate(self, name: str) -> str:
        return str(self.path / name)

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        return map(work, items)


class HubRepo:
    """A model on the Hub. It reads byte ranges, so nothing is downloaded whole or left in the cache."""

    def __init__(self, path: str):
        """`path` is OWNER/NAME[@REVISION], or a folder or file below it."""
        from huggingface_hub import HfFileSystem

        self._files = HfFileSystem()
        self.file = None
        if path.endswith((".gguf", ".json", ".safetensors")) and path.count("/") > 1:
            path, self.file = path.rsplit("/", 1)
        self.path = path
        self._sizes = self._list("")

    def _list(self, folder: str) -> dict[str, int]:
        try:
            entries: list[Any] = self._files.ls(f"{self.path}/{folder}".rstrip("/"))
        except Exception as error:
            if folder and isinstance(error, FileNotFoundError):
                return {}
            raise InputError(
                f"{self.path} is not a file or folder here, and the Hub does not give it ({describe(error)}). "
                "Check the name; a private model needs `hf auth login`."
            ) from error
        return {entry["name"].rsplit("/", 1)[1]: entry["size"] for entry in entries if entry["type"] == "file"}

    def names(self) -> list[str]:
        return sorted(name for name in self._sizes if name[0] != ".")

    def size(self, name: str) -> int | None:
        folder, _, file = name.rpartition("/")
        return (self._list(folder) if folder else self._sizes).get(file)

    def link(self, name: str) -> str | None:
        return None

    def read(self, name: str, start: int, stop: int) -> bytes:
        try:
            with self._files.open(self.locate(name), "rb", cache_type="none") as file:
                file.seek(start)
                content: bytes = file.read(stop - start)
        except Exception as error:
            raise InputError(
                f"Cannot read {self.locate(name)} from the Hub ({describe(error)}). "
                "A gated model needs `hf auth login`."
            ) from error
        if len(content) > stop - start:
            raise InputError(f"The Hub does not serve parts of {self.locate(name)}. Download it, and give the folder.")
        return content

    def locate(self, name: str) -> str:
        return f"{self.path}/{name}".rstrip("/")

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        rest = iter(items)
        with ThreadPoolExecutor(HUB_REQUESTS) as pool:
            while batch := list(islice(rest, HUB_REQUESTS)):  # in batches, which bounds the memory
                yield from pool.map(work, batch)
