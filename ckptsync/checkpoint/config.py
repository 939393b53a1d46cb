"""Finding settings in a parsed config.json."""

from typing import Any

from ckptsync.formats.scheme import Rounding

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"  # it stands beside config.json
MAX_LAYERS = 1000
# Of the files that go with a version's weights. No such name leads out of a folder, or stands for weights.
FILE_NAME = r"^(?!.*\.index\.json\Z)[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}\.(json|txt|model|jinja|tiktoken|py)\Z"
MOST_FILES = 64


def locate_settings(config: dict[str, Any]) -> tuple[str, Any]:
    """The key and the value of the quantization settings, from wherever vLLM looks for them."""
    text = config.get("text_config")
    places = {
        "quantization_config": config.get("quantization_config"),
        "text_config.quantization_config": text.get("quantization_config") if isinstance(text, dict) else None,
        "compression_config": config.get("compression_config"),
    }
    return next(((key, value) for key, value in places.items() if value), ("quantization_config", None))


def language_part(config: dict[str, Any]) -> dict[str, Any]:
    """The part of a config that describes the language model, which a multimodal model nests."""
    for key in ("thinker_config", "text_config", "llm_config", "language_config"):
        if isinstance(config.get(key), dict):
            config = config[key]
    return config


def stated_count(config: dict[str, Any], key: str) -> int:
    """A size of the language model. One that is absent, null or not a positive integer reads as 0."""
    value = language_part(config).get(key)
    return value if type(value) is int and value > 0 else 0


def stated_depth(config: dict[str, Any]) -> int:
    return min(stated_count(config, "num_hidden_layers"), MAX_LAYERS)


def stated_rounding(config: dict[str, Any]) -> Rounding:
    """The dtype that the model is served in, unless the engine is told otherwise."""
    stated = (part.get(key) for part in (config, language_part(config)) for key in ("dtype", "torch_dtype"))
    return "float16" if next(filter(None, stated), None) in ("float16", "half") else "bfloat16"
