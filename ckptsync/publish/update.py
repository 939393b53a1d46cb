"""One call of `publish`, from its terms to its report."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptsync.errors import DeadlineError, ReplicaError, StoreError, SyncError, describe
from ckptsync.handoff import Promise
from ckptsync.publish.omissions import Omissions
from ckptsync.publish.request import Request
from ckptsync.source.catalog import Catalog, Crew
from ckptsync.transport.messages import Label, Traffic
from ckptsync.weights.layout import Layout


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a sync did and what it cost."""

    version: Label
    encoding: str  # "bf16", "fp8" or "delta": the one that carried most of the changed weights
    wire_bytes: int  # sent to all replicas together
    stall_s: float  # how long `publish` held the trainer
    pause_s: float  # the longest that a replica stood still
    total_s: float  # from the call until the replicas served
    replicas: int  # how many serve it
    stale: tuple[str, ...] = ()  # what replicas run that no sync reaches, such as a drafter
    write_s: float = 0.0  # the longest that a worker spent on writing, within the pause
    commit: str = "patch"  # or "reload", if any worker wrote all of its weights
    commit_reason: str | None = None  # why it reloaded
    stragglers: dict[str, str] = field(default_factory=dict, hash=False)  # who may serve an older version, and why


class Terms(NamedTuple):
    """What the lead decides for every rank."""

    serial: int  # counts the publisher's versions, whatever their labels
    version: Label
    previous: int | None  # the serial of the version that this one builds on
    in_use: set[int]  # those that workers may yet fetch
    crews: list[Crew]
    unfit: dict[bytes, str]  # by layout: why the base of this partial update did not fit it
    unsent: str  # the state that a refusal leaves
    stamp: int  # orders the versions of all publishers
    stored: bytes | None  # the key of the store's layout


@dataclass(eq=False, kw_only=True)
class Update:
    """A version on its way to the replicas. It counts their outcomes until there is a verdict, on the loop's clock."""

    request: Request
    terms: Terms
    catalog: Catalog
    omissions: Omissions
    future: Promise[Report] = field(default_factory=Promise)

    # The trainer's thread sets these before it submits the update,
    encoded: Promise[None] = field(default_factory=Promise)  # replicas may be fetching before that is done
    senders: tuple[str, ...] = ()  # the other ranks' addresses
    lost: Callable[[], str | None] = lambda: None  # why one of them can no longer send
    stall_s: float | None = None  # None where the trainer waits for the whole of it
    stored: Promise[Traffic] | None = None  # where the address is a store, which stands in for the replicas
    # and these before `encoded` is done.
    given: Collection[str] = ()  # the names in the source, on all ranks
    models: Collection[Catalog] = ()  # that it fits
    unfit: dict[bytes, str] = field(default_factory=dict)  # by layout: why its workers cannot take this version

    waiting: set[str] = field(default_factory=set)  # replicas that are expected and have no outcome yet
    served: set[str] = field(default_factory=set)
    failures: dict[str, str] = field(default_factory=dict)
    traffic: Traffic = field(default_factory=Traffic)
    pause_s: float = 0.0
    write_s: float = 0.0
    reloaded: str | None = None
    stale: set[str] = field(default_factory=set)

    @property
    def serial(self) -> int:
        return self.terms.serial

    @property
    def version(self) -> Label:
        return self.terms.version

    @property
    def stamp(self) -> int:
        return self.terms.stamp

    @property
    def deadline(self) -> float:
        return self.request.started + self.request.timeout

    def was_made_for(self, layouts: Collection[Layout]) -> bool:
        return all(layout.key in self.catalog.layouts for layout in layouts)

    def suits(self, layouts: Collection[Layout]) -> bool:
        """Whether the encoded version is of the model that these layouts have, however they divide it."""
        return self.was_made_for(layouts) or any(model.is_like(layouts) for model in self.models)

    def why_unfit(self, layouts: Collection[Layout]) -> str | None:
        return next((self.unfit[layout.key] for layout in layouts if layout.key in self.unfit), None)

    @property
    def is_encoded(self) -> bool:
        return self.encoded.done() and not self.encoded.exception()

    def expect(self, replica: str) -> None:
        if replica not in self.served and replica not in self.failures:
            self.waiting.add(replica)

    def record(self, replica: str, failure: str | None = None) -> None:
        if replica in self.waiting:
            self.waiting.remove(replica)
            if failure:
                self.failures[replica] = failure
            else:
                self.served.add(replica)

    def verdict(self, now: float, doing: dict[str, str]) -> Report | SyncError | None:
        """The report or the error, or None while neither is due. `doing` says of each replica why it is behind."""
        if not self.encoded.done():
            return None
        if failure := self.encoded.exception():
            return ReplicaError(f"Version {self.version!r} was not sent, because {failure}")
        if self.stored:
            return self._stored_verdict(self.stored, now)
        if self.request.min_replicas is None:
            if not self.waiting and not self.failures:
                return self._report(now, doing)
        elif len(self.served) >= self.request.min_replicas:
            return self._report(now, doing)

        lines = [f"Replica {name}: {reason}" for name, reason in self.failures.items()]
        others = f" {len(self.served)} other replica(s) serve it." if self.served else ""
        if self.failures and not self.waiting:
            causes = "\n".join(lines)
            return ReplicaError(f"Version {self.version!r} failed. {causes}{others}")
        lost = self.lost()
        if not lost and now < self.deadline:
            return None
        causes = "\n".join(lines + [f"Replica {name} {doing[name]}" for name in sorted(self.waiting)])
        if lost:
            return ReplicaError(f"Version {self.version!r} failed. {lost} {causes}{others}")
        causes = causes or f"Fewer than {self.request.min_replicas} replica(s) are left."
        return DeadlineError(
            f"Version {self.version!r} timed out after {self.request.timeout:g} s. {causes}{others} "
            "Check the replicas' logs, raise timeout, or pass min_replicas to go on without the slow ones."
        )

    def _stored_verdict(self, stored: Promise[Traffic], now: float) -> Report | SyncError | None:
        if not stored.done():
            late = (
                f"Version {self.version!r} was not stored within {self.request.timeout:g} s. It may yet appear, but no "
                "partial update will build on it. Check the store, or raise timeout."
            )
            return DeadlineError(late) if now >= self.deadline else None
        if failure := stored.exception():
            return StoreError(f"Version {self.version!r} was not stored. {describe(failure)}")
        self.traffic = stored.result()
        return self._report(now, {})

    def _report(self, now: float, doing: dict[str, str]) -> Report:
        encoding: str = self.request.encoding
        if encoding in ("auto", "delta"):
            encoding = "delta" if self.traffic.patched >= self.traffic.whole else "fp8"
        total_s = now - self.request.started
        return Report(
            version=self.version,
            encoding=encoding,
            wire_bytes=self.traffic.wire_bytes,
            stall_s=total_s if self.stall_s is None else self.stall_s,
            pause_s=self.pause_s,
            total_s=total_s,
            replicas=len(self.served),
            stale=tuple(sorted(self.stale)),
            write_s=self.write_s,
            commit="reload" if self.reloaded else "patch",
            commit_reason=self.reloaded,
            stragglers={name: f"It {doing[name]}" for name in sorted(doing.keys() - self.served)} | self.failures,
        )
