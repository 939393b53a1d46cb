"""How a version's tensors lie in the safetensors files of an anchor or an export.

The safetensors library writes only tensors that are in memory already, and gives no offsets. So headers are made here.
"""

import itertools
import json
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ckptsync.checkpoint.convert import SHARD_BYTES, shard_name
from ckptsync.checkpoint.shards import DTYPES, INDEX
from ckptsync.errors import StoreError
from ckptsync.store.documents import FORMAT, Anchor, StoredModel
from ckptsync.weights.boxes import batches
from ckptsync.weights.slice import Slice

_SPELLED = {dtype: name for name, dtype in DTYPES.items()}


class File(NamedTuple):
    name: str
    numbers: list[int]  # of its tensors, in the model
    tensors: list[Slice]
    header: bytes

    @property
    def starts(self) -> list[int]:
        """Where each tensor starts in the file, and then the file's size."""
        return list(itertools.accumulate((tensor.nbytes for tensor in self.tensors), initial=len(self.header)))

    def blank(self) -> np.ndarray:
        try:
            content = np.zeros(self.starts[-1], np.uint8)
        except MemoryError as error:
            raise StoreError(
                f"There is no memory for the {self.starts[-1]:,} bytes of {self.name}. If no tensor of the model is "
                "that large, the store is damaged."
            ) from error
        content[: len(self.header)] = np.frombuffer(self.header, np.uint8)
        return content


def plan(model: StoredModel, present: Collection[str]) -> list[File]:
    tensors = {number: tensor.whole for number, tensor in enumerate(model.tensors) if tensor.name in present}
    runs = batches(np.array([tensor.nbytes for tensor in tensors.values()], np.int64), SHARD_BYTES)
    files, order = [], list(tensors)
    for at, run in enumerate(runs):
        numbers = sorted(order[run], key=lambda number: -tensors[number].torch_dtype.itemsize)  # which aligns each
        own = [tensors[number] for number in numbers]
        files.append(File(shard_name(at, len(runs)), numbers, own, _header(own)))
    return files


def _header(tensors: list[Slice]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt", "ckptsync": str(FORMAT)}}
    ends = itertools.accumulate(tensor.nbytes for tensor in tensors)
    for tensor, end in zip(tensors, ends, strict=True):
        offsets = [end - tensor.nbytes, end]
        entries[tensor.name] = {"dtype": _SPELLED[tensor.torch_dtype], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def index_of(files: list[File]) -> dict[str, bytes]:
    """The safetensors index by its file name, or nothing where there is only one file."""
    total = sum(tensor.nbytes for file in files for tensor in file.tensors)
    weight_map = {tensor.name: file.name for file in files for tensor in file.tensors}
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    return {INDEX: json.dumps(index, indent=2).encode()} if len(files) > 1 else {}


def places_in(model: StoredModel, anchor: Anchor) -> dict[str, tuple[str, int]]:
    """For each tensor, its file and where it starts."""
    places = {}
    for at, (start, numbers) in enumerate(anchor.files):
        for tensor in (model.tensors[number] for number in numbers):
            places[tensor.name] = shard_name(at, len(anchor.files)), start
            start += tensor.whole.nbytes
    return places
