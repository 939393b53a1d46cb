"""What ranks need of each other to quantize, over their process group: the edges of cut blocks, and statistics."""

import itertools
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
MovesByRank = list[list[tuple[Join, Move]]]


class _MoveBuffer:
    """The memory for one round's moves in one direction, with a stretch for each rank and a slot for each move."""

    def __init__(self, by_rank: MovesByRank, device: torch.device) -> None:
        self.splits = [sum(aligned(join.nbytes(move)) for join, move in items) for items in by_rank]
        self.buffer = torch.empty(sum(self.splits), dtype=torch.uint8, device=device)
        self.slots, at = {}, 0
        for join, move in (item for items in by_rank for item in items):
            nbytes = join.nbytes(move)
            self.slots[join.part, move] = self.buffer[at : at + nbytes].view(join.dtype).view(extent(move.box))
            at += aligned(nbytes)


def _device(ranks: Ranks) -> torch.device:
    """Where the process group takes its tensors."""
    backends = set(dist.get_backend_config(ranks.process_group).replace(",", ":").split(":"))
    accelerator = torch.accelerator.current_accelerator() if backends & {"nccl", "xccl"} else None
    return torch.device(accelerator or "cpu")


def _failed(what: str, error: RuntimeError) -> ReplicaError:
    return ReplicaError(f"{what} between the trainer's ranks failed ({error}). See the other ranks' logs.")


def maximum(ranks: Ranks, values: torch.Tensor) -> torch.Tensor:
    """The maximum of each element over all ranks."""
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
        outgoing: MovesByRank = [[] for _ in range(ranks.size)]
        incoming: MovesByRank = [[] for _ in range(ranks.size)]
        for join in joins:
            for move in join.moves:
                if move.source.rank == ranks.rank:
                    outgoing[join.owner].append((join, move))
                if join.owner == ranks.rank:
                    incoming[move.source.rank].append((join, move))
        sent, received = _MoveBuffer(outgoing, device), _MoveBuffer(incoming, device)
        try:
            _load(sent, shards)
        except Exception as error:
            failure = failure or error
        _swap(ranks, sent, received)
        try:
            for join in joins:
                if join.owner == ranks.rank and not failure:
                    take(_assembled(join, received), [join.part])
        except Exception as error:
            failure = error
    if failure:
        raise failure


def _load(moves: _MoveBuffer, shards: Shards) -> None:
    """Copies the outgoing boxes into their slots, with one merge of adapters for each shard."""
    by_shard = sorted(moves.slots, key=lambda key: key[1].source)
    for source, keys in itertools.groupby(by_shard, key=lambda key: key[1].source):
        shard = shards(source.shard)
        assert shard
        shard = shard.merged()
        for part, move in keys:
            moves.slots[part, move].copy_(shard.tensor[index(move.box, shard.box)])


def _swap(ranks: Ranks, sent: _MoveBuffer, received: _MoveBuffer) -> None:
    try:
        work = dist.all_to_all_single(
            received.buffer, sent.buffer, received.splits, sent.splits, ranks.process_group, True
        )
        assert work
        work.wait(timedelta(seconds=ranks.seconds_left))
    except RuntimeError as error:
        raise _failed("Exchanging the edges of shards", error) from error


def _assembled(join: Join, moves: _MoveBuffer) -> ServedShard:
    part = join.part
    received = [ServedShard(part.name, part.shape, move.box, moves.slots[part, move], False) for move in join.moves]
    return put_together(part.box, received)
