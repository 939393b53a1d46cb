"""Translates changes in the mirror to changes of live bytes, for the units whose arrangement is proven."""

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
from ckptsync.engines.vllm.probe import ProbeResult, StorageView
from ckptsync.engines.vllm.reloader import Reloader
from ckptsync.engines.vllm.units import Place, Unit, storage_of
from ckptsync.replica.mirror import Mirror
from ckptsync.replica.routes import Changed, spread
from ckptsync.replica.writer import NoPatchError

SAMPLE_BYTES = 256


class Arranged(NamedTuple):
    """A weight that its kernel does not keep as the checkpoint has it."""

    weight: Weight
    copies: np.ndarray  # the numbers of those that fill its values
    values: torch.Tensor  # in checkpoint form
    scales: torch.Tensor  # likewise; the values again if it has none


class Translation(NamedTuple):
    edits: list[Edits | Runs]
    blocks: list[Blocks]
    redone_bytes: int  # those of the edits that the mirror's change does not account for


UnitBlocks = dict[Unit, list[Blocks]]  # of each of a unit's arranged weights, for one version


def _holds(form: torch.Tensor, places: np.ndarray, expected: np.ndarray) -> bool:
    """Whether a tensor's storage has these bytes at these places. It takes no device memory to find out."""
    if not len(places):
        return True
    first = places.min()
    return np.array_equal(storage_bytes(form)[first : places.max() + 1].cpu().numpy()[places - first], expected)


def _holds_scales(arranged: Arranged, blocks: Blocks) -> bool:
    return _holds(arranged.scales, *arranged.weight.scale_bytes(blocks))


class Translator:
    """Knows where every unit's bytes go in kernel form. Make it after a reload."""

    def __init__(
        self, mirror: Mirror, placement: Placement, reloader: Reloader, probed: dict[Unit, ProbeResult | str]
    ) -> None:
        self._data, self._placement, self._pairs = mirror.data, placement, reloader.copies
        self._writer, self._routes = reloader.writer, reloader.writer.routes
        self._fine_scales = {(fine.module, fine.tensor): (fine, mirrored) for fine, mirrored in reloader.fine_scales}
        self._copies: dict[Place, list[int]] = defaultdict(list)
        for number, copy in enumerate(placement.copies):
            self._copies[copy.module, copy.tensor].append(number)

        self.unproven: dict[Unit, str] = {}  # with the reason
        self._slices = {unit: reloader.slices([unit]) for unit in probed}
        self._kept: dict[Unit, list[Place]] = {}
        self._arranged: dict[Unit, list[Arranged]] = {}
        self._pinned: dict[Unit, np.ndarray] = {}  # slices that no patch can follow
        for unit, result in probed.items():
            try:
                self._add(unit, result)
            except NoPatchError as reason:
                self.unproven[unit] = str(reason)
        self._kept_copies = {unit: self._copies_of(places) for unit, places in self._kept.items()}

    def _copies_of(self, places: Iterable[Place]) -> np.ndarray:
        return np.array([number for place in places for number in self._copies[place]], np.int64)

    def _add(self, unit: Unit, result: ProbeResult | str) -> None:
        if isinstance(result, str):
            raise NoPatchError(result)
        places, computed = list(unit.forms), self._placement.computed or ()
        if [StorageView.of(unit.live(place)) for place in places] != result.views:
            raise NoPatchError("it is laid out otherwise than layers of its kind")
        pinned = [places[number] for number in result.pinned]
        for number in self._copies_of(place for place in places if place not in pinned):
            if not (self._routes.routed[number] or self._routes.strided[number]):
                raise NoPatchError(f"vLLM's loader converts or rearranges {self._placement.copies[number].piece.name}")
        components = [
            ([places[n] for n in component.numbers], arrangement)
            for component, arrangement in result.arrangements.items()
        ]
        changed = {place for own, _ in components for place in own}
        changed.update(place for place in pinned if unit.forms[place].is_floating_point())  # a shape stays as it is
        for place, view in zip(places, result.views, strict=True):
            if place in computed and (place in changed or view != StorageView.of(unit.forms[place])):
                raise NoPatchError(f"vLLM's loader computes {'.'.join(place)}, and its kernel lays it out anew")
        self._arranged[unit] = [self._arrange(unit, own, arrangement) for own, arrangement in components]
        self._kept[unit] = [place for place in places if place not in {*changed, *pinned} and place not in computed]
        if pinned:
            self._pinned[unit] = self._routes.slices[self._copies_of(pinned)]

    def _arrange(self, unit: Unit, places: list[Place], arrangement: Arrangement) -> Arranged:
        values, scales, in_mirror = unit.forms[places[0]], unit.forms[places[-1]], None
        if arrangement.scaling:
            if self._routes.strided[self._copies_of(places)].any():
                raise NoPatchError(f"vLLM's loader rearranges {'.'.join(places[0])}, and so does its kernel")
            origin = self._data.ctypes.data
            codes, grids = ([self._pairs[number] for number in self._copies[place]] for place in places)
            positions = [(view, distances(mirrored, origin)) for view, mirrored in grids]
            if places[1] in self._fine_scales:
                fine, coarse = self._fine_scales[places[1]]
                own = (torch.from_numpy(distances(grid, origin)) for grid in coarse)
                positions.append((fine.live, fine.gather(own, padding=NOWHERE).numpy()))
            in_mirror = find_positions(arrangement.scaling, (values, scales), codes, positions, self._data)
        return Arranged(Weight(arrangement, self._data, in_mirror), self._copies_of(places[:1]), values, scales)

    def touched(self, slices: np.ndarray) -> list[Unit]:
        """Returns the units that these slices of the mirror fill."""
        return self._having(slices, self._slices)

    def rescaled(self, slices: np.ndarray) -> list[Unit]:
        """Returns the units that have an overall scale among these slices."""
        return self._having(slices, self._pinned)

    def _having(self, slices: np.ndarray, by_unit: dict[Unit, np.ndarray]) -> list[Unit]:
        is_touched = np.zeros(len(self._placement.layout.slices), bool)
        is_touched[slices] = True
        return [unit for unit, own in by_unit.items() if is_touched[own].any()]

    def read_blocks(self, unit: Unit) -> list[Blocks]:
        return [arranged.weight.read_blocks() for arranged in self._arranged[unit]]

    def has_blocks(self, unit: Unit) -> bool:
        """Whether the unit's patches depend on more of the mirror than the bytes that change."""
        return any(arranged.scales is not arranged.values for arranged in self._arranged[unit])

    def has_scales(self, unit: Unit, state: list[Blocks]) -> bool:
        """Whether the mirror has the scales that `state` has for the unit."""
        pairs = zip(self._arranged[unit], state, strict=True)
        return all(arranged.weight.scales().tobytes() == blocks.scales.tobytes() for arranged, blocks in pairs)

    def _changes(self, copies: np.ndarray, changed: Changed) -> list[Edits | Runs]:
        """Returns the changes of these copies, at their addresses in checkpoint form."""
        strided = copies[self._routes.strided[copies]]
        rearranged = [spread(changed.of(np.array([number])).edits(), self._pairs[number][0]) for number in strided]
        return [changed.of(copies[self._routes.routed[copies]]), *rearranged]

    def _offsets(self, arranged: Arranged, changed: Changed) -> Edits:
        runs = Runs.joined(self._changes(arranged.copies, changed))
        runs.table[:, 4] -= arranged.values.data_ptr()
        return runs.edits()

    def translate(
        self, unit: Unit, old: list[Blocks], changed: Changed, before: Changed, room: int
    ) -> Translation | None:
        """Returns the unit's edits and new blocks, or None if it must be reloaded.

        `before` has the bytes that `changed` replaces, if the unit has blocks. `room` is the most bytes that may be
        requantized in whole blocks.
        """
        edits = self._changes(self._kept_copies[unit], changed)
        new, redone = [], 0
        for arranged, blocks in zip(self._arranged[unit], old, strict=True):
            changes, origins = (
                self._offsets(arranged, changed),
                (storage_of(arranged.values), storage_of(arranged.scales)),
            )
            replaced = self._offsets(arranged, before).values if len(blocks.sums) else changes.values
            found = arranged.weight.translate(blocks, changes, replaced, origins, room - redone)
            if found is None:
                return None
            own_edits, new_blocks = found
            edits += own_edits
            new.append(new_blocks)
            redone += sum(len(part.values) for part in own_edits) - len(changes.values)
        return Translation(edits, new, redone)

    def _sample(self, copies: np.ndarray, origin: int) -> Edits:
        """Returns the first bytes of the last copy, with their distances from `origin`."""
        start, address, _, width, *_ = self._routes.table[copies[-1]]
        steps = np.arange(min(width, SAMPLE_BYTES))
        sample = Edits(address + steps, self._data[start + steps])
        if self._routes.strided[copies[-1]]:
            sample = spread(sample, self._pairs[copies[-1]][0])
        return Edits(sample.addresses - origin, sample.values)

    def passes_sample(self, unit: Unit, state: list[Blocks]) -> bool:
        """Whether a few of the unit's live bytes, and all scales that its kernel makes, are right."""
        for place in self._kept[unit]:
            form = unit.forms[place]
            if self._copies[place] and not _holds(form, *self._sample(self._copies_of([place]), storage_of(form))):
                return False
        for arranged, blocks in zip(self._arranged[unit], state, strict=True):
            sample = self._sample(arranged.copies, arranged.values.data_ptr())
            if found := arranged.weight.translate(blocks, sample, sample.values, (0, 0), limit=0):
                [values, *_], _ = found
                if not (_holds(arranged.values, *values) and _holds_scales(arranged, blocks)):
                    return False
        return True

    def matches(self, unit: Unit) -> bool:
        """Whether all of the unit's live bytes are what its kernel should make of the mirror's."""
        if self._writer.differing(self._kept_copies[unit]):
            return False
        for arranged, blocks in zip(self._arranged[unit], self.read_blocks(unit), strict=True):
            if blocks.sure and not (_holds_scales(arranged, blocks) and self._holds_values(arranged, blocks)):
                return False
        return True

    def _holds_values(self, arranged: Arranged, blocks: Blocks) -> bool:
        data, routes = self._data, self._routes.table[arranged.copies]
        routes[:, 1] -= arranged.values.data_ptr()
        if self._routes.strided[arranged.copies].any():  # first rearrange them as vLLM's loader does
            form = torch.zeros(arranged.values.shape, dtype=arranged.values.dtype, device="cpu")
            for number, offset in zip(arranged.copies, routes[:, 1] // form.itemsize, strict=True):
                live, mirrored = self._pairs[number]
                form.as_strided(live.shape, live.stride(), offset).copy_(mirrored)
            data, routes = flat_bytes(form).numpy(), np.array([[0, 0, 1, form.nbytes, 0, 0]])
        return arranged.weight.holds_values(blocks, data, routes, storage_bytes(arranged.values).cpu().numpy())
