"""The dtype in which a mirror holds a tensor that vLLM's loader computes with.

vLLM makes Mamba's float32 `A` from `A_log`. Held in a BF16 checkpoint's dtype, a trainer's float32 `A_log` would be
rounded on its way, which at a cold start from that version it is not.
"""

from typing import Any

import msgspec
import torch

from ckptsync.engines.vllm import internals
from ckptsync.weights.slice import Slice, dtype_name


def widened(model: Any, piece: Slice) -> Slice:
    """Returns a 16-bit vector's slice as float32, if it fills float32 parameters alike from either dtype.

    Call it while the model is in checkpoint form. It overwrites those parameters.
    """
    if len(piece.shape) != 1 or piece.torch_dtype not in (torch.bfloat16, torch.float16):
        return piece
    values = torch.linspace(-3, 3, piece.shape[0], device="cpu").to(piece.torch_dtype)
    with internals.update_in_progress():
        names = model.load_weights([(piece.name, values.clone())]) or ()
        known = dict(model.named_parameters(remove_duplicate=False))
        filled = [known[name].data for name in names if name in known]
        if not filled or any(tensor.dtype != torch.float32 for tensor in filled):
            return piece
        before = [tensor.clone() for tensor in filled]
        model.load_weights([(piece.name, values.float())])
    if all(old.allclose(new, rtol=0, atol=0, equal_nan=True) for old, new in zip(before, filled, strict=True)):
        return msgspec.structs.replace(piece, dtype=dtype_name(torch.float32))
    return piece
