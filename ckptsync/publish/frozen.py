"""Leaving a peft model's frozen base out of a step, once the mirror has it and replicas keep the adapter apart.

torch counts a tensor's writes, but not those through `.data`, which is how peft merges. So each step also takes the
base's checksums, where it lies. At any difference, the step is a whole one.
"""

from typing import Any

import torch
from torch import nn

from ckptsync.device.checksums import sums_of
from ckptsync.device.patch import flat_bytes
from ckptsync.device.storage import PLAIN, check_memory
from ckptsync.errors import SyncError
from ckptsync.publish.ranks.group import Group
from ckptsync.source import dtensors
from ckptsync.source.catalog import Catalog
from ckptsync.source.fit import Fit
from ckptsync.source.named import Named
from ckptsync.source.names import speller
from ckptsync.source.read import Stream, read
from ckptsync.weights import digest
from ckptsync.weights.mirror import Mirror
from ckptsync.weights.version import Version


class Frozen:
    """Remembers the frozen base that was last published, without holding any of its tensors."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._base: list[object] | None = None  # its marks, when it was last published
        self._serial: int | None = None  # of the last version, if it has that base

    def leave_out(
        self, group: Group, source: Stream, fit: Fit, previous: Version | None, partial: bool
    ) -> tuple[Stream, bool]:
        """The source to read, and whether it is a partial update now. Every rank leaves its base out, or none."""
        base = self._base if self._builds_on(previous) else None
        self._base = self._serial = None
        if not fit.whole.slots:
            return source, partial
        tensors, held = list[Named](), dict[int, torch.Tensor]()
        if source.module is not None and source.inventory is None:  # as with every peft model
            tensors = list(read(source, fit.catalog))
            source = source._replace(named=tensors)
            held = _frozen(tensors, fit.catalog)
        if held:
            self._base = [fit.catalog, group.size, partial, [named.name for named in tensors], *_marks(tensors, held)]
        if all(group.gather("frozen", base is not None and base == self._base, bool)):
            return source._replace(named=[named._replace(held=at in held) for at, named in enumerate(tensors)]), True
        return source, partial

    def note(self, version: Version, fit: Fit) -> None:
        """Remembers an encoded version as one to build on, unless a model refused it and must meet that fault again."""
        self._serial = None if fit.unfit else version.serial

    def _builds_on(self, previous: Version | None) -> bool:
        if self._base is None or previous is None or previous.serial != self._serial:
            return False
        if not previous.done.done() or previous.done.exception():
            return False
        mirror, tiles = self._mirror, previous.held
        return bool((mirror.valid[tiles] & digest.equal(mirror.digests[tiles], previous.after[tiles])).all())


def _frozen(tensors: list[Named], catalog: Catalog) -> dict[int, torch.Tensor]:
    """This rank's values of the parameters that may be left out, by their places in the source."""
    if not any(named.adapters for named in tensors):
        return {}
    find = speller(catalog.names, catalog.aliases).find
    try:
        held = {at: values for at, values in enumerate(map(_values_if_frozen, tensors)) if values is not None}
        others = {find(named.name, named.saved) or "" for at, named in enumerate(tensors) if at not in held}
    except SyncError:  # reading it will say so
        return {}
    # A trained tensor may have to be compared with a frozen one, or share a scale with it.
    is_tied = others & catalog.tied and not others >= catalog.tied
    is_fused = any(form.fused for name in others for form in catalog.formats.get(name, ()))
    return {} if is_tied or is_fused else held


def _values_if_frozen(named: Named) -> torch.Tensor | None:
    given: Any = named.tensor
    values = given._local_tensor if dtensors.is_dtensor(given) else given
    is_merged = any(adapter.a is None for adapter in named.adapters)
    if not isinstance(given, nn.Parameter) or given.requires_grad or is_merged or type(values) not in PLAIN:
        return None
    check_memory(named.name, values)
    is_ordinary = values.dim() and values.is_contiguous() and not (values.is_inference() or given.is_inference())
    return values if is_ordinary else None


def _marks(tensors: list[Named], held: dict[int, torch.Tensor]) -> list[object]:
    """The write counts, forms and checksums of tensors. Any write changes one of them."""
    forms = [(at, tensors[at].tensor._version, own._version, own.shape, own.dtype) for at, own in held.items()]
    return [forms, sums_of(list(map(flat_bytes, held.values())))]
