"""Running every check."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ckptsync.checkpoint.findings import Finding, merged
from ckptsync.checkpoint.recipe import UNSHARDED, Sharding
from ckptsync.checkpoint.syncable import why_not_syncable
from ckptsync.doctor.blocks import check_blocks
from ckptsync.doctor.checkpoint import Checkpoint, Source, read_checkpoint
from ckptsync.doctor.fused import check_fused, mixed_layers
from ckptsync.doctor.scales import Ranges, check_input_scales, check_kv_scales, check_weight_scales, read_scales
from ckptsync.doctor.scheme import Scheme
from ckptsync.doctor.settings import check_settings
from ckptsync.doctor.tensors import check_tensors
from ckptsync.doctor.values import Progress, check_stretches, check_values
from ckptsync.publish.sources.ignore import Ignore


@dataclass(frozen=True, kw_only=True)
class Options:
    sharding: Sharding = UNSHARDED
    kv_cache_dtype: str = "auto"
    deep: bool = False
    weights: bool = True  # or else only the config is read
    overrides: dict[str, Any] = field(default_factory=dict)  # of the config's keys
    ignore: Ignore = field(default_factory=Ignore)  # what a sync will leave out, so that its faults do not count
    progress: Progress = lambda done, total: None


@dataclass(frozen=True)
class Diagnosis:
    scheme: Scheme
    findings: list[Finding]
    read: str  # how much of the checkpoint
    why_not_syncable: str | None

    def as_json(self) -> dict[str, Any]:
        return {"scheme": self.scheme.as_json(), "findings": [each.as_json() for each in self.findings]}


def examine(source: Source, options: Options) -> Diagnosis:
    """Raises InputError if there is nothing readable to examine."""
    if source.gguf:
        from ckptsync.doctor.gguf_files import check_model, read_model

        model = read_model(source)
        findings = merged(check_model(model, options.deep, options.progress))
        read = f"{'the values' if options.deep else 'the headers'} of {len(model.tensors):,} tensors"
        return Diagnosis(model.scheme, findings, read, "It does not read GGUF. Serve the safetensors checkpoint.")

    checkpoint = read_checkpoint(source, options.overrides, options.weights)
    scales = read_scales(checkpoint, options.deep, options.progress)
    found = _findings(checkpoint, scales.ranges, options)
    findings = merged(each for each in found if not all(_is_ignored(name, options.ignore) for name in each.names))
    count, sampled = len(checkpoint.tensors), len(scales.ranges) < scales.total
    if not count:
        read = "the config only"
    elif options.deep:
        read = f"the values of {count:,} tensors"
    else:
        read = f"the headers of {count:,} tensors, and the values of {len(scales.ranges):,} scales"
        read += f" out of {scales.total:,} (--deep reads all)" * sampled
    unknown = checkpoint.scheme.method == "unknown"
    reason = "That takes a valid config.json to tell." if unknown else why_not_syncable(checkpoint.config)
    return Diagnosis(checkpoint.scheme, findings, read, reason)


def _is_ignored(name: str, ignore: Ignore) -> bool:
    """`name` is that of a tensor, a module or a key."""
    return ignore.tensor(name) or ignore.tensor(f"{name}.weight") or ignore.setting(name)


def _findings(checkpoint: Checkpoint, scales: Ranges, options: Options) -> Iterator[Finding]:
    mixed = mixed_layers(checkpoint)
    yield from checkpoint.faults
    yield from check_settings(checkpoint.scheme, options.kv_cache_dtype)
    yield from check_fused(checkpoint, mixed)
    yield from check_tensors(checkpoint, reported={part.name for parts in mixed for part in parts})
    yield from check_blocks(checkpoint, options.sharding)
    yield from check_weight_scales(checkpoint, scales)
    yield from check_input_scales(checkpoint, scales)
    yield from check_kv_scales(checkpoint, scales, options.kv_cache_dtype)
    if options.deep:
        yield from check_values(checkpoint, set(scales), options.progress)
        yield from check_stretches(checkpoint)
