"""The commit in one worker: it votes, writes what is staged into the live model, and undoes or accepts that."""

import contextlib
import enum
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypedDict

from torch import nn

from ckptsync.errors import DamageError, ReplicaError, describe, listed
from ckptsync.replica import pointers
from ckptsync.replica.connection import Replies
from ckptsync.replica.mirror import Mirror
from ckptsync.replica.store_receiver import StoreReceiver
from ckptsync.replica.writer import NoPatchError, Writer
from ckptsync.transport import Endpoint
from ckptsync.transport.messages import Label
from ckptsync.transport.sealing import Recipient, Sealed

log = logging.getLogger("ckptsync")

ASLEEP = "the engine was asleep"
USE_COPY = "Update tensors with copy_(), or start anew."

Step = Literal[
    "introduce", "connect", "disconnect", "load", "progress", "prepare", "write", "undo", "accept", "verify", "sleep",
    "wake",
]  # fmt: skip
CommitSetting = Literal["auto", "reload"]


class Vote(TypedDict):
    """A worker's answer to a step. It crosses vLLM's RPC, so it is a plain dict."""

    step: str
    error: str | None
    usable: bool  # the live model holds one whole, real version
    version: Label | None
    stamp: int
    writes: bool  # if no worker does, the commit only sets the label
    recompute: bool  # the update makes the cache of running requests unreadable
    stale: list[str]
    write_s: float
    held_s: float  # set by an engine that cannot serve during a step: how long this one held it
    reloaded: str | None  # why the commit is not a patch
    key: str  # to which the token is sealed for this worker
    loaded: bool  # in answer to "progress": the stored version is staged
    batches: int  # how far its load has come
    damaged: bool  # the error is damage in the store


class Work(NamedTuple):
    """How to commit what is staged."""

    write: Callable[[], None]  # under the pause
    settle: Callable[[], None]  # after it, once the model holds the new version for good
    reloaded: str | None = None  # why this is not a patch
    post_processes: bool = False  # it runs code of the model's, which could move tensors


class LiveModel(Protocol):
    """The model in one worker."""

    model: nn.Module
    mirror: Mirror
    writer: Writer
    post_processes: bool  # a reload does
    forward_rebinds: bool  # forward passes may replace tensors that are outside the state dict
    stale: tuple[str, ...]  # what the worker runs that no sync reaches

    def review(self) -> bool:
        """Refuses a staged mirror that cannot be committed. Returns whether it forces a recompute."""

    def reload(self) -> None:
        """Makes the model, in place, what a cold start from the mirror would be."""

    def settle(self) -> None:
        """Notes what a patch can build on. It is called after a reload, once that will not be undone."""

    def audit(self) -> list[str]:
        """Names what is not as the mirror's version should be, and writes nothing."""

    def expect_patches(self) -> None:
        """Gets ready to work out patches. It runs on the model's thread, while the model holds the mirror's version."""

    def plan(self) -> Work:
        """Works out a patch, or raises `NoPatchError`. It checks the bytes of the mirror that it will read.

        It runs on the receiver's thread, while the model serves. If the mirror is untouched, a patch must mean that
        nothing has drifted: it is then not written at all.
        """


class State(enum.Enum):
    """What the live model holds."""

    NOTHING = enum.auto()  # no whole, real version
    OWED = enum.auto()  # it gets the mirror's version when it wakes
    WRITTEN = enum.auto()  # a version, but no checksums of it
    SETTLED = enum.auto()  # a version that a patch can build on


@dataclass
class _Progress:
    """How far the commit of one attempt has come."""

    work: Work | None = None
    recompute: bool = False
    checked: bool = False  # all of the mirror
    written: bool = False
    write_s: float = 0.0
    before: pointers.Survey | None = None  # of a write that may move tensors


class Committer(StoreReceiver):
    """A receiver with a live model. The agent takes it through a commit's steps, on the model's thread."""

    def __init__(self, live: LiveModel, rank: int = 0) -> None:
        super().__init__(live.mirror, rank)
        self._live, self._recipient = live, Recipient()
        self._state = State.SETTLED if live.mirror.complete else State.NOTHING
        self._version: Label | None = None
        self._stamp = 0
        self._baseline: pointers.Survey = {}
        self._watch: pointers.Watch | None = None
        self._may_patch = True
        self._asleep = False  # live memory must not be touched
        self._damage: str | None = None  # that a check has found since the last commit
        self._progress = _Progress()

    def _begun(self) -> None:
        if self._may_patch and not self._obstacle():
            self._live.writer.look_ahead()  # while the trainer quantizes

    def _staged(self) -> None:
        self._progress.work = self._plan()
        self._check_for_reload()

    def _reset(self) -> Replies:
        self._live.writer.forget()
        self._progress = _Progress()
        return super()._reset()

    def _obstacle(self) -> str | None:
        """Why no patch can build on the live model."""
        if self._state is State.NOTHING:
            return "the replica held no valid weights"
        if self._asleep or self._state is State.OWED:
            return ASLEEP
        if self._damage or not self._mirror.complete:
            return self._damage or "the mirror was damaged"
        if self._state is State.WRITTEN:
            return "the last commit left no checksums to build on"
        return None

    def _plan(self) -> Work:
        if not self._may_patch and len(self._mirror.touched):
            return self._reloading("the commit setting is 'reload'")
        if obstacle := self._obstacle():
            return self._reloading(obstacle)
        if not (self._watch and self._watch.holds()):
            return self._reloading("a tensor has been replaced since the last commit")
        try:
            return self._live.plan()
        except NoPatchError as reason:
            return self._reloading(str(reason))
        except ReplicaError:  # such as damage in the mirror, which a reload would only spread
            raise
        except Exception as error:  # it has not written anything, and a reload needs none of its work
            log.warning("Worker %d could not work out a patch", self._rank, exc_info=error)
            return self._reloading(f"working out the patch failed: {describe(error)}")

    def _reloading(self, reason: str) -> Work:
        return Work(self._live.reload, self._settle_reload, reason, self._live.post_processes)

    def _reload_instead(self, reason: str) -> None:
        if self._progress.work:
            self._progress.work = self._reloading(reason)

    def _check_for_reload(self) -> None:
        """Checks the whole mirror once the work is known to be a reload. A sleep can still make it one in the pause."""
        progress = self._progress
        if progress.work and progress.work.reloaded and not progress.checked:
            self._mirror.check()
            progress.checked = True

    def step(self, step: Step, *args: Any) -> Vote:
        """Runs one step and votes. It never raises: after an RPC raises, vLLM gives later calls stale replies."""
        steps: dict[Step, Callable[..., object]] = {
            "introduce": lambda: None,  # its vote is all that is wanted
            "connect": self._connect,
            "disconnect": self._leave,
            "load": self.load,
            "progress": self.is_loaded,
            "prepare": self._prepare,
            "write": self._write,
            "undo": self.drop,
            "accept": self._accept,
            "verify": self._verify,
            "sleep": self._sleep,
            "wake": self._wake,
        }
        failure, result, damaged = None, None, False
        try:
            result = steps[step](*args)
        except Exception as error:
            failure, damaged = self._explain(error), isinstance(error, DamageError)
        progress = self._progress
        work = progress.work
        return Vote(
            step=step,
            error=failure,
            usable=self._state is not State.NOTHING,
            version=self._version,
            stamp=self._stamp,
            writes=bool(work and (work.reloaded or len(self._mirror.touched))),
            recompute=progress.recompute,
            stale=list(self._live.stale),
            write_s=progress.write_s,
            held_s=0.0,
            reloaded=work.reloaded if work else None,
            key=self._recipient.public,
            loaded=result is True,
            batches=self.batches,
            damaged=damaged,
        )

    def _connect(self, address: str, sealed: Sealed | None, replica: str, commit: CommitSetting) -> None:
        """Connects to a publisher or opens a store. A worker may have one of each, and then the store comes first."""
        endpoint = Endpoint(address, self._recipient.open(sealed))
        self.disconnect()
        if endpoint.is_store or not self._store:  # or else this is done, and a load may be changing the mirror
            self.close_store()
            self.hold_pointers()
            self._may_patch = commit == "auto"
            if self._may_patch and self._state is State.SETTLED and not self._asleep:
                self._live.expect_patches()
        if endpoint.is_store:
            self.open_store(endpoint)
        else:
            self.connect(endpoint, replica)

    def _leave(self) -> None:
        self.disconnect()
        self.close_store()

    def hold_pointers(self) -> None:
        """Notes where the model's tensors lie, at the first call. From then on none may move."""
        if self._watch is None:
            found = pointers.survey(self._live.model)
            if self._live.forward_rebinds:
                found = pointers.lasting(found, (live for live, _ in self._live.writer.copies))
            self._baseline = found
            self._watch = pointers.Watch(self._live.model, self._baseline)

    def _survey(self) -> pointers.Survey:
        """Where all tensors lie now. Post-processing could move any, also one that forward passes may replace."""
        return pointers.survey(self._live.model) | self._baseline

    def _check_baseline(self, cure: str) -> None:
        assert self._watch
        if not self._watch.holds():
            now = pointers.survey(self._live.model)
            pointers.check(self._baseline, now, cure)
            self._watch = pointers.Watch(self._live.model, {name: now[name] for name in self._baseline})

    def _prepare(self, attempt: int) -> None:
        self.claim(attempt)
        self._live.writer.forget()
        self._check_for_reload()
        self._progress.recompute = self._live.review()
        assert self._progress.work
        if self._progress.work.reloaded:  # a patch has passed the quick check, off this thread
            self._check_baseline("Something replaced them since the replica attached. " + USE_COPY)

    def _write(self) -> None:
        progress = self._progress
        assert self._committing
        assert progress.work
        assert self._watch
        if self._asleep:
            self._reload_instead(ASLEEP)
        self._check_for_reload()
        if self._asleep:
            self._state, progress.written = State.OWED, True
            return
        if progress.work.post_processes:
            progress.before = self._survey()
        self._state, progress.written = State.NOTHING, True
        started = time.perf_counter()
        progress.work.write()
        progress.write_s = time.perf_counter() - started
        if progress.before is not None:
            cure = "The model's post-load processing must write into the tensors that it has, not make new ones."
            pointers.check(progress.before, pointers.survey(self._live.model), cure)
        elif not self._watch.holds(layouts=False):
            self._check_baseline("Something replaced them during the sync. " + USE_COPY)
        self._state, self._damage = State.WRITTEN, None

    def drop(self) -> None:
        """Undoes a write by a reload, which needs no trust in what the commit left."""
        with self._turn:
            try:
                if self._progress.written:
                    self._mirror.roll_back()
                    self._state = State.NOTHING
                    before = self._progress.before or self._survey()
                    pointers.put_back(before, pointers.survey(self._live.model), keep_values=False)
                    if self._mirror.complete:
                        self._mirror.check()
                        if self._asleep:
                            self._state = State.OWED
                        else:
                            self._restore(before)
            finally:
                super().drop()

    def _restore(self, before: pointers.Survey) -> None:
        self._live.reload()
        pointers.put_back(before, pointers.survey(self._live.model), keep_values=True)
        pointers.check(before, pointers.survey(self._live.model), "Restart the replica.")
        self._settle_reload()
        self._state, self._damage = State.SETTLED, None

    def _accept(self, version: Label, stamp: int) -> None:
        with self._turn:
            if not self._committing:  # the agent asks again if it heard no answer
                return
            work = self._progress.work
            assert work
            written = self._progress.written
            self.accept()
            self._version, self._stamp = version, stamp
            if written and self._state is State.WRITTEN and not self._asleep:
                work.settle()
                self._state = State.SETTLED

    def _settle_reload(self) -> None:
        self._live.settle()
        if self._may_patch:
            self._live.expect_patches()

    def _sleep(self, level: int) -> None:
        """Takes note that the live memory is about to go. It first waits for any patch that is being worked out."""
        with self._turn:
            self._asleep = True
            self._live.writer.forget()
            if level > 1:
                self._reload_instead(ASLEEP)
                if self._state is not State.NOTHING:
                    self._state = State.OWED

    def _wake(self, serving: bool) -> None:
        """Takes note that the memory is back, and restores the weights if the engine is about to serve.

        Until then a commit may yet come, and make restoring needless.
        """
        with self._turn:
            self._asleep = False
            if serving and self._state is State.OWED:
                with contextlib.nullcontext() if self._progress.written else self._mirror.as_accepted():
                    self._mirror.check()
                    self._restore(self._survey())

    def _verify(self) -> None:
        """Checks the mirror against the publisher's digests, and then the live tensors against the mirror."""
        with self._turn:
            if self._state is State.NOTHING:
                raise ReplicaError("It holds no valid weights. Publish the whole model.")
            if self._asleep or self._committing or self._state is not State.SETTLED:
                raise ReplicaError("It is asleep, or its last commit is unfinished. Check again later.")
            self._live.writer.forget()
            with self._mirror.as_accepted():
                place, wrong = "mirror", self._mirror.audit()
                if not wrong:
                    self._check_baseline(USE_COPY)
                    place, wrong = "live model", self._live.audit()
            if wrong:
                self._damage = f"the {place} differs in {listed(wrong)}"
                self._reload_instead(self._damage)
                raise ReplicaError(f"Compared with the published version, {self._damage}. The next sync repairs that.")
