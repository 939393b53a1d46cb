"""The config that a worker holds sources to."""

import logging
from typing import Any

from vllm.transformers_utils.config import get_config

from ckptsync.errors import describe
from ckptsync.source.configs import accepting, settings_of
from ckptsync.weights.layout import Accepted

log = logging.getLogger("ckptsync")


def served_config(model_config: Any) -> Accepted:
    """The settings that a source may have: the config file's, and the engine's where the user has overridden some.

    The file is read anew, since vLLM and its models rewrite `hf_config` in their own terms.
    """
    live, overrides = settings_of(model_config.hf_config), model_config.hf_overrides
    try:
        stated = get_config(
            model_config.hf_config_path or model_config.model,
            model_config.trust_remote_code,
            getattr(model_config, "_hf_config_revision", None) or model_config.revision,
            model_config.code_revision,
            model_config.config_format,
            token=model_config.hf_token,
        )
    except Exception as error:  # it may make sense only with its overrides
        log.info("Sources are compared with the engine's own config, not with the file: %s", describe(error))
        return accepting(live)
    if callable(overrides) or set(overrides or ()) - {"quantization_config"}:
        return accepting(live, settings_of(stated))
    return accepting(settings_of(stated))
