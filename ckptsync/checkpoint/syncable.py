"""Whether ckptsync can sync a model, as far as its config tells. A live engine checks the rest at start-up."""

from collections.abc import Iterator
from typing import Any

from ckptsync.checkpoint.config import locate_settings

_SERVE_BF16 = "Serve the unquantized model, which ckptsync holds in block FP8."
_MODELOPT = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4")
_QUARK = ("fp8_e4m3", "fp4", "int4", "uint4")


def stated_quantization(config: dict[str, Any]) -> Any:
    return locate_settings(config)[1]


def why_not_syncable(config: dict[str, Any]) -> str | None:
    """Why ckptsync cannot sync a model, and the cure. None if it can, even if only from quantized sources.

    `config` is a parsed config.json, with the content of any hf_quant_config.json as its "quantization_config".
    """
    if not (stated := stated_quantization(config)):
        return None
    if not isinstance(stated, dict):
        return f"quantization_config is a {type(stated).__name__}, not an object. Correct config.json."
    if _is_rotated(stated):
        return (
            f"A rotation is folded into the checkpoint's weights, so a trainer's weights do not fit it. {_SERVE_BF16}"
        )
    if obstacle := next(_obstacles(config, stated), None):
        return f"ckptsync does not support {obstacle}. {_SERVE_BF16}"
    return None


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _is_rotated(stated: dict[str, Any]) -> bool:
    algorithms = stated.get("algo_config")  # Quark's
    if isinstance(algorithms, list) and any(_object(each).get("name") in ("rotation", "quarot") for each in algorithms):
        return True
    return bool(_object(stated.get("transform_config")).get("config_groups"))


def _obstacles(config: dict[str, Any], stated: dict[str, Any]) -> Iterator[str]:
    modelopt = _object(stated.get("quantization")) or stated
    method = str(stated.get("quant_method") or ("modelopt" if "quant_algo" in modelopt else None)).lower()
    if method == "fp8":
        if (stated.get("store_dtype") or stated.get("expert_dtype") or config.get("expert_dtype")) not in (None, "fp8"):
            yield "block FP8 with FP4 experts"
    elif method.startswith("modelopt"):
        if (algorithm := str(modelopt.get("quant_algo")).upper()) not in _MODELOPT:
            yield f"ModelOpt's quant_algo {algorithm!r}"
    elif method == "compressed-tensors":
        yield from _compressed_tensors_obstacles(stated)
    elif method == "quark":
        for layer in (stated.get("global_quant_config"), *_object(stated.get("layer_quant_config")).values()):
            weight = _object(layer).get("weight")
            first = weight[0] if isinstance(weight, list) and weight else weight  # NVFP4 lists its two stages
            if first and (dtype := _object(first).get("dtype")) not in _QUARK:
                yield f"Quark weights of dtype {dtype!r}"
    elif method in ("awq", "gptq"):
        if (bits := stated.get("bits", stated.get("w_bit"))) != 4:
            yield f"{method} weights of {bits!r} bits"
    elif method not in ("mxfp4", "gpt_oss_mxfp4"):
        yield f"the quant_method {method!r}"


def _compressed_tensors_obstacles(stated: dict[str, Any]) -> Iterator[str]:
    if _object(stated.get("sparsity_config")).get("format", "dense") != "dense":
        yield "weights in a sparse format"
    if _object(stated.get("kv_cache_scheme")).get("strategy") == "attn_head":
        yield "kv scales for each attention head"
    for group in _object(stated.get("config_groups")).values():
        weights = _object(_object(group).get("weights"))
        bits, kind = weights.get("num_bits", 8), weights.get("type", "int")
        if weights and bits != 4 and (bits, kind) != (8, "float"):
            yield f"compressed-tensors weights of type {kind!r} and {bits!r} bits"
