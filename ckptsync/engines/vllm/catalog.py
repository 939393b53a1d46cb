"""The names and shapes of the served model's checkpoint, which are the language of every sync."""

import copy
from pathlib import Path
from typing import Any

import torch

from ckptsync.checkpoint.config import MODELOPT_CONFIG
from ckptsync.checkpoint.files import INDEX, weight_files
from ckptsync.errors import InputError, describe


def model_folder(model: str, revision: str | None, download_dir: str | None, weights: bool) -> Path:
    """`model` is a folder or a Hugging Face Hub id."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    patterns = ["config.json", MODELOPT_CONFIG, *([INDEX, "model*.safetensors"] if weights else [])]
    try:
        return Path(snapshot_download(model, revision=revision, cache_dir=download_dir, allow_patterns=patterns))
    except Exception as error:
        raise InputError(f"{model} is not a folder, and the Hub does not give it: {describe(error)}") from error


def engine_files(model_config: Any, load_config: Any, dummy: bool) -> list[Path]:
    folder = model_folder(model_config.model, model_config.revision, load_config.download_dir, weights=not dummy)
    return checkpoint_files(folder, dummy)


def checkpoint_files(folder: Path, dummy: bool) -> list[Path]:
    """A dummy start can do without them."""
    if not dummy:
        return weight_files(folder)
    try:
        files = weight_files(folder)
    except InputError:
        return []
    return files if all(file.exists() for file in files) else []


def read_config(model: str, revision: str | None, trust_remote_code: bool, overrides: dict[str, Any]) -> Any:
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
        f"from its config ({describe(error)}). Serve a folder that holds the checkpoint."
    )


def headers_from_config(config: Any, trust_remote_code: bool) -> dict[str, torch.Tensor]:
    """What `save_pretrained` would write for a transformers config, on the meta device."""
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    try:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
        untied = {name: t for name, t in model.state_dict().items() if name not in model.all_tied_weights_keys}
        return revert_weight_conversion(model, untied)
    except Exception as error:
        raise _no_names(error) from error
