"""What a config says about quantization, in each exporter's dialect."""

import contextlib
import re
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from ckptsync.checkpoint.config import locate_settings
from ckptsync.checkpoint.names import Patterns, experts_of

# The methods whose tensors the checks can compare with the config.
KNOWN_METHODS = {"fp8", "compressed-tensors", "modelopt", "quark", "mxfp4", "fbgemm_fp8"}

_Side = Annotated[int, msgspec.Meta(gt=0)]
_Block = tuple[_Side, _Side]


@dataclass(frozen=True)
class Precision:
    """How one layer is quantized."""

    weights: str
    granularity: str | None = None
    block: tuple[int, int] | None = None
    group: int | None = None
    activations: str = "none"
    ue8m0: bool = False

    def __str__(self) -> str:
        parts = [self.weights]
        if self.granularity:
            size = f"{self.block[0]}x{self.block[1]}" if self.block else self.group
            parts.append(f"{self.granularity} {size}" if size else self.granularity)
        if self.ue8m0:
            parts.append("ue8m0")
        return ", ".join(parts)


class PrecisionRule(NamedTuple):
    targets: Patterns
    precision: Precision


@dataclass
class Quantization:
    """A config's quantization settings, in the same terms for every exporter."""

    method: str = "none"
    key: str = "quantization_config"  # where the settings are
    settings: dict[str, Any] = field(default_factory=dict)
    default: Precision | None = None
    rules: list[PrecisionRule] = field(default_factory=list)  # these come before the default
    ignore: Patterns = field(default_factory=Patterns)
    ignore_key: str = "modules_to_not_convert"
    kv_cache: str | None = None

    @property
    def precisions(self) -> list[Precision]:
        """Every precision in use, the default first, in an order that does not depend on the config's."""
        others = sorted({rule.precision for rule in self.rules} - {self.default}, key=repr)
        return [self.default, *others] if self.default else others

    def precision_of(self, module: str) -> Precision | None:
        """The precision that the rules give a module, even if the ignore list names it."""
        experts = experts_of(module)
        matches = (rule for rule in self.rules if module in rule.targets or (experts and experts in rule.targets))
        return next((rule.precision for rule in matches), self.default)

    def as_json(self) -> dict[str, Any]:
        main = self.precisions[0] if self.precisions else Precision("unknown" if self.method == "unknown" else "none")
        return {
            "weights": "mixed" if len({each.weights for each in self.precisions}) > 1 else main.weights,
            "granularity": main.granularity,
            "block": list(main.block) if main.block else None,
            "activations": main.activations,
            "kv_cache": "fp8" if self.kv_cache == "fp8" else None,
        }


class BadSetting(Exception):
    def __init__(self, key: str, why: str):
        super().__init__(why)
        self.key = key


def read_quantization(config: dict[str, Any], name: str | None = None) -> Quantization:
    """Parses a config's quantization settings. Messages call them `name`, if given, and else by their key."""
    key, settings = locate_settings(config)
    if settings is None:
        return Quantization()
    quant = Quantization(key=name or key, settings=settings)
    try:
        quant.method = _method(msgspec.convert(settings, dict[str, Any]))
        if quant.method == "fp8":
            _read_fp8(quant, config)
        elif quant.method == "compressed-tensors":
            _read_compressed_tensors(quant)
        elif quant.method == "modelopt":
            _read_modelopt(quant)
        elif quant.method == "quark":
            _read_quark(quant)
        else:
            _read_other(quant)
    except msgspec.ValidationError as why:
        text, _, inner = str(why).partition(" - at `$")
        raise BadSetting(quant.key + inner.rstrip("`"), text) from why
    except re.error as why:
        raise BadSetting(quant.key, f"{why.pattern!r} is not a regular expression: {why.msg}") from why
    return quant


def _method(settings: dict[str, Any]) -> str:
    method = str(settings.get("quant_method") or "").lower()
    if method.startswith("modelopt") or (not method and settings.keys() & {"quantization", "quant_algo"}):
        return "modelopt"
    if method in ("compressed_tensors", "sparseml") or (not method and "config_groups" in settings):
        return "compressed-tensors"
    return method or ("bitsandbytes" if "load_in_4bit" in settings else "unnamed")


class _Fp8(msgspec.Struct):
    activation_scheme: str | None = None
    weight_block_size: _Block | None = None
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None


def _read_fp8(quant: Quantization, config: dict[str, Any]) -> None:
    settings, stated = quant.settings, msgspec.convert(quant.settings, _Fp8)
    activations = stated.activation_scheme or "dynamic"
    if activations not in ("dynamic", "static"):
        raise BadSetting(f"{quant.key}.activation_scheme", f"Expected dynamic or static, got {activations!r}")
    block, ue8m0 = stated.weight_block_size, settings.get("scale_fmt") == "ue8m0"
    quant.default = Precision("fp8", "block" if block else "tensor", block, None, activations, ue8m0)
    quant.ignore = Patterns(stated.ignored_layers or stated.modules_to_not_convert or ())
    quant.ignore_key = "ignored_layers" if stated.ignored_layers else "modules_to_not_convert"
    quant.kv_cache = "fp8" if settings.get("kv_cache_scheme") else None

    experts = settings.get("store_dtype") or settings.get("expert_dtype") or config.get("expert_dtype")
    experts = settings.get("moe_quant_algo") or experts or ("fp4" if config.get("model_type") == "deepseek_v4" else "")
    if name := {"fp4": "mxfp4", "mxfp4": "mxfp4", "nvfp4": "nvfp4"}.get(str(experts).lower()):
        quant.rules = [PrecisionRule(Patterns(["*.experts"]), _grouped(name, activations))]


def _grouped(weights: str, activations: str) -> Precision:
    return Precision(weights, "group", group=16 if weights == "nvfp4" else 32, activations=activations)


class _Group(msgspec.Struct):
    targets: list[str]
    weights: dict[str, Any] | None = None
    input_activations: dict[str, Any] | None = None


class _CompressedTensors(msgspec.Struct):
    config_groups: dict[str, _Group] | None = None
    ignore: list[str] | None = None
    kv_cache_scheme: dict[str, Any] | None = None


def _read_compressed_tensors(quant: Quantization) -> None:
    stated = msgspec.convert(quant.settings, _CompressedTensors)
    quant.ignore, quant.ignore_key = Patterns(stated.ignore or ()), "ignore"
    for name, group in (stated.config_groups or {}).items():
        if not group.weights:  # attention's own group, which vLLM passes over
            continue
        key = f"{quant.key}.config_groups.{name}"
        weights = _arguments(f"{key}.weights", group.weights)
        inputs = group.input_activations and _arguments(f"{key}.input_activations", group.input_activations)
        kind = _number_kind(weights)
        if weights.type == "float" and weights.strategy in ("group", "tensor_group"):
            kind = {32: "mx", 16: "nv"}.get(weights.group_size, "") + kind
        precision = Precision(
            kind,
            "group" if weights.strategy == "tensor_group" else getattr(weights.strategy, "value", weights.strategy),
            tuple(weights.block_structure) if weights.block_structure else None,
            weights.group_size if weights.strategy in ("group", "tensor_group") else None,
            "none" if not inputs else "dynamic" if inputs.dynamic is True else "static",  # "local" has a static scale
        )
        quant.rules.append(PrecisionRule(Patterns(target for target in group.targets if target != "Linear"), precision))
        if "Linear" in group.targets:
            quant.default = precision
    if stated.kv_cache_scheme:
        quant.kv_cache = _number_kind(_arguments(f"{quant.key}.kv_cache_scheme", stated.kv_cache_scheme))


def _number_kind(arguments: Any) -> str:
    return f"{'int' if arguments.type == 'int' else 'fp'}{arguments.num_bits}"


class _UsualArguments(msgspec.Struct, forbid_unknown_fields=True):
    """The forms of QuantizationArgs that llm-compressor commonly writes, all of which are valid."""

    num_bits: Literal[4, 8]
    type: Literal["int", "float"]
    strategy: Literal["tensor", "channel", "block", "group", "tensor_group", "token"]
    symmetric: bool = True
    group_size: _Side | None = None
    block_structure: _Block | None = None
    dynamic: bool | Literal["local"] = False
    actorder: Literal["weight", "static"] | None = None
    observer: str | None = None
    observer_kwargs: dict[str, Any] = {}
    scale_dtype: Literal["torch.float8_e4m3fn", "torch.uint8"] | None = None
    zp_dtype: Literal["torch.float8_e4m3fn", "torch.uint8", "torch.int8"] | None = None

    def __post_init__(self) -> None:
        usual = {
            False: ("tensor", "channel", "block", "group", "tensor_group"),
            True: ("tensor", "group", "token"),
            "local": ("tensor_group",),
        }
        sized = bool(self.group_size), bool(self.block_structure)
        if self.strategy not in usual[self.dynamic] or sized != ("group" in self.strategy, self.strategy == "block"):
            raise ValueError


def _arguments(key: str, stated: dict[str, Any]) -> Any:
    """Parses QuantizationArgs. Only unusual forms go to compressed-tensors, whose import takes seconds and 200 MB."""
    with contextlib.suppress(msgspec.ValidationError):
        return msgspec.convert(stated, _UsualArguments)
    from compressed_tensors.quantization import QuantizationArgs

    try:
        return QuantizationArgs.model_validate(stated)
    except ValueError as why:
        first = why.errors()[0]  # type: ignore[attr-defined]
        raise BadSetting(".".join([key, *map(str, first["loc"][:1])]), first["msg"].splitlines()[0]) from why
    except (NotImplementedError, TypeError) as why:  # its validators let these through
        raise BadSetting(key, str(why)) from why


class _Algorithm(msgspec.Struct):
    quant_algo: str | None = None
    group_size: int | str | None = None


class _Bits(msgspec.Struct):
    num_bits: float


class _ModelOpt(_Algorithm):
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: _Bits | str | None = None
    ignore: list[str] | None = None
    exclude_modules: list[str] | None = None
    quantized_layers: dict[str, _Algorithm] | None = None


_MODELOPT = {
    "FP8": Precision("fp8", "tensor", activations="static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Precision("fp8", "channel", activations="dynamic"),
    "FP8_PB_WO": Precision("fp8", "block", (128, 128), activations="dynamic"),
    "MXFP8": _grouped("mxfp8", "dynamic"),
    "NVFP4": _grouped("nvfp4", "static"),
    "W4A16_NVFP4": _grouped("nvfp4", "none"),
    "MIXED_PRECISION": Precision("mixed"),
}


def _read_modelopt(quant: Quantization) -> None:
    if "quantization" in quant.settings:
        quant.key, quant.settings = f"{quant.key}.quantization", quant.settings["quantization"]
        if not isinstance(quant.settings, dict):
            raise BadSetting(quant.key, "Expected `object`")
    stated = msgspec.convert(quant.settings, _ModelOpt)
    quant.ignore_key = "exclude_modules" if stated.ignore is None else "ignore"
    quant.ignore = Patterns((stated.exclude_modules or ()) if stated.ignore is None else stated.ignore)
    kv = stated.kv_cache_scheme or stated.kv_cache_quant_algo
    quant.kv_cache = f"fp{kv.num_bits:g}" if isinstance(kv, _Bits) else kv.lower() if kv else None

    modules: dict[Precision, list[str]] = {}
    for module, algorithm in (stated.quantized_layers or {}).items():
        modules.setdefault(_modelopt_precision(algorithm), []).append(module)
    quant.rules = [PrecisionRule(Patterns(names), precision) for precision, names in modules.items()]
    if not modules:
        if not stated.quant_algo:
            raise BadSetting(f"{quant.key}.quant_algo", "It is missing")
        quant.default = _modelopt_precision(stated)


def _modelopt_precision(stated: _Algorithm) -> Precision:
    name = (stated.quant_algo or "unknown").upper()
    precision = _MODELOPT.get(name) or Precision(name.lower())
    size = stated.group_size
    return replace(precision, group=size) if precision.group and isinstance(size, int) and size > 0 else precision


class _QuarkSpec(msgspec.Struct):
    dtype: str
    is_dynamic: bool | None = None
    qscheme: str | None = None
    group_size: int | None = None
    block_size: _Block | None = None


class _QuarkLayer(msgspec.Struct):  # a list has a second stage, which quantizes the scales of the first
    weight: _QuarkSpec | Annotated[list[_QuarkSpec], msgspec.Meta(min_length=1)] | None = None
    input_tensors: _QuarkSpec | Annotated[list[_QuarkSpec], msgspec.Meta(min_length=1)] | None = None
    output_tensors: _QuarkSpec | list[_QuarkSpec] | None = None


class _QuarkExport(msgspec.Struct):
    kv_cache_group: list[str] | None = None


class _Quark(msgspec.Struct):
    global_quant_config: _QuarkLayer
    export: _QuarkExport | None = None
    layer_quant_config: dict[str, _QuarkLayer] | None = None
    exclude: list[str] | None = None


def _read_quark(quant: Quantization) -> None:
    stated = msgspec.convert(quant.settings, _Quark)
    quant.ignore, quant.ignore_key = Patterns(stated.exclude or ()), "exclude"
    quant.default = _quark_precision(stated.global_quant_config)
    cached = Patterns((stated.export and stated.export.kv_cache_group) or ())
    precisions = {}
    for pattern, layer in (stated.layer_quant_config or {}).items():
        if precision := _quark_precision(layer):
            precisions[pattern] = precision
        if isinstance(layer.output_tensors, _QuarkSpec) and pattern in cached:
            quant.kv_cache = layer.output_tensors.dtype.partition("_")[0]
    quant.rules = [
        PrecisionRule(Patterns(run), precision) for precision, run in groupby(precisions, precisions.__getitem__)
    ]


def _quark_precision(layer: _QuarkLayer) -> Precision | None:
    if not layer.weight:
        return None
    weight = layer.weight[0] if isinstance(layer.weight, list) else layer.weight
    inputs = layer.input_tensors[-1] if isinstance(layer.input_tensors, list) else layer.input_tensors
    kind, granularity = weight.dtype.partition("_")[0].removeprefix("u"), (weight.qscheme or "").removeprefix("per_")
    group = weight.group_size if granularity == "group" and (weight.group_size or 0) > 0 else None
    if kind.startswith("fp") and group:
        kind = {32: "mx", 16: "nv"}.get(group, "") + kind
    activations = "none" if not inputs else "dynamic" if inputs.is_dynamic else "static"
    block = weight.block_size if granularity == "block" else None
    return Precision(kind, granularity or None, block, group, activations)


class _Other(msgspec.Struct):
    bits: float | None = None
    w_bit: int | None = None
    group_size: int | None = None
    q_group_size: int | None = None
    modules_to_not_convert: list[str] | None = None


def _read_other(quant: Quantization) -> None:
    settings, stated = quant.settings, msgspec.convert(quant.settings, _Other)
    quant.ignore = Patterns(stated.modules_to_not_convert or ())
    if quant.method == "mxfp4":
        quant.rules = [PrecisionRule(Patterns(["*.experts"]), _grouped("mxfp4", "none"))]
    elif quant.method == "mxfp8":
        quant.default = _grouped("mxfp8", "dynamic")
    elif quant.method == "fbgemm_fp8":
        quant.default = Precision("fp8", "channel", activations="dynamic")
    elif quant.method == "bitsandbytes":
        four = Precision(str(settings.get("bnb_4bit_quant_type") or "fp4"), "group", group=64)
        quant.default = four if settings.get("load_in_4bit") else Precision("int8", "channel")
    elif bits := stated.bits or stated.w_bit:  # GPTQ, AWQ, AutoRound and their like
        group = max(stated.group_size or stated.q_group_size or 0, 0)
        quant.default = Precision(f"int{bits:g}", "group" if group else "channel", group=group or None)
    elif quant.method == "unnamed":
        raise BadSetting(f"{quant.key}.quant_method", "It is missing")
    else:
        quant.default = Precision(quant.method)
