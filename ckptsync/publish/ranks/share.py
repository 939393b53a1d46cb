"""Encoding one rank's share of a version."""

from collections.abc import Iterator
from functools import partial

import msgspec
import torch

from ckptsync.device.checksums import device_sum
from ckptsync.device.patch import flat_bytes
from ckptsync.errors import InputError, SyncError, UnsupportedError
from ckptsync.publish.catalog import Catalog
from ckptsync.publish.encode import Encoder, untied
from ckptsync.publish.ranks.exchange import exchange, maximum
from ckptsync.publish.ranks.plan import Holding, Plan, make_plan
from ckptsync.publish.ranks.team import Team
from ckptsync.publish.shard import Shard
from ckptsync.quant.scheme import FP8, SCALE_SUFFIX
from ckptsync.wire.digests import digest
from ckptsync.wire.slices import dtype_name, whole

Checksum = bytes | torch.Tensor  # a tensor while it is on a GPU
Checksums = dict[int, tuple[str, bytes]]  # by shard; the kind of device, since each has its own method


def _checksum(tensor: torch.Tensor) -> Checksum:
    data = flat_bytes(tensor)
    return digest(data.numpy()) if data.is_cpu else device_sum(data)


class Share:
    """Keeps its plan for as long as the ranks hold the same shards."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._planned: tuple[Catalog, list[bytes]] | None = None
        self._holdings: list[list[Holding]] = []
        self._plan = Plan(set())
        self._taken: tuple[list[Shard | None], dict[int, Checksum]] = [], {}

    def plan(self, source: Iterator[Shard], encoder: Encoder, catalog: Catalog) -> Plan:
        """Reads the source, and agrees with the other ranks on who sends what."""
        try:
            holdings, shards, sums = _read(source, encoder, catalog)
        except SyncError:
            for _ in source:  # it may run collectives, in which the other ranks would wait for this one
                pass
            raise
        self._taken = shards, sums
        return self._agree(catalog, holdings)

    def encode(self, encoder: Encoder) -> Checksums:
        """Carries out the plan. Pass the checksums of all ranks to `compare`."""
        plan, (shards, sums), self._taken = self._plan, self._taken, ([], {})
        encoder.peaks.pool(plan.converted, partial(maximum, self._team))
        exchange(self._team, plan.rounds, shards, encoder.take)
        encoder.take_measured()
        copies = {number for holders in plan.copies for rank, number in holders if rank == self._team.rank}
        for number, shard in enumerate(shards):
            if shard and (number in copies or number in plan.local):
                encoder.take(shard := shard.merged(), plan.local.get(number, ()))
                if number in copies:
                    sums[number] = _checksum(shard.tensor)
        return {number: _settled(sums[number]) for number in copies}

    def _agree(self, catalog: Catalog, own: list[Holding]) -> Plan:
        team = self._team
        keys = team.gather("holdings", team.share("holdings", msgspec.msgpack.encode(own)), bytes)
        if self._planned != (catalog, keys):
            self._planned = None
            notes = {key: team.fetch("holdings", keys.index(key), key) for key in set(keys)}
            decoded = {key: msgspec.msgpack.decode(note, type=list[Holding]) for key, note in notes.items()}
            self._holdings = [decoded[key] for key in keys]
            self._plan = make_plan(catalog, self._holdings, team.rank)
            self._planned = catalog, keys
        return self._plan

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
    source: Iterator[Shard], encoder: Encoder, catalog: Catalog
) -> tuple[list[Holding], list[Shard | None], dict[int, Checksum]]:
    """Sets aside the shards that can wait for the plan. The others are encoded now, and stand as None."""
    holdings, shards, sums, views = [], list[Shard | None](), {}, set()
    for shard in source:
        name, tensor = shard.name, shard.tensor
        quantized = tensor.dtype == FP8 or (name.endswith(SCALE_SUFFIX) and name not in catalog.wanted)
        if name not in catalog.wanted and not quantized:
            continue
        catalog.check_shape(name, shard.shape)
        if now := quantized or not shard.lasting:
            if shard.box != whole(shard.shape):
                raise UnsupportedError(f"{name} is sharded and quantized already. Publish it unquantized, or whole.")
            encoder.take_whole(shard := shard.merged())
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
