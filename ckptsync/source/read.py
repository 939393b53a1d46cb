"""Whatever a trainer hands over, as shards under the served model's names."""

import functools
import itertools
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ckptsync import limits
from ckptsync.checkpoint.files import read_tensors, weight_files
from ckptsync.device import storage
from ckptsync.errors import InputError
from ckptsync.source import configs, dtensors
from ckptsync.source.catalog import Catalog, Crew
from ckptsync.source.fit import Fit
from ckptsync.source.ignore import Ignore
from ckptsync.source.modules import Tree, read_module
from ckptsync.source.named import Named
from ckptsync.source.naming import traced
from ckptsync.source.shard import ServedShard

Source = nn.Module | Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]] | str | os.PathLike[str]

_KINDS = "an nn.Module, a mapping or iterable of (name, tensor), or a safetensors path"
_PAIRS = (tuple, list)
# All of their tensors exist at once. Any other source may make each in the memory of the one before.
_AT_ONCE: tuple[type, ...] = (list, tuple, type({}.items()), type(OrderedDict().items()))


class Inventory(NamedTuple):
    """What a source holds, taken without a loop in Python. Sources of equal `form` give their values the same names."""

    form: list[object]
    values: list[Any]
    tree: Tree | None = None


class Stream(NamedTuple):
    tensors: Iterator[tuple[str, torch.Tensor]]
    stable: bool = False  # no memory is reused along the way, so equal addresses mean equal tensors
    sharded: bool = False  # known to hold DTensors
    module: nn.Module | None = None  # whose state dict it is
    kv_scales: Iterable[Named] = ()  # calibrated on that module
    ignore: Ignore = Ignore()
    settings: Callable[[], configs.Settings] = dict  # reads its config
    inventory: Inventory | None = None  # if it is stable, and of a kind that allows one
    named: list[Named] | None = None  # if it has been read already


def stream(source: Source, ignore: Iterable[str] = ()) -> Stream:
    ignored = Ignore(ignore)
    if isinstance(source, nn.Module):
        return _module_stream(source, ignored)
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
    stable = type(pairs) in _AT_ONCE
    inventory = _inventory_of(source if type(source) in (dict, OrderedDict) else pairs) if stable else None
    sharded = isinstance(source, Mapping) and dtensors.any_in(inventory.values if inventory else source.values())
    return Stream(_checked(iterator, ignored), stable, sharded, ignore=ignored, inventory=inventory)


def _inventory_of(pairs: Any) -> Inventory | None:
    if isinstance(pairs, dict):
        names, values = list(pairs), list(pairs.values())
    else:
        items = list(pairs)
        if not set(map(type, items)).issubset(_PAIRS) or set(map(len, items)) != {2}:
            return None
        names, values = list(map(itemgetter(0), items)), list(map(itemgetter(1), items))
    return Inventory([names], values) if set(map(type, names)) == {str} else None


def _module_stream(module: nn.Module, ignore: Ignore) -> Stream:
    tree = Tree(module)
    settings = functools.partial(_module_settings, tree, ignore)
    comparable = tree.is_comparable()
    items: Iterable[tuple[str, Any]] = _state(module)
    if comparable and tree.prepare_state():  # so `state_dict()` is called only if the tensors are read
        inventory = Inventory(*tree.inventory(), tree)
        return Stream(
            _checked(items, ignore), True, dtensors.any_in(inventory.values), module, (), ignore, settings, inventory
        )
    items = list(items)  # now, since its hooks may run collectives
    sharded, state = dtensors.any_in(map(itemgetter(1), items)), _inventory_of(items) if comparable else None
    if state:
        form, values = tree.inventory()
        state = Inventory(state.form + form, state.values + values, tree)
    return Stream(_checked(items, ignore), True, sharded, module, (), ignore, settings, state)


def _state(module: nn.Module) -> Iterator[tuple[str, Any]]:
    state = module.state_dict(keep_vars=True)  # includes trained buffers, such as a router's bias
    if not isinstance(state, Mapping):
        raise InputError(f"The module's state_dict() must return a mapping, not {type(state).__name__}.")
    yield from [item for item in state.items() if not str(item[0]).endswith("_extra_state")]


def _module_settings(tree: Tree, ignore: Ignore) -> configs.Settings:
    return configs.module_settings(tree.modules[0], ignore) if configs.any_in(tree.attribute("config")) else {}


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


def first_fit(source: Stream, catalog: Catalog, replicas: Iterable[Crew], unfit: Mapping[bytes, str]) -> Fit:
    """The models left before any tensor is read. `unfit` are those that the base of a partial update did not fit."""
    fit = Fit(catalog, replicas)
    fit.take_over(unfit, "The version that this partial update builds on did not fit: ")
    if fit.catalog.configs and not source.ignore.whole_config:
        settings = source.settings()
        fit.check(lambda model: configs.check_config(settings, model.configs, source.ignore))
    fit.start_reading()
    return fit


def read(source: Stream, catalog: Catalog) -> Iterator[Named]:
    """It may run collectives, so all ranks must go through it together, and to its end."""
    if source.named is not None:
        return iter(source.named)
    ignored = source.ignore.tensor
    if source.module is None:
        return (Named(name, tensor) for name, tensor in source.tensors if not ignored(name))
    scales = (named for named in source.kv_scales if not ignored(named.name))
    return itertools.chain(read_module(source.module, source.tensors, catalog.names, source.ignore), scales)


def shards(source: Stream, catalog: Catalog) -> Iterator[ServedShard]:
    """What this process holds of the source, under the names of one served model."""
    return fitted(read(source, catalog), source.stable, Fit(catalog))


def fitted(tensors: Iterable[Named], lasting: bool, fit: Fit) -> Iterator[ServedShard]:
    """Under the names of every model that they fit. Some faults show only at the end, so commit nothing before."""
    return map(itemgetter(1), traced(tensors, lasting, fit, {}))
