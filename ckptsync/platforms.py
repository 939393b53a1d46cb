"""Whether an engine on this host runs on its GPUs or on the CPU platform."""

import ctypes
import os
import warnings
from pathlib import Path

import torch

from ckptsync.errors import UnsupportedError, listed

DEVICE_NODES = Path("/dev")
NVML = "libnvidia-ml.so.1"
NO_DEVICES = ("", "-1", "none", "nodevfiles")  # in CUDA_VISIBLE_DEVICES. The last is Slurm's.


def gpu_models() -> list[str]:
    """The driver's name for each NVIDIA GPU. Asking does not start CUDA, so the process may still fork."""
    try:
        nvml = ctypes.CDLL(NVML)
    except OSError:
        return []
    if nvml.nvmlInit_v2():
        return []
    count, handle, name = ctypes.c_uint(), ctypes.c_void_p(), ctypes.create_string_buffer(96)
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    models = []
    for index in range(count.value):
        if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)):
            continue  # another job's
        nvml.nvmlDeviceGetName(handle, name, len(name))
        models.append(name.value.decode(errors="replace"))
    nvml.nvmlShutdown()
    return models


def uses_cpu_platform() -> bool:
    """Whether engines run on the CPU platform: as CKPTSYNC_CPU says, or else where there is no GPU.

    A GPU that is there but does not work is an error.
    """
    chosen = os.environ.get("CKPTSYNC_CPU")
    if chosen == "1":
        return True
    with warnings.catch_warnings(action="ignore"):  # the error below says the same
        if torch.accelerator.is_available():
            return False
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "all").strip().lower() in NO_DEVICES
    gpus = [] if hidden else gpu_models() or sorted(map(str, DEVICE_NODES.glob("nvidia[0-9]*")))
    if gpus:
        raise UnsupportedError(
            f"This host has a GPU ({listed(gpus, 2)}), but torch {torch.__version__} cannot use it: {_cuda_failure()}\n"
            "Check that nvidia-smi works, that the driver is new enough for this torch, and that CUDA_VISIBLE_DEVICES "
            "names a GPU. To run on the slow CPU platform all the same, set CKPTSYNC_CPU=1."
        )
    return not chosen


def _cuda_failure() -> str:
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # the second from a torch without CUDA
        return str(error)
    return "it finds no CUDA device."
