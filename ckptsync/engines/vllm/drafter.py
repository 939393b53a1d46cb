"""Speculative decoding's drafter, which syncs do not update.

The target verifies each drafted token, so an old drafter costs speed and never changes what is sampled. An embedding
or output head that it shares with the target is the target's own module, and follows every sync.
"""

import copy
from collections.abc import Iterable
from typing import Any

from torch import nn

from ckptsync.errors import UnsupportedError
from ckptsync.formats.scheme import SCALE_SUFFIX

WEIGHTLESS = ("ngram", "ngram_gpu", "suffix")
EXACT_VERIFICATION = ("standard", "block")


def has_drafter(config: Any) -> bool:
    return config.speculative_config is not None and config.speculative_config.method not in WEIGHTLESS


def is_drafter(config: Any, model_config: Any) -> bool:
    """Whether `model_config` is the drafter's. `config` may be vLLM's copy, with the drafter as its model."""
    return has_drafter(config) and model_config is not config.speculative_config.target_model_config


def stale_parts(config: Any) -> tuple[str, ...]:
    if not has_drafter(config):
        return ()
    method = config.speculative_config.method
    return ("the draft model" if method == "draft_model" else f"the {method} drafter",)


def check_drafter(config: Any) -> None:
    if not has_drafter(config):
        return
    spec, [name] = config.speculative_config, stale_parts(config)
    if spec.rejection_sample_method not in EXACT_VERIFICATION:
        raise UnsupportedError(
            f"With rejection_sample_method {spec.rejection_sample_method!r}, the output depends on {name}, which "
            "syncs leave at its start-up weights. Use 'standard' or 'block'."
        )
    if (spec.draft_load_config or config.load_config).load_format == "dummy":
        raise UnsupportedError(
            f"--load-format dummy would leave {name} on random weights for good, because syncs do not update it. "
            """Add "draft_load_config": {"load_format": "auto"} to --speculative-config."""
        )


def _has_scales(tensors: Iterable[tuple[str, Any]]) -> bool:
    return any(name.endswith((SCALE_SUFFIX, "weight_scale")) for name, _ in tensors)


def load_drafter(model: nn.Module, model_config: Any, load_config: Any) -> None:
    """Loads a drafter with vLLM's default loader, since it inherits our load format but has no receiver."""
    from vllm.model_executor.model_loader import DefaultModelLoader

    load_config = copy.copy(load_config)
    load_config.load_format = "auto"
    loader = DefaultModelLoader(load_config)
    if _has_scales(model.named_parameters()) and not _has_scales(loader.get_all_weights(model_config, model)):
        raise UnsupportedError(
            f"vLLM builds the drafter quantized, like the target, but {model_config.model} is not quantized, so the "
            "drafter would have no scales. Serve the output of `ckptsync quantize`."
        )
    loader.load_weights(model, model_config)
