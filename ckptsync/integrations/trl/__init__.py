"""TRL's trainers, with rollouts from a vLLM that ckptsync syncs.

TRL has no hook for another way to sync, so this replaces private parts of it. `release.py` lists them.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ckptsync.integrations.trl import release

if TYPE_CHECKING:
    from ckptsync.integrations.trl.async_trainer import AsyncGRPOTrainer
    from ckptsync.integrations.trl.trainers import DistillationTrainer, GRPOTrainer, RLOOTrainer, Synced

__all__ = ["AsyncGRPOTrainer", "DistillationTrainer", "GRPOTrainer", "RLOOTrainer", "Synced"]


def __getattr__(name: str) -> Any:
    """Checks TRL before the imports that another release might break, and only in the parts that this name needs."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    is_async = name == "AsyncGRPOTrainer"
    release.check(release.CLIENT | (release.ASYNC if is_async else release.GENERATION))
    home = importlib.import_module(f"{__name__}.{'async_trainer' if is_async else 'trainers'}")
    globals()[name] = value = getattr(home, name)
    return value
