"""A trainer without DTensors, of two pipeline stages with two ranks each. Functions run on every rank."""

import re

import torch
import torch.distributed as dist

from benchmarks.heap import release_free_heap
from ckptsync import Shard
from ckptsync.bench.memory import Peak
from tests.support.sharded import here

HEAD = 64  # rows, so each is half a block


def part(tensor, dim, start, stop):
    offset = [start if own == dim else 0 for own in range(tensor.dim())]
    return Shard(tensor.narrow(dim, start, stop - start).clone(), tensor.shape, offset)


def half(tensor, dim, which):
    size = tensor.shape[dim] // 2
    return part(tensor, dim, which * size, (which + 1) * size)


def share_of(name, tensor):
    """What this rank holds of one tensor of a transformers MoE model with two layers."""
    stage, which = divmod(dist.get_rank(), 2)
    layer = re.search(r"layers\.(\d+)", name)
    if stage != (int(layer[1]) if layer else "embed_tokens" not in name):
        return None
    if "experts" in name and stage == 0:  # expert parallel
        return half(tensor, 0, which)
    if "gate_up_proj" in name:  # tensor parallel within each expert: half of gate, and half of up
        quarter = tensor.shape[1] // 4
        return [part(tensor, 1, at * quarter, (at + 1) * quarter) for at in (which, 2 + which)]
    if re.search(r"[qkv]_proj", name):  # every other head
        return [part(tensor, 0, at, at + HEAD) for at in range(which * HEAD, len(tensor), 2 * HEAD)]
    if re.search("down_proj|o_proj", name):
        return half(tensor, tensor.dim() - 1, which)
    return half(tensor, 0, which) if re.search("embed_tokens|lm_head", name) else tensor.clone()


def load(state):
    """Keeps only this rank's share. Returns the number of its values."""
    shares = {name: share_of(name, tensor) for name, tensor in state.items()}
    here.model = {name: share for name, share in shares.items() if share is not None}
    return sum(tensor.numel() for tensor in own_tensors())


def own_tensors():
    shares = [one for share in here.model.values() for one in (share if isinstance(share, list) else [share])]
    return [share.tensor if isinstance(share, Shard) else share for share in shares]


def publish_one_by_one():
    return here.publisher.publish(iter(here.model.items()), timeout=240)


# The same three kinds of shard, at a size where memory shows.

EXPERTS, WIDTH = 16, 4096
LARGE = (4 * WIDTH, 16_000)  # 500 MiB in BF16. Its two shards cut a column of blocks.
EXPERT = (6000, WIDTH)


def large_shapes():
    shapes = {f"stage{stage}.large.weight": LARGE for stage in (0, 1)}
    return shapes | {f"stage{stage}.experts.{n}.up_proj.weight": EXPERT for stage in (0, 1) for n in range(EXPERTS)}


def load_large():
    stage, which = divmod(dist.get_rank(), 2)
    pattern = (0.02 * torch.randn(1 << 20)).bfloat16()

    def filled(*shape):
        count = torch.Size(shape).numel()
        return pattern.repeat(count // len(pattern) + 1)[:count].view(shape)

    rows, columns = LARGE
    here.model = {
        f"stage{stage}.large.weight": Shard(filled(rows, columns // 2), LARGE, (0, which * columns // 2)),
        f"stage{stage}.experts.up_proj": Shard(
            filled(EXPERTS // 2, *EXPERT), (EXPERTS, *EXPERT), (which * EXPERTS // 2, 0, 0)
        ),
    }
    release_free_heap()
    here.peak = Peak()
    return sum(tensor.numel() for tensor in own_tensors())


def step(share):
    for tensor in own_tensors():
        tensor.view(-1)[:: round(1 / share)].neg_()  # in place, so that it takes no memory
    return here.publisher.publish(here.model, timeout=600)


def extra_bytes():
    return here.peak.bytes


def gather_the_large_tensor():
    stages = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    own = own_tensors()[0]
    dist.all_gather([torch.empty_like(own) for _ in range(2)], own, stages[dist.get_rank() // 2])
