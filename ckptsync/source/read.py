"""Whatever a trainer hands over, as shards under the served model's names."""

import abc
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
from ckptsync.source import configs, dtensors, zero
from ckptsync.source.catalog import Catalog, Crew
from ckptsync.source.fit import Fit
from ckptsync.source.ignore import Ignore
from ckptsync.source.modules import Tree, read_module
from ckptsync.source.named import Named
from ckptsync.source.naming import traced
from ckptsync.source.shard import ServedShard, Shard

Value = torch.Tensor | Shard | list[Shard]


class Collector(abc.ABC):
    """A source that collects this rank's shards anew for each call of `publish`."""

    @abc.abstractmethod
    def collect(self) -> list[tuple[str, torch.Tensor | Shard]]:
        """Lists them. It may run collectives, since every rank calls it."""


Source = nn.Module | Mapping[str, Value] | Iterable[tuple[str, Value]] | str | os.PathLike[str] | Collector

_KINDS = "an nn.Module, a mapping or iterable of (name, tensor), or a safetensors path"
_PAIRS = (tuple, list)
# All of their tensors exist at once. Any other source may make each in the memory of the one before.
_AT_ONCE: tuple[type, ...] = (list, tuple, type({}.items()), type(OrderedDict().items()))


class Inventory(NamedTuple):
    """What a source holds, taken quickly. Sources of equal `form` give their values the same names and places."""

    form: list[object]
    values: list[Any]  # a `Shard` stands as its tensor
    tree: Tree | None = None
    sharded: bool = False

    @classmethod
    def of(cls, form: list[object], values: list[Any], tree: Tree | None = None) -> "Inventory":
        values = list(map(zero.as_shard, values)) if zero.is_in_use() else values
        if not any(issubclass(kind, Shard) for kind in set(map(type, values))):
            return cls(form, values, tree, dtensors.any_in(values))
        places = [(one.shape, one.offset) if isinstance(one, Shard) else None for one in values]
        return cls([*form, places], [one.tensor if isinstance(one, Shard) else one for one in values], tree, True)


class Stream(NamedTuple):
    """A source, ready to be read once."""

    tensors: Iterator[tuple[str, torch.Tensor | Shard]]
    stable: bool = False  # no memory is reused along the way, so equal addresses mean equal tensors
    sharded: bool = False  # known to hold shards
    module: nn.Module | None = None  # whose state dict it is
    kv_scales: Iterable[Named] = ()  # calibrated on that module
    ignore: Ignore = Ignore()
    settings: Callable[[], configs.Settings] = dict  # reads its config
    inventory: Inventory | None = None  # if it is stable, and of a kind that allows one
    named: list[Named] | None = None  # if it has been read already


def stream(source: Source, ignore: Iterable[str] = ()) -> Stream:
    """Checks what kind of source it is. No tensor is read yet, but a module's or a collector's collectives may run."""
    ignored = Ignore(ignore)
    if isinstance(source, nn.Module):
        return _module_stream(source, ignored)
    if isinstance(source, str | os.PathLike):
        path = _as_path(source)
        settings = functools.partial(configs.folder_settings, path)
        return Stream(read_tensors(weight_files(path)), ignore=ignored, settings=settings)
    if isinstance(source, Collector):
        return stream(source.collect(), ignore)._replace(sharded=True)
    pairs = source.items() if isinstance(source, Mapping) else source
    try:
        iterator = None if isinstance(pairs, torch.Tensor) else iter(pairs)
    except TypeError:
        iterator = None
    if iterator is None:
        raise InputError(f"A source must be {_KINDS}, not {type(source).__name__}.")
    stable = type(pairs) in _AT_ONCE
    inventory = _inventory_of(source if type(source) in (dict, OrderedDict) else pairs) if stable else None
    sharded = inventory.sharded if inventory else isinstance(source, Mapping) and any(map(is_sharded, source.values()))
    return Stream(_checked(iterator, ignored), stable, sharded, ignore=ignored, inventory=inventory)


def is_sharded(value: object) -> bool:
    """Whether other ranks may hold some of a source's value."""
    return _is_list_of_shards(value) or isinstance(zero.as_shard(value), Shard) or dtensors.is_dtensor(value)


def _is_list_of_shards(value: object) -> bool:
    return type(value) is list and all(isinstance(one, Shard) for one in value)


def _inventory_of(pairs: Any) -> Inventory | None:
    """None unless it is a dict or a sequence of pairs, with plain strings as names."""
    if isinstance(pairs, dict):
        names, values = list(pairs), list(pairs.values())
    else:
        items = list(pairs)
        if not set(map(type, items)).issubset(_PAIRS) or set(map(len, items)) != {2}:
            return None
        names, values = list(map(itemgetter(0), items)), list(map(itemgetter(1), items))
    if set(map(type, names)) != {str}:
        return None
    if list not in set(map(type, values)):
        return Inventory.of([names], values)
    lists = [value if _is_list_of_shards(value) else [value] for value in values]
    return Inventory.of([names, list(map(len, lists))], list(itertools.chain.from_iterable(lists)))


def _module_stream(module: nn.Module, ignore: Ignore) -> Stream:
    tree = Tree(module)
    items: Iterable[tuple[str, Any]] = _state(module)
    inventory = None
    is_comparable = tree.is_comparable()
    if is_comparable and tree.prepare_state():  # so `state_dict()` is called only if the tensors are read
        inventory = Inventory.of(*tree.inventory(), tree)
        sharded = inventory.sharded
    else:
        items = list(items)  # now, since its hooks may run collectives
        state = _inventory_of(items)
        sharded = state.sharded if state else any(is_sharded(value) for _, value in items)
        if state and is_comparable:
            form, values = tree.inventory()
            inventory = Inventory.of(state.form + form, state.values + values, tree)
    settings = functools.partial(_module_settings, tree, ignore)
    return Stream(_checked(items, ignore), True, sharded, module, ignore=ignore, settings=settings, inventory=inventory)


def _state(module: nn.Module) -> Iterator[tuple[str, Any]]:
    state = module.state_dict(keep_vars=True)  # includes trained buffers, such as a router's bias
    if not isinstance(state, Mapping):
        raise InputError(f"The module's state_dict() must return a mapping, not {type(state).__name__}.")
    yield from [item for item in state.items() if not str(item[0]).endswith("_extra_state")]


def _module_settings(tree: Tree, ignore: Ignore) -> configs.Settings:
    return configs.module_settings(tree.modules[0], ignore) if configs.any_in(tree.attribute("config")) else {}


def _as_path(source: str | os.PathLike[str]) -> Path:
    """Refuses a path that cannot name a file."""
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


def _checked(items: Iterable[Any], ignore: Ignore) -> Iterator[tuple[str, torch.Tensor | Shard]]:
    """The items as plain names with plain tensors or single shards."""
    for count, item in enumerate(items, 1):
        limits.TENSORS.check(count, "The source")
        pair = tuple(itertools.islice(item, 3)) if isinstance(item, _PAIRS) else ()
        if len(pair) != 2 or not isinstance(pair[0], str):
            raise InputError(f"A source must be {_KINDS}, but this one yields a {type(item).__name__}.")
        name, value = str.__str__(pair[0]), pair[1]  # a subclass may compare, hash or print in its own way
        if isinstance(value, torch.Tensor):
            yield name, _plain(value)
        elif isinstance(value, Shard) or _is_list_of_shards(value):
            for shard in [value] if isinstance(value, Shard) else value:
                yield name, Shard(_plain(shard.tensor), shard.shape, shard.offset)
        elif not ignore.tensor(name):
            raise InputError(f"{name} is a {type(value).__name__}, not a torch.Tensor. Convert it, or leave it out.")


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if type(tensor) in storage.PLAIN else storage.without_hooks(dtensors.awaited(tensor))


def first_fit(source: Stream, catalog: Catalog, replicas: Iterable[Crew], unfit: Mapping[bytes, str]) -> Fit:
    """Finds the served models that are left before any tensor is read, by the source's config.

    `unfit` are those that the base of a partial update did not fit.
    """
    fit = Fit(catalog, replicas)
    fit.take_over(unfit, "The version that this partial update builds on did not fit: ")
    if fit.catalog.configs and not source.ignore.whole_config:
        settings = source.settings()
        fit.check(lambda model: configs.check_config(settings, model.configs, source.ignore))
    fit.start_reading()
    return fit


def read(source: Stream, catalog: Catalog) -> Iterator[Named]:
    """The source's tensors under its own names, but for the ignored ones.

    It may run collectives, so all ranks must go through it together, and to its end.
    """
    if source.named is not None:
        return iter(source.named)
    ignored = source.ignore.tensor
    if source.module is None:
        return (Named.of(name, value) for name, value in source.tensors if not ignored(name))
    scales = (named for named in source.kv_scales if not ignored(named.name))
    return itertools.chain(read_module(source.module, source.tensors, catalog.names, source.ignore), scales)


def shards(source: Stream, catalog: Catalog) -> Iterator[ServedShard]:
    """What this process holds of the source, under the names of one served model."""
    return fitted(read(source, catalog), source.stable, Fit(catalog))


def fitted(tensors: Iterable[Named], lasting: bool, fit: Fit) -> Iterator[ServedShard]:
    """The tensors as shards, under the names of every served model that they fit.

    Some faults show only at the end, so commit nothing before.
    """
    return map(itemgetter(1), traced(tensors, lasting, fit, {}))
