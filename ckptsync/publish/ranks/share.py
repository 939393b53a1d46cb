"""Encoding one rank's share of a version."""

import functools
import itertools
from collections.abc import Iterator

import msgspec
import torch

from ckptsync.checkpoint.layers import is_unquantized
from ckptsync.device.checksums import device_sum
from ckptsync.device.patch import flat_bytes
from ckptsync.errors import InputError, SyncError, UnsupportedError
from ckptsync.publish.catalog import Catalog
from ckptsync.publish.encode import Encoder, untied
from ckptsync.publish.fit import Covered, Fit
from ckptsync.publish.ranks.exchange import exchange, maximum
from ckptsync.publish.ranks.plan import Holding, Plan, core_of, make_plan, parts_within
from ckptsync.publish.ranks.team import Team
from ckptsync.publish.shard import Shard
from ckptsync.publish.sources import Stream, fitted, read
from ckptsync.quant.scheme import FP8, SCALE_SUFFIX
from ckptsync.wire.digests import digest
from ckptsync.wire.slices import Box, dtype_name, index, whole

Checksum = bytes | torch.Tensor  # a tensor while it is on a GPU
Checksums = dict[int, tuple[str, bytes]]  # by shard; the kind of device, since each has its own method


def _checksum(tensor: torch.Tensor) -> Checksum:
    data = flat_bytes(tensor)
    return digest(data.numpy()) if data.is_cpu else device_sum(data)


class Share:
    """Keeps its plan for as long as the ranks hold the same shards."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._keys: list[bytes] | None = None  # of the holdings
        self._planned: Catalog | None = None
        self._held: set[tuple[str, str]] = set()  # the names and dtypes in them
        self._holdings: list[list[Holding]] = []
        self._plan = Plan(set())
        self._taken: tuple[list[Shard | None], dict[int, Checksum]] = [], {}

    def plan(self, source: Stream, encoder: Encoder, fit: Fit, partial: bool) -> Plan:
        """Reads the source, and agrees with the other ranks on which models it fits, and on who sends what."""
        tensors = read(source, fit.catalog)
        try:
            holdings, shards, sums = _read(fitted(tensors, source.stable, fit), encoder, fit)
        except SyncError:
            for _ in tensors:  # it may run collectives, in which the other ranks would wait for this one
                pass
            raise
        self._taken = shards, sums
        self._agree(holdings, fit)
        fit.check_complete(self._covered(fit), partial)
        if self._planned is not fit.catalog:
            self._planned = None
            self._plan = make_plan(fit.catalog, self._holdings, self._team.rank)
            self._planned = fit.catalog
        return self._plan

    def encode(self, encoder: Encoder) -> Checksums:
        """Carries out the plan. Pass the checksums of all ranks to `compare`."""
        plan, (shards, sums), self._taken = self._plan, self._taken, ([], {})
        encoder.peaks.pool(plan.converted, functools.partial(maximum, self._team))
        exchange(self._team, plan.rounds, shards, encoder.take)
        encoder.take_measured()
        copies = {number for holders in plan.copies for rank, number in holders if rank == self._team.rank}
        for number, shard in enumerate(shards):
            if shard and (number in copies or number in plan.local):
                encoder.take(shard := shard.merged(), plan.local.get(number, ()))
                if number in copies:
                    sums[number] = _checksum(shard.tensor)
        return {number: _settled(sums[number]) for number in copies}

    def _covered(self, fit: Fit) -> Covered:
        if fit.models == [self._planned]:
            return {fit.catalog: self._plan.names}
        formats = fit.catalog.formats
        converted = {name for name, dtype in self._held if name in formats and is_unquantized(getattr(torch, dtype))}
        return fit.cover({name for name, _ in self._held}, converted)

    def _agree(self, own: list[Holding], fit: Fit) -> None:
        team = self._team
        note = team.share("holdings", msgspec.msgpack.encode(own)), fit.unfit
        answers = team.gather("holdings", note, tuple[bytes, dict[bytes, str]])
        keys = [key for key, _ in answers]
        if self._keys != keys:
            self._keys = self._planned = None
            notes = {key: team.fetch("holdings", keys.index(key), key) for key in set(keys)}
            decoded = {key: msgspec.msgpack.decode(note, type=list[Holding]) for key, note in notes.items()}
            self._holdings = [decoded[key] for key in keys]
            self._held = {(holding.name, holding.dtype) for holdings in decoded.values() for holding in holdings}
            self._keys = keys
        for _, unfit in answers:
            fit.take_over(unfit)

    def compare(self, checksums: list[Checksums]) -> None:
        """A part comes from any rank that holds it, so copies that differ would give a model that no rank has."""
        for first, *others in self._plan.copies:
            kind, expected = checksums[first.rank][first.shard]
            for other in others:
                if (got := checksums[other.rank][other.shard])[0] == kind and got[1] != expected:
                    one, two = (self._holdings[rank][shard].name for rank, shard in (first, other))
                    if one != two:
                        raise untied(two, one)
                    raise InputError(
                        f"{one} differs between ranks {first.rank} and {other.rank} of the trainer. Keep its copies "
                        "equal, or give it on one rank only."
                    )


def _settled(checksum: Checksum) -> tuple[str, bytes]:
    return ("cpu", checksum) if isinstance(checksum, bytes) else ("gpu", b"%d" % checksum.item())


def _read(
    source: Iterator[Shard], encoder: Encoder, fit: Fit
) -> tuple[list[Holding], list[Shard | None], dict[int, Checksum]]:
    """Sets aside the shards that can wait for the plan. The others are encoded now, and stand as None."""
    holdings, shards, sums, views = [], list[Shard | None](), {}, set()
    for shard in (part for given in source for part in _divided(given, fit)):
        name, tensor, catalog = shard.name, shard.tensor, fit.catalog
        quantized = _is_quantized(shard, catalog)
        if name not in catalog.wanted and not quantized:
            continue
        now = quantized or not shard.lasting
        if now:
            shard = shard.merged()
            if shard.box == whole(shard.shape):
                encoder.take_whole(shard)
            else:
                encoder.take(shard, [part for piece in catalog.wanted[name] for part in parts_within(piece, shard.box)])
            sums[len(shards)] = _checksum(shard.tensor)
        elif not shard.merge:
            view = (*catalog.wanted[name], shard.box, tensor.device, tensor.data_ptr(), tensor.stride())
            if view in views:  # tied
                continue
            views.add(view)
        if not now and catalog.converts(name, tensor.dtype):
            encoder.peaks.measure(shard.merged())
        holdings.append(Holding(name, shard.shape, shard.box, dtype_name(tensor.dtype), now, shard.buffer))
        shards.append(None if now else shard)
    return holdings, shards, sums


def _is_quantized(shard: Shard, catalog: Catalog) -> bool:
    return shard.tensor.dtype == FP8 or (shard.name.endswith(SCALE_SUFFIX) and shard.name not in catalog.wanted)


def _divided(shard: Shard, fit: Fit) -> Iterator[Shard]:
    """Of a shard whose memory may be reused, whole blocks can be encoded at once. Only the rims need copying."""
    fit.check_shape(shard)
    is_whole = shard.box == whole(shard.shape)
    if not is_whole and _is_quantized(shard, fit.catalog):
        raise UnsupportedError(f"{shard.name} is sharded and quantized already. Publish it unquantized, or whole.")
    if is_whole or shard.lasting or shard.name not in fit.catalog.wanted:
        yield shard
        return
    shard = shard.merged()
    # Ranks may differ in the models that they have refused so far, and must still divide their copies alike.
    core = core_of(shard.box, shard.shape, fit.whole.wanted[shard.name])
    for box in _around(core, shard.box) if core else [shard.box]:
        values = shard.tensor[index(box, shard.box)]
        if box == core:
            yield shard._replace(box=box, tensor=values)
        else:
            yield shard._replace(box=box, tensor=values.clone(), lasting=True)


def _around(core: Box, box: Box) -> Iterator[Box]:
    """`box`, cut along every edge of the `core` within it."""
    edges = (sorted({*inner, *outer}) for inner, outer in zip(core, box, strict=True))
    return itertools.product(*map(itertools.pairwise, edges))
