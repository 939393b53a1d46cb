"""Finding out what this rank sends of a version, and having it encoded."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

import msgspec
import torch

from ckptsync.checkpoint.layers import is_unquantized
from ckptsync.device.checksums import device_sum, sums_of
from ckptsync.device.patch import flat_bytes
from ckptsync.errors import InputError, SyncError, UnsupportedError, listed
from ckptsync.formats.base import Box
from ckptsync.formats.scheme import FP8
from ckptsync.publish.ranks.assignment import Assignment, assign, core_of, parts_within
from ckptsync.publish.ranks.exchange import exchange, maximum
from ckptsync.publish.ranks.group import Group, Ranks
from ckptsync.publish.ranks.tiling import FILL_THE_GAP, Holder, Holding, Tiling
from ckptsync.source.catalog import Catalog
from ckptsync.source.convert import untied
from ckptsync.source.encode import Encoder, Program
from ckptsync.source.fit import Covered, Fit
from ckptsync.source.read import Stream, fitted, read
from ckptsync.source.shard import ServedShard, put_together
from ckptsync.source.table import Reader, Table
from ckptsync.weights.slice import Slice, index, whole

Checksums = dict[int, int]  # by holding


class Share:
    """Reads one source after another, agrees with the other ranks on who sends what, and has it encoded.

    What it works out is kept for as long as the ranks hold the same shards, so a step does no work for each tensor.
    """

    def __init__(self, group: Group) -> None:
        self._group, self._reader = group, Reader()
        self._outline: object = None  # of the source that the next three are for
        self._own: list[Holding] = []
        self._places: list[int] = []  # where each of those stands in the source
        self._to_measure: list[int] = []
        self._note: bytes | None = None  # `_own`, for the other ranks
        self._sharded: frozenset[str] = frozenset()  # as `Fit` has them

        self._keys: list[bytes] | None = None  # of every rank's note
        self._holdings: list[list[Holding]] = []
        self._held: set[tuple[str, str]] = set()  # the names and dtypes in them
        self._assigned: tuple[Catalog, Catalog] | None = None  # the whole catalog, and the models that fit
        self._assignment = Assignment(set())
        self._program: Program | None = None
        self._all: tuple[tuple[Catalog, Catalog], list[Slice]] | None = None

        self._shards: Sequence[ServedShard | None] | Iterator[ServedShard] = []  # of this call; None once encoded
        self._sums: dict[int, int | torch.Tensor] = {}  # a tensor while it is on a GPU

    def begin(self, source: Stream, fit: Fit, encoder: Encoder, partial: bool) -> tuple[list[Slice], set[str]]:
        """Reads what it must to know the tiles that this rank may send. Also returns the names that ranks have."""
        if source.stable:
            self._read_at_once(source, fit, encoder)
        elif self._group.size > 1:
            self._read_one_by_one(source, fit, encoder)
        else:  # it sends all that there is, so workers can fetch while the source is read
            self._shards = _whole_tensors(fitted(read(source, fit.catalog), False, fit), fit)
            return self._everything(fit), set()
        self._agree(fit)
        fit.check_complete(self._covered(fit), partial)
        is_divided = self._is_divided(fit)
        if self._assigned != (fit.whole, fit.catalog):
            self._assigned = self._program = None
            self._assignment = assign(fit, self._holdings, self._group.rank) if is_divided else self._all_of(fit)
            _check_held(fit, self._assignment.names)
            self._assigned = fit.whole, fit.catalog
        if is_divided:
            return self._assignment.tiles, self._assignment.names
        return self._everything(fit), set()

    def encode(self, fit: Fit, encoder: Encoder, partial: bool) -> set[str]:
        """Has this rank's tiles encoded. Returns the names that the ranks have covered."""
        assignment, shards, group = self._assignment, self._shards, self._group
        if isinstance(shards, Iterator):
            names = set[str]()
            for shard in encoder.converter.whole_tensors(shards, partial, names):
                encoder.take(shard, _tiles_from(shard, fit))
            _check_held(fit, names)
            return names
        if isinstance(group, Ranks):
            encoder.converter.pool(assignment.pooled, functools.partial(maximum, group))
            for shard in encoder.converter.waiting.values():  # for a weight that another rank holds
                encoder.take(shard, _tiles_from(shard, fit))
        exchange(group, assignment.rounds, lambda number: shards[self._places[number]], encoder.take)
        if isinstance(shards, Table):
            if self._program is None:
                work = {self._places[number]: tiles for number, tiles in sorted(assignment.local.items())}
                self._program = encoder.compile(shards, work)
            encoder.run(self._program, shards)
        else:
            for number, tiles in assignment.local.items():
                if kept := shards[number]:
                    encoder.take(kept, tiles)
        return assignment.names

    def end(self) -> None:
        """Lets go of the source."""
        self._shards, self._sums = [], {}

    def _everything(self, fit: Fit) -> list[Slice]:
        if self._all is None or self._all[0] != (fit.whole, fit.catalog):
            self._all = (fit.whole, fit.catalog), [tile for name in fit.catalog.wanted for tile in fit.tiles(name)]
        return self._all[1]

    def _all_of(self, fit: Fit) -> Assignment:
        """The assignment for a group of one that has whole tensors."""
        assert isinstance(self._shards, Table)
        assignment = Assignment(
            set().union(*(names for model, names in self._covered(fit).items() if model in fit.models))
        )
        for number, place in enumerate(self._places):
            assignment.local[number] = _tiles_from(self._shards[place], fit)
        return assignment

    def _read_at_once(self, source: Stream, fit: Fit, encoder: Encoder) -> None:
        """Reads a source whose tensors all exist. It lists their holdings anew only if their outline has changed."""
        self._shards = table = self._reader.read(source, fit)
        if table.outline is not self._outline:
            self._outline = self._note = self._assigned = None
            self._list_holdings(table, fit)
            self._outline, self._sharded = table.outline, fit.sharded
        for place in self._to_measure:
            encoder.converter.measure(table[place])

    def _list_holdings(self, table: Table, fit: Fit) -> None:
        """Checks each shard, and lists those that are wanted. Ranks need to know of tied weights only once."""
        self._own, self._places, self._to_measure = [], [], []
        catalog, tied_views = fit.catalog, set()
        for place, shard in enumerate(table):
            _check(shard, fit)
            name, tensor = shard.name, shard.tensor
            if name not in catalog.wanted:
                continue
            if name in fit.whole.tied and not shard.merge and self._is_divided(fit):
                view = *catalog.wanted[name], shard.box, tensor.device, tensor.data_ptr(), tensor.stride()
                if view in tied_views:
                    continue
                tied_views.add(view)
            if catalog.converts(name, tensor.dtype) and catalog.from_statistics(name):
                self._to_measure.append(place)
            self._own.append(Holding.of(shard))
            self._places.append(place)

    def _is_divided(self, fit: Fit) -> bool:
        """Whether tiles have to be assigned to shards, rather than all being made of whole tensors here."""
        return self._group.size > 1 or bool(fit.sharded)

    def _read_one_by_one(self, source: Stream, fit: Fit, encoder: Encoder) -> None:
        """Reads an iterator, and sets aside what must wait for the other ranks. The rest is encoded now."""
        tensors, own, shards = read(source, fit.catalog), list[Holding](), list[ServedShard | None]()
        try:
            for given in fitted(tensors, False, fit):
                _check(given, fit)
                if given.name not in fit.catalog.wanted:
                    continue
                for shard in _divided(given, fit):
                    if not shard.lasting:
                        self._sums[len(own)] = _checksum(shard.tensor)
                    _take_early(shard, fit, encoder)
                    own.append(Holding.of(shard, encoded=not shard.lasting))
                    shards.append(shard if shard.lasting else None)
        except SyncError:
            for _ in tensors:  # it may run collectives, in which the other ranks would wait for this one
                pass
            raise
        self._outline = self._note = self._program = None
        if fit.sharded != self._sharded:
            self._sharded, self._assigned = fit.sharded, None
        self._own, self._places, self._shards = own, list(range(len(own))), shards

    def _agree(self, fit: Fit) -> None:
        """Learns what every rank holds, and which served models any has refused."""
        group = self._group
        if self._note is None:
            self._note = msgspec.msgpack.encode(self._own)
        answers = group.gather(
            "holdings", (group.post("holdings", self._note), fit.unfit), tuple[bytes, dict[bytes, str]]
        )
        keys = [key for key, _ in answers]
        if self._keys != keys:
            self._keys = self._assigned = None
            notes = {key: group.fetch("holdings", keys.index(key), key) for key in set(keys)}
            decoded = {key: msgspec.msgpack.decode(note, type=list[Holding]) for key, note in notes.items()}
            self._holdings = [decoded[key] for key in keys]
            self._held = {(holding.name, holding.dtype) for holdings in decoded.values() for holding in holdings}
            self._keys = keys
        for _, unfit in answers:
            fit.take_over(unfit)

    def _covered(self, fit: Fit) -> Covered:
        if self._assigned and fit.models == [self._assigned[1]]:
            return {fit.catalog: self._assignment.names}
        formats = fit.catalog.formats
        converted = {name for name, dtype in self._held if name in formats and is_unquantized(getattr(torch, dtype))}
        return fit.cover({name for name, _ in self._held}, converted)

    def _checksums(self, holdings: list[int]) -> Checksums:
        spans = {}
        for number in holdings:
            if not isinstance(self._shards, Iterator) and (shard := self._shards[self._places[number]]):
                if shard.merge or not shard.tensor.is_contiguous():  # it takes memory, so one at a time
                    self._sums[number] = _checksum(shard.merged().tensor)
                else:
                    spans[number] = flat_bytes(shard.tensor)
        self._sums.update(zip(spans, sums_of(list(spans.values())), strict=True))
        return {number: int(self._sums[number]) for number in holdings}

    def compare_copies(self, fit: Fit) -> None:
        """Refuses copies of a shard that differ. Tiles come from any of them, so they would mix into another model."""
        copies = [] if isinstance(self._shards, Iterator) else self._assignment.copies
        own = [number for holders in copies for rank, number in holders if rank == self._group.rank]
        note = self._checksums(own), fit.unfit
        outcomes = self._group.gather("encoded", note, tuple[Checksums, dict[bytes, str]])
        for _, unfit in outcomes:
            fit.take_over(unfit)
        for first, *others in copies:
            for other in others:
                if outcomes[other.rank][0][other.shard] != outcomes[first.rank][0][first.shard]:
                    one, two = (self._holdings[rank][shard].name for rank, shard in (first, other))
                    if one != two:
                        raise untied(two, one)
                    raise InputError(
                        f"{one} differs between ranks {first.rank} and {other.rank} of the trainer. Keep its copies "
                        "equal, or give it on one rank only."
                    )


def _check(shard: ServedShard, fit: Fit) -> None:
    fit.check_shape(shard)
    if not shard.is_whole and (shard.tensor.dtype == FP8 or _is_made_with_a_weight(shard, fit)):
        raise UnsupportedError(f"{shard.name} is sharded and quantized already. Publish it unquantized, or whole.")


def _check_held(fit: Fit, names: Collection[str]) -> None:
    """Refuses a sharded tensor of which no rank has any values. A partial update would leave it stale."""
    missing = sorted({piece.name for piece in fit.catalog.missing(fit.sharded, names)})
    if missing:
        raise InputError(f"The ranks' shards have no values of {listed(missing)}. {FILL_THE_GAP}")


def _whole_tensors(shards: Iterable[ServedShard], fit: Fit) -> Iterator[ServedShard]:
    """For a group of one that reads an iterator. It copies a tensor's shards until it has them all."""
    holdings: dict[str, list[tuple[Holder, Holding]]] = defaultdict(list)
    copies: dict[str, list[ServedShard]] = defaultdict(list)
    counts = Counter[str]()
    for shard in shards:
        name = shard.name
        if shard.is_whole:
            yield shard
        elif name in fit.catalog.wanted:
            _check(shard, fit)
            holdings[name].append((Holder(0, 0), Holding.of(shard)))
            copies[name].append(shard._replace(tensor=shard.merged().tensor.clone(), merge=None))
            counts[name] += shard.tensor.numel()
            if counts[name] >= math.prod(shard.shape):
                Tiling(holdings[name])  # refuses an overlap
                yield put_together(whole(shard.shape), copies.pop(name))
    for name in copies:
        Tiling(holdings[name])  # refuses the gap


def _take_early(shard: ServedShard, fit: Fit, encoder: Encoder) -> None:
    """Measures or encodes a shard, as far as that can be done before the ranks have met."""
    if shard.lasting:
        if fit.catalog.converts(shard.name, shard.tensor.dtype):
            encoder.converter.measure(shard)
    elif shard.is_whole:
        for ready in encoder.converter.ready_with(shard):
            encoder.take(ready, _tiles_from(ready, fit))
    else:
        encoder.take(shard, [part for tile in fit.tiles(shard.name) for part in parts_within(tile, shard.box)])


def _tiles_from(shard: ServedShard, fit: Fit) -> list[Slice]:
    """All tiles that are made of a whole tensor."""
    made = fit.catalog.from_statistics(shard.name) if fit.catalog.converts(shard.name, shard.tensor.dtype) else []
    return fit.tiles(shard.name) + [tile for name in made for tile in fit.tiles(name) if tile.format]


def _is_made_with_a_weight(shard: ServedShard, fit: Fit) -> bool:
    """Whether it has the scales, or the like, of a quantized weight that must be checked together with them."""
    weights = map(fit.catalog.made_with, fit.catalog.wanted.get(shard.name, ()))
    return any(weight and weight.stored[0].is_weight for weight in weights)


def _checksum(tensor: torch.Tensor) -> int | torch.Tensor:
    data = flat_bytes(tensor)
    return sums_of([data])[0] if data.is_cpu else device_sum(data)


def _divided(shard: ServedShard, fit: Fit) -> Iterator[ServedShard]:
    """Divides a shard whose memory may be reused: whole blocks can be encoded at once, and the rest is copied."""
    shard = shard.merged()
    if shard.is_whole:
        yield shard._replace(lasting=False)
        return
    # Ranks may differ in the models that they have refused so far, and must still divide their copies alike.
    catalog = fit.whole
    needs_others = catalog.converts(shard.name, shard.tensor.dtype) and catalog.from_statistics(shard.name)
    core = None if needs_others else core_of(shard.box, shard.shape, catalog.wanted[shard.name])
    for box in [shard.box] if core is None else _around(core, shard.box):
        values = shard.tensor[index(box, shard.box)]
        if box == core:
            yield shard._replace(box=box, tensor=values, lasting=False)
        else:
            yield shard._replace(box=box, tensor=values.clone(), lasting=True)


def _around(core: Box, box: Box) -> Iterator[Box]:
    """`box`, cut along every edge of the `core` within it."""
    edges = (sorted({*inner, *outer}) for inner, outer in zip(core, box, strict=True))
    return itertools.product(*map(itertools.pairwise, edges))
