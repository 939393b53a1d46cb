"""Names and buffers as trainers really have them."""

import time

import msgspec
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers.core_model_loading import PermuteForRope, WeightConverter, WeightRenaming

import ckptsync
from ckptsync import SyncError
from ckptsync.source.catalog import Catalog
from ckptsync.source.read import shards, stream
from tests.support.models import make_model
from tests.support.modules import Served, assert_holds, weights
from tests.support.trainers import assert_gives, catalog_of, published, saved

ONE = torch.ones(2)
TEXT = dict(
    vocab_size=40,
    hidden_size=32,
    intermediate_size=16,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    tie_word_embeddings=False,
    pad_token_id=0,
)
ROOTS = ["model.", "model.language_model.", "language_model.model.", "model.language_model.model."]


def served_name(given, *known):
    [shard] = published({given: ONE}, dict.fromkeys(known, ONE))
    return shard.name


@pytest.mark.parametrize(
    "given",
    [
        "module.model.layers.0.up.weight",
        "module.module._orig_mod.model.layers.0.up.weight",
        "_fsdp_wrapped_module.model.layers.0._fsdp_wrapped_module._checkpoint_wrapped_module.up.weight",
        "model.layers.0._orig_mod.module.up.weight",
        "module.base_model.model.model.layers.0.up.base_layer.weight",
        "base_model.model.model.language_model.layers.0.up.modules_to_save.default.weight",
    ],
)
def test_wrappers_are_seen_through(given):
    assert served_name(given, "model.layers.0.up.weight", "model.layers.1.up.weight") == "model.layers.0.up.weight"


@pytest.mark.parametrize("served", ROOTS)
@pytest.mark.parametrize("given", ROOTS)
def test_the_language_model_may_hang_anywhere(given, served):
    assert served_name(f"{given}norm.weight", f"{served}norm.weight", "visual.norm.weight") == f"{served}norm.weight"


@pytest.mark.parametrize(
    "pair",
    [
        ("lm_head.weight", "language_model.lm_head.weight"),
        ("model.visual.norm.weight", "visual.norm.weight"),
        ("model.vision_tower.post_layernorm.bias", "vision_tower.vision_model.post_layernorm.bias"),
        ("model.layers.1.mlp.experts.7.up_proj.weight", "model.layers.1.block_sparse_moe.experts.7.w3.weight"),
    ],
)
def test_other_spellings_work_in_both_directions(pair):
    assert (served_name(*pair), served_name(*pair[::-1])) == pair[::-1]


def test_a_wrapped_kv_scale_is_found():
    name = "model.layers.0.self_attn.k_scale"
    assert served_name("module.model.layers.0.self_attn.k_proj.k_scale", name) == name


def test_a_name_that_the_served_model_has_is_never_rewritten():
    known = ["w", "module.w", "_orig_mod.w", "model.w", "base_layer.w", "lora_A.w", "a.module.w"]
    assert [served_name(name, *known) for name in known] == known
    assert served_name("module.a.module.w", *known) == "a.module.w"


def test_an_ambiguous_or_unknown_name_is_refused():
    with pytest.raises(SyncError, match=r"module.module.w could be the served model's module.w or w\."):
        served_name("module.module.w", "w", "module.w")
    with pytest.raises(SyncError, match=r"could be .* language_model.model.w or model.w\."):
        served_name("model.language_model.w", "model.w", "language_model.model.w")
    with pytest.raises(SyncError, match=r"my_module.model.norm is not a tensor .* nearest name is model.norm\."):
        served_name("my_module.model.norm", "model.norm", "model.embed")
    with pytest.raises(SyncError, match=r"module.w comes twice in the source, the first time as w\."):
        published({"w": ONE, "module.w": ONE}, {"w": ONE})


def test_two_names_of_one_tensor_are_not_ambiguous():
    vision = dict(hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=1)
    model = tiny("gemma3", transformers.AutoModelForImageTextToText, text_config=TEXT, vision_config=vision)
    embedding, heads = "language_model.model.embed_tokens.weight", ["lm_head.weight", "language_model.lm_head.weight"]
    [layout] = catalog_of({embedding: model.lm_head.weight}).layouts.values()

    def names(**fields):
        source = stream(model, ignore=["model.*"])
        return [shard.name for shard in shards(source, Catalog([msgspec.structs.replace(layout, **fields)]))]

    assert names(aliases=dict.fromkeys(heads, embedding)) in ([heads[0]], [heads[1]])
    with pytest.raises(SyncError, match=r"lm_head\.weight could be the served model's"):
        names(aliases={heads[0]: embedding}, ignored=(heads[1],))


def test_respelling_a_large_model_again_costs_little_more_than_reading_it():
    names = [f"layers.{i}.mlp.experts.{e}.up_proj.weight" for i in range(100) for e in range(200)]
    plain = {f"model.{name}": ONE for name in names}
    wrapped, catalog = {f"module._orig_mod.model.language_model.{name}": ONE for name in names}, catalog_of(plain)

    def seconds(source):
        started = time.process_time()
        assert sum(1 for _ in shards(stream(source), catalog)) == len(names)
        return time.process_time() - started

    assert min(seconds(wrapped) for _ in range(3)) < 2 * min(seconds(plain) for _ in range(2))


def tiny(model_type, auto=transformers.AutoModelForCausalLM, **config):
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **config))
    for tensor in model.state_dict().values():
        tensor.normal_()
    return model


def llava():
    vision = dict(model_type="clip_vision_model", hidden_size=8, num_attention_heads=2, num_hidden_layers=1)
    text = TEXT | dict(model_type="llama")
    return tiny("llava", transformers.AutoModelForImageTextToText, text_config=text, vision_config=vision)


MODELS = {
    "mixtral": lambda: tiny("mixtral", **TEXT),
    "qwen3_moe": lambda: make_model("moe"),
    "deepseek_v3": lambda: make_model("mla"),
    "phimoe": lambda: tiny("phimoe", **TEXT),
    "hy_v3": lambda: tiny("hy_v3", **TEXT, num_experts=3, moe_intermediate_size=8),
    "llava": llava,
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_transformers_model_gives_the_checkpoint_that_it_would_save(kind, tmp_path):
    model = MODELS[kind]()
    expected = saved(model, tmp_path)
    assert expected.keys() != model.state_dict().keys()
    assert_gives(model, expected)
    assert_gives(type(model).from_pretrained(tmp_path), expected)
    if kind in ("mixtral", "qwen3_moe", "deepseek_v3"):
        assert_gives(model.state_dict(), expected)
    layers = model.get_decoder().layers
    layers[0] = checkpoint_wrapper(layers[0])
    assert_gives(torch.compile(nn.DataParallel(model)), expected)


def test_the_interleaved_experts_of_gpt_oss_are_not_split():
    model = tiny("gpt_oss", **TEXT, num_local_experts=2, num_experts_per_tok=1)
    served = {name: t for name, t in model.state_dict().items() if "experts" not in name}
    shapes = {"gate_proj": (16, 32), "up_proj": (16, 32), "down_proj": (32, 16)}
    for layer, expert in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        served |= {f"model.layers.{layer}.mlp.experts.{expert}.{p}.weight": torch.zeros(s) for p, s in shapes.items()}
    with pytest.raises(SyncError, match="gate_up_proj is interleaved"):
        published(model, served)
    with pytest.raises(SyncError, match="gate_up_proj_bias is not a tensor"):
        published(model.state_dict(), served)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (
            WeightConverter("q_proj", "q_proj", [PermuteForRope()]),
            "rearranges the values of .*q_proj.* save_pretrained",
        ),
        (WeightRenaming("k_proj", "v_proj"), "v_proj.weight could be .*k_proj.weight or .*v_proj.weight"),
    ],
    ids=["permuted", "renamed"],
)
def test_a_served_name_that_transformers_uses_for_other_values_is_refused(transform, message):
    model = tiny("llama", **TEXT)
    model._weight_conversions = [transform]
    with pytest.raises(SyncError, match=message):
        published(model, model.state_dict())


def trainer(state):
    module = nn.ModuleDict({name: nn.ParameterDict({"weight": state[f"{name}.weight"]}) for name in ("up", "down")})
    module.gain = nn.Parameter(state["gain"])
    module.register_buffer("router_bias", state["router_bias"])
    module.register_buffer("steps", state["steps"], persistent=False)
    module.register_buffer("tokens_seen", torch.tensor(7))
    module.register_buffer("lazy", torch.empty(3, device="meta"))
    module.up.register_buffer("rotary", torch.arange(3.0), persistent=False)
    return module


def test_trained_buffers_arrive_and_those_that_the_served_model_lacks_are_left_out():
    served, state = Served(), weights(1)
    model = nn.DataParallel(trainer(state))
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(served, publisher.address):
        for _ in range(2):
            state["router_bias"] += 1
            publisher.publish(model)
            assert_holds(served, state)
    assert {shard.name for shard in published(model, state) if shard.buffer} == {"router_bias", "steps"}


def test_an_extra_parameter_or_an_extra_tensor_in_a_mapping_is_still_refused():
    state = weights(1)
    model = trainer(state)
    with pytest.raises(SyncError, match="tokens_seen is not a tensor of the served model"):
        published(model.state_dict(), state)
    model.value_head = nn.Linear(2, 1)
    with pytest.raises(SyncError, match=r"value_head\.weight is not a tensor of the served model"):
        published(model, state)


def test_a_buffer_is_not_left_out_while_its_layer_lacks_a_tensor():
    model = nn.Sequential(nn.Linear(2, 2))
    served = model.state_dict() | {"0.e_score_correction_bias": ONE}
    model[0].register_buffer("expert_bias", ONE)
    with pytest.raises(SyncError, match=r"buffer 0.expert_bias is not .* lacks 0.e_score_correction_bias"):
        published(model, served)
