"""The parts of sampling that vLLM's CPU model runner leaves to its C++ extension, with its arguments."""

import numpy as np
import torch
from torch import Tensor


def sample(
    logits: Tensor,
    requests: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """Draws a token for each row of `logits`, as a function of its request's seed and its position only.

    Inverting the distribution takes one random number a row, where vLLM's Gumbel trick takes one a logit.
    """
    tokens = []
    settings = (temperatures[requests].tolist(), seeds[requests].tolist(), positions.tolist())
    for row, temperature, seed, position in zip(logits, *settings, strict=True):
        if temperature == 0:
            tokens.append(int(row.float().numpy().argmax()))
            continue
        scores = row.float() / temperature if apply_temperature else row.float()
        cumulative = scores.softmax(0).cumsum(0, dtype=torch.float64).numpy()
        draw = np.random.default_rng((seed % 2**64, position)).random() * cumulative[-1]
        # NaN logits would otherwise give a token beyond the vocabulary.
        tokens.append(min(int(cumulative.searchsorted(draw, side="right")), len(cumulative) - 1))
    return torch.tensor(tokens, dtype=torch.int64)


def bias_logits(
    logits: Tensor,
    requests: Tensor,
    positions: Tensor,
    allowed_counts: Tensor,
    allowed_ids: Tensor,
    bias_counts: Tensor,
    bias_ids: Tensor,
    biases: Tensor,
    min_lengths: Tensor,
    stop_counts: Tensor,
    may_restore: Tensor,
    stop_ids: Tensor,
    check_all_masked: bool,
) -> None:
    """Applies `allowed_token_ids`, `logit_bias` and `min_tokens`, in place."""
    for row, request, position in zip(logits, requests.tolist(), positions.tolist(), strict=True):
        allowed = allowed_ids[request, : allowed_counts[request]]
        if len(allowed):
            kept = row[allowed]
            row.fill_(-torch.inf)[allowed] = kept

        biased = slice(int(bias_counts[request]))
        row.index_add_(0, bias_ids[request, biased], biases[request, biased])

        if position + 1 < min_lengths[request]:
            masked = row.index_fill(0, stop_ids[request, : stop_counts[request]].long(), -torch.inf)
            # A grammar may have left nothing but stop tokens.
            if not (check_all_masked and may_restore[request] and masked.max() == -torch.inf):
                row.copy_(masked)
