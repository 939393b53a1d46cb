"""Finds the values that post-processing keeps beside a layer's tensors. A patch would outdate any made from weights."""

import functools
import types
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

import torch
import xxhash

from ckptsync.device.patch import flat_bytes
from ckptsync.engines.vllm.units import Unit, storage_of

DEPTH = 8  # a layer's expert scales are six steps away, in its kernel's settings
SETTINGS = ("vllm.config", "transformers", "logging")  # they lead to the whole process, and hold no weights


def _members(thing: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(thing, dict):
        return list(thing.items())
    if isinstance(thing, list | tuple):
        return enumerate(thing)
    if isinstance(thing, functools.partial):
        return ("args", thing.args), ("keywords", thing.keywords)
    if isinstance(thing, types.FunctionType):
        return ("closure", thing.__closure__), ("defaults", thing.__defaults__)
    if isinstance(thing, types.CellType):
        return [] if thing == types.CellType() else [("contents", thing.cell_contents)]
    if isinstance(thing, type | types.ModuleType) or type(thing).__module__.startswith(SETTINGS):
        return ()
    return list(getattr(thing, "__dict__", {}).items())


def fingerprint(unit: Unit, loaded: set[int]) -> dict[str, list[object]]:
    """Returns, by path, every float and a hash of every tensor that the unit's layers can reach.

    It leaves out the tensors whose storage is among `loaded`, which a patch keeps up to date.
    """
    found: dict[str, list[object]] = defaultdict(list)
    queue, seen = deque((type(layer).__name__, layer, 0) for layer in unit.layers), set()
    while queue:
        path, thing, depth = queue.popleft()
        if isinstance(thing, float):
            found[path].append(thing.hex())
        elif id(thing) not in seen:
            seen.add(id(thing))
            if isinstance(thing, torch.Tensor) and not thing.is_meta and storage_of(thing) not in loaded:
                found[path].append(xxhash.xxh3_128_digest(flat_bytes(thing).cpu().numpy().data))
            if depth < DEPTH:
                queue.extend((f"{path}.{name}", member, depth + 1) for name, member in _members(thing))
    return found
