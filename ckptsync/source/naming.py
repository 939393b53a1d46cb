"""A source's tensors, one by one, under the names of the served models."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Set

from ckptsync import limits
from ckptsync.device.storage import check_initialized
from ckptsync.errors import InputError, SyncError, UnsupportedError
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
    """Under the names of every model that they fit. It adds the other models to `refusals`."""
    namings = {model: Naming(model, lasting, merges=not fit.whole.slots) for model in fit.models}
    for named in tensors:
        limits.NAME.check(len(named.name), named.name)
        check_initialized(named.name, named.tensor)
        limits.DIMENSIONS.check(named.tensor.dim(), named.name)
        if len(namings) == 1:
            yield from namings[fit.models[0]].shards(named)
        else:
            yield from _for_several(named, namings, fit, refusals)
    _check(fit, lambda model: namings[model].finish(), refusals)


def _for_several(named: Named, namings: Mapping[Catalog, "Naming"], fit: Fit, refusals: Refusals) -> Iterable[Traced]:
    """Each shard once, however many models want it."""
    found: dict[Catalog, list[Traced]] = {}

    def find(model: Catalog) -> None:
        found[model] = list(namings[model].shards(named))
        for _, shard in found[model]:
            model.check_shape(shard.name, shard.shape)

    _check(fit, find, refusals)
    distinct = {(shard.name, shard.box): (origin, shard) for model in fit.models for origin, shard in found[model]}
    return distinct.values()


def _check(fit: Fit, check: Callable[[Catalog], object], refusals: Refusals) -> None:
    for model in fit.models:
        try:
            check(model)
        except SyncError as error:
            fit.refuse(model, error)
            refusals[model] = str(error)


class Naming:
    """For one served model."""

    def __init__(self, catalog: Catalog, lasting: bool, merges: bool) -> None:
        """Unless it `merges` adapters into their weights, they go to the LoRA slot."""
        self._merges, self._has_held = merges, False
        self._catalog, self._lasting, self._names = catalog, lasting, speller(catalog.names, catalog.aliases)
        self._seen: dict[str, str] = {}  # a served name -> the source's spelling
        self._claim = functools.partial(_claim, catalog, self._seen)  # a method would make a cycle, which keeps tensors
        self._experts, self._leftovers = Experts(catalog, self._names, self._claim), Leftovers(catalog, self._names)

    def shards(self, named: Named) -> Iterator[Traced]:
        catalog, names = self._catalog, self._names
        if named.conversion and named.saved and names.find(named.saved):
            raise UnsupportedError(
                f"transformers rearranges the values of {named.name} when it saves them as {named.saved}. "
                "Publish the folder that save_pretrained() writes."
            )
        name = names.find(named.name, named.saved)
        if not named.persistent and (name in self._seen or name not in catalog.wanted):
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
                yield from self._experts.split(stack)
                return
            if self._leftovers.takes(named):
                return
            name = named.name
        self._claim(named, name)
        tensor = named.values()
        if (served := catalog.shape_of(name)) in ((), (1,)) and tensor.numel() == 1:  # tools differ on scalars
            tensor = tensor if tensor.shape == served else tensor.reshape(served)
        shape = tuple(tensor.shape)
        if name in catalog.empty or not tensor.numel():  # no rank may have a shard of it
            catalog.check_shape(name, shape)
        for box, part in dtensors.local_parts(named.name, tensor):
            merge = lora.merger(named.adapters, shape, box)
            yield named, ServedShard(name, shape, box, part, self._lasting, named.buffer, merge)

    def _factors(self, named: Named, name: str | None) -> Iterator[Traced]:
        """They come with every weight, so that none outlasts its adapter."""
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
                    shape, self._seen[own] = tuple(tensor.shape), named.name
                    yield named, ServedShard(own, shape, whole(shape), tensor, self._lasting)

    def finish(self) -> None:
        self._experts.finish()
        if not self._has_held:  # or else the same names have passed before
            self._leftovers.finish(self._seen.keys())


def _claim(catalog: Catalog, seen: dict[str, str], named: Named, name: str) -> None:
    given = named.name
    if name in seen:
        other = "" if seen[name] == given else f", the first time as {seen[name]}"
        raise InputError(f"{given} comes twice in the source{other}. Give each tensor once.")
    seen[name] = given
    catalog.check_format(given, name, named.tensor.dtype)
    catalog.check_known(given, name)


class Leftovers:
    """Tensors that a trainer carries and the served model lacks. Leaving one out must not leave a served one stale."""

    def __init__(self, catalog: Catalog, speller: Speller) -> None:
        self._catalog, self._speller = catalog, speller
        self._buffers: dict[str, str] = {}  # by `_place`
        self._originals: dict[str, str] = {}  # by served name

    def takes(self, named: Named) -> bool:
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
    """The number of its layer, or else its last word."""
    return layer[0] if (layer := _LAYER.search(name)) else name.rpartition(".")[2]
