"""From bytes of the mirror to live bytes, for the units whose layout is proven."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from ckptsync.device.patch import Edits, flat_bytes, storage_bytes
from ckptsync.engines.layout import Layout, NoPatchError
from ckptsync.engines.layout.sources import NOWHERE, distances, find_sources
from ckptsync.engines.layout.weight import Blocks, Weight
from ckptsync.engines.routes import Routes
from ckptsync.engines.vllm.loader import Loader
from ckptsync.engines.vllm.placement import Placement
from ckptsync.engines.vllm.probe import Finding, View
from ckptsync.engines.vllm.units import Place, Unit, storage_of
from ckptsync.receive.mirror import Mirror

SAMPLE_BYTES = 256


class Laid(NamedTuple):
    """A weight that its kernel does not keep as the checkpoint has it."""

    weight: Weight
    copies: np.ndarray  # the numbers of those that fill its values
    values: torch.Tensor  # in checkpoint layout
    scales: torch.Tensor  # likewise; the values again if it has none


class Translation(NamedTuple):
    edits: list[Edits]
    blocks: list[Blocks]
    redone_bytes: int  # those of the edits that the mirror's change does not account for


State = dict[Unit, list[Blocks]]  # of each of a unit's laid weights, for one version


def _holds(form: torch.Tensor, places: np.ndarray, expected: np.ndarray) -> bool:
    """It takes no device memory, and reads only as much of the storage as the places span."""
    if not len(places):
        return True
    first = places.min()
    return np.array_equal(storage_bytes(form)[first : places.max() + 1].cpu().numpy()[places - first], expected)


class Translator:
    def __init__(
        self, mirror: Mirror, placement: Placement, loader: Loader, findings: dict[Unit, Finding | str]
    ) -> None:
        """Call it after a reload."""
        self._data, self._placement, self._pairs = mirror.data, placement, loader.copies
        self._routes = Routes(mirror, loader.copies)
        self._fine_scales = {(fine.module, fine.tensor): (fine, mirrored) for fine, mirrored in loader.fine_scales}
        self._copies: dict[Place, list[int]] = defaultdict(list)
        for number, copy in enumerate(placement.copies):
            self._copies[copy.module, copy.tensor].append(number)

        self.unproven: dict[Unit, str] = {}  # with the reason
        self._slices = {unit: self._routes.slices[self._copies_of(unit.forms)] for unit in findings}
        self._kept: dict[Unit, list[Place]] = {}
        self._laid: dict[Unit, list[Laid]] = {}
        for unit, finding in findings.items():
            try:
                self._add(unit, finding)
            except NoPatchError as reason:
                self.unproven[unit] = str(reason)
        self._kept_copies = {unit: self._copies_of(places) for unit, places in self._kept.items()}

    def _copies_of(self, places: Iterable[Place]) -> np.ndarray:
        return np.array([number for place in places for number in self._copies[place]], np.int64)

    def _add(self, unit: Unit, finding: Finding | str) -> None:
        if isinstance(finding, str):
            raise NoPatchError(finding)
        places, computed = list(unit.forms), self._placement.computed or ()
        if [View.of(unit.live(place)) for place in places] != finding.views:
            raise NoPatchError("it is laid out otherwise than layers of its kind")
        for number in self._copies_of(places):
            if not self._routes.routed[number]:
                raise NoPatchError(f"vLLM's loader converts or rearranges {self._placement.copies[number].piece.name}")
        members = [([places[n] for n in member.numbers], layout) for member, layout in finding.layouts.items()]
        changed = {place for own, _ in members for place in own}
        for place, view in zip(places, finding.views, strict=True):
            if place in computed and (place in changed or view != View.of(unit.forms[place])):
                raise NoPatchError(f"vLLM's loader computes {'.'.join(place)}, and its kernel lays it out anew")
        self._laid[unit] = [self._lay(unit, own, layout) for own, layout in members]
        self._kept[unit] = [place for place in places if place not in changed and place not in computed]

    def _lay(self, unit: Unit, places: list[Place], layout: Layout) -> Laid:
        values, scales, sources = unit.forms[places[0]], unit.forms[places[-1]], None
        if layout.scaling:
            origin = self._data.ctypes.data
            codes, grids = ([self._pairs[number] for number in self._copies[place]] for place in places)
            positions = [(view, distances(mirrored, origin)) for view, mirrored in grids]
            if places[1] in self._fine_scales:
                fine, coarse = self._fine_scales[places[1]]
                own = (torch.from_numpy(distances(grid, origin)) for grid in coarse)
                positions.append((fine.live, fine.gather(own, padding=NOWHERE).numpy()))
            sources = find_sources(layout.scaling, (values, scales), codes, positions, self._data)
        return Laid(Weight(layout, self._data, sources), self._copies_of(places[:1]), values, scales)

    def touched(self, slices: list[int]) -> list[Unit]:
        """Those that these slices of the mirror fill."""
        is_touched = np.zeros(len(self._placement.needs.slices), bool)
        is_touched[slices] = True
        return [unit for unit, own in self._slices.items() if is_touched[own].any()]

    def survey(self, unit: Unit) -> list[Blocks]:
        return [laid.weight.survey() for laid in self._laid[unit]]

    def _offsets(self, laid: Laid, rising: np.ndarray) -> Edits:
        changes = self._routes.follow(rising, laid.copies)
        changes.addresses[:] -= laid.values.data_ptr()
        return changes

    def follow(self, unit: Unit, old: list[Blocks], rising: np.ndarray, room: int) -> Translation | None:
        """For a change of the mirror at `rising`. None says to reload the unit.

        `room` is for the bytes of blocks that must be requantized whole.
        """
        edits, new, redone = [self._routes.follow(rising, self._kept_copies[unit])], [], 0
        for laid, blocks in zip(self._laid[unit], old, strict=True):
            changes, origins = self._offsets(laid, rising), (storage_of(laid.values), storage_of(laid.scales))
            if (found := laid.weight.follow(blocks, changes, origins, room - redone)) is None:
                return None
            edits.append(found[0])
            new.append(found[1])
            redone += len(found[0].values) - len(changes.values)
        return Translation(edits, new, redone)

    def _sample(self, copies: np.ndarray) -> np.ndarray:
        """Positions at the start of the last copy."""
        return self._routes.table[copies[-1], 0] + np.arange(SAMPLE_BYTES)

    def passes_sample(self, unit: Unit, state: list[Blocks]) -> bool:
        """Whether a few of the bytes that `follow` would write, and all scales that it computes, are live already."""
        for place in self._kept[unit]:
            form, copies = unit.forms[place], self._copies_of([place])[-1:]
            addresses, values = self._routes.follow(self._sample(copies), copies)
            if not _holds(form, addresses - storage_of(form), values):
                return False
        for laid, blocks in zip(self._laid[unit], state, strict=True):
            found = laid.weight.follow(blocks, self._offsets(laid, self._sample(laid.copies)), (0, 0), limit=0)
            if found and not (_holds(laid.values, *found[0]) and _holds(laid.scales, *laid.weight.scale_bytes(blocks))):
                return False
        return True

    def matches(self, unit: Unit) -> bool:
        """Whether all of its live bytes are what the mirror's should become."""
        for number in self._kept_copies[unit]:
            live, mirrored = self._pairs[number]
            if not torch.equal(flat_bytes(live.cpu()), flat_bytes(mirrored)):
                return False
        for laid, blocks in zip(self._laid[unit], self.survey(unit), strict=True):
            routes = self._routes.table[laid.copies]
            routes[:, 1] -= laid.values.data_ptr()
            if blocks.sure and not (
                _holds(laid.scales, *laid.weight.scale_bytes(blocks))
                and laid.weight.holds_values(blocks, routes, storage_bytes(laid.values).cpu().numpy())
            ):
                return False
        return True
