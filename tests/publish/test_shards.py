"""`ckptsync.Shard` in one process. test_ranks.py has it on four."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ckptsync
from ckptsync import Shard
from ckptsync.weights.slice import index
from tests.support.home_made import part
from tests.support.modules import FP8, Served, as_bytes, assert_holds, holding, nudged, weights
from tests.support.sharded import flat_share
from tests.support.trainers import Rereader, fused_experts

A, B = weights(1), weights(2)
UP = B["up.weight"]
FORMS = pytest.mark.parametrize("form", [dict, lambda state: iter(state.items())], ids=["dict", "iterator"])


@pytest.fixture(scope="module")
def rig():
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(module := Served(), publisher.address):
        yield publisher, module


@pytest.fixture
def publisher():
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher:
        yield publisher


def in_thirds(state):
    return {name: [flat_share(tensor, rank, 3) for rank in (2, 0, 1)] for name, tensor in state.items()}


def rows(*spans, tensor=UP):
    return [part(tensor, 0, *span) for span in spans]


@given(st.lists(st.integers(1, 4), max_size=4), st.integers(0, 70), st.integers(0, 70))
def test_a_flat_range_gives_views_of_its_values_and_none_of_its_padding(shape, offset, count):
    full, flat = torch.arange(math.prod(shape)).view(shape), torch.arange(offset, offset + count)
    views = Shard(flat, shape, offset).views("w")
    for box, view in views:
        assert torch.equal(view, full[index(box)])
        assert view.untyped_storage().data_ptr() == flat.untyped_storage().data_ptr()
    assert [value for _, view in views for value in view.flatten().tolist()] == flat[flat < full.numel()].tolist()
    assert len(views) <= max(2 * len(shape) - 1, 1)


@FORMS
def test_one_process_may_give_a_tensor_in_several_shards(rig, form):
    publisher, module = rig
    for state in (A, nudged(A)):
        report = publisher.publish(form(in_thirds(state)))
        assert_holds(module, state)
    assert report.encoding == "delta"
    publisher.publish(form(B | {"up.weight": rows((130, 300), (7, 7), (0, 130))}))
    assert_holds(module, B)


def test_pairs_may_repeat_a_name_and_an_iterator_may_reuse_its_buffer(rig):
    def through_one_buffer():
        buffer = torch.empty(100, 256)
        for start in (0, 100, 200):
            yield "up.weight", Shard(buffer.copy_(UP[start : start + 100]), shape=UP.shape, offset=(start, 0))

    publisher, module = rig
    for source in (through_one_buffer(), [("up.weight", shard) for shard in rows((0, 1), (1, 300))]):
        publisher.publish(A)
        publisher.publish(source, partial=True)
        assert_holds(module, A | {"up.weight": UP})


MISTAKES = {
    "gap": (rows((0, 100), (120, 300)), r"only part of up.weight: none has \[100:120, 0:256\]. Check the offset"),
    "overlap": (rows((0, 200), (100, 300)), r"up.weight has shards that overlap: \[0:200, 0:256\] on rank 0 and"),
    "overlap as large as the gap": (rows((0, 200), (100, 200)), "up.weight has shards that overlap"),
    "twice": (rows((0, 150), (0, 150), (150, 300)), "up.weight has two Shards with the same part"),
    "whole and part": (rows((0, 300), (0, 10)), "up.weight.* Check the offset"),
    "nothing": ([Shard(UP[:0], UP.shape, (0, 0))], "missing up.weight|no values of up.weight"),
    "only padding": ([Shard(UP[0], UP.shape, UP.numel())], "missing up.weight|no values of up.weight"),
    "dtypes": (rows((0, 9)) + rows((9, 300), tensor=UP.half()), "up.weight comes as both float32 .* one dtype"),
    "shapes": (
        [*rows((0, 9)), Shard(UP[9:], (301, 256), (9, 0))],
        r"up.weight has shape \[301, 256\].* whole tensor's",
    ),
    "local shape": (Shard(UP[:9], (9, 256), (0, 0)), r"up.weight has shape \[9, 256\]"),
    "past the end": (Shard(UP, UP.shape, (1, 0)), r"up.weight has a Shard .* offset \[1, 0\] .* reaches outside"),
    "negative": (Shard(UP[:9], UP.shape, (-9, 0)), "up.weight has a Shard .* reaches outside"),
    "short offset": (Shard(UP, UP.shape, (0,)), "up.weight has a Shard .* an offset for each dimension"),
    "not flat": (Shard(UP, UP.shape, 0), "up.weight has a Shard .* Flatten the shard"),
    "flat and negative": (Shard(UP[0], UP.shape, -1), "up.weight has a Shard .* from 0 up"),
    "quantized": (rows((0, 128), (128, 300), tensor=UP.to(FP8)), "up.weight is sharded and quantized already"),
    "meta": (Shard(UP.to("meta"), UP.shape, (0, 0)), "up.weight is a meta tensor"),
    "NaN": (rows((0, 200)) + rows((200, 300), tensor=UP * torch.nan), "up.weight has .*NaN"),
}


@FORMS
@pytest.mark.parametrize("mistake", MISTAKES)
def test_shards_that_do_not_make_up_their_tensor_are_refused_even_in_a_partial_update(rig, form, mistake):
    (publisher, module), (shards, message) = rig, MISTAKES[mistake]
    publisher.publish(A)
    for rest, partial in [(B, False), ({}, True), ({}, True)]:  # the last may be read the quick way
        with pytest.raises(ckptsync.SyncError, match=message):
            publisher.publish(form(rest | {"up.weight": shards}), partial=partial)
    assert_holds(module, A)


def test_a_shard_and_a_plain_tensor_cannot_share_a_name(rig):
    pairs = [("up.weight", UP), ("up.weight", part(UP, 0, 0, 9))]
    for source in (pairs, pairs[::-1]):
        with pytest.raises(ckptsync.SyncError, match=r"up\.weight comes twice"):
            rig[0].publish(source, partial=True)


def test_a_shard_takes_whole_numbers_of_any_kind_and_nothing_else():
    shard = Shard(UP, np.array([300, 256]), torch.tensor([0, 0]))
    assert (shard.shape, shard.offset, Shard(UP[0], [256], np.int64(3)).offset) == ((300, 256), (0, 0), 3)
    for arguments in [(UP, (300, 256), (0.5, 0)), (UP, 300, 0), (UP, UP.shape, None), (UP.numpy(), UP.shape, 0)]:
        with pytest.raises(ckptsync.SyncError, match="A Shard's"):
            Shard(*arguments)


@FORMS
@pytest.mark.parametrize("transposed", [False, True])
def test_a_stack_of_experts_may_be_in_shards_but_none_may_be_left_out(publisher, form, transposed):
    fused, served = fused_experts(8, 6, transposed)
    module = holding({name: torch.zeros_like(tensor) for name, tensor in served.items()})
    with ckptsync.attach(module, publisher.address):
        publisher.publish(form(in_thirds(fused)))
        assert as_bytes(module.state_dict()) == as_bytes(served)
        some = {name: part(stack, 0, 0, 3) for name, stack in fused.items()}
        with pytest.raises(ckptsync.SyncError, match=r"no values of mlp.experts.3.down_proj.weight, "):
            publisher.publish(form(some), partial=True)


@FORMS
def test_shards_of_tied_weights_must_agree(publisher, form):
    module = nn.ModuleDict({"embed": nn.Embedding(10, 4), "head": nn.Linear(4, 10, bias=False)})
    module.head.weight, table = module.embed.weight, torch.randn(10, 4)
    shards = rows((0, 3), (3, 10), tensor=table)
    with ckptsync.attach(module, publisher.address):
        publisher.publish(form({"embed.weight": shards, "head.weight": shards}))
        with pytest.raises(ckptsync.SyncError, match="ties the two"):
            publisher.publish(form({"embed.weight": shards, "head.weight": rows((0, 3), (3, 10), tensor=table + 1)}))
    assert torch.equal(module.head.weight, table)


def test_a_second_reading_of_shards_is_quick_and_notices_changes():
    rereader, local = Rereader({"w": torch.ones(4, 4), "v": torch.ones(4, 4)}), torch.ones(2, 4)
    first = rereader.read({"w": Shard(local, (4, 4), (0, 0))}, quick=False)
    assert rereader.read({"w": Shard(local + 1, [4, 4], [0, 0])}, quick=True).outline is first.outline
    assert rereader.read({"w": Shard(local, (4, 4), (2, 0))}, quick=False)[0].box == ((2, 4), (0, 4))
    rereader.read({"w": local}, quick=False)
    for lengths in [(1, 2), (2, 1)]:
        for quick in (False, True):
            shards = [Shard(torch.ones(5), (4, 4), at) for at in (1, 6, 14)]
            rereader.read({"w": shards[: lengths[0]], "v": shards[lengths[0] :]}, quick)
    source = {"w": Shard(local, (4, 4), (0, 0)), "v": Shard(local, (4, 4), (0, 0))}
    rereader.read(source, quick=False)
    local.data = torch.zeros(2, 4)  # as after offloading
    assert rereader.read(source, quick=True)[1].tensor.sum() == 0
    local.untyped_storage().resize_(0)
    with pytest.raises(ckptsync.SyncError, match="it was freed"):
        rereader.read(source)
