"""TRL's HTTP client, for a server that `ckptsync serve` has started."""

import contextlib
import logging
import os
import time
from typing import Any

import requests
from trl.generation.vllm_client import VLLMClient

from ckptsync.errors import DeadlineError, InputError, ReplicaError, printable
from ckptsync.integrations.trl.publishing import Publishing

RETRY_S = 1.0

log = logging.getLogger("ckptsync")


class Client(VLLMClient):
    """Uses no dev-mode route, and hands on only tokens that the latest version wrote."""

    def __init__(self, url: str, timeout: float, publishing: Publishing) -> None:
        self._publishing, self._patience_s = publishing, timeout
        super().__init__(base_url=url.rstrip("/"), connection_timeout=timeout)

    def check_server(self, total_timeout: float = 0.0, retry_interval: float = RETRY_S) -> None:
        """Waits for the server to listen. It fails /health, for which TRL waits, until it has found the publisher."""
        deadline = time.monotonic() + total_timeout
        self.session.get_adapter(self.base_url).max_retries.raise_on_status = False  # so that `_post` sees a 503
        self.session.headers.update(authorization())
        while True:
            with contextlib.suppress(requests.ConnectionError, requests.Timeout):
                # The session's own retries would overrun the deadline.
                status = requests.get(
                    f"{self.base_url}/v1/models", headers=self.session.headers, timeout=10
                ).status_code
                if status == 200:
                    return
                if status == 401:
                    raise InputError(f"The server at {self.base_url} wants its API key. Set VLLM_API_KEY to it.")
            if time.monotonic() >= deadline:
                raise DeadlineError(
                    f"No vLLM server answered at {self.base_url} in {total_timeout:g} s. Start `ckptsync serve`, "
                    "check vllm_server_base_url, or raise vllm_server_timeout."
                )
            time.sleep(retry_interval)

    def get_server_info(self) -> dict[str, Any]:
        """Puts off TRL's checks of these settings. `ServerMode.check_sampling` makes them after the first sync."""
        return {"model_config": {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}}

    def processes_logprobs(self) -> bool:
        """Whether its logprobs follow the sampling settings. If so, a token that is the only candidate is certain."""
        return bool(self.generate([[0]], top_k=1, max_tokens=1)["logprobs"][0][0][0] == 0)

    def returns_masks(self) -> bool:
        request = {"model": self.model, "token_ids": [0], "sampling_params": {"top_k": 1, "max_tokens": 1}}
        response = self.session.post(f"{self.base_url}/inference/v1/generate", json=request)
        return bool(response.ok and response.json()["choices"][0].get("sampling_mask"))

    def _post(self, url: str, json: dict[str, Any] | None = None) -> Any:
        """Every rollout passes here. A server that has just started, or just dialled, gets time to catch up."""
        if not url.endswith(("/completions", "/generate")) or json is None:
            return super()._post(url, json=json)
        if not (report := self._publishing.report):
            raise InputError("The server has none of this trainer's weights yet. Call vllm_generation.sync_weights().")
        if url.endswith("/completions"):  # the other route reports them unasked
            json = json | {"return_weight_versions": True}
        deadline = None
        while True:
            response = self.session.post(url, json=json)
            if response.status_code == 503:
                problem = "has no current weights to serve (HTTP 503)"
            elif response.status_code != 200:
                raise ReplicaError(f"{url} answered HTTP {response.status_code}: {printable(response.text[:1000])}")
            elif others := versions_of((answer := response.json())["choices"]) - {report.version}:
                problem = f"sampled from version {', '.join(sorted(map(repr, others)))}"
            else:
                return answer
            problem = f"The server at {self.base_url} {problem}, though the trainer published {report.version!r}."
            if deadline is None:
                deadline = time.monotonic() + self._patience_s
                log.warning(f"{problem} Asking again for up to {self._patience_s:g} s.")
            elif time.monotonic() >= deadline:
                raise wrong_server(problem, self._publishing.address)
            time.sleep(RETRY_S)


def versions_of(choices: list[dict[str, Any]]) -> set[str | None]:
    """The versions that wrote a response's tokens. None stands for tokens that came without one."""
    written = (choice for choice in choices if choice.get("token_ids") != [])
    return {span.get("version") for choice in written for span in choice.get("weight_versions") or [{}]}


def authorization() -> dict[str, str]:
    key = os.environ.get("VLLM_API_KEY", "").strip()
    return {"Authorization": f"Bearer {key}"} if key else {}


def wrong_server(problem: str, address: str) -> ReplicaError:
    return ReplicaError(
        f"{problem} No such rollout was used. Check that vllm_server_base_url names a server that was started with "
        f"--from {address}."
    )
