"""The objects under a store's address. obstore does the work, with the cloud's own credentials."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ckptsync.errors import DamageError, InputError, StoreError, UnsupportedError, how_to_install, printable
from ckptsync.transport.endpoint import folder_of

RETRY_S = 20  # after which a request that keeps failing is given up
PART_BYTES = 8 << 20  # of an upload
LARGEST_PUT = 40 << 20  # anything larger goes in parts, since obstore gives each request 30 s

_first_user: int | None = None  # obstore's threads start once, so a forked child would wait for them for ever


class Listed(NamedTuple):
    path: str
    tag: str  # changes with the content
    written_at: float


def folder_mode() -> int:
    text = os.environ.get("CKPTSYNC_FOLDER_MODE") or "700"
    if not re.fullmatch(r"[0-3]?7[0-7]{2}", text):
        raise InputError(f"CKPTSYNC_FOLDER_MODE must be an octal mode such as 700 or 750, not {text!r:.40}.")
    return int(text, 8)


def _make_private(folder: Path) -> None:
    """Makes a folder with CKPTSYNC_FOLDER_MODE. One that exists keeps its mode."""
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700, parents=True)
        folder.chmod(folder_mode())


def _flush(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, PermissionError):  # it has been cleaned up, or is not ours
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):  # some mounts have no such thing
            raise
    finally:
        os.close(descriptor)


class Bucket:
    """Reads and writes objects, from any thread. Opening it makes no request."""

    def __init__(self, address: str) -> None:
        try:
            import obstore.exceptions
            import obstore.store
        except ImportError as error:
            raise UnsupportedError(f"{address} needs obstore. {how_to_install('store')}") from error
        if _first_user not in (None, os.getpid()):
            raise UnsupportedError(
                f"This process was forked from one that had used a store, so it cannot reach {address}. Start it by "
                "spawn (VLLM_WORKER_MULTIPROC_METHOD=spawn for vLLM's workers), or before the store is opened."
            )
        self.address, self.folder = address, folder_of(address)
        self._obstore = obstore
        self._client: Any = None
        self.bytes_put = 0  # for a progress bar

    def _open(self) -> Any:
        global _first_user
        _first_user = _first_user or os.getpid()
        if self._client is None and self.folder:
            self.folder.stat()
            self._client = self._obstore.store.LocalStore(self.folder)
        elif self._client is None:  # any client_options would displace all those in the environment
            self._client = self._obstore.store.from_url(
                self.address,
                retry_config={"retry_timeout": timedelta(seconds=RETRY_S)},
            )
        return self._client

    @contextlib.contextmanager
    def _request(self, verb: str, path: str) -> Iterator[None]:
        try:
            yield
        except (self._obstore.exceptions.BaseError, OSError, ValueError) as error:
            cause = printable(str(error).partition("\n\nDebug source")[0][:1000]).rstrip(".")
            cure = "the folder's permissions and free space" if self.folder else "the bucket, and your credentials"
            if isinstance(error, self._obstore.exceptions.InvalidPathError):
                cure = "that name, and move what has it elsewhere"
            raise StoreError(f"Cannot {verb} {self.locate(path)}: {cause}. Check {cure}.") from error

    def locate(self, path: str) -> str:
        return f"{self.address}/{path}".rstrip("/")

    def damaged(self, path: str, how: str) -> DamageError:
        return DamageError(printable(f"{self.locate(path)} {how}."))

    def get(self, path: str, most: int) -> bytes | None:
        """An object's content, or None if there is no such object. One of more than `most` bytes counts as damaged."""
        with self._request("read", path), contextlib.suppress(FileNotFoundError):
            found = self._open().get(path)
            if (size := found.meta["size"]) > most:
                raise self.damaged(path, f"is over the limit of {most:,} bytes: it has {size:,}")
            return bytes(found.bytes())
        return None

    def ranges(self, path: str, starts: list[int], stops: list[int]) -> list[np.ndarray]:
        """Reads ranges of an object, with one request for each."""
        with self._request("read", path):
            try:
                found = self._open().get_ranges(path, starts=starts, ends=stops, coalesce=0)
            except FileNotFoundError:
                raise self.damaged(path, "is missing") from None
            except self._obstore.exceptions.GenericError:
                if self._open().head(path)["size"] >= max(stops):
                    raise
                found = []
        if list(map(len, found)) != [stop - start for start, stop in zip(starts, stops, strict=True)]:
            raise self.damaged(path, "is cut short")
        return [np.frombuffer(data, np.uint8) for data in found]

    def put(self, path: str, content: bytes | np.ndarray) -> None:
        """Writes an object, which appears whole or not at all."""
        with self._request("write", path):
            self._make_room(path)
            self._open().put(path, content, use_multipart=len(content) > LARGEST_PUT, chunk_size=PART_BYTES)
        self.bytes_put += len(content)

    def create(self, path: str, content: bytes) -> bool:
        """Writes an object unless it exists already. Returns whether it did."""
        with self._request("write", path), contextlib.suppress(self._obstore.exceptions.AlreadyExistsError):
            self._make_room(path)
            self._open().put(path, content, mode="create")
            return True
        return False

    def _make_room(self, path: str) -> None:
        if self.folder:
            for folder in reversed(Path(path).parents):  # each, since the user may have made some for all to read
                _make_private(self.folder / folder)

    def flush(self, *paths: str) -> None:
        """Makes objects, or folders of them, outlast a loss of power. In a bucket they do already."""
        if self.folder is None:
            return
        for path in paths:
            with self._request("write", path):
                place = self.folder / path
                for one in [*(place.iterdir() if place.is_dir() else ()), place, place.parent]:
                    _flush(one)

    def listing(self, prefix: str, deep: bool = False) -> list[Listed]:
        with self._request("list", prefix):
            if self.folder and not self.folder.exists():
                return []
            client = self._open()
            found = client.list(prefix).collect() if deep else client.list_with_delimiter(prefix)["objects"]
        return [Listed(meta["path"], str(meta["e_tag"]), meta["last_modified"].timestamp()) for meta in found]

    def delete(self, paths: Sequence[str]) -> None:
        """Deletes objects in the order given."""
        for path in paths:
            with self._request("delete", path), contextlib.suppress(FileNotFoundError):
                self._open().delete(path)
            if self.folder and path.count("/") > 1:
                with contextlib.suppress(OSError):  # it is not empty yet
                    (self.folder / path).parent.rmdir()
