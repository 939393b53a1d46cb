"""Checking a source against what workers need, and encoding it as their slices, in one pass."""

from collections import defaultdict
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import torch

from ckptsync.errors import InputError
from ckptsync.publish.entry import Entries, Entry
from ckptsync.publish.names import canonical, nearest
from ckptsync.publish.resident import Residents
from ckptsync.publish.sources import Stream
from ckptsync.quant import quantize_into
from ckptsync.quant.checks import check_kv_scale, check_quantized, is_finite, refuse_non_finite
from ckptsync.quant.scheme import FLOATS, FP8, SCALE_SUFFIX
from ckptsync.wire.digests import digest
from ckptsync.wire.slices import Needs, Slice, index


@dataclass
class _Halves:
    """FP8 values and their scales, which a source may give far apart and in either order."""

    data: np.ndarray
    values: bool = False
    scales: bool = False


class Encoder:
    def __init__(
        self,
        layouts: Collection[Needs],
        quantize: bool = True,
        allocate: Callable[[Slice], np.ndarray] = Slice.allocate,
        residents: Residents | None = None,
    ) -> None:
        self._residents = residents or Residents()
        self._layouts, self._quantize, self._allocate = layouts, quantize, allocate
        self._wanted: dict[str, dict[Slice, None]] = defaultdict(dict)  # dicts as ordered sets
        for needs in layouts:
            for piece in needs.slices:
                self._wanted[piece.name][piece] = None
            for alias, name in needs.aliases.items():
                self._wanted[alias].update(self._wanted[name])
        self._entries: Entries = {}
        self._origins: dict[Slice, str] = {}
        self._halves: dict[tuple[str, Slice], _Halves] = {}

    def encode(self, source: Stream, partial: bool) -> tuple[Entries, Future[Entries] | None]:
        """Returns the entries that are ready, and those still on their way from a GPU.

        Each tensor is read before the next is taken, so a source may reuse its buffers.
        """
        residents = self._residents
        residents.begin({piece for pieces in self._wanted.values() for piece in pieces})
        try:
            self._read(source)
        finally:
            residents.drain()
        on_device = residents.names
        pending = residents.read_back()
        self._check_complete(self._entries.keys() | on_device.keys(), partial)
        for piece in on_device.keys() & self._entries.keys():  # given under two names, which must agree
            assert pending
            self._finish(on_device[piece], piece, pending.result()[piece])
        return self._entries, pending

    def _read(self, source: Stream) -> None:
        seen: set[str] = set()
        views: set[tuple[object, ...]] = set()
        for given, tensor in source.tensors:
            name = given if given in self._wanted else canonical(given)
            if name in seen:
                raise InputError(f"{given} comes twice in the source. Give each tensor once.")
            seen.add(name)
            self._check_known(given, name)
            for piece in self._wanted.get(name, ()):
                view = (piece, tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
                if not (source.stable and view in views and tensor.dtype != FP8):  # else tied, and done already
                    self._take_values(name, piece, tensor, source.stable)
                views.add(view)
            if name.endswith(SCALE_SUFFIX):
                for piece in self._wanted.get(weight := name.removesuffix(SCALE_SUFFIX), ()):
                    self._take_scales(weight, piece, tensor)

    def _check_known(self, given: str, name: str) -> None:
        for needs in self._layouts:
            if name in needs.names:
                continue
            if (weight := name.removesuffix(SCALE_SUFFIX)) in needs.names:
                raise _held_unquantized(weight)
            if any(name in other.names for other in self._layouts):
                raise InputError(f"Only some replicas have {given}. Stop those that serve a different model.")
            hint = f" The nearest name is {near}." if (near := nearest(given, needs.names)) else ""
            raise InputError(f"{given} is not a tensor of the served model.{hint} Rename it, or leave it out.")

    def _take_values(self, name: str, piece: Slice, tensor: torch.Tensor, stable: bool) -> None:
        if piece.role == "kv_scale" and tensor.numel() == 1:
            tensor = tensor.reshape(piece.shape)
        if tensor.shape != piece.shape:
            raise InputError(
                f"{name} has shape {list(tensor.shape)}, but the served model's is {list(piece.shape)}. "
                "Publish the whole tensor, from a model with the same config."
            )
        if self._quantize and self._residents.accepts(piece, tensor):
            self._residents.take(name, piece, tensor, stable)
        elif tensor.dtype == FP8 and piece.scheme:
            halves = self._halves_of(name, piece)
            piece.values(halves.data).copy_(piece.part_of(tensor))
            halves.values = True
            self._join(name, piece)
        elif piece.scheme and self._quantize and tensor.dtype in FLOATS:
            data = self._allocate(piece)
            if not quantize_into(piece.part_of(tensor), piece.scheme, piece.values(data), piece.scales(data)):
                refuse_non_finite(name, tensor, piece.unquantized().torch_dtype)
            self._finish(name, piece, Entry(data, digest(data)))
        else:
            data = self._cast(name, piece.unquantized() if piece.scheme else piece, tensor)
            self._finish(name, piece, Entry(data, digest(data), unquantized=bool(piece.scheme)))

    def _cast(self, name: str, piece: Slice, tensor: torch.Tensor) -> np.ndarray:
        dtype = piece.torch_dtype
        if tensor.dtype != dtype and not (tensor.dtype in FLOATS and dtype in FLOATS):
            if tensor.dtype == FP8:
                raise _held_unquantized(name)
            raise InputError(f"{name} is {tensor.dtype}, which the served model cannot take. Publish it as {dtype}.")
        data = self._allocate(piece)
        values = piece.values(data).copy_(piece.part_of(tensor))
        if piece.role == "kv_scale":
            check_kv_scale(name, values)
        elif dtype in (*FLOATS, torch.float64) and not is_finite(values):
            refuse_non_finite(name, tensor, dtype, allow_inf=piece.role == "buffer")
        return data

    def _take_scales(self, weight: str, piece: Slice, scales: torch.Tensor) -> None:
        assert piece.scheme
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
            self._finish(name, piece, Entry(halves.data, digest(halves.data)))
            del self._halves[name, piece]

    def _finish(self, name: str, piece: Slice, entry: Entry) -> None:
        if self._entries.setdefault(piece, entry).digest != entry.digest:
            raise InputError(
                f"{name} differs from {self._origins[piece]}, but the served model ties the two. "
                "Tie them in the trainer too, or serve a model with tie_word_embeddings off."
            )
        self._origins[piece] = name

    def _check_complete(self, present: Collection[Slice], partial: bool) -> None:
        for (name, _), halves in self._halves.items():
            if halves.values:
                raise InputError(
                    f"{name} is FP8 but comes without its scales. Add {name}{SCALE_SUFFIX}, "
                    "or publish the weight unquantized."
                )
            raise InputError(f"{name}{SCALE_SUFFIX} comes without {name} in FP8. Give both, or leave the scales out.")
        slices = (piece for needs in self._layouts for piece in needs.slices if piece.role != "kv_scale")
        missing = list(dict.fromkeys(piece.name for piece in slices if piece not in present))
        if missing and not partial:
            more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
            raise InputError(
                f"The source is missing {', '.join(missing[:5])}{more}. "
                "Publish the whole model, or pass partial=True to leave the rest as it is."
            )


def _held_unquantized(name: str) -> InputError:
    return InputError(f"{name} comes in FP8, but the served model holds it unquantized. Publish it unquantized.")
