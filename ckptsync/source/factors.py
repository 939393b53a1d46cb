"""A layer's adapters as the two factors that an engine's LoRA slot holds, with the roundings of vLLM's loader."""

from collections.abc import Iterable, Sequence

import torch
from torch.nn.functional import pad

from ckptsync.errors import UnsupportedError
from ckptsync.source.lora import Adapter
from ckptsync.weights.slice import Slice

RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # that a slot can have
OR_MERGE = "To have the adapter merged into the weights, start the engine without --enable-lora."


def adaptable_layer(name: str) -> str | None:
    """The name of the layer whose weight the tensor `name` is, or None if it is no weight."""
    layer, _, last = name.rpartition(".")
    return layer if last in ("weight", "weight_packed") else None


def factor_names(layer: str, slot: str) -> tuple[str, str]:
    """The names of a layer's A and B in a slot. They include the slot, since its rank and dtype shape the values."""
    return f"{layer}.lora_A.{slot}", f"{layer}.lora_B.{slot}"


def is_factor(name: str, slots: Iterable[str]) -> bool:
    return any(slot and name.endswith(factor_names("", slot)) for slot in slots)


def factors(name: str, adapters: Sequence[Adapter], down: Slice, up: Slice) -> tuple[torch.Tensor, torch.Tensor]:
    """A layer's A, and B times the scaling. Several adapters lie side by side along the rank, padded with zeros."""
    dtype, room = down.torch_dtype, down.shape[0]
    if not adapters:
        return torch.zeros(down.shape, dtype=dtype, device="cpu"), torch.zeros(up.shape, dtype=dtype, device="cpu")
    if any(adapter.transposed for adapter in adapters):
        raise no_room(name)
    a = _joined([adapter.a.to(dtype) for adapter in adapters if adapter.a is not None], 0)
    b = _joined([adapter.b.to(dtype) * adapter.scaling for adapter in adapters], 1)
    if (rank := len(a)) > room:
        enough = next((size for size in RANKS if size >= rank), None)
        cure = f"Start it with --max-lora-rank {enough}." if enough else OR_MERGE
        raise UnsupportedError(f"{name} has LoRA of rank {rank}, and the engine's slot holds up to {room}. {cure}")
    return (a, b) if rank == room else (pad(a, (0, 0, 0, room - rank)), pad(b, (0, room - rank)))


def _joined(parts: list[torch.Tensor], dim: int) -> torch.Tensor:
    if len(parts) == 1:
        return parts[0]
    with torch.autocast(parts[0].device.type, enabled=False):
        return torch.cat(parts, dim)


def no_room(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} has an adapter, and the engine's LoRA slot has no room for one there. It takes the language model's "
        "linear layers, if --lora-target-modules lists them, and no embeddings, head or routed experts. Leave this "
        f"layer out of peft's targets. {OR_MERGE}"
    )


def not_merged(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} has an adapter, which replicas with --enable-lora keep apart from the weight. Others, and a store, "
        "would get it merged, which is another policy under the same label. Start all replicas with --enable-lora and "
        "publish without a store, or start none with it."
    )
