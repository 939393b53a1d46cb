"""Places matrices whose rows vLLM's loader puts in another order, such as Llama 4's q and k.

vLLM's load plan cannot follow that, so they would be loaded whole in the pause of every commit. Instead the loader is
given numbered rows once, and where they land is kept as a strided view.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from ckptsync.formats.scheme import FLOATS
from ckptsync.weights.slice import Slice, dtype_name

DIGITS, BASE = 4, 128  # of a row's number. Every float dtype holds such a digit exactly.


class Reordered(NamedTuple):
    piece: Slice  # the rows that this worker takes
    live: torch.Tensor  # where they go, with the rows split in several dimensions
    module: str
    tensor: str


@torch.no_grad()
def find_rows(model: Any, piece: Slice) -> Reordered | None:
    """Finds where a whole tensor's rows go, if the loader just copies a run of them into one parameter.

    Call it while the model is in checkpoint form. It overwrites that parameter.
    """
    if len(piece.shape) != 2 or piece.shape[1] <= DIGITS or piece.format or piece.torch_dtype not in FLOATS:
        return None
    rows, columns = piece.shape
    names = list(model.load_weights([(piece.name, torch.ones(piece.shape, dtype=piece.torch_dtype))]) or ())
    parameter = dict(model.named_parameters(remove_duplicate=False)).get(names[0]) if len(names) == 1 else None
    if parameter is None or parameter.shape[1:] != (columns,) or parameter.dtype not in FLOATS:
        return None

    given = torch.randn(columns, generator=torch.Generator().manual_seed(0), device="cpu").to(parameter.dtype)
    given, powers = given.repeat(rows, 1), BASE ** torch.arange(DIGITS, device="cpu")
    given[:, :DIGITS] = torch.arange(1, rows + 1, device="cpu")[:, None] // powers % BASE
    parameter.zero_()
    model.load_weights([(piece.name, given.clone())])
    landed = parameter.cpu()
    places = landed.ne(0).any(1).nonzero()[:, 0]
    if not len(places):
        return None
    sources, order = ((landed[places, :DIGITS].long() * powers).sum(1) - 1).sort()
    start, stop = int(sources[0]), int(sources[0]) + len(sources)
    if start < 0 or not torch.equal(landed[places[order]], given[start:stop]):
        return None
    if (steps := _steps(places[order].numpy())) is None:
        return None
    (sizes, strides), (down, across) = steps, parameter.stride()
    first = parameter.data[int(places[order[0]])]
    live = first.as_strided((*sizes, columns), (*(stride * down for stride in strides), across))
    module, _, tensor = names[0].rpartition(".")
    box = (start, stop), (0, columns)
    return Reordered(Slice(piece.name, piece.shape, box, dtype_name(live.dtype)), live, module, tensor)


def _steps(places: np.ndarray) -> tuple[list[int], list[int]] | None:
    """Returns the sizes and strides, outermost first, of a view that visits these places in turn, if there is one."""
    sizes, strides = list[int](), list[int]()
    while len(places) > 1:
        gaps = np.diff(places)
        size = 1 + int(np.argmax(np.append(gaps, 0) != gaps[0]))
        if gaps[0] < 0 or len(places) % size or (np.diff(places.reshape(-1, size)) != gaps[0]).any():
            return None
        sizes, strides, places = [size, *sizes], [int(gaps[0]), *strides], places[::size]
    return sizes, strides
