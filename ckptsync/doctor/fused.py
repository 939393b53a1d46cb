"""Layers that vLLM fuses, and whose parts are not quantized alike."""

from collections.abc import Iterator

from ckptsync.checkpoint.findings import Finding, error
from ckptsync.checkpoint.names import FUSED, FUSED_INTO, PROJECTIONS, experts_of
from ckptsync.doctor.checkpoint import Checkpoint
from ckptsync.doctor.layers import StoredLayer
from ckptsync.errors import listed

CODE = "fused-partly-quantized"
CURE = "Bring the parts to one precision, as --fix does."


def fused_parts(layers: dict[str, StoredLayer]) -> Iterator[list[StoredLayer]]:
    """The parts of each fused matrix, top to bottom. An absent part is simply left out."""
    parents = {name.rpartition(".")[0]: None for name, layer in layers.items() if layer.projection in FUSED_INTO}
    for parent in parents:
        for _, names in FUSED:
            present = (layers.get(f"{parent}.{name}") for name in names)
            parts = [part for part in present if part and part.weight and part.served]
            if len(parts) > 1:
                yield parts


def mixed_layers(checkpoint: Checkpoint) -> list[list[StoredLayer]]:
    """The parts of each fused matrix, or set of experts, that are not all quantized alike."""
    experts: dict[str, list[StoredLayer]] = {}
    for layer in checkpoint.layers.values():
        if layer.weight and layer.served and layer.projection in PROJECTIONS and (key := experts_of(layer.name)):
            experts.setdefault(key, []).append(layer)
    mixed = [parts for parts in experts.values() if len({part.stored for part in parts}) > 1]
    for parts in fused_parts(checkpoint.layers):
        if not experts_of(parts[0].name) and len({_kind(part) for part in parts}) > 1:
            mixed.append(parts)
    return mixed


def _kind(part: StoredLayer) -> tuple[object, ...]:
    return part.stored, None if part.ignored else part.precision


def check_fused(checkpoint: Checkpoint, mixed: list[list[StoredLayer]]) -> Iterator[Finding]:
    for parts in mixed:
        kinds: dict[tuple[object, ...], list[StoredLayer]] = {}
        for part in parts:
            kinds.setdefault(_kind(part), []).append(part)
        odd_first = sorted(kinds.values(), key=len)
        states = "; ".join(
            f"{listed([part.name for part in kind], 2)}: {_state(checkpoint, kind[0])}" for kind in odd_first
        )
        names = [part.weight.name for kind in odd_first for part in kind if part.weight]
        yield error(CODE, names, f"vLLM fuses these into one layer, but they are not quantized alike ({states}).", CURE)


def _state(checkpoint: Checkpoint, part: StoredLayer) -> str:
    assert part.weight
    stored = [part.weight.dtype] if checkpoint.tensors else []
    if part.ignored:
        return " and ".join([*stored, f"listed in {checkpoint.quant.ignore_key}"])
    plain = stored and (part.stored == "float" or not part.precision)
    return stored[0] if plain else " as ".join([*stored, str(part.precision)])
