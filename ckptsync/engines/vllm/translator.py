"""From bytes of the mirror to live bytes, for the units whose layout is proven."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from ckptsync.device.patch import Edits, Runs, flat_bytes, storage_bytes
from ckptsync.engines.arrangement import Arrangement
from ckptsync.engines.arrangement.positions import NOWHERE, distances, find_positions
from ckptsync.engines.arrangement.weight import Blocks, Weight
from ckptsync.engines.vllm.placement import Placement
from ckptsync.engines.vllm.probe import Footprint, ProbeResult
from ckptsync.engines.vllm.reloader import Reloader
from ckptsync.engines.vllm.units import Place, Unit, storage_of
from ckptsync.replica.mirror import Mirror
from ckptsync.replica.routes import Changed, spread
from ckptsync.replica.writer import NoPatchError

SAMPLE_BYTES = 256


class Laid(NamedTuple):
    """A weight that its kernel does not keep as the checkpoint has it."""

    weight: Weight
    copies: np.ndarray  # the numbers of those that fill its values
    values: torch.Tensor  # in checkpoint layout
    scales: torch.Tensor  # likewise; the values again if it has none


class Translation(NamedTuple):
    edits: list[Edits | Runs]
    blocks: list[Blocks]
    redone_bytes: int  # those of the edits that the mirror's change does not account for


UnitBlocks = dict[Unit, list[Blocks]]  # of each of a unit's laid weights, for one version


def _holds(form: torch.Tensor, places: np.ndarray, expected: np.ndarray) -> bool:
    """It takes no device memory, and reads only as much of the storage as the places span."""
    if not len(places):
        return True
    first = places.min()
    return np.array_equal(storage_bytes(form)[first : places.max() + 1].cpu().numpy()[places - first], expected)


class Translator:
    def __init__(
        self, mirror: Mirror, placement: Placement, reloader: Reloader, findings: dict[Unit, ProbeResult | str]
    ) -> None:
        """Call it after a reload."""
        self._data, self._placement, self._pairs = mirror.data, placement, reloader.copies
        self._writer, self._routes = reloader.writer, reloader.writer.routes
        self._fine_scales = {(fine.module, fine.tensor): (fine, mirrored) for fine, mirrored in reloader.fine_scales}
        self._copies: dict[Place, list[int]] = defaultdict(list)
        for number, copy in enumerate(placement.copies):
            self._copies[copy.module, copy.tensor].append(number)

        self.unproven: dict[Unit, str] = {}  # with the reason
        self._slices = {unit: reloader.slices([unit]) for unit in findings}
        self._kept: dict[Unit, list[Place]] = {}
        self._laid: dict[Unit, list[Laid]] = {}
        self._pinned: dict[Unit, np.ndarray] = {}  # slices that no patch can follow
        for unit, finding in findings.items():
            try:
                self._add(unit, finding)
            except NoPatchError as reason:
                self.unproven[unit] = str(reason)
        self._kept_copies = {unit: self._copies_of(places) for unit, places in self._kept.items()}

    def _copies_of(self, places: Iterable[Place]) -> np.ndarray:
        return np.array([number for place in places for number in self._copies[place]], np.int64)

    def _add(self, unit: Unit, finding: ProbeResult | str) -> None:
        if isinstance(finding, str):
            raise NoPatchError(finding)
        places, computed = list(unit.forms), self._placement.computed or ()
        if [Footprint.of(unit.live(place)) for place in places] != finding.views:
            raise NoPatchError("it is laid out otherwise than layers of its kind")
        pinned = [places[number] for number in finding.pinned]
        for number in self._copies_of(place for place in places if place not in pinned):
            if not (self._routes.routed[number] or self._routes.strided[number]):
                raise NoPatchError(f"vLLM's loader converts or rearranges {self._placement.copies[number].piece.name}")
        members = [([places[n] for n in member.numbers], layout) for member, layout in finding.layouts.items()]
        changed = {place for own, _ in members for place in own}
        changed.update(place for place in pinned if unit.forms[place].is_floating_point())  # a shape stays as it is
        for place, view in zip(places, finding.views, strict=True):
            if place in computed and (place in changed or view != Footprint.of(unit.forms[place])):
                raise NoPatchError(f"vLLM's loader computes {'.'.join(place)}, and its kernel lays it out anew")
        self._laid[unit] = [self._lay(unit, own, layout) for own, layout in members]
        self._kept[unit] = [place for place in places if place not in {*changed, *pinned} and place not in computed]
        if pinned:
            self._pinned[unit] = self._routes.slices[self._copies_of(pinned)]

    def _lay(self, unit: Unit, places: list[Place], layout: Arrangement) -> Laid:
        values, scales, sources = unit.forms[places[0]], unit.forms[places[-1]], None
        if layout.scaling:
            if self._routes.strided[self._copies_of(places)].any():
                raise NoPatchError(f"vLLM's loader rearranges {'.'.join(places[0])}, and so does its kernel")
            origin = self._data.ctypes.data
            codes, grids = ([self._pairs[number] for number in self._copies[place]] for place in places)
            positions = [(view, distances(mirrored, origin)) for view, mirrored in grids]
            if places[1] in self._fine_scales:
                fine, coarse = self._fine_scales[places[1]]
                own = (torch.from_numpy(distances(grid, origin)) for grid in coarse)
                positions.append((fine.live, fine.gather(own, padding=NOWHERE).numpy()))
            sources = find_positions(layout.scaling, (values, scales), codes, positions, self._data)
        return Laid(Weight(layout, self._data, sources), self._copies_of(places[:1]), values, scales)

    def touched(self, slices: np.ndarray) -> list[Unit]:
        """Those that these slices of the mirror fill."""
        return self._having(slices, self._slices)

    def rescaled(self, slices: np.ndarray) -> list[Unit]:
        """Those of which they change an overall scale."""
        return self._having(slices, self._pinned)

    def _having(self, slices: np.ndarray, by_unit: dict[Unit, np.ndarray]) -> list[Unit]:
        is_touched = np.zeros(len(self._placement.layout.slices), bool)
        is_touched[slices] = True
        return [unit for unit, own in by_unit.items() if is_touched[own].any()]

    def survey(self, unit: Unit) -> list[Blocks]:
        return [laid.weight.survey() for laid in self._laid[unit]]

    def has_blocks(self, unit: Unit) -> bool:
        """Whether its patches depend on more of the mirror than the bytes that change."""
        return any(laid.scales is not laid.values for laid in self._laid[unit])

    def has_scales(self, unit: Unit, state: list[Blocks]) -> bool:
        """Whether the mirror has the scales of that version."""
        pairs = zip(self._laid[unit], state, strict=True)
        return all(laid.weight.scales().tobytes() == blocks.scales.tobytes() for laid, blocks in pairs)

    def _changes(self, copies: np.ndarray, changed: Changed) -> list[Edits | Runs]:
        """At their addresses in checkpoint layout."""
        strided = copies[self._routes.strided[copies]]
        rearranged = [spread(changed.of(np.array([number])).edits(), self._pairs[number][0]) for number in strided]
        return [changed.of(copies[self._routes.routed[copies]]), *rearranged]

    def _offsets(self, laid: Laid, changed: Changed) -> Edits:
        runs = Runs.joined(self._changes(laid.copies, changed))
        runs.table[:, 4] -= laid.values.data_ptr()
        return runs.edits()

    def follow(self, unit: Unit, old: list[Blocks], changed: Changed, before: Changed, room: int) -> Translation | None:
        """`before` has the bytes that `changed` replaces, if the unit has blocks. None says to reload the unit.

        `room` is for the bytes of blocks that must be requantized whole.
        """
        edits = self._changes(self._kept_copies[unit], changed)
        new, redone = [], 0
        for laid, blocks in zip(self._laid[unit], old, strict=True):
            changes, origins = self._offsets(laid, changed), (storage_of(laid.values), storage_of(laid.scales))
            replaced = self._offsets(laid, before).values if len(blocks.sums) else changes.values
            if (found := laid.weight.follow(blocks, changes, replaced, origins, room - redone)) is None:
                return None
            edits += found[0]
            new.append(found[1])
            redone += sum(len(part.values) for part in found[0]) - len(changes.values)
        return Translation(edits, new, redone)

    def _sample(self, copies: np.ndarray, origin: int) -> Edits:
        """The first bytes of the last copy, with their distances from `origin`."""
        start, address, _, width, *_ = self._routes.table[copies[-1]]
        steps = np.arange(min(width, SAMPLE_BYTES))
        sample = Edits(address + steps, self._data[start + steps])
        if self._routes.strided[copies[-1]]:
            sample = spread(sample, self._pairs[copies[-1]][0])
        return Edits(sample.addresses - origin, sample.values)

    def passes_sample(self, unit: Unit, state: list[Blocks]) -> bool:
        """Whether a few of the bytes that `follow` would write, and all scales that it computes, are live already."""
        for place in self._kept[unit]:
            form = unit.forms[place]
            if self._copies[place] and not _holds(form, *self._sample(self._copies_of([place]), storage_of(form))):
                return False
        for laid, blocks in zip(self._laid[unit], state, strict=True):
            sample = self._sample(laid.copies, laid.values.data_ptr())
            found = laid.weight.follow(blocks, sample, sample.values, (0, 0), limit=0)
            if found and not (
                _holds(laid.values, *found[0][0]) and _holds(laid.scales, *laid.weight.scale_bytes(blocks))
            ):
                return False
        return True

    def matches(self, unit: Unit) -> bool:
        """Whether all of its live bytes are what the mirror's should become."""
        if self._writer.differing(self._kept_copies[unit]):
            return False
        for laid, blocks in zip(self._laid[unit], self.survey(unit), strict=True):
            if blocks.sure and not (
                _holds(laid.scales, *laid.weight.scale_bytes(blocks))
                and laid.weight.holds_values(blocks, *self._expected(laid), storage_bytes(laid.values).cpu().numpy())
            ):
                return False
        return True

    def _expected(self, laid: Laid) -> tuple[np.ndarray, np.ndarray]:
        """Bytes, and the routes from them to the weight's offsets. What a loader rearranges is first rearranged."""
        routes = self._routes.table[laid.copies]
        routes[:, 1] -= laid.values.data_ptr()
        if not self._routes.strided[laid.copies].any():
            return self._data, routes
        form = torch.zeros(laid.values.shape, dtype=laid.values.dtype, device="cpu")
        for number, offset in zip(laid.copies, routes[:, 1] // form.itemsize, strict=True):
            live, mirrored = self._pairs[number]
            form.as_strided(live.shape, live.stride(), offset).copy_(mirrored)
        return flat_bytes(form).numpy(), np.array([[0, 0, 1, form.nbytes, 0, 0]])
