"""The standard workload. It is synthetic: a step changes 1% of BF16 values, as published RL runs report."""

import zlib

import torch
from torch import nn

STEP = 2.5e-7


class Trainer:
    """FP32 master weights for the matrices of a dense decoder, a seed for each tensor."""

    def __init__(self, layers, hidden, device="cpu"):
        kv, wide = hidden // 4, 3 * hidden
        sizes = dict(q=(hidden, hidden), k=(kv, hidden), v=(kv, hidden), o=(hidden, hidden))
        sizes |= dict(gate=(wide, hidden), up=(wide, hidden), down=(hidden, wide))
        self.shapes = {f"{layer}_{name}.weight": shape for layer in range(layers) for name, shape in sizes.items()}
        self.device, self.steps = device, []

    def step(self, size=STEP):
        self.steps.append(size)

    def version(self):
        """The masters rounded to BF16. Each is replayed from its seed, so that no memory is spent on them."""
        weights = {}
        for name, shape in self.shapes.items():
            generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
            master = torch.zeros(shape, device=self.device)
            for size in (0.02, *self.steps):
                master += size * torch.randn(shape, generator=generator, device=self.device)
            weights[name] = master.bfloat16()
        return weights


def served_module(weights):
    """A module in checkpoint form, in 128x128 blocks, that takes `weights`."""
    module = nn.ModuleDict()
    for name, weight in weights.items():
        layer = module[name.removesuffix(".weight")] = nn.Module()
        layer.register_buffer("weight", torch.zeros_like(weight, dtype=torch.float8_e4m3fn))
        layer.register_buffer("weight_scale_inv", weight.new_ones([-(-n // 128) for n in weight.shape]).float())
    return module
