"""Attention over a paged cache, in float32. A token's result does not depend on its batch."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from ckptsync.device.jit import cached_njit

from .floats import bits, widen


def store(cache: torch.Tensor, rows: torch.Tensor, slots: torch.Tensor) -> None:
    """Writes `rows` [tokens, kv heads, width] to their slots in the cache. A negative slot marks padding."""
    tokens = np.flatnonzero(slots.numpy() >= 0)
    pages, offsets = np.divmod(slots.numpy()[tokens], cache.shape[2])
    bits(cache)[pages, :, offsets] = bits(rows)[tokens]


def attend(
    query: torch.Tensor,
    cache: torch.Tensor,
    page_table: torch.Tensor,
    query_starts: torch.Tensor,
    lengths: torch.Tensor,
    *,
    value_columns: range,
    score_scale: float,
    value_scale: float = 1.0,
    window: int | None = None,
    images: Mapping[int, Sequence[tuple[int, int]]] | None = None,
    window_cuts_images: bool = False,
    soft_cap: float | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attends with `query` [tokens, heads, key size] over `cache` [pages, kv heads, page size, width].

    Request `i` has `lengths[i]` tokens in the pages `page_table[i]`. The last of them are its queries,
    `query[query_starts[i] : query_starts[i + 1]]`. A cache row starts with the key.

    Attention is causal, except that the tokens of an image all see each other: `images[i]` has the first and last
    position of each. `sinks` has a score for each head, which takes its share of the softmax and has no value.
    """
    visible = np.zeros((len(query), 2), np.int64)  # for each token, the start and stop of the positions that it sees
    bounds = query_starts.tolist()
    for request, length in enumerate(lengths.tolist()):
        seen = visible[bounds[request] : bounds[request + 1]]
        positions = np.arange(length - len(seen), length)
        seen[:, 0] = np.maximum(positions + 1 - window, 0) if window else 0
        seen[:, 1] = positions + 1
        for first, last in (images or {}).get(request, ()):
            inside = (first <= positions) & (positions <= last)
            seen[inside, 1] = min(last + 1, length)
            if not window_cuts_images:
                seen[inside, 0] = np.minimum(seen[inside, 0], first)

    out = np.zeros((*query.shape[:2], len(value_columns)), np.float32)
    _attend(
        out,
        query.detach().float().contiguous().numpy(),
        bits(cache),
        page_table.contiguous().numpy(),
        query_starts.numpy(),
        lengths.numpy(),
        value_columns.start,
        np.float32(score_scale),
        np.float32(value_scale),
        visible,
        np.float32(soft_cap or 0),
        np.full(query.shape[1], -np.inf, np.float32) if sinks is None else sinks.detach().float().numpy(),
    )
    return torch.from_numpy(out)


@cached_njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
def _attend(
    out_THV: np.ndarray,
    query_THK: np.ndarray,
    cache: np.ndarray,
    page_table: np.ndarray,
    query_starts: np.ndarray,
    lengths: np.ndarray,
    value_start: int,
    score_scale: np.float32,
    value_scale: np.float32,
    visible: np.ndarray,
    soft_cap: np.float32,
    sinks_H: np.ndarray,
) -> None:
    _, heads, key_size = query_THK.shape
    _, kv_heads, page_size, width = cache.shape
    value_size, group = out_THV.shape[2], heads // kv_heads
    rows = np.empty((lengths.max(), width), np.float32)
    scores = np.empty(len(rows), np.float32)
    # An unsigned offset spares numba's check for negative indices, which would stop vectorization.
    value_offset = np.uint64(value_start)
    for request in range(len(lengths)):
        length, first, last = lengths[request], query_starts[request], query_starts[request + 1]
        if first == last:
            continue
        for kv_head in range(kv_heads):
            for position in range(visible[first:last, 0].min(), length):
                page, offset = page_table[request, position // page_size], position % page_size
                for i in range(width):
                    rows[position, i] = widen(cache[page, kv_head, offset, i])
            for token in range(first, last):
                start, stop = visible[token, 0], visible[token, 1]
                for head in range(kv_head * group, (kv_head + 1) * group):
                    peak = sinks_H[head]
                    for position in range(start, stop):
                        score = np.float32(0)
                        for i in range(key_size):
                            score += query_THK[token, head, i] * rows[position, i]
                        scores[position] = score * score_scale
                        if soft_cap:
                            scores[position] = soft_cap * np.tanh(scores[position] / soft_cap)
                        peak = max(peak, scores[position])
                    total = np.exp(sinks_H[head] - peak)
                    for position in range(start, stop):
                        weight = np.exp(scores[position] - peak)
                        total += weight
                        for i in range(value_size):
                            out_THV[token, head, i] += weight * rows[position, value_offset + np.uint64(i)]
                    for i in range(value_size):
                        out_THV[token, head, i] *= value_scale / total
