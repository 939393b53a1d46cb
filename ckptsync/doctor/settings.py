"""Faults that show in the config alone."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from ckptsync.checkpoint.findings import Finding, error, warning
from ckptsync.doctor.quantization import Quantization


def check_settings(quant: Quantization, kv_cache_dtype: str) -> Iterator[Finding]:
    settings, key = quant.settings, quant.key
    if orphans := orphan_groups(quant):
        yield error(
            "kv-group-orphan",
            f"{key}.export.kv_cache_group",
            f"kv_cache_group lists {', '.join(orphans)}, but layer_quant_config gives no kv cache settings for it. "
            "vLLM refuses the config.",
            "Remove the orphan entries, as --fix does.",
        )
    if rotation := _rotation(quant):
        yield warning(
            "rotation-folded",
            f"{key}.{rotation}",
            f"{rotation} says that a rotation is folded into the weights. The model serves correctly, but a "
            "trainer's unrotated weights do not fit it.",
            "To sync from a trainer, serve a checkpoint that was quantized without a rotation.",
        )
    if quant.method == "fp8" and quant.default:
        where, cure = f"{key}.activation_scheme", 'Set "activation_scheme": "dynamic", as --fix does.'
        if not settings.get("activation_scheme"):
            message = "activation_scheme is absent. transformers takes that for dynamic, but vLLM demands the key."
            yield warning("activation-scheme", where, message, cure)
        if quant.default.block and quant.default.activations == "static":
            yield error("activation-scheme", where, "vLLM runs block FP8 only with dynamic activations.", cure)
    if quant.method == "compressed-tensors" and quant.kv_cache not in (None, "fp8"):
        message = f"kv_cache_scheme asks for {quant.kv_cache}, and vLLM takes only 8-bit floats."
        yield error("kv-scheme-unsupported", f"{key}.kv_cache_scheme", message, "Drop the scheme, as --fix does.")
    takes_kv_scales = quant.method in ("fp8", "modelopt", "quark") or quant.kv_cache
    if kv_cache_dtype == "fp8_e5m2" and takes_kv_scales:
        message = f"vLLM refuses an fp8_e5m2 kv cache for a {quant.method} checkpoint."
        yield error("cache-dtype", "--kv-cache-dtype", message, "Use fp8 or auto.")


def orphan_groups(quant: Quantization) -> list[str]:
    """The entries of Quark's kv_cache_group for which no layer has kv cache settings."""
    if quant.method != "quark":
        return []
    layers = quant.settings.get("layer_quant_config") or {}
    cached = [name for name, layer in layers.items() if layer.get("output_tensors")]
    entries = (quant.settings.get("export") or {}).get("kv_cache_group") or []
    return [entry for entry in entries if not any(name == entry or fnmatchcase(name, entry) for name in cached)]


def _rotation(quant: Quantization) -> str | None:
    """The key of the settings that tells of a rotation folded into the weights, or None."""
    if _mentions(quant.settings.get("transform_config"), "location", ("weight_input", "weight_output")):
        return "transform_config"
    return "algo_config" if _mentions(quant.settings.get("algo_config"), "name", ("rotation", "quarot")) else None


def _mentions(tree: Any, key: str, values: tuple[str, ...]) -> bool:
    if isinstance(tree, dict):
        return tree.get(key) in values or _mentions(list(tree.values()), key, values)
    return isinstance(tree, list) and any(_mentions(branch, key, values) for branch in tree)
