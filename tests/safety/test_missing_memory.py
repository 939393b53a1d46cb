"""A tensor without memory is refused by name, in a source and in a target, and nothing reads or writes through it."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import ckptsync
from ckptsync.engines.module import ModuleEngine
from tests.cli.test_status import replicas
from tests.support.modules import Served, assert_holds, holding, nudged, weights
from tests.support.trainers import fused_experts, with_lora

A, B = weights(1), weights(2)


def resized(tensor, nbytes=0):
    tensor.untyped_storage().resize_(nbytes)
    return tensor


def fake(tensor):
    with FakeTensorMode():
        return torch.empty(tensor.shape)


def partitioned(tensor):
    """As DeepSpeed leaves a parameter."""
    parameter = nn.Parameter(torch.empty(0))
    parameter.ds_numel = tensor.numel()
    return parameter


FAULTS = {
    "freed": (lambda tensor: resized(tensor.clone()), "needs .* was freed"),
    "cut short": (lambda tensor: resized(tensor.clone(), tensor.nbytes - 4), "needs .* was freed"),
    "a view past the end": (lambda t: resized(torch.stack([t, t], -1)[..., 1], 2 * t.nbytes - 4), "needs .* was freed"),
    "meta": (lambda tensor: tensor.to("meta"), "is .*meta"),
    "lazy": (lambda tensor: nn.UninitializedParameter(), "is uninitialized"),
    "fake": (fake, "is a FakeTensor"),
    "ZeRO-3": (partitioned, "is a placeholder of DeepSpeed"),
}
EMPTY = {"empty": (lambda tensor: torch.empty(0), "is empty")}


@pytest.fixture(scope="module")
def rig():
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(module := Served(), publisher.address):
        yield publisher, module


@pytest.fixture
def publisher():
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher:
        yield publisher


def as_module(state):
    module = holding(state | {"up.weight": B["up.weight"]})
    module.up._buffers["weight"] = state["up.weight"]
    return module


@pytest.mark.parametrize("fault", FAULTS | EMPTY)
def test_a_source_without_memory_is_refused_in_any_form(rig, fault):
    (publisher, module), (spoil, message) = rig, (FAULTS | EMPTY)[fault]
    publisher.publish(A)
    source = B | {"up.weight": spoil(B["up.weight"])}
    for form in (dict, as_module, lambda state: iter(state.items())):
        for wait in (True, False):
            with pytest.raises(ckptsync.SyncError, match=f"up.weight {message}"):
                publisher.publish(form(source), wait=wait)
    assert_holds(module, A)


def test_a_view_that_needs_less_memory_than_its_size_is_taken(rig):
    publisher, module = rig
    publisher.publish(state := A | {"up.weight": torch.full((1,), 0.5).expand(300, 256)})
    assert_holds(module, state | {"up.weight": torch.full((300, 256), 0.5)})


def test_freed_experts_are_refused(publisher):
    fused, served = fused_experts(8, 6)
    resized(fused["mlp.experts.down_proj"])
    with ckptsync.attach(holding(served), publisher.address), pytest.raises(ValueError, match="down_proj needs"):
        publisher.publish(fused)


@pytest.mark.parametrize("part", ["lora_A.default", "lora_B.default", "base_layer"])
def test_a_freed_lora_factor_or_base_is_refused(publisher, part):
    model = with_lora(nn.Sequential(nn.Linear(16, 16)), target_modules=["0"])
    resized(model.get_submodule(f"base_model.model.0.{part}").weight)
    with (
        ckptsync.attach(nn.Sequential(nn.Linear(16, 16)), publisher.address),
        pytest.raises(ckptsync.SyncError, match=f"0.{part}.weight needs .* was freed"),
    ):
        publisher.publish(model)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_target_without_memory_cannot_attach(publisher, fault):
    module, (spoil, message) = Served(), FAULTS[fault]
    module._parameters["gain"] = spoil(A["gain"])
    with pytest.raises(ckptsync.SyncError, match=f"gain {message}"):
        ckptsync.attach(module, publisher.address)


def test_a_target_with_an_emptied_tensor_takes_no_source_that_has_values_for_it(publisher):
    module = Served()
    module.gain.data = torch.empty(0)
    with ckptsync.attach(module, publisher.address):
        with pytest.raises(ckptsync.SyncError, match=r"gain has shape \[256\], but is empty in the served model"):
            publisher.publish(A)
        publisher.publish(state := A | {"gain": torch.empty(0)})
    assert_holds(module, state)


@pytest.mark.parametrize("new", [nudged(A), B], ids=["patch", "reload"])
@pytest.mark.parametrize("when", ["before", "staged", "paused"])
def test_no_commit_touches_a_target_that_was_freed_after_it_attached(publisher, monkeypatch, new, when):
    module, step = Served(), ModuleEngine.step

    def free_and_step(engine, name, *args):
        if name == {"staged": "prepare", "paused": "write"}.get(when):
            resized(module.up.weight)
        return step(engine, name, *args)

    with ckptsync.attach(module, publisher.address):
        publisher.publish(A)
        down = module.down.weight.view(torch.uint8).clone()
        monkeypatch.setattr(ModuleEngine, "step", free_and_step)
        if when == "before":
            resized(module.up.weight)
        with pytest.raises(ckptsync.SyncError, match=r"storage of up\.weight was freed"):
            publisher.publish(new, timeout=30)
    assert torch.equal(module.down.weight.view(torch.uint8), down)


def test_verify_does_not_read_a_freed_target(publisher):
    with ckptsync.attach(module := Served(), publisher.address):
        publisher.publish(A)
        resized(module.up.weight)
        [replica] = replicas(publisher.address, "--verify")
    assert "up.weight" in replica["check"]["problem"]
