"""A replica that is only a mirror, for a framework that loads the weights into its engine by itself."""

import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ckptsync.errors import ReplicaError
from ckptsync.quant.scheme import SCALE_SUFFIX
from ckptsync.receive.mirror import Mirror
from ckptsync.receive.receiver import Plan, Receiver, Step, Vote
from ckptsync.receive.replica import Replica
from ckptsync.transport import Endpoint
from ckptsync.wire.messages import Version
from ckptsync.wire.slices import Needs, Slice, dtype_name, whole

POLL_S = 0.2


class Spec(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> "Spec":
        return cls(name, tuple(tensor.shape), dtype_name(tensor.dtype))

    @property
    def published(self) -> str:
        """Its name in a source. Scales are plain tensors here, which the publisher must not pair with a weight."""
        return f"{self.name}_" if self.name.endswith(SCALE_SUFFIX) else self.name


class _NoModel:
    """Leaves a commit nothing to write."""

    forward_rebinds = False
    stale: tuple[str, ...] = ()

    def __init__(self, mirror: Mirror) -> None:
        self.model, self.mirror = nn.Module(), mirror

    def review(self) -> bool:
        return False

    def reload(self) -> None:
        pass

    settle = expect_patches = reload

    def audit(self) -> list[str]:
        return []

    def plan(self) -> Plan:
        return Plan(self.reload, self.settle)


class _NoEngine:
    """Leaves a commit nothing to pause."""

    def __init__(self, receiver: Receiver) -> None:
        self._receiver, self.committed = receiver, threading.Event()

    def step(self, step: Step, *args: Any) -> list[Vote]:
        return [self._receiver.step(step, *args)]

    def pause(self, recompute: bool, check: Callable[[], None]) -> float:
        return 0.0

    def resume(self, version: Version | None) -> None:
        self.committed.set()

    def halt(self) -> None:
        pass

    release = halt

    def needs_this_thread(self) -> bool:
        return False


class HostCopy:
    """It is connected only during `fetch`, so no update can reach the tensors while they are being read."""

    def __init__(self, layout: list[Spec]) -> None:
        self._layout = layout
        # As buffers, they take no copy on the trainer's GPU, and may hold infinities.
        slices = [
            Slice(spec.published, spec.shape, whole(spec.shape), spec.dtype, role="buffer")
            for spec in layout
            if all(spec.shape)
        ]
        empty = [spec.published for spec in layout if not all(spec.shape)]
        self._mirror = Mirror(Needs(tuple(slices), ignored=tuple(empty)))
        self._engine = _NoEngine(Receiver(_NoModel(self._mirror)))
        self._turn = threading.Lock()
        self._version: Version | None = None

    def fetch(self, endpoint: Endpoint, version: Version, check: Callable[[], None]) -> None:
        """Returns once it holds `version`. `check` is called meanwhile, and raises to give up."""
        with self._turn:
            self._version, committed = None, self._engine.committed
            with Replica(self._engine, endpoint) as replica:
                while replica.version != version:
                    check()
                    committed.wait(POLL_S)
                    committed.clear()
            self._version = replica.version

    def read(self, version: Version, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
        """Copies, which the reader may keep or change."""
        numbers = {piece.name: number for number, piece in enumerate(self._mirror.needs.slices)}
        for spec in self._layout:
            if self._version == version:
                tensor = torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device=device)
                if (number := numbers.get(spec.published)) is not None:
                    tensor.copy_(self._mirror.needs.slices[number].values(self._mirror.bytes_of(number)))
            if self._version != version:  # after copying, since a fetch on another thread may have begun meanwhile
                raise ReplicaError(f"A later update began before version {version!r} had been read. Update again.")
            yield spec.name, tensor
