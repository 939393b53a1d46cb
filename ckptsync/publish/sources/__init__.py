"""Whatever a trainer hands over, as shards under the served model's names."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ckptsync.checkpoint.files import read_tensors, weight_files
from ckptsync.errors import InputError, UnsupportedError
from ckptsync.publish.catalog import Catalog
from ckptsync.publish.names import speller
from ckptsync.publish.shard import Shard
from ckptsync.publish.sources import dtensors, lora
from ckptsync.publish.sources.adapters import refuse_factor
from ckptsync.publish.sources.experts import Experts
from ckptsync.publish.sources.leftovers import Leftovers
from ckptsync.publish.sources.modules import read_module
from ckptsync.publish.sources.named import Named
from ckptsync.wire import limits

Source = nn.Module | Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]] | str | os.PathLike[str]

_KINDS = "an nn.Module, a mapping or iterable of (name, tensor), or a safetensors path"


class Stream(NamedTuple):
    tensors: Iterator[tuple[str, torch.Tensor]]
    stable: bool = False  # no memory is reused along the way, so equal addresses mean equal tensors
    sharded: bool = False  # known to hold DTensors
    module: nn.Module | None = None  # whose state dict it is
    kv_scales: Iterable[Named] = ()  # calibrated on that module


def stream(source: Source, ignore: Iterable[str] = ()) -> Stream:
    if isinstance(source, nn.Module):
        state = source.state_dict(keep_vars=True)  # includes trained buffers, such as a router's bias
        state = {name: value for name, value in state.items() if not name.endswith("_extra_state")}
        return stream(state)._replace(module=source)
    if isinstance(source, str | os.PathLike):
        if (Path(source) / "adapter_config.json").exists():
            raise UnsupportedError(
                f"{source} holds a peft adapter, which is not merged into any weights there. Publish the peft model "
                "itself, or the folder that merge_and_unload().save_pretrained() writes."
            )
        return Stream(read_tensors(weight_files(Path(source))))
    if isinstance(source, Mapping):
        sharded = dtensors.may_exist() and any(map(dtensors.is_dtensor, source.values()))
        return Stream(_checked(source.items()), isinstance(source, dict), sharded)
    if isinstance(source, Iterable) and not isinstance(source, torch.Tensor):
        return Stream(_checked(source))
    raise InputError(f"A source must be {_KINDS}, not {type(source).__name__}.")


def shards(source: Stream, catalog: Catalog) -> Iterator[Shard]:
    """What this process holds of the source, under the served model's names.

    It gathers LoRA factors that are DTensors, so all ranks must go through it together. Some faults show only at
    its end, so nothing may be committed before then.
    """
    seen: dict[str, str] = {}

    def claim(named: Named, name: str) -> None:
        given = named.name
        if name in seen:
            other = "" if seen[name] == given else f", the first time as {seen[name]}"
            raise InputError(f"{given} comes twice in the source{other}. Give each tensor once.")
        seen[name] = given
        catalog.check_format(given, name, named.tensor.dtype)
        catalog.check_known(given, name)

    names = speller(catalog.names)
    experts, leftovers = Experts(catalog, names, claim), Leftovers(catalog, names)
    for count, named in enumerate(_read(source, catalog), 1):
        limits.TENSORS.check(count, "The source")
        limits.NAME.check(len(named.name), named.name)
        limits.DIMENSIONS.check(named.tensor.dim(), named.name)
        if named.converted and named.saved and names.find(named.saved):
            raise UnsupportedError(
                f"transformers rearranges the values of {named.name} when it saves them as {named.saved}. "
                "Publish the folder that save_pretrained() writes."
            )
        name = names.find(named.name, named.saved)
        if not named.persistent and (name in seen or name not in catalog.wanted):
            continue
        lasting = source.stable or dtensors.is_dtensor(named.tensor)
        if name is None:
            refuse_factor(named.name)
            if stack := experts.recognize(named, lasting):
                yield from experts.split(stack)
                continue
            if leftovers.takes(named):
                continue
            name = named.name
        claim(named, name)
        tensor = named.values()
        if (served := catalog.shape_of(name)) in ((), (1,)) and tensor.numel() == 1:  # tools differ on scalars
            tensor = tensor if tensor.shape == served else tensor.reshape(served)
        shape = tuple(tensor.shape)
        merger = lora.mergers(named.adapters, shape)
        for box, part in dtensors.local_parts(named.name, tensor):
            yield Shard(name, shape, box, part, lasting, named.buffer, merger(box))
    experts.finish()
    leftovers.finish(seen.keys())


def _read(source: Stream, catalog: Catalog) -> Iterator[Named]:
    if source.module is None:
        return itertools.starmap(Named, source.tensors)
    return itertools.chain(read_module(source.module, source.tensors, catalog.names), source.kv_scales)


def _checked(items: Iterable[Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for item in items:
        if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)):
            raise InputError(f"A source must be {_KINDS}, but this one yields a {type(item).__name__}.")
        name, tensor = item
        if not isinstance(tensor, torch.Tensor):
            raise InputError(f"{name} is a {type(tensor).__name__}, not a torch.Tensor. Convert it, or leave it out.")
        yield name, tensor
