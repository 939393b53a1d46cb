"""The recurrences of gated delta nets and Mamba-2, a token at a time in float32. The arguments are vLLM's.

A cache has a slot for each sequence's state. `starts` says where each sequence's tokens lie in the flat batch.
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d import causal_conv1d_fn_cpu
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID


def convolve_step(
    x_TD: Tensor,
    cache: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    slots: Tensor,
    starts: Tensor | None,
    padding_slot: int,
) -> Tensor:
    """Convolves one more token for each sequence, with vLLM's own convolution of prompts."""
    starts, continues = torch.arange(len(x_TD) + 1), torch.ones(len(x_TD), dtype=torch.bool)
    return causal_conv1d_fn_cpu(x_TD.T, weight, bias, cache, starts, slots, continues, activation, padding_slot).T


def delta_gates(A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """For each token and head: the logarithm of the state's decay, and the strength of the write."""
    decay = -A_log.float().exp() * F.softplus(a.float() + dt_bias.float())
    return decay[None], b.float().sigmoid()[None]


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    initial_state_indices: Tensor,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_slots: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Runs the gated delta rule over inputs of [1, tokens, heads, ...].

    A checkpoint here is the state after that many tokens, which vLLM keeps for the prefix cache.
    """
    cache, value_THV, decay_TH = initial_state, value[0].float(), g[0].exp()
    query_THK, key_THK = (_unit(x[0].float(), heads=value.shape[2]) for x in (query, key))
    query_THK = query_THK * query.shape[-1] ** -0.5
    out_THV = torch.zeros_like(value_THV)
    for row, (start, stop) in enumerate(pairwise(cu_seqlens.tolist())):
        slot = initial_state_indices[row]
        checkpoint = 0 if checkpoint_offsets is None else int(checkpoint_offsets[row])
        state_HKV = cache[slot].float()
        for t in range(start, stop):
            state_HKV = state_HKV * decay_TH[t, :, None, None]
            missed_HV = value_THV[t] - (key_THK[t, :, :, None] * state_HKV).sum(1)
            state_HKV += key_THK[t, :, :, None] * (beta[0, t, :, None] * missed_HV)[:, None]
            out_THV[t] = (query_THK[t, :, :, None] * state_HKV).sum(1)
            if checkpoint_slots is not None and t + 1 == start + checkpoint:
                cache[checkpoint_slots[row]] = state_HKV.to(cache.dtype)
        cache[slot] = state_HKV.to(cache.dtype)
    return out_THV[None].to(value.dtype), None


def _unit(x_TGK: Tensor, heads: int) -> Tensor:
    """Scales vectors to length one, and repeats each for the value heads that share it."""
    return _for_each_head(x_TGK * (x_TGK.square().sum(-1, keepdim=True) + 1e-6).rsqrt(), heads)


def _for_each_head(x_TGK: Tensor, heads: int) -> Tensor:
    return x_TGK.float().repeat_interleave(heads // x_TGK.shape[1], 1)


def delta_rule_step(
    A_log: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    initial_state_source: Tensor,
    initial_state_indices: Tensor,
    cu_seqlens: Tensor,
    **_: Any,
) -> Tensor:
    gates = delta_gates(A_log, a, b, dt_bias)
    out, _state = delta_rule(q, k, v, *gates, initial_state_source, cu_seqlens, initial_state_indices)
    return out.transpose(0, 1)


def scan(
    out_THP: Tensor,
    states: Tensor,
    x_THP: Tensor,
    dt_TH: Tensor,
    A_H: Tensor,
    B_TGN: Tensor,
    C_TGN: Tensor,
    D_H: Tensor,
    z: None,
    starts: Tensor,
    chunk_states: Tensor | None = None,
    chunk_starts: Tensor | None = None,
) -> None:
    """Mamba-2. It advances `states`, which has a row for each sequence, and notes the state at each chunk's end."""
    x_THP, decay_TH = x_THP.float(), (dt_TH * A_H).exp()
    B_THN, C_THN = (_for_each_head(x, heads=len(A_H)) for x in (B_TGN, C_TGN))
    ends = {} if chunk_starts is None else {stop: chunk for chunk, stop in enumerate(chunk_starts[1:].tolist())}
    for state_HPN, (start, stop) in zip(states, pairwise(starts.tolist()), strict=True):
        for t in range(start, stop):
            state_HPN *= decay_TH[t, :, None, None]
            state_HPN += (dt_TH[t, :, None] * x_THP[t])[:, :, None] * B_THN[t, :, None]
            out_THP[t] = (state_HPN * C_THN[t, :, None]).sum(-1) + D_H[:, None] * x_THP[t]
            if chunk_states is not None and t + 1 in ends:
                chunk_states[ends[t + 1]] = state_HPN


def scan_step(
    cache: Tensor,
    x_THP: Tensor,
    dt_THP: Tensor,
    A_HPN: Tensor,
    B_TGN: Tensor,
    C_TGN: Tensor,
    D_HP: Tensor,
    z: None,
    dt_bias_HP: Tensor,
    softplus: bool,
    slots: Tensor,
    new_slots: Tensor,
    padding_slot: int,
    out_THP: Tensor,
    *_: Any,
) -> None:
    """Runs `scan` on one more token for each sequence. vLLM passes each head's numbers broadcast."""
    dt_TH = dt_THP[..., 0].float() + dt_bias_HP[:, 0].float()
    dt_TH = F.softplus(dt_TH) if softplus else dt_TH
    states, starts = cache[slots.flatten()].float(), torch.arange(len(x_THP) + 1)
    scan(out_THP, states, x_THP, dt_TH, A_HPN[:, 0, 0].float(), B_TGN, C_TGN, D_HP[:, 0].float(), z, starts)
    real = new_slots.flatten() != padding_slot
    cache[new_slots.flatten()[real]] = states[real].to(cache.dtype)


def export_checkpoints(
    exporter: Any,
    checkpoint: Any,
    *,
    raw_qkv: Tensor,
    conv_state: Tensor,
    cu_seqlens: Tensor,
    recurrent_checkpoint: Tensor | None = None,
    recurrent_state: Tensor | None = None,
    recurrent_rows: Tensor | None = None,
) -> None:
    """Keeps, for the prefix cache, a state from within each prompt and the convolution's last inputs."""
    window = exporter.state_len or conv_state.shape[-1]
    places = zip(checkpoint.checkpoint_offsets.tolist(), checkpoint.state_indices.tolist(), strict=True)
    for row, (offset, slot) in enumerate(places):
        if offset and slot != NULL_BLOCK_ID:
            end = int(cu_seqlens[row]) + offset
            conv_state[slot, :, :window] = raw_qkv[end - window : end].T
            if recurrent_checkpoint is not None and recurrent_state is not None:
                recurrent_state[slot] = recurrent_checkpoint[row if recurrent_rows is None else recurrent_rows[row]]
