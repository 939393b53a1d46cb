"""TRL's asynchronous GRPO trainer, which has no `VLLMGeneration`: a child process asks a server for its rollouts."""

import functools
from typing import Any

import trl

from ckptsync.errors import UnsupportedError
from ckptsync.integrations.trl.async_rollouts import make_checking_loop
from ckptsync.integrations.trl.client import Client
from ckptsync.integrations.trl.publishing import Publishing, new_tag
from ckptsync.publish.publisher import Publisher
from ckptsync.publish.update import Report


class AsyncGRPOTrainer(trl.AsyncGRPOTrainer):
    """TRL's, with `publisher`, `store` and `match` as `Synced` takes them.

    A version's label is TRL's `model_version`, and a tag that is the same for the whole run.
    """

    def __init__(
        self,
        *args: Any,
        publisher: str | Publisher | None = None,
        store: str | None = None,
        match: bool = False,
        **kwargs: Any,
    ) -> None:
        self._publishing, self._tag = Publishing(self, publisher, store, match), new_tag()
        self._publishing.send_to_server()
        super().__init__(*args, **kwargs)
        self._publishing.check_readable(self.model)
        self.weight_transfer = None
        if self.accelerator.is_main_process:
            self.vllm_client = _Client(self.args.vllm_server_base_url, self.args.vllm_server_timeout, self._publishing)

    @property
    def last_sync(self) -> Report | None:
        """What the latest sync did and cost."""
        return self._publishing.report

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._publishing.opened():
            output = super().train(*args, **kwargs)
            with self._publishing.finishing():
                if self._publishing.step != self.state.global_step:  # the run ended between two syncs
                    self._sync_weight()
        return output

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        logs.update(self._publishing.take_metrics())
        super().log(logs, *args, **kwargs)

    def _init_lora_sync(self, model: Any) -> bool:
        """Turns off TRL's own way to send an adapter. `publish` sends it alone or merged, as the server wants it."""
        return False

    def _sync_weight(self) -> None:
        """Rollouts count as of the new version only once it is served, so TRL never takes one for newer than it is."""
        is_first = self._publishing.report is None
        self._publishing.publish(self.model_version + 1, self._tag)
        self.model_version += 1
        if not self.accelerator.is_main_process:
            return
        worker = self.rollout_worker
        worker.update_model_version(self.model_version)
        if is_first:  # TRL starts the worker next
            self._check_sampling()
            worker._loop_cls = functools.partial(
                make_checking_loop, worker._loop_cls, self._tag, self._publishing.address
            )

    def _check_sampling(self) -> None:
        """Refuses what TRL's worker would, which reads the server's settings from a dev-mode route."""
        filtered = self.args.top_p < 1 or self.args.top_k > 0
        if (filtered or self.args.temperature != 1) and not self.vllm_client.processes_logprobs():
            raise UnsupportedError(
                "The server's logprobs ignore temperature, top_k and top_p, which would bias the importance ratios. "
                "Start it with --logprobs-mode processed_logprobs."
            )
        if filtered and not self.vllm_client.returns_masks():
            raise UnsupportedError(
                "top_k and top_p need sampling masks, and the server returns none. "
                "Start it with --return-sampling-mask --enable-scale-out."
            )


class _Client(Client):
    """With the two calls that the trainer makes of TRL's `AsyncVLLMClient` apart from its syncs."""

    def wait_for_server_ready(self) -> None:
        self.check_server(self._patience_s)

    def get_max_model_len(self) -> int:
        return int(self._get(f"{self.base_url}/v1/models")["data"][0]["max_model_len"])
