"""The JSON files of a checkpoint: its config and its index."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ckptsync.checkpoint.config import CONFIG, MODELOPT_CONFIG, locate_settings
from ckptsync.checkpoint.findings import Finding, error
from ckptsync.checkpoint.repos import Repo
from ckptsync.checkpoint.shards import LFS_POINTER, LFS_PULL, missing
from ckptsync.errors import InputError

MAX_JSON_BYTES = 256 << 20  # the index of a 1T model takes about 20 MB
ENCODING = "json-encoding"


def read_object(repo: Repo, name: str) -> dict[str, Any]:
    """Reads a JSON object. Unlike transformers it takes any Unicode encoding, which `check_encoding` reports."""
    path, size = repo.locate(name), repo.size(name)
    if size is None and repo.link(name):
        absent = missing(repo, name)
        raise InputError(f"Cannot read {path}. {absent.message} {absent.cure}")
    if size is None:
        raise InputError(f"{path} does not exist. Give the folder that holds the model's {name}.")
    if size > MAX_JSON_BYTES:
        raise InputError(f"Cannot read {path} as JSON: it is larger than {MAX_JSON_BYTES >> 20} MiB.")
    text = repo.read(name, 0, size)
    if text.startswith(LFS_POINTER):
        raise InputError(f"Cannot read {path} as JSON: it is a Git LFS pointer. {LFS_PULL}")
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as why:
        cause = why if text else "it is empty"
        raise InputError(f"Cannot read {path} as JSON: {cause}. Correct it, or fetch it again.") from why
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def check_encoding(repo: Repo, name: str) -> Iterator[Finding]:
    encoding = json.detect_encoding(repo.read(name, 0, min(repo.size(name) or 0, 4)))
    if encoding != "utf-8":
        fault = "starts with a byte-order mark" if encoding == "utf-8-sig" else f"is encoded as {encoding[:6].upper()}"
        message = f"{name} {fault}, so transformers and vLLM cannot read it."
        yield error(ENCODING, name, message, "Save it as UTF-8 without a byte-order mark.")


def read_config(repo: Repo, overrides: dict[str, Any], name: str = CONFIG) -> tuple[dict[str, Any], str | None]:
    """The config as vLLM would see it, and the name of ModelOpt's side file if the settings came from there."""
    config = read_object(repo, name) | overrides
    side = MODELOPT_CONFIG if name == CONFIG else f"{Path(name).stem}.{MODELOPT_CONFIG}"
    if locate_settings(config)[1] is None and (repo.size(side) is not None or repo.link(side)):
        return config | {"quantization_config": read_object(repo, side)}, side
    return config, None
