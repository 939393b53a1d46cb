"""A module's tensors, with all that its layers know about them."""

import sys
import weakref
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, compress, count, repeat
from operator import attrgetter, contains, methodcaller
from typing import Any

from torch import nn

from ckptsync import limits
from ckptsync.device.storage import check_initialized
from ckptsync.errors import InputError
from ckptsync.source import lora
from ckptsync.source.adapters import Adapters, peft_bases
from ckptsync.source.ignore import Ignore
from ckptsync.source.named import Named
from ckptsync.source.names import without_torch_wrappers, without_wrappers

_SPLIT_EXPERTS = (("Chunk", "SplitModulelist"), ("SplitModulelist",))
_SAVING = ("state_dict", "_save_to_state_dict", "get_extra_state")
# Two of torch's own state-dict hooks are understood. FSDP2's puts the shards back in place of whole parameters, and
# that of activation checkpointing takes its word out of the names.
_RESHARD = "FSDPParamGroup._register_state_dict_hooks.<locals>.to_sharded_hook"
_UNWRAP = "ActivationWrapper._post_state_dict_hook"
_MOST_MODULES = 4 * limits.TENSORS.most
_NO_MODULE = nn.Module()  # stands for a child that is None


class Tree:
    """All modules under a root, breadth first. Its loops over them run in C, since every publish makes one."""

    def __init__(self, root: nn.Module) -> None:
        self.modules, self._children, self._counts = list[nn.Module](), list[Any](), list[int]()
        level, room = [root], _MOST_MODULES
        for _ in range(sys.getrecursionlimit()):
            children = list(map(attrgetter("_modules"), level))
            counts = list(map(len, children))
            self.modules += level
            self._children += children
            self._counts += counts
            room -= sum(counts)
            if room < 0 or not any(counts):
                break
            level = _values(children)
            if None in level:
                level = [_NO_MODULE if module is None else module for module in level]
        if any(counts):
            raise InputError(
                f"The {type(root).__name__} has over {_MOST_MODULES:,} modules, or one that contains itself. "
                "Publish a mapping of its tensors."
            )
        self._attributes = list(map(vars, self.modules))
        self._kinds: set[Any] = set(map(type, self.modules))
        self._renaming: list[int] = []

    def attribute(self, name: str) -> Iterator[Any]:
        """Its value in each module, or None."""
        return map(dict.get, self._attributes, repeat(name))

    def having(self, name: str) -> dict[str, Any]:
        """The attribute's value in the modules that have it, by their paths."""
        names = ["", *chain.from_iterable(map(methodcaller("keys"), compress(self._children, self._counts)))]
        parents = [0, *chain.from_iterable(map(repeat, count(), self._counts))]
        found: dict[int, tuple[str, Any]] = {}  # a module may hang in several places
        for at in compress(count(), map(contains, self._attributes, repeat(name))):
            value, path = self._attributes[at][name], ""
            while at:
                path, at = f"{names[at]}.{path}", parents[at]
            found.setdefault(id(value), (without_torch_wrappers(path), value))
        return dict(found.values())

    def is_comparable(self) -> bool:
        """Whether `inventory` and `traits` show all that `read_module` goes by. They do not cover peft's layers."""
        return set(map(type, self._children)) <= {dict, OrderedDict} and not any(
            peft_bases(kind) or kind.named_modules is not nn.Module.named_modules for kind in self._kinds
        )

    def prepare_state(self) -> bool:
        """Does what `state_dict()` would do first, if the rest of that is known to list each module's own tensors.

        Returns whether it is.
        """
        for name in _SAVING:
            if any(getattr(kind, name) is not getattr(nn.Module, name) for kind in self._kinds):
                return False
        if any(self.attribute("state_dict")) or any(self.attribute("_save_to_state_dict")):
            return False
        before, after = (_values(self.attribute(name)) for name in ("_state_dict_pre_hooks", "_state_dict_hooks"))
        if _hook_names(before) - {_RESHARD} or _hook_names(after) - {_UNWRAP}:
            return False
        for reshard in dict.fromkeys(before):
            reshard()
        self._renaming = list(compress(count(), self.attribute("_state_dict_hooks"))) if after else []
        return True

    def inventory(self) -> tuple[list[object], list[Any]]:
        """What the names of all parameters and buffers are made of, and their values, of which some may be None."""
        parameters, buffers = (list(self.attribute(name)) for name in ("_parameters", "_buffers"))
        unsaved = compress(self.attribute("_non_persistent_buffers_set"), buffers)
        form: list[object] = [self._counts, self._renaming, list(map(frozenset, unsaved))]
        form += list(map(len, parameters)), list(map(len, buffers))
        form.append(list(chain.from_iterable(filter(None, chain(self._children, parameters, buffers)))))
        return form, _values(chain(parameters, buffers))

    def traits(self, owners: Iterable[int]) -> list[object]:
        """What else `read_module` has gone by. `owners` are the places of the modules that hold 3-D tensors."""
        converting = _converting()
        kinds = {kind for kind in self._kinds if issubclass(kind, converting)}
        models = compress(count(), map(kinds.__contains__, map(type, self.modules))) if kinds else ()
        return [
            [(at, _tables.get(self.modules[at])) for at in models],
            [_arrangement(self.modules[at]) for at in owners],
        ]


def _values(mappings: Iterable[Any]) -> list[Any]:
    filled = list(filter(None, mappings))
    values: Any = dict.values if set(map(type, filled)) == {dict} else methodcaller("values")  # the first is quicker
    return list(chain.from_iterable(map(values, filled)))


def _hook_names(hooks: list[Any]) -> set[str | None]:
    return set(map(getattr, hooks, repeat("__qualname__"), repeat(None)))


def read_module(
    root: nn.Module, tensors: Iterable[tuple[str, Any]], served: Collection[str], ignore: Ignore
) -> Iterator[Named]:
    """A module's tensors, given its state dict. Buffers that are not in that come last.

    It gathers LoRA factors that are DTensors, so all ranks must go through it together.
    """
    paths = [(_path(name), module) for name, module in root.named_modules(remove_duplicate=False)]
    modules = dict(paths)  # a wrapper and the module inside it have one path, and the inner one wins
    buffers = {path + name: t for path, module in paths for name, t in module._buffers.items() if t is not None}
    entries = [(given, without_torch_wrappers(given), tensor) for given, tensor in tensors]
    state = {key: tensor for _, key, tensor in entries}
    entries += [(key, key, buffer) for key, buffer in buffers.items() if key not in state]
    adapters = Adapters(modules, state, served)
    top, conversions = _find_conversions(modules)

    for given, key, tensor in entries:
        if adapters.hides(key) or ignore.tensor(given):
            continue
        name = adapters.renamed(key)
        named = Named.of(given if name == key else name, tensor)
        named = named._replace(buffer=key in buffers, persistent=key in state)
        if key in state:
            check_initialized(given, named.tensor)
        elif nn.parameter.is_lazy(tensor):
            continue
        if key in adapters.pending:
            pending, fault = lora.gather(adapters.pending[key])
            named = named._replace(adapters=pending, fault=fault)
        if conversions and key.startswith(top):
            inner = without_wrappers(name.removeprefix(top))
            saved, conversion = conversions.saved(inner, named.shape)
            if conversion or saved != inner:
                named = named._replace(saved=saved, conversion=conversion)
        if len(named.shape) == 3:
            owner = modules.get(_path(key.rpartition(".")[0]))
            transposed, interleaved = _arrangement(owner)
            named = named._replace(owner=owner, transposed=transposed, interleaved=interleaved)
        yield named


def _path(name: str) -> str:
    return without_torch_wrappers(f"{name}.") if name else ""


def _arrangement(owner: nn.Module | None) -> tuple[bool | None, bool]:
    """Whether its fused experts are transposed, if it says, and whether gate and up alternate in them."""
    return getattr(owner, "is_transposed", None), not getattr(owner, "is_concatenated", True)


class Conversions:
    """How transformers 5 turns a model in memory back into its checkpoint, by the model's own table."""

    def __init__(self, transforms: list[Any]) -> None:
        # Those that a quantizer added cannot be reversed. They make FP8 tensors, which are checked as such.
        backward = [one.reverse_transform() for one in reversed(transforms) if one.quantization_operation is None]
        self._converters = [one for one in backward if hasattr(one, "operations")]
        self._renamings = [one for one in backward if not hasattr(one, "operations")]
        self._saved: dict[str, tuple[str, tuple[str, ...]]] = {}

    def saved(self, name: str, shape: tuple[int, ...]) -> tuple[str, tuple[str, ...]]:
        """The name in the checkpoint, and the steps that rearrange the values for it. Fused experts stay fused."""
        if name not in self._saved:
            saved, conversion = self._converted(name, shape)
            for renaming in self._renamings:
                saved, _ = renaming.rename_source_key(saved)
            self._saved[name] = saved, conversion
        return self._saved[name]

    def _converted(self, name: str, shape: tuple[int, ...]) -> tuple[str, tuple[str, ...]]:
        for converter in self._converters:
            saved, matched = converter.rename_source_key(name)
            if matched is None:
                continue
            steps = converter.operations
            kinds = tuple(type(step).__name__ for step in steps)
            if kinds in _SPLIT_EXPERTS:
                return name, ()
            # transformers takes some checkpoints either way round. The shape check tells, unless it is square.
            oblong = kinds == ("Transpose",) and shape[steps[0].dim0] != shape[steps[0].dim1]
            return saved, () if oblong else kinds
        return name, ()


_tables: weakref.WeakKeyDictionary[nn.Module, Conversions] = weakref.WeakKeyDictionary()


def _find_conversions(modules: Mapping[str, nn.Module]) -> tuple[str, Conversions | None]:
    """The path and the table of the outermost transformers model."""
    converting = _converting()
    for path, model in modules.items():
        if isinstance(model, converting):
            if model not in _tables:
                _tables[model] = Conversions(_transforms(model))
            return path, _tables[model]
    return "", None


def _converting() -> tuple[type, ...]:
    """The classes of model that have a table of conversions. Before transformers 5, none has."""
    library = sys.modules.get("transformers.modeling_utils")
    return (library.PreTrainedModel,) if library and "transformers.conversion_mapping" in sys.modules else ()


def _transforms(model: nn.Module) -> list[Any]:
    """The conversions that loading the model applies to a checkpoint."""
    if (used_in_loading := getattr(model, "_weight_conversions", None)) is not None:
        return used_in_loading
    mapping = sys.modules["transformers.conversion_mapping"].get_model_conversion_mapping(model, add_legacy=False)
    return [one for one in mapping if type(one).__name__ != "PrefixChange"]  # as save_pretrained leaves them out
