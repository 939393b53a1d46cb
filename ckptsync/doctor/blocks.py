"""Blocks and groups of scales that fusing or tensor parallelism would cut."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ckptsync.checkpoint.findings import Finding, error, finding
from ckptsync.checkpoint.names import experts_of
from ckptsync.checkpoint.projections import SHARDED_BY_COLUMNS, SHARDED_BY_ROWS
from ckptsync.checkpoint.recipe import BLOCK_SIDES, FINEST_EXPERT_GRID, Sharding
from ckptsync.doctor.checkpoint import Checkpoint
from ckptsync.doctor.fused import stacks
from ckptsync.doctor.layers import Layer

MAX_TP = 128


class _Edge(NamedTuple):
    """A side of a matrix that has to end on a block's edge. Layers of one shape share it."""

    size: int
    side: int  # of a block, along this dimension
    unit: str
    split: str  # over what: "ranks", "kv heads", "experts", "shared experts", or "nothing"
    fused: bool  # another part follows it
    refinable: bool  # vLLM can repeat its scales over a finer grid

    def piece(self, sharding: Sharding) -> int:
        tp = sharding.tensor_parallel
        shards = {
            "ranks": tp,
            "kv heads": min(tp, sharding.kv_heads or tp),  # ranks share a kv head rather than split it
            "experts": sharding.expert_shards,
            "shared experts": 1 if sharding.expert_parallel and sharding.data_parallel > 1 else tp,
        }
        return self.size // shards.get(self.split, 1)

    def is_cut(self, sharding: Sharding, side: int | None = None) -> bool:
        piece = self.piece(sharding)
        return bool(piece % (side or self.side)) and (self.fused or piece != self.size)


def check_blocks(checkpoint: Checkpoint, sharding: Sharding) -> Iterator[Finding]:
    heads, tp = checkpoint.dimensions("num_attention_heads"), sharding.tensor_parallel
    sharding = sharding._replace(kv_heads=checkpoint.dimensions("num_key_value_heads") or None)
    edges = _edges(checkpoint)
    sizes = [
        size
        for size in range(1, MAX_TP + 1)
        if (heads % size == 0 if heads else size.bit_count() == 1)
        and _shares_kv_heads(checkpoint, size)
        and not any(edge.is_cut(sharding._replace(tensor_parallel=size)) for edge in edges)
    ]
    working = f"Tensor-parallel sizes that work: {', '.join(map(str, sizes))}. " if sizes else ""
    if heads % tp or not _shares_kv_heads(checkpoint, tp):
        key = "num_attention_heads" if heads % tp else "num_key_value_heads"
        message = f"{key} is {checkpoint.dimensions(key)}, which {tp} ranks cannot share evenly."
        yield error("tp-size", key, message, working.strip() or "Choose a size that divides it.")
        return

    sides = [side for side in BLOCK_SIDES if not any(edge.is_cut(sharding, side) for edge in edges)]
    if sides:
        working += f"Block or group sizes that work, if the model is quantized again: {', '.join(map(str, sides))}. "
    for edge, names in edges.items():
        if not edge.is_cut(sharding):
            continue
        piece, cure = edge.piece(sharding), working
        if piece == edge.size:
            cause = f"has {edge.size} {edge.unit} and another part follows it in a fused layer"
        else:
            cause = f"has {edge.size} {edge.unit}, or {piece} on each of {edge.size // max(piece, 1)} ranks"
            cure += "With --enable-expert-parallel, vLLM keeps experts whole." * (edge.split == "experts")
        finer = math.gcd(piece, edge.side)
        refined = edge.refinable and finer >= FINEST_EXPERT_GRID
        effect = (
            f"vLLM copes by repeating the scales over {finer}x{finer} blocks, which only its Triton kernels take"
            if refined
            else "vLLM refuses that, or applies the wrong scales in silence"
        )
        for name in names:
            message = f"{name} {cause}, which cuts a block of {edge.side}. {effect}."
            cure = cure.strip() or "Leave these layers unquantized."
            yield finding("warning" if refined else "error", "block-cut", name, message, cure)


def _shares_kv_heads(checkpoint: Checkpoint, ranks: int) -> bool:
    heads = 0 if checkpoint.dimensions("kv_lora_rank") else checkpoint.dimensions("num_key_value_heads")
    return heads % ranks == 0 or ranks % heads == 0


def _edges(checkpoint: Checkpoint) -> dict[_Edge, list[str]]:
    layers = {name: layer for name, layer in checkpoint.layers.items() if _has_blocks(layer)}
    followed = {part.name for parts in stacks(layers) for part in parts[:-1]}
    edges: dict[_Edge, list[str]] = {}
    for name, layer in layers.items():
        shape, format, projection = layer.shape, layer.format, layer.projection
        assert format
        assert layer.weight
        dim, routed = int(projection in SHARDED_BY_COLUMNS), experts_of(name)
        if not shape or not (format.block or (dim and not routed)):  # vLLM pads experts that have groups
            continue
        block = format.block or (1, format.group or 1)
        split = (
            "kv heads" if projection in ("k_proj", "v_proj") else "shared experts" if ".shared_" in name else "ranks"
        )
        split = "nothing" if not (dim or projection in SHARDED_BY_ROWS) else "experts" if routed else split
        aligned = block[0] == block[1] and not any(size % block[0] for size in shape)
        refinable = bool(routed) and aligned and checkpoint.scheme.method == "fp8"
        edge = _Edge(shape[dim], block[dim], ("rows", "columns")[dim], split, name in followed, refinable)
        edges.setdefault(edge, []).append(layer.weight.name)
    return edges


def _has_blocks(layer: Layer) -> bool:
    if not layer.served or layer.ignored or layer.own_layout or not layer.weight or not layer.format:
        return False
    return layer.stored != "float" and bool(layer.format.block or layer.format.group)
