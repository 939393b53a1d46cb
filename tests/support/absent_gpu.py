"""Lets vLLM's real CUDA platform choose and post-process its kernels where there is no GPU. Its tensors are the host's.

What is imitated is the driver, NVML, the process groups, and two native functions of DeepGEMM: the one that packs
scales, and the product from which MLA derives its matrices. It changes the process for good, so give it one of its own.
"""

import ctypes
import os
import re
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

GPUS = {90: "NVIDIA H100 80GB HBM3", 100: "NVIDIA B200"}
MEMORY = 80 << 30


def _install_driver(folder):
    """vLLM's extensions link to libcuda. This one has every function that they name, and each says: no device."""
    package = Path(find_spec("vllm").origin).parent
    listing = subprocess.run(["nm", "-D", "-u", *package.rglob("*.so")], capture_output=True, text=True).stdout
    functions = sorted(set(re.findall(r" U (cu[A-Z]\w+)", listing)))
    source = "\n".join(f"int {name}(void) {{ return 100; }}" for name in functions)
    driver = folder / "libcuda.so.1"
    command = ["cc", "-shared", "-x", "c", "-", "-o", driver, f"-Wl,-soname,{driver.name}"]
    subprocess.run(command, input=source, text=True, check=True)
    ctypes.CDLL(str(driver), os.RTLD_GLOBAL)


def _install_toolkit(folder):
    """vLLM leaves out DeepGEMM and FlashInfer on a host that could not compile them."""
    (tools := folder / "bin").mkdir()
    for name in ("nvcc", "ninja"):
        (tools / name).write_text("#!/bin/sh\necho 'Cuda compilation tools, release 13.0, V13.0.88'\n")
        (tools / name).chmod(0o700)
    os.environ["PATH"] = os.pathsep.join([str(tools), os.environ["PATH"]])
    for variable in ("CUDA_HOME", "VLLM_CACHE_ROOT", "FLASHINFER_WORKSPACE_BASE"):
        os.environ[variable] = str(folder)


def _install_device(sm):
    from vllm.third_party import pynvml

    pynvml.nvmlInit = pynvml.nvmlShutdown = lambda: None
    pynvml.nvmlDeviceGetCount = lambda: 8
    pynvml.nvmlDeviceGetHandleByIndex = lambda index: index
    pynvml.nvmlDeviceGetName = lambda _: GPUS[sm]
    pynvml.nvmlDeviceGetCudaComputeCapability = lambda _: divmod(sm, 10)
    pynvml.nvmlDeviceGetMemoryInfo = lambda _: SimpleNamespace(total=MEMORY, free=MEMORY, used=0)
    properties = SimpleNamespace(name=GPUS[sm], major=sm // 10, minor=sm % 10, total_memory=MEMORY, is_integrated=False)
    vars(properties).update(multi_processor_count=132, shared_memory_per_block_optin=227 << 10, L2_cache_size=50 << 20)
    torch.cuda.get_device_properties = lambda *_, **__: properties
    torch.cuda.Stream = torch.cuda.Event = mock.MagicMock
    torch.accelerator.synchronize = lambda *_: None
    torch.accelerator.current_device_index = lambda: "cpu"  # kernels pass it on as a device

    def without_gpu(create):
        def workspace(*args, **kwargs):
            return create(*args, **kwargs | ({"device": "meta"} if "cuda" in str(kwargs.get("device")) else {}))

        return workspace

    torch.empty, torch.zeros = without_gpu(torch.empty), without_gpu(torch.zeros)


def _packed_scales(sf, mn, **_):
    """As on Blackwell: an exponent for each row and block, four blocks to an int32, with the rows innermost."""
    groups, _, blocks = sf.shape
    words, pitch = -(-blocks // 4), -(-mn // 4) * 4
    exponents = torch.zeros(groups, mn, 4 * words, dtype=torch.uint8)
    exponents[..., :blocks] = (sf.log2().round() + 127)[:, torch.arange(mn) // 128]
    packed = torch.zeros(groups, words, pitch, dtype=torch.int32).transpose(1, 2)[:, :mn]
    return packed.copy_(exponents.view(torch.int32))


def _multiply(method, layer, x, bias=None):
    weight, scales = layer.weight, layer.weight_scale_inv
    if scales.dtype == torch.int32:
        scales = (scales.clone(memory_format=torch.contiguous_format).view(torch.uint8).float() - 127).exp2()
    else:
        scales = scales.repeat_interleave(128, 0)
    full = scales.repeat_interleave(128, 1)[: len(weight), : weight.shape[1]]
    return (x.float() @ (weight.float() * full).T).to(x.dtype)


def install(sm):
    """Call it before anything imports vLLM."""
    install.folder = tempfile.TemporaryDirectory()
    os.environ.pop("CKPTSYNC_CPU", None)
    os.environ.update(VLLM_PLUGINS="", VLLM_RELOAD_MODE="direct", HF_HUB_OFFLINE="1")
    os.environ.update(VLLM_HAS_FLASHINFER_CUBIN="1", FLASHINFER_NO_DOWNLOAD="1")  # or vLLM asks NVIDIA's server
    _install_driver(Path(install.folder.name))
    _install_toolkit(Path(install.folder.name))
    _install_device(sm)
    torch.compiler.set_stance("force_eager")

    from vllm.model_executor.layers.quantization import fp8
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    assert current_platform.is_cuda()
    type(current_platform).device_count = lambda *_: 8
    fp8_utils.transform_sf_into_required_layout = _packed_scales if sm == 100 else lambda sf, **_: sf
    fp8.Fp8LinearMethod.apply = _multiply
    registry._run_in_subprocess = lambda inspect: inspect()  # another process would take long, and see no GPU


def join_ranks(size, rank):
    """Makes this process one of `size` ranks, which share the tensors and the experts."""
    from vllm.distributed import parallel_state

    def group(size, rank):
        backend = SimpleNamespace(size=lambda: size, rank=lambda: rank)
        places = dict(world_size=size, rank=rank, rank_in_group=rank, ranks=list(range(size)))
        ends = dict(is_first_rank=True, is_last_rank=True)
        return SimpleNamespace(**places, **ends, device_group=backend, cpu_group=None, device_communicator=None)

    for name in ("_WORLD", "_TP", "_EP"):
        setattr(parallel_state, name, group(size, rank))
    for name in ("_PP", "_DP", "_PCP", "_DCP"):
        setattr(parallel_state, name, group(1, 0))
