"""What ranks need of each other to quantize, over their process group: the edges of cut blocks, and statistics."""

import itertools
import math
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from ckptsync.errors import ReplicaError
from ckptsync.publish.ranks.assignment import Join, Move
from ckptsync.publish.ranks.group import Group, Ranks
from ckptsync.source.shard import ServedShard, put_together
from ckptsync.weights.slice import Slice, aligned, extent, index

Shards = Callable[[int], ServedShard | None]  # by their number among this rank's holdings
Take = Callable[[ServedShard, list[Slice]], None]
Cargo = list[list[tuple[Join, Move]]]  # for each rank


def _nbytes(join: Join, move: Move) -> int:
    return math.prod(extent(move.box)) * join.dtype.itemsize


class _Hold:
    """One buffer, with a stretch for each rank."""

    def __init__(self, cargo: Cargo, device: torch.device) -> None:
        self.splits = [sum(aligned(_nbytes(*item)) for item in items) for items in cargo]
        self.buffer = torch.empty(sum(self.splits), dtype=torch.uint8, device=device)
        self.slots, at = {}, 0
        for join, move in (item for items in cargo for item in items):
            nbytes = _nbytes(join, move)
            self.slots[join.part, move] = self.buffer[at : at + nbytes].view(join.dtype).view(extent(move.box))
            at += aligned(nbytes)


def _device(ranks: Ranks) -> torch.device:
    accelerated = not set(dist.get_backend_config(ranks.process_group).replace(",", ":").split(":")).isdisjoint(
        {"nccl", "xccl"}
    )
    return torch.device(torch.accelerator.current_accelerator() or "cpu") if accelerated else torch.device("cpu")


def _failed(what: str, error: RuntimeError) -> ReplicaError:
    return ReplicaError(f"{what} between the trainer's ranks failed ({error}). See the other ranks' logs.")


def maximum(ranks: Ranks, values: torch.Tensor) -> torch.Tensor:
    """Of each element, over all ranks."""
    values = values.to(_device(ranks))
    try:
        dist.all_reduce(values, dist.ReduceOp.MAX, ranks.process_group, async_op=True).wait(
            timedelta(seconds=ranks.seconds_left)
        )
    except RuntimeError as error:
        raise _failed("Agreeing on scales", error) from error
    return values.cpu()


def exchange(group: Group, rounds: list[list[Join]], shards: Shards, take: Take) -> None:
    """Passes each part that this rank owns to `take`. A rank that fails still sits through every round."""
    if isinstance(group, Ranks):
        _among_ranks(group, rounds, shards, take)
        return
    for join in itertools.chain.from_iterable(rounds):
        own = [shards(move.source.shard) for move in join.moves]
        take(put_together(join.part.box, [shard.merged() for shard in own if shard]), [join.part])


def _among_ranks(ranks: Ranks, rounds: list[list[Join]], shards: Shards, take: Take) -> None:
    failure: Exception | None = None
    device = _device(ranks)
    for joins in rounds:
        outgoing: Cargo = [[] for _ in range(ranks.size)]
        incoming: Cargo = [[] for _ in range(ranks.size)]
        for join in joins:
            for move in join.moves:
                outgoing[join.owner] += [(join, move)] * (move.source.rank == ranks.rank)
                incoming[move.source.rank] += [(join, move)] * (join.owner == ranks.rank)
        sent, received = _Hold(outgoing, device), _Hold(incoming, device)
        try:
            _load(sent, shards)
        except Exception as error:
            failure = failure or error
        _swap(ranks, sent, received)
        try:
            for join in (join for join in joins if join.owner == ranks.rank and not failure):
                take(_assembled(join, received), [join.part])
        except Exception as error:
            failure = error
    if failure:
        raise failure


def _load(hold: _Hold, shards: Shards) -> None:
    number, shard = None, None
    for (_, move), slot in sorted(hold.slots.items(), key=lambda item: item[0][1].source):
        if move.source.shard != number:
            number = move.source.shard
            shard = shards(number)
            shard = shard and shard.merged()
        assert shard
        slot.copy_(shard.tensor[index(move.box, shard.box)])


def _swap(ranks: Ranks, sent: _Hold, received: _Hold) -> None:
    try:
        work = dist.all_to_all_single(
            received.buffer, sent.buffer, received.splits, sent.splits, ranks.process_group, True
        )
        assert work
        work.wait(timedelta(seconds=ranks.seconds_left))
    except RuntimeError as error:
        raise _failed("Exchanging the edges of shards", error) from error


def _assembled(join: Join, hold: _Hold) -> ServedShard:
    part = join.part
    received = [ServedShard(part.name, part.shape, move.box, hold.slots[part, move], False) for move in join.moves]
    return put_together(part.box, received)
