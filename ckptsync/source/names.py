"""Tensor names as sources spell them."""

import difflib
import functools
import itertools
import re
from collections.abc import Collection, Iterable

from ckptsync.errors import InputError

# Quantization tools hang a layer's kv-cache scales on different modules.
_KV_SCALE = re.compile(
    r"\.self_attn\.(?:(?:attn|[qkv]_proj|qkv_proj)\.(q|k|v|prob)_|([qkv])_proj\.output_|(prob)_output_|(k)v_)scale$"
)
_TORCH_WRAPPER = re.compile(r"(?<![^.])_(?:orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.")
_PEFT_WRAPPER = re.compile(r"(?<![^.])(?:base_layer|modules_to_save\.[^.]+)\.")
_MAYBE_WRAPPER = re.compile(r"(?<![^.])(module\.|base_model\.model\.)")  # a model may use these words itself
_MOST_WRAPPERS = 8  # each doubles the spellings to try

# Where a language model may hang, in a text-only or a multimodal model. Each comes before those that it starts with.
_ROOTS = ("model.language_model.model.", "model.language_model.", "language_model.model.", "language_model.", "model.")
_TOWER = re.compile(r"^vision_tower\.(vision_model\.)?")  # transformers 5 has dropped the second word
_EXPERT_PART = re.compile(r"(\.experts\.\d+\.)(gate_proj|up_proj|down_proj|w1|w3|w2)(?=\.)")
_MIXTRAL_PARTS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_OTHER_PART = _MIXTRAL_PARTS | {short: long for long, short in _MIXTRAL_PARTS.items()}


def canonical(name: str) -> str:
    """`self_attn.k_proj.k_scale`, `self_attn.attn.k_scale` and the like become `self_attn.k_scale`."""
    return _KV_SCALE.sub(r".self_attn.\1\2\3\4_scale", name)


def without_torch_wrappers(name: str) -> str:
    """Drops the words of torch's wrappers, which `named_modules()` has and `state_dict()` may lack."""
    return _TORCH_WRAPPER.sub("", name)


def without_wrappers(name: str) -> str:
    """Drops the words of torch's wrappers and of peft's layers."""
    return _PEFT_WRAPPER.sub("", without_torch_wrappers(name))


class Speller:
    """Finds the served name that a source's name stands for, and remembers it."""

    def __init__(self, known: frozenset[str], aliases: Iterable[tuple[str, str]]) -> None:
        """`aliases` pairs another name of a tensor with its own."""
        self._known, self._aliases = known, dict(aliases)
        self._found: dict[tuple[str, str | None], str] = {}

    def find(self, name: str, saved: str | None = None) -> str | None:
        """The served name, or None. `saved` is what the source's own library calls the tensor in a checkpoint."""
        if saved is None and name in self._known:
            return name
        found = self._found.get((name, saved)) or self._search(name, saved)
        if found:
            self._found[name, saved] = found
        return found

    def _search(self, name: str, saved: str | None) -> str | None:
        spellings = [name] if name in self._known else _unwrapped(name)
        spellings += [saved] if saved else []
        tries = (spellings, map(canonical, spellings), _respelled(spellings))
        found = next(filter(None, map(self._known.intersection, tries)), frozenset())
        if len({self._aliases.get(one, one) for one in found}) > 1:
            raise InputError(
                f"{name} could be the served model's {' or '.join(sorted(found))}. "
                "Publish a mapping that gives it under the right one."
            )
        return min(found, key=lambda one: (one not in self._aliases, one), default=None)


@functools.lru_cache(maxsize=4)
def speller(known: frozenset[str], aliases: frozenset[tuple[str, str]]) -> Speller:
    """A model's `Speller`, which is the same one for every publish. A fleet seldom has more than one model."""
    return Speller(known, aliases)


def _unwrapped(name: str) -> list[str]:
    """The name with and without each word that may be a wrapper's."""
    parts = _MAYBE_WRAPPER.split(without_wrappers(name), maxsplit=_MOST_WRAPPERS)
    choices = [(part, "") if number % 2 else (part,) for number, part in enumerate(parts)]
    return list(map("".join, itertools.product(*choices)))


def _respelled(names: Iterable[str]) -> Iterable[str]:
    """The names under each root, and with the other words that models have for experts and towers."""
    for name in names:
        root = next((root for root in _ROOTS if name.startswith(root)), "")
        rest = (canonical(name) if name.endswith("scale") else name).removeprefix(root)
        blocks = {rest, rest.replace(".mlp.", ".block_sparse_moe."), rest.replace(".block_sparse_moe.", ".mlp.")}
        blocks.add(_TOWER.sub(lambda match: "vision_tower." if match[1] else "vision_tower.vision_model.", rest))
        for block in blocks:
            for spelling in {block, _EXPERT_PART.sub(lambda match: match[1] + _OTHER_PART[match[2]], block)}:
                yield spelling
                yield from [other + spelling for other in _ROOTS]


def nearest(name: str, known: Collection[str]) -> str | None:
    """The known name that is most like it, if any is."""
    # Comparing with each of 100,000 names would take minutes, so shortlist those that share the most words.
    words = set(name.split("."))
    shortlist = sorted(known, key=lambda other: (len(words ^ set(other.split("."))), other))[:200]
    return next(iter(difflib.get_close_matches(name[:500], shortlist, n=1, cutoff=0.3)), None)
