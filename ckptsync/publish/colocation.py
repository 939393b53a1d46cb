"""The publisher's side of a colocated engine, which commits only while the trainer waits in `publish`.

That is the one point at which every rank's scheduler is known to be in the same state, and at which neither the
trainer nor the engine runs a collective.
"""

import contextlib
import os
import time
from collections.abc import Callable

import torch.distributed as dist

from ckptsync.errors import DeadlineError, InputError, ReplicaError, SyncError, UnsupportedError
from ckptsync.handoff import Bell, Promise
from ckptsync.publish.loop import Loop
from ckptsync.publish.rank import Rank
from ckptsync.publish.ranks.attendance import Attendance
from ckptsync.publish.ranks.board import Board, wait_until
from ckptsync.publish.ranks.group import Group, Ranks
from ckptsync.publish.request import Request
from ckptsync.publish.update import Report
from ckptsync.source.passes import Passes
from ckptsync.transport.endpoint import Endpoint, host_of
from ckptsync.transport.followers import G, Guest, Host, attached

ATTACH_S = 600.0
LEAVE = b"leave"  # in place of an errand


class Colocation(Host):
    """Every rank of the publisher makes the same calls."""

    def __init__(
        self,
        endpoint: Endpoint,
        group: Group,
        loop: Loop,
        rank: Rank,
        passes: Passes,
        lock: contextlib.AbstractContextManager[object],
    ) -> None:
        """`lock` keeps the publisher's calls apart."""
        self._endpoint, self._group, self._loop, self._rank = endpoint, group, loop, rank
        self._passes, self._lock = passes, lock
        self._guest: Guest | None = None
        self._bell, self._has_published = Bell(), False
        self._board: Board | None = None  # of an engine that has several ranks
        self._is_first = True  # among the engine's ranks
        self._turn = 0  # how many errands this call has run
        self._litter: list[str] = []  # keys on the board

    @property
    def endpoint(self) -> Endpoint:
        address = self._group.address
        if host_of(address) in ("0.0.0.0", "[::]"):
            host = "127.0.0.1" if self._group.leads else os.environ.get("MASTER_ADDR", "127.0.0.1")
            address = f"tcp://{host}:{address.rpartition(':')[2]}"
        return Endpoint(address, self._endpoint.token)

    @property
    def guest(self) -> Guest | None:
        return self._guest if self._guest in attached else None

    # Attaching

    def admit(self, ranks: list[int], sleeps: bool, make: Callable[[bool, Callable[[], None]], G]) -> G:
        group = self._group
        with self._lock, contextlib.ExitStack() as undo:
            self._loop.check_running()
            try:
                group.begin(ATTACH_S)
                self._check_room(ranks)
                self._rank.finish()
                if isinstance(group, Ranks):
                    Attendance(group).require_all()
                # A rank that is late is found here, where giving up on it leaves the engine's own group in order.
                has_published = any(group.gather("attaching", self._has_published, bool))
                guest = make(has_published, self._bell.ring)
                undo.callback(guest.close)
                self._await_connections(set(group.gather("attached", guest.name, str)))
                self._board = self._board_for(guest, ranks)
            except BaseException as error:
                group.fail(error)
                raise
            undo.pop_all()
            self._guest, self._is_first, self._litter = guest, dist.get_rank() == ranks[0], []
            if sleeps:  # what looks free on its GPU during a sync is the kv cache's, which it will want back
                self._passes.free_share = 0.0
        return guest

    def _check_room(self, ranks: list[int]) -> None:
        group = self._group
        if self._endpoint.is_store:
            raise UnsupportedError(
                "A colocated engine cannot follow a store. Open Publisher(store=...), which serves the engine and "
                "stores each version as well."
            )
        if self.guest:
            raise InputError("This Publisher has a colocated engine already. Close that replica first.")
        own = dist.get_process_group_ranks(group.process_group) if isinstance(group, Ranks) else [dist.get_rank()]
        if not set(ranks) <= set(own):
            raise InputError(
                f"The engine runs on ranks {ranks}, but this Publisher is only on ranks {own}. Open it after "
                "torch.distributed has been initialized, and with no group= or one that has all of the engine's ranks."
            )

    def _await_connections(self, names: set[str]) -> None:
        """Until the lead knows every rank's engine, so that no publish can return without one of them."""
        loop = self._loop

        def missing() -> set[str]:
            return names - {member.name for member in loop.coordinator.present}

        if self._group.leads and not loop.until(lambda: not missing(), time.monotonic() + ATTACH_S):
            cause = " ".join(loop.hints()) or "Check that each rank can reach that address (see CKPTSYNC_HOST)."
            raise DeadlineError(
                f"{len(missing())} colocated engine(s) did not connect to {self._group.address} in {ATTACH_S:g} s, so "
                f"none is attached. {cause}"
            )
        self._group.gather("connected", None, type(None))

    def _board_for(self, guest: Guest, ranks: list[int]) -> Board | None:
        if len(ranks) == 1:
            return None
        assert isinstance(self._group, Ranks)
        return Board(self._group.process_group.get_group_store(), f"ckptsync/colocated/{guest.name}")

    # Publishing

    def begin(self, request: Request) -> None:
        """Starts a call of `publish`."""
        self._turn = 0
        if (guest := self.guest) is None:
            return
        if guest.loss:
            raise ReplicaError(guest.loss)
        if not request.wait or request.min_replicas is not None:
            raise InputError(
                "A colocated engine commits only inside publish, which therefore waits for every replica. Leave out "
                "wait=False and min_replicas. Nothing was sent."
            )

    def serve(self, request: Request, verdict: Promise[Report]) -> None:
        """Runs the engine's errands until there is a verdict. Raises if that is good and the engine is behind."""
        self._has_published = True
        if (guest := self.guest) is None:
            return
        verdict.add_done_callback(self._bell.ring)
        try:
            self._run_errands(guest, verdict.done, request.started + request.timeout)
        except KeyboardInterrupt:
            self.leave()
            raise
        self._rank.wait(verdict)
        if verdict.exception():
            return
        report = verdict.result()
        if reason := report.stragglers.get(guest.name) or guest.why_not_serving(report.version):
            raise ReplicaError(f"This rank's engine did not take version {report.version!r}. {reason}")

    def leave(self) -> None:
        """For a call that has failed on this rank. It still takes part in a commit that the others have begun."""
        if guest := self.guest:
            with contextlib.suppress(SyncError):
                self._run_errands(guest, lambda: True, 0.0)

    def _run_errands(self, guest: Guest, is_over: Callable[[], bool], deadline: float) -> None:
        while (errand := self._agree(guest, is_over, deadline)) != LEAVE:
            self._turn += 1
            guest.carry_out(errand)
            if self._board and self._is_first:  # every rank has voted, and so has read all the keys so far
                self._board.remove(self._litter)
                self._litter = []

    def _agree(self, guest: Guest, is_over: Callable[[], bool], deadline: float) -> bytes:
        """What all of the engine's ranks do next: an errand, or `LEAVE`.

        The first proposal in the store stands. So no rank leaves a commit that has begun, and none begins once a rank
        has left. A collective could not decide that, since a rank that gives up on one leaves it pending.
        """
        board = self._board
        key = f"{self._group.call}/{self._turn}" if isinstance(self._group, Ranks) else ""
        proposal = LEAVE
        if board and not self._is_first:
            wait_until(lambda: is_over() or board.has(key), deadline)
        else:
            while not is_over() and time.monotonic() < deadline:
                if errand := guest.errand:
                    proposal = errand
                    break
                self._bell.wait(deadline - time.monotonic())
        if board is None:
            return proposal
        if self._is_first:
            self._litter.append(key)
        return board.claim(key, proposal)

    def close(self) -> None:
        guest, self._guest = self._guest, None
        if guest:
            guest.close()
