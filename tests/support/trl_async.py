"""TRL's asynchronous trainer on a CPU. Its attention is a GPU kernel from the Hub, for which this has a stand-in."""

import itertools
import types

import torch
import torch.nn.functional as F
from trl import AsyncGRPOConfig
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop

from ckptsync.integrations.trl import AsyncGRPOTrainer
from tests.support.trl_trainers import DATASET, SETTINGS, reward


def flash_attn_varlen_func(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """Tensors are [tokens, heads, width]."""
    parts = []
    bounds = zip(itertools.pairwise(cu_seqlens_q.tolist()), itertools.pairwise(cu_seqlens_k.tolist()), strict=True)
    for queries, keys in bounds:
        q, k, v = (x[slice(*own)].transpose(0, 1) for x, own in [(query, queries), (key, keys), (value, keys)])
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        parts.append(F.scaled_dot_product_attention(q, k, v, mask, scale=softmax_scale).transpose(0, 1))
    return torch.cat(parts)


def kernel(*_):
    return types.SimpleNamespace(flash_attn_varlen_func=flash_attn_varlen_func)


class NotingLoop(AsyncRolloutLoop):
    """A user's own. It notes in a file the trainer's version at each request, and the versions that answered."""

    async def _post(self, *args, **kwargs):
        asked_at, answer = self.model_version, await super()._post(*args, **kwargs)
        with open(f"{self.config.output_dir}/versions", "a") as file:
            print(asked_at, *(span["version"] for span in answer["choices"][0]["weight_versions"]), file=file)
        return answer


class Trainer(AsyncGRPOTrainer):
    loop_cls = NotingLoop


def make(model, out, url, publisher, **settings):
    own = dict(vllm_server_base_url=url, dtype="float32", token_budget=64, max_concurrent_rollouts=4, max_staleness=1)
    config = AsyncGRPOConfig(str(out), **SETTINGS | own | settings)
    chats = DATASET.map(lambda row: {"prompt": [{"role": "user", "content": row["prompt"]}]})
    return Trainer(model, reward, config, chats, publisher=publisher)
