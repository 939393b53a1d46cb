"""The repairs whose cure is certain, as changes to a checkpoint's configs and tensors."""

import copy
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ckptsync.checkpoint.config import MODELOPT_CONFIG, locate_settings
from ckptsync.checkpoint.documents import read_object
from ckptsync.checkpoint.findings import Finding
from ckptsync.checkpoint.names import experts_of
from ckptsync.doctor import fused
from ckptsync.doctor.checkpoint import Checkpoint
from ckptsync.doctor.layers import StoredLayer
from ckptsync.doctor.quantization import Quantization, read_quantization
from ckptsync.doctor.scales import kv_scales
from ckptsync.doctor.settings import orphan_groups
from ckptsync.formats.scheme import grid_of

_WITH_KV_SCALES = re.compile(r"\.(q_scale|prob_scale|prob_output_scale|[qkv]_zero_point|[qkv]_proj\.output_\w+)$")


@dataclass
class Remedy:
    """The changes that `--fix` makes: the new configs, and the tensors to drop or dequantize."""

    config: dict[str, Any]
    side_config: dict[str, Any] | None
    dropped: set[str] = field(default_factory=set)
    widened: dict[str, StoredLayer] = field(default_factory=dict)  # by the name of its weight
    costs: list[str] = field(default_factory=list)  # one for each repair
    cured: set[str] = field(default_factory=set)  # codes

    def quants(self) -> Iterator[Quantization]:
        """The quantization settings in each of the remedy's configs, to be edited in place. ModelOpt has two."""
        for config in (self.config, {"quantization_config": self.side_config}):
            if locate_settings(config)[1]:
                yield read_quantization(config)


def find_remedy(checkpoint: Checkpoint, findings: list[Finding]) -> Remedy:
    subject, codes = checkpoint.subject, {each.code for each in findings}
    config = copy.deepcopy(checkpoint.config)
    side = config.pop("quantization_config") if checkpoint.from_side_file else None
    if not side and checkpoint.quant.method == "modelopt" and not subject.file and subject.repo.size(MODELOPT_CONFIG):
        side = read_object(subject.repo, MODELOPT_CONFIG)
    remedy = Remedy(config, side)
    for prefixes, repair in (
        (("kv-group-orphan",), _remove_orphans),
        (("kv-scale-", "kv-scheme-"), _drop_kv_scheme),
        ((fused.CODE,), _widen_fused_layers),
        (("input-scale-", "activation-scheme"), _make_activations_dynamic),
    ):
        matching = {code for code in codes if code.startswith(prefixes)}
        if matching and "config-invalid" not in codes and (cost := repair(checkpoint, remedy)):
            remedy.costs.append(cost)
            remedy.cured |= matching
    if all(name in remedy.dropped for each in findings if each.code == "tensor-extra" for name in each.names):
        remedy.cured.add("tensor-extra")
    return remedy


def _remove_orphans(checkpoint: Checkpoint, remedy: Remedy) -> str:
    quant = next(remedy.quants())
    orphans, export = orphan_groups(quant), quant.settings["export"]
    export["kv_cache_group"] = [entry for entry in export["kv_cache_group"] if entry not in orphans]
    return f"Removed {', '.join(orphans)} from kv_cache_group. That costs nothing: no scheme stood behind it."


def _drop_kv_scheme(checkpoint: Checkpoint, remedy: Remedy) -> str:
    for quant in remedy.quants():
        settings = quant.settings
        for key in settings.keys() & {"kv_cache_scheme", "kv_cache_quant_algo"}:
            settings[key] = None
        if quant.method == "compressed-tensors" and (groups := settings.get("config_groups")):
            settings["config_groups"] = {name: group for name, group in groups.items() if group.get("weights")}
        if quant.method == "quark":
            settings["export"] = (settings.get("export") or {}) | {"kv_cache_group": []}
            settings["kv_cache_quant_config"] = {}
            for layer in (settings.get("layer_quant_config") or {}).values():
                layer["output_tensors"] = None
    names = {tensor.name for pair in kv_scales(checkpoint).values() for tensor in pair.values()}
    names |= set(filter(_WITH_KV_SCALES.search, checkpoint.tensors))
    remedy.dropped |= names
    return (
        f"Dropped the kv cache scheme and its {len(names):,} tensors. The cache is now kept in the model's dtype, so "
        "the same memory holds half as many tokens; --kv-cache-dtype fp8 would use scales of 1.0."
    )


def _widen_fused_layers(checkpoint: Checkpoint, remedy: Remedy) -> str | None:
    """Dequantizes the quantized parts of each mixed layer. Quantizing the other parts instead would add error."""
    parts = [part for layer in fused.mixed_layers(checkpoint) for part in layer]
    quantized = [part for part in parts if part.stored != "float"]
    if not checkpoint.tensors or not all(_can_widen(checkpoint, part) for part in parts):
        return None
    for quant in remedy.quants():
        listed = quant.ignore.entries
        quant.settings[quant.ignore_key] = listed + [part.name for part in parts if part.name not in listed]
        for part in parts:
            for name in (part.name, experts_of(part.name)):
                (quant.settings.get("quantized_layers") or {}).pop(name, None)
    growth = 0
    for part in quantized:
        assert part.weight
        remedy.widened[part.weight.name] = part
        growth += 2 * math.prod(part.shape or part.weight.shape) - part.weight.nbytes
        remedy.dropped |= {each.name for each in (part.scale, part.global_scale, part.input_scale) if each}
        extras = ("weight_shape", "weight_zero_point", "weight_g_idx", "input_zero_point")
        remedy.dropped |= {f"{part.name}.{extra}" for extra in extras} & checkpoint.tensors.keys()
    return (
        f"Dequantized {len(quantized):,} part(s) of fused layers, and listed those layers in "
        f"{checkpoint.quant.ignore_key}. They take {growth / 1e6:,.1f} MB more and run at 16-bit speed. They keep "
        "the error of their quantization, and gain only that of one rounding."
    )


def _can_widen(checkpoint: Checkpoint, part: StoredLayer) -> bool:
    method, precision = checkpoint.quant.method, part.precision
    if method not in ("fp8", "compressed-tensors", "modelopt", "quark", "fbgemm_fp8"):
        return False
    if part.stored == "float":
        return not part.scale  # with one, it may or may not have been divided by it
    if not part.scale or not precision or not part.shape:
        return False
    if part.stored == "packed":
        return method == "compressed-tensors"
    return precision.weights == "fp8" and part.scale.numel == math.prod(scale_grid(part)[0])


def scale_grid(layer: StoredLayer) -> tuple[tuple[int, ...], tuple[int, int]]:
    """The shape of an FP8 matrix's scales, and the block that each of them covers."""
    assert layer.precision
    assert layer.shape
    rows, columns = layer.shape
    block = layer.precision.block or (1 if layer.precision.granularity == "channel" else max(rows, 1), max(columns, 1))
    return grid_of(layer.shape, block), block


def _make_activations_dynamic(checkpoint: Checkpoint, remedy: Remedy) -> str | None:
    quant, note = next(remedy.quants(), None), ""
    static = [precision for precision in checkpoint.quant.precisions if precision.activations == "static"]
    if not quant or any(precision.weights != "fp8" for precision in static):
        return None
    settings = quant.settings
    if quant.method == "fp8":
        settings["activation_scheme"] = "dynamic"
    elif quant.method == "compressed-tensors":
        for group in settings["config_groups"].values():
            if group.get("weights") and (inputs := group.get("input_activations")) and not inputs.get("dynamic"):
                # vLLM runs experts only with activations and weights of matching granularity.
                weights, block = group["weights"].get("strategy") or "tensor", group["weights"].get("block_structure")
                strategy = {"tensor": "tensor", "block": "group"}.get(weights, "token")
                inputs |= {"dynamic": True, "observer": None, "strategy": strategy}
                inputs["group_size"] = block[1] if isinstance(block, list) else None
    elif quant.method == "quark":
        for layer in (settings["global_quant_config"], *(settings.get("layer_quant_config") or {}).values()):
            if isinstance(inputs := layer.get("input_tensors"), dict) and not inputs.get("is_dynamic"):
                inputs["is_dynamic"] = True
                if isinstance(weight := layer.get("weight"), dict) and weight.get("qscheme") == "per_channel":
                    inputs |= {"qscheme": "per_channel", "ch_axis": 1}
    elif static:
        if not _restate_modelopt(checkpoint, remedy):
            return None
        note = " ModelOpt's FP8 has no dynamic form, so the config now says quant_method fp8."
        if quant.kv_cache:
            note += " An FP8 kv cache now takes --kv-cache-dtype fp8."
    in_fp8 = (layer for layer in checkpoint.layers.values() if layer.weight and layer.stored == "fp8")
    scales = [layer.input_scale.name for layer in in_fp8 if layer.input_scale]
    remedy.dropped |= {*scales, *(name for name in checkpoint.tensors if name.endswith(".input_zero_point"))}
    cost = "Each layer now measures its input as it runs, which takes a little time" if static else "That costs nothing"
    return f"Made activations dynamic, and dropped {len(scales):,} input scales. {cost}.{note}"


def _restate_modelopt(checkpoint: Checkpoint, remedy: Remedy) -> bool:
    """Rewrites ModelOpt's per-tensor FP8 as `quant_method: fp8`, which has the same tensors. Returns if it could.

    It cannot if a quantized matrix lies outside the language model's layers, where that method quantizes nothing.
    """
    layers = [layer for layer in checkpoint.layers.values() if layer.weight]
    widened = {each.name for each in remedy.widened.values()}
    quantized = {each.name for each in layers if each.stored != "float"} - widened
    if checkpoint.quant.rules or any(not each.served or not each.shape for each in layers if each.name in quantized):
        return False
    ignored = sorted({layer.name for layer in layers} - quantized | {"lm_head"})
    if isinstance(text := remedy.config.get("text_config"), dict):
        text.pop("quantization_config", None)
    remedy.config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "ignored_layers": ignored,
    }
    remedy.side_config = None
    return True
