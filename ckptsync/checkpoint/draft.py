"""Writing a checkpoint so that it appears whole or not at all."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from ckptsync.errors import InputError


def check_vacant(dst: Path) -> None:
    try:
        if os.path.lexists(dst) and (not dst.is_dir() or any(dst.iterdir())):
            raise InputError(f"{dst} already exists and is not an empty folder. Choose another, or remove it.")
    except OSError as error:
        raise InputError(f"Cannot write {dst}: {error.strerror}.") from error


@contextmanager
def draft_of(dst: Path) -> Iterator[Path]:
    """Makes a temporary folder beside `dst`. Whatever the caller has not moved out of it by the end is removed."""
    draft = dst.with_name(f".{dst.name}.{os.getpid()}.partial")
    try:
        draft.mkdir(parents=True)
        yield draft
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot write {dst}: {error}. Nothing was written.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
