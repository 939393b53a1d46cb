"""Tensors that a trainer carries and the served model lacks. Leaving one out must not leave a served tensor stale."""

import re
from collections.abc import Set

from ckptsync.errors import InputError
from ckptsync.publish.catalog import Catalog
from ckptsync.publish.names import Speller
from ckptsync.publish.sources.named import Named

_ORIGINAL = re.compile(r"(?<![^.])original_module\.")
_LAYER = re.compile(r"(?<![^.])\d+(?=\.)")


class Leftovers:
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
            if name not in seen and not pieces[0].optional and (buffer := self._buffers.get(_place(name))):
                raise InputError(
                    f"The buffer {buffer} is not a tensor of the served model, and the source lacks {name}, which it "
                    "may stand for. Publish a mapping in which it is renamed or left out."
                )


def _place(name: str) -> str:
    """The number of its layer, or else its last word."""
    return layer[0] if (layer := _LAYER.search(name)) else name.rpartition(".")[2]
