"""Any tiling of a tensor over ranks, against any tiling of it over workers."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ckptsync
from ckptsync.publish.catalog import Catalog
from ckptsync.publish.entry import RELEASED, Entry
from ckptsync.publish.history import MAX_STEPS, STEPS_SHARE, History
from ckptsync.publish.ranks.plan import Holding, make_plan
from ckptsync.quant.scheme import Scheme
from ckptsync.wire.digests import digest
from ckptsync.wire.parts import Parts, left_out
from ckptsync.wire.slices import Needs, Slice, index, overlap

SHAPE, SCHEME = (3, 50, 37), Scheme((8, 4))


def boxes(cuts):
    return list(itertools.product(*(itertools.pairwise([0, *sorted(c), n]) for c, n in zip(cuts, SHAPE, strict=True))))


def tilings(units):
    cuts = (st.sets(st.sampled_from(range(u, n, u)), max_size=2) for u, n in zip(units, SHAPE, strict=True))
    return st.tuples(*cuts).map(boxes)


def holding(box, dtype="float32"):
    return Holding("w", SHAPE, box, dtype, False, False)


def needs_of(slices):
    return Needs(tuple(Slice("w", SHAPE, box, "float8_e4m3fn", SCHEME) for box in slices))


@given(shards=tilings((1, 1, 1)), slices=tilings((1, 8, 4)), copies=st.integers(1, 2))
def test_every_value_has_one_sender_who_holds_it_or_is_given_it(shards, slices, copies):
    needs, holdings = needs_of(slices), [[holding(box)] for box in shards * copies]
    plans = [make_plan(Catalog([needs]), holdings, rank) for rank in range(len(holdings))]
    sent, read = torch.zeros(SHAPE), torch.zeros(SHAPE)
    for rank, plan in enumerate(plans):
        for part in itertools.chain(*plan.division.values()):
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


def test_each_rank_ends_up_with_its_share_even_where_every_block_is_cut():
    shape, scheme, size = (8 * 65, 128), Scheme(), 8
    needs = Needs(tuple(Slice(f"w{n}", shape, ((0, 520), (0, 128)), "float8_e4m3fn", scheme) for n in range(400)))
    rows = [((65 * rank, 65 * rank + 65), (0, 128)) for rank in range(size)]
    holdings = [[Holding(piece.name, shape, box, "float32", False, False) for piece in needs.slices] for box in rows]
    for rank in range(size):
        division = make_plan(Catalog([needs]), holdings, rank).division
        assert 0.85 < sum(part.nbytes for parts in division.values() for part in parts) / (400 * 65 * 128) < 1.15


@pytest.mark.parametrize(
    ("rows", "dtype", "message"),
    [((30, 50), "float32", "only part"), ((10, 50), "float32", "overlap"), ((20, 50), "float16", "as both")],
)
def test_shards_that_do_not_tile_are_refused(rows, dtype, message):
    holdings = [[holding(((0, 3), (0, 20), (0, 37)))], [holding(((0, 3), rows, (0, 37)), dtype)]]
    with pytest.raises(ckptsync.SyncError, match=message):
        make_plan(Catalog([needs_of(boxes([(), (), ()]))]), holdings, 0)


@given(parts=tilings((1, 8, 4)))
def test_the_positions_of_parts_cover_their_slice_once(parts):
    needs = needs_of(boxes([(), (), ()]))
    share, [piece] = Parts(needs, [(0, box) for box in parts]), needs.slices
    real = [
        np.r_[: part.value_bytes, part.scale_span] + at for part, at in zip(share.slices, share.offsets, strict=False)
    ]
    positions, hit = share.locate(np.concatenate(real))
    assert np.array_equal(np.sort(positions), np.r_[: piece.value_bytes, piece.scale_span])
    assert (hit, left_out(needs, [share])) == (list(range(len(parts))), [])


def test_parts_that_do_not_fit_a_worker_are_refused():
    needs = needs_of(boxes([(), (24,), ()]))
    for listing in ([(2, None)], [(-1, None)], [(0, ((0, 3), (0, 32), (0, 37)))], [(0, ((0, 3), (0, 7), (0, 37)))]):
        with pytest.raises(ckptsync.SyncError, match="no place for"):
            Parts(needs, listing)
    corner = Parts(needs, [(0, ((0, 1), (0, 8), (0, 4)))])
    with pytest.raises(ckptsync.SyncError, match="padding"):
        corner.locate(np.array([corner.offsets[-1] - 1]))
    with pytest.raises(ckptsync.SyncError, match="offer 32 bytes"):
        left_out(needs, [corner])


@given(shares=st.lists(st.sampled_from([0, 0.001, 0.03, 1]), max_size=12), seed=st.integers(0, 2**32))
def test_an_earlier_version_comes_back_exactly_or_not_at_all_and_within_the_budget(shares, seed):
    rng, history, size = np.random.default_rng(seed), History(), 1 << 17
    part, data, versions = Slice("w", (size,), ((0, size),), "uint8"), np.zeros(size, np.uint8), []
    for share in (1, *shares):
        data = data + (rng.random(size) < share) * rng.integers(1, 256, size, np.uint8)
        versions.append((data.copy(), history.keep(part, Entry(data, digest(data)))))
    latest = versions[-1][1]
    assert sum(step.changes[0].nbytes + step.changes[1].nbytes for step in latest.steps) <= STEPS_SHARE * size
    for age, (expected, entry) in enumerate(reversed(versions)):
        restored = history.restored(part, entry)
        assert entry is latest or entry.data is RELEASED
        assert restored is None or np.array_equal(restored.data, expected)
        assert restored or age > MAX_STEPS or sum(shares[len(shares) - age :]) > 0.065
