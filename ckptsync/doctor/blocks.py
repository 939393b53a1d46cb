"""Blocks and groups of scales that fusing or tensor parallelism would cut, and the ways out."""

from collections.abc import Iterator
from typing import NamedTuple

from ckptsync.checkpoint.cuts import KEEP_EXPERTS_WHOLE, Edge, keep_flags, working_sizes
from ckptsync.checkpoint.files import as_meta
from ckptsync.checkpoint.findings import Finding, error, finding
from ckptsync.checkpoint.names import PROJECTIONS, experts_of, holder_of
from ckptsync.checkpoint.recipe import BLOCK_SIDES, Block, Sharding, pattern_of
from ckptsync.checkpoint.stacks import find_stacks
from ckptsync.doctor.checkpoint import Checkpoint
from ckptsync.doctor.fused import fused_parts
from ckptsync.doctor.layers import StoredLayer

CODE = "block-cut"
MAX_TP = 128

_LEAVE_ODD_LAYERS = (
    "Run `ckptsync quantize` or `ckptsync serve` on the BF16 model. They leave small or odd layers in BF16, and keep "
    "128x128 blocks wherever the large matrices allow."
)


class _Blocked(NamedTuple):
    """What decides whether a matrix is cut: its edge and its block. A group counts as a block of one row."""

    edge: Edge
    block: Block


def check_blocks(checkpoint: Checkpoint, sharding: Sharding) -> Iterator[Finding]:
    heads, tp = checkpoint.dimensions.count("num_attention_heads"), sharding.tensor_parallel
    sharding = sharding._replace(kv_heads=checkpoint.dimensions.count("num_key_value_heads") or None)
    kinds = _kinds(checkpoint)

    def is_uncut(other: Sharding) -> bool:
        return not any(edge.cuts(block, other) for edge, block in kinds)

    sizes = [
        size
        for size in range(1, MAX_TP + 1)
        if (heads % size == 0 if heads else size.bit_count() == 1)
        and _shares_kv_heads(checkpoint, size)
        and is_uncut(sharding._replace(tensor_parallel=size))
    ]
    ways = [working_sizes(sizes)] if sizes else []
    if heads % tp or not _shares_kv_heads(checkpoint, tp):
        key = "num_attention_heads" if heads % tp else "num_key_value_heads"
        message = f"{key} is {checkpoint.dimensions.count(key)}, which {tp} ranks cannot share evenly."
        yield error("tp-size", key, message, ways[0] if ways else "Choose a size that divides it.")
        return
    if is_uncut(sharding._replace(expert_parallel=True)):
        ways.append(KEEP_EXPERTS_WHOLE)

    for (edge, block), names in kinds.items():
        if not edge.cuts(block, sharding):
            continue
        held, unit = edge.per_rank(sharding), ("rows", "columns")[edge.dim]
        finer = checkpoint.quant.method == "fp8" and edge.finer_side(block, sharding)
        if edge.cuts(block, Sharding()):
            cause, cure = f"has {edge.size} {unit} and another part follows it in a fused layer", _LEAVE_ODD_LAYERS
        else:
            cause = f"has {edge.size} {unit}, or {held} on each of {edge.size // max(held, 1)} ranks"
            cure = " ".join(ways if finer and ways else [*ways, _from_bf16(kinds, sharding)])
        effect = (
            f"vLLM copes by repeating the scales over {finer}x{finer} blocks, which only its Triton kernels take"
            if finer
            else "vLLM refuses that, or applies the wrong scales in silence"
        )
        for name in names:
            message = f"{name} {cause}, which cuts a block of {block[edge.dim]}. {effect}."
            yield finding("warning" if finer else "error", CODE, name, message, cure)


def _from_bf16(kinds: dict[_Blocked, list[str]], sharding: Sharding) -> str:
    """The cure of serving the BF16 model, with flags that leave no block cut. All replicas need the same flags."""

    def cut_by(side: int) -> list[str]:
        block = side, side
        cut = (kind for kind in kinds if kind.edge.cuts(block, sharding) and not kind.edge.finer_side(block, sharding))
        return [name for kind in cut for name in kinds[kind]]

    if any(kind.block[0] == 1 for kind in kinds):  # groups show only some of the cuts that blocks would have
        return "Or serve the BF16 model, and give every replica --format bf16."
    if not (cut := cut_by(BLOCK_SIDES[0])):
        return "Or serve the BF16 model with `ckptsync serve`, whose 128x128 blocks work at this size."
    flags = [f"--block {side}" for side in BLOCK_SIDES if not cut_by(side)][:1]
    patterns = {pattern_of(name) for names in kinds.values() for name in names}
    layers = {holder_of(pattern_of(name)) for name in cut}
    kept = sorted(pattern for pattern in patterns if holder_of(pattern) in layers)
    if len(kept) < len(patterns):
        flags.insert(0, keep_flags(kept))
    return f"Or serve the BF16 model, and give every replica {', or '.join([*flags, '--format bf16'])}."


def of_unknown_sharding(checkpoint: Checkpoint) -> list[str]:
    """The weights that have blocks or groups, and whose names and shapes do not tell how vLLM shards them."""
    known = {name for names in _kinds(checkpoint).values() for name in names}
    unknown = []
    for layer in filter(_has_blocks, checkpoint.layers.values()):
        assert layer.weight
        assert layer.precision
        if experts_of(layer.name):
            is_known = layer.weight.name in known or not layer.precision.block
        else:
            is_known = bool(layer.shape) and layer.projection in PROJECTIONS - {"qkv_proj", "gate_up_proj"}
        if not is_known:
            unknown.append(layer.weight.name)
    return unknown


def _shares_kv_heads(checkpoint: Checkpoint, ranks: int) -> bool:
    heads = 0 if checkpoint.dimensions.count("kv_lora_rank") else checkpoint.dimensions.count("num_key_value_heads")
    return heads % ranks == 0 or ranks % heads == 0


def _kinds(checkpoint: Checkpoint) -> dict[_Blocked, list[str]]:
    """The names of the weights that have blocks or groups, sorted into those that are cut alike."""
    layers = {name: layer for name, layer in checkpoint.layers.items() if _has_blocks(layer)}
    followed = {part.name for parts in fused_parts(layers) for part in parts[:-1]}
    weights = (layer.weight for layer in layers.values() if layer.weight and layer.stored == "fp8")
    stacked = {weight.name: as_meta(weight) for weight in weights if len(weight.shape) == 3}
    stacks = find_stacks(stacked)
    kinds: dict[_Blocked, list[str]] = {}
    for name, layer in layers.items():
        assert layer.weight
        assert layer.precision
        if stack := stacks.get(layer.weight.name):
            first, matrix = next(stack.matrices(stacked[layer.weight.name]))
            edge = Edge.of(first.removesuffix(".weight"), tuple(matrix.shape), len(stack.members.parts) > 1)
        elif layer.shape:
            edge = Edge.of(name, layer.shape, name in followed)
        else:
            continue
        if layer.precision.block or (edge.dim and edge.split != "experts"):  # vLLM pads experts that have groups
            block = layer.precision.block or (1, layer.precision.group or 1)
            kinds.setdefault(_Blocked(edge, block), []).append(layer.weight.name)
    return kinds


def _has_blocks(layer: StoredLayer) -> bool:
    if not layer.served or layer.ignored or layer.own_layout or not layer.weight or not layer.precision:
        return False
    return layer.stored != "float" and bool(layer.precision.block or layer.precision.group)
