"""`calibrate_kv` on real transformers models, with plain modules as replicas."""

import contextlib

import peft
import pytest
import torch
from torch import nn

import ckptsync
from tests.support.models import make_model
from tests.support.modules import holding, with_kv_scales

TOKENS = torch.randint(500, (2, 40), generator=torch.Generator().manual_seed(0))
V_SCALE = "model.layers.1.self_attn.v_scale"


@contextlib.contextmanager
def following(state):
    """Yields a function that publishes, and returns the scales that are then served."""
    served = holding(state)
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(served, publisher.address):

        def publish(source, **options):
            publisher.publish(source, **options)
            return {name: value.item() for name, value in served.state_dict().items() if name.endswith("_scale")}

        yield publish


def cached_peaks(model):
    """Of what transformers' own cache holds, which is K after its norm and the rotary embedding."""
    layers = model(TOKENS, use_cache=True).past_key_values.layers
    return {
        f"model.layers.{number}.self_attn.{x}_scale": tensor.abs().max().item()
        for number, layer in enumerate(layers)
        for x, tensor in (("k", layer.keys), ("v", layer.values))
    }


def assert_fit(scales, peaks):
    assert all(2 <= 448 * scales[name] / peak < 4 for name, peak in peaks.items()), (scales, peaks)


@pytest.mark.parametrize(("kind", "attention"), [("dense", "sdpa"), ("transformers", "eager"), ("moe", "sdpa")])
def test_scales_fit_what_the_cache_would_hold(kind, attention):
    model = make_model(kind, attn_implementation=attention)
    expected, peaks, names = model(TOKENS).logits, cached_peaks(model), list(model.state_dict())
    ckptsync.calibrate_kv(model)
    assert torch.equal(model(TOKENS).logits, expected)
    assert list(model.state_dict()) == names
    with following(with_kv_scales(model.state_dict())) as publish:
        assert_fit(publish(model), peaks)


def test_keys_and_queries_are_observed_after_the_rotary_embedding():
    model = make_model("transformers")
    ckptsync.calibrate_kv(model)
    with following(with_kv_scales(model.state_dict())) as publish:
        model(TOKENS)
        before = publish(model)
        model.model.rotary_emb.attention_scaling = 16  # as YaRN does, more mildly
        model(TOKENS)
        after = publish(model)
    names = (f"model.layers.0.self_attn.{x}_scale" for x in "qkv")
    assert [after[name] / before[name] for name in names] == [16, 16, 1]


def test_a_scale_changes_only_if_values_would_clip_or_sink():
    model, gain = make_model("dense"), 1
    model.model.layers[1].self_attn.v_proj.register_forward_hook(lambda *call: call[2] * gain)
    ckptsync.calibrate_kv(model)
    ckptsync.calibrate_kv(model)  # changes nothing
    served = []
    with following(with_kv_scales(model.state_dict())) as publish:
        for gains in ([1], [1.9], [1 / 32], [], [torch.nan], [torch.inf], [8, 1], [1], [1 / 64]):
            for gain in gains:  # noqa: B007 (the hook reads it)
                model(TOKENS)
            served.append(publish(model)[V_SCALE])
    assert [scale / served[0] for scale in served] == [1, 1, 1, 1, 1, 1, 8, 8, 1 / 64]


def test_before_any_forward_pass_no_scale_is_invented():
    model = make_model("dense")
    ckptsync.calibrate_kv(model)
    make_model("dense")(TOKENS)  # another model is not observed
    with following(with_kv_scales(model.state_dict())) as publish:
        assert set(publish(model, partial=True).values()) == {1}


@pytest.mark.parametrize("how", ["lora", "checkpointing", "compile", "inference mode"])
def test_it_sees_through_what_trainers_wrap_a_model_in(how):
    model = make_model("dense").train()
    peaks, state = cached_peaks(model), with_kv_scales(model.state_dict())
    if how == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["k_proj", "v_proj"]))
    elif how == "checkpointing":
        model.activation_checkpointing_enable()
    elif how == "compile":
        model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager", fullgraph=True)
    ckptsync.calibrate_kv(model)
    with torch.inference_mode() if how == "inference mode" else contextlib.nullcontext():
        model(TOKENS, use_cache=False)
    model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    with following(state) as publish:
        assert_fit(publish(model), peaks)


def test_replicas_that_take_no_scales_get_the_weights_and_the_trainer_one_warning(caplog):
    model = make_model("dense")
    ckptsync.calibrate_kv(model)
    model(TOKENS)
    with following(model.state_dict()) as publish:
        assert publish(model) == publish(model) == {}
    assert caplog.text.count("calibrate_kv sends no scales. The replicas take none.") == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: make_model("mla"), r"model.layers.0.self_attn is latent attention"),
        (lambda: nn.Linear(1, 1), r"Linear has no self_attn layer .* Publish .*k_scale and v_scale yourself"),
        (lambda: nn.ModuleList([nn.TransformerEncoderLayer(4, 1)]), r"has no self_attn layer that goes through"),
        (dict, r"takes the trainer's nn.Module, not a dict"),
    ],
)
def test_a_model_that_cannot_be_observed_is_refused(make, message):
    with pytest.raises(ckptsync.SyncError, match=message):
        ckptsync.calibrate_kv(make())
