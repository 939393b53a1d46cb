"""Real Megatron-Core models through the real Megatron-Bridge, on four gloo ranks. It installs both."""

import contextlib

import pytest
import torch

import ckptsync
from benchmarks.workload import served_module
from ckptsync.integrations.megatron import MegatronSource
from tests.support import megatron_ranks, sharded
from tests.support.engines import Setup, assert_same, observe
from tests.support.models import save_model, tensors_of
from tests.support.modules import assert_holds, holding
from tests.support.optional import ranks_with

PACKAGES = ["megatron-bridge==0.8.0", "megatron-core==0.21.0", "omegaconf==2.4.0"]
MOE = Setup("moe", 2)
QKV = {"q_proj", "k_proj", "v_proj"}
long = pytest.mark.long


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with ranks_with(PACKAGES, 4, tmp_path_factory.mktemp("site"), "--python-version", "3.12") as ranks:
        ranks.run(megatron_ranks.import_megatron)
        yield ranks


@contextlib.contextmanager
def attached(ranks, target):
    try:
        with ckptsync.attach(target, ranks.run(sharded.open_publisher, "tcp://127.0.0.1:0")[0]):
            yield target
    finally:
        ranks.run(sharded.close_publisher)


def serving(state):
    """A plain module with its projections in FP8."""
    matrices = served_module({name: tensor for name, tensor in state.items() if "_proj" in name}).state_dict()
    return holding({name: torch.zeros_like(tensor) for name, tensor in state.items()} | matrices)


@long
def test_a_tensor_pipeline_and_expert_parallel_model_gives_vllm_a_cold_start(ranks, zoo):
    ranks.run(megatron_ranks.build, zoo.bf16(MOE, "B"), tp=2, pp=2, ep=2)
    with zoo.start(MOE, "dummy") as llm, attached(ranks, llm):
        for version in ("B", "A", "A+"):
            ranks.run(megatron_ranks.load, zoo.bf16(MOE, version))
            report = ranks.run(sharded.publish_model)[0]
            assert_same(observe(llm), zoo.cold(MOE, version))
    assert (report.encoding, report.commit) == ("delta", "patch")


@long
@pytest.mark.parametrize(
    ("kind", "settings", "gathered"),
    [
        ("moe", dict(tp=2, pp=2, ep=2), QKV),
        ("narrow", dict(tp=4, ep=2, etp=2), QKV),
        ("moe", dict(ep=2), QKV),
        ("dense", dict(tp=4, should_pad_vocab=True, make_vocab_size_divisible_by=256), QKV),
        ("tied", dict(tp=2, pp=2), QKV),
        ("dense", dict(pp=2, virtual_pipeline_model_parallel_size=2), QKV),
        ("mla", dict(tp=2, pp=2, ep=2), {"gate"}),  # the router's bias, which is not in BF16
    ],
    ids=["tp-pp-ep", "cut experts", "data parallel", "padded vocabulary", "tied", "virtual pipeline", "deepseek"],
)
def test_only_fused_attention_is_gathered_and_a_rank_keeps_only_its_share(ranks, tmp_path, kind, settings, gathered):
    overrides = dict(num_nextn_predict_layers=0) if kind == "mla" else dict(num_hidden_layers=4)
    state = tensors_of(save_model(tmp_path, kind, **overrides))
    state |= {name: own.bfloat16() for name, own in state.items() if "gate.weight" in name}  # as Megatron loads it
    ranks.run(megatron_ranks.build, tmp_path, **settings)
    with attached(ranks, serving(state)) as module:
        ranks.run(sharded.publish_model)
        assert_holds(module, state)
        ranks.run(megatron_ranks.move)
        ranks.run(sharded.publish_model)
        assert_holds(module, {name: -tensor for name, tensor in state.items()})
    surveys = ranks.run(megatron_ranks.survey)
    assert set().union(*(words for words, _ in surveys)) == gathered
    fused = sum(tensor.nbytes for name, tensor in state.items() if name.split(".")[-2] in gathered)
    data_parallel = 4 // settings.get("tp", 1) // settings.get("pp", 1)
    assert sum(copied for _, copied in surveys) <= fused * data_parallel


@long
@pytest.mark.parametrize(("kind", "settings"), [("dense", dict(tp=2, pp=2)), ("moe", dict(tp=2, etp=2))])
def test_lora_is_merged_as_the_bridge_merges_it_and_never_left_out(ranks, tmp_path, kind, settings):
    base = tensors_of(save_model(tmp_path, kind))
    ranks.run(megatron_ranks.build, tmp_path, **settings)
    with attached(ranks, serving(base)) as module:
        ranks.run(megatron_ranks.add_lora)
        with pytest.raises(ckptsync.SyncError, match="as after adding LoRA"):
            ranks.run(sharded.publish_model)
        ranks.run(megatron_ranks.renew_source)  # while the adapters still add nothing
        ranks.run(megatron_ranks.train_lora)
        ranks.run(sharded.publish_model)
        merged = ranks.run(megatron_ranks.exported)[0]
        assert_holds(module, merged)
    assert {name.split(".")[-2] for name in base if not torch.equal(base[name], merged[name])} == {
        "o_proj",
        "down_proj",
    }


@long
def test_lora_that_the_bridge_merges_into_the_wrong_experts_is_refused(ranks, tmp_path):
    ranks.run(megatron_ranks.build, save_model(tmp_path, "moe"), pp=2, ep=2)
    ranks.run(megatron_ranks.add_lora)
    ranks.run(megatron_ranks.train_lora)
    first, second, *_ = ranks.run(megatron_ranks.exported)
    name = "model.layers.0.mlp.experts.0.down_proj.weight"
    assert not torch.equal(first[name], second[name])  # once they agree, the refusal can go
    for future in ranks.start(megatron_ranks.renew_source):
        with pytest.raises(ckptsync.SyncError, match="Set moe_grouped_gemm=True"):
            future.result()


@long
@pytest.mark.parametrize("derived", [False, True])
def test_experts_that_the_bridge_stacks_are_gathered_only_if_it_has_its_own_way(ranks, tmp_path, derived):
    state = tensors_of(save_model(tmp_path, "narrow"))
    ranks.run(megatron_ranks.build, tmp_path, tp=2, ep=2, etp=2)
    ranks.run(megatron_ranks.stack_experts, derived)
    with attached(ranks, serving(state)) as module:
        ranks.run(sharded.publish_model)
    assert_holds(module, state)
    assert [words - QKV for words, _ in ranks.run(megatron_ranks.survey)] == [{"experts"} if derived else set()] * 4


@long
def test_a_view_is_not_used_where_the_bridges_export_differs_from_it(ranks, tmp_path):
    state = tensors_of(save_model(tmp_path, "dense"))
    ranks.run(megatron_ranks.build, tmp_path, tp=2)
    with attached(ranks, serving(state)) as module:
        ranks.run(megatron_ranks.publish_with_a_bridge_that_changes_a_tensor)
    assert_holds(module, megatron_ranks.with_swapped_columns(state))


@long
def test_an_offloaded_model_is_refused(ranks, tmp_path):
    state = tensors_of(save_model(tmp_path, "dense"))
    ranks.run(megatron_ranks.build, tmp_path, tp=2)
    ranks.run(megatron_ranks.offload)
    with attached(ranks, serving(state)), pytest.raises(ckptsync.SyncError, match="freed, as by offloading"):
        ranks.run(sharded.publish_model)


def test_something_else_than_a_recent_bridge_is_refused():
    class Old:
        def export_hf_weights(self, model):
            return []

    for bridge, message in [(None, "must be Megatron-Bridge's AutoBridge"), (Old(), r"Install megatron-bridge 0\.8")]:
        with pytest.raises(ckptsync.SyncError, match=message):
            MegatronSource(bridge, torch.nn.Module())
