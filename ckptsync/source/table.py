"""A source's shards as a table, which is worked out once and then only checked.

The slow way names and checks each tensor in Python. The quick way shows that the source is, but for its addresses and
values, the one that the slow way last passed. It refuses nothing itself: at any difference the slow way runs again.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, repeat
from operator import attrgetter
from typing import Any, NamedTuple, overload

import numpy as np
import torch

from ckptsync.device.storage import PLAIN, reach
from ckptsync.errors import InputError, SyncError
from ckptsync.formats.base import Box
from ckptsync.source.catalog import Catalog
from ckptsync.source.dtensors import dtensor_class
from ckptsync.source.fit import Fit
from ckptsync.source.named import Named
from ckptsync.source.naming import Refusals, Traced, traced
from ckptsync.source.read import Inventory, Stream, read
from ckptsync.source.shard import ServedShard

# What torch.compile has for the same purpose: one call compares each tensor's class, dtype, device, shape, strides and
# dispatch keys, which tell a meta, sparse, negative or conjugate tensor. It holds no tensor, and takes none twice.
_Guards: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)


class Row(NamedTuple):
    """A shard without its address and values."""

    name: str
    shape: tuple[int, ...]
    box: Box
    buffer: bool
    merges: bool
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_neg: bool
    is_conj: bool


class Outline(NamedTuple):
    """All of a table but its addresses and values."""

    rows: list[Row]
    sharing: bytes  # for each shard, the first one at the same address
    catalog: Catalog
    refused: frozenset[Catalog]
    sharded: frozenset[str]  # as `Fit` has them


class Table(Sequence[ServedShard]):
    """The shards of one call. It keeps their memory alive."""

    def __init__(self, shard: Callable[[int], ServedShard], addresses: np.ndarray, outline: Outline) -> None:
        self._shard = shard
        self.addresses = addresses
        self.outline = outline  # the very object of the call before, if it is equal to that

    def __len__(self) -> int:
        return len(self.addresses)

    @overload
    def __getitem__(self, at: int) -> ServedShard: ...

    @overload
    def __getitem__(self, at: slice) -> list[ServedShard]: ...

    def __getitem__(self, at: int | slice) -> ServedShard | list[ServedShard]:
        return list(map(self._shard, range(len(self))[at])) if isinstance(at, slice) else self._shard(at)


class Reader:
    """Makes a table of one stable source after another. It holds none of their tensors or modules."""

    def __init__(self) -> None:
        self._shortcut: _Shortcut | None = None
        self._outline: Outline | None = None

    def read(self, source: Stream, fit: Fit) -> Table:
        catalog, scales = fit.catalog, tuple(source.kv_scales)
        source, inventory = source._replace(kv_scales=scales), source.inventory
        if inventory:
            terms = catalog, list(fit.models), source.ignore.patterns, [scale.name for scale in scales]
            values = inventory.values + [scale.tensor for scale in scales]
            inventory = inventory._replace(form=[terms, *inventory.form], values=values)
        shortcut = self._shortcut
        if shortcut and inventory and (bases := shortcut.match(inventory)):
            for model, reason in shortcut.refusals.items():
                fit.refuse(model, InputError(reason))
            fit.sharded = shortcut.sharded
            shard = functools.partial(shortcut.shard, bases)
            return self._table(shard, shortcut.addresses(bases), shortcut.rows, catalog, shortcut.refusals, fit.sharded)
        return self._read_slowly(source, fit, inventory if _Guards else None)

    def _read_slowly(self, source: Stream, fit: Fit, inventory: Inventory | None) -> Table:
        catalog = fit.catalog
        refusals: Refusals = {}
        tensors, seen = read(source, catalog), list[Named]()
        try:
            found = list(traced(_noted(tensors, seen) if inventory else tensors, True, fit, refusals))
        except SyncError:
            for _ in tensors:  # it may run collectives, in which the other ranks would wait for this one
                pass
            raise
        shards = [shard for _, shard in found]
        rows = list(map(_row, shards))
        if self._outline and (rows, fit.sharded) == (self._outline.rows, self._outline.sharded):
            rows, fit.sharded = self._outline.rows, self._outline.sharded  # so that later calls compare by identity
        addresses = np.array([shard.tensor.data_ptr() for shard in shards], np.int64)
        self._shortcut = None
        if inventory and _are_ordinary(seen, inventory):
            shortcut = _Shortcut(inventory, seen, found, rows, refusals, fit.sharded)
            bases = shortcut.match(inventory)
            if bases and np.array_equal(shortcut.addresses(bases), addresses):  # so each shard is a view, not a copy
                self._shortcut = shortcut
        return self._table(shards.__getitem__, addresses, rows, catalog, refusals, fit.sharded)

    def _table(
        self,
        shard: Callable[[int], ServedShard],
        addresses: np.ndarray,
        rows: list[Row],
        catalog: Catalog,
        refusals: Refusals,
        sharded: frozenset[str],
    ) -> Table:
        _, first, which = np.unique(addresses, return_index=True, return_inverse=True)
        outline = Outline(rows, first[which].tobytes(), catalog, frozenset(refusals), sharded)
        if self._outline is None or outline != self._outline:
            self._outline = outline
        return Table(shard, addresses, self._outline)


def _noted(tensors: Iterable[Named], seen: list[Named]) -> Iterable[Named]:
    for named in tensors:
        seen.append(named)
        yield named


def _row(shard: ServedShard) -> Row:
    tensor = shard.tensor
    form = tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_neg(), tensor.is_conj()
    return Row(shard.name, shard.shape, shard.box, shard.buffer, shard.merge is not None, *form)


class _Bases(NamedTuple):
    """What one call's shards are views of: the source's plain tensors, then what this rank holds of its DTensors."""

    tensors: list[torch.Tensor]
    storages: list[torch.UntypedStorage]  # they outlast a change of `parameter.data`
    offsets: np.ndarray  # in those, by element

    @classmethod
    def of(cls, tensors: list[torch.Tensor]) -> "_Bases":
        storages = list(map(torch.Tensor.untyped_storage, tensors))
        return cls(tensors, storages, _each(torch.Tensor.storage_offset, tensors))


class _Shortcut:
    """The quick way: how the shards lie in a source's tensors, and all that must stay the same for that to hold."""

    def __init__(
        self,
        inventory: Inventory,
        seen: list[Named],
        found: list[Traced],
        rows: list[Row],
        refusals: Refusals,
        sharded: frozenset[str],
    ) -> None:
        self.rows, self.refusals, self.sharded = rows, refusals, sharded
        self._form, self._kinds = inventory.form, list(map(type, inventory.values))
        self._owners, self._traits = list[int](), list[object]()
        if tree := inventory.tree:
            owners = {id(named.owner) for named in seen}
            self._owners = [at for at, module in enumerate(tree.modules) if id(module) in owners]
            self._traits = tree.traits(self._owners)

        # A tensor that was read counts once, where it comes first. An ignored one does not count.
        were_read, firsts = {id(named.tensor) for named in seen}, dict[int, int]()
        self._twins: list[tuple[int, int]] = []  # two places of one tensor
        for at, value in enumerate(inventory.values):
            if id(value) in were_read and firsts.setdefault(id(value), at) != at:
                self._twins.append((firsts[id(value)], at))
        counted = set(firsts.values())
        self._is_plain = [at in counted and kind in PLAIN for at, kind in enumerate(self._kinds)]
        self._is_dtensor = [at in counted and kind not in PLAIN for at, kind in enumerate(self._kinds)]

        tensors, distributed = self._pick(inventory.values)
        self._guards = _Guards(*tensors, *distributed, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._placements = _placements(distributed)
        self._itemsizes = _each(attrgetter("itemsize"), tensors)
        self._reaches = _each(lambda tensor: reach(tensor) if tensor.numel() else 0, tensors)
        self._empty = np.flatnonzero(self._reaches == 0).tolist()
        bases = _Bases.of(tensors)
        self._needs_room = (self._reaches > 0) & self._has_room(bases)  # a buffer that is left out may have none

        givens = [*compress(inventory.values, self._is_plain), *distributed]
        numbers = {id(given): number for number, given in enumerate(givens)}
        self._origins = np.array([numbers[id(named.tensor)] for named, _ in found], np.intp)
        self._offsets = _each(torch.Tensor.storage_offset, [shard.tensor for _, shard in found])
        self._offsets -= bases.offsets[self._origins]

    def match(self, inventory: Inventory) -> _Bases | None:
        """The source's tensors, or None if it differs in more than addresses and values."""
        values, tree = inventory.values, inventory.tree
        if inventory.form != self._form or list(map(type, values)) != self._kinds:
            return None
        if tree and tree.traits(self._owners) != self._traits:
            return None
        if any(values[first] is not values[at] for first, at in self._twins):
            return None
        tensors, distributed = self._pick(values)
        if not self._guards.check(*tensors, *distributed) or _placements(distributed) != self._placements:
            return None
        if any(hasattr(tensors[number], "ds_numel") for number in self._empty):  # DeepSpeed's placeholder
            return None
        bases = _Bases.of(tensors)
        return bases if self._has_room(bases)[self._needs_room].all() else None

    def addresses(self, bases: _Bases) -> np.ndarray:
        starts = _each(torch.Tensor.data_ptr, bases.tensors)
        return starts[self._origins] + self._offsets * self._itemsizes[self._origins]

    def shard(self, bases: _Bases, at: int) -> ServedShard:
        row, origin = self.rows[at], self._origins[at]
        offset = bases.offsets[origin] + self._offsets[at]
        tensor = bases.tensors[origin].detach().as_strided(row.size, row.stride, offset)
        return ServedShard(row.name, row.shape, row.box, tensor, True, row.buffer)

    def _pick(self, values: list[Any]) -> tuple[list[torch.Tensor], list[Any]]:
        """The bases, and the DTensors."""
        distributed = list(compress(values, self._is_dtensor))
        return [*compress(values, self._is_plain), *map(attrgetter("_local_tensor"), distributed)], distributed

    def _has_room(self, bases: _Bases) -> np.ndarray:
        return _each(torch.UntypedStorage.nbytes, bases.storages) >= bases.offsets * self._itemsizes + self._reaches


def _each(function: Callable[[Any], Any], items: Sequence[Any]) -> np.ndarray:
    return np.fromiter(map(function, items), np.int64, len(items))


def _are_ordinary(seen: list[Named], inventory: Inventory) -> bool:
    """Whether the quick way can stand in for the slow way's judgement of these tensors."""
    listed, dtensor = set(map(id, inventory.values)), dtensor_class()
    for named in seen:
        given: Any = named.tensor
        base = given._local_tensor if type(named.tensor) is dtensor else given
        if id(given) not in listed or type(base) not in PLAIN:
            return False
        if base.layout is not torch.strided or base.is_nested or base.is_quantized:
            return False
    return True


def _placements(distributed: list[Any]) -> list[list[object]]:
    specs = list(map(attrgetter("_spec"), distributed))
    return [list(map(getattr, specs, repeat(name), repeat(None))) for name in ("mesh", "placements", "shard_order")]
