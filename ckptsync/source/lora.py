"""Adding LoRA to a box of a weight, with the operations and roundings of peft's `merge_and_unload()`."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ckptsync.errors import InputError
from ckptsync.formats.base import Box
from ckptsync.source import dtensors
from ckptsync.weights.slice import index

Merge = Callable[[torch.Tensor], torch.Tensor]

# A thin matrix product takes another kernel, which sums in another order. So the product for a box is taken over
# whole squares of this side around it.
SQUARE = 256


class Adapter(NamedTuple):
    """Adds `scaling * b @ a` to a matrix or to each of a stack of experts, or `scaling * b` to a bias."""

    a: torch.Tensor | None  # [experts * rank, in]
    b: torch.Tensor  # [out, rank * experts]
    scaling: float
    transposed: bool = False  # the weight is [in, out]
    rounded: bool = False  # the product is rounded to the weight's dtype before it is added
    names: tuple[str, str] = ("lora_A", "lora_B")
    gathered: bool = False  # the factors are copies

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.a is None:
            return self.b.shape == shape
        (inner, inputs), (outputs, other) = self.a.shape, self.b.shape
        return inner == other and shape[-2:] == ((inputs, outputs) if self.transposed else (outputs, inputs))


class _Term(NamedTuple):
    """What an adapter adds to one box."""

    adapter: Adapter  # with factors cut to the squares: [experts, rank, in] and [experts, out, rank]
    crop: tuple[slice, ...]  # the box, within the squares
    stacked: bool


def gather(adapters: Sequence[Adapter]) -> tuple[tuple[Adapter, ...], str | None]:
    """Gathers the factors that are DTensors. Returns the adapters, and the fault of a factor without memory, if any.

    Every rank must call it, even one that holds none of the weight. The fault is not raised, since the other ranks
    would then wait for this one.
    """
    faults = []

    def whole(name: str, factor: torch.Tensor) -> torch.Tensor:
        try:
            dtensors.check_local_memory(name, factor)
        except InputError as error:
            faults.append(str(error))
            return dtensors.gathered(dtensors.blank(factor)) if dtensors.is_dtensor(factor) else factor
        return dtensors.gathered(factor.detach())

    result = tuple(
        one._replace(
            a=None if one.a is None else whole(one.names[0], one.a),
            b=whole(one.names[1], one.b),
            gathered=dtensors.is_dtensor(one.a) or dtensors.is_dtensor(one.b),
        )
        for one in adapters
    )
    return result, faults[0] if faults else None


def merger(adapters: Sequence[Adapter], shape: tuple[int, ...], box: Box) -> Merge | None:
    """The function that adds `adapters`, which have been gathered, to a box of a weight. None if there are none."""
    return functools.partial(_merge, [_cut(adapter, shape, box) for adapter in adapters]) if adapters else None


def _cut(adapter: Adapter, shape: tuple[int, ...], box: Box) -> _Term:
    if adapter.a is None:
        return _Term(adapter._replace(b=adapter.b[index(box)]), (), False)
    stacked = len(shape) == 3
    count, experts = (shape[0], slice(*box[0])) if stacked else (1, slice(None))
    squares = tuple(_widened(span, size) for span, size in zip(box[-2:], shape[-2:], strict=True))
    outputs, inputs = index(squares[::-1] if adapter.transposed else squares)
    a = adapter.a.unflatten(0, (count, -1))[experts, :, inputs]
    b = adapter.b.unflatten(1, (-1, count)).permute(2, 0, 1)[experts, outputs]
    if adapter.gathered:  # a caller may keep every merge until the end, and must not keep every whole factor with it
        a, b = a.clone(), b.clone()
    return _Term(adapter._replace(a=a, b=b), index(box[-2:], squares), stacked)


def _widened(span: tuple[int, int], size: int) -> tuple[int, int]:
    start, stop = span[0] // SQUARE * SQUARE, -(-span[1] // SQUARE) * SQUARE
    if size - stop < SQUARE:  # the last square may be thin, so it goes with its neighbour
        start, stop = min(start, max(size // SQUARE - 1, 0) * SQUARE), size
    return start, stop


def _merge(terms: list[_Term], base: torch.Tensor) -> torch.Tensor:
    merged = base.clone()
    with torch.autocast(base.device.type, enabled=False):
        for term in terms:
            addition = _addition(term, base.device)
            merged += addition.to(base.dtype) if term.adapter.rounded else addition
    return merged


def _addition(term: _Term, device: torch.device) -> torch.Tensor:
    adapter = term.adapter
    if adapter.a is None:
        return adapter.b.to(device) * adapter.scaling
    a, b = adapter.a.to(device), adapter.b.to(device)
    if term.stacked:
        product = torch.bmm(b.contiguous(), a)
    elif device.type == "cpu" and b.dtype in (torch.float16, torch.bfloat16):
        product = b[0].float() @ a[0].float()
    else:
        product = b[0] @ a[0]
    rows, columns = term.crop
    return (product.mT if adapter.transposed else product)[..., rows, columns].mul_(adapter.scaling).to(b.dtype)
