"""verl's own manager and rollout worker, as Ray actors, on the manual's settings. test_verl.py runs this."""

import asyncio
import secrets

import pytest
import ray
import torch
from omegaconf import OmegaConf
from verl.checkpoint_engine import CheckpointEngineManager, CheckpointEngineRegistry
from verl.single_controller.ray import RayClassWithInitArgs, RayWorkerGroup
from verl.workers.config import CheckpointEngineConfig, RolloutConfig

import ckptsync
from benchmarks.ray_cluster import ray_cluster
from tests.support.manual import blocks
from tests.support.verl_workers import Rollout, Trainer, described

BACKEND, ROUNDING = (block.strip().removeprefix("+") for block in blocks("frameworks.md#verl", "text"))


def config_of(*settings, **engine_kwargs):
    fields = OmegaConf.to_container(OmegaConf.from_dotlist(list(settings)).actor_rollout_ref.rollout.checkpoint_engine)
    fields.setdefault("engine_kwargs", {}).setdefault("ckptsync", {}).update(engine_kwargs)
    return CheckpointEngineConfig(**fields)


class Server:
    """A rollout replica with no requests and no kv cache."""

    def __init__(self, worker):
        self.workers = [worker]

    async def abort_all_requests(self, **options):
        pass

    release_kv_cache = resume_kv_cache = resume_generation = abort_all_requests


class Job:
    def __init__(self, folder):
        trainer, rollout = ray.remote(Trainer), ray.remote(Rollout)
        self.trainers = [trainer.remote(rank, 2, folder / "trainer") for rank in range(2)]
        config = RolloutConfig(name="vllm", checkpoint_engine=config_of(BACKEND))
        self.servers = [Server(rollout.remote(folder / f"rollout{number}", config)) for number in range(2)]
        self.group = RayWorkerGroup(worker_handles=self.trainers, ray_cls_with_init=RayClassWithInitArgs(trainer))

    def configure(self, config):
        """Starts the trainer anew. The rollout workers stay, with whatever they hold."""
        ray.get([trainer.configure.remote(config) for trainer in self.trainers])
        self.manager = CheckpointEngineManager(config, self.group, list(self.servers))

    def step(self, changes=None):
        return ray.get([trainer.step.remote(changes) for trainer in self.trainers])[0]

    def outcomes(self):
        return ray.get([server.workers[0].outcome.remote() for server in self.manager.replicas], timeout=120)

    def sync(self, expected):
        """Returns the bytes on the wire, in copies of the model."""
        metrics = self.manager.update_weights(global_steps=0)
        assert self.outcomes() == [(described(expected.items()), None)] * len(self.manager.replicas)
        copies = metrics["ckptsync/wire_bytes"] / sum(tensor.nbytes for tensor in expected.values())
        print(f"{copies:.4f} copies, {metrics}")
        return copies


def rounded(state):
    return state | {name: state[name].bfloat16() for name in ("up.weight", "down.weight")}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with ray_cluster(cpus=4) as cluster, cluster.joined():
        yield Job(tmp_path_factory.mktemp("stores"))


def test_with_one_setting_every_worker_gets_exactly_what_the_trainer_gave(job):
    job.configure(config_of(BACKEND))
    for _ in range(2):
        job.sync(state := job.step())
    assert job.sync(state) < 0.01


def test_rounded_weights_travel_as_deltas_while_workers_come_and_go(job):
    job.configure(config_of(BACKEND, ROUNDING))
    job.manager.remove_replicas(job.servers[1:])
    assert job.sync(rounded(job.step())) > 1
    job.manager.add_replicas(job.servers[1:])
    assert job.sync(rounded(job.step())) < 1.1  # far less if the newcomer has first caught up with the last version
    assert job.sync(rounded(job.step())) < 0.1
    job.manager.remove_replicas(job.servers[:1])
    assert job.sync(rounded(job.step())) < 0.05
    job.manager.add_replicas(job.servers[:1])
    job.sync(rounded(job.step()))


def test_over_tcp_a_bad_update_reaches_no_engine_and_the_next_one_works(job):
    job.configure(config_of(BACKEND, address="tcp://127.0.0.1:0"))
    job.sync(job.step())
    for changes, message in [
        ({"up.bias": torch.full((1024,), torch.nan)}, "up.bias has 1,?024 NaN"),
        ({"up.bias": torch.zeros(1024, dtype=torch.bfloat16)}, "up.bias is bfloat16 .* but was float32"),
        ({"up.bias": None}, "up.bias is missing"),
    ]:
        job.step(changes)
        with pytest.raises(ckptsync.SyncError, match=message):
            job.manager.update_weights(global_steps=0)
        for loaded, error in job.outcomes():
            assert loaded == []
            assert "The trainer's update failed. up.bias" in error
    job.sync(job.step())


def pair(**settings):
    """A trainer's engine and a rollout worker's in this process, ready for an update."""
    engines = [CheckpointEngineRegistry.new("ckptsync", 0, is_master=lead, **settings) for lead in (True, False)]
    topology = engines[0].build_topology(1, 1, [engine.prepare() for engine in engines])
    for engine, arguments in zip(engines, topology, strict=True):
        engine.init_process_group(**{name: values[0] for name, values in arguments.items()})
    return engines


def test_a_worker_without_a_trainer_gives_up(job, monkeypatch):
    monkeypatch.setattr("ckptsync.integrations.verl.GRACE_S", 0)
    _, worker = pair(address="tcp://127.0.0.1:0", timeout=0.5)
    with pytest.raises(TimeoutError, match="No weights came from"):
        asyncio.run(anext(worker.receive_weights()))


def test_a_worker_with_another_token_gets_nothing_and_the_trainer_gives_up(job, monkeypatch):
    monkeypatch.setenv("CKPTSYNC_TOKEN", secrets.token_hex())
    trainer, worker = pair(address="tcp://127.0.0.1:0", timeout=3)
    monkeypatch.setenv("CKPTSYNC_TOKEN", secrets.token_hex())

    async def update():
        sending = asyncio.to_thread(asyncio.run, trainer.send_weights([("weight", torch.ones(4))]))
        return await asyncio.gather(sending, anext(worker.receive_weights()), return_exceptions=True)

    sent, received = asyncio.run(update())
    assert isinstance(sent, TimeoutError)
    assert "The trainer's update failed. 0 of 1 replica(s) connected" in str(received)


def test_a_store_is_refused(tmp_path):
    with pytest.raises(ckptsync.SyncError, match=r"cannot use the store file://.* Give a tcp:// address"):
        CheckpointEngineRegistry.new("ckptsync", 0, is_master=True, address=f"file://{tmp_path}/run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("setting", [dict(group_name="x"), dict(rollout_dtype="int8"), dict(timeout="soon")], ids=str)
def test_a_bad_setting_is_refused_by_name(setting):
    with pytest.raises(ckptsync.SyncError, match=next(iter(setting))):
        CheckpointEngineRegistry.new("ckptsync", 0, **setting)
