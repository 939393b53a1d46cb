"""Writing a version as an ordinary checkpoint, from a store or from a live publisher."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ckptsync.checkpoint.config import CONFIG
from ckptsync.checkpoint.draft import check_vacant, draft_of
from ckptsync.errors import InputError
from ckptsync.replica.visitor import Progress, fetch_newest
from ckptsync.store.assembly import Save, assemble, files_of
from ckptsync.store.bucket import folder_mode
from ckptsync.store.chain import Chain
from ckptsync.store.files import File, index_of, plan
from ckptsync.store.writer import model_of
from ckptsync.transport import Endpoint
from ckptsync.transport.messages import Label


class Exported(NamedTuple):
    version: Label
    has_config: bool


class _ToExport(NamedTuple):
    version: Label
    files: list[File]
    others: dict[str, bytes]
    write: Callable[[Save], None]
    fetched: int = 0  # bytes, before any is written


def export(endpoint: Endpoint, dst: Path, version: Label | None, progress: Progress) -> Exported:
    """Writes a version, or the newest, as a checkpoint. `dst` appears whole or not at all."""
    check_vacant(dst)
    mode = dst.stat().st_mode if dst.exists() else folder_mode()
    found = _stored(Chain(endpoint), version) if endpoint.is_store else _live(endpoint, version, progress)
    done, total = found.fetched, found.fetched + sum(file.starts[-1] for file in found.files)
    progress(done, total)
    dst = dst.resolve()
    with draft_of(dst) as draft:
        draft.chmod(mode)

        def save(file: File, content: np.ndarray) -> None:
            nonlocal done
            (draft / file.name).write_bytes(content.data)
            done += len(content)
            progress(done, total)

        found.write(save)
        for name, content in (found.others | index_of(found.files)).items():
            (draft / name).write_bytes(content)
        draft.replace(dst)
    return Exported(found.version, CONFIG in found.others)


def _stored(chain: Chain, version: Label | None) -> _ToExport:
    chain.check_exists()
    record = chain.newest() if version is None else chain.labelled(version, chain.numbers())
    if record is None:
        which = "yet" if version is None else repr(version)
        raise InputError(f"{chain.address} has no version {which}. `ckptsync versions` lists what it has.")
    files = files_of(chain, record)
    others = chain.model_files(record.manifest.model)
    return _ToExport(record.manifest.label, files, others, lambda save: assemble(chain, record, files, save))


def _live(endpoint: Endpoint, version: Label | None, progress: Progress) -> _ToExport:
    """Fetches a live publisher's version. That counts as the first half of the progress."""
    fetched = fetch_newest(endpoint, version, lambda done, total: progress(done, 2 * total))
    mirror, slices = fetched.mirror, fetched.mirror.layout.slices
    files = plan(model_of(mirror.layout, {}), fetched.names)

    def write(save: Save) -> None:
        for file in files:
            content = file.blank()
            mirror.check(file.numbers)
            for number, start in zip(file.numbers, file.starts, strict=False):
                content[start : start + slices[number].nbytes] = mirror.bytes_of(number)[: slices[number].nbytes]
            save(file, content)

    return _ToExport(fetched.version, files, fetched.files, write, len(mirror.data))
