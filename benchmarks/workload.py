"""The standard workload over many steps, and a plain module that takes it."""

import zlib

import torch
from torch import nn

from ckptsync.bench.workload import STD, STEP, Weights, layer_shapes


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


def served_module(weights: Weights) -> nn.Module:
    """A module in checkpoint form, in 128x128 blocks, that takes `weights`."""
    module = nn.ModuleDict()
    for name, weight in weights.items():
        layer = module[name.removesuffix(".weight")] = nn.Module()
        layer.register_buffer("weight", torch.zeros_like(weight, dtype=torch.float8_e4m3fn))
        layer.register_buffer("weight_scale_inv", weight.new_ones([-(-n // 128) for n in weight.shape]).float())
    return module
