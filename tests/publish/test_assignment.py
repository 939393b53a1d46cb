"""Any tiling of a tensor over ranks, against any tiling of it over workers."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ckptsync
from ckptsync.formats.block_fp8 import BlockFp8
from ckptsync.formats.scheme import Scheme
from ckptsync.publish.ranks.assignment import assign
from ckptsync.publish.ranks.tiling import Holding
from ckptsync.replica.mirror import Mirror
from ckptsync.source.catalog import Catalog
from ckptsync.source.fit import Fit
from ckptsync.weights.layout import Layout
from ckptsync.weights.parts import Parts, combined
from ckptsync.weights.slice import Slice, index, overlap

SHAPE, SCHEME = (3, 50, 37), Scheme((8, 4))


def boxes(cuts):
    return list(itertools.product(*(itertools.pairwise([0, *sorted(c), n]) for c, n in zip(cuts, SHAPE, strict=True))))


def tilings(units):
    cuts = (st.sets(st.sampled_from(range(u, n, u)), max_size=2) for u, n in zip(units, SHAPE, strict=True))
    return st.tuples(*cuts).map(boxes)


def ranges(cuts):
    """As ZeRO-3 divides a tensor."""
    spans = itertools.pairwise([0, *sorted(cuts), math.prod(SHAPE)])
    return [
        box for start, stop in spans for box, _ in ckptsync.Shard(torch.empty(stop - start), SHAPE, start).views("w")
    ]


def holding(box, dtype="float32"):
    return Holding("w", SHAPE, box, dtype, False, False)


def stored(name, shape, box, scheme):
    return Slice(name, shape, box, "float8_e4m3fn", short_format=BlockFp8.of(name, scheme)).stored


def needs_of(slices):
    return Layout(tuple(own for box in slices for own in stored("w", SHAPE, box, SCHEME)))


@given(
    shards=tilings((1, 1, 1)) | st.sets(st.integers(1, 5549), max_size=2).map(ranges),
    slices=tilings((1, 8, 4)),
    copies=st.integers(1, 2),
)
def test_every_value_has_one_sender_who_holds_it_or_is_given_it(shards, slices, copies):
    layout, holdings = needs_of(slices), [[holding(box)] for box in shards * copies]
    plans = [assign(Fit(Catalog([layout])), holdings, rank) for rank in range(len(holdings))]
    sent, read = torch.zeros(SHAPE), torch.zeros(SHAPE)
    for rank, plan in enumerate(plans):
        for part in plan.tiles:
            sent[index(part.box)] += 1
        sources = [(rank, part.box) for part in plan.local.get(0, ())]
        for number, joins in enumerate(plan.rounds):
            for join in joins:
                assert all(join in plans[move.source.rank].rounds[number] for move in join.moves)
                sources += [(move.source.rank, move.box) for move in join.moves if join.owner == rank]
        for source, box in sources:
            assert overlap(box, holdings[source][0].box) == box
            read[index(box)] += 1
    assert (sent == 1).all()
    assert (read == 1).all()


def test_a_shard_that_ends_within_a_row_cuts_only_that_rows_blocks():
    holdings = [[holding(box)] for box in ranges({20 * 37 + 10})]
    plans = [assign(Fit(Catalog([needs_of(boxes([(), (), ()]))])), holdings, rank) for rank in range(len(holdings))]
    assert {tile.box[:2] for plan in plans for tile in plan.tiles if tile.extent[2] < 37} == {((0, 1), (16, 24))}


def test_each_rank_ends_up_with_its_share_even_where_every_block_is_cut():
    shape, scheme, size = (8 * 65, 128), Scheme(), 8
    layout = Layout(tuple(own for n in range(400) for own in stored(f"w{n}", shape, ((0, 520), (0, 128)), scheme)))
    rows = [((65 * rank, 65 * rank + 65), (0, 128)) for rank in range(size)]
    holdings = [
        [Holding(piece.name, shape, box, "float32", False, False) for piece in layout.slices[::2]] for box in rows
    ]
    for rank in range(size):
        tiles = assign(Fit(Catalog([layout])), holdings, rank).tiles
        assert 0.85 < sum(part.nbytes for part in tiles) / (400 * 65 * 128) < 1.15


@pytest.mark.parametrize(
    ("rows", "dtype", "message"),
    [((30, 50), "float32", "only part"), ((10, 50), "float32", "overlap"), ((20, 50), "float16", "as both")],
)
def test_shards_that_do_not_tile_are_refused(rows, dtype, message):
    holdings = [[holding(((0, 3), (0, 20), (0, 37)))], [holding(((0, 3), rows, (0, 37)), dtype)]]
    with pytest.raises(ckptsync.SyncError, match=message):
        assign(Fit(Catalog([needs_of(boxes([(), (), ()]))])), holdings, 0)


@pytest.mark.parametrize(
    "entry",
    [
        (4, None, False),
        (-1, None, False),
        (0, ((0, 1), (0, 32), (0, 37)), False),
        (0, ((0, 2), (0, 8), (0, 4)), False),
        (0, ((0, 1), (0, 7), (0, 37)), True),
        (1, ((0, 1), (0, 1), (0, 1)), True),
    ],
    ids=["no such slice", "negative", "outside", "no matrix", "unquantized across a block", "unquantized scales"],
)
def test_a_part_that_does_not_fit_a_worker_is_refused(entry):
    with pytest.raises(ckptsync.SyncError, match="no place for"):
        Parts(needs_of(boxes([(), (24,), ()])), [entry])


def test_parts_that_leave_a_gap_in_a_slice_are_refused():
    mirror = Mirror(needs_of(boxes([(), (24,), ()])))
    mirror.trust()
    corner = Parts(mirror.layout, [(0, ((0, 1), (0, 8), (0, 4)), False)])
    mirror.verify(corner, combined(np.frombuffer(mirror.held(corner), np.uint64)), np.empty(0, np.int64))
    with pytest.raises(ckptsync.SyncError, match="offer 32 bytes"):
        mirror.finish([corner])
