"""Which layers become FP8 and in what blocks, by vLLM's own model and by names alone."""

import re
import shlex

import pytest
import torch

import ckptsync
from ckptsync.checkpoint.inquiry import ASK, Blueprint, recipe_for
from ckptsync.checkpoint.recipe import Sharding, pattern_of
from tests.support.models import COMMON, KINDS

ATTENTION = {f"model.layers.*.self_attn.{part}_proj.weight" for part in "qkvo"}


@pytest.fixture(params=["vllm", "names"])
def choose(request, monkeypatch):
    """Gives the recipe for a model of one layer."""
    from transformers import AutoConfig

    from ckptsync.checkpoint.built import headers_from_config

    monkeypatch.setenv(ASK, str(int(request.param == "vllm")))

    def choose(kind, sizes, **options):
        model_type, settings = KINDS[kind]
        heads = dict(hidden_size=1024, num_attention_heads=32, num_key_value_heads=32, head_dim=128)
        settings = COMMON | settings | heads | dict(num_hidden_layers=1, dtype="bfloat16") | sizes
        config = AutoConfig.for_model(model_type, **settings)
        config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
        recipe = recipe_for(Blueprint(config.to_diff_dict()), headers_from_config(config, False), **options)
        assert recipe.unproven == (None if request.param == "vllm" else f"{ASK} is 0")
        return recipe

    return choose


def experts(width):
    return dict(moe_intermediate_size=width, num_experts=32)


@pytest.mark.parametrize(
    "sharding",
    [
        pytest.param(Sharding(8), id="Qwen3-235B's 192 gets a finer scale grid"),
        pytest.param(Sharding(16), id="96 does too"),
        pytest.param(Sharding(4, 8, expert_parallel=True), id="whole experts are not cut"),
    ],
)
def test_the_recipe_is_the_same_however_an_engine_is_sharded(choose, sharding):
    recipe = choose("moe", experts(1536), sharding=sharding)
    assert recipe == choose("moe", experts(1536))
    assert (recipe.block, len(recipe.weights)) == ((128, 128), 4 + 3 * 32)


def test_data_parallelism_leaves_a_dense_layer_whole(choose):
    assert len(choose("dense", dict(intermediate_size=1536), sharding=Sharding(1, 8)).weights) == 7


@pytest.mark.parametrize(("kind", "sizes"), [("moe", experts(192)), ("dense", dict(intermediate_size=1368))])
def test_an_odd_layer_stays_unquantized_and_shrinks_no_block(choose, kind, sizes):
    recipe = choose(kind, sizes)
    assert (recipe.block, set(map(pattern_of, recipe.weights))) == ((128, 128), ATTENTION)
    assert f"model.layers.0.mlp.{'experts' if kind == 'moe' else 'down_proj'}" in recipe.unconverted
    side = int(re.search(r"--block (\d+) would quantize", recipe.left[min(recipe.left)])[1])
    assert choose(kind, sizes, block=(side, side)).weights == recipe.weights | recipe.left.keys()


@pytest.mark.parametrize(
    ("kind", "sizes", "sharding", "message"),
    [
        ("moe", experts(1536), Sharding(4, 8), r"48 rows on each of 32 ranks.* work: 1, 2\. With --enable-expert-par"),
        ("dense", dict(intermediate_size=1536), Sharding(8), r"192 \w+ at tensor-parallel size 8.* work: 1, 2, 4\."),
    ],
    ids=["experts", "dense"],
)
def test_shards_that_cut_a_block_are_refused_with_ways_out_that_work(choose, kind, sizes, sharding, message):
    with pytest.raises(ckptsync.SyncError, match=message) as refusal:
        choose(kind, sizes, sharding=sharding)
    block, keep, unquantized = str(refusal.value).partition("every replica ")[2].split(", or ")
    assert not choose(kind, sizes, sharding=sharding, block=(int(block.split()[1]),) * 2).left
    kept = choose(kind, sizes, sharding=sharding, keep=shlex.split(keep)[1::2])
    assert (set(map(pattern_of, kept.weights)), kept.left, unquantized) == (ATTENTION, {}, "--format bf16.")


@pytest.mark.parametrize("pattern", ["*.k_proj.weight", "*.experts.7.*", "*.experts.*.down_proj.weight"])
def test_a_part_of_a_layer_cannot_be_kept_alone(choose, pattern):
    with pytest.raises(ckptsync.SyncError, match="both or neither"):
        choose("moe", experts(256), keep=[pattern])


def by_names(**shapes):
    headers = {f"model.layers.0.{name}.weight": torch.empty(shape, device="meta") for name, shape in shapes.items()}
    return recipe_for(Blueprint({}), headers)


def test_without_vllm_a_matrix_of_an_unknown_name_is_left_and_listed():
    recipe = by_names(o_proj=(256, 256), mystery=(256, 256))
    assert recipe.weights == {"model.layers.0.o_proj.weight"}
    assert "model.layers.0.mystery" in recipe.unconverted
    assert list(recipe.left) == ["model.layers.0.mystery.weight"]


def test_without_vllm_an_unknown_stack_is_refused():
    with pytest.raises(ckptsync.SyncError, match=r"how it holds .*mystery.weight.* where vLLM is installed"):
        by_names(o_proj=(256, 256), mystery=(4, 256, 256))
