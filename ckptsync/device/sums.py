"""The Triton kernels for `host.weighted_sums`. A program sums one chunk of a span, and the caller adds those up."""

import torch
import triton
import triton.language as tl

from ckptsync.device import host

CHUNK_BYTES = 1 << 20
TILE_WORDS = 2048
STEP, START = tl.constexpr(host.STEP), tl.constexpr(host.START)


@triton.jit
def weighted(values: tl.tensor, words: tl.tensor) -> tl.tensor:
    """Multiplies values by `host.weight_of` their word numbers. Both are uint32."""
    weights = words * STEP + START
    return values.to(tl.uint64) * (weights ^ (weights >> 16 << 1)).to(tl.uint64)


@triton.jit
def chunk_sum(address: tl.tensor, size: tl.tensor, offset: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Sums the `size` bytes at `address`, which lie `offset` bytes into their span. All three are int64."""
    lanes, first = tl.arange(0, TILE), (offset // 4).to(tl.uint32)
    total, done = tl.zeros([TILE], tl.uint64), tl.zeros([], tl.int32)
    in_vectors = tl.where(address % 16 == 0, size, 0)
    words = tl.multiple_of(address.to(tl.pointer_type(tl.uint32)), 16)
    while 4 * (done + TILE) <= in_vectors:
        at = tl.multiple_of(done, TILE) + lanes
        total += weighted(tl.load(words + at), first + at.to(tl.uint32))
        done += TILE
    done *= 4
    while done < size:  # the ragged end, or all of a span that is not aligned
        at = done + lanes
        values = tl.load(address.to(tl.pointer_type(tl.uint8)) + at, mask=at < size, other=0).to(tl.uint32)
        total += weighted(values << (at % 4 * 8).to(tl.uint32), first + (at // 4).to(tl.uint32))
        done += TILE
    return tl.sum(total).to(tl.int64, bitcast=True)


@triton.jit
def table_kernel(table: tl.tensor, chosen: tl.tensor, count: tl.tensor, news: tl.tensor, TILE: tl.constexpr) -> None:
    chunk = tl.program_id(0).to(tl.int64) if chosen is None else tl.load(chosen + tl.program_id(0))
    row = table + 4 * chunk
    total = chunk_sum(tl.load(row), tl.load(row + 1), tl.load(row + 2), TILE)
    if total != tl.load(row + 3):
        tl.debug_barrier()  # every thread must have seen the old sum
        entry = news + 2 * tl.atomic_add(count, 1, sem="relaxed")
        tl.store(row + 3, total)
        tl.store(entry, chunk)
        tl.store(entry + 1, total)


@triton.jit(do_not_specialize=["size"])
def span_kernel(data: tl.tensor, size: tl.tensor, sums: tl.tensor, CHUNK: tl.constexpr, TILE: tl.constexpr) -> None:
    offset = tl.program_id(0).to(tl.int64) * CHUNK
    address = (data + offset).to(tl.int64)
    tl.store(sums + tl.program_id(0), chunk_sum(address, tl.minimum(size - offset, CHUNK), offset, TILE))


def sum_chunks(table: torch.Tensor, chosen: torch.Tensor | None, count: torch.Tensor, news: torch.Tensor) -> None:
    """Sums the `chosen` chunks of `table`, or all, and reports those whose sum has changed.

    `table` is int64 [chunks, 4]: a checked address, a size, an offset and the last sum. Each changed chunk is added to
    `news`, int64 [chunks, 2], with its new sum, and is counted in `count`.
    """
    table_kernel[(len(table if chosen is None else chosen),)](table, chosen, count, news, TILE=TILE_WORDS)


def sum_span(data: torch.Tensor) -> torch.Tensor:
    sums = torch.empty(triton.cdiv(len(data), CHUNK_BYTES), dtype=torch.int64, device=data.device)
    span_kernel[(len(sums),)](data, len(data), sums, CHUNK=CHUNK_BYTES, TILE=TILE_WORDS)
    return sums.sum()
