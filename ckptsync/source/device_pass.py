"""The pass in Triton, and the kernels that pack what it changed. source/resident.py makes their tables.

A tile's bytes are followed by its marks, in which bit i says whether byte i changed. A program holds its values as
[groups, lanes], where a group is what one thread stores: up to 16 bytes of a row. In a GROUPED tile every group is
whole and aligned, so its marks are one int16 that no other thread touches.

- `places` is int64 [tiles, 2]: the address and the size of each tile.
- `notes` is int32 [tiles, 3]: how many bytes changed, whether any value is not finite, and a checksum of the bytes.
- `jobs` is int64 [jobs, 8]: address, row stride, column stride, rows, columns, tile, tile of scales, first program.
- `owners` is int32 [programs]: the job of each.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from ckptsync.formats import gpu
from ckptsync.formats.casts import INFINITY
from ckptsync.formats.scheme import Scheme
from ckptsync.source.jobs import BF16, FP8, FP16, FP32, RAW

RUN_BYTES = 1 << 13  # that one program of a cast or a copy stores
COPY_BYTES = 1 << 14  # that one program packs of a whole tile
MARK_WORDS = 1 << 11  # read at a time
TYPES = {RAW: tl.uint8, BF16: tl.int16, FP16: tl.float16, FP32: tl.float32}

_INFINITY = tl.constexpr(INFINITY)


@triton.jit
def _pointer(address: tl.tensor, TYPE: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(address.to(tl.pointer_type(TYPE)), ALIGNMENT)


@triton.jit
def _count_bits(words: tl.tensor) -> tl.tensor:
    words = words.to(tl.uint32)
    words -= (words >> 1) & 0x55555555
    words = (words & 0x33333333) + ((words >> 2) & 0x33333333)
    return ((((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _place(places: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's address, its size, and the address of its marks."""
    address, size = tl.load(places + 2 * tile), tl.load(places + 2 * tile + 1)
    return address, size.to(tl.int32), address + (size + 15) // 16 * 16


@triton.jit
def _read(
    job: tl.tensor, row: tl.tensor, col: tl.tensor, inside: tl.tensor,
    GIVEN: tl.constexpr, LANES: tl.constexpr, GROUPED: tl.constexpr, VECTORS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads the source's values. If GROUPED, the arguments are [groups, 1], for the first value of each group."""
    SIZE: tl.constexpr = GIVEN.primitive_bitwidth // 8
    lanes, first = tl.arange(0, LANES)[None, :], tl.load(job) + row * tl.load(job + 1)
    if VECTORS:
        ALIGNMENT: tl.constexpr = min(LANES * SIZE, 16)
        sources = _pointer(first + col * SIZE, GIVEN, (ALIGNMENT, ALIGNMENT)) + lanes
    elif GROUPED:
        sources = (first + (col + lanes) * tl.load(job + 2)).to(tl.pointer_type(GIVEN))
    else:
        sources = (first + col * tl.load(job + 2)).to(tl.pointer_type(GIVEN))
    return tl.load(sources, mask=inside, other=0)


@triton.jit
def _overwrite(
    places: tl.tensor, notes: tl.tensor, tile: tl.tensor, at: tl.tensor, new: tl.tensor, inside: tl.tensor,
    GROUPED: tl.constexpr,
) -> None:  # fmt: skip
    """Stores, marks and counts the integers of `new` that differ from the tile's. Shapes are as for `_read`.

    All of `new` is added to the checksum: each byte plus one, times twice its offset plus one, modulo 2**32.
    """
    SIZE: tl.constexpr = new.dtype.primitive_bitwidth // 8
    address, _, marks = _place(places, tile)
    lanes, offset = tl.arange(0, new.shape[1])[None, :], at * SIZE
    if GROUPED:
        targets = _pointer(address + offset, new.dtype, (16, 16)) + lanes
    else:
        targets = (address + offset).to(tl.pointer_type(new.dtype))
        words = marks.to(tl.pointer_type(tl.int32)) + (offset >> 5)
        marked = (tl.load(words, mask=inside, other=0) >> (offset & 31)) & ((1 << SIZE) - 1)
    flipped = (tl.load(targets, mask=inside, other=0) ^ new).to(tl.int32)
    tl.debug_barrier()  # several threads may hold one value, and all must see the old one

    changed, terms = tl.zeros(new.shape, tl.int32), tl.zeros(new.shape, tl.int32)
    offsets = offset + lanes * SIZE if GROUPED else offset
    for byte in tl.static_range(SIZE):
        terms += (((new.to(tl.int32) >> (8 * byte)) & 0xFF) + 1) * (2 * (offsets + byte) + 1)
        changed |= tl.where(inside & (((flipped >> (8 * byte)) & 0xFF) != 0), 1 << byte, 0)
    if GROUPED:
        changed = tl.sum(changed << (lanes * SIZE), 1, keep_dims=True)
        tl.store(marks.to(tl.pointer_type(tl.int16)) + (offset >> 4), changed.to(tl.int16), mask=inside)
    else:  # other programs own the other bits of these words
        tl.atomic_xor(words, (marked ^ changed) << (offset & 31), mask=marked != changed, sem="relaxed")
    tl.store(targets, new, mask=changed != 0)
    count = tl.sum(_count_bits(changed))
    tl.atomic_add(notes + 3 * tile, count, mask=count != 0, sem="relaxed")
    checksum = tl.sum(tl.sum(tl.where(inside, terms, 0), 1).to(tl.int64))  # the interpreter's last sum may not wrap
    tl.atomic_add(notes + 3 * tile + 2, checksum.to(tl.int32), sem="relaxed")


@triton.jit
def _own_job(jobs: tl.tensor, owners: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's job, its own number within that, and the job's rows, columns and tile."""
    job = jobs + 8 * tl.load(owners + tl.program_id(0)).to(tl.int64)
    number = tl.program_id(0) - tl.load(job + 7).to(tl.int32)
    return job, number, tl.load(job + 3).to(tl.int32), tl.load(job + 4).to(tl.int32), tl.load(job + 5)


@triton.jit
def quantize_tiles(
    jobs: tl.tensor, owners: tl.tensor, places: tl.tensor, notes: tl.tensor,
    GIVEN: tl.constexpr, GROUPED: tl.constexpr, VECTORS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PADDED_HEIGHT: tl.constexpr, PADDED_WIDTH: tl.constexpr,
    LANES: tl.constexpr, UE8M0: tl.constexpr, TO_FP16: tl.constexpr,
) -> None:  # fmt: skip
    job, block, rows, cols, tile = _own_job(jobs, owners)
    grid_cols = tl.cdiv(cols, WIDTH)
    down, across = gpu.block_places(PADDED_HEIGHT, PADDED_WIDTH, LANES)
    if not GROUPED:
        across = across + tl.arange(0, LANES)[None, :]
    row, col = block // grid_cols * HEIGHT + down, block % grid_cols * WIDTH + across
    inside = (row < rows) & (col < cols) & (down < HEIGHT) & (across < WIDTH)

    loaded = _read(job, row, col, inside, GIVEN, LANES, GROUPED, VECTORS)
    codes, scale = gpu.quantize_block(loaded, UE8M0, TO_FP16, False)  # ptxas 12.9 crashes on comparing cast bytes
    _overwrite(places, notes, tile, row * cols + col, codes, inside, GROUPED)

    bits, scales, one = scale.to(tl.int32, bitcast=True), tl.load(job + 6), tl.zeros([1, 1], tl.int32)
    tl.store(notes + 3 * tile + 1, 1, mask=bits >= _INFINITY)
    if scales >= 0:
        _overwrite(places, notes, scales, one + block, one + bits, one == 0, False)


@triton.jit
def cast_tiles(
    jobs: tl.tensor, owners: tl.tensor, places: tl.tensor, notes: tl.tensor,
    GIVEN: tl.constexpr, GROUPED: tl.constexpr, VECTORS: tl.constexpr, STORED: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    LANES: tl.constexpr = 128 // STORED.primitive_bitwidth
    job, run, rows, cols, tile = _own_job(jobs, owners)
    at = (run * GROUPS + tl.arange(0, GROUPS)[:, None]) * LANES
    if not GROUPED:
        at = at + tl.arange(0, LANES)[None, :]
    inside = at < rows * cols

    new = _read(job, at // cols, at % cols, inside, GIVEN, LANES, GROUPED, VECTORS)
    if not STORED.is_uint8():
        bits = gpu.float_bits(new)
        if STORED.is_fp32():
            new = bits
        elif STORED.is_fp16():
            half = bits.to(tl.float32, bitcast=True).to(tl.float16)
            new, bits = half.to(tl.int16, bitcast=True), gpu.float_bits(half)
        else:
            bits = tl.where((bits & 0x7FFFFFFF) > _INFINITY, 0x7FC00000, gpu.rounded_bits(new, False))
            new = (bits >> 16).to(tl.int16)
        tl.store(notes + 3 * tile + 1, 1, mask=tl.max(bits & _INFINITY) == _INFINITY)
    _overwrite(places, notes, tile, at, new, inside, GROUPED)


@triton.jit
def pack_changes(
    wanted: tl.tensor, places: tl.tensor, offsets: tl.tensor, values: tl.tensor, WORDS: tl.constexpr
) -> None:  # fmt: skip
    """Packs the offsets and values of one tile's marked bytes. `wanted` is int32 [tiles, 2]: a tile, and its start."""
    address, size, marks = _place(places, tl.load(wanted + 2 * tl.program_id(0)).to(tl.int64))
    done, start = tl.zeros([], tl.int32), tl.load(wanted + 2 * tl.program_id(0) + 1)
    while 32 * done < size:
        word = done + tl.arange(0, WORDS)
        left = size - 32 * word
        bits = tl.load(marks.to(tl.pointer_type(tl.int32)) + word, mask=left > 0, other=0)
        bits = tl.where(left < 32, bits & ((1 << (left & 31)) - 1), bits)  # marks past the end are never written
        counts = _count_bits(bits)
        slot, rounds = start + tl.cumsum(counts, 0) - counts, tl.max(counts)
        while rounds > 0:
            offset, found = 32 * word + _count_bits(~bits & (bits - 1)), bits != 0
            tl.store(offsets + slot, offset, mask=found)
            tl.store(values + slot, tl.load(address.to(tl.pointer_type(tl.uint8)) + offset, mask=found), mask=found)
            bits, slot, rounds = bits & (bits - 1), slot + 1, rounds - 1
        done, start = done + WORDS, start + tl.sum(counts)


@triton.jit
def pack_tiles(wanted: tl.tensor, places: tl.tensor, packed: tl.tensor, BYTES: tl.constexpr) -> None:
    """Packs whole tiles, each padded to 16 bytes. `wanted` is as above. The grid's second axis shares a tile."""
    address, size, _ = _place(places, tl.load(wanted + 2 * tl.program_id(0)).to(tl.int64))
    target = packed + tl.load(wanted + 2 * tl.program_id(0) + 1) // 16 * 16
    done = tl.program_id(1) * BYTES
    while done < size:
        at = tl.multiple_of(done, BYTES) + tl.arange(0, BYTES)
        inside = at < (size + 15) // 16 * 16
        tl.store(target + at, tl.load(_pointer(address, tl.uint8, 16) + at, mask=inside), mask=inside)
        done += tl.num_programs(1) * BYTES


@functools.cache
def _kernel_for(kind: tuple[int, ...]) -> tuple[Any, dict[str, Any]]:
    given, stored, grouped, vectors, height, width, rounding, ue8m0 = kind
    settings = dict(GIVEN=TYPES[given], GROUPED=bool(grouped), VECTORS=bool(vectors))
    if stored != FP8:
        return cast_tiles, settings | dict(STORED=TYPES[stored], GROUPS=RUN_BYTES // 16, num_warps=8)
    scheme = Scheme((height, width), "ue8m0" if ue8m0 else "float", "float16" if rounding == FP16 else "bfloat16")
    return quantize_tiles, settings | gpu.settings(scheme)


def run(kind: tuple[int, ...], jobs: torch.Tensor, owners: torch.Tensor, *tables: torch.Tensor) -> None:
    """Does the jobs of one kind, on the current stream. `tables` are the places and the notes."""
    kernel, settings = _kernel_for(kind)
    kernel[(len(owners),)](jobs, owners, *tables, **settings)
