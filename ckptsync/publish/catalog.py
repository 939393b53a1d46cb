"""What the connected workers want of a source, by tensor name."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable

import torch

from ckptsync.checkpoint.layers import is_unquantized
from ckptsync.errors import InputError, listed
from ckptsync.publish.names import nearest
from ckptsync.quant.scheme import SCALE_SUFFIX
from ckptsync.wire.slices import Accepted, Format, Needs, Slice, overlap

Group = tuple[bytes, ...]  # the layouts of one replica's workers


class Catalog:
    def __init__(self, layouts: Iterable[Needs]) -> None:
        self.layouts = {needs.key: needs for needs in sorted(layouts, key=lambda needs: needs.key)}
        wanted: dict[str, dict[Slice, None]] = defaultdict(dict)  # dicts as ordered sets
        for needs in self.layouts.values():
            own = defaultdict(list)
            for piece in needs.slices:
                own[piece.name].append(piece)
            for name, source in (*zip(own, own, strict=True), *needs.aliases.items()):
                wanted[name].update(dict.fromkeys(own.get(source, ())))
        self.wanted = {name: list(pieces) for name, pieces in wanted.items() if pieces}  # aliases included
        self.tied = {name for needs in self.layouts.values() for pair in needs.aliases.items() for name in pair}
        self.names = self._common = frozenset[str]()
        for number, needs in enumerate(self.layouts.values()):
            names = needs.names
            self.names, self._common = self.names | names, self._common & names if number else names
        self.formats: dict[str, list[Format]] = {}  # by weight; several if replicas differ
        members = (piece for pieces in self.wanted.values() for piece in pieces if piece.short_format)
        for form in filter(None, dict.fromkeys(piece.format for piece in members)):
            self.formats.setdefault(form.weight, []).append(form)
        self.names = self.names.union(self.formats) if self.formats else self.names
        self.empty = {name for needs in self.layouts.values() for name in needs.empty}
        self._groups: list[Group] = []
        self._models: tuple[tuple[Group, ...], list[Catalog]] | None = None
        self._narrowed: dict[frozenset[bytes], Catalog] = {}

    def group(self, replicas: Iterable[Iterable[Needs]]) -> list[Group]:
        """Which layouts work together. For replicas that have left, it goes by what it has seen before."""
        present = {tuple(sorted({needs.key for needs in workers})) for workers in replicas}
        groups = {group for group in present if self.layouts.keys() >= set(group)}
        for fallback in (self._groups, [(key,) for key in self.layouts]):
            covered = {key for group in groups for key in group}
            groups.update(group for group in fallback if not covered.issuperset(group))
        self._groups = sorted(groups)
        return self._groups

    def models(self, replicas: tuple[Group, ...]) -> list["Catalog"]:
        """A catalog for each set of replicas that take the same sources, however they divide the model."""
        if len(replicas) < 2:
            return [self]
        if self._models is None or self._models[0] != replicas:
            alike: dict[object, list[bytes]] = defaultdict(list)
            for group in replicas:
                alike[Catalog(self.layouts[key] for key in group)._demands()] += group
            self._models = replicas, [self.narrowed(keys) for keys in alike.values()]
        return self._models[1]

    def _demands(self) -> object:
        wanted = ((name, piece) for name, pieces in self.wanted.items() for piece in pieces)
        tensors = frozenset((name, p.name, p.shape, p.dtype, p.scheme, p.role, p.short_format) for name, p in wanted)
        configs = frozenset(tuple(config.items()) for config in self.configs)
        return tensors, configs, self._common, frozenset(self.empty)

    def narrowed(self, layouts: Iterable[bytes]) -> "Catalog":
        """The same object at every step, so that what was worked out for it still holds."""
        if (keys := frozenset(layouts)) == self.layouts.keys():
            return self
        if keys not in self._narrowed:
            self._narrowed[keys] = Catalog(self.layouts[key] for key in keys)
        return self._narrowed[keys]

    @functools.cached_property
    def configs(self) -> list[Accepted]:
        """The distinct ones."""
        return list({tuple(n.config.items()): n.config for n in self.layouts.values() if n.config}.values())

    def converts(self, name: str, dtype: torch.dtype) -> bool:
        """Whether the tensor is a weight that the publisher must bring into a `Format`."""
        return name in self.formats and is_unquantized(dtype)

    def scales_of(self, weight: str) -> list[Slice]:
        """The slices that converting it fills, apart from its own."""
        names = dict.fromkeys(name for form in self.formats.get(weight, ()) for name in form.tensors[1:])
        return [piece for name in names for piece in self.wanted[name] if piece.format]

    def check_format(self, given: str, name: str, dtype: torch.dtype) -> None:
        """`given` is the source's spelling of `name`."""
        for form in self.formats.get(name, ()):
            if form.scaling is None and is_unquantized(dtype):
                raise InputError(
                    f"{given} is {dtype}, but the served model holds {name} in a format that ckptsync does not "
                    f"quantize to. Quantize it with the tool that made the checkpoint, and publish {_members(form)}."
                )
            if form.scaling and form.scaling.method == "online" and not is_unquantized(dtype):
                raise InputError(f"{given} is {dtype}, but the engine quantizes online. Publish it unquantized.")

    def covered_by(self, names: set[str], converted: set[str]) -> set[str]:
        """A source's `names`, and the scales that are made of its `converted` weights. Refuses half a layer."""
        made = set[str]()
        for form in (form for forms in self.formats.values() for form in forms):
            given = [name for name in form.tensors if name in names]
            if form.weight in converted:
                if given[1:]:
                    raise stray_scales(given[1], form.weight)
                if absent := [name for name in form.fused if name not in converted]:
                    raise InputError(f"{form.weight} shares its scale with {', '.join(absent)}. Publish them together.")
                made.update(form.tensors)
            elif 0 < len(given) < len(form.tensors):
                absent = [name for name in form.tensors if name not in names]
                raise InputError(f"{given[0]} comes without {', '.join(absent)}. Publish {_members(form)} together.")
        return names | made if made else names

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        """None if no worker has a use for the tensor."""
        return self.wanted[name][0].shape if name in self.wanted else None

    def wants(self, part: Slice, name: str | None = None) -> bool:
        """`name` is the one that it comes under, if not its own."""
        kind = part.name, part.shape, part.dtype, part.scheme, part.short_format
        pieces = self.wanted.get(name or part.name, ())
        alike = (p for p in pieces if (p.name, p.shape, p.dtype, p.scheme, p.short_format) == kind)
        return any(overlap(piece.box, part.box) == part.box for piece in alike)

    def check_known(self, given: str, name: str) -> None:
        """`given` is the source's spelling of `name`."""
        if name in self._common or not self.layouts:
            return
        for form in self.formats.get(name.rpartition(".")[0] + ".weight", ()) if name not in self.names else ():
            raise InputError(f"{given} is not of the served model's format, which has {_members(form)}. {_cure(form)}")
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
            if shape != piece.shape and not all(shape):
                raise InputError(
                    f"{name} is empty, but the served model's has shape {list(piece.shape)}. If it is offloaded or "
                    "partitioned, as by DeepSpeed ZeRO-3, bring its values back first."
                )
            if shape != piece.shape and piece.format and name != piece.format.weight:
                raise InputError(
                    f"{name} has shape {list(shape)}, but in the served model's format it has {list(piece.shape)}. "
                    f"{_cure(piece.format)}"
                )
            if shape != piece.shape:
                raise InputError(
                    f"{name} has shape {list(shape)}, but the served model's is {list(piece.shape)}. "
                    "Publish the whole tensor or a DTensor, from a model with the same config."
                )

    def check_complete(self, names: Collection[str]) -> None:
        """A tied tensor may come under either of its names."""
        if not (absent := [name for name in self.wanted if name not in names]):
            return
        covered = {piece for name in self.tied if name in names for piece in self.wanted.get(name, ())}
        lacking = (piece for name in absent for piece in self.wanted[name] if piece not in covered)
        if missing := list(dict.fromkeys(piece.name for piece in lacking if not piece.optional)):
            raise InputError(
                f"The source is missing {listed(missing)}. "
                "Publish the whole model, or pass partial=True to leave the rest as it is."
            )


def _members(form: Format) -> str:
    return " and ".join(form.tensors)


def _cure(form: Format) -> str:
    return f"Quantize as the served checkpoint was{', or publish the weight unquantized' if form.scaling else ''}."


def stray_scales(name: str, weight: str) -> InputError:
    return InputError(f"{name} comes without {weight} in FP8. Give both, or leave the scales out.")


def held_unquantized(name: str) -> InputError:
    return InputError(f"{name} comes in FP8, but the served model holds it unquantized. Publish it unquantized.")
