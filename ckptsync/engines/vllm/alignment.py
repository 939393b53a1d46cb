"""Checks that every FP8 value will lie under its own scale. vLLM loads some layouts that break this in silence."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import nn

from ckptsync.checkpoint.recipe import working_sides
from ckptsync.engines.vllm import internals
from ckptsync.errors import UnsupportedError
from ckptsync.formats.grouped import Grouped
from ckptsync.formats.scheme import SCALE_SUFFIX, Scheme
from ckptsync.weights.slice import Slice, whole


def is_upright(model: nn.Module, write: Any) -> bool:
    """Whether one of vLLM's planned writes copies rows to rows, and leaves no gaps between them."""
    cols, region = getattr(model.get_submodule(write.module), write.tensor).shape[-1], write.dst
    expected = zip(region.shape[-2:], region.stride[-2:], (cols, 1), strict=False)
    return len(region.shape) == len(write.src) and all(size <= 1 or got == want for size, got, want in expected)


def corner(model: nn.Module, name: str, write: Any) -> tuple[int, int, int]:
    """The (matrix, row, column) at which one of vLLM's planned writes starts in its parameter."""
    *_, rows, cols = getattr(model.get_submodule(write.module), write.tensor).shape
    region = write.dst
    if not is_upright(model, write):
        raise UnsupportedError(
            f"vLLM's loader transposes or interleaves {name}, which ckptsync cannot do in FP8 yet. "
            "Add its layer to modules_to_not_convert."
        )
    return region.offset // (rows * cols), region.offset // cols % rows, region.offset % cols


def fused(model: nn.Module, entries: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    """For each weight that goes into one live matrix with others: all of them. It takes the load plan's entries."""
    matrices = defaultdict(list)
    for weight in sorted(entries):
        for write in (entries[weight].writes or ())[:1]:
            size = getattr(model.get_submodule(write.module), write.tensor).shape[-2:].numel()
            matrices[write.module, write.tensor, write.dst.offset // size].append(weight)
    return {weight: tuple(weights) for weights in matrices.values() if len(weights) > 1 for weight in weights}


def follows_groups(form: Grouped, values: Any, scales: Any) -> bool:
    """Whether a worker loads the scales of just those groups that it loads. It refuses a group that is cut."""
    boxes, scale_boxes = ({w.src for w in e.writes} if e.writes else {whole(e.shape)} for e in (values, scales))
    expected = set()
    for rows, (start, stop) in boxes:
        start, stop = start * form.packing, stop * form.packing
        if start % form.group or stop % form.group:
            raise UnsupportedError(
                f"This rank takes columns {start}:{stop} of {form.weight}, which cuts a group of {form.group}, so vLLM "
                "would apply the wrong scales. Choose another tensor-parallel size."
            )
        expected.add((rows, (start // form.group, stop // form.group)))
    return expected == scale_boxes


def is_aligned(model: nn.Module, values: Any, scales: Any, scheme: Scheme, suffix: str = SCALE_SUFFIX) -> bool:
    """Whether each block of a weight lands whole, under its own scale. It takes the load plan's entries for both."""
    if not values.writes or len(values.writes) != len(scales.writes or ()):
        return False
    for own, other in zip(values.writes, scales.writes, strict=True):
        is_pair = (other.module, other.tensor) == (own.module, own.tensor + suffix)
        if not (is_pair and is_upright(model, own) and is_upright(model, other)):
            return False
        matrix, *place = corner(model, values.name, own)
        starts, stops = zip(*own.src, strict=True)
        ends = [0 if stop == size else stop for stop, size in zip(stops, values.shape, strict=True)]
        if any(edge[-2] % scheme.block[0] or edge[-1] % scheme.block[1] for edge in (place, starts, ends)):
            return False
        box = tuple(zip(scheme.grid(starts), scheme.grid(stops), strict=True))
        if other.src != box or corner(model, values.name, other) != (matrix, *scheme.grid(tuple(place))):
            return False
    return True


def check_blocks(model: nn.Module, weights: dict[str, tuple[Any, Scheme]]) -> None:
    """`weights` has the load plan's entry for each FP8 tensor."""
    edges, first_cut = [], None
    for name, (entry, scheme) in weights.items():
        for write in entry.writes:
            places = corner(model, name, write)[1:]
            block = internals.live_block(model.get_submodule(write.module), scheme.block)
            for dim, (start, stop), size, at in zip((0, 1), write.src[-2:], entry.shape[-2:], places, strict=True):
                own = [start, at, *([stop] if stop != size else [])]
                edges += own
                if first_cut is None and any(edge % block[dim] for edge in own):
                    unit = ("row", "column")[dim]
                    first_cut = (
                        f"{name} cuts a {scheme.block[0]}x{scheme.block[1]} block: its {unit}s {start}:{stop} go to "
                        f"{unit} {at} of {write.module}.{write.tensor}, so vLLM would apply the wrong scales."
                    )
    if first_cut:
        raise UnsupportedError(f"{first_cut} {working_sides(edges)} Serve the BF16 model with one of them (--block).")


def check_scales(model: nn.Module, piece: Slice, values: Any, scales: Any) -> None:
    """`values` and `scales` are the planned writes of one slice. `scales` is None if there is no such write."""
    assert piece.scheme
    matrix, row, col = corner(model, piece.name, values)
    expected = (matrix, *piece.scheme.grid((row, col)))
    if scales is None or scales.src != piece.stored[1].box or corner(model, piece.name, scales) != expected:
        raise UnsupportedError(
            f"vLLM's loader does not put the scales of {piece.name} where it puts their blocks, which ckptsync "
            "cannot follow yet. Try another block size (--block) or tensor-parallel size."
        )
