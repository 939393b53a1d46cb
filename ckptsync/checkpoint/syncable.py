"""Whether ckptsync can sync a model, as far as its config tells. A live engine checks the rest at start-up."""

from typing import Any

_SERVE_BF16 = "Serve the unquantized model, which ckptsync holds in block FP8."


def stated_quantization(config: dict[str, Any]) -> Any:
    """From wherever vLLM looks for it."""
    text = config.get("text_config")
    nested = text.get("quantization_config") if isinstance(text, dict) else None
    return config.get("quantization_config") or nested or config.get("compression_config")


def why_not_syncable(config: dict[str, Any]) -> str | None:
    """The cause and the cure, or None.

    `config` is a parsed config.json, with the content of any hf_quant_config.json as its "quantization_config".
    """
    if not (stated := stated_quantization(config)):
        return None
    if not isinstance(stated, dict):
        return f"quantization_config is a {type(stated).__name__}, not an object. Correct config.json."
    if stated.get("transform_config"):
        return (
            "A rotation (transform_config) is folded into the checkpoint's weights, so a trainer's weights do not "
            f"fit it. {_SERVE_BF16}"
        )
    if (stated.get("store_dtype") or stated.get("expert_dtype") or config.get("expert_dtype")) not in (None, "fp8"):
        return f"ckptsync does not support a model that mixes block FP8 with FP4 experts. {_SERVE_BF16}"
    method = stated.get("quant_method") or ("modelopt" if "quantization" in stated else None)
    if method != "fp8" or not stated.get("weight_block_size"):
        return f"ckptsync does not support this {method!r} quantization yet, only 'fp8' in blocks. {_SERVE_BF16}"
    return None
