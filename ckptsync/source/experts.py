"""Experts stacked in one 3-D tensor, as views under the served model's name for each."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from ckptsync.checkpoint.stacks import members_of
from ckptsync.errors import InputError, UnsupportedError
from ckptsync.formats.scheme import FLOATS, FP8, SCALE_SUFFIX
from ckptsync.source import lora
from ckptsync.source.catalog import WHOLE_OR_SHARD, Catalog
from ckptsync.source.named import Named
from ckptsync.source.names import Speller
from ckptsync.source.shard import ServedShard
from ckptsync.weights.slice import index, overlap

_SPLIT_IT = "Publish each expert's matrices under their served names."


class Stack(NamedTuple):
    """A source's 3-D tensor of experts, with the served matrices that it holds."""

    named: Named
    lasting: bool
    layer: str  # the served name, up to the expert's number
    names: list[list[str]]  # served, by expert and part
    shape: tuple[int, ...] | None  # served, of one part; None if no worker wants any


class Experts:
    """Splits the stacks of one source.

    A square one does not show which way round it is, so it waits for a stack of the same layer that does.
    """

    def __init__(self, catalog: Catalog, speller: Speller, claim: Callable[[Named, str], None]) -> None:
        self._catalog, self._speller, self._claim = catalog, speller, claim
        self._transposed: dict[str, bool] = {}
        self._waiting: dict[str, list[Stack]] = {}

    def recognize(self, named: Named, lasting: bool) -> Stack | None:
        """The tensor as a stack, if the served model has a matrix for each of its experts."""
        if len(named.shape) != 3 or not (members := members_of(named.name)):
            return None
        saved = members_of(named.saved or named.name) or members
        spellings = zip(members.names(0), members._replace(layer=saved.layer).names(0), strict=True)
        found = [self._speller.find(name, other if other != name else None) for name, other in spellings]
        firsts = [name.rpartition(".0.") for name in found if name]
        if len(firsts) < len(found):
            return None
        _refuse_unusual(named)
        layer, count = firsts[0][0], named.shape[0]
        names = [[f"{layer}.{expert}.{part}" for _, _, part in firsts] for expert in range(count + 1)]
        if names.pop()[0] in self._catalog.names or not names or names[-1][0] not in self._catalog.names:
            raise InputError(
                f"{named.name} holds {count} experts, which is not the number in the served model's {layer}. "
                "If they are one rank's share, make it a DTensor or a ckptsync.Shard. Otherwise check the config."
            )
        shapes = (self._catalog.shape_of(name) for parts in names for name in parts)
        stack = Stack(named, lasting, layer, names, next(filter(None, shapes), None))
        self._check_quantized(stack)
        return stack

    def _check_quantized(self, stack: Stack) -> None:
        """Refuses a quantized stack, unless it is in block FP8 and no block lies across gate and up."""
        named, wanted = stack.named, self._catalog.wanted
        if named.tensor.dtype in FLOATS and not named.name.endswith(SCALE_SUFFIX):
            return
        weights = (name.removesuffix(SCALE_SUFFIX) for parts in stack.names for name in parts)
        for piece in next(filter(None, map(wanted.get, weights)), ()):
            is_cut = len(stack.names[0]) > 1 and piece.shape[0] % piece.units[0]
            if not piece.scheme or is_cut or named.tensor.dtype not in (FP8, *FLOATS):
                raise UnsupportedError(
                    f"{named.name} is {named.tensor.dtype}, and quantized experts can be split only in the served "
                    "model's FP8 blocks. Publish them unquantized, or split into experts that each have their own "
                    "scales."
                )

    def split(self, stack: Stack) -> Iterator[tuple[Named, ServedShard]]:
        """The views of this stack and of any that waited for it, once it is known which way round they are."""
        for parts in stack.names:
            for name in parts:
                self._claim(stack.named, name)
        if stack.shape is None:
            return
        transposed = _orientation(stack)
        if transposed is None:
            transposed = self._transposed.get(stack.layer)
        if transposed is None:
            if not stack.lasting:  # the source may reuse its memory
                stack = stack._replace(named=stack.named._replace(tensor=stack.named.values().clone()))
            self._waiting.setdefault(stack.layer, []).append(stack)
            return
        self._transposed[stack.layer] = transposed
        for ready in (*self._waiting.pop(stack.layer, ()), stack):
            yield from self._views(ready, transposed)

    def finish(self) -> None:
        """Refuses a stack that is still waiting."""
        for stack, *_ in self._waiting.values():
            raise InputError(
                f"{stack.named.name} has the square shape {list(stack.named.shape)}, which may be [expert, "
                "out, in] or [expert, in, out]. Publish it together with the layer's other fused tensor, or from a "
                "module that sets is_transposed, or split into its experts."
            )

    def _views(self, stack: Stack, transposed: bool) -> Iterator[tuple[Named, ServedShard]]:
        named, shape = stack.named, stack.shape
        assert shape
        for held, local in named.views():
            outputs, inputs = held[:0:-1] if transposed else held[1:]
            for expert in range(*held[0]):
                for number, name in enumerate(stack.names[expert]):
                    first = number * shape[0]
                    shared = overlap((outputs,), ((first, first + shape[0]),))
                    if shared is None or self._catalog.shape_of(name) is None:
                        continue
                    [(start, stop)] = shared
                    box = ((expert, expert + 1), *((inputs, *shared) if transposed else (*shared, inputs)))
                    view, merge = local[index(box, held)][0], lora.merger(named.adapters, named.shape, box)
                    shard = ServedShard(
                        name,
                        shape,
                        ((start - first, stop - first), inputs),
                        view.T if transposed else view,
                        stack.lasting,
                        named.buffer,
                        merge and functools.partial(_merge_one, merge, transposed),
                    )
                    yield named, shard


def _merge_one(merge: lora.Merge, transposed: bool, matrix: torch.Tensor) -> torch.Tensor:
    return merge(matrix.T[None])[0].T if transposed else merge(matrix[None])[0]


def _refuse_unusual(named: Named) -> None:
    is_rearranged = named.conversion not in ((), ("Transpose",))  # which way round it is saved does not matter here
    if is_rearranged or (named.interleaved and "gate_up_proj" in named.name):
        raise UnsupportedError(
            f"{named.name} is interleaved or otherwise rearranged, not all of gate followed by all of up. {_SPLIT_IT}"
        )


def _orientation(stack: Stack) -> bool | None:
    """Whether it is transposed, if its shape or its module says."""
    assert stack.shape
    named, upright = stack.named, (len(stack.names[0]) * stack.shape[0], *stack.shape[1:])
    allowed = (False, True) if named.transposed is None else (bool(named.transposed),)
    fitting = [flipped for flipped in allowed if named.shape[1:] == (upright[::-1] if flipped else upright)]
    if not fitting:
        flag = "" if named.transposed is None else f" and is_transposed={named.transposed}"
        raise InputError(
            f"{named.name} has shape {list(named.shape)}{flag}, but the served model's {stack.names[0][0]} "
            f"is {list(stack.shape)}. {WHOLE_OR_SHARD}"
        )
    return fitting[0] if len(fitting) == 1 else None
