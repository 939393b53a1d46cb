"""Refusals of values that would make a model serve rubbish."""

from collections.abc import Sequence
from itertools import zip_longest

import torch

from ckptsync.errors import InputError
from ckptsync.quant.scheme import FP8, SCALE_SUFFIX, Scheme

_DIVERGED = "Check the training step for divergence or overflow."


def _refuse_any(name: str, bad: torch.Tensor, what: str, cure: str, corner: Sequence[int] = ()) -> None:
    if count := int(bad.sum()):
        first = [int(i) for i in torch.unravel_index(bad.flatten().byte().argmax(), bad.shape or (1,))]
        first = [at + offset for at, offset in zip_longest(first, corner, fillvalue=0)]
        raise InputError(f"{name} has {count} {what} value{'s' * (count > 1)} (first at {first}). {cure}")


def is_finite(tensor: torch.Tensor) -> bool:
    # Both extremes propagate NaN, and finding them allocates nothing.
    return tensor.numel() == 0 or bool(torch.stack(tensor.aminmax()).isfinite().all())


def refuse_non_finite(
    name: str, tensor: torch.Tensor, dtype: torch.dtype, allow_inf: bool = False, corner: Sequence[int] = ()
) -> None:
    """The slow half of a check that `is_finite` failed: says what is wrong with `tensor` held as `dtype`.

    `corner` is where `tensor` starts in the whole tensor, if it is a shard.
    """
    _refuse_any(name, tensor.isnan(), "NaN", _DIVERGED, corner)
    if not allow_inf:
        _refuse_any(name, tensor.isinf(), "infinite", _DIVERGED, corner)
        _refuse_any(name, tensor.to(dtype).isinf(), "overflowing", f"They do not fit the engine's {dtype}.", corner)


def _refuse_nan_codes(name: str, codes: torch.Tensor, cure: str) -> None:
    if codes.numpy().max() == 0xFF or codes.view(torch.int8).numpy().max() == 0x7F:  # far quicker than torch's
        _refuse_any(name, codes & 0x7F == 0x7F, "NaN", cure)


def check_quantized(name: str, values: torch.Tensor, scales: torch.Tensor, scheme: Scheme) -> None:
    """For FP8 that someone else quantized."""
    cure = "Quantize the weights again, or publish them unquantized."
    codes = values.view(torch.uint8)
    _refuse_nan_codes(name, codes, cure)
    bad = ~(scales.isfinite() & (scales > 0))
    height, width = scheme.block
    for *stack, r, c in (scales == 0).nonzero().tolist():  # some quantizers give an all-zero block scale 0
        block = codes[tuple(stack)][r * height : (r + 1) * height, c * width : (c + 1) * width]
        bad[(*stack, r, c)] = (block & 0x7F).any()
    _refuse_any(name + SCALE_SUFFIX, bad, "zero, negative or non-finite", cure)


def check_passed_through(name: str, tensor: torch.Tensor, is_fp8_scale: bool) -> None:
    """For one tensor of a layer that someone else quantized, in a format of theirs."""
    cure = "Quantize the weights again."
    if tensor.dtype == FP8:
        _refuse_nan_codes(name, tensor.view(torch.uint8), cure)
    elif is_fp8_scale:  # some quantizers give an all-zero row scale 0
        _refuse_any(name, (tensor < 0) | ~tensor.any(), "zero or negative", cure)


def check_kv_scale(name: str, scale: torch.Tensor, kind: str = "a kv-cache scale") -> None:
    if (bad := ~(scale.isfinite() & (scale > 0))).any():
        raise InputError(
            f"{name} is {scale[bad][0].item()} in the engine's {scale.dtype}, but {kind} must be positive "
            "and finite. Calibrate it, or leave it out to keep the scale that the engine has."
        )
