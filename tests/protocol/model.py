"""A model of one kilobyte, a few states of it, and what a cold start from each would hold."""

import functools

import torch
from torch import nn

from ckptsync.quant import reference
from ckptsync.quant.scheme import Scheme
from ckptsync.wire.slices import extent, index, whole
from tests.support.modules import Fp8Linear

SCHEME = Scheme((8, 8))
SHAPES = {"gain": (16,), "up.weight": (32, 16), "down.weight": (16, 32)}
SPLIT = {"up.weight": 0, "down.weight": 1}  # as tensor parallelism does it


def _states():
    """Two runs of training. A step changes two values of each tensor, so that a delta pays."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(2):
        state = {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}
        for _ in range(5):
            yield state
            state = {name: tensor.clone() for name, tensor in state.items()}
            for tensor in state.values():
                tensor.view(-1)[torch.randint(tensor.numel(), (2,), generator=generator)] *= -0.7


STATES = list(_states())


def box_of(name, rank, size, dim=None):
    """One of `size` shards: a worker's, or else along `dim`."""
    box, dim = list(whole(SHAPES[name])), SPLIT.get(name) if dim is None else dim
    if dim is not None:
        box[dim] = SHAPES[name][dim] * rank // size, SHAPES[name][dim] * (rank + 1) // size
    return tuple(box)


@functools.cache
def _tensor_bytes(name, state, rank, size):
    tensor = STATES[state][name][index(box_of(name, rank, size))]
    tensors = reference.quantize(tensor, SCHEME) if name in SPLIT else [tensor.bfloat16()]
    return b"".join(part.contiguous().view(torch.uint8).numpy().tobytes() for part in tensors)


@functools.cache
def cold_start(content, size):
    """The live bytes of all of a replica's workers. `content` has a state's number for each tensor."""
    tensors = list(zip(SHAPES, content, strict=True))
    return b"".join(_tensor_bytes(name, state, rank, size) for rank in range(size) for name, state in tensors)


class Shard(nn.Module):
    """One worker's module."""

    def __init__(self, state, rank, size):
        super().__init__()
        self.gain = nn.Parameter(torch.empty(SHAPES["gain"], dtype=torch.bfloat16), requires_grad=False)
        self.up, self.down = (Fp8Linear(extent(box_of(name, rank, size)), SCHEME.block) for name in SPLIT)
        self.memory = [memoryview(p.data.view(-1).view(torch.uint8).numpy()) for p in self.parameters()]
        data = b"".join(_tensor_bytes(name, state, rank, size) for name in SHAPES)
        for view in self.memory:
            view[:], data = data[: len(view)], data[len(view) :]
