"""`match` under torch.compile."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from ckptsync.formats.block_fp8 import BlockFp8
from ckptsync.weights.layout import Arithmetic
from tests.support.matching import serving, small, step
from tests.support.trainers import with_lora


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


def test_a_model_that_was_compiled_before_is_matched_and_then_is_not():
    model = small(num_hidden_layers=1).model.layers[0].mlp
    compiled, x = torch.compile(model, backend="eager", fullgraph=True), torch.randn(3, 128)
    plain = compiled(x)
    with serving(model) as publisher, publisher.match(compiled):
        assert torch.equal(compiled(x), model(x))
        assert not torch.equal(compiled(x), plain)
    assert torch.equal(compiled(x), plain)


@pytest.mark.long
@pytest.mark.parametrize("how", ["plain", "checkpointed", "lora"])
@pytest.mark.parametrize(("kind", "dtype"), [("dense", torch.float32), ("moe", torch.bfloat16)])
def test_layers_share_one_whole_graph(kind, dtype, how):
    """Without attention, which in transformers has a side effect that no compiled checkpoint allows."""
    model, counter = small(kind, dtype), CompileCounterWithBackend("aot_eager")
    layers = model.model.layers
    with serving(model, Arithmetic(64) if kind == "dense" else None) as publisher:
        experts = dict(target_modules=[], target_parameters=["experts.down_proj"])
        adapters = experts if kind == "moe" else dict(target_modules=["up_proj"])
        model = with_lora(model, **adapters) if how == "lora" else model
        model.enable_input_require_grads()
        publisher.match(model, activations=True)
    expected, weights = step(model), [weight for weight in model.parameters() if weight.requires_grad]
    for layer in layers:
        block = nn.Sequential(layer.post_attention_layernorm, layer.mlp)
        block = checkpoint_wrapper(block) if how == "checkpointed" else block
        layer.post_attention_layernorm, layer.mlp = nn.Identity(), torch.compile(block, backend=counter, fullgraph=True)
    logits, _ = step(model)
    assert torch.equal(logits, expected[0])
    torch.testing.assert_close([weight.grad for weight in weights], expected[1])
    assert counter.frame_count == 1


@pytest.mark.long
def test_experts_whose_inputs_are_rounded_run_outside_the_graph():
    with serving(model := small("moe", torch.bfloat16, num_hidden_layers=1), Arithmetic(64)) as publisher:
        publisher.match(model, activations=True)
    expected = step(model)
    model.model.layers[0].mlp.compile(backend="aot_eager")
    torch.testing.assert_close(step(model), expected)


@pytest.mark.long
def test_inductor_keeps_the_roundings_and_makes_the_weights_again():
    model = small(num_hidden_layers=1).model.layers[0].mlp
    x = torch.randn(3, 128, requires_grad=True)
    with serving(model) as publisher:
        publisher.match(model)
    expected = (y := model(x)), torch.autograd.grad(y.sum(), [x, *model.parameters()])
    with mock.patch.object(BlockFp8, "round_trip", autospec=True, side_effect=BlockFp8.round_trip) as made:
        y = torch.compile(model, fullgraph=True)(x)
        assert made.call_count == 3
        torch.testing.assert_close((y, torch.autograd.grad(y.sum(), [x, *model.parameters()])), expected)
        assert made.call_count == 6
