"""Checks of the grouped formats' Triton kernels. They join device_checks' list."""

import torch

from ckptsync.checkpoint import compressed
from ckptsync.formats import grouped_gpu
from tests.support.device_checks import check, counting, randn, raw, synced
from tests.support.grouped import FORMS, VIEWS, assert_as_reference, hard_weights, measured
from tests.support.modules import holding


@check(FORMS)
def grouped_kernels_match_the_reference(device, name):
    with counting(grouped_gpu, "round_trip") as launches:
        for view, dtype in zip(VIEWS, (torch.bfloat16, torch.float32, torch.float16, torch.bfloat16), strict=True):
            assert_as_reference(FORMS[name], view(randn(259, 515).to(device, dtype))[:7])
    assert launches.call_count == 3 * len(VIEWS)

    weight = torch.ones(3, 256, device=device)
    statistics, weight[2, 0] = measured(FORMS[name], weight), torch.nan
    assert FORMS[name].encode(weight, (0, 0), statistics) is None
    FORMS[name].round_trip(weight, statistics, out := torch.empty_like(weight, dtype=torch.bfloat16))
    assert out.isnan().sum() == out[2].isnan().sum() == FORMS[name].group


@check(FORMS)
def grouped_kernels_take_every_bf16_value(device, name):
    for weight in hard_weights(FORMS[name].group):
        assert_as_reference(FORMS[name], weight.to(device), [torch.bfloat16])


@check(["int4", "nvfp4"])
def grouped_weights_sync_from_the_device(device, name):
    def checkpoint(weight):
        *tensors, _ = form.reference(weight, form.overall(statistics := compressed.measure(form, weight)))
        return dict(zip(form.tensors, [*tensors, form.from_statistics(form.tensors[2], statistics)], strict=True))

    form = FORMS[name].of("up.weight")
    module = holding(checkpoint(randn(16, 256))).to(device)
    with synced(module) as publisher:
        for seed in (1, 2):
            publisher.publish({"up.weight": randn(16, 256, seed=seed).to(device)})
            for key, tensor in checkpoint(randn(16, 256, seed=seed)).items():
                assert torch.equal(raw(module.state_dict()[key]), raw(tensor))
