"""The trainer's mirror gives back earlier versions exactly, or says that it cannot."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ckptsync.source.jobs import JOB, RAW, Job
from ckptsync.source.passes import Pass
from ckptsync.weights import mirror as mirrors
from ckptsync.weights.boxes import cut, is_flat, matrix_of
from ckptsync.weights.mirror import Mirror, ReadOutcome
from ckptsync.weights.slice import Slice, index, whole

SIZE, TILES = 1 << 15, np.arange(4)


def empty():
    mirror = Mirror()
    mirror.add([Slice(f"w{n}", (SIZE,), ((0, SIZE),), "uint8") for n in TILES])
    return mirror


def write(mirror, serial, data, in_use, keeps_old_bytes=True):
    version = mirror.begin(serial, in_use)
    jobs = np.array([Job(data[n].ctypes.data, SIZE, 1, RAW, RAW, n) for n in TILES], JOB)
    Pass(mirror, version, None, lambda: None, 0.25, keeps_old_bytes).run(jobs)
    version.done.set_result(None)
    return version


def read(mirror, version):
    out = np.empty(len(TILES) * SIZE, np.uint8)
    return mirror.read(version, TILES, out), out.reshape(-1, SIZE)


def stepped(data, share, rng):
    return data + (rng.random(data.shape) < share) * rng.integers(1, 256, data.shape, np.uint8)


@given(shares=st.lists(st.sampled_from([0, 0.001, 0.03, 1]), max_size=12), seed=st.integers(0, 2**32))
def test_a_version_that_is_in_use_comes_back_and_no_other_comes_back_wrong(shares, seed):
    rng, mirror, data, versions = np.random.default_rng(seed), empty(), np.zeros((4, SIZE), np.uint8), []
    fetched = rng.integers(len(shares) + 1)
    for serial, share in enumerate((1, *shares)):
        data = stepped(data, share, rng)
        versions.append((data, write(mirror, serial, data, {fetched, serial - 1})))
    for serial, (expected, version) in enumerate(versions):
        reading, found = read(mirror, version)
        assert reading is ReadOutcome.DONE or serial not in (fetched, len(shares) - 1, len(shares))
        assert reading is ReadOutcome.LOST or np.array_equal(found, expected)
    assert mirror.valid[TILES].all()


@pytest.mark.parametrize(("share", "keeps_old_bytes", "most"), [(0.02, True, 0.2), (1, True, 1), (1, False, 0.5)])
def test_the_log_stays_within_its_bound(monkeypatch, share, keeps_old_bytes, most):
    monkeypatch.setattr("ckptsync.source.passes.LOG_BYTES", 0)
    monkeypatch.setattr("ckptsync.source.passes.BATCH_BYTES", SIZE)
    monkeypatch.setattr(mirrors, "LOG_BYTES", 0)
    rng, mirror, data = np.random.default_rng(0), empty(), np.zeros((4, SIZE), np.uint8)
    for serial in range(30):
        write(mirror, serial, data := stepped(data, share, rng), {serial - 1}, keeps_old_bytes)
        assert sum(version.nbytes for version in mirror.log) <= most * data.size


def test_a_damaged_byte_is_not_given_out_and_the_next_version_repairs_it():
    mirror, data = empty(), np.ones((4, SIZE), np.uint8)
    version = write(mirror, 1, data, ())
    mirror.values(2)[77] ^= 4
    assert read(mirror, version)[0] is ReadOutcome.DAMAGED
    reading, found = read(mirror, write(mirror, 2, data, {1}))
    assert (reading, np.array_equal(found, data)) == (ReadOutcome.DONE, True)


def test_a_reader_waits_for_a_tile_that_is_being_written():
    mirror = empty()
    version = write(mirror, 1, np.ones((4, SIZE), np.uint8), ())
    mirror.open(mirror.begin(2, {1}), TILES[:1])
    mirror.values(0)[5] = 9
    assert read(mirror, version)[0] is ReadOutcome.BUSY


@given(data=st.data(), shape=st.lists(st.integers(1, 6), max_size=4).map(tuple), usual=st.integers(1, 300))
def test_any_box_is_cut_into_matrices_that_cover_it_once(data, shape, usual):
    spans = (st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True) for size in shape)
    box = tuple(tuple(sorted(data.draw(span))) for span in spans)
    count, expected = torch.zeros(shape), torch.zeros(shape)
    expected[index(box)] = 1
    for tile in cut(Slice("w", shape, box, "int16"), (1,) * len(shape), usual, 2 * usual):
        assert is_flat(tile)
        assert tile.nbytes <= 2 * usual
        tile.part_of(count, whole(shape)).view(matrix_of(tile)).add_(1)
    assert torch.equal(count, expected)
