"""verl's workers without their GPU engines. Nothing here imports the backend: verl must find it by name."""

import asyncio
import os
from collections import OrderedDict

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from verl.checkpoint_engine import CheckpointEngineRegistry, CheckpointEngineWorker
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.utils.distributed import initialize_global_process_group_ray

from tests.support.modules import as_bytes


def _enter_group(rank, size, store):
    """A file is the store, since torch's own would listen on every interface."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), DIST_INIT_METHOD=f"file://{store}")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")


def _new_engine(config, **options):
    bucket_size, settings = config.update_weights_bucket_megabytes << 20, config.engine_kwargs.get(config.backend, {})
    return CheckpointEngineRegistry.new(config.backend, bucket_size=bucket_size, **options, **settings)


def described(pairs):
    return [(name, tensor.dtype, tensor.shape, as_bytes({name: tensor})[name]) for name, tensor in pairs]


class Trainer(Worker):
    """Calls its checkpoint engine as verl's `ActorRolloutRefWorker` does, with a generator that gathers."""

    def __init__(self, rank, size, store):
        _enter_group(rank, size, store)
        super().__init__()
        initialize_global_process_group_ray(timeout_second=120, backend="cpu:gloo")
        torch.manual_seed(0)
        layers = {"up": torch.nn.Linear(256, 1024), "gate": torch.nn.Linear(256, 4), "down": torch.nn.Linear(1024, 256)}
        self.model = fully_shard(torch.nn.Sequential(OrderedDict(layers)), mesh=init_device_mesh("cpu", (size,)))
        self.changes = {}

    def configure(self, config):
        self.checkpoint_engine = _new_engine(config, is_master=dist.get_rank() == 0)

    def step(self, changes=None):
        """Returns the weights after it. `changes` replace some on their way out, and None leaves one out."""
        self.changes = changes or {}
        for parameter in self.model.parameters():
            (shard := parameter.detach().to_local()).add_(2.5e-7 * torch.randn(shard.shape))
        return dict(self._exported())

    def _exported(self):
        for name, parameter in self.model.state_dict().items():
            if (tensor := self.changes.get(name, parameter.full_tensor())) is not None:
                yield name, tensor

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps=None, mode="auto"):
        return await self.checkpoint_engine.send_weights(self._exported(), global_steps=global_steps) or {}

    @register(dispatch_mode=Dispatch.DP_COMPUTE, blocking=False)
    def execute_checkpoint_engine(self, method, *args, **kwargs):
        return getattr(self.checkpoint_engine, method)(*args, **kwargs)


class Recorder:
    """Stands where verl's adapter would load the weights into vLLM."""

    def __init__(self):
        self.loaded, self.error, self.ended = [], None, asyncio.Event()

    async def update_weights(self, weights, global_steps, wire_format):
        assert wire_format == "named_tensors"
        try:
            async for pair in weights:
                self.loaded.append(pair)
        except Exception as error:
            self.error = str(error)
            raise
        finally:
            self.ended.set()


class Rollout(CheckpointEngineWorker):
    def __init__(self, store, config):
        _enter_group(0, 1, store)
        super().__init__(config, None, Recorder())

    def configure(self, config):
        self.checkpoint_engine = _new_engine(config)

    async def outcome(self):
        """Of the next update to end: what it loaded, and its error."""
        await (recorder := self.server_adapter).ended.wait()
        self.server_adapter = Recorder()
        return described(recorder.loaded), recorder.error
