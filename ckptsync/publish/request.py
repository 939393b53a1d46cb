"""What the user asks for in one call of `publish`."""

import logging
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, cast

import numpy as np

from ckptsync import limits
from ckptsync.errors import DeadlineError, InputError, shown
from ckptsync.transport.followers import caller_runs_a_replica
from ckptsync.transport.messages import Label, check_label

Encoding = Literal["auto", "delta", "fp8", "bf16"]

FOREVER_S = 1e9  # locks refuse a wait that is much longer
QUIET_S = 10.0  # of waiting for replicas, before the log says so

log = logging.getLogger("ckptsync")


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of one call."""

    version: Label | None
    partial: bool
    wait: bool
    timeout: float
    min_replicas: int | None
    encoding: Encoding
    started: float

    def __post_init__(self) -> None:
        """Checks the arguments, and replaces any subclasses by plain values."""
        object.__setattr__(self, "version", check_label(self.version))
        object.__setattr__(self, "partial", check_switch("partial", self.partial))
        object.__setattr__(self, "wait", check_switch("wait", self.wait))
        object.__setattr__(self, "timeout", check_timeout(self.timeout))
        object.__setattr__(self, "min_replicas", None if self.min_replicas is None else check_count(self.min_replicas))

    @property
    def shared(self) -> str:
        """What must be the same on every rank."""
        return f"version={self.version!r}, partial={self.partial}, encoding={self.encoding!r}"

    @property
    def least_replicas(self) -> int:
        """How many replicas to wait for at the start. By default one, since replicas decide the format."""
        return 1 if self.min_replicas is None else self.min_replicas


def check_switch(name: str, value: object) -> bool:
    if value is None or isinstance(value, numbers.Integral | np.bool_):
        return bool(value)
    raise InputError(f"{name} must be True or False, not {shown(value)}.")


def check_count(replicas: object) -> int:
    if not isinstance(replicas, numbers.Integral) or not 0 <= int(replicas) <= limits.REPLICAS.most:
        raise InputError(
            f"The number of replicas must be a whole number up to {limits.REPLICAS.most:,}, not {shown(replicas)}."
        )
    return int(replicas)


def check_timeout(timeout: object) -> float:
    if not isinstance(timeout, numbers.Real) or not cast(float, timeout) >= 0:
        raise InputError(f"timeout must be a number of seconds, not {shown(timeout)}.")
    return float(min(cast(float, timeout), FOREVER_S))


def refuse_deadlock(address: str) -> None:
    if caller_runs_a_replica(address):
        raise InputError(
            "This thread runs an attached engine (its event loop, or a forward pass), so it cannot wait for a "
            "sync. In a coroutine, use `await asyncio.to_thread(publisher.publish, model)`."
        )


def say_waiting(count: int, replicas: int, address: str, timeout: float) -> None:
    """Tells why the trainer stands still. It is a warning, since Python shows nothing less by default."""
    text = "ckptsync waits up to %g s for replicas that follow %s. So far %d of %d have connected."
    log.warning(text, timeout, address, count, replicas)


def too_few(count: int, replicas: int, address: str, timeout: float, hints: Iterable[str] = ()) -> DeadlineError:
    cure = " ".join(hints) or "Check that they run, and that they dial this address with the same token."
    return DeadlineError(f"{count} of {replicas} replica(s) connected to {address} in {timeout:g} s. {cure}")
