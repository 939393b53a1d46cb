"""Stacks: 3-D tensors that hold all experts of a layer. They are served and stored as a matrix for each expert.

vLLM takes such matrices with their block scales for every model that has stacks, but it does not take every stack with
scales. The matrices also lie as the live ones do, whichever way round the stack was.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from ckptsync.formats.scheme import SCALE_SUFFIX

# What a stack holds of each expert, one after the other along its outputs.
_PARTS = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "gate_proj": ("gate_proj",),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
    "input_linear": ("gate_proj", "up_proj"),  # these two are Granite's, which has no module named experts
    "output_linear": ("down_proj",),
}
_NAME = re.compile(rf"(.+)\.({'|'.join(_PARTS)})(?:\.weight)?({SCALE_SUFFIX})?")


class StackMembers(NamedTuple):
    """What a stack's name says of the matrices in it."""

    layer: str  # their names up to the expert's number
    parts: tuple[str, ...]  # and after it, such as gate_proj.weight

    def names(self, expert: int) -> list[str]:
        return [f"{self.layer}.{expert}.{part}" for part in self.parts]


class SplitStack(NamedTuple):
    """How a stack is split into matrices."""

    members: StackMembers
    transposed: bool  # [expert, in, out] rather than [expert, out, in]

    def matrices(self, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        """Each matrix of the stack with its name, as a view of shape [out, in]."""
        for expert, whole in enumerate((tensor.mT if self.transposed else tensor).unbind()):
            yield from zip(self.members.names(expert), whole.chunk(len(self.members.parts)), strict=True)


def members_of(name: str) -> StackMembers | None:
    """The matrices in a 3-D tensor, if its name is that of a stack or of a stack's block scales."""
    if not (match := _NAME.fullmatch(name)):
        return None
    module, leaf, scale = match.groups("")
    layer = f"{module}.experts" if leaf.endswith("_linear") else module
    return StackMembers(layer, tuple(f"{part}.weight{scale}" for part in _PARTS[leaf]))


def find_stacks(headers: Mapping[str, torch.Tensor]) -> dict[str, SplitStack]:
    """The stacks of a checkpoint that are served split, by name.

    A layer is split if it has a stack of gate and up, one of down, and nothing else but their block scales. Their
    shapes then show which way round they are. Any other stays as it is, such as gpt-oss's, which is interleaved and has
    biases.
    """
    layers: dict[str, dict[str, StackMembers]] = {}
    for name, header in headers.items():
        if header.dim() == 3 and (members := members_of(name)) and members.layer.endswith(".experts"):
            layers.setdefault(members.layer, {})[name] = members
    known = {name for own in layers.values() for name in own}
    stems = tuple(name.removesuffix(".weight") for name in known if not name.endswith(SCALE_SUFFIX))
    others = [name for name in headers if name not in known and name.startswith(stems)]
    stacks: dict[str, SplitStack] = {}
    for own in layers.values():
        if any(other.startswith(name.removesuffix(".weight")) for other in others for name in own):
            continue
        transposed = _orientation({members.parts: headers[name].shape for name, members in own.items()})
        if transposed is not None:
            stacks |= {name: SplitStack(members, transposed) for name, members in own.items()}
    return stacks


def _orientation(shapes: Mapping[tuple[str, ...], Sequence[int]]) -> bool | None:
    """Whether a layer's stacks, given by their parts, are transposed. None if they cannot be split."""
    weights = [("gate_proj.weight", "up_proj.weight"), ("down_proj.weight",)]
    scales = [tuple(part + SCALE_SUFFIX for part in parts) for parts in weights]
    if shapes.keys() not in ({*weights}, {*weights, *scales}):
        return None
    gate_up, (experts, rows, columns) = (tuple(shapes[parts]) for parts in weights)
    transposed = gate_up == (experts, columns, 2 * rows)
    if not transposed and gate_up != (experts, 2 * columns, rows):
        return None
    if scales[0] in shapes:
        side = 2 if transposed else 1
        outputs, blocks = gate_up[side], shapes[scales[0]][side]
        if not blocks or blocks % 2 or outputs % blocks or (outputs // blocks).bit_count() != 1:
            return None  # a block lies across gate and up
    return transposed


def split(
    tensors: Iterable[tuple[str, torch.Tensor]], stacks: Mapping[str, SplitStack]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the tensors, with each stack replaced by its matrices. Those are views, and need not be contiguous."""
    for name, tensor in tensors:
        if name in stacks:
            yield from stacks[name].matrices(tensor)
        else:
            yield name, tensor


def split_headers(headers: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A checkpoint's tensors on the meta device, as they are served."""
    return dict(split(headers.items(), find_stacks(headers)))
