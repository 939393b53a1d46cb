"""What a publisher and the replicas in its own process know of each other."""

import abc
import os
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from ckptsync.transport.endpoint import Endpoint
from ckptsync.transport.messages import Label
from ckptsync.transport.siblings import leads_to

# Each replica, with what it dials, and whether the calling thread runs its engine.
attached: dict[Any, tuple[Endpoint, Callable[[], bool]]] = {}
os.register_at_fork(after_in_child=attached.clear)


def caller_runs_a_replica(address: str) -> bool:
    """Whether a replica of `address` can make no progress while the calling thread blocks."""
    return any(needs_this_thread() and leads_to(to, address) for to, needs_this_thread in list(attached.values()))


class Guest(Protocol):
    """One rank of a colocated replica. Its engine changes only when the publisher has it carry out an errand."""

    @property
    def name(self) -> str: ...

    @property
    def errand(self) -> bytes | None:
        """What the replica is waiting to do, such as a commit. Only the engine's first rank ever has one."""

    @property
    def loss(self) -> str | None:
        """Why the engine's ranks can never vote again."""

    def carry_out(self, errand: bytes) -> None:
        """Does it, together with the engine's other ranks."""

    def why_not_serving(self, version: Label) -> str | None: ...

    def close(self) -> None: ...


G = TypeVar("G", bound=Guest)


class Host(abc.ABC):
    """A publisher, as `attach` sees it."""

    @property
    @abc.abstractmethod
    def endpoint(self) -> Endpoint:
        """What a replica in this process dials."""

    @abc.abstractmethod
    def admit(self, ranks: list[int], sleeps: bool, make: Callable[[bool, Callable[[], None]], G]) -> G:
        """Takes in an engine that runs on these ranks of the job, and returns once it is connected.

        `make` is told whether a version has been published, and what to call when the guest has a new errand.
        """
