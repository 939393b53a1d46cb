"""Which of a stored version's tiles a worker needs, and which parts of its slices they fill."""

from typing import NamedTuple

import numpy as np

from ckptsync.errors import InputError, ReplicaError, listed
from ckptsync.formats.scheme import FLOATS, SCALE_SUFFIX
from ckptsync.source.configs import check_config
from ckptsync.source.ignore import Ignore
from ckptsync.source.names import Speller
from ckptsync.store.chain import Chain, Record
from ckptsync.store.documents import StoredModel, StoredTensor
from ckptsync.weights.boxes import cut
from ckptsync.weights.layout import Layout
from ckptsync.weights.parts import Listing, Parts
from ckptsync.weights.slice import Slice, overlap

_EXPORTED = "Start the replica from the checkpoint that `ckptsync export` writes"
_OTHER_MODEL = f"{_EXPORTED}, or open the Publisher with like= the model that it serves."
# like= an unquantized model stands for block FP8, so it would not do for a replica that serves one in any other way.
_OTHER_FORMAT = (
    f"{_EXPORTED}. To store this replica's format, open the Publisher with like= a checkpoint that is quantized so, "
    "or on an address that the replica dials, with store= and without like=."
)


class NeededTiles(NamedTuple):
    tiles: list[Slice]
    parts: Parts
    tile_of: np.ndarray  # for each part
    # For each tile, the part that is that very tile. It is -1 where the tile reaches past the worker's slice, or has
    # another name or dtype there.
    part_of: np.ndarray


def _unfit(what: str, cure: str = _OTHER_MODEL) -> ReplicaError:
    return ReplicaError(f"The stored model is not the served one: {what}. {cure}")


def _other_blocks(name: str, stored: tuple[int, int], served: tuple[int, int]) -> ReplicaError:
    """The error for blocks of another size. A server picks smaller ones where its ranks would cut larger ones."""
    theirs, ours = (f"{rows}x{columns}" for rows, columns in (stored, served))
    return _unfit(
        f"{name} has {theirs} blocks in the store, and {ours} here",
        f"Open the Publisher with like= a folder from `ckptsync quantize --block {ours}`. Or serve the unquantized "
        f"model with --block {theirs}, at a tensor-parallel size that cuts no such block.",
    )


def _by_served_name(model: StoredModel, layout: Layout) -> dict[str, StoredTensor]:
    speller, found, unknown = Speller(layout.names, layout.aliases.items()), {}, []
    for tensor in model.tensors:
        if (name := speller.find(tensor.name)) is not None:
            found[name] = tensor
        elif not tensor.optional:
            unknown.append(tensor.name)
    if scales := [name for name in unknown if name.removesuffix(SCALE_SUFFIX) in found]:
        raise _unfit(f"only the store has {scales[0].removesuffix(SCALE_SUFFIX)} in block FP8", _OTHER_FORMAT)
    if unknown:
        raise _unfit(f"only the store has {listed(unknown)}")
    for alias, name in layout.aliases.items():
        if alias in found and name in found and not found[name].optional:
            raise _unfit(f"only the replica ties {alias} to {name}")
        if alias in found:
            found[name] = found[alias]
    by_name = {tensor.name: tensor for tensor in model.tensors}
    return {alias: by_name[name] for alias, name in model.aliases.items() if name in by_name} | found


def _check(piece: Slice, tensor: StoredTensor) -> None:
    is_cast = piece.torch_dtype in FLOATS and tensor.whole.torch_dtype in FLOATS
    if piece.dtype != tensor.dtype and not is_cast:
        raise _unfit(f"{piece.name} is {tensor.dtype} in the store, and {piece.dtype} here", _OTHER_FORMAT)
    if piece.scheme and tensor.block and piece.shape == tensor.shape:
        ours, theirs = (tuple(map(min, block, piece.shape[-2:])) for block in (piece.scheme.block, tensor.block))
        if ours != theirs:
            raise _other_blocks(piece.name, tensor.block, piece.scheme.block)
    if piece.shape != tensor.shape:
        raise _unfit(f"{piece.name} has shape {list(tensor.shape)} in the store, and {list(piece.shape)} here")


def needed_tiles(chain: Chain, record: Record, layout: Layout) -> NeededTiles:
    model = chain.model(record.manifest.model)
    tensors = _by_served_name(model, layout)
    try:
        check_config(model.settings, [layout.config], Ignore())
    except InputError as error:
        raise _unfit(str(error).partition(". The same")[0].replace("the source", "the store")) from error
    names = {tensors[piece.name].name for piece in layout.slices if piece.name in tensors}
    stored = chain.tiles(record.manifest, names)

    listing: Listing = []
    numbers, tile_of, is_tile = dict[Slice, int](), list[int](), list[bool]()
    for number, piece in enumerate(layout.slices):
        tensor = tensors.get(piece.name)
        if tensor is None or tensor.name not in stored:
            if piece.optional:
                continue
            raise _unfit(f"the store has no {piece.name}")
        _check(piece, tensor)
        for tile in stored[tensor.name]:
            if (box := overlap(tile.box, piece.box)) is not None:
                shared = piece.narrowed(box)
                flat = [shared] if box == tile.box else cut(shared, (1,) * len(box), shared.nbytes, shared.nbytes)
                for part in flat:
                    listing.append((number, part.box, False))
                    tile_of.append(numbers.setdefault(tile, len(numbers)))
                    is_tile.append((part.name, part.box, part.dtype) == (tile.name, tile.box, tile.dtype))

    parts, owners, part_of = Parts(layout, listing), np.array(tile_of, np.int64), np.full(len(numbers), -1)
    direct = np.flatnonzero(np.array(is_tile, bool) & (np.bincount(owners)[owners] == 1))
    part_of[owners[direct]] = direct
    tiles = [parts.slices[part] if part >= 0 else tile for tile, part in zip(numbers, part_of.tolist(), strict=True)]
    return NeededTiles(tiles, parts, owners, part_of)
