"""What the ranks of a trainer do in tests. Each function runs on every rank, through `benchmarks.ranks`."""

import time
import types

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import ckptsync
from ckptsync.publish.ranks import assignment, group
from ckptsync.source import catalog

here = types.SimpleNamespace(publisher=None, model=None, meshes={}, futures=[])


def open_publisher(address, ranks=None, **options):
    if ranks:
        options["group"] = dist.new_group(ranks)
        if dist.get_rank() not in ranks:
            return None
    here.publisher = ckptsync.Publisher(address, **options)
    return here.publisher.address


def leads():
    return here.publisher._group.leads


def close_publisher():
    if here.publisher:
        here.publisher.close()
    here.publisher = None


def set_limits(grace_s=30.0, part_bytes=catalog.TILE_BYTES, round_bytes=16 << 20):
    group.GRACE_S, catalog.TILE_BYTES, assignment.ROUND_BYTES = grace_s, part_bytes, round_bytes


def wait_for(replicas, timeout=60):
    here.publisher.wait_for(replicas, timeout)


def mesh(*shape):
    if shape not in here.meshes:
        here.meshes[shape] = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[: len(shape)])
    return here.meshes[shape]


def _distributed(state, shape, dims):
    def place(tensor):
        placements = [Shard(dim) if dim is not None and dim < tensor.dim() else Replicate() for dim in dims]
        return distribute_tensor(tensor, mesh(*shape), placements, src_data_rank=None)

    return {name: place(tensor) for name, tensor in state.items()}


def flat_share(tensor, rank, size):
    """As ZeRO-3 divides a tensor. The padding is NaN where it can be."""
    length = -(-tensor.numel() // size)
    padded = tensor.new_full((length * size,), torch.nan if tensor.is_floating_point() else -1)
    padded[: tensor.numel()] = tensor.flatten()
    return ckptsync.Shard(padded[rank * length : (rank + 1) * length].clone(), tensor.shape, rank * length)


def _stripes(tensor, rank, size):
    """Every `size`th run of 50 rows."""
    if not tensor.dim():
        return tensor
    rest = [0] * (tensor.dim() - 1)
    starts = range(50 * rank, len(tensor), 50 * size)
    return [ckptsync.Shard(tensor[start : start + 50], tensor.shape, [start, *rest]) for start in starts]


def held(state, layout):
    rank, size = dist.get_rank(), dist.get_world_size()
    own = {name: tensor for number, (name, tensor) in enumerate(state.items()) if number % size == rank}
    match layout:
        case "rows" | "columns":
            return _distributed(state, (size,), [("rows", "columns").index(layout)])
        case "grid":
            return _distributed(state, (2, size // 2), [0, 1])
        case "replicated rows":
            return _distributed(state, (2, size // 2), [None, 0])
        case "flat":
            return {name: flat_share(tensor, rank, size) for name, tensor in state.items()}
        case "replicated stripes":
            return {name: _stripes(tensor, rank % 2, 2) for name, tensor in state.items()}
        case "copies":
            return state
        case "disjoint":
            return own
    return iter(held(state, layout.removesuffix(", one by one")).items())


def publish(state, layout="rows", **options):
    return here.publisher.publish(held(state, layout), **{"timeout": 60} | options)


def publish_each(states, versions=None, **options):
    """Each rank has its own source."""
    rank = dist.get_rank()
    return here.publisher.publish(states[rank], versions and versions[rank], **{"timeout": 60} | options)


class _Accelerated(torch.Tensor):
    is_cpu = False


def publish_each_from_an_accelerator(states):
    """One without Triton, so that plain torch does the work."""
    state = states[dist.get_rank()]
    return here.publisher.publish(
        {name: tensor.as_subclass(_Accelerated) for name, tensor in state.items()}, timeout=60
    )


def publish_without_waiting(states):
    source = held({name: tensor.clone() for name, tensor in states[0].items()}, "rows")
    futures = []
    for state in states:
        for name, tensor in held(state, "rows").items():
            source[name].to_local().copy_(tensor.to_local())
        futures.append(here.publisher.publish(source, wait=False, timeout=60))
    source["up.weight"].to_local().fill_(torch.nan)
    here.futures = futures
    return [future.done() for future in futures]


def results():
    return [future.result() for future in here.futures]


def bytes_exchanged(state, layout):
    sent, swap = [], dist.all_to_all_single
    dist.all_to_all_single = lambda *args: (sent.append(args[1].nbytes - args[3][dist.get_rank()]), swap(*args))[1]
    try:
        publish(state, layout)
    finally:
        dist.all_to_all_single = swap
    return sum(sent)


def store_keys():
    time.sleep(0.2)
    return dist.group.WORLD.get_group_store().num_keys()


def stop_sending():
    here.publisher._loop.sender.handle = lambda peer, message: None


def wrap(kind, seed, how):
    """A real model, sharded as trainers do it."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    from tests.support.models import make_model

    model, size = make_model(kind, seed).train(), dist.get_world_size()
    if how == "ddp":
        here.model = torch.nn.parallel.DistributedDataParallel(model)
        return
    outer = mesh(size) if how == "fsdp" else mesh(2, size // 2)["dp"]
    for layer in model.model.layers:
        if how == "fsdp and tp":
            styles = dict(gate_proj=ColwiseParallel(), up_proj=ColwiseParallel(), down_proj=RowwiseParallel())
            parallelize_module(layer.mlp, mesh(2, size // 2)["tp"], styles)
        fully_shard(layer, mesh=outer)
    here.model = fully_shard(model, mesh=outer)


def wrap_family(name, is_stepped):
    """Under FSDP2. Even layers have their stacks divided by experts, and odd ones along their last dimension."""
    from torch.distributed.fsdp import fully_shard

    from tests.models.families import make_model, stepped
    from tests.models.unusual import FAMILIES

    model = make_model(FAMILIES[name], 1)
    model = stepped(model) if is_stepped else model
    layers = [module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")]
    for number, layer in enumerate(layers):
        placements = {3: Shard(2 * (number % 2))}  # by a tensor's dimensions
        fully_shard(
            layer, mesh=mesh(dist.get_world_size()), shard_placement_fn=lambda p, by=placements: by.get(p.dim())
        )
    here.model = fully_shard(model, mesh=mesh(dist.get_world_size()))


def train_step():
    tokens = torch.randint(500, (2, 16), generator=torch.Generator().manual_seed(dist.get_rank()))
    here.model(tokens, labels=tokens).loss.backward()
    torch.optim.SGD(here.model.parameters(), lr=1e-3).step()
    here.model.zero_grad()


@torch.no_grad()
def nudge():
    """Changes a few values of every weight, and on one rank the largest of the first layer's o_proj."""
    for name, parameter in here.model.named_parameters():
        flat = parameter.to_local().view(-1)
        flat[::499] *= -1
        if name.endswith("layers.0.self_attn.o_proj.weight") and dist.get_rank() == 1:
            flat[7] = 1.1 * flat.abs().max()


def calibrate(loud_rank):
    """One rank's values are a hundred times the others'. Returns the peak of this rank's, in the first layer."""
    layer, peaks = here.model.model.layers[0].self_attn.v_proj, []
    layer.register_forward_hook(lambda *call: call[2] * (100 if dist.get_rank() == loud_rank else 1))
    layer.register_forward_hook(lambda *call: peaks.append(call[2].abs().max().item()))
    ckptsync.calibrate_kv(here.model)
    train_step()
    return max(peaks)


def gathered():
    state = here.model.state_dict()
    return {name: (t.full_tensor() if hasattr(t, "full_tensor") else t).clone() for name, t in state.items()}


def publish_model():
    return here.publisher.publish(here.model, timeout=240)
