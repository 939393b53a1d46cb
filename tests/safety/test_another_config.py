"""A source whose config computes something else is refused. One that only spells things otherwise is not."""

import contextlib
import json
import re
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn

import ckptsync
from ckptsync.selftest.models import random_model
from tests.support.engines import ENGINE, running
from tests.support.models import make_model, save_model
from tests.support.trainers import with_lora

TINY = dict(
    vocab_size=40,
    hidden_size=32,
    intermediate_size=16,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=256,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
MOE = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64)


def tiny(model_type="llama", seed=0, **settings):
    return random_model(model_type, json.loads(json.dumps(TINY | settings)), seed)


def rope(**settings):
    return dict(rope_parameters=dict(rope_type="default", rope_theta=1e4) | settings)


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:

        def serve(module):
            publisher = stack.enter_context(ckptsync.Publisher("tcp://127.0.0.1:0"))
            stack.enter_context(ckptsync.attach(module, publisher.address))
            return publisher

        yield serve


def assert_equal(one, other):
    assert all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


def rewrite(folder, without=(), **settings):
    config = json.loads((folder / "config.json").read_text()) | settings
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in without}))


DIFFERENT = [
    ("llama", {}, rope(rope_theta=1e6), "rope_theta is 1000000 in the source but 10000 in the served"),
    ("llama", {}, rope(**YARN), "rope_scaling.rope_type is 'yarn' in the source but 'default'"),
    ("llama", rope(**YARN), rope(**YARN | dict(factor=2.0)), "rope_scaling.factor is 2 in the source but 4"),
    ("llama", rope(rope_type="dynamic", factor=2.0), dict(max_position_embeddings=64), "max_position_embeddings is 64"),
    ("llama", {}, dict(rms_norm_eps=1e-2), "rms_norm_eps is 0.01 in the source but 1e-06"),
    ("llama", {}, dict(hidden_act="gelu"), "hidden_act is 'gelu' in the source but 'silu'"),
    ("llama", {}, dict(num_attention_heads=8, num_key_value_heads=4), "head_dim is 4 in the source but 8"),
    ("mistral", dict(sliding_window=None), dict(sliding_window=16), "sliding_window is 16 in the source but None"),
    ("gemma2", dict(head_dim=8), dict(final_logit_softcapping=None), "final_logit_softcapping is None"),
    ("gemma2", dict(head_dim=8), dict(layer_types=["full_attention", "sliding_attention"]), "layer_types is"),
    ("qwen3_moe", MOE, dict(num_experts_per_tok=1, norm_topk_prob=True), "norm_topk_prob is True"),
]


@pytest.mark.parametrize(("model_type", "common", "change", "message"), DIFFERENT, ids=[c[3][:22] for c in DIFFERENT])
def test_a_difference_is_refused_with_a_cure_that_works(serve, model_type, common, change, message):
    publisher = serve(served := tiny(model_type, **common))
    source = tiny(model_type, 1, **common | change)
    with pytest.raises(ValueError, match=f"config.{message}.*hf_overrides") as refusal:
        publisher.publish(source, ignore=["*eps", "*theta"])  # such patterns are for tensors
    assert_equal(served, tiny(model_type, **common))
    publisher.publish(source, ignore=json.loads(re.search(r"ignore=(\[.*\])", str(refusal.value))[1]))
    assert_equal(served, source)


def test_wrappers_do_not_hide_the_config(serve):
    publisher, source = serve(tiny()), tiny(seed=1, **rope(rope_theta=5e5))
    wrapped = nn.DataParallel(torch.compile(with_lora(source, target_modules=["q_proj"])))
    with pytest.raises(ckptsync.SyncError, match=r"config\.rope_theta"):
        publisher.publish(wrapped, wait=False)
    for pattern in ("config.*", "config.rope*", "config.rope_parameters", "config.rope_parameters.rope_theta"):
        assert publisher.publish(wrapped, ignore=pattern).replicas == 1


def test_the_language_part_of_a_multimodal_config_is_compared(serve):
    def gemma(**settings):
        vision = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=28)
        text = TINY | dict(head_dim=8) | settings
        config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=1)
        return transformers.Gemma3ForConditionalGeneration(config)

    publisher = serve(gemma())
    with pytest.raises(ckptsync.SyncError, match=r"config\.sliding_attention\.rope_theta is 500 "):
        publisher.publish(gemma(rope_local_base_freq=500.0))
    assert publisher.publish(gemma(rms_norm_eps=0.1), ignore="config.text_config.rms_norm_eps").replicas == 1


def test_settings_that_change_no_output_may_differ(serve):
    harmless = dict(
        use_cache=False, eos_token_id=5, attention_dropout=0.1, router_aux_loss_coef=0.5, hidden_act="swish"
    )
    harmless |= dict(max_position_embeddings=4096, output_router_logits=True, initializer_range=1.0, sliding_window=7)
    publisher, source = serve(served := tiny("qwen3_moe", **MOE)), tiny("qwen3_moe", 1, **MOE | harmless).float()
    source.config.update(dict(architectures=["Other"], dtype="float32", quantization_config={"quant_method": "fp8"}))
    publisher.publish(source)
    assert_equal(served, source.bfloat16())


def test_a_folder_is_compared_in_any_spelling_and_with_its_defaults(serve, tmp_path):
    publisher = serve(tiny(rms_norm_eps=1e-5, **rope(**YARN)))
    tiny(seed=1, rms_norm_eps=1e-5).save_pretrained(tmp_path)
    scaling = dict(type="yarn", factor=4, original_max_position_embeddings=64, beta_fast=32)
    rewrite(tmp_path, ["rope_parameters", "hidden_act", "head_dim"], rope_theta=10000, rope_scaling=scaling)
    assert publisher.publish(tmp_path).replicas == 1
    rewrite(tmp_path, ["rms_norm_eps"])
    for path in (tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(ckptsync.SyncError, match="rms_norm_eps is 1e-06 in the source but 1e-05"):
            publisher.publish(path)


def test_a_trainer_without_transformers_compares_what_the_folder_states(tmp_path):
    tiny(seed=1).save_pretrained(tmp_path)
    rewrite(tmp_path, ["rope_parameters"], rope_theta=5e5)
    address = f"ipc://{tmp_path}/s"
    code = f"""
import sys
sys.modules["transformers"] = sys.modules["vllm"] = None
import ckptsync
with ckptsync.Publisher({address!r}) as publisher:
    print(publisher.publish({str(tmp_path)!r}, ignore="config.rope_theta", timeout=60).replicas)
    publisher.publish({str(tmp_path)!r}, timeout=60)
"""
    with ckptsync.attach(tiny(), address):
        trainer = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200)
    assert trainer.stdout == "1\n"
    assert "config.rope_theta is 500000 in the source but 10000" in trainer.stderr


@pytest.mark.long
@pytest.mark.parametrize("overridden", [False, True])
def test_vllm_takes_the_files_value_or_its_override_whatever_it_has_rewritten(tmp_path, overridden):
    """vLLM renames the rope type of a DeepSeek model in the config that it holds."""

    def scaled():
        return rope(**YARN | dict(original_max_position_embeddings=256))

    folder = save_model(tmp_path / "start", "mla", **({} if overridden else scaled()))
    overrides = dict(hf_overrides=scaled() | dict(rms_norm_eps=1e-5)) if overridden else {}
    with (
        running(**ckptsync.vllm_args(folder, **ENGINE | overrides)) as llm,
        ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
        ckptsync.attach(llm, publisher.address),
    ):
        assert publisher.publish(folder).replicas == 1
        same = scaled() | (dict(rms_norm_eps=1e-5) if overridden else {})
        assert publisher.publish(make_model("mla", 1, **same)).replicas == 1
        for key, value in [("rms_norm_eps", 1e-2), ("routed_scaling_factor", 1.0)]:
            with pytest.raises(ckptsync.SyncError, match=f"config.{key} is {value:g} in the source"):
                publisher.publish(make_model("mla", 1, **scaled() | {key: value}))
