"""Compiles the kernels for one architecture, and prints their PTX as JSON.

The arguments are those of the product's own launches, caught on their way to the GPU and specialized by Triton's
own rules, so this compiles what a GPU would be given.
"""

import itertools
import json
import sys
from unittest import mock

import torch

from ckptsync.quant.scheme import FP8, Scheme

ARCHITECTURES = [90, 100]


def quantize(dtype, scheme, diff, shape=(256, 512), transposed=False):
    from ckptsync.quant import gpu

    weight = torch.empty(shape, dtype=dtype).mT if transposed else torch.empty(shape, dtype=dtype)
    bitmap = torch.empty(gpu.bitmap_words(weight.shape, scheme), dtype=torch.int16) if diff else None
    with mock.patch.object(gpu, "_casts_exactly", return_value=True):  # as these architectures do
        gpu.launch(weight, scheme, torch.empty(weight.shape, dtype=FP8), torch.empty(scheme.grid(weight.shape)), bitmap)


def diff():
    from ckptsync.device import changes

    changes.diff(*torch.empty(2, 8192, dtype=torch.uint8), torch.empty(512, dtype=torch.int16))


def scatter():
    from ckptsync.device.scatter import scatter

    scatter(torch.empty(2048, dtype=torch.int64), *torch.empty(2, 2048, dtype=torch.uint8), 2000)


def sum_chunks():
    from ckptsync.device import sums

    sums.sum_chunks(torch.empty(4, 3, dtype=torch.int64), torch.empty(4, dtype=torch.int64))


def sum_span():
    from ckptsync.device import sums

    sums.sum_span(torch.empty(5000, dtype=torch.uint8))


VARIANTS = {"diff": (diff,), "scatter": (scatter,), "sum-chunks": (sum_chunks,), "sum-span": (sum_span,)}
for diffs, kind in enumerate(["quantize", "quantize-diff"]):
    for dtype, scale in itertools.product(["bfloat16", "float16", "float32"], ["float", "ue8m0"]):
        VARIANTS[f"{kind}-{dtype}-{scale}"] = (quantize, getattr(torch, dtype), Scheme(scale=scale), diffs)
    VARIANTS[f"{kind}-for-fp16"] = (quantize, torch.float32, Scheme(rounding="float16"), diffs)
    VARIANTS[f"{kind}-experts-64x64"] = (quantize, torch.bfloat16, Scheme((64, 64)), diffs, (3, 192, 576))
    VARIANTS[f"{kind}-ragged"] = (quantize, torch.bfloat16, Scheme((48, 100)), diffs, (201, 303))
    VARIANTS[f"{kind}-strided"] = (quantize, torch.bfloat16, Scheme(), diffs, (256, 512), True)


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
