"""Refusals of values that would make a model serve rubbish."""

from collections.abc import Sequence
from itertools import zip_longest

import torch

from ckptsync.errors import InputError

QUANTIZE_AGAIN = "Quantize the weights again."
_DIVERGED = "Check the training step for divergence or overflow."


def refuse_any(name: str, bad: torch.Tensor, what: str, cure: str, corner: Sequence[int] = ()) -> None:
    """Raises if the mask `bad` marks any value, with their count and the position of the first."""
    if count := int(bad.sum()):
        first = [int(i) for i in torch.unravel_index(bad.flatten().byte().argmax(), bad.shape or (1,))]
        first = [at + offset for at, offset in zip_longest(first, corner, fillvalue=0)]
        raise InputError(f"{name} has {count} {what} {'values' if count > 1 else 'value'} (first at {first}). {cure}")


def is_finite(tensor: torch.Tensor) -> bool:
    # Both extremes propagate NaN, and finding them allocates nothing.
    return tensor.numel() == 0 or bool(torch.stack(tensor.aminmax()).isfinite().all())


def refuse_non_finite(
    name: str, tensor: torch.Tensor, dtype: torch.dtype, allow_inf: bool = False, corner: Sequence[int] = ()
) -> None:
    """Raises an error that locates the NaN, infinite or overflowing values of `tensor`, once cast to `dtype`.

    It is slow, so call it only after a quicker check has failed. `corner` is where a shard starts in the whole tensor.
    """
    refuse_any(name, tensor.isnan(), "NaN", _DIVERGED, corner)
    if not allow_inf:
        refuse_any(name, tensor.isinf(), "infinite", _DIVERGED, corner)
        refuse_any(name, tensor.to(dtype).isinf(), "overflowing", f"They do not fit the engine's {dtype}.", corner)


def refuse_nan_codes(name: str, values: torch.Tensor, corner: Sequence[int]) -> None:
    codes = values.view(torch.uint8)
    if codes.numpy().max() == 0xFF or codes.view(torch.int8).numpy().max() == 0x7F:  # far quicker than torch's
        refuse_any(name, codes & 0x7F == 0x7F, "NaN", QUANTIZE_AGAIN, corner)


def is_power_of_two(scales: torch.Tensor) -> bool:
    """Whether every scale is a power of two, as UE8M0 scales must be."""
    return not (scales.float().contiguous().view(torch.int32) & 0x7FFFFF).any()


def check_kv_scale(name: str, scale: torch.Tensor, kind: str = "a kv-cache scale") -> None:
    if (bad := ~(scale.isfinite() & (scale > 0))).any():
        raise InputError(
            f"{name} is {scale[bad][0].item()} in the engine's {scale.dtype}, but {kind} must be positive "
            "and finite. Calibrate it, or leave it out to keep the scale that the engine has."
        )
