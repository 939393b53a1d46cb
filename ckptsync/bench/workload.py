"""The standard workload. It is synthetic: a step changes 1% of BF16 values, as published RL runs report."""

import math
import zlib
from collections.abc import Mapping

import torch
from torch import nn

Shapes = Mapping[str, tuple[int, ...]]
Weights = dict[str, torch.Tensor]

STD = 0.02
STEP = 2.5e-7


def layer_shapes(hidden: int) -> dict[str, tuple[int, int]]:
    """The matrices of one layer of a dense decoder."""
    kv, wide = hidden // 4, 3 * hidden
    attention = dict(q=(hidden, hidden), k=(kv, hidden), v=(kv, hidden), o=(hidden, hidden))
    return attention | dict(gate=(wide, hidden), up=(wide, hidden), down=(hidden, wide))


class Trainer:
    """FP32 master weights for the matrices of a dense decoder, a seed for each tensor."""

    def __init__(self, layers: int, hidden: int, device: str | torch.device = "cpu") -> None:
        sizes = layer_shapes(hidden)
        self.shapes = {f"{layer}_{name}.weight": shape for layer in range(layers) for name, shape in sizes.items()}
        self.device = device
        self.steps: list[float] = []

    def step(self, size: float = STEP) -> None:
        self.steps.append(size)

    def version(self) -> Weights:
        """The masters rounded to BF16. Each is replayed from its seed, so that no memory is spent on them."""
        weights = {}
        for name, shape in self.shapes.items():
            generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
            master = torch.zeros(shape, device=self.device)
            for size in (STD, *self.steps):
                master += size * torch.randn(shape, generator=generator, device=self.device)
            weights[name] = master.bfloat16()
        return weights


class Pair:
    """Two versions one step apart, so that going back and forth between them costs the benchmark nothing.

    Drawing normals takes far longer than a sync. So each tensor's master, and its step, is a window into one pool of
    them, at an offset of its own: no two tensors change at the same places.
    """

    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes
        largest = max(map(math.prod, shapes.values()))
        self._pool = torch.randn(largest + (1 << 22), generator=torch.Generator().manual_seed(0))
        self._master = torch.empty(largest)
        self.versions: tuple[Weights, Weights] = (
            {name: self._draw(name, "master").bfloat16() for name in shapes},
            {name: torch.empty(shape, dtype=torch.bfloat16) for name, shape in shapes.items()},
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


def served_module(weights: Weights) -> nn.Module:
    """A module in checkpoint form, in 128x128 blocks, that takes `weights`."""
    module = nn.ModuleDict()
    for name, weight in weights.items():
        layer = module[name.removesuffix(".weight")] = nn.Module()
        layer.register_buffer("weight", torch.zeros_like(weight, dtype=torch.float8_e4m3fn))
        layer.register_buffer("weight_scale_inv", weight.new_ones([-(-n // 128) for n in weight.shape]).float())
    return module
