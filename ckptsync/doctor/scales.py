"""Weight, input and kv scales that are zero, negative, not finite, missing or far out of line."""

import math
import re
import statistics
from collections.abc import Iterator

import numpy as np

from ckptsync.checkpoint.findings import EXPORT_AGAIN, Finding, Severity, error, finding, warning
from ckptsync.checkpoint.names import PROJECTIONS, SHARDED_BY_COLUMNS, decoder_layer, experts_of
from ckptsync.checkpoint.repos import HubRepo
from ckptsync.checkpoint.shards import FileTensor
from ckptsync.doctor.checkpoint import Checkpoint
from ckptsync.doctor.layers import StoredLayer
from ckptsync.doctor.quantization import KNOWN_METHODS
from ckptsync.doctor.values import Progress, decode, ranges
from ckptsync.formats.scheme import grid_of

# A 4-bit model's scales take up to a tenth of its size, so past these amounts only a sample is read.
SAMPLE_BYTES = 1 << 30
HUB_SAMPLE_BYTES = 256 << 20
SMALL_BYTES = 16 << 10  # always read
MAX_BANDS = 8  # of rows that are read from a weight, to see whether a scale of zero lies over zeros

# A sound FP8 scale is a peak magnitude over 448. Beyond these, the peak is one that no working model has.
ACTIVATION_BOUNDS = (1e-7, 1e3)
WEIGHT_BOUND = 100
# Sound models have peaks a hundred times their usual one, most of all in what feeds down_proj and o_proj.
SUSPECT_RATIO = 300
SUSPECT_RATIO_AFTER_NORM = 100
RUINOUS_RATIO = 1e5  # e4m3 spans little more

_KV_SCALE = re.compile(
    r"(.*?\.\d+\..*?)(?:\.attn)?\."
    r"(?:(?:\w+_proj\.)?(k|v|kv)_scale|(k|v|kv)(?:_b)?_proj\.output_scale|([kv])_cache\.scale)"
)

_CURES = {
    "weight": f"The weights under it cannot be recovered. {EXPORT_AGAIN}",
    "input": "Calibrate again; or, for FP8, make activations dynamic, as --fix does.",
    "kv": "Calibrate again with attention among the targets; or drop the kv scheme and its scales, as --fix does.",
}

Ranges = dict[str, tuple[float, float]]


def kv_scales(checkpoint: Checkpoint) -> dict[str, dict[str, FileTensor]]:
    """For each attention module, its scales for "k" and "v", or one for "kv"."""
    found: dict[str, dict[str, FileTensor]] = {}
    for name, tensor in checkpoint.tensors.items():
        if not name.endswith(("k_scale", "v_scale", "output_scale", "_cache.scale")):  # far quicker than the pattern
            continue
        if match := _KV_SCALE.fullmatch(name):
            found.setdefault(match[1], {})[match[2] or match[3] or match[4]] = tensor
    return found


def read_scales(checkpoint: Checkpoint, everything: bool, progress: Progress) -> tuple[Ranges, int]:
    """Reads the scales, or a sample of the large ones. Returns their ranges, and how many scales there are in all."""
    repo, layers = checkpoint.subject.repo, checkpoint.layers.values()
    scales = [each for layer in layers for each in (layer.scale, layer.global_scale, layer.input_scale) if each]
    scales += [tensor for pair in kv_scales(checkpoint).values() for tensor in pair.values()]
    small = [tensor for tensor in scales if tensor.nbytes <= SMALL_BYTES]
    large = [tensor for tensor in scales if tensor.nbytes > SMALL_BYTES]
    budget = HUB_SAMPLE_BYTES if isinstance(repo, HubRepo) else SAMPLE_BYTES
    step = 1 if everything else 1 + sum(tensor.nbytes for tensor in large) // budget
    return ranges(repo, small + large[::step], progress), len(scales)


def _flaw(low: float, high: float) -> tuple[str, str] | None:
    """What is wrong with a scale of that range, if anything: the end of a finding's code, and a phrase."""
    if not math.isfinite(low) or not math.isfinite(high):
        return "not-finite", f"is not finite ({low if math.isfinite(high) else high})"
    if low < 0:
        return "negative", f"is negative ({low:.3g})"
    if low == 0:
        return "zero", "is zero" if high == 0 else "has zeros"
    return None


def _outliers(kind: str, peaks: dict[str, float], suspect: float, small: bool, worst: Severity) -> Iterator[Finding]:
    """Finds scales that are `suspect` times above the median of `peaks`, or with `small` that far below it too."""
    if not peaks:
        return
    usual = statistics.median_low(peaks.values())
    for name, peak in peaks.items():
        ratio = max(peak / usual, usual / peak) if small else peak / usual
        if ratio >= suspect:
            message = f"{name} is an outlier: {peak:.3g}, where others of its kind are near {usual:.3g}."
            severity = worst if ratio >= RUINOUS_RATIO else "warning"
            yield finding(severity, f"{kind}-scale-outlier", name, message, _CURES[kind])


def _implausible(kind: str, name: str, value: float, severity: Severity) -> Finding:
    message = f"{name} is an outlier: {value:.3g} implies a peak of {448 * value:.3g}, which no working model has."
    return finding(severity, f"{kind}-scale-outlier", name, message, _CURES[kind])


def check_weight_scales(checkpoint: Checkpoint, found: Ranges) -> Iterator[Finding]:
    peaks: dict[tuple[object, bool], dict[str, float]] = {}
    for layer in checkpoint.layers.values():
        for scale in (layer.scale, layer.global_scale):
            if not scale or scale.name not in found or not layer.weight:
                continue
            low, high = found[scale.name]
            exponents, fp8 = scale.dtype in ("U8", "F8_E8M0"), layer.stored == "fp8"
            if scale.dtype == "U8" and checkpoint.quant.method not in KNOWN_METHODS:
                continue
            if exponents and high == 2.0**-127:  # every byte is zero
                low = high = 0
            if not fp8 and scale is layer.scale and math.isfinite(low) and (low or high):
                # Group scales may underflow, and AutoRound's integers have signed ones.
                signed = not layer.precision or not layer.precision.weights.endswith("fp4")
                low, high = (1, max(-low, high)) if signed else (low or high, high)
            if flaw := _flaw(low, high):
                if not (flaw[0] == "zero" and high and _zeros_under_zeros(checkpoint, layer)):
                    yield error(f"weight-scale-{flaw[0]}", scale.name, f"{scale.name} {flaw[1]}.", _CURES["weight"])
            elif fp8 and high > WEIGHT_BOUND:
                yield _implausible("weight", scale.name, high, "error")
            elif scale is layer.scale and not layer.global_scale and layer.projection in PROJECTIONS:
                peaks.setdefault((layer.precision, bool(experts_of(layer.name))), {})[scale.name] = high
    for (_, routed), group in peaks.items():  # an expert that no token reaches may have decayed to nothing
        yield from _outliers("weight", group, SUSPECT_RATIO, not routed, "error")


def _zeros_under_zeros(checkpoint: Checkpoint, layer: StoredLayer) -> bool:
    """Whether the scales of zero belong to blocks that are empty, which is sound."""
    weight, scale, repo = layer.weight, layer.scale, checkpoint.subject.repo
    if not weight or not scale or not layer.precision or len(weight.shape) != 2 or layer.stored != "fp8":
        return False
    columns, precision = weight.shape[1], layer.precision
    height, width = precision.block or (1, precision.group or max(columns, 1))
    grid = grid_of(weight.shape, (height, width))
    if scale.numel != math.prod(grid):
        return False
    zero = decode(scale.dtype, repo.read(scale.file, scale.start, scale.stop)).reshape(grid) == 0
    for band in np.flatnonzero(zero.any(axis=1))[:MAX_BANDS].tolist():
        start = weight.start + band * height * columns
        content = repo.read(weight.file, start, min(start + height * columns, weight.stop))
        if (np.frombuffer(content, "u1").reshape(-1, columns)[:, zero[band][np.arange(columns) // width]] & 0x7F).any():
            return False
    return True


def check_input_scales(checkpoint: Checkpoint, found: Ranges) -> Iterator[Finding]:
    if checkpoint.quant.method not in {*KNOWN_METHODS, "unknown"} or not checkpoint.tensors:
        return
    layers = [layer for layer in checkpoint.layers.values() if layer.weight and layer.stored != "float"]
    # vLLM gives all the experts of a layer their greatest input scale.
    shared: dict[tuple[str | None, bool], float] = {}
    for layer in layers:
        if layer.input_scale and experts_of(layer.name):
            key = _sharers(layer)
            shared[key] = max(shared.get(key, 0.0), found.get(layer.input_scale.name, (0, 0))[1])

    peaks: dict[tuple[bool, bool], dict[str, float]] = {}
    for layer in layers:
        scale, precision, (routed, unnormed) = layer.input_scale, layer.precision, _sharers(layer)
        if not scale:
            is_static = precision and precision.activations == "static"
            if is_static and layer.served and not layer.ignored and checkpoint.whole:
                yield from _missing_input_scale(checkpoint, layer)
            continue
        if precision and precision.activations != "static":
            if precision.weights == "fp8" and layer.served:
                message = f"{scale.name} is a static scale, but the config's activations are {precision.activations}."
                yield warning("input-scale-unused", scale.name, message, "Remove it, as --fix does.")
            continue
        if scale.name not in found:
            continue
        low, high = found[scale.name]
        covered = low >= 0 and shared.get((routed, unnormed), 0) > ACTIVATION_BOUNDS[0] and math.isfinite(high)
        severity: Severity = "error" if layer.served or decoder_layer(layer.name) is None else "warning"
        if flaw := _flaw(low, high):
            message = f"{scale.name} {flaw[1]}, " + (
                "as for an expert that calibration never reached. vLLM uses the layer's greatest."
                if covered
                else "so the layer's output is NaN or rubbish, and the model's text often empty."
            )
            yield finding(
                "warning" if covered else severity, f"input-scale-{flaw[0]}", scale.name, message, _CURES["input"]
            )
        elif layer.stored == "fp8" and (high > ACTIVATION_BOUNDS[1] or (high < ACTIVATION_BOUNDS[0] and not covered)):
            yield _implausible("input", scale.name, high, severity)
        elif layer.stored == "fp8" and layer.served:
            peaks.setdefault((bool(routed), unnormed), {})[scale.name] = high
    for (experts, unnormed), group in peaks.items():
        suspect = SUSPECT_RATIO if unnormed else SUSPECT_RATIO_AFTER_NORM
        yield from _outliers("input", group, suspect, not experts, "warning" if unnormed else "error")


def _sharers(layer: StoredLayer) -> tuple[str | None, bool]:
    """Which layers share an input scale with this one: its set of experts, and whether no norm comes before it."""
    return experts_of(layer.name), layer.projection in SHARDED_BY_COLUMNS or layer.projection == "out_proj"


def _missing_input_scale(checkpoint: Checkpoint, layer: StoredLayer) -> Iterator[Finding]:
    assert layer.precision
    if layer.projection in PROJECTIONS:
        nvfp4 = layer.precision.weights == "nvfp4"
        is_global = nvfp4 and checkpoint.quant.method == "compressed-tensors"
        name = f"{layer.name}.input_global_scale" if is_global else f"{layer.name}.input_scale"
        if f"{name}_2" not in checkpoint.tensors:  # Quark's name for a second stage
            message = f"{name} is missing, though the config's activations are static."
            yield error("input-scale-missing", name, message, _CURES["input"])


def check_kv_scales(checkpoint: Checkpoint, found: Ranges, kv_cache_dtype: str) -> Iterator[Finding]:
    quant, scales = checkpoint.quant, kv_scales(checkpoint)
    asked = kv_cache_dtype in ("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc")
    in_use = asked or (kv_cache_dtype == "auto" and quant.kv_cache == "fp8")
    peaks: dict[str, dict[str, float]] = {}
    for module, pair in scales.items():
        severity: Severity = "error" if in_use and checkpoint.dimensions.serves(f"{module}.") else "warning"
        for role, scale in pair.items():
            if scale.name not in found:
                continue
            low, high = found[scale.name]
            if flaw := _flaw(low, high):
                message = (
                    f"{scale.name} {flaw[1]}: attention was never calibrated there. With an FP8 kv cache, vLLM dies "
                    "on a bare assertion or serves rubbish."
                )
                yield finding(severity, f"kv-scale-{flaw[0]}", scale.name, message, _CURES["kv"])
            elif low < ACTIVATION_BOUNDS[0] or high > ACTIVATION_BOUNDS[1]:
                yield _implausible("kv", scale.name, high if high > ACTIVATION_BOUNDS[1] else low, severity)
            else:
                peaks.setdefault(role, {})[scale.name] = high
    for group in peaks.values():
        yield from _outliers("kv", group, SUSPECT_RATIO, True, "error" if in_use else "warning")

    if in_use and not scales and not quant.kv_cache and kv_cache_dtype != "fp8_e5m2" and checkpoint.whole:
        message = "The checkpoint has no k_scale or v_scale, so an FP8 kv cache uses 1.0, which may cost accuracy."
        yield warning("cache-uncalibrated", "--kv-cache-dtype", message, "Calibrate kv scales, or leave the flag out.")
    elif in_use and checkpoint.whole and (scales or quant.kv_cache):
        # ModelOpt leaves scales out on purpose, for a plain cast.
        severity = "error" if quant.kv_cache and quant.method != "modelopt" else "warning"
        for module, latent in _attention_modules(checkpoint).items():
            roles = "".join(scales.get(module, ()))
            for name in (f"{module}.{role}_scale" for role in ("k" if latent else "kv") if role not in roles):
                message = f"{name} is missing: attention was never calibrated there, and vLLM falls back on a guess."
                yield finding(severity, "kv-scale-missing", name, message, _CURES["kv"])


def _attention_modules(checkpoint: Checkpoint) -> dict[str, bool]:
    """The attention modules that have a kv cache, and whether each is MLA. Linear attention has no cache."""
    linear = {name.rpartition(".")[0] for name in checkpoint.tensors if name.endswith((".A_log", ".dt_bias"))}
    modules = {}
    for name, layer in checkpoint.layers.items():
        if layer.served and layer.projection in ("k_proj", "qkv_proj", "kv_b_proj"):
            module, number = name.rpartition(".")[0], decoder_layer(name) or 0
            is_linear = module in linear or checkpoint.dimensions.kind("layer_types", number) == "linear_attention"
            if not is_linear and checkpoint.dimensions.kind("attn_type_list", number) != 0 and "index" not in module:
                modules[module] = layer.projection == "kv_b_proj"
    return modules
