"""On an engine with --enable-lora, a peft model's adapter goes into vLLM's slot, and its base is left alone."""

import contextlib
import time
from types import SimpleNamespace

import pytest
import torch

import ckptsync
from benchmarks.ranks import Ranks
from ckptsync.checkpoint.convert import quantize_checkpoint
from ckptsync.engines.vllm.backports import can_sync_adapters
from ckptsync.replica.agent import verify
from ckptsync.replica.export import export
from ckptsync.selftest.engine import PROMPT, greedy, logprobs_of
from ckptsync.source import encode
from ckptsync.transport import Endpoint
from tests.support import adapted as ranks_do
from tests.support import sharded
from tests.support.adapted import LORA, adapted, observe_with, step
from tests.support.engines import (
    Server,
    Setup,
    assert_same,
    counting,
    observe,
    running,
    served_logprobs,
    start_up_error,
)
from tests.support.models import make_model
from tests.support.trainers import trained

pytestmark = pytest.mark.skipif(not can_sync_adapters(), reason="needs vLLM 0.36")
long = pytest.mark.long
DENSE = Setup("dense")


def stock_engine(zoo, setup, **args):
    return running(model=str(zoo.fp8(setup, "A")), **setup.args | LORA | args)


@contextlib.contextmanager
def attached(llm, **options):
    with (
        ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
        ckptsync.attach(llm, publisher.address, **options) as replica,
    ):
        yield publisher, replica


@pytest.fixture(scope="module")
def engines(zoo):
    """The live one starts from another base than the trainer's."""
    args = ckptsync.vllm_args(zoo.bf16(DENSE, "B"), **DENSE.args | LORA, enable_sleep_mode=True, max_loras=2)
    with running(**args) as llm, stock_engine(zoo, DENSE) as stock:
        yield llm, stock


@pytest.fixture
def rig(engines, tmp_path):
    """Serving `model`."""
    llm, stock = engines
    with attached(llm) as (publisher, replica):
        addresses, model, publish = llm.collective_rpc("addresses"), adapted(), counting(publisher, replica)

        def cold(model=model):
            return observe_with(stock, model, tmp_path)

        def assert_serves(expected):
            assert_same(observe(llm), expected)
            assert llm.collective_rpc("addresses") == addresses

        publish(model)
        yield SimpleNamespace(**locals())


@pytest.fixture
def read(monkeypatch):
    """The names of the tensors that passes have read."""
    names, run = set(), encode.Encoder.run

    def noting(encoder, program, table):
        numbers = [number for _, shards in program.jobs.values() for number in shards]
        names.update(table[number].name for number in (*numbers, *(number for number, _ in program.rest)))
        run(encoder, program, table)

    monkeypatch.setattr(encode.Encoder, "run", noting)
    return names


def test_each_step_equals_a_cold_start_with_that_adapter_and_sends_no_base(rig, read):
    rig.assert_serves(before := rig.cold())
    for _ in range(2):
        step(rig.model)
        report = rig.publish(rig.model)
        assert (report.commit, rig.llm.get_weight_version()) == ("patch", str(report.version))
        rig.assert_serves(after := rig.cold())
        assert after.logprobs != before.logprobs
        before = after
    assert len(read) == 2 * 7 * 2
    assert all(".lora_" in name for name in read)
    assert verify(rig.replica._agent.engine).problem is None


def test_the_server_computes_what_the_trainer_does(rig):
    """vLLM is no judge of itself. The adapter moves these logprobs far more than FP8 does."""
    [output] = rig.llm.generate([{"prompt_token_ids": PROMPT}], greedy(1), use_tqdm=False)
    tokens, served = torch.tensor(logprobs_of(output)[0]).T

    def error():
        own = rig.model(torch.tensor([PROMPT])).logits[0, -1].float().log_softmax(-1)
        return (own[tokens.long()] - served).abs().mean()

    with rig.model.disable_adapter():
        without = error()
    assert error() < without / 8


@torch.no_grad()
def test_a_matched_trainer_adds_its_adapter_to_the_quantized_base(rig, read):
    model, holding, tokens = adapted(in_fp32=True), adapted(in_fp32=True), torch.tensor([PROMPT])
    for name, weight in holding.named_parameters():
        if "base_layer" in name:
            codes, scales = ckptsync.quantize(weight)
            weight.copy_(codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1))
    expected, unmatched = holding(tokens).logits, model(tokens).logits
    rig.publisher.match(model)
    rig.publish(model)
    read.clear()
    assert (model(tokens).logits - expected).abs().max() < (unmatched - expected).abs().max() / 100
    step(model)
    rig.publish(model)
    assert {".lora_" in name for name in read} == {True}


@pytest.mark.parametrize(
    "config",
    [
        dict(r=16, lora_alpha=16, target_modules=["k_proj", "up_proj"]),
        dict(r=3, use_rslora=True, upcast=False),
        dict(rank_pattern={"v_proj": 12}, alpha_pattern={"down_proj": 5}),
    ],
    ids=["few layers", "rsLoRA in BF16", "patterns"],
)
def test_another_adapter_leaves_nothing_of_the_one_before(rig, config):
    rig.publish(model := adapted(**config))
    rig.assert_serves(rig.cold(model))


def test_a_disabled_adapter_and_a_plain_model_empty_the_slot(rig, zoo):
    base = zoo.cold(DENSE, "A").logprobs
    with rig.model.disable_adapter():
        rig.publish(rig.model)
    assert observe(rig.llm).logprobs == base
    rig.publish(rig.model)
    assert observe(rig.llm).logprobs != base
    rig.publish(zoo.bf16(DENSE, "A"))
    assert observe(rig.llm).logprobs == base


def test_two_active_adapters_lie_side_by_side(rig):
    import peft

    model = adapted(r=8, lora_alpha=16)
    model.add_adapter("other", peft.LoraConfig(r=8, lora_alpha=4, target_modules="all-linear"))
    trained(model).base_model.set_adapter(["default", "other"])
    rig.publish(model)

    joined, own = adapted(r=16, lora_alpha=16), model.state_dict()
    for name, value in joined.state_dict().items():
        if ".lora_" in name:
            one, two = own[name].float(), own[name.replace("default", "other")].float()
            value.copy_(torch.cat([one, two]) if ".lora_A" in name else torch.cat([2 * one, two / 2], 1))
    rig.assert_serves(rig.cold(joined))


def merge_and_start_anew(model):
    model.merge_adapter()
    for layer in model.modules():
        getattr(layer, "merged_adapters", []).clear()


def weight_of(model):
    return model.get_decoder().layers[1].mlp.down_proj.base_layer.weight


@pytest.mark.parametrize(
    "change",
    [
        merge_and_start_anew,
        lambda model: weight_of(model).data[7].add_(1),
        lambda model: weight_of(model).data[:, 7].add_(1),
        lambda model: weight_of(model)[3, 4].add_(1),
        lambda model: weight_of(model).data[3, 4].add_(1),
    ],
    ids=["merged", "a row", "a column", "one value", "one value, uncounted"],
)
def test_a_change_to_the_frozen_base_is_published(rig, change):
    rig.publish(model := adapted())
    rig.publish(model)
    before = observe(rig.llm)
    change(model)
    rig.publish(model)
    after = observe(rig.llm)
    assert after.contents != before.contents

    rig.replica.close()
    with attached(rig.llm) as (fresh, _):
        fresh.publish(model)
        assert_same(observe(rig.llm), after)


def test_a_trained_copy_of_a_module_goes_with_the_adapter(rig):
    model = adapted(modules_to_save=["norm"], target_modules=["q_proj"])
    norm = model.get_decoder().norm
    for _ in range(2):
        step(model)
        rig.publish(model)
    live = observe(rig.llm)

    plain = adapted(target_modules=["q_proj"])
    own = {name.replace("modules_to_save.default.", ""): value for name, value in model.state_dict().items()}
    plain.load_state_dict({name: own[name] for name in plain.state_dict()})
    rig.publish(plain)
    rig.assert_serves(live)

    rig.publish(model)
    norm.enable_adapters(False)  # its frozen original is in use again
    rig.publish(model)
    changed = {name for name, _ in observe(rig.llm).contents[0].items() ^ live.contents[0].items()}
    assert changed == {"model.norm.weight"}


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (dict(r=24), "rank 24.*--max-lora-rank 32"),
        (dict(use_dora=True), "Dora|DoRA"),
        (dict(target_modules=["q_proj", "embed_tokens"]), "embed_tokens.*no room"),
        (dict(target_modules=["lm_head"]), "lm_head.*no room"),
    ],
    ids=["rank", "DoRA", "embedding", "head"],
)
def test_what_the_slot_cannot_hold_is_refused(rig, config, reason):
    before = observe(rig.llm)
    with pytest.raises(ckptsync.SyncError, match=reason):
        rig.publish(adapted(**config))
    rig.assert_serves(before)


def test_nan_in_the_adapter_is_refused_and_the_run_goes_on(rig):
    rig.publish(rig.model)
    factor = rig.model.get_decoder().layers[0].mlp.up_proj.lora_B["default"].weight
    factor.data[5, 2] = torch.nan
    with pytest.raises(ckptsync.SyncError, match=r"up_proj.lora_B.* NaN"):
        rig.publish(rig.model)
    factor.data[5, 2] = 1
    rig.publish(rig.model)
    rig.assert_serves(rig.cold())


def test_a_failed_commit_is_undone(rig):
    before = rig.cold()
    step(rig.model)
    rig.llm.collective_rpc("fail_next_commit", args=(0,))
    with pytest.raises(ckptsync.SyncError, match="planted fault"):
        rig.publish(rig.model)
    rig.assert_serves(before)
    rig.publish(rig.model)
    rig.assert_serves(rig.cold())


def test_a_slot_that_has_moved_fails_the_pointer_check(rig):
    step(rig.model)
    rig.llm.collective_rpc("swap_slot")
    try:
        with pytest.raises(ckptsync.SyncError, match=r"pointer check.*o_proj.lora_b_stacked"):
            rig.publish(rig.model)
    finally:
        rig.llm.collective_rpc("swap_slot")


def test_damage_to_the_slot_or_the_base_is_found_and_repaired(rig):
    rig.llm.collective_rpc("spoil_slot")
    assert "lora_a_stacked" in verify(rig.replica._agent.engine).problem
    for damage in (("spoil_slot",), ("flip_bit", None, (0, "model.embed_tokens.weight"))):
        for _ in range(2):
            step(rig.model)
            rig.publish(rig.model)
        rig.llm.collective_rpc(*damage)
        step(rig.model)
        assert "has changed since" in rig.publish(rig.model).commit_reason
        rig.assert_serves(rig.cold())


def test_no_cached_prefix_outlasts_its_adapter(rig):
    def generate():
        return rig.llm.generate([{"prompt_token_ids": PROMPT}], greedy(4), use_tqdm=False)[0]

    generate()
    assert generate().num_cached_tokens
    step(rig.model)
    rig.publish(rig.model)
    assert logprobs_of(generate()) == rig.cold().logprobs
    rig.llm.reset_prefix_cache()


def test_nothing_else_gets_the_slot(rig):
    from vllm.lora.request import LoRARequest

    expected, other = rig.cold(), LoRARequest("other", 1, str(rig.tmp_path))
    with pytest.raises(Exception, match="every request gets it"):
        rig.llm.generate([{"prompt_token_ids": PROMPT}], greedy(1), lora_request=other, use_tqdm=False)
    with pytest.raises(Exception, match="every request gets it"):
        rig.llm.llm_engine.add_lora(other)
    rig.assert_serves(expected)
    rig.llm.collective_rpc("warm_up_with_lora")
    rig.assert_serves(expected)


@pytest.mark.parametrize("level", [1, 2])
def test_the_adapter_outlasts_a_sleep_and_can_change_in_one(rig, level):
    rig.llm.sleep(level)
    rig.llm.wake_up()
    rig.assert_serves(rig.cold())
    rig.llm.sleep(level)
    step(rig.model)
    rig.publish(rig.model)
    rig.llm.wake_up()
    rig.assert_serves(rig.cold())


def test_a_replica_that_comes_back_with_another_base_gets_all_of_the_version(rig, zoo):
    step(rig.model)
    report = rig.publish(rig.model)
    rig.replica.close()
    with attached(rig.llm) as (other, _):
        other.publish(zoo.bf16(DENSE, "B"))
    with ckptsync.attach(rig.llm, rig.publisher.address) as replica:
        deadline = time.monotonic() + 60
        while replica.version != report.version:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        rig.assert_serves(rig.cold())


def test_a_replica_without_a_slot_is_refused_beside_one_that_has_it(rig):
    with ckptsync.attach(plain := make_model("dense", 1), rig.publisher.address):
        rig.publisher.wait_for(2, timeout=60)
        before = plain.lm_head.weight.clone()
        step(rig.model)
        with pytest.raises(ckptsync.SyncError, match=r"Start all replicas with --enable-lora"):
            rig.publish(rig.model)
        assert torch.equal(plain.lm_head.weight, before)
        rig.assert_serves(rig.cold())
        assert rig.publish(make_model("dense", 0)).replicas == 2


def test_a_store_and_an_export_are_refused(rig, tmp_path):
    with pytest.raises(ckptsync.SyncError, match="save_pretrained"):
        export(Endpoint.parse(rig.publisher.address), tmp_path / "out", None, lambda done, total: None)
    rig.replica.close()
    with pytest.raises(ckptsync.SyncError, match="cannot follow"):
        ckptsync.attach(rig.llm, f"file://{tmp_path}/store")
    with (
        pytest.raises(ckptsync.SyncError, match="without a store"),
        ckptsync.Publisher("tcp://127.0.0.1:0", store=f"file://{tmp_path}/store") as publisher,
        ckptsync.attach(rig.llm, publisher.address),
    ):
        publisher.publish(rig.model)


@long
@pytest.mark.parametrize(
    ("setup", "targets", "layers"),
    [
        (Setup("dense", 2, relayout=True), "all-linear", None),
        (Setup("tied", pp=2), "all-linear", None),
        (Setup("transformers"), "all-linear", None),
        (Setup("moe"), ["q_proj", "v_proj", "o_proj"], ["qkv_proj", "o_proj"]),
        (
            Setup("mla", 2),
            ["q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "kv_b_proj", "o_proj"],
            ["fused_qkv_a_proj", "q_b_proj", "kv_b_proj", "o_proj"],
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, Setup) else "",
)
def test_other_models_and_ways_to_divide_them(zoo, tmp_path, setup, targets, layers):
    model = adapted(setup.kind, target_modules=targets)
    with zoo.start(setup, "dummy", **LORA, lora_target_modules=layers) as llm, attached(llm) as (publisher, _):
        publisher.publish(model)
        step(model)
        assert publisher.publish(model).commit == "patch"
        if layers:
            with pytest.raises(ckptsync.SyncError, match=r"experts.*no room"):
                publisher.publish(adapted(setup.kind, target_modules=targets, target_parameters=["experts.down_proj"]))
        live = observe(llm)
    with stock_engine(zoo, setup, lora_target_modules=layers) as stock:
        assert_same(live, observe_with(stock, model, tmp_path))


@long
@pytest.mark.parametrize(("format", "tp"), [("nvfp4", 1), ("int4", 2)])
def test_a_base_in_four_bits(zoo, tmp_path, read, format, tp):
    setup, model = Setup("dense", tp), adapted()
    with zoo.start(setup, "dummy", **LORA, format=format) as llm, attached(llm) as (publisher, _):
        publisher.publish(model)
        read.clear()
        step(model)
        assert publisher.publish(model).commit == "patch"
        assert {".lora_" in name for name in read} == {True}
        live = observe(llm)
    quantize_checkpoint(zoo.bf16(setup, "A"), tmp_path / format, format=format)
    with running(model=str(tmp_path / format), **setup.args | LORA) as stock:
        assert_same(live, observe_with(stock, model, tmp_path))


@long
def test_a_replica_with_a_smaller_slot_joins_and_is_refused_only_what_it_cannot_hold(rig, zoo):
    with (
        zoo.start(DENSE, "dummy", **LORA | dict(max_lora_rank=8)) as small,
        ckptsync.attach(small, rig.publisher.address),
    ):
        rig.publisher.wait_for(2, timeout=60)
        for _ in range(2):
            step(rig.model)
            assert rig.publish(rig.model).replicas == 2
        rig.assert_serves(rig.cold())
        with stock_engine(zoo, DENSE, max_lora_rank=8) as stock:
            assert_same(observe(small), before := observe_with(stock, rig.model, rig.tmp_path))
        with pytest.raises(ckptsync.SyncError, match="--max-lora-rank 16"):
            rig.publish(wide := adapted(r=12))
        rig.assert_serves(rig.cold(wide))
        assert_same(observe(small), before)


@long
@pytest.mark.parametrize("how", ["fsdp", "ddp"])
def test_a_sharded_trainer_leaves_its_base_out_on_all_ranks_or_none(engines, tmp_path, how):
    llm, stock = engines
    model = adapted(in_fp32=True)
    with Ranks(3) as ranks, ckptsync.attach(llm, ranks.run(sharded.open_publisher, "tcp://127.0.0.1:0")[0]):
        ranks.run(ranks_do.wrap, how)
        for is_unread in (False, True, True):
            assert ranks.run(ranks_do.step_and_publish) == [is_unread] * 3
            step(model)
            assert_same(observe(llm), cold := observe_with(stock, model, tmp_path))
        if how == "fsdp":
            ranks.run(ranks_do.change_base_on, 1)
            assert ranks.run(ranks_do.step_and_publish) == [False] * 3
            changed = {name for name, _ in observe(llm).contents[0].items() ^ cold.contents[0].items()}
            assert any("gate_up_proj.base_layer" in name for name in changed)


@long
def test_a_server_answers_with_the_adapter_under_the_models_own_name(engines, zoo, tmp_path):
    model = adapted()
    with (
        ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
        Server.ckptsync(zoo.bf16(DENSE, "B"), publisher.address, tmp_path / "log", "--enable-lora") as server,
    ):
        server.wait_for(publisher)
        publisher.publish(model)
        step(model)
        publisher.publish(model)
        assert served_logprobs(server.complete()) == observe_with(engines[1], model, tmp_path).logprobs


@long
@pytest.mark.parametrize(
    ("args", "reason"),
    [(dict(fully_sharded_loras=True), "--fully-sharded-loras"), (dict(lora_target_modules=["lm_head"]), "lm_head")],
    ids=["fully sharded", "head"],
)
def test_settings_whose_slot_is_not_synced_are_refused(zoo, args, reason):
    assert reason in start_up_error(**ckptsync.vllm_args(zoo.bf16(DENSE, "A"), enable_lora=True, **args))
