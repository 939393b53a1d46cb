"""Whatever a trainer hands over, as shards under the served model's names."""

import functools
import itertools
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ckptsync.checkpoint.files import read_tensors, weight_files
from ckptsync.device import storage
from ckptsync.errors import InputError
from ckptsync.publish.catalog import Catalog, Group
from ckptsync.publish.fit import Fit
from ckptsync.publish.shard import Shard
from ckptsync.publish.snapshot import Snapshot
from ckptsync.publish.sources import configs, dtensors
from ckptsync.publish.sources.ignore import Ignore
from ckptsync.publish.sources.modules import read_module
from ckptsync.publish.sources.named import Named
from ckptsync.publish.sources.naming import Naming
from ckptsync.wire import limits

Source = nn.Module | Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]] | str | os.PathLike[str]

_KINDS = "an nn.Module, a mapping or iterable of (name, tensor), or a safetensors path"
_PAIRS = (tuple, list)
# All of their tensors exist at once. Any other source may make each in the memory of the one before.
_AT_ONCE: tuple[type, ...] = (list, tuple, type({}.items()), type(OrderedDict().items()))


class Stream(NamedTuple):
    tensors: Iterator[tuple[str, torch.Tensor]]
    stable: bool = False  # no memory is reused along the way, so equal addresses mean equal tensors
    sharded: bool = False  # known to hold DTensors
    module: nn.Module | None = None  # whose state dict it is
    kv_scales: Iterable[Named] = ()  # calibrated on that module
    ignore: Ignore = Ignore()
    settings: Callable[[], configs.Settings] = dict  # reads its config


def stream(source: Source, ignore: Iterable[str] = ()) -> Stream:
    ignored = Ignore(ignore)
    if isinstance(source, nn.Module):
        state = source.state_dict(keep_vars=True)  # includes trained buffers, such as a router's bias
        if not isinstance(state, Mapping):
            raise InputError(f"The module's state_dict() must return a mapping, not {type(state).__name__}.")
        items = [item for item in state.items() if not str(item[0]).endswith("_extra_state")]
        settings = functools.partial(configs.module_settings, source, ignored)
        return Stream(_checked(items, ignored), True, _is_sharded(state), source, ignore=ignored, settings=settings)
    if isinstance(source, str | os.PathLike):
        path = _as_path(source)
        settings = functools.partial(configs.folder_settings, path)
        return Stream(read_tensors(weight_files(path)), ignore=ignored, settings=settings)
    pairs = source.items() if isinstance(source, Mapping) else source
    try:
        iterator = None if isinstance(pairs, torch.Tensor) else iter(pairs)
    except TypeError:
        iterator = None
    if iterator is None:
        raise InputError(f"A source must be {_KINDS}, not {type(source).__name__}.")
    sharded = isinstance(source, Mapping) and _is_sharded(source)
    return Stream(_checked(iterator, ignored), type(pairs) in _AT_ONCE, sharded, ignore=ignored)


def _as_path(source: str | os.PathLike[str]) -> Path:
    try:
        text = str.__str__(os.fsdecode(source))
        os.stat(text)
    except (FileNotFoundError, NotADirectoryError):
        pass  # the reader names it
    except (TypeError, ValueError, OSError) as error:
        raise InputError(f"The source is not a path that can be read: {error}.") from error
    if not text:
        raise InputError(f"A source must be {_KINDS}, not an empty string.")
    return Path(text)


def _is_sharded(state: Mapping[str, Any]) -> bool:
    return dtensors.may_exist() and any(map(dtensors.is_dtensor, state.values()))


def _checked(items: Iterable[Any], ignore: Ignore) -> Iterator[tuple[str, torch.Tensor]]:
    for count, item in enumerate(items, 1):
        limits.TENSORS.check(count, "The source")
        pair = item if type(item) is tuple else tuple(itertools.islice(item, 3)) if isinstance(item, _PAIRS) else ()
        if len(pair) != 2 or not isinstance(pair[0], str):
            raise InputError(f"A source must be {_KINDS}, but this one yields a {type(item).__name__}.")
        name, tensor = str.__str__(pair[0]), pair[1]  # a subclass may compare, hash or print in its own way
        if type(tensor) in storage.PLAIN:
            yield name, tensor
        elif isinstance(tensor, torch.Tensor):
            yield name, storage.without_hooks(dtensors.awaited(tensor))
        elif not ignore.tensor(name):
            raise InputError(f"{name} is a {type(tensor).__name__}, not a torch.Tensor. Convert it, or leave it out.")


def first_fit(source: Stream, catalog: Catalog, replicas: Iterable[Group], base: Snapshot | None) -> Fit:
    """The models that are left before any tensor is read. `base` is the version that a partial update builds on."""
    fit = Fit(catalog, replicas)
    if base:
        fit.take_over(base.unfit, "The version that this partial update builds on did not fit: ")
    if fit.catalog.configs and not source.ignore.whole_config:
        settings = source.settings()
        fit.check(lambda model: configs.check_config(settings, model.configs, source.ignore))
    fit.start_reading()
    return fit


def read(source: Stream, catalog: Catalog) -> Iterator[Named]:
    """It may run collectives, so all ranks must go through it together, and to its end."""
    ignored = source.ignore.tensor
    if source.module is None:
        return (Named(name, tensor) for name, tensor in source.tensors if not ignored(name))
    scales = (named for named in source.kv_scales if not ignored(named.name))
    return itertools.chain(read_module(source.module, source.tensors, catalog.names, source.ignore), scales)


def shards(source: Stream, catalog: Catalog) -> Iterator[Shard]:
    """What this process holds of the source, under the names of one served model."""
    return fitted(read(source, catalog), source.stable, Fit(catalog))


def fitted(tensors: Iterable[Named], lasting: bool, fit: Fit) -> Iterator[Shard]:
    """Under the names of every model that they fit. Some faults show only at the end, so commit nothing before."""
    namings = {model: Naming(model, lasting) for model in fit.models}
    for named in tensors:
        limits.NAME.check(len(named.name), named.name)
        storage.check_initialized(named.name, named.tensor)
        limits.DIMENSIONS.check(named.tensor.dim(), named.name)
        if len(namings) == 1:
            yield from namings[fit.models[0]].shards(named)
        else:
            yield from _for_several(named, namings, fit)
    fit.check(lambda model: namings[model].finish())


def _for_several(named: Named, namings: Mapping[Catalog, Naming], fit: Fit) -> Iterable[Shard]:
    """Each shard once, however many models want it."""
    found: dict[Catalog, list[Shard]] = {}

    def find(model: Catalog) -> None:
        found[model] = list(namings[model].shards(named))
        for shard in found[model]:
            model.check_shape(shard.name, shard.shape)

    fit.check(find)
    distinct = {(shard.name, shard.box): shard for model in fit.models for shard in found[model]}
    return distinct.values()
