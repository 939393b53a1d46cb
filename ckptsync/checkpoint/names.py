"""What the names of modules tell of how vLLM fuses and shards them, and how a config's lists refer to them."""

import fnmatch
import functools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

# The projections that vLLM stacks in one matrix, top to bottom, under the name that it gives the whole.
FUSED = (
    ("qkv_proj", ("q_proj", "k_proj", "v_proj")),
    ("gate_up_proj", ("gate_proj", "up_proj")),
    ("gate_up_proj", ("w1", "w3")),
    ("fused_qkv_a_proj", ("q_a_proj", "kv_a_proj_with_mqa")),
    ("fused_wqa_wkv", ("wq_a", "wkv")),
    ("in_proj_qkvz", ("in_proj_qkv", "in_proj_z")),
    ("in_proj_ba", ("in_proj_b", "in_proj_a")),
)
FUSED_INTO = {part: whole for whole, parts in FUSED for part in parts}
SHARDED_BY_ROWS = {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "w1", "w3", "q_b_proj", "kv_b_proj"}
SHARDED_BY_COLUMNS = {"o_proj", "down_proj", "w2"}
# Those that a quantization config always covers unless it says otherwise. Routers, heads and the like vary by model.
PROJECTIONS = SHARDED_BY_ROWS | SHARDED_BY_COLUMNS | {"qkv_proj", "gate_up_proj", "q_a_proj", "kv_a_proj_with_mqa"}

_WRAPPERS = r"(?:(?:model|language_model|text_model|thinker|llm|transformer|backbone)\.)*"
_DECODER_LAYER = re.compile(_WRAPPERS + r"layers\.(\d{1,9})\.")
_WRAPPED = re.compile(_WRAPPERS)
_NESTED_TOWERS = ("clip_vision_model", "siglip_vision_model", "siglip2_vision_model")
_RENAMED = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj", "block_sparse_moe": "mlp", "ffn": "mlp"}


def decoder_layer(name: str) -> int | None:
    """The number of the language model's layer that holds `name`. None for vision towers, heads and so on."""
    return int(match[1]) if (match := _DECODER_LAYER.match(name)) else None


def nested_towers(names: Iterable[str], config: dict[str, Any]) -> dict[str, str]:
    """Maps the tensors of a CLIP or SigLIP tower to the names that vLLM takes, if the checkpoint has others.

    transformers 5 drops one level of these names, and saves it again only for a model that was loaded with it.
    """
    tower = config.get("vision_config")
    if not (isinstance(tower, dict) and tower.get("model_type") in _NESTED_TOWERS):
        return {}
    names = list(names)
    mark = "vision_tower.encoder.layers.0.self_attn.out_proj.weight"
    towers = tuple(name.partition("encoder.")[0] for name in names if name.endswith(mark))
    return {n: n.replace("vision_tower.", "vision_tower.vision_model.", 1) for n in names if n.startswith(towers)}


def fused_by_name(weights: Collection[str]) -> dict[str, tuple[str, ...]]:
    """For each of `weights` that vLLM usually fuses with others of them, all weights of that matrix, sorted."""
    fused = {}
    for weight in weights:
        module = weight.removesuffix(".weight")
        last = module.rpartition(".")[2]
        parts = next((parts for _, parts in FUSED if last in parts), ())
        stacked = (f"{module.removesuffix(last)}{part}.weight" for part in sorted(parts))
        own = tuple(name for name in stacked if name in weights)
        if len(own) > 1:
            fused[weight] = own
    return fused


def experts_of(module: str) -> str | None:
    """The set of routed experts that `module` belongs to, which vLLM holds as one layer."""
    parent, found, _ = module.partition(".experts.")
    return f"{parent}.experts" if found else None


def holder_of(weight: str) -> str:
    """The module in which vLLM most likely holds a weight: its set of experts, its fused layer, or its own."""
    parent, _, projection = weight.removesuffix(".weight").rpartition(".")
    return experts_of(weight) or f"{parent}.{FUSED_INTO.get(projection, projection)}".lstrip(".")


class Patterns:
    """An ignore list or a list of targets: module names, globs, and regular expressions after `re:`."""

    def __init__(self, entries: Iterable[str] = ()):
        self.entries = list(entries)
        self._names = {_unwrapped(entry) for entry in self.entries}
        self._expressions = [re.compile(entry[3:]) for entry in self.entries if entry.startswith("re:")]
        globs = [_unwrapped(entry) for entry in self.entries if "*" in entry and not entry.startswith("re:")]
        self._globs = re.compile("|".join(map(fnmatch.translate, globs))) if globs else None
        self._experts = set(filter(None, map(experts_of, self._names)))

    def __contains__(self, module: str) -> bool:
        """Whether an entry names the module or its fused layer. `mlp.gate` does not name `mlp.gate_proj`."""
        parent, _, last = module.rpartition(".")
        return self._has(module) or (last in FUSED_INTO and self._has(f"{parent}.{FUSED_INTO[last]}"))

    def _has(self, module: str) -> bool:
        bare = _unwrapped(module)
        if bare in self._names or (self._globs and (self._globs.match(bare) or self._globs.match(module))):
            return True
        return any(expression.match(module) for expression in self._expressions)

    def may_mean(self, module: str) -> bool:
        """Whether any exporter's way of spelling would make an entry cover the module."""
        if not self.entries:
            return False
        return module in self or any(
            spelling in self
            or f"model.{_unwrapped(spelling)}" in self
            or experts_of(_unwrapped(spelling)) in self._experts
            or any(run in self._names or (self._globs and self._globs.match(run)) for run in _runs(spelling))
            for spelling in _spellings(module)
        )


@functools.lru_cache(16)  # every list asks about the same module in turn
def _unwrapped(name: str) -> str:
    return _WRAPPED.sub("", name, count=1)


def _spellings(module: str) -> Iterator[str]:
    for name in {module, ".".join(_RENAMED.get(part, part) for part in module.split("."))}:
        yield name
        if experts := experts_of(name):
            yield from (experts, f"{experts}.0.gate_proj", f"{experts}.gate_up_proj")


def _runs(module: str) -> Iterator[str]:
    """Every run of consecutive parts of a dotted name."""
    parts = module.split(".")
    return (".".join(parts[start:stop]) for stop in range(1, len(parts) + 1) for start in range(stop))
