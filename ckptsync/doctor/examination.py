"""Running every check."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ckptsync.checkpoint.findings import Finding, merged
from ckptsync.checkpoint.inquiry import Review
from ckptsync.checkpoint.recipe import UNSHARDED, Sharding
from ckptsync.checkpoint.syncable import why_not_syncable
from ckptsync.doctor.architecture import Comparison, ask_vllm, check_architecture
from ckptsync.doctor.blocks import check_blocks
from ckptsync.doctor.checkpoint import Checkpoint, Subject, read_checkpoint
from ckptsync.doctor.fused import check_fused, mixed_layers
from ckptsync.doctor.quantization import Quantization
from ckptsync.doctor.scales import Ranges, check_input_scales, check_kv_scales, check_weight_scales, read_scales
from ckptsync.doctor.settings import check_settings
from ckptsync.doctor.tensors import check_tensors
from ckptsync.doctor.values import Progress, check_stretches, check_values


@dataclass(frozen=True, kw_only=True)
class Options:
    sharding: Sharding = UNSHARDED
    kv_cache_dtype: str = "auto"
    deep: bool = False
    compare: bool = False  # compare the tensors with vLLM's own model. A sync need not: it has a live one.
    trust_remote_code: bool = False
    weights: bool = True  # or else only the config is read
    overrides: dict[str, Any] = field(default_factory=dict)  # of the config's keys
    ignored: Callable[[str], bool] = lambda name: False  # names that a sync leaves out, whose faults do not count
    progress: Progress = lambda done, total: None


@dataclass(frozen=True)
class Diagnosis:
    quant: Quantization
    findings: list[Finding]
    read: str  # how much of the checkpoint was read, as a phrase
    why_not_syncable: str | None
    unchecked: list[str]  # a sentence for each thing that could not be checked

    def as_json(self) -> dict[str, Any]:
        findings = [each.as_json() for each in self.findings]
        return {"scheme": self.quant.as_json(), "findings": findings, "unchecked": self.unchecked}


def examine(subject: Subject, options: Options) -> Diagnosis:
    """Runs every check. It raises InputError if there is nothing readable to examine."""
    if subject.gguf:
        from ckptsync.doctor.gguf_files import check_model, read_model

        model = read_model(subject)
        findings = merged(check_model(model, options.deep, options.progress))
        read = f"{'the values' if options.deep else 'the headers'} of {len(model.tensors):,} tensors"
        unchecked = ["The tensors of a GGUF file are not compared with what the architecture needs."]
        no_sync = "It does not read GGUF. Serve the safetensors checkpoint."
        return Diagnosis(model.quant, findings, read, no_sync, unchecked)

    checkpoint = read_checkpoint(subject, options.overrides, options.weights)
    scales, total = read_scales(checkpoint, options.deep, options.progress)
    comparison = Comparison(Review("vLLM was not asked"), [])
    if options.compare:
        comparison = ask_vllm(checkpoint, options.sharding, options.trust_remote_code)
    found = _findings(checkpoint, scales, comparison, options)
    findings = merged(each for each in found if not all(map(options.ignored, each.names)))
    count, unchecked = len(checkpoint.tensors), list(comparison.unchecked)
    if len(scales) < total:
        unchecked.append(f"The values of {total - len(scales):,} scales were not read.")
    if not count:
        read = "the config only"
    elif options.deep:
        read = f"the values of {count:,} tensors"
    else:
        read = f"the headers of {count:,} tensors, and the values of {len(scales):,} scales"
        if len(scales) < total:
            read += f" out of {total:,} (--deep reads all)"
    unknown = checkpoint.quant.method == "unknown"
    reason = "That takes a valid config.json to tell." if unknown else why_not_syncable(checkpoint.config)
    return Diagnosis(checkpoint.quant, findings, read, reason, unchecked)


def _findings(checkpoint: Checkpoint, scales: Ranges, comparison: Comparison, options: Options) -> Iterator[Finding]:
    mixed = mixed_layers(checkpoint)
    yield from checkpoint.faults
    yield from check_settings(checkpoint.quant, options.kv_cache_dtype)
    by_rules = [
        *check_fused(checkpoint, mixed),
        *check_tensors(checkpoint, reported={part.name for parts in mixed for part in parts}),
        *check_input_scales(checkpoint, scales),
    ]
    cuts = list(check_blocks(checkpoint, options.sharding))
    if comparison.cut and all(each.code == comparison.cut.code for each in cuts):
        cuts = [comparison.cut]  # its ways out allow for every layer
    yield from check_architecture(checkpoint, comparison.review, by_rules + cuts)
    yield from check_weight_scales(checkpoint, scales)
    yield from check_kv_scales(checkpoint, scales, options.kv_cache_dtype)
    if options.deep:
        yield from check_values(checkpoint, set(scales), options.progress)
        yield from check_stretches(checkpoint)
