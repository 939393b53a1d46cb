"""TRL's real trainers against a real server."""

import contextlib
import importlib
import json
import re
import sys
import threading

import pytest
from transformers import AutoModelForCausalLM

import ckptsync
from benchmarks.ports import free_port
from benchmarks.ranks import Ranks
from tests.conftest import ROOT
from tests.support import served_oracle
from tests.support.engines import Server
from tests.support.manual import ADDRESS, blocks
from tests.support.models import make_model, tensors_of
from tests.support.served_oracle import assert_equals_a_cold_start, observe_server
from tests.support.stored import exported

long = pytest.mark.long
KEY = "the-api-key"


def steps(seen):
    """Of the trainer, and of the weights that wrote its rollouts."""
    return [(step, int(version.partition("-")[0])) for step, version in seen]


@pytest.fixture(scope="module")
def trainers():
    return importlib.import_module("tests.support.trl_trainers")


@pytest.fixture(scope="module")
def model(trainers, tmp_path_factory):
    return trainers.save_with_tokenizer(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def api_key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)


@contextlib.contextmanager
def serving(model, folder, *flags, address=None):
    """It does not wait for the server, which the first trainer has to do."""
    address = address or f"tcp://127.0.0.1:{free_port()}"
    with Server.ckptsync(model, address, folder / "log", *flags, env={"VLLM_API_KEY": KEY}) as server:
        server.address, server.url = address, str(server.http.base_url)
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    flags = blocks("frameworks.md#trl", "sh")[0].partition(ADDRESS)[2].split()
    with serving(model, tmp_path_factory.mktemp("s"), *flags, "--load-format=dummy", *served_oracle.FLAGS) as server:
        yield server


@pytest.fixture
def make(trainers, model, server, tmp_path):
    def make(publisher=server.address, **settings):
        return trainers.make(model, tmp_path, server.url, publisher, **settings)

    return make


@pytest.fixture
def assert_serves(server, tmp_path):
    def assert_serves(model):
        served = observe_server(server.http)
        assert_equals_a_cold_start(served, model, tmp_path, logprobs_mode="processed_logprobs")

    return assert_serves


@long
def test_the_documented_lines_leave_the_last_step_on_the_server(trainers, model, server, assert_serves, tmp_path):
    [code] = [block for block in blocks("frameworks.md#trl", "python", server.address) if "publisher=" in block]
    code = code.replace("http://127.0.0.1:8000", server.url)
    settings = trainers.SETTINGS | dict(output_dir=str(tmp_path))
    exec(code, names := dict(model=model, reward=trainers.reward, dataset=trainers.DATASET, settings=settings))
    trainer = names["trainer"]
    assert "/server_info" not in server.http.get("/openapi.json").json()["paths"]
    assert [row["sync/wire_bytes"] > 10_000 for row in trainer.state.log_history[:-1]] == [True] * 3
    assert trainer.last_sync.version.startswith("3-")
    assert_serves(trainer.model)
    ckptsync.Publisher(server.address).close()  # the address is free


@long
@pytest.mark.parametrize("kind", ["rloo", "distillation", "experimental"])
def test_every_trainer_rolls_out_from_each_new_version(trainers, make, assert_serves, kind):
    trainer = make(kind=kind)
    seen = trainers.watch(trainer)
    trainer.train()
    assert steps(seen) == [(0, 0), (1, 1), (2, 2)]
    assert [row["sync/wire_bytes"] > 10_000 for row in trainer.state.log_history[1:-1]] == [True] * 2
    assert_serves(trainer.model)


@long
def test_match_narrows_the_gap_in_logprobs_and_ends_with_the_training(make):
    gaps = {}
    for match in (False, True):
        trainer = make(match=match, max_steps=2)
        trainer.train()
        gaps[match] = sum(row["sampling/sampling_logp_difference/mean"] for row in trainer.state.log_history[:-1])
        assert "forward" not in vars(trainer.model.model.layers[0].mlp.up_proj)
    assert gaps[True] < gaps[False] / 2


@long
def test_a_store_beside_the_address_keeps_every_step(make, tmp_path):
    trainer = make(store=f"file://{tmp_path}/run", max_steps=1)
    trainer.evaluate()
    first = trainer.last_sync.version
    trainer.train()
    for version in (first, trainer.last_sync.version):
        stored = tensors_of(exported(f"file://{tmp_path}/run", tmp_path / version, version))
        expected, _ = ckptsync.quantize(trainer.model.state_dict()[name := "model.layers.0.mlp.up_proj.weight"])
        assert stored[name].float().equal(expected.float()) == (version != first)


@long
def test_lora_with_accumulation_and_evaluation_syncs_once_a_step(trainers, model, make, assert_serves):
    trainer = make(lora=True, gradient_accumulation_steps=2, steps_per_generation=1, eval_strategy="steps", max_steps=2)
    seen = trainers.watch(trainer)
    trainer.train()
    assert steps(seen) == [(0, 0)] * 2 + [(1, 1)] * 4 + [(2, 2)] * 2
    assert len(set(seen)) == 3

    base = AutoModelForCausalLM.from_pretrained(model).model.layers[0].mlp.up_proj.weight
    layer = trainer.model.get_decoder().layers[0].mlp.up_proj
    assert layer.base_layer.weight.equal(base.float())
    merged = trainer.model.merge_and_unload()
    assert not layer.base_layer.weight.bfloat16().equal(base)
    assert_serves(merged)


@long
def test_through_a_store_each_rollout_is_asked_for_once_and_is_on_policy(trainers, model, tmp_path, caplog):
    flags = [*blocks("frameworks.md#trl", "sh")[0].partition(ADDRESS)[2].split(), *served_oracle.FLAGS]
    with serving(model, tmp_path, *flags, address=f"file://{tmp_path}/run") as server:
        trainer = trainers.make(model, tmp_path, server.url, None, store=server.address)
        seen = trainers.watch(trainer)
        trainer.train()
        assert trainer.last_sync.replicas == 1
        served = observe_server(server.http)
    assert steps(seen) == [(0, 0), (1, 1), (2, 2)]
    assert "Asking again" not in caplog.text
    assert_equals_a_cold_start(served, trainer.model, tmp_path, logprobs_mode="processed_logprobs")


@long
def test_a_resumed_run_rolls_out_from_its_checkpoint(trainers, server, make, tmp_path):
    make(max_steps=1, save_strategy="steps", save_steps=1).train()
    checkpoint = observe_server(server.http).contents

    trainer, held = make(max_steps=2), []
    trainer.evaluate()
    assert observe_server(server.http).contents != checkpoint
    seen = trainers.watch(trainer)
    hooks = trainer.vllm_generation.vllm_client.session.hooks["response"]
    hooks.append(lambda response, **_: held.append(observe_server(server.http).contents))
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert steps(seen) == [(1, 1)]
    assert held == [checkpoint]


@long
def test_evaluation_sees_weights_that_changed_without_a_step(server, make):
    with ckptsync.Publisher(server.address) as publisher:
        trainer = make(publisher)
        trainer.evaluate()
        before = observe_server(server.http).contents[0]
        trainer.model.model.norm.weight.data *= 2
        trainer.evaluate()
        after = observe_server(server.http).contents[0]
        assert {name for name, _ in before.items() ^ after.items()} == {"model.norm.weight"}
        assert publisher.publish(trainer.model, version=1).replicas == 1  # it is still open


@long
def test_another_runs_weights_at_the_same_step_are_never_trained_on(make):
    make().evaluate()
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher:
        trainer = make(publisher, vllm_server_timeout=1, vllm_importance_sampling_correction=False)
        with pytest.raises(TimeoutError, match=f"0 of 1 replica.s. connected to {publisher.address}"):
            trainer.train()
        with ckptsync.attach(make_model("dense"), publisher.address):
            publisher.wait_for(1)
            with pytest.raises(ckptsync.SyncError, match=f"sampled from version '0-.* --from {publisher.address}"):
                trainer.train()
    assert trainer.state.global_step == 0


@long
def test_a_server_that_lags_is_asked_again_until_it_has_caught_up(trainers, server, make, caplog):
    with ckptsync.Publisher(server.address) as publisher:
        trainer = make(publisher)
        trainer.evaluate()
        publisher.publish(trainer.model, version="old")
        seen, version, answered = trainers.watch(trainer), trainer.last_sync.version, threading.Event()

        def catch_up(response, **_):
            if not answered.is_set():
                answered.set()
                publisher.publish(trainer.model, version=version)

        client = trainer.vllm_generation.vllm_client
        client.session.hooks["response"].append(catch_up)
        assert len(client.generate([[5, 6]], n=2)["completion_ids"]) == 2
    assert seen == [(0, "old"), (0, version)]
    assert "sampled from version 'old'" in caplog.text


@long
def test_a_finished_run_survives_a_last_sync_that_fails(make, caplog):
    from transformers import TrainerCallback

    class Spoil(TrainerCallback):
        def on_train_end(self, args, state, control, model, **_):
            model.model.layers[0].mlp.up_proj.weight.data[0, 0] = float("nan")

    trainer = make(max_steps=1)
    trainer.add_callback(Spoil())
    assert trainer.train().global_step == 1
    assert re.search("lacks its final weights.*up_proj.*NaN.*still serve '0-", caplog.text)


@long
def test_a_wrong_api_key_is_named_but_not_shown(make, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "another-key")
    with pytest.raises(ckptsync.SyncError, match="Set VLLM_API_KEY") as error:
        make()
    assert "another-key" not in str(error.value)


@long
def test_a_server_without_sampling_masks_gets_trls_warning_or_refusal(make, caplog):
    make(top_k=20, max_steps=1).train()
    assert "--return-sampling-mask" in caplog.text
    assert "--logprobs-mode" not in caplog.text
    with pytest.raises(ckptsync.SyncError, match="Structured outputs need sampling masks"):
        make(top_k=20, vllm_structured_outputs_regex="w1.*").train()


@long
def test_two_ddp_ranks_publish_together(trainers, model, server, assert_serves, tmp_path):
    with Ranks(2) as ranks:
        first, second = ranks.run(trainers.train_as_a_rank, model, tmp_path, server.url, server.address)
    assert first[:2] == second[:2]
    assert first[0] == "DistributedDataParallel"
    assert steps(first[2]) == [(0, 0), (1, 1), (2, 2)]
    assert_serves(AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.fixture
def make_async(model, server, tmp_path, monkeypatch):
    from tests.support import trl_async

    monkeypatch.setattr("trl.trainer.async_grpo_trainer._flash_attn", trl_async.kernel)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda device: "none")  # for its metric of utilization
    return lambda publisher=server.address, **own: trl_async.make(model, tmp_path, server.url, publisher, **own)


@long
def test_asynchronous_rollouts_are_never_older_than_trl_takes_them_for(make_async, assert_serves, tmp_path):
    trainer = make_async(
        max_steps=7, weight_sync_steps=2, temperature=0.9, token_budget=None, max_completion_length=200
    )
    trainer.train()
    rows = [line.split() for line in (tmp_path / "versions").read_text().splitlines()]
    served = [(int(asked_at), int(version.partition("-")[0])) for asked_at, *versions in rows for version in versions]
    assert all(version >= asked_at for asked_at, version in served)
    assert len({version for _, version in served}) > 2
    assert trainer.last_sync.version.startswith("5-")  # before the first step, after 2, 4 and 6, and at the end
    assert any(row.get("sync/wire_bytes", 0) > 10_000 for row in trainer.state.log_history)
    assert_serves(trainer.model)


@long
def test_the_asynchronous_trainer_never_trains_on_another_runs_weights(make, make_async):
    make().evaluate()
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(make_model("dense"), publisher.address):
        trainer = make_async(publisher, vllm_server_timeout=3)
        with pytest.raises(RuntimeError, match="Rollout worker child has failed") as error:
            trainer.train()
    assert re.search(f"sampled from version '0-.* --from {publisher.address}", str(error.value.__cause__))
    assert trainer.state.global_step == 0


@long
def test_the_asynchronous_trainer_refuses_top_k_without_sampling_masks(make_async):
    with pytest.raises(ckptsync.SyncError, match="--return-sampling-mask"):
        make_async(top_k=20).train()


@long
def test_sampling_masks_reach_the_trainer_with_their_versions(trainers, model, tmp_path, caplog):
    flags = ["--return-sampling-mask", "--enable-scale-out", "--logprobs-mode", "processed_logprobs"]
    with serving(model, tmp_path, *flags) as server:
        trainer = trainers.make(model, tmp_path, server.url, server.address, top_k=20, max_steps=2)
        seen = trainers.watch(trainer)
        trainer.train()
    assert steps(seen) == [(0, 0), (1, 1)]
    assert trainer._buffered_inputs[0]["sampling_mask"].shape[-1] >= 20
    assert "--return-sampling-mask" not in caplog.text


@long
def test_raw_logprobs_get_a_warning_only_where_they_differ(trainers, model, tmp_path, caplog):
    with serving(model, tmp_path) as server:
        for temperature in (1.0, 0.7):
            trainers.make(model, tmp_path, server.url, server.address, temperature=temperature).evaluate()
            assert ("--logprobs-mode processed_logprobs" in caplog.text) == (temperature != 1)


@long
def test_the_example_rolls_out_from_each_new_version_and_ends_equal_to_a_cold_start(tmp_path, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY")
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", ["trl_grpo.py", "--steps", "3", "--seed", "1", "--out", str(tmp_path)])
    example, served = importlib.import_module("trl_grpo"), []
    fp8_server = example.fp8_server

    @contextlib.contextmanager
    def witnessed(*args):
        with fp8_server(*args, flags=served_oracle.FLAGS) as client:
            yield client
            served.append(observe_server(client))

    monkeypatch.setattr(example, "fp8_server", witnessed)
    trained = example.main().model
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [(row["step"], row["rollout_version"]) for row in rows] == [(0, 0), (1, 1), (2, 2)]
    assert all(row["wire_bytes"] > 10_000 for row in rows[1:])
    assert all(0 < row["logprob_gap"] < 0.3 for row in rows)
    assert_equals_a_cold_start(served[0], trained, tmp_path, max_model_len=256)


@pytest.fixture
def make_alone(trainers, model, tmp_path):
    """With no server."""

    def make_alone(model=model, publisher="tcp://127.0.0.1:0", **settings):
        url = f"http://127.0.0.1:{free_port()}"
        return trainers.make(model, tmp_path, url, publisher, vllm_server_timeout=0, **settings)

    return make_alone


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(publisher=None), "A server needs an address"),
        (dict(format="bf16"), "are for colocate mode"),
        (dict(vllm_mode="colocate", format="fp4"), "format must be one of"),
        (dict(vllm_mode="colocate", engine_args="--enforce-eager"), "engine_args must be a dict"),
        (dict(match="yes"), "match must be True or False"),
        (dict(store="/data/run"), "is not a store"),
        (dict(use_vllm=False), "use_vllm=True"),
        (dict(publisher="127.0.0.1:5557"), "tcp://"),
        (dict(publisher=5557), "an address or a ckptsync.Publisher"),
        ({}, "No vLLM server answered at http://127.0.0.1"),
    ],
)
def test_a_trainer_that_cannot_sync_is_refused_and_trl_is_left_as_it_was(make_alone, settings, message):
    from trl.generation.vllm_generation import VLLMGeneration

    before = dict(vars(VLLMGeneration))
    with pytest.raises(ckptsync.SyncError, match=message):
        make_alone(**settings)
    assert vars(VLLMGeneration) == before


@pytest.mark.parametrize(
    ("stage", "fsdp", "settings", "message"),
    [
        (0, 1, {}, "FSDP1"),
        (3, None, dict(lora=True), "merge LoRA into .* ZeRO-3"),
        (3, None, dict(match=True), "match .* ZeRO-3"),
        (3, None, {}, "No vLLM server answered"),  # ZeRO-3 itself passes
    ],
)
def test_shards_that_cannot_be_read_are_refused_by_name(make_alone, monkeypatch, stage, fsdp, settings, message):
    """Neither starts without a GPU, so TRL is told that it has found them."""
    from trl.distributed import DistributedBackend

    found = dict(zero_stage=stage, fsdp_version=fsdp)
    monkeypatch.setattr(DistributedBackend, "__init__", lambda self, accelerator: vars(self).update(found))
    with pytest.raises(ckptsync.SyncError, match=message):
        make_alone(**settings)


def test_qlora_is_refused_by_name(make_alone, model):
    marked = AutoModelForCausalLM.from_pretrained(model)
    marked.is_loaded_in_4bit = True  # as transformers marks it
    with pytest.raises(ckptsync.SyncError, match="QLoRA"):
        make_alone(marked, lora=True)


def test_the_generation_of_another_model_is_left_to_trl(tmp_path, monkeypatch):
    from transformers import Trainer, TrainingArguments
    from trl.generation.vllm_generation import VLLMGeneration

    from ckptsync.integrations.trl import Synced

    class WithTeacher(Trainer):
        def __init__(self):
            super().__init__(make_model("dense"), TrainingArguments(tmp_path, use_cpu=True, report_to="none"))
            VLLMGeneration(make_model("dense", 1), self.accelerator, None, mode="server")

    started = []
    monkeypatch.setattr(VLLMGeneration, "_init_vllm", lambda generation: started.append(generation))
    with pytest.raises(ckptsync.SyncError, match="nothing to sync"):
        type("Own", (Synced, WithTeacher), {})(publisher="tcp://127.0.0.1:0")
    assert started[0].sync_weights.__func__ is VLLMGeneration.sync_weights


def test_the_mixin_is_refused_where_it_would_do_nothing():
    import trl

    from ckptsync.integrations.trl import Synced

    with pytest.raises(ckptsync.SyncError, match="Synced must come before the trainer among the bases of Own"):
        type("Own", (trl.RLOOTrainer, Synced), {})
