"""Votes among the ranks of a colocated engine, over the gloo half of its tensor-parallel group."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from ckptsync.engines.settings import engine_timeout_s
from ckptsync.errors import ReplicaError, by_rank, describe, printable


class Peers:
    """The processes that each have a scheduler of one engine. Unless it is colocated, there are no others."""

    def __init__(self, group: Any = None) -> None:
        """`group` is a `GroupCoordinator` of vLLM's."""
        self._group = group
        self.ranks: list[int] = group.ranks if group else []  # in the trainer's job
        self.loss: str | None = None  # why they can never vote again

    def run(self, work: Callable[[], Any]) -> list[Any]:
        """Runs `work` here while the others run theirs. Returns every rank's result, or raises on every rank.

        A rank that does not answer leaves the group with a collective pending, so all later calls fail as well.
        """
        if len(self.ranks) < 2:
            return [work()]
        if self.loss:
            raise ReplicaError(self.loss)
        cause = None
        try:
            note = msgspec.msgpack.encode((work(), None))
        except Exception as error:
            note, cause = msgspec.msgpack.encode((None, printable(describe(error)))), error
        outcomes = [msgspec.msgpack.decode(note) for note in self._gather(note)]
        if failure := by_rank([error for _, error in outcomes]):
            raise ReplicaError(failure) from cause
        return [result for result, _ in outcomes]

    def _gather(self, note: bytes) -> list[bytes]:
        timeout_s = engine_timeout_s()
        deadline = time.monotonic() + timeout_s
        try:
            sizes = [int(size) for size in self._all_gather(torch.tensor([len(note)], device="cpu"), deadline)]
            padded = torch.frombuffer(bytearray(note.ljust(max(sizes))), dtype=torch.uint8)
            notes = self._all_gather(padded, deadline)
        except BaseException as error:
            self.loss = (
                f"One of the engine's ranks {self.ranks} has died, or did not vote in {timeout_s:g} s, so the engine "
                "answers no more requests. See the ranks' logs, and restart the trainer. For a rank that is only slow, "
                "raise CKPTSYNC_ENGINE_TIMEOUT."
            )
            if isinstance(error, Exception):
                raise ReplicaError(self.loss) from error
            raise
        return [note[:size].numpy().tobytes() for note, size in zip(notes, sizes, strict=True)]

    def _all_gather(self, own: torch.Tensor, deadline: float) -> list[torch.Tensor]:
        everyone = [torch.empty_like(own) for _ in self.ranks]
        work = dist.all_gather(everyone, own, self._group.cpu_group, async_op=True)
        assert work
        work.wait(timedelta(seconds=min(max(deadline - time.monotonic(), 0.01), 1e7)))
        return everyone
