"""Encoding a source's shards as the slices that workers need, in one pass."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import torch

from ckptsync.errors import InputError
from ckptsync.publish.catalog import Catalog, held_unquantized
from ckptsync.publish.entry import Entries, Entry
from ckptsync.publish.resident import Residents
from ckptsync.publish.shard import Shard
from ckptsync.quant import quantize_into
from ckptsync.quant.checks import check_kv_scale, check_quantized, is_finite
from ckptsync.quant.scheme import FLOATS, FP8, SCALE_SUFFIX
from ckptsync.wire.digests import digest
from ckptsync.wire.slices import Slice, index, whole

Encoded = tuple[Entries, Future[Entries] | None]  # those that are ready, and those still on their way from a GPU


@dataclass
class _Halves:
    """FP8 values and their scales, which a source may give far apart and in either order."""

    data: np.ndarray
    values: bool = False
    scales: bool = False


class Encoder:
    """Has read each shard by the time that it takes the next, so a source may reuse its buffers."""

    def __init__(
        self,
        catalog: Catalog,
        quantize: bool = True,
        allocate: Callable[[Slice], np.ndarray] = Slice.allocate,
        residents: Residents | None = None,
        keep: Callable[[Slice, Entry], Entry] = lambda piece, entry: entry,
    ) -> None:
        """`keep` sees each entry as soon as it is made, and returns the one to hold on to."""
        self._catalog, self._quantize, self._allocate, self._keep = catalog, quantize, allocate, keep
        self._entries: Entries = {}
        self._origins: dict[Slice, str] = {}
        self._halves: dict[tuple[str, Slice], _Halves] = {}
        self._views: set[tuple[object, ...]] = set()
        self._residents = residents or Residents()
        self._residents.begin(catalog.wants)

    def take_all(self, shards: Iterable[Shard]) -> set[str]:
        """For a source that this process holds all of. Returns its names."""
        names = set()
        for shard in shards:
            if shard.box != whole(shard.shape):
                raise InputError(
                    f"{shard.name} is a DTensor, and other ranks hold part of it. Open a Publisher with the same "
                    "address on every rank, and call publish on each."
                )
            self.take_whole(shard)
            names.add(shard.name)
        return names

    def take_whole(self, shard: Shard) -> None:
        self._catalog.check_shape(shard.name, shard.shape)
        self.take(shard, self._catalog.wanted.get(shard.name, ()))
        if shard.name.endswith(SCALE_SUFFIX):
            for piece in self._catalog.wanted.get(weight := shard.name.removesuffix(SCALE_SUFFIX), ()):
                self._take_scales(weight, piece, shard.tensor)

    def take(self, shard: Shard, pieces: Iterable[Slice]) -> None:
        """Each of `pieces` lies within the shard."""
        for piece in pieces:
            tensor = (shard := shard.merged()).tensor
            if shard.lasting and tensor.dtype != FP8:
                if (view := (piece, tensor.device, tensor.data_ptr(), tensor.stride(), tensor.dtype)) in self._views:
                    continue  # tied, and done already
                self._views.add(view)
            self._take_values(piece, shard)

    def finish(self) -> Encoded:
        """After this, the source's tensors may change."""
        self._residents.drain()
        on_device = self._residents.names
        pending = self._residents.read_back(self._keep)
        for (name, _), halves in self._halves.items():
            if halves.values:
                raise InputError(
                    f"{name} is FP8 but comes without its scales. Add {name}{SCALE_SUFFIX}, "
                    "or publish the weight unquantized."
                )
            raise InputError(f"{name}{SCALE_SUFFIX} comes without {name} in FP8. Give both, or leave the scales out.")
        for piece in on_device.keys() & self._entries.keys():  # given under two names, which must agree
            assert pending
            self._add(on_device[piece], piece, pending.result()[piece])
        return self._entries, pending

    def _take_values(self, piece: Slice, shard: Shard) -> None:
        name, part = shard.name, piece.part_of(shard.tensor, shard.box)
        if self._quantize and self._residents.accepts(piece, part):
            self._residents.take(piece, shard)
        elif part.dtype == FP8 and piece.scheme:
            halves = self._halves_of(name, piece)
            piece.values(halves.data).copy_(part)
            halves.values = True
            self._join(name, piece)
        elif piece.scheme and self._quantize and part.dtype in FLOATS:
            data = self._allocate(piece)
            if not quantize_into(part, piece.scheme, piece.values(data), piece.scales(data)):
                shard.refuse_non_finite(piece.unquantized().torch_dtype)
            self._add(name, piece, Entry(data, digest(data)))
        else:
            data = self._cast(piece.unquantized() if piece.scheme else piece, part, shard)
            self._add(name, piece, Entry(data, digest(data), unquantized=bool(piece.scheme)))

    def _cast(self, piece: Slice, part: torch.Tensor, shard: Shard) -> np.ndarray:
        name, dtype = shard.name, piece.torch_dtype
        if part.dtype != dtype and not (part.dtype in FLOATS and dtype in FLOATS):
            if part.dtype == FP8:
                raise held_unquantized(name)
            raise InputError(f"{name} is {part.dtype}, which the served model cannot take. Publish it as {dtype}.")
        data = self._allocate(piece)
        values = piece.values(data).copy_(part)
        if piece.role == "kv_scale":
            check_kv_scale(name, values)
        elif dtype in (*FLOATS, torch.float64) and not is_finite(values):
            shard.refuse_non_finite(dtype, allow_inf=piece.role == "buffer")
        return data

    def _take_scales(self, weight: str, piece: Slice, scales: torch.Tensor) -> None:
        if not piece.scheme:
            raise held_unquantized(weight)
        grid, (height, width) = piece.scheme.grid(piece.shape), piece.scheme.block
        if scales.shape != grid or scales.dtype not in (*FLOATS, torch.float8_e8m0fnu):
            raise InputError(
                f"{weight}{SCALE_SUFFIX} is {scales.dtype} of shape {list(scales.shape)}, but the served model's "
                f"{height}x{width} blocks need float scales of shape {list(grid)}. Quantize with that block size, "
                "or publish the weight unquantized."
            )
        halves = self._halves_of(weight, piece)
        piece.scales(halves.data).copy_(scales[index(piece.scale_box)])
        halves.scales = True
        self._join(weight, piece)

    def _halves_of(self, name: str, piece: Slice) -> _Halves:
        if (name, piece) not in self._halves:
            self._halves[name, piece] = _Halves(self._allocate(piece))
        return self._halves[name, piece]

    def _join(self, name: str, piece: Slice) -> None:
        halves = self._halves[name, piece]
        if halves.values and halves.scales:
            assert piece.scheme
            check_quantized(name, piece.values(halves.data), piece.scales(halves.data), piece.scheme)
            self._add(name, piece, Entry(halves.data, digest(halves.data)))
            del self._halves[name, piece]

    def _add(self, name: str, piece: Slice, entry: Entry) -> None:
        if piece not in self._entries:
            self._entries[piece], self._origins[piece] = self._keep(piece, entry), name
        elif self._entries[piece].digest != entry.digest:
            raise untied(name, self._origins[piece])


def untied(name: str, other: str) -> InputError:
    return InputError(
        f"{name} differs from {other}, but the served model ties the two. "
        "Tie them in the trainer too, or serve a model with tie_word_embeddings off."
    )
