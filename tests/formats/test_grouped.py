"""MXFP8, INT4, NVFP4 and MXFP4 against the compressed-tensors library and vLLM's own quantizer."""

import pytest
import torch

from ckptsync.errors import InputError
from ckptsync.formats.choices import GROUPED, recognize
from tests.support.grouped import FORMS, VIEWS, assert_as_reference, hard_weights, measured, raw, their_tensors

each_format = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def checkpoint(form, weight):
    statistics = measured(form, weight)
    tensors = form.encode(weight, (0, 0), statistics)
    tensors += [form.from_statistics(name, statistics) for name in form.tensors[2:]]
    return dict(zip(form.tensors, tensors, strict=True))


def assert_as_theirs(form, weight):
    ours, theirs = checkpoint(form, weight), their_tensors(form.name, weight, form.group)
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(raw(ours[name]), raw(tensor)), name
    assert recognize("weight", theirs, theirs, form.rounding) == form


@each_format
def test_a_checkpoint_is_the_makers_bit_for_bit(form):
    for weight in hard_weights(form.group):
        assert_as_theirs(form, weight)
        assert_as_reference(form, weight)


@pytest.mark.parametrize("name", GROUPED)
def test_so_is_one_in_float16(name):
    weight = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)).half()
    for factor in (0.02, 1, 300):
        assert_as_theirs(GROUPED[name].of("weight", rounding="float16"), weight * factor)


@each_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_kernel_takes_any_dtype_and_strides(form, dtype):
    weight = torch.randn(259, 515, generator=torch.Generator().manual_seed(0)).to(dtype)
    for view in VIEWS:
        assert_as_reference(form, view(weight))


@pytest.mark.parametrize("name", GROUPED)
def test_a_round_trip_is_near_the_weight(name):
    form, weight = FORMS[name], 0.02 * torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    form.round_trip(weight, measured(form, weight), out := torch.empty_like(weight))
    assert 0.01 < (out - weight).norm() / weight.norm() < (0.03 if name == "mxfp8" else 0.125)


@each_format
@pytest.mark.parametrize("value", [torch.nan, -torch.inf, 3.4e38])
def test_a_weight_that_is_not_finite_in_bf16_is_not_encoded(form, value):
    weight = torch.ones(9, 256)
    statistics = measured(form, weight)
    weight[8, 255] = value
    assert form.encode(weight, (0, 0), statistics) is None
    form.round_trip(weight, statistics, out := torch.empty_like(weight))
    assert out.isnan().nonzero().tolist() == [[8, column] for column in range(256 - form.group, 256)]


def test_other_layouts_of_the_same_names_are_not_taken_for_these():
    theirs = their_tensors("int4", torch.ones(8, 256, dtype=torch.bfloat16), 32)
    for other in (
        theirs | {"weight_zero_point": torch.zeros(1, 8, dtype=torch.int32)},
        theirs | {"weight_scale": theirs["weight_scale"][:, :1]},
        theirs | {"weight_scale": theirs["weight_scale"].float()},
    ):
        assert recognize("weight", other, other, "bfloat16") is None


@pytest.mark.parametrize(
    ("name", "tensor", "byte", "fault"),
    [("mxfp8", 0, 0x7F, "NaN"), ("mxfp4", 1, 0xFF, "NaN"), ("nvfp4", 1, 0xB8, "negative"), ("nvfp4", 2, 0, "zero")],
)
def test_bad_tensors_of_another_quantizer_are_refused(name, tensor, byte, fault):
    form = FORMS[name]
    own, values = list(checkpoint(form, torch.ones(2, 64)).items())[tensor]
    form.check(own, values, (0,) * values.dim())
    values.view(torch.uint8).fill_(byte)
    with pytest.raises(InputError, match=f"{own} has .* {fault}"):
        form.check(own, values, (0,) * values.dim())
