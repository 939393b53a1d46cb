"""A trainer that is written for vLLM's own weight transfer."""

import functools

import torch.distributed as dist
from torch import nn
from vllm.distributed.weight_transfer import ModuleSource, ParamMeta, WeightSource, WeightTransferTrainerFactory

from ckptsync.integrations.vllm import CkptsyncTrainerInitInfo
from tests.support import sharded
from tests.support.modules import holding


class Exported(WeightSource):
    """Yields whole tensors on each of their owners, as an exporter does."""

    def __init__(self, state, owners=None, rank=0):
        self.state, self.owners, self.rank, self.passes = state, owners or {}, rank, 0

    @functools.cached_property
    def metadata(self):
        return [ParamMeta(name, t.dtype, t.shape, owners=self.owners.get(name)) for name, t in self.state.items()]

    def iter_full(self):
        for name in self.owned_names(self.rank):
            yield name, self.state[name]
        self.passes += 1


def connect(address, source, client=None, rank=0, **options):
    info = CkptsyncTrainerInitInfo(address, rank=rank, **{"timeout": 60} | options)
    return WeightTransferTrainerFactory.trainer_init(info, client=client, source=source)


def send_from_every_rank(address, state, owners):
    """Without `owners`, from a module whose matrices are DTensors."""
    rank = dist.get_rank()
    if owners is None:
        module, shards = holding(state), sharded.held(state, "rows")
        module.up.weight, module.down.weight = (nn.Parameter(shards[f"{name}.weight"]) for name in ("up", "down"))
    engine = connect(address, ModuleSource(module) if owners is None else Exported(state, owners, rank), rank=rank)
    try:
        return engine.send_weights().replicas
    finally:
        engine.shutdown()
