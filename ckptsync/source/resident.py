"""A GPU's copy of the trainer's tiles, against which the pass finds what changed without moving the rest.

The trainer waits for one launch for each kind of job. A background thread then packs the changes on the device and
brings them to the host. The tables that drive the kernels stay on the device, and are described in device_pass.py.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ckptsync.device import SideStream, byte_limit, has_kernels
from ckptsync.errors import UnsupportedError
from ckptsync.formats import reference
from ckptsync.formats.scheme import Scheme
from ckptsync.source.jobs import BF16, FP8, JOB, Job
from ckptsync.weights.boxes import BOX, batches, grown, sizes

FREE_SHARE = 0.25  # of a GPU's free memory at the first sync; the optimizer's state may be yet to come
UNWANTED_SHARE = 0.1  # of the tiles here, in formats or cuts that no replica has any more
SLAB_BYTES = 1 << 28  # allocated at a time. A power of two, to which torch rounds pinned memory up.
BUFFER_BYTES = 1 << 26  # brought to the host at a time
MAX_TILE_BYTES = 1 << 28  # the kernels count within a tile, and within a buffer, in 32 bits
CHANGE_BYTES = 5  # on the bus: an offset and a value
VALUE_BYTES = np.array([1, 2, 2, 4, 1])  # by kind


class Found(NamedTuple):
    """The changed bytes of some tiles, brought to the host."""

    numbers: np.ndarray  # of tiles
    counts: np.ndarray  # of changes in each
    offsets: np.ndarray  # int64, in bytes from the tile's start, rising within a tile
    values: np.ndarray  # uint8, the new bytes
    moves: np.ndarray  # how far each tile's checksum has moved, which the changes must account for


class _Launch(NamedTuple):
    """The jobs of one call, as the device has them."""

    jobs: np.ndarray
    table: torch.Tensor
    owners: dict[tuple[int, ...], torch.Tensor]  # by kind


class _Parcel(NamedTuple):
    """Tiles, or their changes, on the way to the host."""

    tiles: np.ndarray
    counts: np.ndarray | None  # None for whole tiles
    moves: np.ndarray | None
    starts: np.ndarray
    buffer: torch.Tensor
    arrival: Any


def accepts(device: torch.device, block: tuple[int, int] | None) -> bool:
    """Whether the pass serves tensors on `device`. `block` is None for casts and raw bytes."""
    if not has_kernels(device):
        return False
    from ckptsync.formats import gpu

    _prove(device)
    return block is None or gpu.fits(Scheme((int(block[0]), int(block[1]))))


class Resident:
    """Holds tiles on one GPU, launches the pass over them, and brings the changes to the host."""

    def __init__(self, device: torch.device, boxes: np.ndarray, free_share: float = FREE_SHARE) -> None:
        self.device, self._stream = device, SideStream(device)
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
        self._room = byte_limit("CKPTSYNC_PUBLISHER_DEVICE_BYTES", int(free * free_share))
        self._budget = self._room
        self.slabs: list[torch.Tensor] = []
        self._placed = np.zeros(0, bool)
        self._launched = np.zeros(0, bool)  # since the last collect
        self._collected = np.zeros(0, bool)  # the host has been given all that the tile held before this step
        # By first tile. What the last step did not repeat is dropped.
        self._launches: dict[int, _Launch] = {}
        self._earlier: dict[int, _Launch] = {}
        with self._working():
            self._places = torch.empty(0, 2, dtype=torch.int64, device=device)
            self._notes = torch.zeros(0, 3, dtype=torch.int32, device=device)
            self._checksums = torch.zeros(0, dtype=torch.int32, device=device)  # as of each tile's last collect
        self.grow(boxes)

    def grow(self, boxes: np.ndarray) -> None:
        """Extends the tables to `boxes`, after the mirror has gained tiles."""
        self._rows, self._widths, self._sizes = boxes["rows"].copy(), boxes["width"].copy(), sizes(boxes)
        flags = self._placed, self._launched, self._collected
        self._placed, self._launched, self._collected = (grown(column, len(boxes)) for column in flags)
        with self._working():
            self._places, self._notes, self._checksums = (
                torch.cat([table, table.new_zeros(len(boxes) - len(table), *table.shape[1:])])
                for table in (self._places, self._notes, self._checksums)
            )

    def launch(self, jobs: np.ndarray) -> None:
        """Queues the pass over `jobs`, after the work that the caller's stream holds now."""
        from ckptsync.source import device_pass

        if not len(jobs):
            return
        tiles = np.concatenate([jobs["tile"], jobs["scales"][(jobs["stored"] == FP8) & (jobs["scales"] >= 0)]])
        self._collected[tiles] &= ~self._launched[tiles]
        self._launched[tiles] = True
        with self._working():
            self._place(tiles[~self._placed[tiles]])
            # Out of the cache while it changes, so that an interrupt leaves no table that differs from its jobs.
            key = int(tiles[0])
            launch = self._readdress(self._earlier.pop(key, None), jobs) or self._tabulate(jobs)
            self._launches[key] = launch
        self._stream.follow_caller()
        with self._working():
            for kind, owners in launch.owners.items():
                device_pass.run(kind, launch.table, owners, self._places, self._notes)

    def hold_up_caller(self) -> None:
        """Makes the caller's stream wait for the pass, so that later work there may overwrite or free the sources."""
        self._stream.hold_up_caller()

    def finish(self) -> np.ndarray:
        """Waits for the pass. Returns the tiles whose values or scales have NaN or infinity."""
        self._stream.finish()
        with self._working():
            return self._notes[:, 1].nonzero().cpu().numpy()[:, 0]

    def forget(self) -> None:
        """Abandons the step, if there is one. Its tiles come whole when they are next launched."""
        if self._launched.any():
            self._stream.finish()
            self._end_step()

    def keep(self, wanted: np.ndarray) -> None:
        """Frees all tiles if too many of them are not `wanted` any more. Call it between steps."""
        if self._sizes[self._placed & ~wanted].sum() > UNWANTED_SHARE * self._sizes[self._placed].sum():
            self._stream.finish()
            self._collected[:] = self._placed[:] = False
            self.slabs, self._room = [], self._budget

    def collect(self, stale: np.ndarray, densest: float) -> Iterator[Found | np.ndarray]:
        """Yields what the step changed: as changed bytes, or for tiles that come whole as raw jobs.

        A tile comes whole if it is `stale`, if more than the share `densest` of it changed, or if its checksum moved
        though no byte differed, which means that damage had made the change already. The memory of raw jobs lasts until
        the next iteration.
        """
        launched, whole = self._launched.copy(), self._launched & (stale | ~self._collected)
        with self._working():
            counted, _, checksums = self._notes.unbind(1)
            moved = torch.where(checksums.bool(), checksums - self._checksums, 0)  # it is 0 if there was no launch
            self._checksums += moved
            changed = (counted | moved).nonzero()
            table = torch.cat([changed.int(), counted[changed], moved[changed]], 1).cpu().numpy()
        tiles, counts, moves = table.astype(np.int64).T
        self._end_step()
        whole[tiles[(counts == 0) | (counts > densest * self._sizes[tiles])]] = True
        tiles, counts, moves = (column[~whole[tiles]] for column in (tiles, counts, moves))
        loads = [(tiles[run], counts[run], moves[run]) for run in batches(CHANGE_BYTES * counts, BUFFER_BYTES)]
        yield from self._carry([*loads, *self._whole_loads(np.flatnonzero(whole))])
        self._collected |= launched

    def fetch(self, tiles: np.ndarray) -> Iterator[Found | np.ndarray]:
        """Yields `tiles` whole, as raw jobs. Call it after `collect`."""
        return self._carry(self._whole_loads(tiles))

    def _whole_loads(self, tiles: np.ndarray) -> list[tuple[np.ndarray, ...]]:
        return [(tiles[run],) for run in batches(_padded(self._sizes[tiles]), BUFFER_BYTES)]

    def _carry(self, loads: list[tuple[np.ndarray, ...]]) -> Iterator[Found | np.ndarray]:
        parcels = (self._send(*load) for load in loads)
        parcel = next(parcels, None)
        while parcel is not None:
            following = next(parcels, None)  # travels while the host works on this one
            yield self._receive(parcel)
            parcel = following

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        with self._stream.use(), torch.inference_mode(False):  # another thread will write to what this one makes
            yield

    def _end_step(self) -> None:
        self._collected &= ~self._launched
        with self._working():
            self._notes.zero_()
        self._launched[:] = False
        if self._launches:
            self._earlier, self._launches = self._launches, {}

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        """Copies an array to the device without waiting. torch holds the pinned memory until the copy is done."""
        source = torch.from_numpy(np.ascontiguousarray(array))
        pinned = self._stream.host_bytes(source.nbytes).view(source.dtype).view(source.shape).copy_(source)
        return torch.empty(source.shape, dtype=source.dtype, device=self.device).copy_(pinned, non_blocking=True)

    def _place(self, tiles: np.ndarray) -> None:
        """Finds memory for tiles and their marks. The kernels reach what does not fit the device over the bus."""
        if not len(tiles):
            return
        size = self._sizes[tiles]
        if size.max() > MAX_TILE_BYTES:
            raise UnsupportedError(f"A tile of {size.max()} bytes is too large for a GPU. Move its tensor to the CPU.")
        needs = _padded(size) + _padded(-(-size // 8))
        addresses = _starts(needs)
        fitting = int(np.searchsorted(addresses + needs, self._room, "right"))
        spilled = [slice(fitting + run.start, fitting + run.stop) for run in batches(needs[fitting:], SLAB_BYTES)]
        for run in [*batches(needs[:fitting], SLAB_BYTES), *spilled]:
            nbytes = int(needs[run].sum())
            if run.start < fitting:
                self.slabs.append(torch.empty(nbytes, dtype=torch.uint8, device=self.device))
                self._room -= nbytes
            else:
                self.slabs.append(self._stream.host_bytes(nbytes))
            addresses[run] += self.slabs[-1].data_ptr() - addresses[run.start]
        self._places[self._upload(tiles)] = self._upload(np.stack([addresses, size], 1))
        self._placed[tiles] = True

    def _readdress(self, launch: _Launch | None, jobs: np.ndarray) -> _Launch | None:
        """Gives an earlier launch the addresses of `jobs`. Returns None if they differ in more than addresses."""
        if launch is None or len(launch.jobs) != len(jobs):
            return None
        shifts = jobs["address"] - launch.jobs["address"]
        launch.jobs["address"] = jobs["address"]
        if (shifts % 16).any() or launch.jobs.tobytes() != jobs.tobytes():
            return None
        moved = np.flatnonzero(shifts)
        if len(moved):
            rows, addresses = self._upload(np.stack([moved, jobs["address"][moved]]))
            launch.table[:, 0].index_copy_(0, rows, addresses)
        return launch

    def _tabulate(self, jobs: np.ndarray) -> _Launch:
        """Uploads the table of `jobs`, and for each kind of job the job of each program."""
        from ckptsync.source.device_pass import RUN_BYTES

        tiles, quantized = jobs["tile"], jobs["stored"] == FP8
        rows, widths = self._rows[tiles], self._widths[tiles]
        settings = [np.where(quantized, jobs[field], 0) for field in ("height", "width", "rounding", "ue8m0")]
        blocks = -(-rows // np.maximum(settings[0], 1)) * -(-widths // np.maximum(settings[1], 1))
        if (quantized & (jobs["scales"] >= 0) & (self._sizes[jobs["scales"]] != 4 * blocks)).any():
            raise ValueError("a tile of scales does not fit its tile of values")
        programs = np.where(quantized, blocks, -(-rows * widths // RUN_BYTES))
        grouped = (widths | settings[1]) % 16 == 0
        aligned = (jobs["address"] | jobs["row_stride"]) % 16 == 0
        vectors = grouped & aligned & (jobs["column_stride"] == VALUE_BYTES[jobs["given"]])
        kinds = np.stack([jobs["given"], jobs["stored"], grouped, vectors, *settings], 1)

        members, firsts, left = {}, np.zeros(len(jobs), np.int64), np.flatnonzero(programs)
        while len(left):
            alike = (kinds[left] == kinds[left[0]]).all(1)
            members[tuple(kinds[left[0]].tolist())] = left[alike]
            firsts[left[alike]] = _starts(programs[left[alike]])
            left = left[~alike]
        source = [jobs[field] for field in ("address", "row_stride", "column_stride")]
        columns = widths // VALUE_BYTES[jobs["stored"]]
        table = self._upload(np.stack([*source, rows, columns, tiles, jobs["scales"], firsts], 1))
        owners = {}
        for kind, chosen in members.items():
            numbers, repeats = self._upload(np.stack([chosen, programs[chosen]]).astype(np.int32))
            owners[kind] = numbers.repeat_interleave(repeats, output_size=int(programs[chosen].sum()))
        return _Launch(jobs.copy(), table, owners)

    def _send(self, tiles: np.ndarray, counts: np.ndarray | None = None, moves: np.ndarray | None = None) -> _Parcel:
        from ckptsync.source import device_pass

        lengths = _padded(self._sizes[tiles]) if counts is None else counts
        starts, total = _starts(lengths), int(lengths.sum())
        with self._working():
            wanted = self._upload(np.stack([tiles, starts], 1).astype(np.int32))
            if counts is None:
                packed = torch.empty(total, dtype=torch.uint8, device=self.device)
                grid = len(tiles), -(-int(lengths.max()) // (16 * device_pass.COPY_BYTES))
                device_pass.pack_tiles[grid](wanted, self._places, packed, BYTES=device_pass.COPY_BYTES)
            else:
                packed = torch.empty(CHANGE_BYTES * total, dtype=torch.uint8, device=self.device)
                outputs = packed[: 4 * total].view(torch.int32), packed[4 * total :]
                device_pass.pack_changes[(len(tiles),)](wanted, self._places, *outputs, WORDS=device_pass.MARK_WORDS)
            buffer = self._stream.host_bytes(len(packed)).copy_(packed, non_blocking=True)
        return _Parcel(tiles, counts, moves, starts, buffer, self._stream.mark())

    def _receive(self, parcel: _Parcel) -> Found | np.ndarray:
        self._stream.wait(parcel.arrival)
        if parcel.counts is not None and parcel.moves is not None:
            offsets, values = np.split(parcel.buffer.numpy(), [4 * parcel.counts.sum()])
            offsets = offsets.view(np.int32).astype(np.int64)
            return Found(parcel.tiles, parcel.counts, offsets, values.copy(), parcel.moves)
        jobs = np.zeros(len(parcel.tiles), JOB)  # of the kind RAW
        jobs["address"], jobs["tile"], jobs["scales"] = parcel.buffer.data_ptr() + parcel.starts, parcel.tiles, -1
        jobs["row_stride"], jobs["column_stride"] = self._widths[parcel.tiles], 1
        return jobs


def _padded(lengths: np.ndarray) -> np.ndarray:
    return -(-lengths // 16) * 16


def _starts(lengths: np.ndarray) -> np.ndarray:
    return np.asarray(lengths.cumsum() - lengths)


@functools.cache
def _prove(device: torch.device) -> None:
    """Checks the pass against the reference on a hard sample, once for each device, since the compiler could differ."""
    from ckptsync.formats import gpu

    sample, scheme = gpu.hard_sample(), Scheme()
    boxes = np.zeros(2, BOX)
    boxes["rows"], boxes["width"] = (len(sample), 1), (sample.shape[1], 4 * scheme.grid(sample.shape)[1])
    resident, stored = Resident(device, boxes), []
    for weight in (torch.zeros_like(sample), sample):
        source = weight.to(device)
        job = Job(source.data_ptr(), 2 * source.stride(0), 2, BF16, FP8, 0, 1, *scheme.block, rounding=BF16)
        resident.launch(np.array([job], JOB))
        resident.finish()
        found = list(resident.collect(np.zeros(2, bool), 1.0))
        stored.append(torch.cat([part.view(torch.uint8).flatten() for part in reference.quantize(weight, scheme)]))
    changed = (stored[0] != stored[1]).numpy()
    expected = np.flatnonzero(changed) % sample.numel(), stored[1].numpy()[changed]
    if len(found) != 1 or not all(map(np.array_equal, found[0][2:4], expected)):
        raise UnsupportedError(
            f"On {device}, Triton does not quantize and compare exactly as the recipe does. "
            "Move the weights to the CPU to publish them, and report this."
        )
