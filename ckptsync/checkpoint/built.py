"""The tensors that transformers would save for a config, where there are no files to tell."""

import copy
from typing import Any

import torch

from ckptsync.checkpoint.names import nested_towers
from ckptsync.errors import InputError, describe


def transformers_config(model: str, revision: str | None, trust_remote_code: bool, overrides: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(model, revision=revision, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise _no_names(error) from error
    config.update(overrides)
    return config


def _no_names(error: Exception) -> InputError:
    return InputError(
        "There are no safetensors files to take tensor names from, and transformers cannot build the model "
        f"from its config ({describe(error)}). Give a folder that holds the checkpoint."
    )


def headers_from_config(config: Any, trust_remote_code: bool) -> dict[str, torch.Tensor]:
    """The tensors that `save_pretrained` would write for a transformers config, on the meta device."""
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    try:
        # Of a multimodal model, the class for causal models may build only the language part.
        is_remote = trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", ())
        is_multimodal = not is_remote and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        kind = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
        with torch.device("meta"):
            model = kind.from_config(config, trust_remote_code=trust_remote_code)
        untied = {name: t for name, t in model.state_dict().items() if name not in model.all_tied_weights_keys}
        wide = model._keep_in_fp32_modules_strict or ()
        untied |= {name: tensor.float() for name, tensor in untied.items() if any(part in name for part in wide)}
        saved = revert_weight_conversion(model, untied)
    except Exception as error:
        raise _no_names(error) from error
    nested = nested_towers(saved, config.to_dict())
    return {nested.get(name, name): header for name, header in saved.items()}
