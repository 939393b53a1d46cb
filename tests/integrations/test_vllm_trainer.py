"""ckptsync behind vLLM's own trainer-side interface."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from vllm.distributed.weight_transfer import (
    HTTPVLLMWeightSyncClient,
    ModuleSource,
    RayVLLMWeightSyncClient,
    WeightSource,
    WeightTransferTrainerFactory,
)

import ckptsync
from benchmarks.ports import free_port
from benchmarks.ranks import Ranks
from tests.support.engines import Server, Setup, assert_same, observe, served_logprobs
from tests.support.manual import blocks
from tests.support.models import make_model
from tests.support.modules import Served, assert_holds, holding, wait_until, weights
from tests.support.native_trainer import Exported, connect, send_from_every_rank

SETUP, PAGE = Setup("dense"), "frameworks.md#vllms-trainer-interface"
A, B = weights(1), weights(2)


@pytest.fixture
def address():
    return f"tcp://127.0.0.1:{free_port()}"


def test_the_pages_loop_gives_a_cold_start_at_each_step(zoo, address):
    seen = []
    with zoo.start(SETUP, "dummy") as llm, ckptsync.attach(llm, address):

        def data():
            for version in "BA":
                yield zoo.tensors(SETUP, version)
                seen.append((llm.get_weight_version(), observe(llm)))

        names = dict(rank=0, client=llm, model=make_model("dense"), data=data())
        exec(blocks(PAGE, "python", address)[0], names | dict(train_step=torch.nn.Module.load_state_dict))
    assert [label for label, _ in seen] == ["1", "2"]
    for (_, live), version in zip(seen, "BA", strict=True):
        assert_same(live, zoo.cold(SETUP, version))


def test_a_module_source_sends_buffers_too(address):
    with ckptsync.attach(module := Served(), address):
        engine = connect(address, ModuleSource(holding(A)))
        assert engine.send_weights("step 7").version == "step 7"
        engine.shutdown()
    assert_holds(module, A)


def test_a_store_is_refused_as_the_address_and_kept_beside_one(address, tmp_path):
    with pytest.raises(ckptsync.SyncError, match=r"cannot tell which engines follow it.* as store="):
        connect(store := f"file://{tmp_path}/run", Exported(A))
    with ckptsync.attach(Served(), address):
        engine = connect(address, Exported(A), store=store)
        engine.send_weights()
        engine.shutdown()
    with ckptsync.attach(late := Served(), store) as replica:
        wait_until(lambda: replica.version == 1)
    assert_holds(late, A)


def test_any_other_source_is_read_anew_each_time_and_refused_if_it_is_bad(address):
    with ckptsync.attach(module := Served(), address):
        engine = connect(address, source := Exported(A))
        for source.state in (A, B):
            engine.send_weights()
            assert_holds(module, source.state)
        source.state = A | {"gain": A["gain"] * torch.nan}
        with pytest.raises(ckptsync.SyncError, match=r"gain has 256 NaN.*still serve 2"):
            engine.send_weights()
        engine.shutdown()
    assert_holds(module, B)


def test_it_waits_for_an_engine_for_each_actor_of_a_ray_client_and_frees_the_address(address):
    client = RayVLLMWeightSyncClient(["one actor", "another"])
    with ckptsync.attach(Served(), address):
        with pytest.raises(TimeoutError, match="of 2 replica"):
            connect(address, Exported(A), client, timeout=0.5)
        with ckptsync.attach(Served(), address):
            engine = connect(address, Exported(A), client)
            assert engine.send_weights().replicas == 2
        engine._timeout = 0.5
        with pytest.raises(TimeoutError, match="1 of 2 replica"):
            engine.send_weights()
        engine.shutdown()


def test_outside_torch_distributed_other_ranks_only_go_through_their_source(address):
    with ckptsync.Publisher(address):  # as rank 0 would
        engine = connect(address, source := Exported(A), rank=1)
        engine.send_weights()
        engine.shutdown()
    assert source.passes == 1


def test_what_it_cannot_send_is_refused_at_the_start(address):
    class OnlyLocal(Exported):
        iter_full = WeightSource.iter_full

    with pytest.raises(ckptsync.SyncError, match="OnlyLocal has no iter_full"):
        connect(address, OnlyLocal(A))
    with pytest.raises(ckptsync.SyncError, match=r"such as ModuleSource\(model\), not NoneType"):
        connect(address, None)
    with pytest.raises(ckptsync.SyncError, match="the `address` that the engines dial"):
        WeightTransferTrainerFactory.trainer_init(
            SimpleNamespace(backend="ckptsync", rank=0), client=None, source=Exported(A)
        )


@pytest.mark.long
def test_a_trainer_that_imports_nothing_of_ours_chooses_it_by_name(address):
    code = f"""
rank = 0
{blocks(PAGE, "python", address)[1]}
import torch
from vllm.distributed.weight_transfer import ModuleSource, WeightTransferTrainerFactory

torch.nn.init.constant_((model := torch.nn.Linear(2, 2, bias=False)).weight, 7)
WeightTransferTrainerFactory.trainer_init(info, client=None, source=ModuleSource(model)).send_weights()
"""
    with ckptsync.attach(module := torch.nn.Linear(2, 2, bias=False), address):
        subprocess.run([sys.executable, "-c", code], check=True, timeout=300)
    assert module.weight.tolist() == [[7, 7], [7, 7]]


@pytest.mark.long
def test_ranks_send_their_shards_or_the_tensors_that_they_own(address):
    with Ranks(2) as ranks, ckptsync.attach(module := Served(), address):
        for state, owners in [(A, None), (B, {"up.weight": (1,), "down.weight": (1, 0)}), (A, {})]:
            assert ranks.run(send_from_every_rank, address, state, owners) == [1, 1]
            assert_holds(module, state)


@pytest.mark.long
def test_inside_the_trainers_own_pause_it_syncs_and_leaves_the_server_paused(zoo, address, tmp_path):
    model, env = make_model("dense"), {"VLLM_SERVER_DEV_MODE": "1"}
    with Server.ckptsync(zoo.bf16(SETUP, "A"), address, tmp_path / "log", env=env) as server:
        client = HTTPVLLMWeightSyncClient(str(server.http.base_url))
        engine = connect(address, ModuleSource(model), client, timeout=300)
        for mode, version in [("abort", "B"), ("keep", "A"), ("wait", "B")]:
            server.complete().raise_for_status()  # fills the prefix cache, which these pauses leave alone
            model.load_state_dict(zoo.tensors(SETUP, version))
            server.http.post("/pause", params=dict(mode=mode, clear_cache=False)).raise_for_status()
            engine.send_weights()
            assert server.http.get("/is_paused").json()["is_paused"]
            server.http.post("/resume").raise_for_status()
            assert served_logprobs(server.complete()) == zoo.cold(SETUP, version).logprobs
        engine.shutdown()
