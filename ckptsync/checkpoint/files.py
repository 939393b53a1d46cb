"""Reading a safetensors file, or a folder of them."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ckptsync.errors import InputError

INDEX = "model.safetensors.index.json"
MAX_JSON_BYTES = 256 << 20  # the index of a 1T model takes about 20 MB

Shapes = dict[str, tuple[int, ...]]


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is larger than {MAX_JSON_BYTES >> 20} MiB")
        text = path.read_bytes()
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as JSON: {error}.") from error
    return parse_json(text, str(path))


def parse_json(text: bytes, path: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path} as JSON: {error if text else 'it is empty'}.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def weight_files(path: Path) -> list[Path]:
    """The files that vLLM would load: those that the index names, or else every one."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{path} does not exist. Give a safetensors file, or a folder that holds some.")
    if (path / INDEX).exists():
        weight_map = read_json(path / INDEX).get("weight_map")
        if not isinstance(weight_map, dict):
            raise InputError(f"{path / INDEX} has no weight_map. Save the checkpoint again.")
        return [path / name for name in sorted(set(map(str, weight_map.values())))]
    # Hidden files are the resource forks that macOS leaves beside copies.
    if files := sorted(file for file in path.glob("*.safetensors") if not file.name.startswith(".")):
        return files
    raise InputError(f"{path} holds no .safetensors file. Save the model with save_pretrained().")


@contextmanager
def _open(file: Path, backend: str = "mmap") -> Iterator[Any]:
    try:
        with safe_open(file, "pt", backend=backend) as handle:
            yield handle
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot read {file}: {error}. It may be missing, cut short, or a Git LFS pointer; "
            "download or save it again."
        ) from error


def read_headers(files: Iterable[Path]) -> dict[str, torch.Tensor]:
    """Each tensor's shape and dtype, on the meta device. No values are read."""
    headers = {}
    for file in files:
        with _open(file) as handle:
            for name in handle.offset_keys():
                if name in headers:
                    raise InputError(f"{name} is in {file} and in another file. Remove the stale one.")
                headers[name] = handle.get_tensor(name).to("meta")
    return headers


def shapes_of(tensors: dict[str, torch.Tensor]) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def read_tensors(files: Iterable[Path], mapped: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
    """Reads one tensor at a time. With `mapped`, only the parts that the caller touches are read."""
    for file in files:
        with _open(file, "mmap" if mapped else "pread") as handle:
            for name in handle.offset_keys():
                yield name, handle.get_tensor(name)
