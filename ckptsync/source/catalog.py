"""What the connected workers want of a source, by tensor name."""

import bisect
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

import torch

from ckptsync import limits
from ckptsync.checkpoint.layers import is_unquantized
from ckptsync.checkpoint.names import SHARDED_BY_COLUMNS
from ckptsync.errors import InputError, listed
from ckptsync.formats.base import Format, stray_scales
from ckptsync.formats.scheme import SCALE_SUFFIX
from ckptsync.source.names import nearest
from ckptsync.weights.boxes import STRIPS, TILE_BYTES, cut
from ckptsync.weights.layout import Accepted, Layout
from ckptsync.weights.slice import Kind, Slice, overlap

WIDEST_TILE_BYTES = 16 << 20  # up to which a tile has whole rows
LEAST_STRIP_BYTES = 128 << 10

INCOMPLETE_SOURCE = "The source is missing"  # how that error begins, also when it comes from another rank
WHOLE_OR_SHARD = (
    "Publish the whole tensor, a DTensor, or a ckptsync.Shard with the whole tensor's shape, from a model with the "
    "same config."
)

Crew = tuple[bytes, ...]  # the layouts of one replica's workers


class Catalog:
    """The layouts of some workers, joined. It cuts their slices into tiles, and checks a source against them."""

    def __init__(self, layouts: Iterable[Layout]) -> None:
        self.layouts = {layout.key: layout for layout in sorted(layouts, key=lambda layout: layout.key)}
        wanted: dict[str, dict[Slice, None]] = defaultdict(dict)  # dicts as ordered sets
        for layout in self.layouts.values():
            own = defaultdict(list)
            for piece in layout.slices:
                own[piece.name].append(piece)
                if piece.format and piece.is_packed:
                    own[piece.format.weight].append(piece.unpacked())
            for name, source in (*zip(own, own, strict=True), *layout.aliases.items()):
                wanted[name].update(dict.fromkeys(own.get(source, ())))
        self.wanted = {name: list(pieces) for name, pieces in wanted.items() if pieces}  # aliases included
        self.optional = {name for name, pieces in self.wanted.items() if pieces[0].optional}
        self.aliases = frozenset(pair for layout in self.layouts.values() for pair in layout.aliases.items())
        self.tied = {name for pair in self.aliases for name in pair}

        self.formats: dict[str, list[Format]] = {}  # by weight; several if replicas differ
        for name, pieces in self.wanted.items():
            for form in dict.fromkeys(_format_under(name, piece) for piece in pieces):
                if form and form not in self.formats.setdefault(form.weight, []):
                    self.formats[form.weight].append(form)
        names = [layout.names for layout in self.layouts.values()] or [frozenset()]
        self.names = frozenset(self.formats).union(*names)
        self._common = frozenset.intersection(*names).union(self.wanted.keys() - frozenset().union(*names))
        self.empty = {name for layout in self.layouts.values() for name in layout.empty}
        self.slots = sorted({layout.slot for layout in self.layouts.values()} - {""})
        self._is_stored = any(layout.is_stored for layout in self.layouts.values())
        self._crews: list[Crew] = []
        self._models: tuple[tuple[Crew, ...], list[Catalog]] | None = None
        self._narrowed: dict[frozenset[bytes], Catalog] = {}
        self._tiles: dict[Kind, list[Slice]] = {}
        self._complete: Collection[str] | None = None  # the last names that passed, which nobody changes
        self._alike: dict[frozenset[bytes], bool] = {}

    def tiles(self, name: str, model: "Catalog") -> list[Slice]:
        """What `model`, a narrowed catalog, wants of a tensor, cut so that each worker's slices are whole tiles."""
        kinds = {piece.kind: piece for piece in model.wanted.get(name, ())}
        return [tile for piece in kinds.values() for tile in self._tiles_like(piece)]

    def _tiles_like(self, piece: Slice) -> list[Slice]:
        if (kind := piece.kind) not in self._tiles:
            tiles = list(itertools.islice(self._cut(piece), limits.PARTS.most + 1))
            limits.PARTS.check(len(tiles), piece.name)
            self._tiles[kind] = tiles
        return self._tiles[kind]

    def _cut(self, piece: Slice) -> Iterator[Slice]:
        kind = piece.kind
        if weight := self.made_with(piece):
            yield from (own for tile in self._tiles_like(weight) for own in tile.stored if own.kind == kind)
            return
        boxes = [other.box for other in self.wanted[piece.name] if other.kind == kind]
        edges = [sorted({edge for box in boxes for edge in box[dim]}) for dim in range(len(piece.shape))]
        if self._is_stored:
            edges = [sorted({*own, *more}) for own, more in zip(edges, _strip_edges(piece), strict=True)]
        spans = [
            [
                range(bisect.bisect_left(own, a), bisect.bisect_left(own, b))
                for own, (a, b) in zip(edges, box, strict=True)
            ]
            for box in boxes
        ]
        limits.PARTS.check(sum(math.prod(map(len, span)) for span in spans), piece.name)
        for place in sorted({place for span in spans for place in itertools.product(*span)}):
            cell = tuple((own[at], own[at + 1]) for own, at in zip(edges, place, strict=True))
            yield from cut(piece.narrowed(cell), piece.units, TILE_BYTES, WIDEST_TILE_BYTES)

    def made_with(self, piece: Slice) -> Slice | None:
        """For a tensor such as scales: a slice of the weight that it is made with, whose boxes decide its own."""
        if not (form := piece.format) or piece.is_weight:
            return None
        weights = (other for other in self.wanted.get(form.weight, ()) if other.is_weight)
        return next((other for other in weights if any(own.kind == piece.kind for own in other.stored)), None)

    def is_like(self, layouts: Collection[Layout]) -> bool:
        """Whether a replica with these takes the same sources, and the same bytes, as this catalog's own."""
        if (keys := frozenset(layout.key for layout in layouts)) not in self._alike:
            other = Catalog(layouts)
            self._alike[keys] = other._demands() == self._demands() and other._common >= self._common
        return self._alike[keys]

    def crews(self, replicas: Iterable[Iterable[Layout]]) -> list[Crew]:
        """Which layouts work together. For replicas that have left, it goes by what it has seen before."""
        present = {tuple(sorted({layout.key for layout in workers})) for workers in replicas}
        crews = {crew for crew in present if self.layouts.keys() >= set(crew)}
        for fallback in (self._crews, [(key,) for key in self.layouts]):
            covered = {key for crew in crews for key in crew}
            crews.update(crew for crew in fallback if not covered.issuperset(crew))
        self._crews = sorted(crews)
        return self._crews

    def models(self, replicas: tuple[Crew, ...]) -> list["Catalog"]:
        """A catalog for each set of replicas that take the same sources, however they divide the model."""
        if len(replicas) < 2:
            return [self]
        if self._models is None or self._models[0] != replicas:
            alike: dict[object, list[bytes]] = defaultdict(list)
            for crew in replicas:
                own = Catalog(self.layouts[key] for key in crew)
                alike[own._demands(), own._common] += crew
            self._models = replicas, [self.narrowed(keys) for keys in alike.values()]
        return self._models[1]

    def _demands(self) -> object:
        """All that it asks of a source, however its workers divide the model."""
        tensors = frozenset((name, piece.kind) for name, pieces in self.wanted.items() for piece in pieces)
        configs = frozenset(tuple(config.items()) for config in self.configs)
        return tensors, configs, frozenset(self.empty), tuple(self.slots)

    def narrowed(self, layouts: Iterable[bytes]) -> "Catalog":
        """The catalog of some of its layouts. It is the same object at every step, so its caches last."""
        if (keys := frozenset(layouts)) == self.layouts.keys():
            return self
        if keys not in self._narrowed:
            self._narrowed[keys] = Catalog(self.layouts[key] for key in keys)
        return self._narrowed[keys]

    @functools.cached_property
    def configs(self) -> list[Accepted]:
        """The workers' distinct configs."""
        return list({tuple(n.config.items()): n.config for n in self.layouts.values() if n.config}.values())

    def converts(self, name: str, dtype: torch.dtype) -> bool:
        """Whether the tensor is a weight that the publisher must bring into a `Format`."""
        return name in self.formats and is_unquantized(dtype)

    def from_statistics(self, weight: str) -> list[str]:
        """The tensors that are made of statistics of the whole weight, such as a scale for each channel."""
        made = ((piece.format, piece.stored) for piece in self.wanted.get(weight, ()) if piece.is_weight)
        return list(dict.fromkeys(name for form, stored in made if form for name in form.tensors[len(stored) :]))

    def check_format(self, given: str, name: str, dtype: torch.dtype) -> None:
        """Refuses a weight whose dtype its served format cannot take. `given` is the source's spelling of `name`."""
        for form in self.formats.get(name, ()):
            form.check_source(given, is_unquantized(dtype), dtype)

    def covered_by(self, names: set[str], converted: set[str]) -> set[str]:
        """A source's `names`, and the tensors that are made of its `converted` weights. Refuses half a layer."""
        made = set[str]()
        for form in (form for forms in self.formats.values() for form in forms):
            given = [name for name in form.tensors if name in names]
            if form.weight in converted:
                if stray := [name for name in given if name != form.weight]:
                    raise stray_scales(stray[0], form.weight)
                if absent := [name for name in form.fused if name not in converted]:
                    raise InputError(f"{form.weight} shares its scale with {', '.join(absent)}. Publish them together.")
                made.update(form.tensors)
            elif len(given) == len(form.tensors):
                made.add(form.weight)
            elif given:
                raise form.incomplete(given)
        return names | made if made else names

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        """The served shape, or None if no worker has a use for the tensor."""
        return self.wanted[name][0].shape if name in self.wanted else None

    def wants(self, part: Slice, name: str | None = None) -> bool:
        """Whether any worker needs some of the part. `name` is the one that it comes under, if not its own."""
        kind, pieces = part.kind, self.wanted.get(name or part.name, ())
        return any(piece.kind == kind and overlap(piece.box, part.box) is not None for piece in pieces)

    def check_known(self, given: str, name: str) -> None:
        """Refuses a name that is not the served model's. `given` is the source's spelling of `name`."""
        if name in self._common or not self.layouts:
            return
        beside = () if name in self.names else self.formats.get(name.rpartition(".")[0] + ".weight", ())
        for form in beside:
            if not form.in_one_pass:
                raise InputError(f"{given} is not of the served model's format, which has {form.members}. {form.cure}")
        if (weight := name.removesuffix(SCALE_SUFFIX)) in self._common:
            raise held_unquantized(weight)
        if name in self.names:
            raise InputError(f"Only some workers of a replica know {given}. Start them all from the same model.")
        hint = f" The nearest name is {near}." if (near := nearest(given, self.names)) else ""
        raise InputError(
            f"{given} is not a tensor of the served model.{hint} Rename it, or leave it out with "
            f'ignore=["{given}"], which also takes patterns.'
        )

    def check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if name in self.empty and all(shape):
            raise InputError(
                f"{name} has shape {list(shape)}, but is empty in the served model, as when it is offloaded. Give it "
                "its memory there, and attach again."
            )
        for piece in self.wanted.get(name, ()):
            if shape == piece.shape:
                continue
            if not all(shape):
                raise InputError(
                    f"{name} is empty, but the served model's has shape {list(piece.shape)}. If it is offloaded, bring "
                    "its values back first. Under DeepSpeed ZeRO-3, publish the module and not its state dict."
                )
            if piece.format and piece.name != piece.format.weight:
                raise piece.format.misshapen(name, shape, piece.shape)
            raise InputError(
                f"{name} has shape {list(shape)}, but the served model's is {list(piece.shape)}. {WHOLE_OR_SHARD}"
            )

    def missing(self, needed: Iterable[str], names: Collection[str]) -> list[Slice]:
        """The slices of the `needed` tensors that `names` do not cover. A tied one may come under either name."""
        covered = {piece for name in self.tied if name in names for piece in self.wanted.get(name, ())}
        absent = (name for name in needed if name not in names)
        return [piece for name in absent for piece in self.wanted.get(name, ()) if piece not in covered]

    def lacking(self, names: Collection[str]) -> list[str]:
        """The tensors that a whole model must have, and that `names` do not cover."""
        return list(dict.fromkeys(piece.name for piece in self.missing(self.wanted, names) if not piece.optional))

    def check_complete(self, names: Collection[str]) -> None:
        """Refuses a source that has only these names, if they do not cover the model."""
        if names is self._complete:
            return
        if missing := self.lacking(names):
            raise InputError(
                f"{INCOMPLETE_SOURCE} {listed(missing)}. "
                "Publish the whole model, or pass partial=True to leave the rest as it is."
            )
        self._complete = names


def _strip_edges(piece: Slice) -> list[range]:
    """For each dimension: where tensor parallelism usually divides the tensor, so that a worker reads whole tiles."""
    shape, edges = piece.shape, [range(0)] * len(piece.shape)
    if len(shape) >= 2 and (piece.is_weight or not piece.format):
        dim = -1 if piece.name.removesuffix(".weight").rpartition(".")[2] in SHARDED_BY_COLUMNS else -2
        units, rest = divmod(shape[dim], piece.units[dim])
        strips = 1 if rest else math.gcd(units, STRIPS)
        while strips > 1 and math.prod(shape[-2:]) * piece.torch_dtype.itemsize < strips * LEAST_STRIP_BYTES:
            strips //= 2
        edges[dim] = range(0, shape[dim], shape[dim] // strips)
    return edges


def _format_under(name: str, piece: Slice) -> Format | None:
    """The slice's format, with its tensors renamed to match if `name` is a tied one."""
    if not (form := piece.format) or name == piece.name:
        return form
    return form.renamed(lambda own: name + own.removeprefix(form.weight)) if piece.is_weight else None


def held_unquantized(name: str) -> InputError:
    return InputError(f"{name} comes in FP8, but the served model holds it unquantized. Publish it unquantized.")
