"""Exact, in-place weight sync from a trainer to live FP8 vLLM servers."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ckptsync.engines.attach import attach
    from ckptsync.engines.vllm.settings import vllm_args
    from ckptsync.errors import SyncError
    from ckptsync.formats.dispatch import quantize
    from ckptsync.match.handle import Match
    from ckptsync.publish.publisher import Publisher
    from ckptsync.publish.update import Report
    from ckptsync.replica.replica import Replica
    from ckptsync.source.calibration import calibrate_kv
    from ckptsync.source.shard import Shard

__all__ = [
    "Match",
    "Publisher",
    "Replica",
    "Report",
    "Shard",
    "SyncError",
    "attach",
    "calibrate_kv",
    "quantize",
    "vllm_args",
]

# Every vLLM process imports this package for its plugins, so each name is loaded only when it is first used.
_HOMES = {
    "Match": "match.handle",
    "Publisher": "publish.publisher",
    "Replica": "replica.replica",
    "Report": "publish.update",
    "Shard": "source.shard",
    "SyncError": "errors",
    "attach": "engines.attach",
    "calibrate_kv": "source.calibration",
    "quantize": "formats.dispatch",
    "vllm_args": "engines.vllm.settings",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ckptsync' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f"ckptsync.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
