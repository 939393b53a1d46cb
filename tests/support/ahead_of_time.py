"""Compiles the kernels for one architecture, and prints their PTX as JSON.

The arguments are those of the product's own launches, caught on their way to the GPU and specialized by Triton's
own rules, so this compiles what a GPU would be given.
"""

import itertools
import json
import sys
from unittest import mock

import numpy as np
import torch

from ckptsync.formats.scheme import FP8, Scheme

ARCHITECTURES = [90, 100]


def quantize(dtype, scheme, shape=(256, 512), transposed=False):
    from ckptsync.formats import gpu

    weight = torch.empty(shape, dtype=dtype).mT if transposed else torch.empty(shape, dtype=dtype)
    with mock.patch.object(gpu, "casts_exactly", return_value=True):  # as these architectures do
        gpu.launch(weight, scheme, torch.empty(weight.shape, dtype=FP8), torch.empty(scheme.grid(weight.shape)))


def round_trip(dtype, of_activations):
    from ckptsync.formats import gpu_round_trip

    matrix = torch.empty(256, 512, dtype=dtype)
    with mock.patch.object(gpu_round_trip, "casts_exactly", return_value=True):
        if of_activations:
            gpu_round_trip.launch_groups(matrix, 128, True, torch.bfloat16, 1e-6)
        else:
            gpu_round_trip.launch_blocks(matrix, Scheme(), torch.empty_like(matrix))


def the_pass(dtype, form, view=lambda matrix: matrix):
    from tests.support.pass_checks import Host

    matrices = [view(torch.zeros(256, 512, dtype=dtype))]
    host = Host(matrices, [form])
    host.resident.launch(host.jobs(matrices))


def grouped(name, round_trip):
    from ckptsync.formats import grouped_gpu
    from ckptsync.formats.choices import GROUPED

    form, weight = GROUPED[name].of("weight"), torch.empty(256, 512, dtype=torch.bfloat16)
    given = form.kind, form.group, weight, torch.ones(1) if name == "nvfp4" else None
    if round_trip:
        grouped_gpu.round_trip(*given, torch.empty_like(weight))
    else:
        grouped_gpu.encode(*given, *form.empty(weight.shape, "cpu"))


def pack(counts):
    from tests.support.pass_checks import Host

    Host([torch.zeros(4, 4)], [torch.float32]).resident._send(np.zeros(1, int), counts)


def scatter():
    from ckptsync.device.scatter import scatter

    scatter(torch.empty(2048, dtype=torch.int64), *torch.empty(2, 2048, dtype=torch.uint8), 2000)


def sum_chunks(chosen):
    from ckptsync.device import sums

    table, count, news = (torch.empty(4, 4, dtype=torch.int64) for _ in range(3))
    sums.sum_chunks(table, chosen, count, news)


def sum_span():
    from ckptsync.device import sums

    sums.sum_span(torch.empty(5000, dtype=torch.uint8))


VARIANTS = {
    f"quantize-{dtype}-{scale}": (quantize, getattr(torch, dtype), Scheme(scale=scale))
    for dtype, scale in itertools.product(["bfloat16", "float16", "float32"], ["float", "ue8m0"])
} | {
    "quantize-for-fp16": (quantize, torch.float32, Scheme(rounding="float16")),
    "quantize-experts-64x64": (quantize, torch.bfloat16, Scheme((64, 64)), (3, 192, 576)),
    "quantize-ragged": (quantize, torch.bfloat16, Scheme((48, 100)), (201, 303)),
    "quantize-strided": (quantize, torch.bfloat16, Scheme(), (256, 512), True),
    "quantize-tiles-bfloat16": (the_pass, torch.bfloat16, Scheme()),
    "quantize-tiles-float32": (the_pass, torch.float32, Scheme(scale="ue8m0")),
    "quantize-tiles-float16": (the_pass, torch.float16, Scheme((64, 64), rounding="float16")),
    "quantize-tiles-ragged": (the_pass, torch.bfloat16, Scheme((48, 100))),
    "quantize-tiles-strided": (the_pass, torch.bfloat16, Scheme(), torch.t),
    "round-trip-weights": (round_trip, torch.bfloat16, False),
    "round-trip-activations": (round_trip, torch.bfloat16, True),
    "cast-bytes": (the_pass, torch.uint8, torch.uint8),
    "cast-same": (the_pass, torch.bfloat16, torch.bfloat16),
    "cast-to-bfloat16": (the_pass, torch.float32, torch.bfloat16),
    "cast-to-float16": (the_pass, torch.bfloat16, torch.float16),
    "cast-to-float32": (the_pass, torch.float16, torch.float32),
    "cast-strided": (the_pass, torch.float32, torch.bfloat16, torch.t),
    "cast-ragged": (the_pass, torch.float32, torch.float32, lambda matrix: matrix[:, 3:]),
    **{f"grouped-{name}": (grouped, name, False) for name in ("mxfp8", "int4", "nvfp4", "mxfp4")},
    "grouped-nvfp4-round-trip": (grouped, "nvfp4", True),
    "pack-changes": (pack, np.ones(1, int)),
    "pack-tiles": (pack, None),
    "scatter": (scatter,),
    "sum-chunks": (sum_chunks, None),
    "sum-chosen": (sum_chunks, torch.empty(2, dtype=torch.int64)),
    "sum-span": (sum_span,),
}


def compile_variant(name, architecture):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    launch, *launch_args = VARIANTS[name]
    with mock.patch.object(JITFunction, "run", autospec=True) as run:
        launch(*launch_args)
    (kernel, *args), kwargs = run.call_args
    kwargs = {key: value for key, value in kwargs.items() if key not in ("grid", "warmup")}

    target = GPUTarget("cuda", architecture, 32)
    backend = make_backend(target)
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*args, **kwargs)
    options, *signature = kernel._pack_args(backend, kwargs, *bound)
    result = triton.compile(ASTSource(kernel, *signature), target, vars(options))
    return {"ptx": result.asm["ptx"], "cubin_bytes": len(result.asm["cubin"])}


if __name__ == "__main__":
    print(json.dumps({name: compile_variant(name, int(sys.argv[1])) for name in VARIANTS}))
