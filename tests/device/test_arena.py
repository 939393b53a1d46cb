import pytest
import torch

import ckptsync
from ckptsync.device.arena import BYTES_PER_CHANGE, Arena, capacity
from tests.support.fake_cuda import fake_cuda

GIB = 1 << 30


@pytest.mark.parametrize(
    ("model_bytes", "budget"),
    [(0, None), (10**6, None), (10**9, None), (10**10, None), (10**12, None), (10**9, 40_000)],
)
def test_it_is_as_large_as_a_full_patch_or_the_budget(model_bytes, budget, monkeypatch):
    monkeypatch.setenv("CKPTSYNC_DEVICE_BYTES", str(budget or ""))
    arena, wanted = Arena(torch.device("cpu"), model_bytes), BYTES_PER_CHANGE * capacity(model_bytes)
    assert arena.nbytes <= (budget or GIB)
    assert abs(arena.nbytes - min(wanted, budget or GIB)) <= arena.slot_bytes
    assert arena.slot(0)[0].untyped_storage().nbytes() == arena.nbytes


def test_a_budget_too_small_for_two_pieces_is_refused(monkeypatch):
    monkeypatch.setenv("CKPTSYNC_DEVICE_BYTES", "4096")
    with pytest.raises(ckptsync.SyncError, match="must be at least 32768, not 4096"):
        Arena(torch.device("cpu"), GIB)


def test_a_full_device_is_named_with_the_cure():
    def full(*args, **options):
        raise torch.OutOfMemoryError

    with fake_cuda(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "empty", full)
        with pytest.raises(ckptsync.SyncError, match=r"cuda:1 lacks the \d+ bytes .* lower CKPTSYNC_DEVICE_BYTES"):
            Arena(torch.device("cuda", 1), GIB)
