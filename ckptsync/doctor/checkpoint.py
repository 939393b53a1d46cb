"""Working out what a path or a Hub id stands for, and reading its config and headers."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckptsync.checkpoint.config import MODELOPT_CONFIG, locate_settings
from ckptsync.checkpoint.files import INDEX, MAX_JSON_BYTES, parse_json
from ckptsync.doctor.findings import Finding, error, warning
from ckptsync.doctor.layers import Dimensions, Layer, gather, implied
from ckptsync.doctor.scheme import BadSetting, Scheme, read_scheme
from ckptsync.doctor.shards import Tensor, read_shards, siblings, unindexed_shards
from ckptsync.doctor.stores import Folder, Hub, Store
from ckptsync.errors import InputError

CONFIG = "config.json"

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[^/]+)?(/[^/]+)*")
_MODEL_KEYS = {"model_type", "architectures", "hidden_size", "text_config", "quantization_config", "compression_config"}


@dataclass(frozen=True)
class Source:
    """The files to examine. Nothing has been parsed."""

    store: Store
    config: str | None = None
    shards: list[str] = field(default_factory=list)
    indexed: bool = False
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
        return Source(store, shards=[file], file=file)
    return Source(store, config=file, file=file)


def _in_folder(store: Store) -> Source:
    names = store.names()
    shards, config = unindexed_shards(names), CONFIG if CONFIG in names else None
    ggufs = sorted({siblings(name)[0] for name in names if name.endswith(".gguf") and "mmproj" not in name})
    if ggufs and not shards and INDEX not in names:
        if len(ggufs) > 1:
            raise InputError(f"{store.locate('')} holds {len(ggufs)} GGUF models. Name one: {store.locate(ggufs[0])}")
        return Source(store, gguf=siblings(ggufs[0]))
    if not config and not shards:
        raise InputError(
            f"{store.locate('')} holds no {CONFIG}, safetensors file or GGUF file. Give the model's own folder."
        )
    return Source(store, config, shards, indexed=INDEX in names)


def read_object(store: Store, name: str) -> dict[str, Any]:
    size = store.size(name) or 0
    if size > MAX_JSON_BYTES:
        raise InputError(f"Cannot read {store.locate(name)} as JSON: it is larger than {MAX_JSON_BYTES >> 20} MiB.")
    return parse_json(store.read(name, 0, size), store.locate(name))


def read_checkpoint(source: Source, overrides: dict[str, Any], weights: bool = True) -> Checkpoint:
    config, from_side_file = _read_config(source, overrides)
    tensors, faults = _read_weights(source) if weights else ({}, [])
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


def _read_config(source: Source, overrides: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    if not source.config:
        return {}, False
    store, config = source.store, read_object(source.store, source.config)
    if source.file and "quantization" in config and not config.keys() & _MODEL_KEYS:  # the side file itself
        return {"quantization_config": config}, True
    if source.file and not config.keys() & _MODEL_KEYS:
        raise InputError(f"{store.locate(source.config)} is not a model's config: it has no model_type.")
    config |= overrides
    side = MODELOPT_CONFIG if source.config == CONFIG else f"{Path(source.config).stem}.{MODELOPT_CONFIG}"
    if locate_settings(config)[1] is None and store.size(side) is not None:
        return config | {"quantization_config": read_object(store, side)}, True
    return config, False


def _read_weights(source: Source) -> tuple[dict[str, Tensor], list[Finding]]:
    store, files, index = source.store, source.shards, {}
    if source.indexed:
        index = read_object(store, INDEX).get("weight_map", {})
        if not index or not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
            raise InputError(f"{store.locate(INDEX)} has no weight_map from tensors to files. Save the model again.")
        files = sorted(set(index.values()))
    if not files and not source.file:
        message = f"{store.locate('')} holds no safetensors file, so only its config was checked."
        return {}, [
            warning("no-weights", store.locate(""), message, "Download the weights, or save them as safetensors.")
        ]
    tensors, faults = read_shards(store, files, index)
    if source.file and faults and faults[0].code == "shard-unreadable":
        raise InputError(f"{faults[0].message.replace(source.file, store.locate(source.file), 1)} {faults[0].cure}")
    if not source.config and not source.file:
        message = f"{store.locate('')} has no {CONFIG}, so its tensors were checked only against each other."
        faults.append(warning("no-config", CONFIG, message, f"Put the model's {CONFIG} beside the weights."))
    return tensors, faults
