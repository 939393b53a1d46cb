import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

import ckptsync
from ckptsync.quant.scheme import Scheme
from ckptsync.wire import delta, limits
from ckptsync.wire.messages import MAGIC, Begin, WorkerHello, pack, unpack
from ckptsync.wire.slices import Needs, Slice


@given(words=st.integers(1, 3000), density=st.floats(0, 1), origin=st.integers(0, 2**40), seed=st.integers(0, 2**32))
def test_a_patch_turns_the_old_bytes_into_the_new(words, density, origin, seed):
    rng = np.random.default_rng(seed)
    old = rng.integers(256, size=8 * words, dtype=np.uint8)
    new = np.where(rng.random(len(old)) < density, rng.integers(256, size=len(old), dtype=np.uint8), old)
    new[-1] = ~old[-1]
    changes = delta.find_changes(old, new, origin, limit=len(old))
    positions, differences = delta.decode(delta.encode(changes), changes[0][0], len(changes[0]), origin + len(old))
    assert len(positions) == (old != new).sum()
    old[positions - origin] += differences
    assert np.array_equal(old, new)


def test_the_search_gives_up_past_its_limit():
    assert delta.find_changes(np.zeros(800, np.uint8), np.ones(800, np.uint8), 0, limit=200) is None


def patch(*positions):
    return delta.encode((np.array(positions), np.ones(len(positions), np.uint8)))


@pytest.mark.parametrize(
    ("frames", "first", "count"),
    [
        (patch(0, 100), 0, 2),
        (patch(5, 5), 5, 2),
        (patch(0, 1), 100, 2),
        (patch(0, 1), 0, 3),
        (patch(0, 1)[:4], 0, 2),
        ([b"not zstd"] * 5, 0, 2),
        ([zstandard.compress(bytes(limits.CHANGES.most + 1))] * 5, 0, limits.CHANGES.most + 1),
    ],
    ids=["past the end", "repeated", "starts outside", "miscounted", "plane missing", "garbage", "too large"],
)
def test_a_patch_that_does_not_fit_is_refused(frames, first, count):
    with pytest.raises(ckptsync.SyncError, match="patch"):
        delta.decode(frames, first, count, size=100)


def test_a_hello_survives_the_wire():
    needs = Needs((Slice("w", (300, 256), ((128, 300), (0, 256)), "float8_e4m3fn", Scheme()),), {"tied": "w"}, ("x",))
    hello = WorkerHello("replica", 1, needs)
    assert unpack([pack(hello)]) == (hello, [])
    assert needs.slices[0].scale_box == ((1, 3), (0, 2))


def test_protocol_3_keeps_its_bytes():
    assert pack(Begin(7, 3, ("ab",))) == b"CKS\x03\x94\xa5Begin\x07\x03\x91\xa2ab"


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (b"GET /", "does not speak"),
        (MAGIC + b"\x63", "protocol 99 and this side 3"),
        (MAGIC + b"\x03\xc1", "malformed"),
    ],
)
def test_a_foreign_message_is_refused_with_its_cause(head, message):
    with pytest.raises(ckptsync.SyncError, match=message):
        unpack([head])


def test_a_slice_cannot_cut_a_block():
    with pytest.raises(ValueError, match="cuts a block"):
        Slice("w", (384, 256), ((0, 192), (0, 256)), "float8_e4m3fn", Scheme())
