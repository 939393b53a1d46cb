"""TRL's server mode: the rollouts come from `ckptsync serve`."""

import logging
from typing import Any

from ckptsync.errors import UnsupportedError
from ckptsync.integrations.trl.client import Client
from ckptsync.integrations.trl.publishing import Publishing, new_tag

log = logging.getLogger("ckptsync")


class ServerMode:
    """Connects a `VLLMGeneration` to the server, and syncs for it."""

    def __init__(self, trainer: Any, generation: Any, publishing: Publishing) -> None:
        self._trainer, self._generation, self._publishing = trainer, generation, publishing
        self._is_checked = False
        publishing.send_to_server()
        if generation.accelerator.is_main_process:
            url = generation.server_base_url or f"http://{generation.server_host}:{generation.server_port}"
            generation.vllm_client = Client(url, generation.server_timeout, publishing)
        generation.accelerator.wait_for_everyone()

    def sync_weights(self) -> None:
        self._publishing.publish(self._trainer.state.global_step, new_tag())
        corrects = getattr(self._trainer.args, "vllm_importance_sampling_correction", False)
        if corrects and self._generation.accelerator.is_main_process and not self._is_checked:
            self.check_sampling()
            self._is_checked = True

    def check_sampling(self) -> None:
        """Whether the server returns what importance sampling needs.

        TRL reads that from a dev-mode route. This finds it by sampling, which takes a server with weights.
        """
        generation, client = self._generation, self._generation.vllm_client
        grammar = (
            generation.structured_outputs_regex is not None or "structured_outputs" in generation.generation_kwargs
        )
        filtered = generation.top_p < 1 or generation.top_k > 0 or generation.min_p
        reshaped = grammar or filtered or generation.temperature != 1 or generation.repetition_penalty != 1
        off = "or set vllm_importance_sampling_correction=False."
        if not client.processes_logprobs() and (reshaped or self._trainer.args.generation_kwargs):
            log.warning(
                "The server's logprobs ignore the sampling settings, which biases the importance sampling "
                f"correction. Start it with --logprobs-mode processed_logprobs, {off}"
            )
        if generation.return_sampling_mask and not client.returns_masks():
            cure = f"Start it with --return-sampling-mask --enable-scale-out, {off}"
            if grammar:
                raise UnsupportedError(f"Structured outputs need sampling masks, and the server returns none. {cure}")
            log.warning(f"The server returns no sampling masks, so top_k, top_p and min_p bias the correction. {cure}")
            generation.return_sampling_mask = False

    def prepare_rollouts(self) -> None:
        if self._publishing.step is None:
            self.sync_weights()
