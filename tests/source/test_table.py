import copy
import gc
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from ckptsync import SyncError, calibrate_kv
from ckptsync.source.calibration import Calibration
from ckptsync.source.fit import Fit
from ckptsync.source.named import Named
from ckptsync.source.read import stream
from ckptsync.source.table import Reader
from tests.support.trainers import Rereader, catalog_of, fused_experts, with_lora


def network():
    return nn.Sequential(OrderedDict(a=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), b=nn.Linear(4, 4)))


def primed(source, *served, **arguments):
    rereader = Rereader(*served)
    outline = rereader.read(source, quick=False, **arguments).outline
    assert rereader.read(source, quick=True, **arguments).outline is outline
    return rereader, outline


def hooked(model):
    model.a.register_state_dict_pre_hook(lambda *_: None)
    return model


def checkpointed(model):
    model.a = checkpoint_wrapper(model.a)
    return model


def tied(model):
    model.b.weight = model.a.weight
    return model


def with_gaps(model):
    model.register_module("absent", None)
    model.register_parameter("unused", None)
    model.register_buffer("cache", torch.ones(3, device="meta"), persistent=False)
    return model


def flat(model):
    memory = torch.randn(33)
    return model.state_dict() | {"a.weight": memory[1:17].view(4, 4).T, "b.weight": memory[17:].view(4, 4)}


@pytest.mark.parametrize(
    "make",
    [
        *(hooked, checkpointed, tied, with_gaps, flat, nn.DataParallel, nn.Module.state_dict),
        lambda model: model,
        lambda model: torch.compile(model, backend="eager"),
        lambda model: dict(tied(model).named_parameters(remove_duplicate=False)),
        lambda model: list(model.state_dict().items()),
        lambda model: model.state_dict().items(),
    ],
)
def test_fresh_tensors_of_the_same_form_are_read_the_quick_way(make):
    rereader, outline = primed(make(network()), network().state_dict())
    assert rereader.read(make(network()), quick=True).outline is outline


@pytest.mark.parametrize("transposed", [False, True])
def test_fused_experts_are_read_the_quick_way(transposed):
    fused, served = fused_experts(8, 4, transposed)  # the first is square, and waits for the second
    rereader, outline = primed(fused, served)
    table = rereader.read({name: tensor + 1 for name, tensor in fused.items()}, quick=True)
    assert table.outline is outline
    assert [shard.name for shard in table[-2:]] == [table[10].name, table[-1].name]


def test_ignored_values_and_kv_scales_are_read_the_quick_way():
    def arguments(scale):
        return dict(ignore=["head.*"], kv_scales=[Named("k_scale", torch.tensor(scale), buffer=True, persistent=False)])

    model = network()
    served = model.state_dict() | {"k_scale": torch.ones(1)}
    model.head = nn.Linear(4, 1)
    rereader, outline = primed(model, served, **arguments(1.0))
    model.head.weight.untyped_storage().resize_(0)
    table = rereader.read(model, quick=True, **arguments(2.0))
    assert (table.outline is outline, table[-1].tensor.item()) == (True, 2.0)
    assert len(rereader.read(model, quick=False, ignore=["head.*"])) == len(table) - 1
    with pytest.raises(SyncError, match=r"head\.weight is not a tensor of the served model"):
        rereader.read(model)


class Wrapping(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


def shrunk(size):
    tensor = torch.ones(4, 4)
    tensor.untyped_storage().resize_(size)
    return tensor


def moved_past_its_end():
    tensor = torch.ones(20)[4:].view(4, 4)
    tensor.untyped_storage().resize_(64)
    return tensor


@pytest.mark.parametrize("as_module", [False, True])
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: shrunk(0), "it was freed"),
        (lambda: shrunk(60), "it was freed"),
        (moved_past_its_end, "it was freed"),
        (lambda: torch.ones(4, 4, device="meta"), "meta tensor"),
        (lambda: torch.ones(4, 4).to_sparse(), "sparse or nested"),
        (lambda: torch.ones(4, 4).as_subclass(Wrapping), "not in memory of its own"),
        (nn.UninitializedBuffer, "uninitialized"),
        (lambda: 3, "not a torch.Tensor"),
    ],
)
def test_a_later_call_refuses_a_tensor_without_memory(make, reason, as_module):
    state = {"w": torch.ones(4, 4)}
    source = nn.Module() if as_module else state
    if as_module:
        source._buffers = state
    rereader, outline = primed(source, state)
    state["w"] = make()
    with pytest.raises(SyncError, match=reason):
        rereader.read(source)
    state["w"] = torch.ones(4, 4)
    assert rereader.read(source).outline is outline


def test_an_empty_tensor_may_turn_out_to_be_a_placeholder():
    state, reader, catalog = {"w": torch.ones(0)}, Reader(), catalog_of({"w": torch.ones(4)}, ignored=["w"])
    reader.read(stream(state), Fit(catalog))
    state["w"].ds_numel = 4
    with pytest.raises(SyncError, match="ZeRO-3"):
        reader.read(stream(state), Fit(catalog))


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state | {"x": state["x"].T},
        lambda state: state | {"x": state["x"].bfloat16()},
        lambda state: state | {"x": state["x"][:1]},
        lambda state: state | {"x": torch._neg_view(state["x"])},
        lambda state: state | {"z": state["z"].conj()},
        lambda state: state | {"x": state["y"]},
        lambda state: state | {"x": state["y"].detach()},
        lambda state: dict(reversed(state.items())),
        lambda state: {"y": state["x"], "x": state["y"], "z": state["z"]},
        lambda state: {"x": state["x"]},
    ],
)
def test_a_mapping_of_another_form_gets_another_outline(change):
    state = {"x": torch.randn(2, 2), "y": torch.randn(2, 2), "z": torch.randn(2, dtype=torch.complex64)}
    rereader, outline = primed(state, state)
    changed = rereader.read(change(state)).outline
    assert changed is not outline
    assert rereader.read(change(state), quick=True).outline is changed
    assert rereader.read(state).outline is not changed


def swap(model, state, prefix, _):
    state["a.weight"], state["b.weight"] = state["b.weight"], state["a.weight"]


class Swapping(nn.Sequential):
    def state_dict(self, **arguments):
        swap(self, state := super().state_dict(**arguments), "", None)
        return state


def override(model):
    swapping = Swapping(OrderedDict(model.named_children()))
    model.state_dict = swapping.state_dict


def turn_into_buffer(model):
    bias = model.b.bias.detach()
    del model.b.bias
    model.b.register_buffer("bias", bias)


def replace_before_saving(module, *_):
    module.weight = nn.Parameter(module.weight.detach().T)


@pytest.mark.parametrize(
    ("change", "same_outline"),
    [
        (lambda model: setattr(model.a, "weight", nn.Parameter(torch.ones(4, 4))), True),
        (lambda model: setattr(model.a.weight, "data", torch.ones(4, 4)), True),
        (lambda model: setattr(model, "a", nn.Linear(4, 4)), True),
        (lambda model: model.requires_grad_(False), True),
        (lambda model: model.register_state_dict_post_hook(swap), True),
        (lambda model: setattr(model, "__class__", Swapping), True),
        (override, True),
        (lambda model: setattr(model, "a", nn.Linear(4, 4, bias=False)), False),
        (lambda model: setattr(model.a, "bias", None), False),
        (lambda model: model.add_module("a", model._modules.pop("a")), False),
        (lambda model: model.norm._non_persistent_buffers_set.add("running_mean"), False),
        (nn.Module.bfloat16, False),
        (turn_into_buffer, False),
        (tied, False),
    ],
)
def test_a_later_call_follows_changes_to_a_module(change, same_outline):
    model = network()
    rereader, outline = primed(model, model.state_dict())
    change(model)
    assert (rereader.read(model).outline is outline) == same_outline


def test_a_hook_runs_once_in_each_call():
    model = network()
    reader, catalog = Reader(), catalog_of(model.state_dict())
    reader.read(stream(model), Fit(catalog))
    model.a.register_state_dict_pre_hook(replace_before_saving)
    strides = [reader.read(stream(model), Fit(catalog))[0].tensor.stride() for _ in range(3)]
    assert strides == [(1, 4), (4, 1), (1, 4)]


def test_a_later_call_refuses_what_has_been_added_to_a_module():
    model = with_gaps(network())
    rereader, _ = primed(model, network().state_dict())
    model.unused = nn.Parameter(torch.ones(1))
    with pytest.raises(SyncError, match="unused is not a tensor of the served model"):
        rereader.read(model)
    model.unused, model.absent = None, nn.Linear(1, 1)
    with pytest.raises(SyncError, match=r"absent\.weight is not a tensor of the served model"):
        rereader.read(model)
    model.absent = nn.Sequential(model)
    with pytest.raises(SyncError, match="contains itself"):
        rereader.read(model)


def test_a_later_call_asks_fused_experts_how_they_are_arranged():
    fused, served = fused_experts(4, 4)
    model = nn.ModuleDict({"mlp": nn.ModuleDict({"experts": nn.Module()})})
    experts = model.mlp.experts
    experts.down_proj, experts.is_transposed = nn.Parameter(fused["mlp.experts.down_proj"]), False
    rereader, outline = primed(model, served)
    experts.is_transposed = True
    assert rereader.read(model).outline is not outline
    experts.gate_up_proj = nn.Parameter(fused["mlp.experts.gate_up_proj"].mT)
    rereader.read(model)
    experts.is_concatenated = False
    with pytest.raises(SyncError, match="interleaved"):
        rereader.read(model)


def test_a_copy_of_a_calibrated_transformers_model_is_read_the_quick_way():
    from ckptsync.selftest.models import random_model

    sizes = dict(vocab_size=8, hidden_size=8, intermediate_size=8, num_attention_heads=2, num_key_value_heads=2)
    model = random_model("llama", sizes | dict(num_hidden_layers=2), seed=0)
    calibrate_kv(model)
    model = copy.deepcopy(model)
    gc.collect()  # so that only the copy's observers are left
    primed(model, model.state_dict())
    paths = [f"model.layers.{layer}.self_attn.{part}_scale" for layer in range(2) for part in "qkv"]
    assert list(Calibration(model).readings) == paths


def test_adapters_are_read_anew_at_each_call():
    model = network()
    rereader, plain = primed(model, copy.deepcopy(model.state_dict()))
    adapted = with_lora(model, target_modules=["a"])
    outline = rereader.read(model).outline
    assert outline is not plain
    model.a.scaling["default"] *= 2
    assert rereader.read(model).outline is outline
    with adapted.disable_adapter():
        assert rereader.read(model).outline == plain


def test_a_model_that_the_source_does_not_fit_is_refused_at_each_call():
    state = {"x": torch.ones(2), "y": torch.ones(2)}
    rereader, outline = primed(state, state, {"x": torch.ones(2), "y": torch.ones(3)})
    [reason] = rereader.fit.unfit.values()
    assert "y has shape [2]" in reason
    assert rereader.read({"x": torch.ones(2)}).outline is not outline
    assert not rereader.fit.unfit


def test_another_catalog_gets_another_outline():
    state = {"x": torch.ones(2)}
    rereader, outline = primed(state, state)
    assert rereader.reader.read(stream(state), Fit(catalog_of(state))).outline is not outline
    with pytest.raises(SyncError, match="x is not a tensor of the served model"):
        rereader.reader.read(stream(state), Fit(catalog_of({"y": torch.ones(2)})))


def test_a_refusal_comes_after_the_source_is_read_to_its_end():
    source = stream({"stranger": torch.ones(2), "x": torch.ones(2)})
    with pytest.raises(SyncError, match="stranger"):
        Reader().read(source, Fit(catalog_of({"x": torch.ones(2)})))
    assert not list(source.tensors)


def test_the_table_keeps_the_tensors_alive_and_the_reader_does_not():
    model, reader, catalog = network(), Reader(), catalog_of(network().state_dict())
    reader.read(stream(model), Fit(catalog))
    table = reader.read(stream(model), Fit(catalog))
    module, memory = weakref.ref(model), weakref.ref(model.a.weight.untyped_storage())
    gc.disable()
    try:
        model.a.weight.data = torch.ones(4, 4)
        del model
        assert (module(), memory() is None) == (None, False)
        del table
        assert memory() is None
    finally:
        gc.enable()
