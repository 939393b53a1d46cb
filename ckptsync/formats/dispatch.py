"""Block FP8 quantization: one recipe, the fastest kernel that the device has."""

import torch

from ckptsync.device import has_kernels
from ckptsync.device.storage import check_memory
from ckptsync.errors import InputError
from ckptsync.formats import cpu, reference
from ckptsync.formats.buffers import COMMON
from ckptsync.formats.checks import is_finite, refuse_non_finite
from ckptsync.formats.scheme import FLOATS, FP8, ScaleFormat, Scheme, as_block, as_scale_format


def quantize(
    weight: torch.Tensor, block: tuple[int, int] = (128, 128), scale: ScaleFormat = "float"
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantizes a matrix, or a stack of matrices, as a BF16 checkpoint of it would be.

    Returns e4m3 values of the weight's shape, and a float32 scale for each block: the weight is about
    `values * scale`. `scale="ue8m0"` rounds scales up to powers of two. NaN or infinity is an error.
    """
    return quantize_named("weight", weight, Scheme(as_block(block), as_scale_format(scale)))


def quantize_named(name: str, weight: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    """As `quantize`, with a scheme, and with the weight's name for errors."""
    if not isinstance(weight, torch.Tensor):
        raise InputError(f"{name} must be a torch.Tensor, not {type(weight).__name__}.")
    check_memory(name, weight)
    if weight.dtype not in FLOATS:
        raise InputError(f"{name} is {weight.dtype}. Convert it to bfloat16, float16 or float32 to quantize it.")
    if weight.dim() < 2:
        raise InputError(f"{name} has shape {list(weight.shape)}, but only matrices are quantized in blocks.")
    values, scales = _outputs(weight, scheme)
    if not quantize_into(weight, scheme, values, scales):
        refuse_non_finite(name, weight, getattr(torch, scheme.rounding))
    return values, scales


def _outputs(weight: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    if weight.device.type == "cpu" and weight.numel():
        values = torch.from_numpy(COMMON.take(weight.numel())).view(FP8).view(weight.shape)
    else:
        values = torch.empty(weight.shape, dtype=FP8, device=weight.device)
    scales = torch.empty(scheme.grid(weight.shape), dtype=torch.float32, device=weight.device)
    return values, scales


def quantize_into(weight: torch.Tensor, scheme: Scheme, values: torch.Tensor, scales: torch.Tensor) -> bool:
    """Quantizes into contiguous outputs, on the weight's device or the host. Returns whether the weight is finite."""
    if weight.numel() == 0:
        return True
    weight = weight.detach().resolve_neg()
    if uses_triton(weight.device, scheme):
        from ckptsync.formats import gpu

        outputs = (values, scales) if values.device == weight.device else _outputs(weight, scheme)
        gpu.launch(weight, scheme, *outputs)
    elif weight.device.type == "cpu":
        outputs = values, scales
        cpu.quantize_into(weight, scheme, *outputs)
    else:
        outputs = reference.quantize(weight, scheme)
    if outputs[0] is not values:
        values.copy_(outputs[0])
        scales.copy_(outputs[1])
    return is_finite(scales)


def uses_triton(device: torch.device, scheme: Scheme) -> bool:
    """Whether the Triton kernel takes this device and scheme. The first call for a device checks the kernel on it."""
    if not has_kernels(device):
        return False
    from ckptsync.formats import gpu

    gpu.check_device(device)
    return gpu.fits(scheme)
