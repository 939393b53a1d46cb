"""Which releases of TRL ckptsync runs on: the tested ones, and any other in which the parts below are unchanged.

To add a release, put its `fingerprints(CLIENT | GENERATION | ASYNC)` into `tested.json`, and run the tests on it.
"""

import ast
import importlib.metadata
import importlib.util
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from ckptsync.errors import UnsupportedError
from ckptsync.integrations.trl.fingerprint import fingerprint

Parts = Mapping[str, Sequence[str]]  # by file of TRL's: the functions that ckptsync replaces or relies on

CLIENT = {
    "generation/vllm_client.py": (
        "VLLMClient.__init__",
        "VLLMClient.check_server",
        "VLLMClient.get_server_info",
        "VLLMClient._post",
        "VLLMClient.generate",
        "VLLMClient._generate_from_token_ids",
        "VLLMClient.chat",
    )
}
GENERATION = {
    "generation/vllm_generation.py": (
        "VLLMGeneration.__init__",
        "VLLMGeneration._init_vllm",
        "VLLMGeneration.sync_weights",
        "VLLMGeneration.generate",
        "VLLMGeneration.sleep",
    )
}
ASYNC = {
    "trainer/async_grpo_trainer.py": (
        "AsyncGRPOTrainer._init_lora_sync",
        "AsyncGRPOTrainer._sync_weight",
        "_TrainBeginCallback.on_train_begin",
        "AsyncRolloutWorker.__init__",
        "AsyncRolloutLoop._check_sampling_replay",
        "AsyncRolloutLoop._post",
        "AsyncRolloutLoop.generate_one_turn",
        "_child_main",
    )
}

TESTED: dict[str, dict[str, str | None]] = json.loads(Path(__file__).with_name("tested.json").read_text())


def check(parts: Parts) -> None:
    cure = f"Run: pip install 'trl=={list(TESTED)[-1]}'"
    try:
        version = importlib.metadata.version("trl")
    except importlib.metadata.PackageNotFoundError:
        raise UnsupportedError(f"TRL is not installed. {cure}") from None
    if version in TESTED:
        return
    found = fingerprints(parts)
    changes = {tested: [name for name in found if found[name] != known[name]] for tested, known in TESTED.items()}
    nearest = min(changes, key=lambda tested: len(changes[tested]))
    if changes[nearest]:
        names = ", ".join(name if found[name] else f"{name} (missing)" for name in changes[nearest])
        raise UnsupportedError(
            f"TRL {version} differs from the tested TRL {nearest} in what ckptsync replaces or relies on: {names}. "
            f"Rollouts might come from the wrong weights. Use a later ckptsync, or a tested TRL. {cure}"
        )


def fingerprints(parts: Parts) -> dict[str, str | None]:
    """Of the installed TRL, which is read and not imported."""
    spec = importlib.util.find_spec("trl")
    assert spec
    assert spec.origin
    found: dict[str, str | None] = {}
    for file, names in parts.items():
        path = Path(spec.origin).parent / file
        module = ast.parse(path.read_bytes() if path.exists() else "")
        found |= {name: fingerprint(module, name) for name in names}
    return found
