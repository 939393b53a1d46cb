"""Trainer ranks on gloo, and the shards that a source gives."""

import copy
import datetime
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from ckptsync.source import table
from ckptsync.source.catalog import Catalog
from ckptsync.source.fit import Fit
from ckptsync.source.read import fitted, read, shards, stream
from ckptsync.source.shard import ServedShard
from ckptsync.source.table import Reader
from ckptsync.weights.layout import Layout
from ckptsync.weights.slice import Slice, dtype_name, index, whole


def catalog_of(tensors, ignored=()):
    """For a worker that wants these tensors whole, and has no use for those `ignored`."""
    wanted = {name: t for name, t in tensors.items() if name not in ignored}
    slices = (Slice(name, tuple(t.shape), whole(t.shape), dtype_name(t.dtype)) for name, t in wanted.items())
    return Catalog([Layout(tuple(slices), ignored=tuple(ignored))])


def published(source, like, ignored=()):
    return [shard.merged() for shard in shards(stream(source), catalog_of(like, ignored))]


class Rereader:
    """Reads sources with one `Reader`, and holds each table to what a first reading gives."""

    def __init__(self, *models):
        self.replicas = [list(catalog_of(model).layouts.values()) for model in models]
        self.catalog, self.reader = Catalog(layout for workers in self.replicas for layout in workers), Reader()

    def read(self, source, quick=None, ignore=(), kv_scales=()):
        self.fit, fresh = (Fit(self.catalog, self.catalog.crews(self.replicas)) for _ in range(2))
        with mock.patch.object(table, "traced", wraps=table.traced) as slow_way:
            got = self.reader.read(stream(source, ignore)._replace(kv_scales=kv_scales), self.fit)
        assert quick in (None, not slow_way.called)
        expected = list(fitted(read(stream(source, ignore)._replace(kv_scales=kv_scales), self.catalog), True, fresh))
        assert list(map(_described, got)) == list(map(_described, expected))
        assert got.addresses.tolist() == [shard.tensor.data_ptr() for shard in expected]
        assert (self.fit.models, self.fit.unfit) == (fresh.models, fresh.unfit)
        return got


def _described(shard):
    tensor = shard.tensor
    form = type(tensor), tensor.data_ptr(), tensor.stride(), tensor.dtype, tensor.requires_grad, tensor.is_neg()
    return shard._replace(tensor=form, merge=bool(shard.merge)), shard.merged().tensor.tolist()


def assert_gives(source, expected):
    """Each shard has its box of the expected bits, and the ranks together cover every tensor."""
    covered = {name: torch.zeros(tensor.shape, dtype=torch.int32) for name, tensor in expected.items()}
    for shard in map(ServedShard.merged, shards(stream(source), catalog_of(expected))):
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
    torch.multiprocessing.start_processes(_fork_ranks, (count, folder / "store", checks), start_method="spawn")


def _fork_ranks(_, count, store, checks):
    """From a fresh process that has imported the checks, so that the ranks need not each do so."""
    torch.multiprocessing.start_processes(_rank, (count, store, checks), count, start_method="fork")


def _rank(rank, count, store, checks):
    torch.set_num_threads(1)
    patience = datetime.timedelta(minutes=4)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=count, timeout=patience)
    for check in checks:
        check()
    dist.barrier()
    dist.destroy_process_group()


def saved(model, folder):
    """The checkpoint that transformers writes."""
    model.save_pretrained(folder)
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def with_lora(model, upcast=True, **config):
    """A peft model whose adapters have been trained away from zero."""
    import peft

    config = peft.LoraConfig(**dict(r=8, lora_alpha=11) | config)
    return trained(peft.get_peft_model(model, config, autocast_adapter_dtype=upcast))


def trained(model):
    generator = torch.Generator().manual_seed(1)
    for name, parameter in model.named_parameters():
        if "lora_" in name or "modules_to_save" in name:
            parameter.data.copy_(0.1 * torch.randn(parameter.shape, generator=generator))
    return model


def merged(model):
    return copy.deepcopy(model).merge_and_unload()


def fused_experts(hidden, width, transposed=False, count=4):
    """A layer's experts as a trainer stacks them, and as a checkpoint has them."""
    generator = torch.Generator().manual_seed(0)
    gate, up = torch.randn(2, count, width, hidden, generator=generator)
    down = torch.randn(count, hidden, width, generator=generator)
    parts = {"gate_proj": gate, "up_proj": up, "down_proj": down}
    served = {f"mlp.experts.{i}.{part}.weight": stack[i] for part, stack in parts.items() for i in range(count)}
    fused = {"mlp.experts.gate_up_proj": torch.cat([gate, up], 1), "mlp.experts.down_proj": down}
    return {name: (stack.mT if transposed else stack).contiguous().clone() for name, stack in fused.items()}, served
