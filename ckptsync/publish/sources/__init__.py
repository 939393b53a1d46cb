"""Whatever a trainer hands over, as a stream of named tensors."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ckptsync.checkpoint.files import read_tensors, weight_files
from ckptsync.errors import InputError
from ckptsync.publish.catalog import Catalog
from ckptsync.publish.names import canonical
from ckptsync.publish.shard import Shard
from ckptsync.publish.sources import dtensors

Source = nn.Module | Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]] | str | os.PathLike[str]

_KINDS = "an nn.Module, a mapping or iterable of (name, tensor), or a safetensors path"


class Stream(NamedTuple):
    tensors: Iterator[tuple[str, torch.Tensor]]
    stable: bool = False  # no memory is reused along the way, so equal addresses mean equal tensors
    sharded: bool = False  # known to hold DTensors
    buffers: frozenset[str] = frozenset()


def stream(source: Source) -> Stream:
    if isinstance(source, nn.Module):
        state = source.state_dict(keep_vars=True)  # includes trained buffers, such as a router's bias
        state = {name: value for name, value in state.items() if not name.endswith("_extra_state")}
        held = {id(buffer) for buffer in source.buffers()}
        buffers = frozenset(name for name, value in state.items() if id(value) in held)
        return stream(state)._replace(buffers=buffers)
    if isinstance(source, str | os.PathLike):
        return Stream(read_tensors(weight_files(Path(source))))
    if isinstance(source, Mapping):
        sharded = dtensors.may_exist() and any(map(dtensors.is_dtensor, source.values()))
        return Stream(_checked(source.items()), isinstance(source, dict), sharded)
    if isinstance(source, Iterable) and not isinstance(source, torch.Tensor):
        return Stream(_checked(source))
    raise InputError(f"A source must be {_KINDS}, not {type(source).__name__}.")


def shards(source: Stream, catalog: Catalog) -> Iterator[Shard]:
    """What this process holds of the source, under the served model's names."""
    seen: set[str] = set()
    for given, tensor in source.tensors:
        name = given if given in catalog.wanted else canonical(given)
        if name in seen:
            raise InputError(f"{given} comes twice in the source. Give each tensor once.")
        seen.add(name)
        catalog.check_known(given, name)
        if catalog.shape_of(name) == () and tensor.numel() == 1:  # as some tools save a kv scale
            tensor = tensor.reshape(())
        lasting = source.stable or dtensors.is_dtensor(tensor)
        for box, part in dtensors.local_parts(given, tensor):
            yield Shard(name, tuple(tensor.shape), box, part, lasting, given in source.buffers)


def _checked(items: Iterable[Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for item in items:
        if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)):
            raise InputError(f"A source must be {_KINDS}, but this one yields a {type(item).__name__}.")
        name, tensor = item
        if not isinstance(tensor, torch.Tensor):
            raise InputError(f"{name} is a {type(tensor).__name__}, not a torch.Tensor.")
        if tensor.is_meta or tensor.layout != torch.strided:
            raise InputError(f"{name} is a meta or sparse tensor. Publish it dense, with its values loaded.")
        yield name, tensor.detach()
