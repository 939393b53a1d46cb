"""Blocks and groups of scales that fusing or tensor parallelism would cut, and the ways out."""

from collections.abc import Iterator
from typing import NamedTuple

from ckptsync.checkpoint.files import as_meta
from ckptsync.checkpoint.findings import Finding, error, finding
from ckptsync.checkpoint.names import FUSED_INTO, PROJECTIONS, experts_of
from ckptsync.checkpoint.recipe import BLOCK_SIDES, Block, Edge, Sharding, pattern_of
from ckptsync.checkpoint.stacks import find_stacks
from ckptsync.doctor.checkpoint import Checkpoint
from ckptsync.doctor.fused import fused_parts
from ckptsync.doctor.layers import Layer

CODE = "block-cut"
MAX_TP = 128

_LEAVE_ODD_LAYERS = (
    "Run `ckptsync quantize` or `ckptsync serve` on the BF16 model. They leave small or odd layers in BF16, and keep "
    "128x128 blocks wherever the large matrices allow."
)


class _Blocked(NamedTuple):
    """Matrices that are cut alike. A group is a block of one row."""

    edge: Edge
    block: Block


def check_blocks(checkpoint: Checkpoint, sharding: Sharding) -> Iterator[Finding]:
    heads, tp = checkpoint.dimensions("num_attention_heads"), sharding.tensor_parallel
    sharding = sharding._replace(kv_heads=checkpoint.dimensions("num_key_value_heads") or None)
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
    ways = [f"Tensor-parallel sizes that work: {', '.join(map(str, sizes))}."] if sizes else []
    if heads % tp or not _shares_kv_heads(checkpoint, tp):
        key = "num_attention_heads" if heads % tp else "num_key_value_heads"
        message = f"{key} is {checkpoint.dimensions(key)}, which {tp} ranks cannot share evenly."
        yield error("tp-size", key, message, ways[0] if ways else "Choose a size that divides it.")
        return
    if is_uncut(sharding._replace(expert_parallel=True)):
        ways.append("With --enable-expert-parallel, vLLM keeps experts whole, and this size works.")

    for (edge, block), names in kinds.items():
        if not edge.cuts(block, sharding):
            continue
        piece, unit = edge.piece(sharding), ("rows", "columns")[edge.dim]
        finer = checkpoint.quant.method == "fp8" and edge.finer_side(block, sharding)
        if edge.cuts(block, Sharding()):
            cause, cure = f"has {edge.size} {unit} and another part follows it in a fused layer", _LEAVE_ODD_LAYERS
        else:
            cause = f"has {edge.size} {unit}, or {piece} on each of {edge.size // max(piece, 1)} ranks"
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
    """The flags under which ckptsync's own blocks are not cut. They change the weights, so all replicas need them."""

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
    layers = {_fused_name(pattern_of(name)) for name in cut}
    kept = sorted(pattern for pattern in patterns if _fused_name(pattern) in layers)
    if len(kept) < len(patterns):
        flags.insert(0, " ".join(f"--keep '{pattern}'" for pattern in kept))
    return f"Or serve the BF16 model, and give every replica {', or '.join([*flags, '--format bf16'])}."


def _fused_name(weight: str) -> str:
    """vLLM holds the parts of a fused layer in one format, as it does all experts of a layer."""
    parent, _, projection = weight.removesuffix(".weight").rpartition(".")
    return experts_of(weight) or f"{parent}.{FUSED_INTO.get(projection, projection)}"


def of_unknown_sharding(checkpoint: Checkpoint) -> list[str]:
    """The weights in blocks or groups of which the names and shapes do not tell how vLLM shards them."""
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
    heads = 0 if checkpoint.dimensions("kv_lora_rank") else checkpoint.dimensions("num_key_value_heads")
    return heads % ranks == 0 or ranks % heads == 0


def _kinds(checkpoint: Checkpoint) -> dict[_Blocked, list[str]]:
    """The names of the weights of each."""
    layers = {name: layer for name, layer in checkpoint.layers.items() if _has_blocks(layer)}
    followed = {part.name for parts in fused_parts(layers) for part in parts[:-1]}
    stacked = {
        w.name: as_meta(w) for own in layers.values() if (w := own.weight) and len(w.shape) == 3 and own.stored == "fp8"
    }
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


def _has_blocks(layer: Layer) -> bool:
    if not layer.served or layer.ignored or layer.own_layout or not layer.weight or not layer.precision:
        return False
    return layer.stored != "float" and bool(layer.precision.block or layer.precision.group)
