"""Writing the repaired copy. It appears whole and free of errors, or not at all."""

import os
import re
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from ckptsync.checkpoint.config import MODELOPT_CONFIG, stated_rounding
from ckptsync.checkpoint.documents import read_object
from ckptsync.checkpoint.draft import check_vacant, draft_of, write_json
from ckptsync.checkpoint.files import open_shard
from ckptsync.checkpoint.findings import EXPORT_AGAIN, Finding
from ckptsync.checkpoint.repos import Folder
from ckptsync.checkpoint.shards import INDEX, read_shards
from ckptsync.doctor import fused
from ckptsync.doctor.checkpoint import Checkpoint, Subject, find, read_checkpoint
from ckptsync.doctor.examination import Diagnosis, Options, examine
from ckptsync.doctor.layers import StoredLayer
from ckptsync.doctor.repairs import Remedy, find_remedy, scale_grid
from ckptsync.errors import InputError, SyncError, describe

_OTHER_WEIGHTS = re.compile(
    r"((pytorch_)?model|(original/)?consolidated)[-.\dof]*\.(safetensors|bin|pth?)(\.index\.json)?"
)


class NoCure(SyncError):
    """An error has no certain repair. Nothing was written."""


class Repaired(NamedTuple):
    costs: list[str]
    diagnosis: Diagnosis  # of the copy


def check_destination(subject: Subject, dst: Path) -> None:
    given, target = (subject.folder / (subject.file or "")).resolve(), dst.resolve()
    if target.is_relative_to(given):
        raise InputError(f"{dst} is the input or lies in it, and the input is never touched. Choose another place.")
    check_vacant(dst)


def fix(subject: Subject, diagnosis: Diagnosis, dst: Path, options: Options) -> Repaired | None:
    """Writes a repaired copy to `dst`. Returns None, and writes nothing, if there is nothing to repair.

    If the subject is a single file and `dst` has the same suffix, `dst` becomes a file and not a folder.
    """
    check_destination(subject, dst)
    costs, cured, write = _gguf_repairs(subject) if subject.gguf else _repairs(subject, diagnosis, options)
    _refuse([each for each in diagnosis.findings if each.code not in cured], "cannot be repaired")
    if not costs:
        return None
    suffix = Path(subject.file or "").suffix
    is_lone_file = bool(suffix) and dst.suffix == suffix and len(subject.gguf) <= 1 and not dst.is_dir()
    with draft_of(dst.resolve()) as draft:
        write(draft)
        written = draft / (subject.file or "")
        after = examine(find(str(written)), options)
        _refuse(after.findings, "would remain after the repairs")
        (written if is_lone_file else draft).replace(dst.resolve())
    return Repaired(costs, after)


def _refuse(findings: list[Finding], state: str) -> None:
    if errors := [each for each in findings if each.severity == "error"]:
        codes = ", ".join(dict.fromkeys(each.code for each in errors))
        raise NoCure(
            f"Nothing was written, because {codes} {state}: the data is lost, or the cure is not certain. "
            f"{errors[0].message}"
        )


_Repairs = tuple[list[str], set[str], Callable[[Path], None]]  # the costs, the codes cured, and the writer


def _gguf_repairs(subject: Subject) -> _Repairs:
    from ckptsync.doctor.gguf_files import read_model, widened, widened_bytes, write_file

    model = read_model(subject)
    types = widened(model)
    parts = [model.tensors[name] for name in types]
    growth = sum(widened_bytes(part, types[part.name]) - part.nbytes for part in parts)
    cost = (
        f"Dequantized {len(parts):,} part(s) of fused layers to {' or '.join(sorted(set(types.values())))}. They take "
        f"{growth / 1e6:,.1f} MB more. They keep the error of their quantization, and gain only that of one rounding."
    )

    def write(draft: Path) -> None:
        _copy_companions(subject, draft, subject.gguf)
        for file in subject.gguf:
            with open(draft / file, "wb") as output:
                write_file(model, file, types, output)

    return [cost] if parts else [], {fused.CODE}, write


def _repairs(subject: Subject, diagnosis: Diagnosis, options: Options) -> _Repairs:
    checkpoint = read_checkpoint(subject, options.overrides)
    remedy = find_remedy(checkpoint, diagnosis.findings)
    return remedy.costs, remedy.cured, lambda draft: _write_checkpoint(checkpoint, remedy, draft, options)


def _copy_companions(subject: Subject, draft: Path, skip: Collection[str]) -> None:
    """Copies the tokenizer, the model's code and the like. Other copies of the weights are unrepaired, and stay."""
    if subject.file:
        return
    for folder, folders, files in os.walk(subject.folder):
        folders[:] = [name for name in folders if name[0] != "."]
        inside = Path(folder).relative_to(subject.folder)
        (draft / inside).mkdir(exist_ok=True)
        for name in files:
            left = name[0] == "." or str(inside / name) in skip or _OTHER_WEIGHTS.fullmatch(str(inside / name))
            if not left and os.path.isfile(Path(folder, name)):
                shutil.copyfile(Path(folder, name), draft / inside / name)


def _write_checkpoint(checkpoint: Checkpoint, remedy: Remedy, draft: Path, options: Options) -> None:
    subject = checkpoint.subject
    files = sorted({tensor.file for tensor in checkpoint.tensors.values()})
    _copy_companions(subject, draft, {*files, MODELOPT_CONFIG} if checkpoint.quant.method == "modelopt" else files)
    if subject.config:
        write_json(draft / subject.config, remedy.config)
    if remedy.side_config:
        write_json(draft / MODELOPT_CONFIG, remedy.side_config)

    changed = {checkpoint.tensors[name].file for name in (*remedy.dropped, *remedy.widened)}
    for done, file in enumerate(files):
        options.progress(done, len(files))
        (draft / file).parent.mkdir(parents=True, exist_ok=True)
        if file in changed:
            _rewrite_shard(checkpoint, remedy, file, draft)
        else:
            shutil.copyfile(subject.folder / file, draft / file)
    if not subject.file and INDEX in subject.repo.names():
        index, written = read_object(subject.repo, INDEX), read_shards(Folder(draft), files, {})[0]
        index["weight_map"] = {name: written[name].file for name in sorted(written)}
        metadata = index["metadata"] if isinstance(index.get("metadata"), dict) else {}
        index["metadata"] = metadata | {"total_size": sum(each.nbytes for each in written.values())}
        write_json(draft / INDEX, index)


def _rewrite_shard(checkpoint: Checkpoint, remedy: Remedy, file: str, draft: Path) -> None:
    source, tensors = checkpoint.subject.folder / file, {}
    with open_shard(source) as shard:
        for name, tensor in checkpoint.tensors.items():
            if tensor.file != file:
                continue
            if layer := remedy.widened.get(name):
                tensors[f"{layer.name}.weight"] = _dequantized(checkpoint, layer)
            elif name not in remedy.dropped:
                tensors[name] = shard.map(tensor)
    with safe_open(source, "pt", backend="pread") as header:
        metadata = header.metadata()
    (draft / file).touch()
    mode = (draft / file).stat().st_mode  # safetensors makes its files private
    save_file(tensors, draft / file, metadata)
    (draft / file).chmod(mode)


def _load(checkpoint: Checkpoint, name: str) -> torch.Tensor:
    tensor = checkpoint.tensors[name]
    with open_shard(checkpoint.subject.folder / tensor.file) as shard:
        return shard.read(tensor)


def _dequantized(checkpoint: Checkpoint, layer: StoredLayer) -> torch.Tensor:
    assert layer.weight
    assert layer.scale
    if layer.stored == "fp8":
        weight, (grid, block) = _load(checkpoint, layer.weight.name).float(), scale_grid(layer)
        scale = _load(checkpoint, layer.scale.name)
        scale = (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float().reshape(grid)
        rows, columns = (torch.arange(size) // side for size, side in zip(weight.shape, block, strict=True))
        weight *= scale[rows][:, columns]
    else:
        weight = _decompressed(checkpoint, layer)
    weight = weight.to(getattr(torch, stated_rounding(checkpoint.config))).contiguous()
    if not weight.isfinite().all():
        raise NoCure(
            f"Nothing was written, because {layer.weight.name} holds values that are not finite. {EXPORT_AGAIN}"
        )
    return weight


def _decompressed(checkpoint: Checkpoint, layer: StoredLayer) -> torch.Tensor:
    """Unpacks a compressed-tensors weight with that library."""
    from compressed_tensors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    assert layer.precision
    quant, prefix = checkpoint.quant, f"{layer.name}."
    groups = [group for group in quant.settings["config_groups"].values() if group.get("weights")]
    group = next(group for group, rule in zip(groups, quant.rules, strict=True) if rule.precision == layer.precision)
    state = {
        name.removeprefix(prefix): _load(checkpoint, name) for name in checkpoint.tensors if name.startswith(prefix)
    }
    try:
        compressor = BaseCompressor.get_value_from_registry(group.get("format") or quant.settings["format"])
        arguments = QuantizationScheme(targets=["Linear"], weights=group["weights"])
        weight: torch.Tensor = compressor.decompress(state, arguments)["weight"]
    except Exception as error:
        raise NoCure(
            f"Nothing was written, because compressed-tensors cannot unpack {layer.name} ({describe(error)})."
        ) from error
    return weight
