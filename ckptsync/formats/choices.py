"""The formats that a user can choose by name, and how a grouped format is recognized by its tensors."""

from collections.abc import Callable, Collection, Mapping
from typing import Literal, get_args

import msgspec
import torch

from ckptsync.errors import InputError, shown
from ckptsync.formats.base import Format
from ckptsync.formats.grouped import Grouped
from ckptsync.formats.int4 import Int4
from ckptsync.formats.mxfp4 import Mxfp4
from ckptsync.formats.mxfp8 import Mxfp8
from ckptsync.formats.nvfp4 import Nvfp4
from ckptsync.formats.scheme import Rounding

Fuser = Callable[[Collection[str]], Mapping[str, tuple[str, ...]]]  # which of some weights an engine fuses
Quantized = Literal["fp8", "mxfp8", "int4", "nvfp4", "mxfp4"]
Served = Literal["fp8", "bf16", "mxfp8", "int4", "nvfp4", "mxfp4"]
GROUPED: dict[str, type[Grouped]] = {kind.name: kind for kind in (Mxfp8, Int4, Nvfp4, Mxfp4)}


def chosen(format: object, block: tuple[int, int] | None, names: object = Served) -> Grouped | None:
    """Checks a user's `format` against the Literal `names`. Returns a sample of it if it is grouped, or else None.

    For a grouped format, `block` gives the size of a group.
    """
    if format not in get_args(names):
        raise InputError(f"format must be one of {', '.join(get_args(names))}, not {shown(format)}.")
    if not (kind := GROUPED.get(str(format))):
        return None
    if block and (block[1] not in kind.groups or block[0] not in (1, block[1])):
        sizes = " or ".join(map(str, kind.groups))
        raise InputError(
            f"The format {format} has groups of {sizes} values in a row, not {block[0]}x{block[1]} blocks. "
            "Leave the block size out" + (", or give one of those." if len(kind.groups) > 1 else ".")
        )
    return kind.of("weight", block[1] if block else None)


def joined(forms: Mapping[str, Format], fuser: Fuser) -> dict[str, Format]:
    """The formats `forms`, by weight, with `fused` filled in where fused weights must share one overall scale."""
    sharing = {weight for weight, form in forms.items() if isinstance(form, Nvfp4)}
    fused = fuser(sharing) if sharing else {}
    return {w: msgspec.structs.replace(form, fused=fused[w]) if w in fused else form for w, form in forms.items()}


def recognize(
    weight: str, names: Collection[str], tensors: Mapping[str, torch.Tensor], rounding: Rounding
) -> Grouped | None:
    """The grouped format, if any, that stores `weight` as exactly the tensors `names`, in their shapes and dtypes."""
    found = {name: (tuple(tensors[name].shape), tensors[name].dtype) for name in names}
    forms = (kind.of(weight, group, rounding) for kind in GROUPED.values() for group in kind.groups)
    return next((form for form in forms if found.keys() == set(form.tensors) and form.fits(found)), None)
