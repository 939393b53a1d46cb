"""Keeps compiled kernels on disk where that is possible, and lets them run where it is not."""

import atexit
import contextlib
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from types import ModuleType
from typing import Any

import xxhash
from numba import njit
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.dispatcher import Dispatcher
from numba.core.extending import _Intrinsic

log = logging.getLogger("ckptsync")


def _files(module: ModuleType, found: dict[str, float]) -> dict[str, float]:
    """Returns when a module was last edited, and likewise each of our modules whose compiled code it uses."""
    if module.__file__ and module.__file__ not in found:
        found[module.__file__] = os.stat(module.__file__).st_mtime
        for value in list(vars(module).values()):
            if issubclass(type(value), Dispatcher | _Intrinsic):
                value = sys.modules[value.__module__]
            if type(value) is ModuleType and value.__name__.startswith("ckptsync."):
                _files(value, found)
    return found


class _Cache(FunctionCache):
    """numba's cache, except that a full disk or a full table of open files only costs a compilation."""

    def load_overload(self, *args: Any) -> Any:
        with contextlib.suppress(OSError):
            # numba looks only at the kernel's own file, though the kernel holds the code of all that it calls. And it
            # unpickles an index before it sees that it is stale, which fails if a class has moved. So each state of the
            # source has files of its own.
            stamp = _files(sys.modules[self._py_func.__module__], {})
            name = f"{self._impl.filename_base}-{xxhash.xxh3_64_hexdigest(ascii(sorted(stamp.items())).encode())}"
            self._cache_file = IndexDataCacheFile(self.cache_path, name, stamp)
            return super().load_overload(*args)

    def save_overload(self, *args: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(*args)


def cached_njit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Like numba's `njit` with `cache=True`, but it does not raise if there is no folder to write to."""

    def decorate(function: Callable[..., Any]) -> Any:
        kernel = njit(**options)(function)
        with contextlib.suppress(RuntimeError):
            kernel._cache = _Cache(function)
        return kernel

    return decorate


def find_room_for_triton() -> bool:
    """Whether Triton has a folder to compile into. If its own is read-only, it gets a temporary one."""
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    folder = os.environ.get("TRITON_CACHE_DIR") or os.path.join(home, ".triton", "cache")
    with contextlib.suppress(OSError):
        os.makedirs(folder, exist_ok=True)
        if os.access(folder, os.W_OK):
            return True
    try:
        os.environ["TRITON_CACHE_DIR"] = temporary = tempfile.mkdtemp(prefix="ckptsync-triton-")
    except OSError:
        log.warning("Triton cannot write to %s, so plain torch does its work, slowly. Set TRITON_CACHE_DIR.", folder)
        return False
    atexit.register(_remove, temporary, os.getpid())
    return True


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
