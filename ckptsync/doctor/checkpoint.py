"""Working out what a path or a Hub id stands for, and reading its config and headers."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckptsync.checkpoint.choice import ADAPTER
from ckptsync.checkpoint.config import CONFIG, MODELOPT_CONFIG
from ckptsync.checkpoint.contents import read_contents
from ckptsync.checkpoint.documents import check_encoding, read_config, read_object
from ckptsync.checkpoint.findings import Finding, error, warning
from ckptsync.checkpoint.repos import Folder, HubRepo, Repo
from ckptsync.checkpoint.shards import INDEX, FileTensor, siblings
from ckptsync.doctor.layers import Dimensions, StoredLayer, gather, implied
from ckptsync.doctor.quantization import BadSetting, Quantization, read_quantization
from ckptsync.errors import InputError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[^/]+)?(/[^/]+)*")
_MODEL_KEYS = {"model_type", "architectures", "hidden_size", "text_config", "quantization_config", "compression_config"}


@dataclass(frozen=True)
class Subject:
    """The files to examine. Nothing has been parsed."""

    repo: Repo
    config: str | None = None
    gguf: list[str] = field(default_factory=list)
    file: str | None = None  # if one file was given and not a folder

    @property
    def folder(self) -> Path:
        if not isinstance(self.repo, Folder):
            raise InputError("--fix works on local files. Fetch the model with `hf download`, and give its folder.")
        return self.repo.path


@dataclass
class Checkpoint:
    """A checkpoint's config and headers, parsed for the checks."""

    subject: Subject
    config: dict[str, Any]  # with ModelOpt's side file as its quantization_config, if it has none of its own
    from_side_file: bool
    quant: Quantization
    dimensions: Dimensions
    tensors: dict[str, FileTensor]
    layers: dict[str, StoredLayer]
    faults: list[Finding]  # met while reading

    @property
    def whole(self) -> bool:
        """Whether all files were read, so that a tensor which was not found is really missing."""
        return bool(self.tensors) and not any(fault.code.startswith("shard-") for fault in self.faults)


def find(path: str) -> Subject:
    """Works out which files a folder, a file or a Hub id stands for."""
    repo: Repo
    if os.path.isdir(path):
        repo, file = Folder(Path(path)), None
    elif os.path.isfile(path):
        repo, file = Folder(Path(path).parent), Path(path).name
    elif os.path.islink(path) and not os.path.exists(path):
        raise InputError(f"{path} is a link to {os.readlink(path)}, which is not there. Download it again.")
    elif os.path.exists(path):
        raise InputError(f"{path} is neither a regular file nor a folder. Save it as a file first.")
    elif _HUB_ID.fullmatch(path) and not (path.count("/") == 1 and path.endswith((".json", ".gguf", ".safetensors"))):
        repo = HubRepo(path)
        file = repo.file
    else:
        raise InputError(f"{path} does not exist. Give a folder, a config, a GGUF file, or a Hub id as OWNER/NAME.")
    return _in_folder(repo) if file is None else _in_file(repo, file)


def _in_file(repo: Repo, file: str) -> Subject:
    if (size := repo.size(file)) is None:
        raise InputError(f"{repo.locate(file)} does not exist. Check the name, or give its folder.")
    head = repo.read(file, 0, min(size, 9))
    if file.lower().endswith(".gguf") or head.startswith(b"GGUF"):
        return Subject(repo, gguf=siblings(file), file=file)
    if file.endswith(".safetensors") or head[4:] == b"\0\0\0\0{":
        return Subject(repo, file=file)
    return Subject(repo, config=file, file=file)


def _in_folder(repo: Repo) -> Subject:
    names = repo.names()
    shards = any(name.endswith(".safetensors") or name in (INDEX, ADAPTER) for name in names)
    config = CONFIG if CONFIG in names else None
    ggufs = sorted({siblings(name)[0] for name in names if name.endswith(".gguf") and "mmproj" not in name})
    if ggufs and not shards:
        if len(ggufs) > 1:
            raise InputError(f"{repo.locate('')} holds {len(ggufs)} GGUF models. Name one: {repo.locate(ggufs[0])}")
        return Subject(repo, gguf=siblings(ggufs[0]))
    if not config and not shards:
        raise InputError(
            f"{repo.locate('')} holds no {CONFIG}, safetensors file or GGUF file. Give the model's own folder."
        )
    return Subject(repo, config)


def read_checkpoint(subject: Subject, overrides: dict[str, Any], weights: bool = True) -> Checkpoint:
    config, side = _read_config(subject, overrides)
    from_side_file = side is not None
    tensors, faults = _read_weights(subject, config) if weights else ({}, [])
    for name in {subject.config, side}:
        if name:
            faults += check_encoding(subject.repo, name)
    quant = Quantization("unknown")
    try:
        if subject.config:
            quant = read_quantization(config, MODELOPT_CONFIG if from_side_file else None)
    except BadSetting as why:
        message = f"{why.key} is not valid. {str(why).rstrip('.')}."
        faults.append(error("config-invalid", why.key, message, "Correct the key, or export the model again."))
    dimensions = Dimensions(config)
    layers = gather(tensors, quant, dimensions) if tensors else implied(quant, dimensions)
    return Checkpoint(subject, config, from_side_file, quant, dimensions, tensors, layers, faults)


def _read_config(subject: Subject, overrides: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
    if not subject.config:
        return {}, None
    content = read_object(subject.repo, subject.file) if subject.file else {}
    if subject.file and _MODEL_KEYS.isdisjoint(content):
        if "quantization" in content:  # the side file itself
            return {"quantization_config": content}, subject.file
        raise InputError(f"{subject.repo.locate(subject.file)} is not a model's config: it has no model_type.")
    return read_config(subject.repo, overrides, subject.config)


def _read_weights(subject: Subject, config: dict[str, Any]) -> tuple[dict[str, FileTensor], list[Finding]]:
    if subject.file and subject.config:
        return {}, []
    repo = subject.repo
    files, tensors, faults = read_contents(repo, config, subject.file)
    if not files and not faults:
        message = f"{repo.locate('')} holds no safetensors file, so only its config was checked."
        cure = "Download the weights, or save them as safetensors."
        return {}, [warning("no-weights", repo.locate(""), message, cure)]
    if subject.file and faults and faults[0].code == "shard-unreadable":
        raise InputError(f"{faults[0].message.replace(subject.file, repo.locate(subject.file), 1)} {faults[0].cure}")
    if not subject.config and not subject.file:
        message = f"{repo.locate('')} has no {CONFIG}, so its tensors were checked only against each other."
        faults.append(warning("no-config", CONFIG, message, f"Put the model's {CONFIG} beside the weights."))
    return tensors, faults
