"""Checks that every quantized value will lie under its own scale. vLLM silently loads some shards that break this.

An entry is what vLLM's load plan says of one checkpoint tensor, and a write is one of the copies that it lists.
"""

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


def _written_shape(model: nn.Module, write: Any) -> Any:
    return getattr(model.get_submodule(write.module), write.tensor).shape


def is_upright(model: nn.Module, write: Any) -> bool:
    """Whether a write copies rows to rows, and leaves no gaps between them."""
    cols, region = _written_shape(model, write)[-1], write.dst
    expected = zip(region.shape[-2:], region.stride[-2:], (cols, 1), strict=False)
    return len(region.shape) == len(write.src) and all(size <= 1 or got == want for size, got, want in expected)


def corner(model: nn.Module, name: str, write: Any) -> tuple[int, int, int]:
    """Returns the (matrix, row, column) at which a write starts in its parameter."""
    *_, rows, cols = _written_shape(model, write)
    if not is_upright(model, write):
        raise UnsupportedError(
            f"vLLM's loader transposes or interleaves {name}, which ckptsync cannot do in FP8 yet. "
            "Add its layer to modules_to_not_convert."
        )
    return write.dst.offset // (rows * cols), write.dst.offset // cols % rows, write.dst.offset % cols


def fused(model: nn.Module, entries: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    """Maps each weight that shares a live matrix with others to all the weights in that matrix."""
    matrices = defaultdict(list)
    for weight in sorted(entries):
        if entries[weight].writes:
            write = entries[weight].writes[0]
            size = _written_shape(model, write)[-2:].numel()
            matrices[write.module, write.tensor, write.dst.offset // size].append(weight)
    return {weight: tuple(weights) for weights in matrices.values() if len(weights) > 1 for weight in weights}


def follows_groups(form: Grouped, values: Any, scales: Any) -> bool:
    """Whether a worker loads the scales of exactly the groups that it loads. Raises if it cuts a group."""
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
    """Whether each block of a weight lands whole, under its own scale. `values` and `scales` are entries."""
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
    """Raises if a write cuts an FP8 block, and names block sizes that work. `weights` has each one's entry."""
    edges, first_cut = [], None
    for name, (entry, scheme) in weights.items():
        for write in entry.writes:
            places = corner(model, name, write)[1:]
            block = internals.live_block(model.get_submodule(write.module), scheme.block)
            for dim, (start, stop), size, at in zip((0, 1), write.src[-2:], entry.shape[-2:], places, strict=True):
                own = [start, at] if stop == size else [start, at, stop]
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
    """Raises unless a slice's scales land on its blocks. `values` and `scales` are its writes, if any."""
    assert piece.scheme
    matrix, row, col = corner(model, piece.name, values)
    expected = (matrix, *piece.scheme.grid((row, col)))
    if scales is None or scales.src != piece.stored[1].box or corner(model, piece.name, scales) != expected:
        raise UnsupportedError(
            f"vLLM's loader does not put the scales of {piece.name} where it puts their blocks, which ckptsync "
            "cannot follow yet. Try another block size (--block) or tensor-parallel size."
        )
