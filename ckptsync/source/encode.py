"""Turning a source's shards into the jobs that write the next version of the mirror."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ckptsync.errors import InputError, SyncError
from ckptsync.formats.base import stray_scales
from ckptsync.formats.cpu import KINDS
from ckptsync.handoff import Promise
from ckptsync.source import resident
from ckptsync.source.convert import Converter, cast, untied
from ckptsync.source.fit import Fit
from ckptsync.source.jobs import FP8, JOB, RAW, Job
from ckptsync.source.passes import BATCH_BYTES, Device, Pass, Passes, tiles_of
from ckptsync.source.shard import ServedShard
from ckptsync.source.table import Table
from ckptsync.weights import digest
from ckptsync.weights.boxes import laid_at, matrix_of
from ckptsync.weights.slice import Slice
from ckptsync.weights.version import SAME, Version

SMALL_BYTES = 1 << 18  # a shard that is about to be overwritten is copied up to this size, and else waited for


class Program(NamedTuple):
    """The jobs for a source, which later steps use again. Their addresses count from the start of each shard."""

    jobs: dict[torch.device | None, tuple[np.ndarray, np.ndarray]]  # by device, with the number of each job's shard
    rest: list[tuple[int, list[Slice]]]  # the shards and tiles that need torch, and so have no job


class Encoder:
    """Writes one version into the mirror. It reads each shard before it takes the next, unless the shard is lasting."""

    def __init__(self, passes: Passes, writer: Pass, fit: Fit, quantize: bool) -> None:
        self._passes, self._pass, self._fit, self._quantize = passes, writer, fit, quantize
        self._mirror, self._version = passes.mirror, writer.version
        self.converter = Converter(fit)
        self._queue: list[Job] = []  # on the host
        self._queued: list[torch.Tensor] = []  # which keeps their memory alive
        self._queued_bytes = 0
        self._running: list[Promise[np.ndarray]] = []
        self._flushed: deque[tuple[Promise[np.ndarray], np.ndarray]] = deque()  # of the queue, with their jobs
        self._devices: set[Device] = set()
        # By tile: the shard that it is made of, or only its name once the shard's memory may be gone.
        self._origins: dict[int, ServedShard | str] = {}
        self._programs: list[tuple[Program, Table]] = []
        self._twins: list[tuple[str, Slice, int, np.ndarray]] = []  # tiles that came again, under a tied name
        self._kept: set[str] = set()  # scales
        self._passed: list[Slice] = []  # weights that came quantized

    def numbers(self, tiles: Sequence[Slice]) -> list[int]:
        """The tiles' numbers in the mirror. New tiles are added to it."""
        numbers = self._mirror.numbers
        if new := [tile for tile in dict.fromkeys(tiles) if tile not in numbers]:
            self._passes.wait()
            self._mirror.add(new)
        return [numbers[tile] for tile in tiles]

    def forms_of(self, tiles: Iterable[Slice]) -> list[Slice]:
        """Every tile that may be written for `tiles`: their values, their scales, and any unquantized form."""
        forms: list[Slice] = []
        for tile in tiles:
            forms += tile.stored if tile.is_weight else [tile]
            if tile.scheme and not self._quantize:
                forms.append(tile.unquantized())
        return forms

    # A source whose tensors all exist at once

    def compile(self, table: Table, work: Mapping[int, list[Slice]]) -> Program:
        """Makes the program for a table. `work` has the tiles to make of each shard."""
        self.numbers(self.forms_of(tile for tiles in work.values() for tile in tiles))
        rows: dict[torch.device | None, list[tuple[int, Job]]] = {}
        rest, seen = [], dict[Slice, tuple[object, ...]]()
        for number, tiles in work.items():
            shard, slow = table[number], []
            tensor, start = shard.tensor, int(table.addresses[number])
            view = tensor.device, start, tensor.stride(), tensor.dtype, shard.merge and number
            for tile in tiles:
                if seen.get(tile) == view:
                    continue  # tied, and done already
                if not shard.merge and tile not in seen and (found := self._job(shard, tile)):
                    device, job = found
                    rows.setdefault(device, []).append((number, job._replace(address=job.address - start)))
                else:
                    slow.append(tile)
                seen.setdefault(tile, view)
            if slow:
                rest.append((number, slow))
        jobs = {d: (np.array([job for _, job in own], JOB), np.array([n for n, _ in own])) for d, own in rows.items()}
        return Program(jobs, rest)

    def run(self, program: Program, table: Table) -> None:
        self._programs.append((program, table))
        for device, (relative, shards) in program.jobs.items():
            jobs = relative.copy()
            jobs["address"] += table.addresses[shards]
            self._start(device, jobs, table)
        for number, tiles in program.rest:
            self.take(table[number], tiles)

    # One shard at a time

    def take(self, shard: ServedShard, tiles: Iterable[Slice]) -> None:
        """Makes `tiles` of one shard. Each lies within the shard, or is made of its weight's statistics."""
        tiles = [tile for tile in tiles if self._fit.wants(tile)]
        if not tiles:
            return
        shard = shard.merged()
        if not shard.lasting and shard.tensor.is_cpu and shard.tensor.nbytes <= SMALL_BYTES:
            shard = shard._replace(tensor=shard.tensor.clone(), lasting=True)
        self.numbers(self.forms_of(tiles))
        jobs: dict[torch.device | None, list[Job]] = {}
        for tile in tiles:
            device, job = self._job(shard, tile) or (None, None)
            if job and not self._is_taken(job.tile):
                jobs.setdefault(device, []).append(job)
                self._origins[job.tile] = self._origins[job.scales] = shard
            else:
                self._convert(shard, tile)
        for device, own in jobs.items():
            if device is None:
                self._enqueue(own, shard.tensor)
            else:
                self._start(device, np.array(own, JOB), None)
                if not shard.lasting:
                    self._passes.devices[device].resident.hold_up_caller()  # its memory is about to be reused
        if shard.lasting:
            return
        if None in jobs or shard.tensor.is_cpu:
            self._wait_for_host()
        for own in jobs.values():
            for job in own:
                self._origins[job.tile] = self._origins[job.scales] = shard.name

    def _is_taken(self, tile: int) -> bool:
        """Whether this version has a job for the tile already. Only tied names lead to the same tile twice."""
        is_tied = self._mirror.tiles[tile].name in self._fit.whole.tied
        return tile in self._origins or (is_tied and self._origin(tile) is not None)

    def _job(self, shard: ServedShard, tile: Slice) -> tuple[torch.device | None, Job] | None:
        """The job that makes a tile, and its GPU, or None for the host. Returns None if the tile needs torch."""
        tensor, scheme, numbers = shard.tensor, tile.scheme, self._mirror.numbers
        if tensor.dtype not in KINDS or tensor.is_neg() or tile.optional or (tile.format and not scheme):
            return None
        if scheme and not self._quantize:
            tile, scheme = tile.unquantized(), None
        elif scheme and not self._fit.catalog.converts(shard.name, tensor.dtype):
            return None
        # A buffer may hold infinity, and only a lasting one is still there to be looked at when the pass says so.
        may_stay = self._quantize and (tile.role == "weight" or (tile.role == "buffer" and shard.lasting))
        block = scheme.block if scheme else None
        device = tensor.device if may_stay and resident.accepts(tensor.device, block) else None
        if not (scheme or tile.torch_dtype in KINDS) or not (device or tensor.is_cpu):
            return None
        try:
            matrix = tile.part_of(tensor, shard.box).view(matrix_of(tile))
        except RuntimeError:  # its dimensions are permuted
            return None
        down, across = matrix.stride()
        source = matrix.data_ptr(), down * tensor.itemsize, across * tensor.itemsize, KINDS[tensor.dtype]
        if not scheme:
            return device, Job(*source, KINDS[tile.torch_dtype], numbers[tile])
        rounding = KINDS[getattr(torch, scheme.rounding)]
        settings = *scheme.block, rounding, scheme.scale == "ue8m0"
        return device, Job(*source, FP8, numbers[tile], numbers[tile.stored[1]], *settings)

    def _convert(self, shard: ServedShard, tile: Slice) -> None:
        """Makes a tile with torch. An error counts only against the served models that want this tile."""
        converts = self._fit.catalog.converts(shard.name, shard.tensor.dtype)
        try:
            if converts and tile.scheme and not self._quantize:
                made = [(tile.unquantized(), cast(shard, tile.unquantized()))]
            else:
                made = self.converter.convert(shard, tile)
        except SyncError as error:
            self._fit.blame(shard.name, tile, error)
            return
        if tile.is_weight and not converts:
            self._passed.append(tile)
        for stored, tensor in made:
            self.put(stored, tensor, shard.name)

    def put(self, tile: Slice, tensor: torch.Tensor, name: str) -> None:
        """Queues finished bytes for a tile. `tensor` is contiguous and on the host."""
        [number] = self.numbers([tile])
        if self._is_taken(number):
            box = laid_at(self._mirror.boxes[[number]], np.array([tensor.data_ptr()]))
            self._twins.append((name, tile, number, digest.digests(box)[0]))
            return
        self._origins[number] = name
        pitch = int(self._mirror.boxes["width"][number])
        self._enqueue([Job(tensor.data_ptr(), pitch, 1, RAW, RAW, number)], tensor)

    def put_unless_kept(self, tile: Slice, tensor: torch.Tensor) -> None:
        if tile.name not in self._kept:
            self.put(tile, tensor, tile.name)

    def _enqueue(self, jobs: list[Job], tensor: torch.Tensor) -> None:
        self._queue += jobs
        self._queued.append(tensor)
        self._queued_bytes += tensor.nbytes
        if self._queued_bytes >= BATCH_BYTES:
            if len(self._running) > 1:
                self._running[-2].wait()  # which bounds the converted tensors that wait
            self._flush()

    def _flush(self) -> None:
        if self._queue:
            jobs = np.array(self._queue, JOB)
            self._start(None, jobs, self._queued)
            self._flushed.append((self._running[-1], jobs))
        self._queue, self._queued, self._queued_bytes = [], [], 0
        self._release_shards()

    def _release_shards(self) -> None:
        """Lets go of the shards that have been read and were finite. Small ones are copies, which would add up."""
        while self._flushed and self._flushed[0][0].done():
            promise, jobs = self._flushed.popleft()
            if promise.exception() or len(promise.result()):
                continue
            for number in tiles_of(jobs).tolist():
                origin = self._origins.get(number)
                if isinstance(origin, ServedShard):
                    self._origins[number] = origin.name

    def _start(self, device: torch.device | None, jobs: np.ndarray, memory: object) -> None:
        if device is None:
            self._running.append(self._passes.later(_holding, self._pass.run, jobs, memory))
            return
        if (own := self._passes.devices.get(device)) is None:
            own = self._passes.devices[device] = Device(device, self._mirror, self._passes.free_share)
        self._devices.add(own)
        own.launch(jobs)

    def _wait_for_host(self) -> None:
        self._flush()
        running, self._running = self._running, []
        for promise in running:
            promise.wait()
        self._refuse([tile for promise in running for tile in promise.result()])

    def _wait_for_devices(self) -> None:
        self._refuse([tile for device in self._devices for tile in device.resident.finish()])

    def _refuse(self, tiles: list[int]) -> None:
        """Reports the tiles that came out with NaN or infinity, against the served models that want them."""
        for number in sorted(map(int, tiles)):
            tile = self._mirror.tiles[number]
            origin = self._origin(number) or tile.name
            name = origin if isinstance(origin, str) else origin.name
            wanted = next((own for own in self._fit.tiles(name) if own.scheme and own.unquantized() == tile), tile)
            try:
                if isinstance(origin, str):
                    raise InputError(f"{name} has NaN or infinite values. Check the training step for divergence.")
                dtype = tile.format.rounded_to if tile.format else tile.torch_dtype
                origin.refuse_non_finite(dtype, allow_inf=tile.role == "buffer")
            except SyncError as error:
                self._fit.blame(name, wanted, error)

    def _origin(self, tile: int) -> ServedShard | str | None:
        if tile in self._origins:
            return self._origins[tile]
        for program, table in self._programs:
            for jobs, shards in program.jobs.values():
                for at in np.flatnonzero((jobs["tile"] == tile) | (jobs["scales"] == tile)):
                    return table[shards[at]]
        return None

    # What the source leaves out

    def keepable(self, base: Version | None, given: Collection[str], partial: bool) -> np.ndarray:
        """The tiles of `base` that stay if no rank is `given` them: the kv scales, and in a partial update all."""
        mirror, catalog = self._mirror, self._fit.catalog
        held = base.held if base else np.empty(0, np.int64)
        renewed = {piece.name for name in catalog.tied if name in given for piece in catalog.wanted.get(name, ())}
        kept = []
        for number in held.tolist() if partial else held[mirror.optional[held]].tolist():
            tile = mirror.tiles[number]
            pieces = () if tile.name in given or tile.name in renewed else catalog.wanted.get(tile.name, ())
            if any(tile.kind == piece.kind or (piece.scheme and tile.format == piece.format) for piece in pieces):
                kept.append(number)
        return np.array(kept, np.int64)

    def keep(self, base: Version, tiles: np.ndarray) -> None:
        """Carries tiles of `base` over to this version. It restores any that a failed version has overwritten."""
        mirror = self._mirror
        self._kept = {mirror.tiles[number].name for number in tiles[mirror.optional[tiles]]}
        intact = mirror.valid[tiles] & digest.equal(mirror.digests[tiles], base.after[tiles])
        self._running.append(self._passes.later(_no_faults, mirror.note_same, self._version, tiles[intact]))
        for number in tiles[~intact].tolist():
            tile = mirror.tiles[number]
            if (values := mirror.values_in(base, number)) is None:
                raise InputError(
                    f"The last {tile.name} was overwritten by a version that then failed, so this partial "
                    "update has nothing to build on. Publish the whole model once."
                )
            self.put(tile, values, tile.name)

    # The end

    def check(self) -> None:
        """Waits until all shards are read, and checks the results. After this, the source's tensors may change."""
        self._wait_for_host()
        self._wait_for_devices()
        if self._twins and self._devices:
            self._passes.later(self._bring_over).result()
        for name, tile, number, found in self._twins:
            if (self._mirror.digests[number] != found).any():
                origin = self._origin(number) or tile.name
                other = origin if isinstance(origin, str) else origin.name
                form = None if tile.name in self._fit.whole.tied else tile.format
                error = stray_scales(tile.name, form.weight) if form else untied(name, other)
                self._fit.blame(name, tile, error)
        for tile in self._passed:
            self._check_together(tile)
        self._origins, self._programs = {}, []

    def _check_together(self, tile: Slice) -> None:
        assert tile.format
        numbers = self.numbers(tile.stored)
        try:
            if (self._version.state[numbers] < SAME).any():
                raise tile.format.incomplete([tile.name])
            tile.format.check_together([self._mirror.values(number) for number in numbers])
        except SyncError as error:
            self._fit.blame(tile.name, tile, error)

    def _bring_over(self) -> None:
        while self._devices:
            self._devices.pop().bring_over(self._pass)

    def finish(self) -> None:
        """Completes the version, after `check`. A GPU's changes are brought to the host in the background."""
        is_on_host, finishing = not self._devices, self._passes.later(self._finish)
        if is_on_host:
            finishing.wait()

    def _finish(self) -> None:
        try:
            self._bring_over()
            if self._pass.abandoned:
                return
            self._version.saved.trim()
            self._version.done.set_result(None)
        except Exception as error:
            self._version.fail(error)


def _holding(run: Callable[[np.ndarray], np.ndarray], jobs: np.ndarray, memory: object) -> np.ndarray:
    """Runs the jobs. Being an argument keeps `memory`, which they read, alive until then."""
    return run(jobs)


def _no_faults(work: Callable[..., None], *args: object) -> np.ndarray:
    """Does `work` as if it were a run of jobs in which no tile had NaN or infinity."""
    work(*args)
    return np.empty(0, np.int64)
