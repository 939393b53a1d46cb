"""A source's tensors, one by one, under the names of the served models."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Set

from ckptsync import limits
from ckptsync.device.storage import check_initialized
from ckptsync.errors import InputError, SyncError, UnsupportedError
from ckptsync.formats.base import Box
from ckptsync.source import dtensors, lora
from ckptsync.source.adapters import refuse_factor
from ckptsync.source.catalog import Catalog
from ckptsync.source.experts import Experts
from ckptsync.source.factors import adaptable_layer, factor_names, factors, no_room, not_merged
from ckptsync.source.fit import Fit
from ckptsync.source.named import Named
from ckptsync.source.names import Speller, speller
from ckptsync.source.shard import ServedShard
from ckptsync.weights.slice import whole

Traced = tuple[Named, ServedShard]  # a shard, and the tensor that it is a view of
Refusals = dict[Catalog, str]  # the models that have dropped out, and why

_ORIGINAL = re.compile(r"(?<![^.])original_module\.")
_LAYER = re.compile(r"(?<![^.])\d+(?=\.)")


def traced(tensors: Iterable[Named], lasting: bool, fit: Fit, refusals: Refusals) -> Iterator[Traced]:
    """The tensors' shards, under the names of every served model that they fit. It adds the others to `refusals`."""
    namings = {model: Naming(model, lasting, merges=not fit.whole.slots) for model in fit.models}
    for named in tensors:
        limits.NAME.check(len(named.name), named.name)
        check_initialized(named.name, named.tensor)
        limits.DIMENSIONS.check(len(named.shape), named.name)
        if len(namings) == 1:
            yield from namings[fit.models[0]].shards(named)
        else:
            yield from _for_several(named, namings, fit, refusals)
    _check(fit, lambda model: namings[model].finish(), refusals)
    fit.sharded = frozenset().union(*(namings[model].claims.sharded for model in fit.models))


def _for_several(named: Named, namings: Mapping[Catalog, "Naming"], fit: Fit, refusals: Refusals) -> Iterable[Traced]:
    """A tensor's shards for several served models: each once, however many want it."""
    found: dict[Catalog, list[Traced]] = {}

    def find(model: Catalog) -> None:
        found[model] = list(namings[model].shards(named))
        for _, shard in found[model]:
            model.check_shape(shard.name, shard.shape)

    _check(fit, find, refusals)
    distinct = {(shard.name, shard.box): (origin, shard) for model in fit.models for origin, shard in found[model]}
    return distinct.values()


def _check(fit: Fit, check: Callable[[Catalog], object], refusals: Refusals) -> None:
    """As `Fit.check`, but it also notes each refusal."""
    for model in fit.models:
        try:
            check(model)
        except SyncError as error:
            fit.refuse(model, error)
            refusals[model] = str(error)


class Naming:
    """Turns a source's tensors into shards for one served model."""

    def __init__(self, catalog: Catalog, lasting: bool, merges: bool) -> None:
        """Unless it `merges` adapters into their weights, they go to the LoRA slot."""
        self._merges, self._has_held = merges, False
        self._catalog, self._lasting, self._names = catalog, lasting, speller(catalog.names, catalog.aliases)
        self.claims = Claims(catalog)
        self._experts = Experts(catalog, self._names, self.claims.claim)
        self._leftovers = Leftovers(catalog, self._names)

    def shards(self, named: Named) -> Iterator[Traced]:
        """What this rank holds of the tensor and of its LoRA factors. A stack of experts may come later."""
        catalog, names = self._catalog, self._names
        if named.conversion and named.saved and names.find(named.saved):
            raise UnsupportedError(
                f"transformers rearranges the values of {named.name} when it saves them as {named.saved}. "
                "Publish the folder that save_pretrained() writes."
            )
        name = names.find(named.name, named.saved)
        if not named.persistent and (name in self.claims.spellings or name not in catalog.wanted):
            return
        if self._merges:
            yield from self._values(named, name)
            return
        own = list(self._factors(named, name))
        if named.held:
            self._has_held = True
        else:
            of_bias = tuple(one for one in named.adapters if one.a is None)
            yield from self._values(named._replace(adapters=of_bias), name)
        yield from own

    def _values(self, named: Named, name: str | None) -> Iterator[Traced]:
        catalog = self._catalog
        if name is None:
            refuse_factor(named.name)
            if stack := self._experts.recognize(named, self._lasting):
                yield from map(self.claims.once, self._experts.split(stack))
                return
            if self._leftovers.takes(named):
                return
            name = named.name
        self.claims.claim(named, name)
        views, shape, served = named.views(), named.shape, catalog.shape_of(name)
        if served in ((), (1,)) and shape != served and math.prod(shape) == 1:  # tools differ on scalars
            views, shape = [(whole(served), view.reshape(served)) for _, view in views], served
        if name in catalog.empty or not views or not all(shape):  # no shard may come that would show its shape
            catalog.check_shape(name, shape)
        for box, view in views:
            merge = lora.merger(named.adapters, shape, box)
            yield self.claims.once((named, ServedShard(name, shape, box, view, self._lasting, named.buffer, merge)))

    def _factors(self, named: Named, name: str | None) -> Iterator[Traced]:
        """A weight's LoRA factors, for the LoRA slot. Every weight gives some, so none outlasts its adapter."""
        catalog, adapters = self._catalog, [one for one in named.adapters if one.a is not None]
        if adapters and not catalog.slots:
            raise not_merged(named.name)
        if named.fault:
            raise InputError(named.fault)
        layer = name and adaptable_layer(name)
        for slot in catalog.slots:
            pair = factor_names(layer or "", slot)
            if not layer or pair[0] not in catalog.wanted:
                if adapters and (name is None or name in catalog.wanted):
                    raise no_room(named.name)
            elif dtensors.is_here(named.tensor):
                made = factors(named.name, adapters, *(catalog.wanted[own][0] for own in pair))
                for own, tensor in zip(pair, made, strict=True):
                    shape, self.claims.spellings[own] = tuple(tensor.shape), named.name
                    yield named, ServedShard(own, shape, whole(shape), tensor, self._lasting)

    def finish(self) -> None:
        """Raises the faults that show only once the whole source has been read."""
        self._experts.finish()
        if not self._has_held:  # or else the same names have passed before
            self._leftovers.finish(self.claims.spellings.keys())


class Claims:
    """The served names that a source has given values for. Only `Shard`s may share one, each with a box of its own."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.spellings: dict[str, str] = {}  # the source's, by served name
        self.sharded: set[str] = set()
        self._boxes: dict[str, set[Box]] = {}  # of the names that came as `Shard`s

    def claim(self, named: Named, name: str) -> None:
        given, first = named.name, self.spellings.get(name)
        if first is not None and not (named.place and name in self._boxes):
            other = "" if first == given else f", the first time as {first}"
            raise InputError(f"{given} comes twice in the source{other}. Give each tensor once.")
        self.spellings[name] = given
        if named.is_sharded:
            self.sharded.add(name)
        if named.place:
            self._boxes.setdefault(name, set())
        self._catalog.check_format(given, name, named.tensor.dtype)
        self._catalog.check_known(given, name)

    def once(self, found: Traced) -> Traced:
        """Passes a shard on, unless its box has come before. Other overlaps show when the shards are put together."""
        named, shard = found
        if named.place:
            if shard.box in self._boxes[shard.name]:
                raise InputError(
                    f"{named.name} has two Shards with the same part of {shard.name}. Check the offset of each."
                )
            self._boxes[shard.name].add(shard.box)
        return found


class Leftovers:
    """Tensors that a trainer carries and the served model lacks. Leaving one out must not leave a served one stale."""

    def __init__(self, catalog: Catalog, speller: Speller) -> None:
        self._catalog, self._speller = catalog, speller
        self._buffers: dict[str, str] = {}  # by `_place`
        self._originals: dict[str, str] = {}  # by served name

    def takes(self, named: Named) -> bool:
        """Whether a tensor that the served model lacks may be left out. `finish` has the last word."""
        if named.buffer:
            self._buffers.setdefault(_place(named.name), named.name)
            return True
        # peft keeps the frozen original of a module beside the copy that it trains.
        if _ORIGINAL.search(named.name) and (name := self._speller.find(_ORIGINAL.sub("", named.name))):
            self._originals[name] = named.name
            return True
        return False

    def finish(self, seen: Set[str]) -> None:
        for name, given in self._originals.items():
            if name not in seen:
                raise InputError(
                    f"{given} is peft's frozen original, and the source lacks the trained copy in modules_to_save. "
                    f"Publish the peft model itself, or rename the tensor to {name}."
                )
        if not self._buffers:
            return
        for name, pieces in self._catalog.wanted.items():
            form = pieces[0].format  # a layer that comes in part is refused elsewhere
            if name in seen or pieces[0].optional or (form and not seen.isdisjoint((form.weight, *form.tensors))):
                continue
            if buffer := self._buffers.get(_place(name)):
                raise InputError(
                    f"The buffer {buffer} is not a tensor of the served model, and the source lacks {name}, which it "
                    "may stand for. Publish a mapping in which it is renamed or left out."
                )


def _place(name: str) -> str:
    """Roughly where a tensor is in its model: the number of its layer, or else its last word."""
    return layer[0] if (layer := _LAYER.search(name)) else name.rpartition(".")[2]
