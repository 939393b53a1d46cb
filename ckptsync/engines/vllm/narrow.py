"""Places expert shards that are not a whole number of blocks wide, such as Qwen3-235B's 192 on eight ranks.

vLLM keeps their FP8 values as they are, and repeats each scale over a finer grid that does fit the shard. Its load plan
cannot follow that, so the scales are placed here, and the result is checked against its loader at start-up.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ckptsync.engines.vllm import alignment, internals
from ckptsync.errors import UnsupportedError, describe
from ckptsync.formats.base import Box
from ckptsync.formats.scheme import SCALE_SUFFIX, Scheme
from ckptsync.weights.slice import Slice, index


class Cutout(NamedTuple):
    piece: Slice  # the whole blocks around a narrow shard
    write: Any  # of its values, from vLLM's load plan

    def values(self, data: np.ndarray) -> torch.Tensor:
        return self.piece.values(data)[index(self.write.src, within=self.piece.box)]


def enclosing(box: Box, shape: tuple[int, ...], scheme: Scheme) -> Box:
    spans = zip(box, shape, scheme.block, strict=True)
    return tuple((start // side * side, min(-(-stop // side) * side, size)) for (start, stop), size, side in spans)


class FineScales:
    """One live scale tensor, [experts, rows, columns] on the fine grid. One gather fills it, for all its experts."""

    def __init__(self, model: nn.Module, module: str, weight: str, shards: list[Cutout]) -> None:
        layer = model.get_submodule(module)
        self.module, self.tensor, self.pieces = module, weight + SCALE_SUFFIX, [shard.piece for shard in shards]
        self.live: torch.Tensor = getattr(layer, self.tensor).data
        # For each live scale, its place among the pieces' scales laid end to end. Padding takes the last: a 1.
        self._source = torch.full(self.live.shape, -1, dtype=torch.int32)
        first = 0
        for piece, write in shards:
            assert piece.scheme
            expert, *corner = alignment.corner(model, piece.name, write)
            fine, grid = internals.live_block(layer, piece.scheme.block), piece.scheme.grid(piece.extent)
            spans = zip(write.src, piece.box, fine, piece.scheme.block, strict=True)
            rows, cols = (
                torch.arange(start - at, stop - at, step) // side for (start, stop), (at, _), step, side in spans
            )
            top, left = (at // step for at, step in zip(corner, fine, strict=True))
            places = first + rows[:, None] * grid[1] + cols
            self._source[expert, top : top + len(rows), left : left + len(cols)] = places
            first += math.prod(grid)

    def gather(self, scales: Iterable[torch.Tensor], padding: int = 1) -> torch.Tensor:
        """Returns what the live tensor should hold, given the checkpoint's `scales` for each of `pieces`."""
        parts = [part.reshape(-1) for part in scales]
        return torch.cat([*parts, parts[0].new_full((1,), padding)])[self._source]

    @torch.no_grad()
    def check(self, load_weights: Callable[[Iterator[tuple[str, torch.Tensor]]], object]) -> None:
        """Raises unless vLLM's loader puts scales where `gather` does. Every block gets a scale of its own."""
        grids, first = {}, 2
        for piece in self.pieces:
            assert piece.scheme
            shape = piece.scheme.grid(piece.shape)
            grids[piece] = torch.arange(first, first + math.prod(shape), dtype=torch.float32).view(shape)
            first += math.prod(shape)
        self.live.fill_(1)
        name = f"{self.module}.{self.tensor}"
        cure = "Serve the BF16 model with smaller blocks (--block)."
        try:
            load_weights((piece.name + SCALE_SUFFIX, grid) for piece, grid in grids.items())
        except (RuntimeError, ValueError) as error:
            raise UnsupportedError(f"vLLM cannot load {name} on a finer grid: {describe(error)}. {cure}") from error
        expected = self.gather(grid[index(piece.stored[1].box)] for piece, grid in grids.items())
        if not torch.equal(self.live.cpu(), expected):
            raise UnsupportedError(f"vLLM's loader would apply the wrong scales in {name}. {cure}")


def fine_scales(model: Any, shards: list[Cutout]) -> list[FineScales]:
    """Returns the checked scale tensors of these shards. Call it while the model is in checkpoint form."""
    by_weight: dict[tuple[str, str], list[Cutout]] = defaultdict(list)
    for shard in shards:
        by_weight[shard.write.module, shard.write.tensor].append(shard)
    tensors = [FineScales(model, *weight, own) for weight, own in by_weight.items()]
    for tensor in tensors:
        tensor.check(model.load_weights)
    return tensors
