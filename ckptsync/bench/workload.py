"""The standard workload. It is synthetic: a step changes 1% of BF16 values, as published RL runs report."""

import math
import zlib

import torch

from ckptsync.checkpoint.files import Shapes

Weights = dict[str, torch.Tensor]

STD = 0.02
STEP = 2.5e-7


def layer_shapes(hidden: int) -> dict[str, tuple[int, int]]:
    """The matrices of one layer of a dense decoder."""
    kv, wide = hidden // 4, 3 * hidden
    attention = dict(q=(hidden, hidden), k=(kv, hidden), v=(kv, hidden), o=(hidden, hidden))
    return attention | dict(gate=(wide, hidden), up=(wide, hidden), down=(hidden, wide))


class Pair:
    """Two versions one step apart, so that going back and forth between them costs the benchmark nothing.

    Drawing normals takes far longer than a sync. So each tensor's master, and its step, is a window into one pool of
    them, at an offset of its own: no two tensors change at the same places.
    """

    def __init__(self, shapes: Shapes, device: torch.device | str = "cpu") -> None:
        self._shapes = shapes
        largest = max(map(math.prod, shapes.values()))
        self._pool = torch.randn(largest + (1 << 22), generator=torch.Generator(device).manual_seed(0), device=device)
        self._master = torch.empty(largest, device=device)
        self.versions: tuple[Weights, Weights] = (
            {name: self._draw(name, "master").bfloat16() for name in shapes},
            {name: torch.empty(shape, dtype=torch.bfloat16, device=device) for name, shape in shapes.items()},
        )

    def step(self, size: float | None, uniform: bool = False) -> None:
        """Makes the second version: `size * randn` away, or exactly `size` if `uniform`, or unrelated if None."""
        for name, weight in self.versions[1].items():
            if size is None:
                weight.copy_(self._draw(name, "unrelated"))
            else:
                noise = self._window(name, "step")
                weight.copy_(self._draw(name, "master").add_(noise.sign() if uniform else noise, alpha=size))

    def _draw(self, name: str, purpose: str) -> torch.Tensor:
        noise = self._window(name, purpose)
        master = torch.mul(noise, STD, out=self._master[: noise.numel()].view(noise.shape))
        return master.add_(1) if "norm" in name else master

    def _window(self, name: str, purpose: str) -> torch.Tensor:
        count = math.prod(self._shapes[name])
        start = zlib.crc32(f"{purpose} {name}".encode()) % (len(self._pool) - count)
        return self._pool[start : start + count].view(self._shapes[name])
