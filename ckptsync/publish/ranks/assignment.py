"""Which rank sends which tile. Every rank works this out alike, from what all of them hold.

A tile has its edges on blocks, so one rank can quantize it alone. Where shards cut a block, that band of blocks is
a tile of its own, and its owner is given the rows or columns that it lacks.
"""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import xxhash

from ckptsync.formats.base import Box
from ckptsync.publish.ranks.tiling import Holder, Holding, Tiling
from ckptsync.source.fit import Fit
from ckptsync.weights.boxes import cut
from ckptsync.weights.slice import Slice, extent, overlap, whole

ROUND_BYTES = 16 << 20  # about the most that a rank sends or receives in one exchange


class Move(NamedTuple):
    """A box that goes from its holder to the owner of a join."""

    source: Holder
    box: Box


class Join(NamedTuple):
    """A part that its owner puts together from several shards."""

    part: Slice
    owner: int
    dtype: torch.dtype
    moves: list[Move]

    def nbytes(self, move: Move) -> int:
        return math.prod(extent(move.box)) * self.dtype.itemsize


@dataclass
class Assignment:
    """Which tiles one rank sends, and how it comes by their values."""

    names: set[str]  # that any rank holds, or makes of what it holds
    pooled: set[str] = field(default_factory=set)  # weights whose statistics the ranks must pool
    tiles: list[Slice] = field(default_factory=list)  # that this rank sends
    local: dict[int, list[Slice]] = field(default_factory=lambda: defaultdict(list))  # parts within each own shard
    rounds: list[list[Join]] = field(default_factory=list)  # every rank has as many, with the joins that concern it
    copies: list[list[Holder]] = field(default_factory=list)  # shards that must be equal


def _parts(piece: Slice, tiling: Tiling, dim: int = 0) -> Iterator[Slice]:
    """Cuts a tile at the edges of the shards that it touches, or on both sides of a block that an edge cuts."""
    shards = tiling.shards_in(piece.box)
    if len(shards) == 1 or dim == len(piece.shape):
        yield from _flat(piece)
        return
    (start, stop), unit = piece.box[dim], piece.units[dim]
    edges = {edge for box in shards for edge in box[dim] if start < edge < stop}
    cuts = {at for edge in edges for at in (edge // unit * unit, min(-(-edge // unit) * unit, stop))}
    for span in itertools.pairwise(sorted({start, stop, *cuts})):
        yield from _parts(piece.narrowed((*piece.box[:dim], span, *piece.box[dim + 1 :])), tiling, dim + 1)


def _flat(piece: Slice) -> Iterator[Slice]:
    """The slice in as few pieces as the kernels can take."""
    return cut(piece, piece.units, piece.nbytes, piece.nbytes)


def core_of(box: Box, shape: tuple[int, ...], pieces: Sequence[Slice]) -> Box | None:
    """The most of `box` that has its edges on blocks."""
    units = map(math.lcm, *(piece.units for piece in pieces if piece.shape == shape))
    core = tuple(
        (-(-start // unit) * unit, stop if stop == size else stop // unit * unit)
        for (start, stop), size, unit in zip(box, shape, units, strict=True)
    )
    return overlap(core, box)


def parts_within(piece: Slice, box: Box) -> list[Slice]:
    """What a rank makes of a holding that it encodes before there is an assignment."""
    shared = overlap(piece.box, box)
    return [] if shared is None else list(_flat(piece.narrowed(shared)))


def _lot(part: Slice, is_quantized: bool = False) -> int:
    """Spreads tiles over the ranks that could send them, the same way at every step.

    A weight that comes quantized stays with its scales, so that they can be checked together.
    """
    key = part.format.weight if part.format and is_quantized else f"{part.name}{part.box}"
    return xxhash.xxh3_64_intdigest(key.encode(errors="replace"))


def _join(part: Slice, tiling: Tiling, shards: list[Box]) -> Join:
    """Plans a part's join. Its owner is drawn in proportion to what it holds of it, so shares stay even."""
    boxes = list(filter(None, (overlap(shard, part.box) for shard in shards)))
    totals = list(itertools.accumulate(math.prod(extent(box)) for box in boxes))
    copy, element = divmod(_lot(part), totals[-1])
    sources = [tiling.holders[shard][copy % len(tiling.holders[shard])] for shard in shards]
    owner = sources[bisect.bisect(totals, element)].rank
    return Join(part, owner, tiling.dtype, [Move(source, box) for source, box in zip(sources, boxes, strict=True)])


def assign(fit: Fit, holdings: Sequence[Sequence[Holding]], rank: int) -> Assignment:
    """One rank's part, given the holdings of each. It refuses shards that do not make up their tensor."""
    catalog = fit.catalog
    by_name: dict[str, list[tuple[Holder, Holding]]] = defaultdict(list)
    for other, own in enumerate(holdings):
        for number, holding in enumerate(own):
            if holding.encoded or holding.name in catalog.wanted:  # or it was for a model that has dropped out
                by_name[holding.name].append((Holder(other, number), holding))
    converted = {name for name, held in by_name.items() if catalog.converts(name, getattr(torch, held[0][1].dtype))}
    pooled = {name for name in converted if catalog.from_statistics(name)}
    assignment, joins = Assignment(catalog.covered_by(set(by_name), converted), pooled), dict[Slice, Join]()
    for names, pieces in _tiles_by_names(fit, by_name.keys()).items():
        shards = sorted(shard for name in names for shard in by_name[name])
        if pieces or all(holding.box == whole(holding.shape) for _, holding in shards):
            _assign_tensor(assignment, joins, pieces, shards, rank, is_quantized=converted.isdisjoint(names))
    for name in sorted(pooled):
        made = [tile for other in catalog.from_statistics(name) for tile in fit.tiles(other) if tile.format]
        _assign_scales(assignment, made, by_name[name], rank)
    assignment.rounds = _in_rounds(list(joins.values()), rank)
    return assignment


def _tiles_by_names(fit: Fit, held: Set[str]) -> dict[tuple[str, ...], list[Slice]]:
    """The tiles of the held tensors, by the names that they come under: several where tensors are tied."""
    names_of: dict[Slice, tuple[str, ...]] = defaultdict(tuple)
    for name in sorted(held):
        for piece in fit.tiles(name):
            names_of[piece] += (name,)
    tiles: dict[tuple[str, ...], list[Slice]] = {(name,): [] for name in sorted(held - fit.catalog.wanted.keys())}
    for piece, names in names_of.items():
        tiles.setdefault(names, []).append(piece)
    return tiles


def _assign_tensor(
    assignment: Assignment,
    joins: dict[Slice, Join],
    pieces: list[Slice],
    shards: list[tuple[Holder, Holding]],
    rank: int,
    is_quantized: bool,
) -> None:
    """Adds what `rank` does for one tensor to its assignment, and the joins of all ranks to `joins`."""
    tiling = Tiling(shards)
    is_buffer = shards[0][1].buffer or any(piece.role == "buffer" for piece in pieces)
    for box, holders in tiling.holders.items():
        if is_buffer:  # DDP, too, lets the first rank's buffers prevail
            tiling.holders[box] = holders[:1]
        elif len(holders) > 1:
            assignment.copies.append(holders)
    encoded: dict[Box, list[Holder]] = defaultdict(list)
    for holder, holding in shards:
        if holding.encoded and holder in tiling.holders[holding.box]:
            encoded[holding.box].append(holder)

    def drawn(holders: list[Holder], part: Slice) -> Holder:
        return holders[_lot(part, is_quantized) % len(holders)]

    for piece in pieces:
        for box, holders in encoded.items():
            assignment.tiles += [part for part in parts_within(piece, box) if drawn(holders, part).rank == rank]
        if whole(piece.shape) in encoded:
            continue
        for part in _parts(piece, tiling):
            within = tiling.shards_in(part.box)
            if len(within) > 1:
                owner = joins.setdefault(part, _join(part, tiling, within)).owner
            elif within[0] in encoded:
                continue
            else:
                owner, shard = drawn(tiling.holders[within[0]], part)
                if owner == rank and part not in assignment.local[shard]:
                    assignment.local[shard].append(part)
            if owner == rank:
                assignment.tiles.append(part)


def _assign_scales(
    assignment: Assignment, pieces: list[Slice], shards: list[tuple[Holder, Holding]], rank: int
) -> None:
    """Draws a sender for each scale of a weight. Once the statistics are pooled, any of its holders knows them."""
    encoded = [holder for holder, holding in shards if holding.encoded]
    holders = encoded or [holder for holder, _ in shards]
    for piece in pieces:
        owner, shard = holders[_lot(piece) % len(holders)]
        if owner == rank:
            assignment.tiles.append(piece)
            if not encoded:
                assignment.local[shard].append(piece)


def _in_rounds(joins: list[Join], rank: int) -> list[list[Join]]:
    """Divides all joins into rounds of about `ROUND_BYTES` a rank, and keeps those that concern this one."""
    rounds: list[list[Join]] = []
    load: Counter[int] = Counter()
    for join in joins:
        ranks = {join.owner, *(move.source.rank for move in join.moves)}
        if not rounds or any(load[other] >= ROUND_BYTES for other in ranks):
            rounds.append([])
            load.clear()
        for move in join.moves:
            for other in {join.owner, move.source.rank}:
                load[other] += join.nbytes(move)
        if rank in ranks:
            rounds[-1].append(join)
    return rounds
