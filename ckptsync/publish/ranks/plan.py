"""Which rank sends which part of each slice. Every rank works this out alike, from what all of them hold.

A part has its edges on blocks, so one rank can quantize it alone. Where shards cut a block, that band of blocks is
a part of its own, and its owner is given the rows or columns that it lacks.
"""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import xxhash

from ckptsync.errors import InputError
from ckptsync.publish.catalog import Catalog
from ckptsync.publish.snapshot import Division
from ckptsync.wire.slices import Box, Slice, extent, overlap, whole

PART_BYTES = 8 << 20  # larger parts are cut, so that little is ever held twice and copies share the work evenly
ROUND_BYTES = 16 << 20  # about the most that a rank sends or receives in one exchange


class Holding(NamedTuple):
    """A shard, as the other ranks know it."""

    name: str
    shape: tuple[int, ...]
    box: Box
    dtype: str
    encoded: bool  # its rank could not wait for the plan, and has encoded all of it: a whole tensor, or whole blocks
    buffer: bool


class Holder(NamedTuple):
    rank: int
    shard: int  # its number among that rank's


class Move(NamedTuple):
    source: Holder
    box: Box


class Join(NamedTuple):
    """A part that its owner puts together from several shards."""

    part: Slice
    owner: int
    dtype: torch.dtype
    moves: list[Move]


@dataclass
class Plan:
    """One rank's view."""

    names: set[str]  # that any rank holds, or makes of what it holds
    converted: set[str] = field(default_factory=set)  # weights whose peaks the ranks must pool
    division: Division = field(default_factory=dict)
    local: dict[int, list[Slice]] = field(default_factory=lambda: defaultdict(list))  # parts within each own shard
    rounds: list[list[Join]] = field(default_factory=list)  # every rank has as many, with the joins that concern it
    copies: list[list[Holder]] = field(default_factory=list)  # shards that must be equal


class _Tiling:
    """The shards of one tensor, as a grid."""

    def __init__(self, shards: Sequence[tuple[Holder, Holding]]) -> None:
        first = shards[0][1]
        self.dtype = getattr(torch, first.dtype)
        self.holders: dict[Box, list[Holder]] = defaultdict(list)
        for holder, holding in shards:
            if holding.dtype != first.dtype:
                raise InputError(f"Ranks hold {first.name} as both {first.dtype} and {holding.dtype}. Choose one.")
            self.holders[holding.box].append(holder)
        self.edges = [
            sorted({0, size, *(edge for box in self.holders for edge in box[dim])})
            for dim, size in enumerate(first.shape)
        ]
        self._boxes = {cell: box for box in self.holders for cell in self._cells(box)}
        held, size = sum(math.prod(extent(box)) for box in self.holders), math.prod(first.shape)
        if len(self._boxes) < math.prod(len(edges) - 1 for edges in self.edges):
            raise InputError(f"The ranks hold only part of {first.name}. Publish on every rank of its device mesh.")
        if held > size:
            raise InputError(f"Ranks hold {first.name} in shards that overlap. Shard every copy of it alike.")

    def _cells(self, box: Box) -> Iterator[tuple[int, ...]]:
        spans = zip(self.edges, box, strict=True)
        return itertools.product(*(range(bisect.bisect(e, a) - 1, bisect.bisect_left(e, b)) for e, (a, b) in spans))

    def shards_in(self, box: Box) -> list[Box]:
        return list(dict.fromkeys(self._boxes[cell] for cell in self._cells(box)))


def _units(piece: Slice) -> list[int]:
    units = [1] * len(piece.box)
    if piece.scheme:
        units[-2:] = piece.scheme.block
    return units


def _parts(piece: Slice, tiling: _Tiling) -> Iterator[Slice]:
    spans = []
    for edges, (start, stop), unit in zip(tiling.edges, piece.box, _units(piece), strict=True):
        aligned = {cut for edge in edges[1:-1] for cut in (edge // unit * unit, -(-edge // unit) * unit)}
        spans.append(list(itertools.pairwise([start, *sorted(cut for cut in aligned if start < cut < stop), stop])))
    for box in itertools.product(*spans):
        yield from _in_bands(piece, box)


def _in_bands(piece: Slice, box: Box) -> Iterator[Slice]:
    if not box:
        yield piece
        return
    (top, bottom), row_bytes = box[0], math.prod(extent(box[1:])) * piece.torch_dtype.itemsize
    unit = _units(piece)[0]
    rows = max(1, PART_BYTES // (row_bytes * unit)) * unit
    for start in range(top, bottom, rows):
        yield piece.narrowed(((start, min(start + rows, bottom)), *box[1:]))


def core_of(box: Box, shape: tuple[int, ...], pieces: Sequence[Slice]) -> Box | None:
    """The most of `box` that can be encoded with nothing from other ranks, which a `Format`'s scales may need."""
    if any(piece.format and piece.format.scaling for piece in pieces):
        return None
    units = map(math.lcm, *(_units(piece) for piece in pieces if piece.shape == shape))
    core = tuple(
        (-(-start // unit) * unit, stop if stop == size else stop // unit * unit)
        for (start, stop), size, unit in zip(box, shape, units, strict=True)
    )
    return overlap(core, box)


def parts_within(piece: Slice, box: Box) -> list[Slice]:
    """What a rank makes of a holding that it encodes before there is a plan."""
    if box == whole(piece.shape):
        return [piece]
    shared = overlap(piece.box, box)
    return list(_in_bands(piece, shared)) if shared else []


def _lot(part: Slice) -> int:
    """Spreads parts over the ranks that could send them, the same way at every step."""
    return xxhash.xxh3_64_intdigest(f"{part.name}{part.box}".encode())


def _join(part: Slice, tiling: _Tiling, shards: list[Box]) -> Join:
    """The owner is drawn in proportion to what it holds of the part, so that each rank ends up with its share."""
    boxes = [box for shard in shards if (box := overlap(shard, part.box))]
    totals = list(itertools.accumulate(math.prod(extent(box)) for box in boxes))
    copy, element = divmod(_lot(part), totals[-1])
    sources = [tiling.holders[shard][copy % len(tiling.holders[shard])] for shard in shards]
    owner = sources[bisect.bisect(totals, element)].rank
    return Join(part, owner, tiling.dtype, [Move(source, box) for source, box in zip(sources, boxes, strict=True)])


def make_plan(catalog: Catalog, holdings: Sequence[Sequence[Holding]], rank: int) -> Plan:
    by_name: dict[str, list[tuple[Holder, Holding]]] = defaultdict(list)
    for other, own in enumerate(holdings):
        for number, holding in enumerate(own):
            if holding.encoded or holding.name in catalog.wanted:  # or it was for a model that has dropped out
                by_name[holding.name].append((Holder(other, number), holding))
    names_of: dict[Slice, tuple[str, ...]] = defaultdict(tuple)  # several where tensors are tied
    for name in sorted(by_name):
        for piece in catalog.wanted.get(name, ()):
            names_of[piece] += (name,)
    tensors: dict[tuple[str, ...], list[Slice]] = {(name,): [] for name in sorted(by_name.keys() - catalog.wanted)}
    for piece, names in names_of.items():
        tensors.setdefault(names, []).append(piece)

    converted = {name for name, held in by_name.items() if catalog.converts(name, getattr(torch, held[0][1].dtype))}
    plan, joins = Plan(catalog.covered_by(set(by_name), converted), converted), dict[Slice, Join]()
    for names, pieces in tensors.items():
        shards = sorted(shard for name in names for shard in by_name[name])
        if not pieces and any(holding.box != whole(holding.shape) for _, holding in shards):
            continue
        tiling = _Tiling(shards)
        is_buffer = shards[0][1].buffer or any(piece.role == "buffer" for piece in pieces)
        for box, holders in tiling.holders.items():
            if is_buffer:  # DDP, too, lets the first rank's buffers prevail
                tiling.holders[box] = holders[:1]
            elif len(holders) > 1:
                plan.copies.append(holders)
        encoded: dict[Box, list[Holder]] = defaultdict(list)
        for holder, holding in shards:
            if holding.encoded and holder in tiling.holders[holding.box]:
                encoded[holding.box].append(holder)
        for piece in pieces:
            own_parts = []
            for box, holders in encoded.items():
                own_parts += [p for p in parts_within(piece, box) if holders[_lot(p) % len(holders)].rank == rank]
            for part in () if whole(piece.shape) in encoded else _parts(piece, tiling):
                if len(within := tiling.shards_in(part.box)) > 1:
                    owner = joins.setdefault(part, _join(part, tiling, within)).owner
                elif within[0] in encoded:
                    continue
                else:
                    holders = tiling.holders[within[0]]
                    owner, shard = holders[_lot(part) % len(holders)]
                    if owner == rank and part not in plan.local[shard]:
                        plan.local[shard].append(part)
                own_parts += [part] * (owner == rank)
            if own_parts:
                plan.division[piece] = tuple(own_parts)
    for name in sorted(converted):
        _assign_scales(plan, catalog.scales_of(name), by_name[name], rank)
    plan.rounds = _in_rounds(list(joins.values()), rank)
    return plan


def _assign_scales(plan: Plan, pieces: list[Slice], shards: list[tuple[Holder, Holding]], rank: int) -> None:
    """Once the peaks are pooled, any rank that holds some of a weight knows all of its scales."""
    encoded = [holder for holder, holding in shards if holding.encoded]
    holders = encoded or [holder for holder, _ in shards]
    for piece in pieces:
        owner, shard = holders[_lot(piece) % len(holders)]
        if owner == rank:
            plan.division[piece] = (piece,)
            if not encoded:
                plan.local[shard].append(piece)


def _in_rounds(joins: list[Join], rank: int) -> list[list[Join]]:
    rounds: list[list[Join]] = []
    load: Counter[int] = Counter()
    for join in joins:
        ranks = {join.owner, *(move.source.rank for move in join.moves)}
        if not rounds or any(load[other] >= ROUND_BYTES for other in ranks):
            rounds.append([])
            load.clear()
        for move in join.moves:
            load.update(
                dict.fromkeys((join.owner, move.source.rank), math.prod(extent(move.box)) * join.dtype.itemsize)
            )
        if rank in ranks:
            rounds[-1].append(join)
    return rounds
