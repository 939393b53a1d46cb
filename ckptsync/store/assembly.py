"""Putting stored tensors together as the files of an ordinary checkpoint."""

import itertools
from collections.abc import Callable, Collection
from contextlib import closing

import numpy as np

from ckptsync.store import documents
from ckptsync.store.chain import Chain, Record
from ckptsync.store.documents import Anchor
from ckptsync.store.files import File, plan
from ckptsync.store.fold import batched, folded
from ckptsync.store.selection import Selection
from ckptsync.store.trail import Tracker, Trail
from ckptsync.weights import digest
from ckptsync.weights.boxes import end_to_end

Save = Callable[[File, np.ndarray], None]  # with its content


def files_of(chain: Chain, record: Record) -> list[File]:
    model, present = chain.model(record.manifest.model), chain.tiles(record.manifest, ())
    return plan(model, {tensor.name for tensor in model.tensors if tensor.name in present or not tensor.optional})


def assemble(chain: Chain, record: Record, files: list[File], save: Save, packed: Anchor | None = None) -> None:
    """Makes each file and saves it, one at a time: from the chain, or from the packs of an anchor without files."""
    manifest, tensors = record.manifest, [tensor for file in files for tensor in file.tensors]
    if not tensors:
        return
    tiles = chain.tiles(manifest, {tensor.name for tensor in tensors})
    for tensor in tensors:
        if tensor.name not in tiles:
            raise chain.bucket.damaged(documents.manifest_path(manifest.number), f"lacks {tensor.name}")
    selection = Selection(chain, [tile for tensor in tensors for tile in tiles[tensor.name]])
    counts = [len(tiles[tensor.name]) for tensor in tensors]
    owners = np.repeat([at for at, file in enumerate(files) for _ in file.tensors], counts)
    starts = np.repeat([start for file in files for start in file.starts[:-1]], counts)
    edges = np.searchsorted(owners, np.arange(len(files) + 1))
    unsaved = list(range(len(files)))

    def write(trail: Trail) -> None:
        work = {at: batched(trail, np.arange(edges[at], edges[at + 1])) for at in unsaved}
        with closing(folded(trail, [batch for own in work.values() for batch in own])) as found:
            for at, own in work.items():
                content = files[at].blank()
                for batch, data in itertools.islice(found, len(own)):
                    boxes = selection.boxes.take(batch)
                    boxes["address"] = content.ctypes.data + starts[batch] + boxes["origin"]
                    boxes["pitch"] = boxes["stride"]
                    digest.copy(end_to_end(boxes, data), boxes)
                save(files[at], content)
                unsaved.remove(at)
                del content

    if packed:
        write(Trail(selection, record, packed, manifest.number))
    else:
        Tracker(selection).read(record, write)


def tensors_of(chain: Chain, record: Record, names: Collection[str]) -> dict[str, bytes]:
    """The bytes of each of the named tensors that the version has."""
    present = chain.tiles(record.manifest, ())
    found = {}

    def keep(file: File, content: np.ndarray) -> None:
        for tensor, start in zip(file.tensors, file.starts, strict=False):
            found[tensor.name] = content[start : start + tensor.nbytes].tobytes()

    assemble(chain, record, plan(chain.model(record.manifest.model), present.keys() & names), keep)
    return found
