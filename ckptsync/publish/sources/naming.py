"""A source's tensors, one by one, under the names of one served model."""

import functools
from collections.abc import Iterator

from ckptsync.errors import InputError, UnsupportedError
from ckptsync.publish.catalog import Catalog
from ckptsync.publish.names import speller
from ckptsync.publish.shard import Shard
from ckptsync.publish.sources import dtensors, lora
from ckptsync.publish.sources.adapters import refuse_factor
from ckptsync.publish.sources.experts import Experts
from ckptsync.publish.sources.leftovers import Leftovers
from ckptsync.publish.sources.named import Named


class Naming:
    def __init__(self, catalog: Catalog, lasting: bool) -> None:
        self._catalog, self._lasting, self._names = catalog, lasting, speller(catalog.names)
        self._seen: dict[str, str] = {}  # a served name -> the source's spelling
        self._claim = functools.partial(_claim, catalog, self._seen)  # a method would make a cycle, which keeps tensors
        self._experts, self._leftovers = Experts(catalog, self._names, self._claim), Leftovers(catalog, self._names)

    def shards(self, named: Named) -> Iterator[Shard]:
        catalog, names = self._catalog, self._names
        if named.converted and named.saved and names.find(named.saved):
            raise UnsupportedError(
                f"transformers rearranges the values of {named.name} when it saves them as {named.saved}. "
                "Publish the folder that save_pretrained() writes."
            )
        name = names.find(named.name, named.saved)
        if not named.persistent and (name in self._seen or name not in catalog.wanted):
            return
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
            yield Shard(name, shape, box, part, self._lasting, named.buffer, lora.merger(named.adapters, shape, box))

    def finish(self) -> None:
        self._experts.finish()
        self._leftovers.finish(self._seen.keys())


def _claim(catalog: Catalog, seen: dict[str, str], named: Named, name: str) -> None:
    given = named.name
    if name in seen:
        other = "" if seen[name] == given else f", the first time as {seen[name]}"
        raise InputError(f"{given} comes twice in the source{other}. Give each tensor once.")
    seen[name] = given
    catalog.check_format(given, name, named.tensor.dtype)
    catalog.check_known(given, name)
