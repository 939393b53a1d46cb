"""The settings of a transformers config that change what a model computes, though no tensor shows them.

Sizes are not among them, since names and shapes show those. Only settings that both sides have are compared.
"""

import contextlib
import copy
import math
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import nn

from ckptsync.checkpoint.config import CONFIG, language_part
from ckptsync.checkpoint.files import read_json
from ckptsync.errors import InputError, listed
from ckptsync.source.ignore import SETTING_PREFIX, Ignore
from ckptsync.weights.layout import MOST_SETTINGS, MOST_VALUES, Accepted, Setting

Settings = dict[str, Setting]

_COMPUTES = re.compile(
    r"""
      (^|_)(eps|epsilon|act|activation|activation_function|heads?|head_dim)$ | ^activation_sparsity
    | rope | rotary | alibi | position_embedding_type
    | window | attention_chunk_size | local_attention
    | soft_?cap | clip_qkv | swiglu | (^|_)(multipliers?|scal(e|ar|ing)|scaling_factor)$ | ^scale_ | ^log_scaling
    | top_?k($|_.) | experts_per_tok | ^moe_k$ | ^n_group$ | num_expert_group | scoring_func | expert_selection_fn
    | renormalize | router_weight_on_input
    | ^use_qk_norm$ | parallel_(residual|attn) | post_layernorm | layer_norm_before | norm_before_gate
    | attn_temperature_tuning | bidirectional | num_kv_shared_layers | dim_model_base | mup_enabled
    """,
    re.VERBOSE,
)
# For training, for sampling, for heads that the engine does not run, or read by `_rope` and `_windows`.
_OTHER = re.compile(
    r"""
      ^_ | drop | loss | init | mtp | nextn | classifier | summary | pruned | time_step | ^top_k$
    | (^|_)(lm|value|v)_head$ | ^rope_(parameters|scaling|theta|local_base_freq)$ | ^partial_rotary_factor$
    | ^rotary_(pct|emb_base)$ | ^use_sliding_window$ | ^max_window_layers$ | sliding_window_pattern
    """,
    re.VERBOSE,
)
# What a model without the setting computes. For any other setting, null only means that it follows from others.
_NEUTRAL: Settings = {
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "clip_qkv")),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping")),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), 1.0),
}
_YARN = dict(beta_fast=32, beta_slow=1, truncate=True, attention_factor=None, mscale=None, mscale_all_dim=None)
_SYNONYMS = {
    "swish": "silu",
    "gelu_new": "gelu_pytorch_tanh",
    "gelu_fast": "gelu_pytorch_tanh",
    "su": "longrope",
    "mrope": "default",
    "axial": "default",  # a vision tower's only kind
    "deepseek_yarn": "yarn",  # these two are vLLM's
    "deepseek_llama_scaling": "yarn",
}
_SUPERSEDED = {"hidden_act": "hidden_activation", "head_dim": "qk_rope_head_dim"}  # in Gemma, and in MLA
_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")
_LOCAL = ("sliding_attention", "chunked_attention")


def settings_of(config: Any) -> Settings:
    """The settings of a transformers config, which has filled in its defaults."""
    return _NEUTRAL | _stated(config.to_dict())


def any_in(values: Iterable[object]) -> bool:
    """Whether any of `values` is a transformers config."""
    library = sys.modules.get("transformers.configuration_utils")
    return library is not None and any(issubclass(kind, library.PretrainedConfig) for kind in set(map(type, values)))


def language_config(module: nn.Module, ignore: Ignore) -> tuple[Any, dict[str, Any]] | None:
    """The transformers config of the first language model in `module`, behind any wrappers, and the same as a dict."""
    if (library := sys.modules.get("transformers.configuration_utils")) is None:
        return None
    for path, inner in module.named_modules():
        config = vars(inner).get("config")
        is_model = isinstance(config, library.PretrainedConfig) and not (path and ignore.tensor(f"{path}.weight"))
        if is_model and "vocab_size" in language_part(stated := config.to_dict()):
            return config, stated
    return None


def module_settings(module: nn.Module, ignore: Ignore) -> Settings:
    found = language_config(module, ignore)
    return _NEUTRAL | _stated(found[1]) if found else {}


def folder_settings(path: Path) -> Settings:
    """The settings of the config.json in a folder, or beside a file."""
    file = (path if path.is_dir() else path.parent) / CONFIG
    return parsed_settings(read_json(file)) if file.exists() else {}


def parsed_settings(stated: dict[str, Any]) -> Settings:
    """The settings of a parsed config.json, with transformers' defaults if it knows the model."""
    with contextlib.suppress(Exception):  # transformers may be absent, or not know the model; then no default is known
        from transformers import CONFIG_MAPPING

        return settings_of(CONFIG_MAPPING[stated["model_type"]].from_dict(copy.deepcopy(stated)))
    return _stated(stated)


def accepting(*configs: Settings) -> Accepted:
    """The values that a worker accepts for each setting: one from each of `configs`. It serves the first config."""
    keys = sorted({key for config in configs for key in config})[:MOST_SETTINGS]
    return {key: tuple(dict.fromkeys(config[key] for config in configs if key in config)) for key in keys}


def check_config(source: Settings, workers: list[Accepted], ignore: Ignore) -> None:
    """Refuses a source with a setting that a worker does not accept, unless `ignore` names the setting."""
    for served in workers:
        _check_against(source, served, ignore)


def _check_against(source: Settings, served: Accepted, ignore: Ignore) -> None:
    differing = [
        key
        for key, values in served.items()
        if key in source
        and not any(_same(source[key], value) for value in values)
        and not any(map(ignore.setting, _spellings(key)))
    ]
    if differing:
        faults = [
            f"{SETTING_PREFIX}{key} is {_shown(source[key])} in the source but {_shown(served[key][0])} in the served "
            "model"
            for key in differing
        ]
        patterns = ", ".join(f'"{SETTING_PREFIX}{key}"' for key in differing[:5])
        raise InputError(
            f"{listed(faults, separator='; ')}. The same weights would compute something else there. Serve a folder "
            "with the trainer's config, or give the server the trainer's values in hf_overrides. If the difference is "
            f"meant, pass ignore=[{patterns}]."
        )


def _stated(config: dict[str, Any]) -> Settings:
    text, vision = language_part(config), config.get("vision_config")
    found = dict(_of_part(text))
    if isinstance(vision, dict):
        found |= {f"vision_config.{key}": value for key, value in _of_part(vision)}
    settings: Settings = {}
    for key, value in found.items():
        if isinstance(value, list | tuple):
            if all(map(_is_scalar, value)):
                settings[key] = tuple(map(_canonical, value[:MOST_VALUES]))
        elif _is_scalar(value):
            settings[key] = _canonical(value)
    return {key: value for key, value in settings.items() if _is_scalar(key)}


def _is_scalar(value: object) -> bool:
    if isinstance(value, str):
        return len(value) <= MOST_VALUES and value.isprintable()
    return value is None or (isinstance(value, int | float) and abs(value) <= sys.float_info.max)


def _canonical(value: Any) -> Any:
    if isinstance(value, str):
        return _SYNONYMS.get(value, value)
    return value if value is None or isinstance(value, bool) else float(value)


def _of_part(part: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in part.items():
        superseded = part.get(_SUPERSEDED.get(key, ""))
        is_stated = value is not None or key in _NEUTRAL
        if is_stated and _COMPUTES.search(key) and not _OTHER.search(key) and not superseded:
            yield key, value
    yield from _windows(part)
    yield from _ropes(part)


def _windows(part: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The settings of local attention. A sliding window that no layer uses counts as no window."""
    kinds = part.get("layer_types")
    unused = part.get("use_sliding_window") is False or part.get("sliding_window") == 0
    if isinstance(kinds, list) and kinds:
        unused = unused or all(kind in ("full_attention", "linear_attention") for kind in kinds)
        yield "layer_types", [kind if kind in _LOCAL else "other" for kind in kinds]  # releases rename the others
    if unused:
        yield "sliding_window", None


def _ropes(part: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The rotary settings, under the same keys for every release of transformers.

    transformers 5 has them all in rope_parameters, perhaps by kind of layer. transformers 4 spreads them out.
    """
    given = part.get("rope_scaling") or part.get("rope_parameters")
    given = given if isinstance(given, dict) else {}
    by_kind = {kind: rope for kind, rope in given.items() if isinstance(rope, dict)} or {"full_attention": given}
    if "rope_local_base_freq" in part:
        by_kind.setdefault("sliding_attention", {"rope_theta": part["rope_local_base_freq"]})
    for kind, rope in by_kind.items():
        prefix = "" if kind == "full_attention" else f"{kind}."
        yield from ((prefix + key, value) for key, value in _rope(rope, part).items())


def _rope(rope: dict[str, Any], part: dict[str, Any]) -> dict[str, Any]:
    theta = rope.get("rope_theta") or part.get("rope_theta") or part.get("rotary_emb_base")
    if not (rope or theta):
        return {}
    kind = _canonical(str(rope.get("rope_type") or rope.get("type") or "default"))
    scaling = {"rope_type": kind} | (_YARN if kind == "yarn" else {})
    if kind != "default":
        scaling |= {key: value for key, value in rope.items() if value is not None}
    scaling |= {key: value for key, value in rope.items() if key.startswith("mrope")} | {"rope_type": kind}
    if kind in ("yarn", "llama3", "longrope"):
        original = "original_max_position_embeddings"
        scaling[original] = part.get(original) or rope.get(original) or part.get("max_position_embeddings")
    found = {f"rope_scaling.{key}": value for key, value in scaling.items() if key not in (*_ROPE_KEYS, "type")}
    if kind == "dynamic" or (kind in ("yarn", "longrope") and rope.get("factor") is None):
        found["max_position_embeddings"] = part.get("max_position_embeddings")
    share = rope.get("partial_rotary_factor") or part.get("partial_rotary_factor") or part.get("rotary_pct")
    if share or ("rope_theta" in rope and "rotary_dim" not in part):  # transformers 5 would have filled it in
        found["partial_rotary_factor"] = share or 1
    return found | ({"rope_theta": theta} if theta else {})


def _same(one: Setting, other: Setting) -> bool:
    if isinstance(one, tuple) and isinstance(other, tuple):  # one for each layer, whose number the names show
        return all(map(_same, one, other))
    if isinstance(one, tuple) or isinstance(other, tuple):
        several, single = (one, other) if isinstance(one, tuple) else (other, one)
        return any(_same(each, single) for each in several)  # type: ignore[union-attr]
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-6)  # it may have been through float32
    return one == other


def _spellings(key: str) -> Iterator[str]:
    """The names under which a user may know a setting from config.json."""
    kind, _, leaf = key.replace("rope_scaling.", "").rpartition(".")
    names = [key]
    if leaf in _ROPE_KEYS or "rope_scaling." in key:
        names += ["rope_parameters", f"rope_parameters.{leaf}", f"rope_parameters.{kind or 'full_attention'}.{leaf}"]
        names += ["rope_scaling"] if "rope_scaling." in key else [leaf]
    for name in names:
        yield from (name, f"text_config.{name}")


def _shown(value: Setting) -> str:
    if isinstance(value, tuple):
        return f"[{listed(list(map(_shown, value)), 12)}]"
    return f"{value:.10g}" if isinstance(value, float) else repr(value)
