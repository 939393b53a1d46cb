"""Tensors whose names, dtypes or scale grids contradict the config."""

from collections.abc import Iterator

from ckptsync.checkpoint.findings import EXPORT_AGAIN, Finding, error
from ckptsync.checkpoint.names import PROJECTIONS, experts_of
from ckptsync.checkpoint.shards import FETCH_AGAIN, INCOMPLETE
from ckptsync.doctor.checkpoint import Checkpoint
from ckptsync.doctor.layers import StoredLayer
from ckptsync.doctor.quantization import KNOWN_METHODS, Precision, Quantization
from ckptsync.formats.scheme import grid_of

_FP8 = ("F8_E4M3", "F8_E4M3FNUZ")
_DTYPES = {
    "fp8": _FP8,
    "mxfp8": _FP8,
    "mxfp4": ("U8", "I8", "F4"),
    "nvfp4": ("U8", "I8", "F4"),
    "int4": ("I32", "I8", "U8"),
    "int8": ("I32", "I8", "U8"),
}
# vLLM's loaders for these models rename the scales themselves.
_RENAMING = ("mistral3", "ministral3", "mistral4", "deepseek_v4", "minimax_m3", "glm5", "hy_v4", "nemotron_shortcut")
_MATCH = "Use the config that was exported with these tensors, or quantize the original model again."


def check_tensors(checkpoint: Checkpoint, reported: set[str]) -> Iterator[Finding]:
    """Compares each layer with the config, except the layers that another check has `reported`."""
    if not checkpoint.tensors:
        return
    for layer in checkpoint.layers.values():
        if layer.name not in reported and (fault := _contradiction(checkpoint, layer) or _absence(checkpoint, layer)):
            yield fault


def _absence(checkpoint: Checkpoint, layer: StoredLayer) -> Finding | None:
    if not checkpoint.whole or "embed" in layer.name:  # the shards of a large table share a scale
        return None
    if not layer.weight:
        assert layer.scale
        if layer.projection not in PROJECTIONS:
            return None
        return error(INCOMPLETE, f"{layer.name}.weight", f"{layer.scale.name} has no weight.", FETCH_AGAIN)
    method, precision, name = checkpoint.quant.method, layer.precision, layer.weight.name
    if method in KNOWN_METHODS:
        scaled = precision and layer.stored != "float" and (layer.served or layer.stored == "fp8")
        scaled = scaled and (layer.stored == "fp8" or layer.projection in PROJECTIONS)
    else:
        scaled = method == "unknown" and layer.stored == "fp8"
    if scaled and not layer.scale:
        wanted = _scale_name(checkpoint.quant, precision) if precision else "weight_scale_inv"
    elif scaled and precision and precision.weights == "nvfp4" and not layer.global_scale and method != "quark":
        wanted = "weight_global_scale" if method == "compressed-tensors" else "weight_scale_2"
    else:
        return None
    message = f"{name} is {layer.weight.dtype}, and means nothing without its {wanted}, which is missing."
    return error("weight-scale-missing", f"{layer.name}.{wanted}", message, f"The scales are lost. {EXPORT_AGAIN}")


def _scale_name(quant: Quantization, precision: Precision) -> str:
    return "weight_scale_inv" if quant.method == "fp8" and precision.block else "weight_scale"


def _contradiction(checkpoint: Checkpoint, layer: StoredLayer) -> Finding | None:
    quant, weight, precision = checkpoint.quant, layer.weight, layer.precision
    if not weight or not layer.served:
        return None
    if quant.method == "none" and layer.scale and layer.stored != "float":
        message = f"{weight.name} is {weight.dtype} with scales, but the config has no quantization_config."
        return error("tensor-dtype", weight.name, message, _MATCH)
    if quant.method not in KNOWN_METHODS:
        return None
    listed = f"{quant.key}.{quant.ignore_key}"
    if layer.ignored:
        if layer.stored == "float" or layer.projection not in PROJECTIONS or quant.method == "mxfp4":
            return None
        message = f"{weight.name} is {weight.dtype}, but {listed} says that it is not quantized."
        return error("tensor-dtype", weight.name, message, f"Take its layer out of {quant.ignore_key}.")
    if not precision or precision.weights not in _DTYPES:
        return None
    if layer.stored == "float" and not layer.scale:
        if layer.projection not in PROJECTIONS or quant.ignore.may_mean(layer.name):
            return None
        message = f"{weight.name} is {weight.dtype} with no scales, but the config makes it {precision.weights}."
        if len(weight.shape) == 3 and (experts := experts_of(layer.name)):
            message += f" vLLM would serve {experts} unscaled."
        cure = f"Add its layer to {listed}; or, if nothing is quantized, remove {quant.key}."
        return error("weight-not-quantized", weight.name, message, cure)
    if fault := _misnamed(checkpoint, layer, precision):
        return fault
    if weight.dtype not in _DTYPES[precision.weights]:
        message = (
            f"{weight.name} is {weight.dtype}, but {precision.weights} is stored as {_DTYPES[precision.weights][0]}."
        )
        return error("tensor-dtype", weight.name, message, _MATCH)
    return _wrong_grid(layer, precision)


def _misnamed(checkpoint: Checkpoint, layer: StoredLayer, precision: Precision) -> Finding | None:
    quant, weight, scale = checkpoint.quant, layer.weight, layer.scale
    assert weight
    found, wanted = weight.name.rpartition(".")[2], "weight"
    if quant.method == "compressed-tensors":
        packed = weight.dtype in ("I32", "U8") and precision.weights in ("int4", "int8", "mxfp4", "nvfp4")
        wanted = "weight_packed" if packed else "weight"
    tensor = weight
    if found == wanted or found not in ("weight", "weight_packed", "qweight"):
        renaming = str(checkpoint.config.get("model_type")).startswith(_RENAMING)
        if not scale or renaming or precision.weights != "fp8" or quant.method == "quark":
            return None
        tensor, found, wanted = scale, scale.name.rpartition(".")[2], _scale_name(quant, precision)
        if found == wanted or found not in ("weight_scale", "weight_scale_inv"):
            return None
    message = (
        f"{tensor.name} ({tensor.dtype}) is named as another format names it: for {quant.method} {precision}, "
        f"vLLM looks for {wanted}. If it is forced to load, the layer stays unfilled."
    )
    return error("tensor-name", tensor.name, message, _MATCH)


def _wrong_grid(layer: StoredLayer, precision: Precision) -> Finding | None:
    weight, scale = layer.weight, layer.scale
    if not weight or not scale or layer.own_layout or not (grids := _grids(layer, precision)):
        return None
    found = _squeezed(scale.shape)
    if any(found == _squeezed(grid) for grid in grids):
        return None
    # Parts that were quantized one by one and then stacked have scales, and edge blocks, of their own.
    if layer.projection in ("qkv_proj", "gate_up_proj") and len(weight.shape) == 2:
        if precision.granularity == "tensor" and scale.numel <= 3:
            return None
        rows, columns = grids[0] if precision.block else (0, 0)
        if len(scale.shape) == 2 and rows < scale.shape[0] < 1.25 * rows and scale.shape[1] == columns:
            return None
    message = (
        f"{scale.name} has shape {list(scale.shape)}, but a {list(weight.shape)} weight in {precision} "
        f"needs {list(grids[0])}."
    )
    return error("scale-grid", scale.name, message, _MATCH)


def _grids(layer: StoredLayer, precision: Precision) -> list[tuple[int, ...]]:
    """The shapes that a layer's scales may have, dimensions of 1 aside. Empty if that is not certain."""
    assert layer.weight
    stack = layer.weight.shape[:-2]
    if layer.weight.name.endswith("_blocks"):
        return [layer.weight.shape[:-1]]
    if stack and layer.stored == "fp8":  # exporters stack experts either way round
        shapes = [layer.weight.shape[-2:], layer.weight.shape[:-3:-1]]
    else:
        shapes = [layer.shape] if layer.shape else []
    if precision.granularity == "tensor":
        return [stack, (*stack, 2), ()] if stack else [()]
    grids: list[tuple[int, ...]] = []
    block = precision.block or (precision.group and (1, precision.group))
    for rows, columns in shapes:
        if block:
            grid = grid_of((rows, columns), block)
            grids += [(*stack, *grid), (*stack, *grid[::-1])] if stack else [grid]
        elif precision.granularity == "channel":
            grids.append((*stack, rows, 1))
    return grids


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
