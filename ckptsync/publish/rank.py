"""One rank's part in a call of `publish`, from the terms to the last byte of the version."""

import functools
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple, cast

import msgspec
import numpy as np

from ckptsync.errors import DeadlineError, InputError, SyncError
from ckptsync.handoff import Promise, in_background
from ckptsync.publish.frozen import Frozen
from ckptsync.publish.loop import STUCK, STUCK_S, Loop
from ckptsync.publish.omissions import Omissions
from ckptsync.publish.portraits import Portraits
from ckptsync.publish.ranks.attendance import Attendance
from ckptsync.publish.ranks.group import Group, Ranks
from ckptsync.publish.request import QUIET_S, Request, refuse_deadlock, say_waiting, too_few
from ckptsync.publish.share import Share
from ckptsync.publish.storer import Storer
from ckptsync.publish.update import Report, Terms, Update
from ckptsync.source.calibration import Calibration, Readings
from ckptsync.source.catalog import INCOMPLETE_SOURCE, Catalog
from ckptsync.source.encode import Encoder
from ckptsync.source.fit import Fit
from ckptsync.source.ignore import Ignore
from ckptsync.source.passes import Passes, densest_for
from ckptsync.source.read import Source, Stream, first_fit, stream
from ckptsync.weights.layout import Layout
from ckptsync.weights.slice import Slice
from ckptsync.weights.version import Version


class _Opening(NamedTuple):
    arguments: str
    address: str
    terms: Terms | None  # from the lead
    layouts: bytes  # from the lead: the key by which to fetch the workers' layouts
    kv_readings: Readings


class Rank:
    """Publishes this rank's share. Every rank makes the same calls, and a failure on any is raised on all."""

    def __init__(self, group: Group, loop: Loop, passes: Passes, storer: Storer | None, portraits: Portraits) -> None:
        self._group, self._loop, self._passes = group, loop, passes
        self._storer, self._portraits = storer, portraits
        self._audience = storer.audience if storer else None  # where the address is a store
        self._alone = Group(group.address)  # for the calls that the lead makes without the others
        self._shares = {own: Share(own) for own in (group, self._alone)}
        self._frozen = Frozen(passes.mirror)
        self._attendance = Attendance(group) if isinstance(group, Ranks) else None
        self._catalog, self._layouts = Catalog(()), b""
        self._tiles: tuple[list[Slice], np.ndarray] = [], np.empty(0, np.int64)
        self._kept: deque[tuple[object, np.ndarray]] = deque(maxlen=2)  # answers of `_keepable`: a call asks twice
        self._pending: dict[Promise[Report], Update | None] = {}  # with the update, on the lead

    def publish(self, request: Request, source: Source, ignore: Iterable[str]) -> Promise[Report]:
        """Agrees on the terms, and writes and offers the version. Returns as soon as the source may change."""
        group, tensors = self._group, stream(source, ignore)
        if request.wait and (request.min_replicas or not self._audience):
            refuse_deadlock(group.address)
        self._loop.check_running()
        self._portraits.see(source, tensors.ignore)
        if self._attendance and not group.leads and self._attendance.is_left_out(request, tensors):
            return self._await_verdict(request)
        if self._attendance and group.leads:
            alone, tensors = self._attendance.may_go_alone(request, tensors, self._crews)
            group = self._alone if alone else group

        self._passes.wait()
        if self._storer:
            self._storer.wait(request)
        update = self._prepare(request) if group.leads else None
        if update and group is not self._group:
            self._group.go_ahead(request.shared)
        calibration = Calibration(tensors.module)
        terms, readings = self._meet(group, request, update, calibration.readings)
        tensors = tensors._replace(kv_scales=calibration.scales(readings, self._catalog))

        version = self._passes.mirror.begin(
            terms.serial, terms.in_use | (self._storer.in_use if self._storer else set())
        )
        try:
            version.done.add_done_callback(lambda _: self._loop.wake())
            self._write(group, request, terms, update, tensors, version)
        except BaseException as error:
            self._withdraw(version, update, error)
            if not isinstance(error, SyncError):
                raise
            reason = str(error).removesuffix(f" {terms.unsent}")  # another rank may have said so already
            if group is not self._group and not tensors.stable and INCOMPLETE_SOURCE in reason:
                reason += " If other ranks have the rest, pass group=torch.distributed.group.WORLD on each."
            raise type(error)(f"{reason} {terms.unsent}") from None
        finally:
            self._shares[group].end()
        if update is None:
            return self._await_verdict(request)
        if not request.wait:
            update.stall_s = self._loop.clock() - request.started
            self._submit(update, version)
        future = update.future
        if self._audience and request.min_replicas:
            future = self._audience.served(update, request)
            self._remember(future, None)
        self._group.tell_verdict(future)
        return future

    def _write(
        self, group: Group, request: Request, terms: Terms, update: Update | None, source: Stream, version: Version
    ) -> None:
        """Encodes this rank's share of the source into the mirror, as `version`."""
        share, base = self._shares[group], self._passes.mirror.find(terms.previous)
        fit = first_fit(source, self._catalog, terms.crews, terms.unfit)
        source, partial = self._frozen.leave_out(group, source, fit, base, request.partial)
        densest = densest_for(request.encoding, None if self._storer else self._loop.sender.seconds_a_byte)
        writer = self._passes.begin(version, base, self._loop.wake, densest, keeps_old_bytes=group.size == 1)
        encoder = Encoder(self._passes, writer, fit, quantize=request.encoding != "bf16")

        keepable = functools.partial(self._keepable, encoder, fit, base, partial)
        tiles, names = share.begin(source, fit, encoder, partial)
        learned = _learned(update.omissions, fit, names) if update else []
        version.listed = self._listing(encoder, tiles, keepable(names), learned)
        group.gather("assigned", None, type(None))
        if self._storer:
            self._storer.store(group, terms, update, version, fit)
        if update and request.wait:  # sending meanwhile ends a sync sooner, but would hold up a trainer that goes on
            self._submit(update, version)

        names = share.encode(fit, encoder, partial)
        if base:
            encoder.keep(base, keepable(names))
        for tile in learned:
            if update and tile.name not in names and (values := update.omissions.scale(tile)) is not None:
                encoder.put_unless_kept(tile, values)
        encoder.check()
        share.compare_copies(fit)
        if update:
            update.given, update.models, update.unfit = names, fit.models, fit.unfit
        self._frozen.note(version, fit)
        encoder.finish()

    def _keepable(self, encoder: Encoder, fit: Fit, base: Version | None, partial: bool, names: set[str]) -> np.ndarray:
        """The tiles to carry over from `base`. A partial update must look at every tile, so its answer is cached."""
        if not (base and partial):
            return encoder.keepable(base, names, partial)
        question = fit.catalog, frozenset(names), base.held.tobytes()
        for asked, tiles in self._kept:
            if asked == question:
                return tiles
        tiles = encoder.keepable(base, names, partial)
        self._kept.append((question, tiles))
        return tiles

    def _listing(self, encoder: Encoder, tiles: list[Slice], kept: np.ndarray, learned: list[Slice]) -> np.ndarray:
        """The mirror's numbers for all that this rank may send."""
        if self._tiles[0] is not tiles:
            self._tiles = tiles, np.unique(np.array(encoder.numbers(encoder.forms_of(tiles)), np.int64))
        others = np.concatenate([kept, np.array(encoder.numbers(learned), np.int64)])
        return self._tiles[1] if np.isin(others, self._tiles[1]).all() else np.union1d(self._tiles[1], others)

    def _submit(self, update: Update, version: Version) -> None:
        update.encoded = version.done
        self._loop.submit(update)
        self._remember(update.future, update)

    def _remember(self, future: Promise[Report], update: Update | None) -> None:
        pending = self._pending
        pending[future] = update
        future.add_done_callback(lambda done: pending.pop(cast(Promise[Report], done), None))

    def _withdraw(self, version: Version, update: Update | None, error: BaseException) -> None:
        self._passes.abandon()
        if version.done.done():  # an interrupt that came too late to stop it
            return
        version.fail(error)
        if update and update in self._loop.ask(lambda: self._loop.coordinator.pending):
            self.wait(update.future)  # until replicas have been told

    # The terms

    def wait_for(self, replicas: int, timeout: float, started: float) -> None:
        loop, group = self._loop, self._group
        loop.check_running()
        if self._audience:
            return self._audience.wait_for(replicas, timeout, started)
        if isinstance(group, Ranks) and not group.leads:
            if group.count_replicas() < replicas:
                refuse_deadlock(group.address)
            if not group.wait_on_lead(lambda: group.count_replicas() >= replicas, started + timeout):
                raise too_few(group.count_replicas(), replicas, group.address, timeout)
            return
        loop.call_roll(started + timeout)
        if loop.replicas < replicas:
            refuse_deadlock(group.address)
        if timeout > QUIET_S and not loop.until(lambda: loop.replicas >= replicas, started + QUIET_S):
            say_waiting(loop.replicas, replicas, group.address, timeout)
        if not loop.until(lambda: loop.replicas >= replicas, started + timeout):
            error = too_few(loop.replicas, replicas, group.address, timeout, loop.hints())
            loop.post(loop.coordinator.miss_the_absent)
            raise error

    def served(self, request: Request, source: Source, ignore: Ignore) -> Catalog:
        """The tensors that the replicas or the store want, for `match`. Every rank must call it."""
        group = self._group
        self._loop.check_running()
        self._portraits.see(source, ignore)
        if self._attendance:
            self._attendance.require_all()
        key = b""
        if group.leads:
            self._let_replicas_redial(request)
            layouts = list({layout.key: layout for crew in self._crews(request) for layout in crew}.values())
            key = group.post("matched", msgspec.msgpack.encode(layouts))
        [(lead, key)] = [(rank, own) for rank, own in enumerate(group.gather("matched", key, bytes)) if own]
        return Catalog(msgspec.msgpack.decode(group.fetch("matched", lead, key), type=list[Layout]))

    def _let_replicas_redial(self, request: Request) -> None:
        """Gives replicas that ran before this publisher opened time to connect, within half of the timeout."""
        self._loop.until(lambda: False, min(self._loop.met_all_at, request.started + request.timeout / 2))

    def _await_pending(self, request: Request) -> None:
        """Waits for the verdicts of earlier versions: a partial update must not build on one that is then refused."""
        loop = self._loop
        for pending in loop.ask(lambda: loop.coordinator.pending):
            if not self._audience:
                refuse_deadlock(self._group.address)
            if not loop.until(pending.future.done, request.started + request.timeout):
                raise DeadlineError(
                    f"This partial update builds on version {pending.version!r}, which was still pending after "
                    f"{request.timeout:g} s. Nothing was sent. Wait for that version's future, or raise timeout."
                )

    def _crews(self, request: Request) -> list[tuple[Layout, ...]]:
        """Waits for replicas on the lead, and returns each one's layouts. The first call settles the store's format."""
        loop, storer = self._loop, self._storer
        if not self._audience:
            self.wait_for(request.least_replicas, request.timeout, request.started)
        crews = [member.layouts for member in loop.coordinator.present]
        if storer and storer.portrait is None:
            storer.settle(self._portraits.to_store(crews))
        return [(storer.portrait.layout,)] if storer and storer.portrait and self._audience else crews

    def _prepare(self, request: Request) -> Update:
        """Has the coordinator settle the terms of this call. Only the lead does so."""
        loop = self._loop
        if request.partial:
            self._await_pending(request)
        self._let_replicas_redial(request)
        self._crews(request)
        if self._storer:  # each time, since a call that was interrupted may still have stored its version
            loop.post(functools.partial(loop.coordinator.add_store, *self._storer.history()))
        update = loop.ask(lambda: loop.coordinator.prepare(request, time.time_ns()))
        if self._audience:
            update.stored = Promise()
            update.stored.add_done_callback(lambda _: loop.wake())
        return update

    def _meet(
        self, group: Group, request: Request, update: Update | None, kv_readings: Readings
    ) -> tuple[Terms, list[Readings]]:
        """Tells every rank the terms and the workers' layouts, and tells the lead where the others listen."""
        before = self._catalog
        if update and update.catalog is not before:
            self._catalog, self._layouts = update.catalog, b""
        if update and group.size > 1 and not self._layouts:
            self._layouts = group.post("layouts", msgspec.msgpack.encode(list(self._catalog.layouts.values())))
        arguments = request.shared + (", and a store" if self._storer else "")
        own = _Opening(arguments, group.own_address, update.terms if update else None, self._layouts, kv_readings)
        openings = group.gather("opening", own, _Opening)
        for rank, opening in enumerate(openings):
            if opening.arguments != openings[0].arguments:
                raise InputError(
                    f"Rank 0 publishes with {openings[0].arguments}, but rank {rank} with {opening.arguments}. "
                    "Pass the same on every rank. Nothing was sent."
                )
        [(lead, terms, layouts)] = [(rank, o.terms, o.layouts) for rank, o in enumerate(openings) if o.terms]
        if update:
            update.senders, update.lost = tuple(o.address for o in openings if not o.terms), group.loss
        elif layouts != self._layouts:
            self._catalog = Catalog(msgspec.msgpack.decode(group.fetch("layouts", lead, layouts), type=list[Layout]))
            self._layouts = layouts
        self._loop.post(functools.partial(self._loop.sender.expect, self._catalog.layouts))
        return terms, [opening.kv_readings for opening in openings]

    # The verdict

    def _await_verdict(self, request: Request) -> Promise[Report]:
        """The future of the lead's verdict, for a rank that does not lead."""
        assert isinstance(self._group, Ranks)
        clock = self._loop.clock
        read = self._group.verdict_reader(stopped=lambda: self._loop.ended is not None)
        stall_s = clock() - request.started

        def report() -> Report:
            return replace(read(), stall_s=clock() - request.started if request.wait else stall_s)

        future = in_background(report, "ckptsync-verdict")
        self._remember(future, None)
        return future

    def wait(self, future: Promise[Report]) -> None:
        """Waits for a report. The loop's thread keeps the deadline, so this raises only if that thread is stuck."""
        if update := self._pending.get(future):
            update.encoded.wait()  # this process's own work
            if not future.wait(max(update.deadline - self._loop.clock(), 0) + STUCK_S):
                raise DeadlineError(f"Version {update.version!r} was not confirmed. {STUCK}")
        future.wait()

    def finish(self) -> None:
        for future in list(self._pending):
            self.wait(future)


def _learned(omissions: Omissions, fit: Fit, names: set[str]) -> list[Slice]:
    """The scales that only replicas have had so far. The lead sends them."""
    return [tile for name, _, _ in omissions.learned if name not in names for tile in fit.tiles(name)]
