"""One call of `publish`: what the user asks for, and what the lead makes of that."""

import numbers
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from ckptsync.errors import DeadlineError, InputError
from ckptsync.publish.catalog import Catalog
from ckptsync.publish.snapshot import Snapshot
from ckptsync.publish.sources.calibration import Readings
from ckptsync.publish.transfer import Encoding
from ckptsync.publish.update import Report
from ckptsync.receive.replica import caller_runs_a_replica
from ckptsync.wire import limits
from ckptsync.wire.messages import Version


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of one call."""

    version: Version | None
    partial: bool
    wait: bool
    timeout: float
    min_replicas: int | None
    encoding: Encoding
    started: float

    def __post_init__(self) -> None:
        check_waiting(1 if self.min_replicas is None else self.min_replicas, self.timeout)
        object.__setattr__(self, "version", _check_label(self.version))


class Terms(NamedTuple):
    """What the lead decides for every rank."""

    serial: int
    version: Version
    previous: int | None  # the serial of the version that this one builds on
    in_use: set[int]
    unsent: str  # the state that a refusal leaves


class Call(NamedTuple):
    """A call of `publish` whose terms are settled."""

    terms: Terms
    catalog: Catalog
    previous: Snapshot | None
    submit: Callable[[Snapshot, tuple[str, ...]], Future[Report]]  # takes `senders`
    senders: tuple[str, ...] = ()  # the other ranks' addresses
    kv_readings: tuple[Readings, ...] = ()  # of every rank that publishes


def _check_label(version: object) -> Version | None:
    most = limits.LABEL.most
    if isinstance(version, numbers.Integral) and abs(int(version)) < 1 << 63:
        return int(version)
    if version is None or (isinstance(version, str) and 0 < len(version) <= most and version.isprintable()):
        return version
    raise InputError(f"version must be an integer, or up to {most} printable characters, not {version!r:.80}.")


def check_waiting(replicas: int, timeout: float) -> None:
    if not isinstance(replicas, numbers.Integral) or replicas < 0:
        raise InputError(f"The number of replicas must be a whole number, not {replicas!r}.")
    if not isinstance(timeout, numbers.Real) or not timeout >= 0:
        raise InputError(f"timeout must be a number of seconds, not {timeout!r}.")


def refuse_deadlock(address: str) -> None:
    if caller_runs_a_replica(address):
        raise InputError(
            "This thread runs an attached engine (its event loop, or a forward pass), so it cannot wait for a "
            "sync. In a coroutine, use `await asyncio.to_thread(publisher.publish, model)`."
        )


def too_few(count: int, replicas: int, address: str, timeout: float, hints: Iterable[str] = ()) -> DeadlineError:
    cure = " ".join(hints) or "Check that they run, and that they dial this address with the same token."
    return DeadlineError(f"{count} of {replicas} replica(s) connected to {address} in {timeout:g} s. {cure}")
