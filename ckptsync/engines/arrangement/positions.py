"""Where the mirror has each block of a weight."""

from typing import NamedTuple

import numpy as np
import torch

from ckptsync.device.upload import Copy
from ckptsync.engines.arrangement import ScaleMap
from ckptsync.replica.writer import NoPatchError

NOWHERE = -1  # the position of a block that is only padding, which never changes


class BlockPositions(NamedTuple):
    """Where each block lies in the mirror. `corners` and `pitches` are empty unless the kernel requantizes."""

    scales: np.ndarray
    corners: np.ndarray  # of its first code
    pitches: np.ndarray  # from one of its rows to the next


def distances(view: torch.Tensor, origin: int) -> np.ndarray:
    """Returns how many bytes each element of `view` lies from the address `origin`."""
    found = np.array(view.data_ptr() - origin, np.int64)
    for size, stride in zip(view.shape, view.stride(), strict=True):
        found = found[..., None] + np.arange(size) * (stride * view.itemsize)
    return found


def find_positions(
    scaling: ScaleMap,
    forms: tuple[torch.Tensor, torch.Tensor],
    values: list[Copy],
    scales: list[tuple[torch.Tensor, np.ndarray]],
    mirror: np.ndarray,
) -> BlockPositions:
    """Finds each block of a weight in the mirror, or raises `NoPatchError` if vLLM's loader breaks blocks up.

    `forms` are the live weight and its scales, in checkpoint form. `values` are the copies that fill the weight.
    `scales` pairs views of the live scales with their positions.
    """
    form, grid = forms
    count = grid.numel() if scaling.rule.requantizes else 0
    found = BlockPositions(np.full(grid.numel(), NOWHERE), np.full(count, NOWHERE), np.zeros(count, np.int32))
    for view, positions in scales:
        found.scales[distances(view, grid.data_ptr()) // grid.itemsize] = positions
    if not scaling.rule.requantizes:
        return found

    (height, width), (rows, columns), (grid_rows, grid_columns) = scaling.block, form.shape[-2:], grid.shape[-2:]
    for view, mirrored in values:
        if view.dim() < 2 or view.stride()[-2:] != (columns, 1) or mirrored.stride(-1) != 1:
            raise NoPatchError("vLLM's loader rearranges blocks that its kernel requantizes")
        line, left = np.divmod(distances(view[..., ::height, ::width], form.data_ptr()), columns)
        matrix, top = np.divmod(line, rows)
        starts = int(top.flat[0]), int(left.flat[0])
        edges = zip(starts, view.shape[-2:], scaling.block, (rows, columns), strict=True)
        if any(start % side or (size % side and start + size != end) for start, size, side, end in edges):
            raise NoPatchError("vLLM's loader cuts blocks that its kernel requantizes")
        blocks = (matrix * grid_rows + top // height) * grid_columns + left // width
        found.corners[blocks] = distances(mirrored[..., ::height, ::width], mirror.ctypes.data)
        found.pitches[blocks] = mirrored.stride(-2)
    if ((found.corners == NOWHERE) != (found.scales == NOWHERE)).any():
        raise NoPatchError("vLLM's loader fills only the codes or only the scale of a block")
    return found
