"""Finds the served model's config and checkpoint files, in a folder or on the Hugging Face Hub."""

import glob
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ckptsync.checkpoint.choice import ADAPTER, SINGLE, read_index
from ckptsync.checkpoint.config import CONFIG, MODELOPT_CONFIG
from ckptsync.checkpoint.contents import read_contents
from ckptsync.checkpoint.files import read_json, usable_files
from ckptsync.checkpoint.repos import Folder
from ckptsync.checkpoint.shards import ABSENT, INCOMPLETE, INDEX, LFS_PULL
from ckptsync.errors import InputError, describe

MISTRAL_CONFIG = "params.json"


def model_folder(model: str, revision: str | None, download_dir: str | None, weights: bool) -> Path:
    """Returns the folder of `model`. For a Hub id it downloads the configs, and the `weights` if asked."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    def download(patterns: list[str], but: list[str] | None = None, quiet: bool = True) -> Path:
        options: dict[str, Any] = {"revision": revision, "cache_dir": download_dir}
        options["tqdm_class"] = NoBar if quiet else None
        try:
            return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=but, **options))
        except Exception as error:
            raise InputError(f"{model} is not a folder, and the Hub does not give it: {describe(error)}") from error

    folder = download([CONFIG, MODELOPT_CONFIG, MISTRAL_CONFIG, *([INDEX, ADAPTER] if weights else [])])
    if not weights:
        return folder
    # One start comes here several times, so only weights that are not yet on disk get a progress bar.
    if (folder / INDEX).exists():
        shards = set(read_index(Folder(folder)).values())
        return download([SINGLE, *map(glob.escape, shards)], quiet=all((folder / name).exists() for name in shards))
    return download(["*.safetensors"], but=["*/*", "consolidated*"], quiet=any(folder.glob("*.safetensors")))


def engine_files(model_config: Any, load_config: Any, dummy: bool) -> list[Path]:
    """Returns an engine's checkpoint files. Tensors may be missing: the engine checks for those it needs."""
    folder = model_folder(model_config.model, model_config.revision, load_config.download_dir, weights=not dummy)
    config = read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
    return checkpoint_files(folder, config, dummy, tolerated={INCOMPLETE})


def checkpoint_files(folder: Path, config: dict[str, Any], dummy: bool, tolerated: Collection[str] = ()) -> list[Path]:
    """Returns a folder's usable weight files. A dummy start gets none unless all have been fetched.

    Such a start reads only names and scales from them.
    """
    contents = read_contents(Folder(folder), config)
    unfetched = any(fault.code == ABSENT or fault.cure == LFS_PULL for fault in contents.faults)
    if dummy and (unfetched or not (contents.files or contents.faults)):
        return []
    return usable_files(folder, contents, tolerated)
