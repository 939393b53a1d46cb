"""Making a shard's stored tensors with torch, for the formats, dtypes and devices that the pass does not take."""

from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np
import torch

from ckptsync.device.patch import flat_bytes
from ckptsync.errors import InputError
from ckptsync.formats.base import Format
from ckptsync.formats.checks import check_kv_scale, is_finite
from ckptsync.formats.scheme import FLOATS, FP8
from ckptsync.source.catalog import Catalog, held_unquantized
from ckptsync.source.fit import Fit
from ckptsync.source.read import Stream, fitted, read
from ckptsync.source.shard import ServedShard
from ckptsync.weights.layout import Layout
from ckptsync.weights.slice import Slice, corner, index, whole

POOLED_BYTES = 16 << 20  # for each call of a reduction


class Converter:
    """Converts the shards of one reading of a source. It gathers the statistics that some formats need first."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._statistics: dict[tuple[str, Format], torch.Tensor] = {}
        self.waiting: dict[str, ServedShard] = {}

    def _statistics_of(self, name: str) -> dict[Format, torch.Tensor]:
        catalog, found = self._fit.catalog, {}
        for form in catalog.formats[name]:
            if (zeros := form.statistics(catalog.wanted[name][0].shape)) is not None:
                found[form] = self._statistics.setdefault((name, form.short()), zeros)
        return found

    def measure(self, shard: ServedShard) -> None:
        for form, statistics in self._statistics_of(shard.name).items():
            shard = shard.merged()
            form.measure(statistics, shard.tensor, corner(shard.box))
            if not is_finite(statistics):
                shard.refuse_non_finite(form.rounded_to)

    def pool(self, names: Iterable[str], maximum: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Combines the statistics of all ranks with the collective `maximum`. Each rank must give the same `names`."""
        batches, room = list[list[torch.Tensor]](), 0
        for statistics in (own for name in sorted(names) for own in self._statistics_of(name).values()):
            if room <= 0:
                batches.append([])
                room = POOLED_BYTES
            batches[-1].append(statistics.view(-1))
            room -= statistics.nbytes
        for batch in batches:
            for own, pooled in zip(batch, maximum(torch.cat(batch)).split(list(map(len, batch))), strict=True):
                own.copy_(pooled)

    def _is_measured(self, name: str) -> bool:
        """Whether every weight that shares statistics with this one has been measured."""
        forms = self._fit.catalog.formats.get(name, ())
        return all((other, form.short()) in self._statistics for form in forms for other in form.fused)

    def ready_with(self, shard: ServedShard) -> list[ServedShard]:
        """Measures a whole tensor, and returns those that can be converted now. The others stay in `waiting`."""
        if not self._fit.catalog.converts(shard.name, shard.tensor.dtype):
            return [shard]
        shard = shard.merged()
        self.measure(shard)
        may_wait = shard.lasting or self._is_measured(shard.name)
        self.waiting[shard.name] = shard if may_wait else shard._replace(tensor=shard.tensor.clone())
        return [self.waiting.pop(name) for name in list(self.waiting) if self._is_measured(name)]

    def whole_tensors(self, shards: Iterable[ServedShard], partial: bool, names: set[str]) -> Iterator[ServedShard]:
        """Yields each tensor of an unsharded source once it can be converted, and adds its name to `names`.

        At the end it checks that the source was complete.
        """
        fit, converted = self._fit, set()
        for shard in shards:
            check_whole(shard)
            fit.check_shape(shard)
            names.add(shard.name)
            if fit.catalog.converts(shard.name, shard.tensor.dtype):
                converted.add(shard.name)
            yield from self.ready_with(shard)
        covered = fit.cover(set(names), converted)
        yield from self.waiting.values()  # on behalf of a model that has dropped out
        fit.check_complete(covered, partial)
        names.update(*(covered[model] for model in fit.models))

    def convert(self, shard: ServedShard, piece: Slice) -> list[tuple[Slice, torch.Tensor]]:
        """Makes the stored tensors of a slice: checked, contiguous and on the host.

        `piece` lies within the shard, or is made of the weight's statistics.
        """
        form = piece.format
        if not (form and self._fit.catalog.converts(shard.name, shard.tensor.dtype)):
            return [(piece, cast(shard, piece))]
        own = [self._statistics.get((name, form.short())) for name in form.fused or [shard.name]]
        statistics = None if own[0] is None else torch.stack([one for one in own if one is not None]).amax(0)
        if not piece.is_weight:
            assert statistics is not None
            made = form.from_statistics(piece.name, statistics).view(piece.shape)[index(piece.box)]
            return [(piece, made.to(piece.torch_dtype).contiguous())]
        _check_dtype(shard, form.rounded_to, piece)
        tensors = form.encode(piece.part_of(shard.tensor, shard.box), corner(piece.box), statistics)
        if tensors is None:
            shard.refuse_non_finite(form.rounded_to)
        return list(zip(piece.stored, tensors or (), strict=True))


def fill(layout: Layout, values: Callable[[Slice], torch.Tensor], source: Stream, partial: bool) -> Collection[Slice]:
    """Writes a source straight into a worker's slices, as at start-up. Returns the slices that it filled."""
    fit, filled = Fit(Catalog([layout])), dict[Slice, str]()
    converter = Converter(fit)
    for shard in converter.whole_tensors(fitted(read(source, fit.catalog), source.stable, fit), partial, set()):
        converts = fit.catalog.converts(shard.name, shard.tensor.dtype)
        names = shard.name, *(fit.catalog.from_statistics(shard.name) if converts else ())
        for piece in (piece for name in names for piece in fit.catalog.wanted.get(name, ())):
            for stored, tensor in converter.convert(shard, piece):
                target, made = flat_bytes(values(stored)).numpy(), flat_bytes(tensor).numpy()
                if filled.setdefault(stored, shard.name) == shard.name:
                    target[:] = made
                elif not np.array_equal(target, made):
                    raise untied(shard.name, filled[stored])
    for piece in filled:
        if piece.format and piece.is_weight:
            piece.format.check_together(list(map(values, piece.stored)))
    return filled


def check_whole(shard: ServedShard) -> None:
    if shard.box != whole(shard.shape):
        raise InputError(
            f"{shard.name} is a DTensor, and other ranks hold part of it. Open a Publisher with the same "
            "address on every rank, and call publish on each."
        )


def _check_dtype(shard: ServedShard, dtype: torch.dtype, piece: Slice) -> None:
    given = shard.tensor.dtype
    is_float = given in FLOATS or (given == torch.float8_e8m0fnu and piece.format and piece.format.in_one_pass)
    if given != dtype and not (is_float and dtype in FLOATS):
        if given == FP8 and not piece.format:
            raise held_unquantized(shard.name)
        raise InputError(f"{shard.name} is {given}, which the served model cannot take. Publish it as {dtype}.")


def cast(shard: ServedShard, piece: Slice) -> torch.Tensor:
    """A slice's values, cast to its dtype and checked, contiguous and on the host."""
    name, dtype = shard.name, piece.torch_dtype
    _check_dtype(shard, dtype, piece)
    values = piece.part_of(shard.tensor, shard.box).resolve_conj().resolve_neg().to("cpu", dtype).contiguous()
    if piece.optional:
        check_kv_scale(name, values, "a kv-cache scale" if piece.role == "kv_scale" else "a static activation scale")
        return values
    if piece.format and not (piece.is_weight and dtype in FLOATS):
        piece.format.check(name, values, corner(piece.box))
    if dtype in (*FLOATS, torch.float64) and not is_finite(values):
        shard.refuse_non_finite(dtype, allow_inf=piece.role == "buffer")
    return values


def untied(name: str, other: str) -> InputError:
    return InputError(
        f"{name} differs from {other}, but the served model ties the two. "
        "Tie them in the trainer too, or serve a model with tie_word_embeddings off."
    )
