"""One worker's part of a sync: staging on its own thread, and the steps of a commit on the model's."""

import contextlib
import logging
import resource
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol, TypedDict

from torch import nn

from ckptsync.errors import DeadlineError, ReplicaError, SyncError, describe, listed, printable
from ckptsync.receive import pointers
from ckptsync.receive.connection import LEAD, Replies, converse
from ckptsync.receive.mirror import Mirror
from ckptsync.receive.staging import Staging
from ckptsync.transport import Endpoint
from ckptsync.transport.sealing import Recipient, Sealed
from ckptsync.transport.shared import Door, View
from ckptsync.transport.siblings import reachable
from ckptsync.wire.messages import (
    Abort,
    Begin,
    End,
    Failed,
    Frames,
    Gone,
    Message,
    Patch,
    Pieces,
    Ping,
    Refused,
    Share,
    Staged,
    Version,
    Welcome,
    WorkerHello,
)
from ckptsync.wire.parts import Parts

log = logging.getLogger("ckptsync")

COMMIT_S = 300.0  # for a commit to end, once the lead has moved on
SPARE_DESCRIPTORS = 256  # for all else in the worker's process
ASLEEP = "the engine was asleep"
USE_COPY = "Update tensors with copy_(), or start anew."

# Each is a method of `Receiver`, with a leading underscore.
Step = Literal["introduce", "connect", "disconnect", "prepare", "write", "undo", "accept", "verify", "sleep", "wake"]
CommitSetting = Literal["auto", "reload"]


class Vote(TypedDict):
    """A worker's answer to a step. It crosses vLLM's RPC, so it is a plain dict."""

    step: str
    error: str | None
    usable: bool  # the live model holds one whole, real version
    version: Version | None
    stamp: int
    writes: bool  # if no worker does, the commit only sets the label
    recompute: bool  # the update makes the cache of running requests unreadable
    stale: list[str]
    write_s: float
    held_s: float  # set by an engine that cannot serve during a step: how long this one held it
    reloaded: str | None  # why the commit is not a patch
    key: str  # to which the token is sealed for this worker


class Plan(NamedTuple):
    """How to commit what is staged."""

    write: Callable[[], None]  # under the pause
    settle: Callable[[], None]  # after it, once the model holds the new version for good
    reloaded: str | None = None  # why this is not a patch
    post_processes: bool = False  # a patch that reloads some layers


class LiveModel(Protocol):
    """The model in one worker."""

    model: nn.Module
    mirror: Mirror
    forward_rebinds: bool  # forward passes may replace tensors that are outside the state dict
    stale: tuple[str, ...]  # what the worker runs that no sync reaches

    def review(self) -> bool:
        """Refuses a staged mirror that cannot be committed. Returns whether it forces a recompute."""

    def reload(self) -> None:
        """Makes the model, in place, what a cold start from the mirror would be."""

    def settle(self) -> None:
        """After a reload, once the model holds the mirror's version for good. Notes what a patch can build on."""

    def audit(self) -> list[str]:
        """Names what is not as the mirror's version should be, and writes nothing."""

    def expect_patches(self) -> None:
        """On the model's thread, while the model holds the mirror's version."""

    def plan(self) -> Plan | str:
        """On the receiver's thread, while the model serves. A string says why it must be reloaded.

        If the mirror is untouched, a patch must mean that nothing has drifted: it is then not written at all.
        """


def _dialable(lead: Endpoint, addresses: tuple[str, ...]) -> frozenset[str]:
    if lead.address in (senders := frozenset(reachable(lead, addresses))):
        raise ReplicaError("The publisher names its own address as another rank's.")
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if senders and not lead.is_ray and allowed < (needed := 2 * len(senders) + SPARE_DESCRIPTORS):
        raise ReplicaError(
            f"Dialling {len(senders) + 1} trainer ranks is over this worker's limit of {allowed} open files. "
            f"Start the replica after `ulimit -n {needed}`."
        )
    return senders


class Receiver:
    def __init__(self, live: LiveModel, rank: int = 0) -> None:
        self._live, self._mirror, self._rank = live, live.mirror, rank
        self._replica, self._recipient = "", Recipient()
        self._usable = live.mirror.complete
        self._version: Version | None = None
        self._stamp = 0
        self._baseline: pointers.Survey | None = None
        self._watch: pointers.Watch | None = None
        self._may_patch = True
        self._settled = self._usable  # `live` knows the state that the last commit left
        self._asleep = False  # live memory must not be touched
        self._owed = False  # the live tensors get the mirror's version when they wake
        self._damage: str | None = None  # that a check has found since the last commit
        self._network: tuple[threading.Thread, threading.Event] | None = None

        self._endpoint: Endpoint | None = None
        self.senders: frozenset[str] = frozenset()
        self._shares: dict[str, Parts] = {}
        self._views: dict[str, View] = {}

        self._turn = threading.Condition()
        self._staging: Staging | None = None
        self._committing = self._recompute = False
        self._plan: Plan | None = None
        self._write_s, self._written = 0.0, False
        self._before_write: pointers.Survey | None = None

    def handle(self, sender: str, message: Message, payload: Frames) -> Replies:
        """Stages. The live model is not touched, and goes on serving."""
        if isinstance(message, Refused):
            log.error("The publisher does not admit worker %d. %s", self._rank, printable(message.reason))
        if isinstance(message, Welcome):
            self._views.pop(sender, None)
            if message.door and (view := View.open(Door(*message.door))):
                self._views[sender] = view
        with self._turn:
            if sender == LEAD and isinstance(message, Welcome | Begin):
                if not self._turn.wait_for(lambda: not self._committing, COMMIT_S):
                    raise DeadlineError(f"Worker {self._rank} has been in an earlier commit for {COMMIT_S:g} s.")
                return self._start_over() if isinstance(message, Welcome) else self._reset() + self._begin(message)
            if (staging := self._staging) is None or self._committing:
                return []
            if isinstance(message, Welcome) and sender in staging.pending:  # a rank is connected, or connected anew
                return self._start_over() if staging.pending[sender].chunks else staging.fetch(sender)
            if isinstance(message, Ping):
                staging.hear(sender)
            if getattr(message, "attempt", None) != staging.attempt:
                return []
            match message:
                case Abort() if sender == LEAD:
                    return self._reset()
                case Gone() | Failed() if sender in staging.pending:
                    if isinstance(message, Failed):
                        log.error("Worker %d did not get an update. %s", self._rank, printable(message.reason))
                    return [*self._reset(), (LEAD, message)]
                case Share() | Pieces() | Patch() | End() if sender in staging.pending:
                    return self._guarded(staging.attempt, partial(self._stage, staging, sender, message, payload))
            return []

    def _stage(self, staging: Staging, sender: str, message: Share | Pieces | Patch | End, payload: Frames) -> Replies:
        replies = staging.handle(sender, message, payload)
        if any(isinstance(reply, Staged) for _, reply in replies):
            plan = self._plan_patch()
            self._plan = self._reloading(plan) if isinstance(plan, str) else plan
        return replies

    def _reloading(self, reason: str) -> Plan:
        return Plan(self._live.reload, self._settle_reload, reason)

    def _plan_patch(self) -> Plan | str:
        if not self._may_patch and self._mirror.touched:
            return "the commit setting is 'reload'"
        if not self._usable:
            return "the replica held no valid weights"
        if self._asleep or self._owed:
            return ASLEEP
        if self._damage:
            return self._damage
        if not self._settled:
            return "the last commit left no checksums to build on"
        if not (self._watch and self._watch.holds()):
            return "a tensor has been replaced since the last commit"
        try:
            return self._live.plan()
        except Exception as error:  # it has not written anything, and a reload needs none of its work
            log.warning("Worker %d could not work out a patch", self._rank, exc_info=error)
            return f"working out the patch failed: {describe(error)}"

    def idle(self, now: float) -> Replies:
        with self._turn:
            staging = self._staging
            return self._guarded(staging.attempt, partial(staging.check_progress, now)) if staging else []

    def _begin(self, begin: Begin) -> Replies:
        def fetch() -> Replies:
            self.senders = _dialable(self._endpoint, begin.senders) if self._endpoint else frozenset(begin.senders)
            self._staging = staging = Staging(self._mirror, begin, self.senders, self._shares, self._views)
            return [reply for sender in staging.pending for reply in staging.fetch(sender)]

        return self._guarded(begin.attempt, fetch)

    def _guarded(self, attempt: int, work: Callable[[], Replies | None]) -> Replies:
        try:
            return work() or []
        except Exception as error:
            reason = self._explain(error)
            log.error("Worker %d refused an update, and keeps what it has. %s", self._rank, printable(reason))
            return [*self._reset(), (LEAD, Failed(attempt, reason))]

    def _start_over(self) -> Replies:
        """A hello makes the lead begin a new attempt."""
        replies = self._reset()
        return [*replies, (LEAD, WorkerHello(self._replica, self._rank, self._mirror.needs, self._mirror.scales()))]

    def _reset(self) -> Replies:
        """Returns what to tell the ranks that are still sending."""
        self._mirror.roll_back()
        staging, self._staging = self._staging, None
        self._committing, self._recompute, self._before_write = False, False, None
        self._plan, self._write_s, self._written = None, 0.0, False
        self._turn.notify_all()
        return staging.abort() if staging else []

    def _explain(self, error: Exception) -> str:
        if not isinstance(error, SyncError):
            log.error("Worker %d failed in a sync", self._rank, exc_info=error)
        return describe(error)

    def step(self, step: Step, *args: Any) -> Vote:
        """Never raises: once a rank raises in an RPC, vLLM gives every later call a stale reply."""
        failure = None
        try:
            getattr(self, f"_{step}")(*args)
        except Exception as error:
            failure = self._explain(error)
        plan = self._plan
        return Vote(
            step=step,
            error=failure,
            usable=self._usable,
            version=self._version,
            stamp=self._stamp,
            writes=bool(plan and (plan.reloaded or self._mirror.touched)),
            recompute=self._recompute,
            stale=list(self._live.stale),
            write_s=self._write_s,
            held_s=0.0,
            reloaded=plan.reloaded if plan else None,
            key=self._recipient.public,
        )

    def _introduce(self) -> None:
        """Its vote is all that is wanted."""

    def _connect(self, address: str, sealed: Sealed | None, replica: str, commit: CommitSetting) -> None:
        token = self._recipient.open(sealed)
        self._disconnect()
        self.hold_pointers()
        self._may_patch = commit == "auto"
        if self._may_patch and self._usable and self._settled and not self._asleep:
            self._live.expect_patches()
        self._replica, self._endpoint, stop = replica, Endpoint(address, token), threading.Event()
        self.senders = frozenset()
        run = partial(converse, self._endpoint, self, stop)
        self._network = threading.Thread(target=run, name="ckptsync-receiver", daemon=True), stop
        self._network[0].start()

    def hold_pointers(self) -> None:
        """From the first call on, no tensor may move."""
        if self._baseline is None:
            found = pointers.survey(self._live.model)
            everything = not self._live.forward_rebinds
            self._baseline = {name: held for name, held in found.items() if everything or held.in_state_dict}
            self._watch = pointers.Watch(self._live.model, self._baseline)

    def _disconnect(self) -> None:
        if self._network:
            (thread, stop), self._network = self._network, None
            stop.set()
            self._undo()
            thread.join()
            with self._turn:
                self._reset()

    def _prepare(self, attempt: int) -> None:
        with self._turn:
            if not self._staging or self._staging.attempt != attempt or self._staging.pending or self._committing:
                raise ReplicaError("The staged update was dropped when the connection broke. Publish again.")
            self._committing = True
        if not self._mirror.will_be_complete:
            raise ReplicaError("Its copy of the weights was found damaged during this sync. Publish again.")
        self._recompute = self._live.review()
        assert self._plan
        if self._plan.reloaded:  # a patch has passed the quick check, off this thread
            self._check_baseline("Something replaced them since the replica attached. " + USE_COPY)

    def _check_baseline(self, cure: str) -> None:
        assert self._baseline is not None
        assert self._watch
        if not self._watch.holds():
            pointers.check(self._baseline, now := pointers.survey(self._live.model), cure)
            self._watch = pointers.Watch(self._live.model, {name: now[name] for name in self._baseline})

    def _write(self) -> None:
        assert self._committing
        assert self._plan
        assert self._watch
        assert self._baseline is not None
        if self._asleep:
            self._plan = self._reloading(ASLEEP)
            self._usable, self._settled, self._written, self._owed = True, False, True, True
            return
        # Post-processing could move any tensor, also one that forward passes may replace.
        if self._plan.reloaded or self._plan.post_processes:
            self._before_write = pointers.survey(self._live.model) | self._baseline
        self._usable, self._settled, self._written = False, False, True
        started = time.perf_counter()
        self._plan.write()
        self._write_s = time.perf_counter() - started
        if self._before_write is not None:
            cure = "The model's post-load processing must write into the tensors that it has, not make new ones."
            pointers.check(self._before_write, pointers.survey(self._live.model), cure)
        elif not self._watch.holds(layouts=False):
            self._check_baseline("Something replaced them during the sync. " + USE_COPY)
        self._usable, self._owed, self._damage = True, False, None

    def _undo(self) -> None:
        """Always by a reload, which needs no trust in what the commit left."""
        with self._turn:
            if not self._committing:
                return
            try:
                self._mirror.roll_back()
                if self._written:
                    assert self._baseline is not None
                    self._usable = False
                    before = self._before_write or pointers.survey(self._live.model) | self._baseline
                    pointers.put_back(before, pointers.survey(self._live.model), keep_values=False)
                    if self._mirror.complete:
                        self._owed = True
                        if not self._asleep:
                            self._restore(before)
                        self._usable = True
            finally:
                self._reset()

    def _restore(self, before: pointers.Survey) -> None:
        self._live.reload()
        pointers.put_back(before, pointers.survey(self._live.model), keep_values=True)
        pointers.check(before, pointers.survey(self._live.model), "Restart the replica.")
        self._owed, self._damage = False, None
        self._settle(self._settle_reload)

    def _accept(self, version: Version, stamp: int) -> None:
        with self._turn:
            if not self._committing:  # the agent asks again if it heard no answer
                return
            assert self._plan
            plan, written = self._plan, self._written
            self._mirror.accept()
            self._version, self._stamp = version, stamp
            self._reset()
            if written:
                self._settle(plan.settle)

    def _settle(self, settle: Callable[[], None]) -> None:
        if not (self._asleep or self._owed):
            settle()
            self._settled = True

    def _settle_reload(self) -> None:
        self._live.settle()
        if self._may_patch:
            self._live.expect_patches()

    def _sleep(self, level: int) -> None:
        """Before the memory goes. Having the turn means that no patch is being worked out from it."""
        with self._turn:
            self._asleep = True
            if level > 1:
                self._owed, self._settled = True, False
                self._plan = self._plan and self._reloading(ASLEEP)

    def _wake(self, serving: bool) -> None:
        """Until it is about to serve, a commit may yet come and make restoring needless."""
        with self._turn:
            self._asleep = False
            if serving and self._owed and self._usable:
                with contextlib.nullcontext() if self._written else self._mirror.as_accepted():
                    self._restore(pointers.survey(self._live.model) | (self._baseline or {}))

    def _verify(self) -> None:
        """The mirror against the publisher's digests, and then the live tensors against the mirror."""
        with self._turn:
            if not self._usable:
                raise ReplicaError("It holds no valid weights. Publish the whole model.")
            if self._asleep or self._owed or self._committing or not self._settled:
                raise ReplicaError("It is asleep, or its last commit is unfinished. Check again later.")
            with self._mirror.as_accepted():
                place, wrong = "mirror", self._mirror.audit()
                if not wrong:
                    self._check_baseline(USE_COPY)
                    place, wrong = "live model", self._live.audit()
            if wrong:
                self._damage = f"the {place} differs in {listed(wrong)}"
                self._plan = self._plan and self._reloading(self._damage)
                raise ReplicaError(f"Compared with the published version, {self._damage}. The next sync repairs that.")
