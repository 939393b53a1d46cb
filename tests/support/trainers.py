"""Trainer ranks on gloo, and the shards that a source gives."""

import datetime

import torch
import torch.distributed as dist

from ckptsync.publish.catalog import Catalog
from ckptsync.publish.sources import shards, stream
from ckptsync.wire.slices import Needs, Slice, dtype_name, index, whole


def catalog_of(tensors, ignored=()):
    """For a worker that wants these tensors whole, and has no use for those `ignored`."""
    wanted = {name: t for name, t in tensors.items() if name not in ignored}
    slices = (Slice(name, tuple(t.shape), whole(t.shape), dtype_name(t.dtype)) for name, t in wanted.items())
    return Catalog([Needs(tuple(slices), ignored=tuple(ignored))])


def published(source, like, ignored=()):
    return [shard.merged() for shard in shards(stream(source), catalog_of(like, ignored))]


def assert_gives(source, expected):
    """Each shard has its box of the expected bits, and the ranks together cover every tensor."""
    covered = {name: torch.zeros(tensor.shape, dtype=torch.int32) for name, tensor in expected.items()}
    for shard in published(source, expected):
        full = expected[shard.name]
        assert (shard.shape, shard.tensor.dtype) == (full.shape, full.dtype), shard.name
        assert torch.equal(shard.tensor, full[index(shard.box)]), shard.name
        covered[shard.name][index(shard.box)] += 1
    for name, count in covered.items():
        assert count.max() <= 1, name
        if dist.is_initialized():
            dist.all_reduce(count)
        assert count.min() == count.max() > 0, name


def on_ranks(count, folder, *checks):
    """Runs the checks, one after another, on each rank of a new group."""
    torch.multiprocessing.start_processes(_rank, (count, folder / "store", checks), count, start_method="spawn")


def _rank(rank, count, store, checks):
    torch.set_num_threads(1)
    patience = datetime.timedelta(minutes=4)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=count, timeout=patience)
    for check in checks:
        check()
    dist.barrier()
    dist.destroy_process_group()
