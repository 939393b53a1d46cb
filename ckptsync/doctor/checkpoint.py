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
from ckptsync.checkpoint.shards import INDEX, Tensor, siblings
from ckptsync.checkpoint.stores import Folder, Hub, Store
from ckptsync.doctor.layers import Dimensions, Layer, gather, implied
from ckptsync.doctor.scheme import BadSetting, Scheme, read_scheme
from ckptsync.errors import InputError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[^/]+)?(/[^/]+)*")
_MODEL_KEYS = {"model_type", "architectures", "hidden_size", "text_config", "quantization_config", "compression_config"}


@dataclass(frozen=True)
class Source:
    """The files to examine. Nothing has been parsed."""

    store: Store
    config: str | None = None
    gguf: list[str] = field(default_factory=list)
    file: str | None = None  # if one file was given and not a folder


@dataclass
class Checkpoint:
    source: Source
    config: dict[str, Any]  # with ModelOpt's side file as its quantization_config, if it has none of its own
    from_side_file: bool
    scheme: Scheme
    dimensions: Dimensions
    tensors: dict[str, Tensor]
    layers: dict[str, Layer]
    faults: list[Finding]  # met while reading

    @property
    def whole(self) -> bool:
        """Whether the absence of a tensor means anything."""
        return bool(self.tensors) and not any(fault.code.startswith("shard-") for fault in self.faults)


def find(path: str) -> Source:
    store: Store
    if os.path.isdir(path):
        store, file = Folder(Path(path)), None
    elif os.path.isfile(path):
        store, file = Folder(Path(path).parent), Path(path).name
    elif os.path.islink(path) and not os.path.exists(path):
        raise InputError(f"{path} is a link to {os.readlink(path)}, which is not there. Download it again.")
    elif os.path.exists(path):
        raise InputError(f"{path} is neither a regular file nor a folder. Save it as a file first.")
    elif _HUB_ID.fullmatch(path) and not (path.count("/") == 1 and path.endswith((".json", ".gguf", ".safetensors"))):
        store = Hub(path)
        file = store.file
    else:
        raise InputError(f"{path} does not exist. Give a folder, a config, a GGUF file, or a Hub id as OWNER/NAME.")
    return _in_folder(store) if file is None else _in_file(store, file)


def _in_file(store: Store, file: str) -> Source:
    if (size := store.size(file)) is None:
        raise InputError(f"{store.locate(file)} does not exist. Check the name, or give its folder.")
    head = store.read(file, 0, min(size, 9))
    if file.lower().endswith(".gguf") or head.startswith(b"GGUF"):
        return Source(store, gguf=siblings(file), file=file)
    if file.endswith(".safetensors") or head[4:] == b"\0\0\0\0{":
        return Source(store, file=file)
    return Source(store, config=file, file=file)


def _in_folder(store: Store) -> Source:
    names = store.names()
    shards = any(name.endswith(".safetensors") or name in (INDEX, ADAPTER) for name in names)
    config = CONFIG if CONFIG in names else None
    ggufs = sorted({siblings(name)[0] for name in names if name.endswith(".gguf") and "mmproj" not in name})
    if ggufs and not shards:
        if len(ggufs) > 1:
            raise InputError(f"{store.locate('')} holds {len(ggufs)} GGUF models. Name one: {store.locate(ggufs[0])}")
        return Source(store, gguf=siblings(ggufs[0]))
    if not config and not shards:
        raise InputError(
            f"{store.locate('')} holds no {CONFIG}, safetensors file or GGUF file. Give the model's own folder."
        )
    return Source(store, config)


def read_checkpoint(source: Source, overrides: dict[str, Any], weights: bool = True) -> Checkpoint:
    config, side = _read_config(source, overrides)
    from_side_file = side is not None
    tensors, faults = _read_weights(source, config) if weights else ({}, [])
    for name in {source.config, side}:
        faults += check_encoding(source.store, name) if name else ()
    try:
        scheme = (
            read_scheme(config, MODELOPT_CONFIG if from_side_file else None) if source.config else Scheme("unknown")
        )
    except BadSetting as why:
        scheme = Scheme("unknown")
        message = f"{why.key} is not valid. {str(why).rstrip('.')}."
        faults.append(error("config-invalid", why.key, message, "Correct the key, or export the model again."))
    dimensions = Dimensions(config)
    layers = gather(tensors, scheme, dimensions) if tensors else implied(scheme, dimensions)
    return Checkpoint(source, config, from_side_file, scheme, dimensions, tensors, layers, faults)


def _read_config(source: Source, overrides: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
    if not source.config:
        return {}, None
    if source.file and not (content := read_object(source.store, source.file)).keys() & _MODEL_KEYS:
        if "quantization" in content:  # the side file itself
            return {"quantization_config": content}, source.file
        raise InputError(f"{source.store.locate(source.file)} is not a model's config: it has no model_type.")
    return read_config(source.store, overrides, source.config)


def _read_weights(source: Source, config: dict[str, Any]) -> tuple[dict[str, Tensor], list[Finding]]:
    if source.file and source.config:
        return {}, []
    store = source.store
    files, tensors, faults = read_contents(store, config, source.file)
    if not files and not faults:
        message = f"{store.locate('')} holds no safetensors file, so only its config was checked."
        return {}, [
            warning("no-weights", store.locate(""), message, "Download the weights, or save them as safetensors.")
        ]
    if source.file and faults and faults[0].code == "shard-unreadable":
        raise InputError(f"{faults[0].message.replace(source.file, store.locate(source.file), 1)} {faults[0].cure}")
    if not source.config and not source.file:
        message = f"{store.locate('')} has no {CONFIG}, so its tensors were checked only against each other."
        faults.append(warning("no-config", CONFIG, message, f"Put the model's {CONFIG} beside the weights."))
    return tensors, faults
