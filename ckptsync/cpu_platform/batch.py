"""The bookkeeping of a step, which vLLM's CPU model runner leaves to its C++ extension.

`requests[i]` is the row, in the runner's per-request tables, of the batch's request `i`. That request's
tokens lie from `starts[i]` to `starts[i + 1]` in the flat batch. The order of arguments is vLLM's.
"""

import numpy as np
import torch
from torch import Tensor


def _owners(requests: Tensor, starts: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """For each token of the batch: its request's row, and its index among that request's scheduled tokens."""
    bounds = starts.numpy()[: len(requests) + 1]
    counts = np.diff(bounds)
    return np.repeat(requests.numpy(), counts), np.arange(bounds[-1]) - np.repeat(bounds[:-1], counts)


def gather_pages(table: Tensor, out: Tensor, requests: Tensor, page_counts: Tensor, padded_rows: int) -> None:
    in_use = torch.arange(table.shape[1]) < page_counts[requests].unsqueeze(1)
    out[: len(requests)] = table[requests] * in_use


def locate_tokens(
    table: Tensor,
    slots: Tensor,
    requests: Tensor,
    starts: Tensor,
    positions: Tensor,
    page_size: int,
    enabled: bool,
    padding: int,
) -> None:
    """Finds the cache slot of each token."""
    slots.fill_(padding)
    if enabled:
        rows, _ = _owners(requests, starts)
        pages, offsets = np.divmod(positions.numpy()[: len(rows)], page_size)
        slots.numpy()[: len(rows)] = table.numpy()[rows, pages].astype(np.int64) * page_size + offsets


def feed_prompts(
    input_ids: Tensor,
    upcoming: Tensor,
    requests: Tensor,
    starts: Tensor,
    tokens: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    """Gives each request that is still prefilling its next tokens. `upcoming` is only for a drafter."""
    rows, steps = _owners(requests, starts)
    (prefill,) = np.nonzero((computed < prefill_lengths).numpy()[rows])
    rows = rows[prefill]
    input_ids.numpy()[prefill] = tokens.numpy()[rows, computed.numpy()[rows] + steps[prefill]]


def number_tokens(requests: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor) -> None:
    rows, steps = _owners(requests, starts)
    positions.numpy()[: len(rows)] = computed.numpy()[rows] + steps
    lengths.zero_()
    lengths[: len(requests)] = computed[requests] + starts[: len(requests) + 1].diff()


def place_tokens(
    positions: Tensor,
    prefill_positions: Tensor,
    offsets: Tensor,
    requests: Tensor,
    starts: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    """Multimodal rotary positions, a row for each axis. After the prompt, all axes count on from the same offset."""
    rows, steps = _owners(requests, starts)
    axes, indices = len(positions), computed.numpy()[rows] + steps
    placed = positions.numpy()[:, : len(rows)]
    placed[:] = indices + offsets.numpy()[rows]
    (prefill,) = np.nonzero(indices < prefill_lengths.numpy()[rows])
    placed[:, prefill] = prefill_positions.unflatten(0, (-1, axes)).numpy()[rows[prefill], :, indices[prefill]].T


def feed_samples(
    input_ids: Tensor,
    requests: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prefill_lengths: Tensor,
    *drafts: object,
) -> Tensor:
    """Gives each decoding request the token that it sampled last. Returns the tokens that need logits."""
    ends = starts[1 : len(requests) + 1].long() - 1
    decoding = lengths[: len(requests)] > prefill_lengths[requests]
    input_ids[ends[decoding]] = last_sampled[requests[decoding], 0].to(input_ids.dtype)
    return ends


def record_step(
    requests: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    sample_counts: Tensor,
    rejected: Tensor,
    starts: Tensor | None,
    tokens: Tensor,
    total_lengths: Tensor,
) -> None:
    """Appends what was sampled: one token, or none in the middle of a prompt. A negative row is skipped."""
    (live,) = np.nonzero(requests.numpy() >= 0)
    scheduled = 0 if starts is None else np.diff(starts.numpy())[live]
    computed.numpy()[requests.numpy()[live]] += scheduled - rejected.numpy()[live]

    grown = live[sample_counts.numpy()[live] > 0]
    rows, new = requests.numpy()[grown], sampled.numpy()[grown, 0]
    tokens.numpy()[rows, total_lengths.numpy()[rows]] = new
    total_lengths.numpy()[rows] += 1
    last_sampled.numpy()[rows, 0] = new
    if token_counts is not None:
        token_counts.numpy()[rows, new] += 1


def following_tokens(count: int, starts: Tensor, requests: Tensor, computed: Tensor, tokens: Tensor) -> Tensor:
    """The token after each one in the batch, which prompt logprobs score."""
    rows, steps = _owners(requests, starts)
    # Nothing follows the end of a full context; vLLM drops that entry.
    positions = np.minimum(computed.numpy()[rows] + steps + 1, tokens.shape[1] - 1)
    following = torch.zeros(count, dtype=torch.int64)
    following.numpy()[: len(rows)] = tokens.numpy()[rows, positions]
    return following
