"""Checks of the kernels that go to FP8 and back, for the CPU, Triton's interpreter and a GPU."""

import torch

from ckptsync.formats import activations, reference
from ckptsync.formats.block_fp8 import BlockFp8
from ckptsync.formats.gpu import hard_sample
from ckptsync.formats.scaled_fp8 import PER_CHANNEL, PER_TENSOR, ScaledFp8, Scaling
from ckptsync.formats.scheme import Scheme
from tests.support.device_checks import CHECKS, DTYPES, SCALES, check, randn, raw


def dequantized(values, scales, block):
    rows, cols = (torch.arange(size) // side for size, side in zip(values.shape, block, strict=True))
    return values.float() * scales[rows][:, cols]


@check(DTYPES, SCALES)
def round_trip_of_blocks_is_the_dequantized_reference(device, dtype, scale):
    for weight, block in ((hard_sample()[:, :256], (128, 128)), (randn(70, 101).T, (48, 64))):
        weight, scheme = weight.to(dtype), Scheme(block, scale)
        out = torch.empty(weight.shape, dtype=dtype, device=device)
        BlockFp8.of("weight", scheme).round_trip(weight.to(device), None, out)
        assert torch.equal(raw(out), raw(dequantized(*reference.quantize(weight, scheme), block).to(dtype)))


@check([PER_TENSOR, PER_CHANNEL, (32, 32)], ["plain", "compressed-tensors"])
def round_trip_under_wide_scales_is_the_dequantized_encoding(device, block, method):
    form = ScaledFp8("weight", ("weight", "weight_scale"), scaling=Scaling(block, "bfloat16", method))
    weight, out = randn(70, 101), torch.empty(70, 101, device=device)
    form.measure(statistics := form.statistics(weight.shape).to(device), weight.to(device), (0, 0))
    form.round_trip(weight.to(device), statistics, out)
    [values] = form.encode(weight, (0, 0), statistics.cpu())
    assert torch.equal(out.cpu(), dequantized(values, form.from_statistics("weight_scale", statistics.cpu()), block))


@check(DTYPES, [False, True])
def round_trip_of_activations_is_the_reference(device, dtype, ue8m0):
    x = torch.cat([randn(5, 300) * torch.tensor([[0], [1e-5], [1e-2], [1], [900]]), hard_sample()[-40:, :300]]).to(
        dtype
    )
    for group, engine in ((128, torch.bfloat16), (300, torch.bfloat16), (32, torch.float16)):
        result = activations.rounded(x.to(device).view(5, 9, 300), group, ue8m0, engine)
        assert torch.equal(result.cpu().view(45, 300), activations.reference(x, group, ue8m0, engine).to(dtype))


@check([float("nan"), float("inf")])
def round_trip_does_not_hide_a_value_that_is_not_finite(device, value):
    weight, out = randn(8, 128).to(device), torch.empty(8, 128, device=device)
    weight[3, 5] = value
    BlockFp8.of("weight", Scheme()).round_trip(weight, None, out)
    assert not out[3, 5].isfinite()
    assert not activations.rounded(weight, 128, False, torch.bfloat16)[3, 5].isfinite()


ROUND_TRIPS = {label: function for label, function in CHECKS.items() if label.startswith("round_trip")}
