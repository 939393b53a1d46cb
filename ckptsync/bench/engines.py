"""The trainer's handles on the engines in `host.py`."""

from pathlib import Path
from typing import Any

import torch

from ckptsync.bench.model import POSITIONS, VOCABULARY
from ckptsync.child import Child, local_environment

ARGS = dict(
    skip_tokenizer_init=True,
    max_model_len=POSITIONS,
    max_num_seqs=8,
    max_logprobs=VOCABULARY,
    gpu_memory_utilization=0.25,  # three engines share a device
    use_tqdm_on_load=False,
    disable_log_stats=True,
)


def vllm_environment() -> dict[str, str]:
    defaults = {
        "OMP_NUM_THREADS": str(torch.get_num_threads()),  # or sparse_disk patches on one thread
        "VLLM_LOGGING_LEVEL": "WARNING",
    }
    return defaults | local_environment() | {"VLLM_RELOAD_MODE": "direct"}


def start_host(scratch: Path) -> Child:
    variables = vllm_environment() | {"VLLM_RPC_BASE_PATH": str(scratch)}
    return Child(["-m", "ckptsync.bench.host"], scratch / "engines.log", variables)


class EngineHandle:
    """Starts an engine in the host, and calls it. It `follows` a publisher's address, or else is stock vLLM."""

    def __init__(self, host: Child, name: str, args: dict[str, Any], follows: str | None = None) -> None:
        self._host, self._name = host, name
        self.call("start", ARGS | args, follows)
        self.held = 0  # which of the two versions it serves
        self.label = 0

    @property
    def pids(self) -> list[int]:
        return self.call("pids")

    def call(self, method: str, *args: Any) -> Any:
        return self._host.call(method, self._name, *args)
