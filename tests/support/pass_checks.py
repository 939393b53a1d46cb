"""Checks of the pass on a device, alone: against the reference and torch's casts. They join device_checks' list."""

import ctypes
import os
from unittest import mock

import numpy as np
import pytest
import torch

import ckptsync
from ckptsync.formats import reference
from ckptsync.formats.scheme import Scheme
from ckptsync.source import device_pass, jobs, resident
from ckptsync.weights.boxes import BOX
from tests.support import grouped_checks, round_trip_checks  # noqa: F401  (they join the list too)
from tests.support.device_checks import CHECKS, DTYPES, SCALES, check, counting, randn, raw

__all__ = ["CHECKS"]

KINDS = {torch.uint8: jobs.RAW, torch.bfloat16: jobs.BF16, torch.float16: jobs.FP16, torch.float32: jobs.FP32}


def stored(matrix, form):
    """The tiles that a matrix becomes. `form` is a scheme or a dtype."""
    matrix = matrix.cpu()
    parts = reference.quantize(matrix, form) if isinstance(form, Scheme) else [matrix.to(form)]
    return [raw(part.flatten().clone()).view(len(part), -1).numpy() for part in parts]


class Host:
    """Gives a Resident matrices as jobs, and keeps its own tiles from what comes back."""

    def __init__(self, matrices, forms, room=1 << 30):
        made = [stored(*pair) for pair in zip(matrices, forms, strict=True)]
        self.forms, self.firsts = forms, np.cumsum([0, *map(len, made)])
        self.tiles = [np.full_like(tile, 0x7F) for tiles in made for tile in tiles]
        boxes = np.zeros(len(self.tiles), BOX)
        boxes["rows"], boxes["width"] = zip(*(tile.shape for tile in self.tiles), strict=True)
        with mock.patch.dict(os.environ, CKPTSYNC_PUBLISHER_DEVICE_BYTES=str(room)):
            self.resident = resident.Resident(matrices[0].device, boxes)

    def jobs(self, matrices):
        rows = []
        for matrix, form, tile in zip(matrices, self.forms, self.firsts, strict=False):
            source = matrix.data_ptr(), *(matrix.element_size() * step for step in matrix.stride()), KINDS[matrix.dtype]
            if isinstance(form, Scheme):
                rounding = KINDS[getattr(torch, form.rounding)]
                rows.append((*source, jobs.FP8, tile, tile + 1, *form.block, rounding, form.scale == "ue8m0"))
            else:
                rows.append((*source, KINDS[form], tile, -1, 0, 0, 0, 0))
        return np.array(rows, jobs.JOB)

    def step(self, matrices, stale=(), densest=1.0, calls=1):
        """Returns the tiles that came whole."""
        for part in np.array_split(self.jobs(matrices), calls):
            self.resident.launch(part)
        assert self.resident.finish().tolist() == []
        whole, seen = [], []
        for found in self.resident.collect(np.isin(np.arange(len(self.tiles)), stale), densest):
            if isinstance(found, resident.Found):
                seen += found.numbers.tolist()
                rows = zip(found.numbers, found.counts.cumsum(), found.counts, found.moves, strict=True)
                for number, end, count, move in rows:
                    tile = self.tiles[number].reshape(-1)
                    offsets, values = found.offsets[end - count : end], found.values[end - count : end]
                    assert (np.diff(offsets) > 0).all()
                    assert (tile[offsets] != values).all()
                    assert ((values.astype(int) - tile[offsets]) @ (2 * offsets + 1) - move) % 2**32 == 0
                    tile[offsets] = values
            else:
                for job in found:
                    tile = self.tiles[job["tile"]]
                    assert (job["given"], job["stored"], job["row_stride"]) == (jobs.RAW, jobs.RAW, tile.shape[1])
                    ctypes.memmove(tile.ctypes.data, int(job["address"]), tile.size)
                    whole.append(int(job["tile"]))
        assert len(set(whole + seen)) == len(whole + seen)
        expected = [tile for pair in zip(matrices, self.forms, strict=False) for tile in stored(*pair)]
        for number, tile in enumerate(expected):
            assert np.array_equal(self.tiles[number], tile), f"tile {number}"
        return whole


def assert_follows(matrices, forms, **options):
    """A first step, and two that change different values in place, so that old marks must go."""
    host = Host(matrices, forms, **options)
    assert host.step(matrices) == list(range(len(host.tiles)))
    for step in (1, 2):
        for matrix in matrices:
            if matrix.stride(0):
                matrix[step % len(matrix) :: 7, ::5] *= 3
                matrix[-1, -1] += 9
        assert host.step(matrices) == []
    return host


@check(DTYPES, SCALES, ["bfloat16", "float16"])
def the_pass_quantizes_each_dtype_with_edge_blocks(device, dtype, scale, rounding):
    matrices = [randn(130, cols).to(device, dtype) for cols in (144, 131)]
    assert_follows(matrices, [Scheme((128, 128), scale, rounding)] * 2)


@check([(64, 64), (1, 128), (128, 1), (48, 100), (3, 5), (5, 48), (128, 256)])
def the_pass_quantizes_any_block(device, block):
    shapes = [(block[0] + 1, 2 * block[1]), (1, 1), (1, 16)]
    assert_follows([randn(*shape).to(device, torch.bfloat16) for shape in shapes], [Scheme(block)] * 3)


@check([Scheme(), torch.float16, torch.uint8])
def the_pass_reads_strided_sources(device, form):
    stack = (9 * randn(6, 144, 160)).to(device, torch.uint8 if form == torch.uint8 else torch.bfloat16)
    views = [stack[0].T, stack[1, 3:, 5:-11], stack[2, ::2, ::3], stack[3, :1].expand(130, -1), stack[4, :, 16:48]]
    assert_follows([*views, stack[5, :, :1]], [form] * 6)


@check(DTYPES, DTYPES)
def the_pass_casts_as_torch_does(device, given, form):
    bits = torch.arange(1 << 16, dtype=torch.int32)
    if given == torch.float32:  # ties of both 16-bit formats, and their neighbours
        values = (bits << 16 | torch.tensor([0x8000, 0x1000, 0x3000, 0x7FFF, 0x8001])[bits % 5].int()).view(given)
    else:
        values = bits.to(torch.uint16).view(given)
    every = torch.where(values.to(form).isfinite(), values, 0).view(64, -1).to(device)
    Host([every], [form]).step([every])
    assert_follows([randn(*shape).to(device, given) for shape in [(70, 64), (33, 131), (1, 1)]], [form] * 3)


@check([Scheme(), Scheme(scale="ue8m0"), torch.bfloat16, torch.float16, torch.float32])
def the_pass_names_the_tiles_that_are_not_finite(device, form):
    values = [1.0, torch.nan, -torch.inf, 2.0, torch.finfo().max]
    matrices = [torch.ones(3, 144, device=device) for _ in values]
    host = Host(matrices, [form] * len(values))
    host.step(matrices)
    for matrix, value in zip(matrices, values, strict=True):
        matrix[2, 143] = value
    host.resident.launch(host.jobs(matrices))
    assert host.resident.finish().tolist() == host.firsts[[1, 2] if form == torch.float32 else [1, 2, 4]].tolist()
    host.resident.forget()
    matrices[1] = matrices[2] = matrices[4] = matrices[3]
    assert host.step(matrices) == list(range(len(host.tiles)))


@check([0, 30_000, 1 << 30])
def stale_and_dense_tiles_come_whole_through_small_buffers(device, room):
    matrices = [randn(40, 100 + n, seed=n).to(device) for n in range(6)]
    host = Host(matrices, [torch.bfloat16] * 6, room)
    with mock.patch.multiple(resident, BUFFER_BYTES=20_000, SLAB_BYTES=20_000):
        assert host.step(matrices[:4]) == [0, 1, 2, 3]
        assert sum(map(len, host.resident.slabs)) < 1.13 * sum(tile.size for tile in host.tiles[:4])
        for n, matrix in enumerate(matrices):
            matrix[: 40 if n == 3 else 18] *= -1
        assert host.step(matrices, stale=[1], densest=0.25, calls=3) == [1, 3, 4, 5]
        assert host.step(matrices) == []
    if device == "cuda":
        assert sum(len(slab) for slab in host.resident.slabs if not slab.is_pinned()) <= room
        assert any(slab.is_cuda for slab in host.resident.slabs) == (room > 0)


@check()
def a_tile_longer_than_one_round_of_packing(device):
    assert_follows([(9 * randn(300, 1008)).to(device, torch.int32).to(torch.uint8)], [torch.uint8])


@check()
def tables_are_kept_while_sources_only_move(device):
    matrices = [randn(16, 32, seed=n).to(device, torch.bfloat16) for n in range(12)]
    host = Host(matrices, [Scheme(), torch.float32] * 6)
    host.step(matrices)
    with counting(host.resident, "_tabulate") as tables, counting(device_pass, "run") as launches:
        old, matrices[3] = matrices[3], matrices[3] * 2
        old.fill_(torch.nan)
        assert host.step(matrices) == []
        assert (tables.call_count, launches.call_count) == (0, 2)
        matrices[3] = randn(513).to(device, torch.bfloat16)[1:].view(16, 32)  # too far out of line for vectors
        matrices[4] = matrices[4].float() * 3
        assert host.step(matrices) == []
        assert (tables.call_count, launches.call_count) == (1, 6)


@check()
def a_collect_that_was_cut_short_leaves_its_tiles_to_come_whole(device):
    matrices = [randn(8, 16).to(device)]
    host = assert_follows(matrices, [torch.float32])
    matrices[0][0, 0] = 5
    host.resident.launch(host.jobs(matrices))
    host.resident.finish()
    next(host.resident.collect(np.zeros(1, bool), 1.0))
    assert host.step(matrices) == [0]


@check([Scheme(), torch.bfloat16])
def the_pass_reaches_rows_past_two_to_the_32_bytes(device, form):
    matrix = torch.empty(3, (1 << 30) + 64, dtype=torch.bfloat16, device=device)[:, -32:]
    assert_follows([matrix.copy_(randn(3, 32))], [form])


@check()
def the_pass_is_proven_before_it_is_accepted(device):
    def wrong(weight, scheme, real=reference.quantize):
        return real(weight * 1.01, scheme)

    resident._prove.cache_clear()
    with mock.patch.object(reference, "quantize", wrong), pytest.raises(ckptsync.SyncError, match="exactly"):
        resident.accepts(torch.device(device), None)
    assert [resident.accepts(torch.device(device), b) for b in (None, (128, 128), (256, 256))] == [True, True, False]
    assert not resident.accepts(torch.device("meta"), None)
