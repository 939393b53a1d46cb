"""A matched model computes as one that holds the dequantized weights, and is otherwise unchanged."""

import copy
import functools
import gc
import inspect
import io
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import ckptsync
from ckptsync.formats import activations
from ckptsync.formats.block_fp8 import BlockFp8
from ckptsync.formats.scheme import Scheme
from ckptsync.weights.layout import Arithmetic
from tests.support.matching import (
    TOKENS,
    assert_same_step,
    attached,
    checkpoint_of,
    holding_served,
    serving,
    small,
    step,
    through_fp8,
)
from tests.support.modules import as_bytes
from tests.support.round_trip_checks import dequantized
from tests.support.trainers import merged, with_lora


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["dense", "tied", "moe"])
def test_logits_and_gradients_are_those_of_the_dequantized_weights(kind, dtype):
    model = small(kind, dtype, attention_bias=True)
    expected, plain = holding_served(model), copy.deepcopy(model)
    with serving(model) as publisher:
        match = publisher.match(model)
    assert_same_step(model, expected)
    assert not torch.equal(step(model)[0], step(plain)[0])
    assert len(match.quantized) == (12 if kind == "moe" else 14)
    match.undo()
    assert_same_step(model, plain)
    assert not any("forward" in vars(module) for module in model.modules())


def test_it_follows_the_optimizer_and_changes_nothing_that_is_published():
    model = small("tied")
    parameters, names = list(model.parameters()), list(model.state_dict())
    optimizer = torch.optim.Adam(parameters, lr=1e-3)
    with serving(model) as publisher, publisher.match(model):
        before, _ = step(model)
        optimizer.step()
        assert list(map(id, model.parameters())) == list(map(id, parameters))
        assert list(model.state_dict()) == names
        assert model.lm_head.weight is model.model.embed_tokens.weight
        publisher.publish(model)
        state = as_bytes(publisher.module.state_dict())
        publisher.publish(copy.deepcopy(model).state_dict())
        assert as_bytes(publisher.module.state_dict()) == state

        replica, held = copy.deepcopy(model), publisher.module.state_dict()
        for name, parameter in replica.named_parameters():
            scales = held.get(f"{name}_scale_inv")
            parameter.data.copy_(held[name] if scales is None else dequantized(held[name], scales, (64, 64)))
        assert_same_step(model, replica)
        assert not torch.equal(step(model)[0], before)


def checkpointed(forward, reentrant, hidden, **options):
    return checkpoint(functools.partial(forward, **options), hidden, use_reentrant=reentrant)


@pytest.mark.parametrize("how", ["reentrant", "not reentrant", "wrapper", "offloading", "autocast"])
@pytest.mark.parametrize("kind", ["dense", "moe"])
def test_it_works_under(kind, how):
    model = small(kind)
    expected = holding_served(model)
    for own in (model, expected):
        if how == "wrapper":
            own.model.layers = nn.ModuleList(map(checkpoint_wrapper, own.model.layers))
        elif "reentrant" in how:
            for layer in own.model.layers:
                layer.forward = functools.partial(checkpointed, layer.forward, how == "reentrant")
    with serving(small(kind)) as publisher:
        publisher.match(model)
    with (
        torch.autograd.graph.save_on_cpu() if how == "offloading" else torch.autocast("cpu", enabled=how == "autocast")
    ):
        assert_same_step(model, expected)


@pytest.fixture
def deterministic():
    """On several threads, torch adds up the gradients of gathered experts in any order."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm", "transposed", "ragged"])
def test_stacked_experts(experts):
    model = small("moe", moe_intermediate_size=96 if experts == "ragged" else 64)
    model.set_experts_implementation(experts if experts.endswith("_mm") or experts == "eager" else "grouped_mm")
    with serving(model) as publisher:
        for layer in model.model.layers if experts == "transposed" else ():
            layer.mlp.experts.is_transposed = True
            for parameter in layer.mlp.experts.parameters():
                parameter.data = parameter.data.mT.contiguous()
        expected = holding_served(model)
        publisher.match(model)
    torch.testing.assert_close(step(model), step(expected), rtol=0, atol=1e-6 * (experts == "transposed"))


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_autograd_keeps_no_served_weight_and_makes_each_once_more(experts):
    model, made, plain = small("moe"), [], BlockFp8.round_trip
    model.set_experts_implementation(experts)

    def watched(form, weight, statistics, out):
        made.append(weakref.ref(out.untyped_storage()))
        assert sum(storage() is not None for storage in made) <= 2  # the two stacks of a layer
        plain(form, weight, statistics, out)

    with serving(model) as publisher, publisher.match(model), mock.patch.object(BlockFp8, "round_trip", watched):
        loss = model(TOKENS, labels=TOKENS).loss
        assert [storage() for storage in made] == [None] * 12
        loss.backward(retain_graph=True)
        assert [storage() for storage in made] == [None] * 24
        first = model.model.embed_tokens.weight.grad.clone()
        loss.backward()
    torch.testing.assert_close(model.model.embed_tokens.weight.grad, 2 * first)


def test_a_weight_that_changes_before_the_backward_pass_is_still_an_error():
    with serving(model := small()) as publisher, publisher.match(model):
        loss = model(TOKENS, labels=TOKENS).loss
        with torch.no_grad():
            model.model.layers[1].mlp.up_proj.weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_copies_are_not_matched_and_a_dropped_model_is_freed():
    model, file = small(), io.BytesIO()
    plain = copy.deepcopy(model)
    with serving(model) as publisher:
        publisher.match(model)
    assert_same_step(copy.deepcopy(model), plain)
    torch.save(model, file)
    assert b"ckptsync" not in file.getvalue()
    assert list(inspect.signature(model.model.norm.forward).parameters) == ["hidden_states"]
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    del model
    gc.collect()
    assert weight() is None


def test_a_store_gives_the_format_without_any_replica(tmp_path):
    from tests.support.modules import holding

    model = small()
    expected = holding_served(model)
    with ckptsync.Publisher(tmp_path.as_uri(), like=holding(checkpoint_of(model))) as publisher:
        publisher.match(model)
        publisher.publish(model)
    assert_same_step(model, expected)


def test_scales_for_each_row_are_found_first():
    layer = nn.ModuleDict(dict(up=nn.Linear(40, 24, bias=False)))
    state = {"up.weight": torch.zeros(24, 40, dtype=torch.float8_e4m3fn), "up.weight_scale": torch.ones(24, 1)}
    with serving(layer, state=state) as publisher, publisher.match(layer):
        publisher.publish(layer)
        held = publisher.module.up
        assert torch.equal(layer.up(torch.eye(40)).T, held.weight.float() * held.weight_scale)


# Activations


class RoundingInputs(torch.overrides.TorchFunctionMode):
    """For a model that holds the served weights: rounds whatever meets one of its projections."""

    def __init__(self, model, group):
        super().__init__()
        self.group = group
        self.weights = {p.untyped_storage().data_ptr() for name, p in model.named_parameters() if "_proj" in name}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.linear and args[1].untyped_storage().data_ptr() in self.weights:
            x, rows = args[0], args[0].detach().flatten(0, -2)
            rounded = activations.reference(rows, self.group or x.shape[-1], False, torch.bfloat16).view(x.shape)
            args = rounded + (x - x.detach()), *args[1:]
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("experts", "group"), [(None, 64), (None, 0), ("eager", 64), ("grouped_mm", 64), ("batched_mm", 64)]
)
def test_inputs_are_rounded_where_the_replica_rounds_them(experts, group):
    model = small("moe" if experts else "dense", moe_intermediate_size=64, num_hidden_layers=1)
    expected = holding_served(model)
    if experts:
        model.set_experts_implementation(experts)
        expected.set_experts_implementation("eager")
    with serving(model, Arithmetic(group)) as publisher:
        with publisher.match(model) as match:
            assert match.rounded_inputs == ()
            torch.testing.assert_close(unrounded := step(model)[0], step(expected)[0])
        match = publisher.match(model, activations=True)
    assert match.rounded_inputs == match.quantized
    with RoundingInputs(expected, group):
        wanted = step(expected)
    torch.testing.assert_close(step(model), wanted, rtol=0, atol=1e-5)
    assert (wanted[0] - unrounded).abs().max() > 1e-3


# LoRA


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("dense", dict(target_modules="all-linear")),
        ("dense", dict(target_modules=["q_proj"], lora_bias=True, modules_to_save=["lm_head"])),
        ("dense", dict(target_modules=["embed_tokens", "lm_head"])),
        ("moe", dict(target_modules=["v_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])),
    ],
    ids=["linear", "bias", "embedding", "experts"],
)
def test_lora_is_merged_and_then_quantized(kind, config, dtype):
    base = small(kind, dtype, attention_bias=True)
    model = with_lora(copy.deepcopy(base), **config)
    expected = holding_served(merged(model)).requires_grad_()
    with serving(base) as publisher:
        publisher.match(model)
    assert torch.equal(step(model)[0], step(expected)[0])
    with torch.no_grad():
        assert torch.equal(model(TOKENS).logits, expected(TOKENS).logits)
    with model.disable_adapter():
        assert torch.equal(model(TOKENS).logits, holding_served(base)(TOKENS).logits)

    # By the chain rule, from the gradient of each merged weight.
    layers = {name: layer for name, layer in model.base_model.model.named_modules() if hasattr(layer, "lora_A")}
    for name, layer in layers.items() if dtype == torch.float32 else ():
        weight = getattr(
            expected.get_submodule(name.replace(".base_layer", "")), getattr(layer, "parameter_name", "weight")
        )
        factors = [p for key, p in layer.named_parameters() if key.startswith("lora_") and not key.endswith("bias")]
        wanted = torch.autograd.grad(layer.get_delta_weight("default"), factors, weight.grad)
        assert all(own.abs().max() > 1e-5 for own in wanted)
        torch.testing.assert_close([factor.grad for factor in factors], list(wanted), rtol=1e-3, atol=1e-6)


# Refusals


@pytest.mark.parametrize(
    ("config", "reason"),
    [(dict(lora_dropout=0.1), "q_proj has dropout.*lora_dropout=0"), (dict(use_dora=True), "q_proj uses Dora")],
)
def test_an_adapter_that_no_merged_weight_equals_is_refused(config, reason):
    with serving(small()) as publisher, pytest.raises(NotImplementedError, match=reason):
        publisher.match(with_lora(small(), target_modules=["q_proj"], **config))


def test_what_the_replicas_do_and_a_trainer_cannot_is_refused():
    model = small()
    with serving(model, Arithmetic(otherwise="under a calibrated scale")) as publisher:
        with pytest.raises(NotImplementedError, match=r"q_proj.weight under a calibrated scale.*activations=True"):
            publisher.match(model, activations=True)
        assert_same_step(model, small())
        assert publisher.match(model).quantized
    with serving(model, Arithmetic(requantizes=True)) as publisher:
        with pytest.raises(NotImplementedError, match=r"quantizes model.layers.0.self_attn.q_proj.weight a second"):
            publisher.match(small())


@pytest.mark.parametrize(("block", "reason"), [((32, 32), "more than one format"), ((64, 64), "differ in how")])
def test_replicas_that_differ_are_refused(block, reason):
    with serving(model := small(), Arithmetic(64)) as publisher:
        with attached(publisher.address, checkpoint_of(model, Scheme(block)), Arithmetic(64, True), block):
            publisher.wait_for(2)
            with pytest.raises(NotImplementedError, match=reason) as error:
                publisher.match(model, activations=True)
    assert "layers.0.self_attn.q_proj.weight" in str(error.value)


def test_experts_in_a_kernel_of_their_own_cannot_have_their_inputs_rounded():
    experts = (model := small("moe")).model.layers[0].mlp.experts
    experts.forward = lambda x, *_: torch.einsum("th,eih,eji->tj", x, experts.gate_up_proj[:, :128], experts.down_proj)
    with serving(model, Arithmetic(64)) as publisher, publisher.match(model, activations=True):
        with pytest.raises(NotImplementedError, match=r"layers.0.mlp.experts.gate_up_proj is used by a kernel whose"):
            model(TOKENS)
    assert experts.forward.__name__ == "<lambda>"


def test_a_format_that_ckptsync_only_passes_on_is_refused():
    state = {"up.qweight": torch.zeros(4, 8, dtype=torch.int32), "up.scales": torch.ones(1, 8).half()}
    layer = nn.ModuleDict(dict(up=nn.Linear(32, 8, bias=False)))
    with (
        serving(layer, state=state) as publisher,
        pytest.raises(ValueError, match=r"up.weight .* does not quantize to"),
    ):
        publisher.match(layer)


def test_a_weight_that_is_used_without_its_module_is_refused_at_the_first_gradient():
    layer = nn.ModuleDict(dict(up_proj=nn.Linear(64, 64, bias=False)))
    with serving(layer) as publisher, publisher.match(layer):
        with pytest.raises(NotImplementedError, match=r"up_proj.weight got a gradient although its module was never"):
            (torch.ones(64) @ layer.up_proj.weight).sum().backward()
        assert torch.equal(layer.up_proj(torch.eye(64)).T, through_fp8(layer.up_proj.weight.detach()))


def test_bad_calls_change_nothing():
    model = small()
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, pytest.raises(TimeoutError, match="0 of 1 replica"):
        publisher.match(model, timeout=0.05)
    with serving(model) as publisher:
        with pytest.raises(ValueError, match=r"takes the trainer's nn.Module, not OrderedDict"):
            publisher.match(model.state_dict())
        with pytest.raises(ValueError, match="activations must be True or False"):
            publisher.match(model, activations="no")
        with pytest.raises(ValueError, match=r"has shape \[96, 128\], but the served model's is \[160, 128\]"):
            publisher.match(small(intermediate_size=96))
        model.v_head = nn.Linear(128, 1)
        with pytest.raises(ValueError, match=r"v_head.weight is not a tensor of the served model"):
            publisher.match(model)
        assert not any("forward" in vars(module) for module in model.modules())
        with publisher.match(model, ignore=["v_head.*"]), pytest.raises(ValueError, match="is matched already"):
            publisher.match(model, ignore=["v_head.*"])
        publisher.publish(model, ignore=["v_head.*"])
