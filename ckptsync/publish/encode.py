"""Encoding a source's shards as the slices that workers need, in one pass."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from ckptsync.errors import InputError, SyncError
from ckptsync.publish.catalog import Catalog, held_unquantized, stray_scales
from ckptsync.publish.entry import Entries, Entry
from ckptsync.publish.fit import Fit
from ckptsync.publish.peaks import Peaks
from ckptsync.publish.shard import Shard
from ckptsync.publish.tools import Tools
from ckptsync.quant.checks import check_kv_scale, check_passed_through, check_quantized
from ckptsync.quant.cpu import copy_checked, copy_codes
from ckptsync.quant.dispatch import quantize_into
from ckptsync.quant.scaling import apply_scales
from ckptsync.quant.scheme import FLOATS, FP8, SCALE_SUFFIX
from ckptsync.receive.memory import available_bytes
from ckptsync.wire.digests import digest
from ckptsync.wire.slices import Format, Slice, index, whole

DEFER_SHARE = 0.25  # of the free memory: the most that copies awaiting quantization may take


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
        models: Catalog | Fit,
        quantize: bool = True,
        tools: Tools | None = None,
        *,
        allocate: Callable[[Slice], np.ndarray] | None = None,
        keep: Callable[[Slice, Entry], Entry] = lambda piece, entry: entry,
        defer: bool = False,
    ) -> None:
        """`keep` sees each entry as soon as it is made, and returns the one to hold on to.

        With `defer`, host tensors are only copied and checked, which is quicker, and quantized in the background.
        """
        self._fit = models if isinstance(models, Fit) else Fit(models)
        self._quantize, self._keep = quantize, keep
        self._tools = tools = tools or Tools()
        self._allocate = allocate or (lambda piece: piece.allocate(tools.pool))
        self.entries: Entries = {}
        self._origins: dict[Slice, str] = {}
        self._halves: dict[tuple[str, Slice], _Halves] = {}
        self.peaks = Peaks(self._fit)
        self._unscaled: dict[str, Shard] = {}  # weights that wait for others under the same scale
        self._views: set[tuple[object, ...]] = set()
        self._deferred: deque[tuple[str, Slice, np.ndarray]] = deque()
        self._room = available_bytes() * DEFER_SHARE + tools.pool.idle_bytes if defer else 0
        self._residents = tools.residents
        self._residents.begin(self._catalog.wants)

    @property
    def _catalog(self) -> Catalog:
        """It narrows as models drop out."""
        return self._fit.catalog

    def take_all(self, shards: Iterable[Shard], partial: bool = True) -> set[str]:
        """For a source that this process holds all of. Checks it, and returns the names that it covers."""
        names, converted = set(), set()
        for shard in shards:
            if shard.box != whole(shard.shape):
                raise InputError(
                    f"{shard.name} is a DTensor, and other ranks hold part of it. Open a Publisher with the same "
                    "address on every rank, and call publish on each."
                )
            self.take_whole(shard)
            names.add(shard.name)
            if self._catalog.converts(shard.name, shard.tensor.dtype):
                converted.add(shard.name)
        covered = self._fit.cover(names, converted)
        self.check()
        self._fit.check_complete(covered, partial)
        return set().union(*(covered[model] for model in self._fit.models))

    def take_whole(self, shard: Shard) -> None:
        self._fit.check_shape(shard)
        if self._catalog.converts(shard.name, shard.tensor.dtype):
            self.peaks.measure(shard := shard.merged())
            ready = shard.lasting or self.peaks.cover(shard.name)
            self._unscaled[shard.name] = shard if ready else shard._replace(tensor=shard.tensor.clone())
            return self.take_measured()
        self.take(shard, self._catalog.wanted.get(shard.name, ()))
        if shard.name.endswith(SCALE_SUFFIX):
            for piece in self._catalog.wanted.get(weight := shard.name.removesuffix(SCALE_SUFFIX), ()):
                if not piece.format:
                    self._attempt(weight, piece, self._take_scales, weight, piece, shard.tensor)

    def take_measured(self) -> None:
        """The whole weights whose scales are known by now."""
        for name in [name for name in self._unscaled if self.peaks.cover(name)]:
            self.take(self._unscaled.pop(name), [*self._catalog.wanted.get(name, ()), *self._catalog.scales_of(name)])

    def take(self, shard: Shard, pieces: Iterable[Slice]) -> None:
        """Each of `pieces` lies within the shard, or holds scales that are made of its weight."""
        for piece in pieces:
            tensor = (shard := shard.merged()).tensor
            if shard.lasting and tensor.dtype != FP8:
                if (view := (piece, tensor.device, tensor.data_ptr(), tensor.stride(), tensor.dtype)) in self._views:
                    continue  # tied, and done already
                self._views.add(view)
            self._attempt(shard.name, piece, self._take_values, piece, shard)

    def _attempt(self, name: str, piece: Slice, work: Callable[..., object], *args: object) -> None:
        """What cannot be made into `piece` may still fit the models that do not want that."""
        try:
            if self._fit.wants(piece):
                work(*args)
        except SyncError as error:
            self._fit.blame(name, piece, error)

    def check(self) -> None:
        """Once all is taken. After this, the source's tensors may change."""
        self.take_measured()  # some may have waited on behalf of a model that has dropped out
        self._residents.drain()
        self._residents.check()
        for (name, piece), halves in self._halves.items():
            error = _without_scales(name) if halves.values else stray_scales(name + SCALE_SUFFIX, name)
            self._fit.blame(name, piece, error)

    def finish(self) -> Future[None] | None:
        """Call it after `check`. Leaves to the background what does not need the source."""
        on_device = self._residents.hand_over()
        if not (on_device or self._deferred):
            return None

        def rest() -> None:
            for piece in list(on_device):
                name, parent = on_device.pop(piece)
                self._residents.read_back(piece, parent, partial(self._add, name, piece))
            while self._deferred:
                name, piece, data = self._deferred.popleft()
                if piece.scheme:
                    data = self._quantized(piece, piece.unquantized().values(data))[0]
                self._add(name, piece, Entry(data, digest(data)))

        twice = not self.entries.keys().isdisjoint(on_device)  # under two names, which must agree
        if not twice:
            return self._tools.later(rest)
        rest()
        return None

    def _take_values(self, piece: Slice, shard: Shard) -> None:
        if piece.format:
            data = self._in_format(piece, piece.format, shard)
            self._add(shard.name, piece, Entry(data, digest(data)))
            return
        name, part = shard.name, piece.part_of(shard.tensor, shard.box)
        if self._quantize and self._residents.accepts(piece, part):
            self._residents.take(piece, shard)
        elif part.dtype == FP8 and piece.scheme:
            halves = self._halves_of(name, piece)
            copy_codes(part, piece.values(halves.data))
            halves.values = True
            self._join(name, piece)
        elif self._quantize and self._can_defer(piece, part):
            self._deferred.append(
                (name, piece, self._cast(piece.unquantized() if piece.scheme else piece, part, shard))
            )
        elif piece.scheme and self._quantize and part.dtype in FLOATS:
            data, finite = self._quantized(piece, part)
            if not finite:
                shard.refuse_non_finite(piece.unquantized().torch_dtype)
            self._add(name, piece, Entry(data, digest(data)))
        else:
            data = self._cast(piece.unquantized() if piece.scheme else piece, part, shard)
            self._add(name, piece, Entry(data, digest(data), unquantized=bool(piece.scheme)))

    def _in_format(self, piece: Slice, form: Format, shard: Shard) -> np.ndarray:
        is_values = piece.name == form.tensors[0]
        if not self._catalog.converts(shard.name, shard.tensor.dtype):
            data = self._cast(piece, piece.part_of(shard.tensor, shard.box), shard)
            check_passed_through(shard.name, piece.values(data), is_fp8_scale=bool(form.scaling) and not is_values)
            return data
        assert form.scaling
        scales, data = self.peaks.scales(form), self._allocate(piece)
        if is_values:
            corner = tuple(start for start, _ in piece.box)
            apply_scales(piece.part_of(shard.tensor, shard.box), corner, scales, form.scaling, piece.values(data))
        else:
            piece.values(data).copy_(scales.view(piece.shape)[index(piece.box)])
        return data

    def _can_defer(self, piece: Slice, part: torch.Tensor) -> bool:
        if self._room <= 0 or not part.is_cpu or piece.role != "weight" or piece.name in self._catalog.tied:
            return False
        self._room -= 2 * piece.value_bytes
        return self._room >= 0

    def _quantized(self, piece: Slice, part: torch.Tensor) -> tuple[np.ndarray, bool]:
        assert piece.scheme
        data = self._allocate(piece)
        return data, quantize_into(part, piece.scheme, piece.values(data), piece.scales(data))

    def _cast(self, piece: Slice, part: torch.Tensor, shard: Shard) -> np.ndarray:
        name, dtype = shard.name, piece.torch_dtype
        if part.dtype != dtype and not (part.dtype in FLOATS and dtype in FLOATS):
            if part.dtype == FP8 and not piece.format:
                raise held_unquantized(name)
            raise InputError(f"{name} is {part.dtype}, which the served model cannot take. Publish it as {dtype}.")
        data = self._allocate(piece)
        values = piece.values(data)
        if piece.role == "kv_scale":
            check_kv_scale(name, values.copy_(part))
        elif piece.role == "input_scale":
            check_kv_scale(name, values.copy_(part), "a static activation scale")
        elif dtype == FP8:
            copy_codes(part, values)
        elif dtype not in (*FLOATS, torch.float64):
            values.copy_(part)
        elif not copy_checked(part, values):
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

    def _add(self, name: str, piece: Slice, entry: Entry) -> Entry:
        if piece not in self.entries:
            self.entries[piece], self._origins[piece] = self._keep(piece, entry), name
        elif self.entries[piece].digest != entry.digest:
            error = (
                stray_scales(piece.name, piece.format.weight) if piece.format else untied(name, self._origins[piece])
            )
            self._fit.blame(name, piece, error)
        return self.entries[piece]


def _without_scales(name: str) -> InputError:
    return InputError(
        f"{name} is FP8 but comes without its scales. Add {name}{SCALE_SUFFIX}, or publish the weight unquantized."
    )


def untied(name: str, other: str) -> InputError:
    return InputError(
        f"{name} differs from {other}, but the served model ties the two. "
        "Tie them in the trainer too, or serve a model with tie_word_embeddings off."
    )
