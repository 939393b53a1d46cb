"""A real DeepSpeed ZeRO-3 engine on gloo. Functions run on every rank, through `benchmarks.ranks`."""

import os
from unittest import mock

import torch
import torch.distributed as dist

from ckptsync.source import table
from tests.support.models import make_model
from tests.support.sharded import here


def build(kind):
    """Parameters of up to 300 values stay gathered, and the others do not."""
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank()), RANK=str(dist.get_rank()))
    os.environ.update(WORLD_SIZE=str(dist.get_world_size()))
    import deepspeed

    # DeepSpeed would compile its own collectives over shared memory, and does without if there are none.
    deepspeed.comm.torch.build_shm_op = lambda: None
    model = make_model(kind).train()
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 300, "reduce_bucket_size": 1 << 20},
    }
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    here.model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config, dist_init_required=False)


def train_step():
    tokens = torch.randint(500, (2, 16), generator=torch.Generator().manual_seed(dist.get_rank()))
    here.model.backward(here.model(tokens, labels=tokens).loss)
    here.model.step()


def publish():
    """Returns whether the source was read the quick way, and the share of the model's values that are gathered."""
    with mock.patch.object(table, "traced", wraps=table.traced) as slow_way:
        here.publisher.publish(here.model, timeout=240)
    parameters = list(here.model.parameters())
    return not slow_way.called, sum(p.numel() for p in parameters) / sum(p.ds_numel for p in parameters)


def gathered():
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(here.model.parameters())):
        return {name: tensor.clone() for name, tensor in here.model.module.state_dict().items()}


def match():
    here.publisher.match(here.model.module)
