"""Experts fused in 3-D arrive under the served name of each."""

import pytest
import torch
from torch import nn

import ckptsync
from ckptsync import SyncError
from ckptsync.checkpoint.stacks import find_stacks, split
from tests.models.families import make_model, save
from tests.models.unusual import FAMILIES
from tests.support.models import tensors_of
from tests.support.modules import as_bytes, holding
from tests.support.trainers import assert_gives, fused_experts, published

SIZES = {"oblong": (10, 3), "square gate_up": (6, 3), "square down": (6, 6)}


def as_module(tensors, **flags):
    experts = nn.ParameterDict({name.rpartition(".")[2]: tensor for name, tensor in tensors.items()})
    vars(experts).update(flags)
    return nn.ModuleDict({"mlp": nn.ModuleDict({"experts": experts})})


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("sizes", SIZES)
def test_either_orientation_is_split_into_views(sizes, transposed, backwards):
    fused, served = fused_experts(*SIZES[sizes], transposed)
    fused = dict(sorted(fused.items(), reverse=backwards))
    assert_gives(fused, served)
    memory = {tensor.untyped_storage().data_ptr() for tensor in fused.values()}
    assert {shard.tensor.untyped_storage().data_ptr() for shard in published(fused, served)} == memory


def test_a_square_tensor_survives_an_iterable_that_reuses_its_buffer():
    fused, served = fused_experts(*SIZES["square gate_up"], transposed=True)

    def reusing():
        buffer = torch.empty(1000)
        for name, tensor in fused.items():
            yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)

    assert_gives(reusing(), served)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_square_tensor_alone_needs_its_modules_flag(transposed):
    fused, served = fused_experts(*SIZES["square down"], transposed)
    down = {"mlp.experts.down_proj": fused["mlp.experts.down_proj"]}
    for source in (down, as_module(down)):
        with pytest.raises(SyncError, match=r"down_proj has the square shape \[4, 6, 6\].* other fused tensor"):
            published(source, served)
    assert_gives(as_module(down, is_transposed=transposed), {n: t for n, t in served.items() if "down" in n})


def test_experts_that_no_worker_wants_are_left_out():
    fused, served = fused_experts(*SIZES["square down"], transposed=True)
    elsewhere = [name for name in served if ".0." in name or ".1." in name]
    given = {shard.name: shard.tensor for shard in published(fused, served, ignored=elsewhere)}
    assert given.keys() == served.keys() - elsewhere
    assert all(torch.equal(tensor, served[name]) for name, tensor in given.items())
    assert published(fused, served, ignored=list(served)) == []


def test_a_served_model_that_keeps_them_fused_gets_them_fused():
    fused, _ = fused_experts(*SIZES["oblong"])
    assert_gives({f"module.{name}": tensor for name, tensor in fused.items()}, fused)


def test_granites_stacks_are_split_too():
    fused, served = fused_experts(*SIZES["square gate_up"])
    assert_gives(
        dict(zip(["mlp.input_linear.weight", "mlp.output_linear.weight"], fused.values(), strict=True)), served
    )


@pytest.mark.parametrize("name", ["qwen3-vl-moe", "qwen3-vl-moe-transposed", "gemma4-moe", "llama4", "granite-moe"])
def test_a_model_whose_checkpoint_has_stacks_gives_their_matrices(name, tmp_path):
    model = make_model(FAMILIES[name], 0)
    stacked = tensors_of(save(FAMILIES[name], model, tmp_path))
    served = dict(split(stacked.items(), find_stacks(stacked)))
    assert any(name.endswith(".experts.3.up_proj.weight") for name in served)
    assert_gives(tmp_path, served)
    given = {
        shard.name: shard.tensor for shard in published(model, served, ignored=["lm_head.weight"] * ("gemma" in name))
    }
    assert [name for name in served if not torch.equal(given[name], served[name])] == []


def in_block_fp8(width, transposed):
    """Stacks with their scales, the matrices that they stand for, and a module that serves those."""
    stacks, served = {}, {}
    for name, stack in fused_experts(384, width)[0].items():
        for own, tensor in zip([name, f"{name}_scale_inv"], ckptsync.quantize(stack), strict=True):
            stacks[own] = tensor.mT.contiguous() if transposed else tensor
    for name, matrix in fused_experts(384, width)[1].items():
        served[name], served[f"{name}_scale_inv"] = ckptsync.quantize(matrix)
    return stacks, served, holding({name: torch.ones(t.shape).to(t.dtype) for name, t in served.items()})


@pytest.mark.parametrize("transposed", [False, True])
def test_stacks_in_block_fp8_are_split_with_their_scales(transposed):
    stacks, served, module = in_block_fp8(256, transposed)
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(module, publisher.address):
        publisher.publish(stacks)
        with pytest.raises(SyncError, match="comes without its scales"):
            publisher.publish({name: stack for name, stack in stacks.items() if "scale" not in name})
    assert as_bytes(module.state_dict()) == as_bytes(served)


def test_they_are_refused_if_a_block_lies_across_gate_and_up():
    stacks, _, module = in_block_fp8(200, transposed=False)  # its scales have as many rows as those of the two apart
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(module, publisher.address):
        with pytest.raises(SyncError, match=r"gate_up_proj is .* only in the served model's FP8 blocks"):
            publisher.publish(stacks)


FUSED, SERVED = fused_experts(*SIZES["oblong"])
GATE_UP = "mlp.experts.gate_up_proj"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (as_module(FUSED, is_concatenated=False), "gate_up_proj is interleaved"),
        (FUSED | {f"{GATE_UP}_bias": torch.zeros(4, 6)}, "gate_up_proj_bias is not a tensor of the served model"),
        (as_module(FUSED, is_transposed=True), r"has shape \[4, .*\] and is_transposed=True"),
        ({GATE_UP: FUSED[GATE_UP][:, :4]}, r"gate_up_proj has shape \[4, 4, 10\], but .* is \[3, 10\]"),
        ({GATE_UP: FUSED[GATE_UP][2:]}, "holds 2 experts.* make it a DTensor"),
        ({GATE_UP: FUSED[GATE_UP].repeat(2, 1, 1)}, "holds 8 experts"),
        ({GATE_UP: FUSED[GATE_UP].to(torch.float8_e4m3fn)}, "float8_e4m3fn.* Publish them unquantized"),
        ({GATE_UP: FUSED[GATE_UP].to("meta")}, "gate_up_proj is a meta"),
        (FUSED | SERVED, "experts.0.gate_proj.weight comes twice in the source, the first time as .*gate_up_proj"),
        ({"other.experts.down_proj": FUSED[GATE_UP]}, "other.experts.down_proj is not a tensor .* nearest"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_stack_that_cannot_be_split_for_certain_is_refused(source, message):
    with pytest.raises(SyncError, match=message):
        published(source, SERVED)
