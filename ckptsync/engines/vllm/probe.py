"""Learns how a kind of layer's kernel arranges its weights, and proves it, by post-processing test values.

Random values come first. If the kernel changes them, three sets of marks show where each matrix, row and column goes.
That map, with one of the rules for scales, must then explain every byte of the first result.

This overwrites the live layer, so it runs at start-up, before the weights are loaded for good.
"""

import itertools
import math
import re
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import Parameter
from vllm.platforms import current_platform

from ckptsync.device.patch import storage_bytes
from ckptsync.engines.arrangement import RULES, Arrangement, Map, ScaleMap, StackShape, patterns
from ckptsync.engines.arrangement.positions import distances, find_positions
from ckptsync.engines.arrangement.weight import Weight
from ckptsync.engines.vllm import internals
from ckptsync.engines.vllm.derived import fingerprint
from ckptsync.engines.vllm.units import Unit, storage_of
from ckptsync.errors import describe
from ckptsync.formats.scheme import FLOATS, FP8, SCALE_SUFFIX, Scheme
from ckptsync.replica.writer import NoPatchError
from ckptsync.weights.slice import aligned

# The tensors of a layer in a grouped format. The second kind stand for whole weights, and a kernel computes with them.
_GROUPED = re.compile(r"(w13_|w2_)?(weight(_packed|_scale)?|bias)")
_OVERALL = re.compile(r"(w13_|w2_)?(weight_shape|(weight|input)_global_scale)")
PINNED_SCALE = 0.37  # so that a kernel which folds an overall scale into other tensors shows it


class StorageView(NamedTuple):
    """How a tensor lies in its storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "StorageView":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def span(self) -> slice:
        """The bytes of the storage from the tensor's first element to its last."""
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)) + 1
        return slice(self.offset * self.dtype.itemsize, (self.offset + reach) * self.dtype.itemsize)


class Component(NamedTuple):
    """One tensor of a unit and, for FP8, its scales. Each is given as its number among the unit's forms."""

    values: int
    scales: int | None = None
    block: tuple[int, int] = (1, 1)
    refined: bool = False  # its blocks are finer than the checkpoint's, so its scales are no plain copy

    @property
    def numbers(self) -> list[int]:
        return [self.values] if self.scales is None else [self.values, self.scales]


class ProbeResult(NamedTuple):
    views: list[StorageView]  # of each form, once it is post-processed
    arrangements: dict[Component, Arrangement]  # the other components keep the checkpoint's bytes
    pinned: tuple[int, ...] = ()  # forms that are no components: all of this holds only while they stay as they are


class Experiment(NamedTuple):
    given: np.ndarray  # the bytes of all forms, end to end
    storages: list[np.ndarray]  # of each form, after post-processing


def _stack(form: torch.Tensor, cell_bytes: int = 1) -> StackShape:
    *outer, rows, columns = [1, 1, *form.shape]
    return math.prod(outer), rows, columns * form.itemsize // cell_bytes


def _is_grouped(unit: Unit) -> bool:
    forms = [(name, form) for (_, name), form in unit.forms.items()]
    is_known = all(form.is_contiguous() and (_GROUPED.fullmatch(n) or _OVERALL.fullmatch(n)) for n, form in forms)
    dtypes = {form.dtype for _, form in forms}
    has_exponents = any(name.endswith("_scale") and form.dtype == torch.uint8 for name, form in forms)
    return is_known and (any(name.endswith("_packed") for name, _ in forms) or (has_exponents and FP8 in dtypes))


def _allowed(name: str, dtype: torch.dtype) -> np.ndarray:
    """Returns the bytes that may occur in a grouped format's tensor of codes or of narrow scales."""
    every, is_scale = np.arange(256), name.endswith("_scale")
    if dtype == FP8:
        return every[:0x7F] if is_scale else every[every & 0x7F != 0x7F]
    return every[:0xFF] if is_scale else every


def _components(unit: Unit) -> list[Component]:
    """Pairs a unit's weights with their scales. Raises for a format whose cases the patterns do not all cover."""
    numbers, forms = {place: number for number, place in enumerate(unit.forms)}, list(unit.forms.values())
    if _is_grouped(unit):  # its kernel may move bytes, but change none
        return [Component(number) for (_, name), number in numbers.items() if _GROUPED.fullmatch(name)]
    if not all(form.dtype in (FP8, *FLOATS) and form.is_contiguous() for form in forms):
        raise NoPatchError("ckptsync does not know its format")
    components = []
    for (module, name), form in unit.forms.items():
        if form.dtype != FP8:
            continue
        layer = unit.model.get_submodule(module)
        height, width = getattr(layer, "weight_block_size", None) or (1, form.shape[-1])
        declared = height, width
        block = internals.live_block(layer, declared)
        scales = numbers.get((module, name + SCALE_SUFFIX), numbers.get((module, f"{name}_scale")))
        grid = Scheme(block).grid(tuple(form.shape))
        if scales is None or forms[scales].shape != grid or forms[scales].dtype != torch.float32:
            raise NoPatchError("it has no float32 scale for each block or row")
        components.append(Component(numbers[module, name], scales, block, refined=block != declared))
    paired = {number for component in components for number in component.numbers}
    return components + [Component(number) for number in range(len(forms)) if number not in paired]


class _Probe:
    def __init__(self, unit: Unit, loaded: set[int]) -> None:
        self._unit, self._loaded, self._components = unit, loaded, _components(unit)
        self._forms = list(unit.forms.values())
        self._starts = [0, *itertools.accumulate(aligned(form.nbytes) for form in self._forms)]
        self._before = fingerprint(unit, loaded)
        self._views: list[StorageView] = []
        components = {number for component in self._components for number in component.numbers}
        self._pinned = tuple(number for number in range(len(self._forms)) if number not in components)

    def _blank(self) -> np.ndarray:
        given = np.zeros(self._starts[-1], np.uint8)
        for number in self._pinned:
            form = self._forms[number]
            values = torch.full_like(form, PINNED_SCALE, device="cpu") if form.is_floating_point() else form.cpu()
            self._part(given, number)[:] = values.view(-1).view(torch.uint8).numpy()
        return given

    def _part(self, given: np.ndarray, number: int) -> np.ndarray:
        return given[self._starts[number] : self._starts[number] + self._forms[number].nbytes]

    def _values(self, given: np.ndarray, number: int) -> np.ndarray:
        return self._part(given, number).reshape(_stack(self._forms[number]))

    def _scales(self, given: np.ndarray, number: int) -> np.ndarray:
        return self._part(given, number).view(np.float32).reshape(_stack(self._forms[number], 4))

    def _random(self, turn: int) -> np.ndarray:
        given, rng, places = self._blank(), np.random.default_rng(turn), list(self._unit.forms)
        for values, scales, block, _ in self._components:
            if scales is None and (dtype := self._forms[values].dtype) not in FLOATS:
                patterns.random_bytes(self._part(given, values), _allowed(places[values][1], dtype), rng)
            elif scales is None:
                patterns.random_floats(self._part(given, values), self._forms[values].itemsize, rng)
            else:
                grid = self._scales(given, scales)
                patterns.random_blocks(self._values(given, values), grid, block, turn * grid.size, rng)
        return given

    def _marked(self, components: list[Component], digit: int) -> np.ndarray:
        given = self._blank()
        for values, scales, *_ in components:
            patterns.VALUE_MARKS.fill(self._values(given, values), digit)
            if scales is not None:
                exponents = self._scales(given, scales).view(np.uint32)
                patterns.EXPONENT_MARKS.fill(exponents, digit)
                exponents <<= 23
        return given

    def _post_process(self, given: np.ndarray) -> None:
        unit = self._unit
        internals.view_as_checkpoint(unit.model, unit.tensors())
        for number, form in enumerate(self._forms):
            form.view(-1).view(torch.uint8).copy_(torch.from_numpy(self._part(given, number)))
        unit.post_process()

    def _run(self, given: np.ndarray) -> Experiment:
        unit = self._unit
        self._post_process(given)
        views = [StorageView.of(unit.live(place)) for place in unit.forms]
        moved = any(storage_of(unit.live(place)) != storage_of(form) for place, form in unit.forms.items())
        if moved or (self._views and views != self._views):
            raise NoPatchError("its kernel lays it out anew for other values")
        self._views = views
        now = fingerprint(unit, self._loaded)
        if derived := [path for path in now if now[path] != self._before.get(path)]:
            raise NoPatchError(f"its kernel derives {derived[0]} from the weights")
        return Experiment(given, [storage_bytes(form).to("cpu", copy=True).numpy() for form in self._forms])

    def _is_kept(self, number: int, run: Experiment) -> bool:
        span = self._views[number].span
        in_place = span == StorageView.of(self._forms[number]).span
        return in_place and np.array_equal(run.storages[number][span], self._part(run.given, number))

    def learn(self) -> ProbeResult:
        if self._pinned:  # the kernel may derive what it likes from those alone
            self._post_process(self._random(turn=1))
            self._before = fingerprint(self._unit, self._loaded)
        grids = [
            self._forms[component.scales].numel() for component in self._components if component.scales is not None
        ]
        proofs = [self._run(self._random(turn)) for turn in range(max(map(patterns.rounds_for, grids), default=1))]
        if not all(self._forms[n].is_floating_point() or self._is_kept(n, proofs[0]) for n in self._pinned):
            raise NoPatchError("its kernel rewrites the shape that the checkpoint states")
        changed = [
            component
            for component in self._components
            if component.refined
            or not all(self._is_kept(number, run) for number in component.numbers for run in proofs)
        ]
        if not changed:
            return ProbeResult(self._views, {}, self._pinned)
        marked = [self._run(self._marked(changed, digit)).storages for digit in range(patterns.DIGITS)]
        arrangements = {component: self._arrangement(component, marked, proofs) for component in changed}
        return ProbeResult(self._views, arrangements, self._pinned)

    def _arrangement(
        self, component: Component, marked: list[list[np.ndarray]], proofs: list[Experiment]
    ) -> Arrangement:
        def cells(number: int) -> list[np.ndarray]:
            return [storages[number][self._views[number].span] for storages in marked]

        shape, start = _stack(self._forms[component.values]), self._views[component.values].span.start
        values = patterns.VALUE_MARKS.read(cells(component.values), shape, start, cell_bytes=1)
        self._check_rest(component.values, values, 1, marked[0], proofs[0].storages)
        candidates = [Arrangement(values, None)]
        number = component.scales
        if number is not None:
            exponents = self._views[number].dtype != torch.float32
            runs = cells(number) if exponents else [run.view(np.uint32) >> 23 for run in cells(number)]
            cell_bytes, start = 1 if exponents else 4, self._views[number].span.start
            scales = patterns.EXPONENT_MARKS.read(runs, _stack(self._forms[number], 4), start, cell_bytes)
            self._check_rest(number, scales, cell_bytes, marked[0], proofs[0].storages)
            candidates = [Arrangement(values, ScaleMap(component.block, scales, exponents, rule)) for rule in RULES]
        for arrangement in candidates:
            if values.rows.shape[1] == 1 and all(self._explains(component, arrangement, run) for run in proofs):
                return arrangement
        raise NoPatchError("its kernel changes values in an unknown way")

    def _check_rest(self, number: int, found: Map, cell_bytes: int, *runs: list[np.ndarray]) -> None:
        """Raises unless the live bytes that the map does not reach are padding, the same in both `runs`."""
        view, rows = self._views[number], found.rows[found.rows >= 0]
        reached = len(found.matrices) * len(rows) * len(found.columns) * cell_bytes
        if reached == math.prod(view.shape) * view.dtype.itemsize:
            return
        differs = runs[0][number] != runs[1][number]
        columns = (found.columns[:, None] + np.arange(cell_bytes)).ravel()
        for matrix, row in itertools.product(found.matrices, rows):
            differs[matrix + row + columns] = False
        if differs[view.span].any():
            raise NoPatchError("its kernel keeps more than the weights in their tensor")

    def _explains(self, component: Component, arrangement: Arrangement, run: Experiment) -> bool:
        """Whether the arrangement predicts the live bytes of this run."""
        form, in_mirror = self._forms[component.values], None
        if arrangement.scaling and component.scales is not None:
            grid = self._forms[component.scales]
            codes = torch.from_numpy(self._part(run.given, component.values)).view(form.shape)
            positions = self._starts[component.scales] + distances(grid, grid.data_ptr())
            in_mirror = find_positions(
                arrangement.scaling, (form, grid), [(form, codes)], [(grid, positions)], run.given
            )
        weight = Weight(arrangement, run.given, in_mirror)
        blocks = weight.read_blocks()
        places, expected = weight.scale_bytes(blocks)
        if not np.array_equal(run.storages[component.numbers[-1]][places], expected):
            return False
        route = np.array([[self._starts[component.values], 0, 1, form.nbytes, 0, 0]])
        return weight.holds_values(blocks, run.given, route, run.storages[component.values])


def _probe(unit: Unit, loaded: set[int]) -> ProbeResult | str:
    if not unit.layers:
        return ProbeResult([StorageView.of(form) for form in unit.forms.values()], {})
    # Elsewhere, kernels hand their weights to native libraries, whose copies no probe can see.
    if not (current_platform.is_cuda() or type(current_platform).__module__.startswith("ckptsync.")):
        return f"the layouts of {type(current_platform).__name__} are unknown"
    # A buffer may hold constants beside what the checkpoint has of it.
    buffers = [
        (form, form.clone()) for place, form in unit.forms.items() if not isinstance(unit.live(place), Parameter)
    ]
    try:
        return _Probe(unit, loaded).learn()
    except NoPatchError as reason:
        return str(reason)
    except Exception as error:
        return f"probing its kernel failed: {describe(error)}"
    finally:
        for form, values in buffers:
            form.copy_(values)


@torch.no_grad()
def probe(units: list[Unit]) -> dict[Unit, ProbeResult | str]:
    """Probes one unit of each kind. Returns each unit's result, or the reason why it cannot be patched.

    Call it while the model is in checkpoint form.
    """
    loaded = {storage_of(form) for unit in units for form in unit.forms.values()}
    kinds = {unit: unit.kind() for unit in units}
    found: dict[Hashable, ProbeResult | str] = {}
    for unit, kind in kinds.items():
        if kind not in found:
            found[kind] = _probe(unit, loaded)
    return {unit: found[kind] for unit, kind in kinds.items()}
