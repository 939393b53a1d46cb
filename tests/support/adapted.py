"""Engines with a LoRA slot, and their oracle: stock vLLM, asked for the adapter that peft has saved."""

import hashlib
import itertools
from unittest import mock

import torch

from ckptsync.selftest.engine import OBSERVED_TOKENS, PROMPT, Observation, greedy, logprobs_of
from tests.support import sharded, witness
from tests.support.models import make_model
from tests.support.trainers import with_lora

LORA = dict(enable_lora=True, max_lora_rank=16, worker_extension_cls="tests.support.adapted.Witness")
_numbers = itertools.count(1)


class Witness(witness.Witness):
    def _slots(self):
        for path, layer in self.get_model().named_modules():
            for name in ("lora_a_stacked", "lora_b_stacked"):
                for number, tensor in enumerate(vars(layer).get(name, ())):
                    yield f"{path}.{name}.{number}", tensor

    def contents(self):
        slots = {name: tensor[0].flatten().view(torch.uint8).cpu().numpy() for name, tensor in self._slots()}
        return super().contents() | {name: hashlib.sha256(data).hexdigest()[:16] for name, data in slots.items()}

    def addresses(self):
        return super().addresses() | {name: tensor.data_ptr() for name, tensor in self._slots()}

    def warm_up_with_lora(self):
        """As vLLM does before it captures a graph: it fills every slot with an adapter of zeros."""
        self.model_runner._dummy_run(8)

    def spoil_slot(self):
        next(self._slots())[1][0, 0, 0, 0] += 1

    def swap_slot(self):
        """Moves one layer's slot. A second call moves it back."""
        layer = self.get_model().model.layers[0].self_attn.o_proj
        spare = getattr(self, "spare_slot", (layer.lora_b_stacked[0].clone(),))
        layer.lora_b_stacked, self.spare_slot = spare, layer.lora_b_stacked


def adapted(kind="dense", in_fp32=False, **config):
    """Version A of the model, with an adapter."""
    model = make_model(kind, 0)
    return with_lora(model.float() if in_fp32 else model, **dict(target_modules="all-linear") | config)


@torch.no_grad()
def step(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.mul_(0.9)


def observe_with(stock, model, folder):
    """What a stock engine holds and computes once it has loaded the model's adapter."""
    from vllm.lora.request import LoRARequest

    path = str(folder / f"adapter-{(number := next(_numbers))}")
    model.save_pretrained(path)
    request = LoRARequest(path, number, path)
    [output] = stock.generate(
        [{"prompt_token_ids": PROMPT}], greedy(OBSERVED_TOKENS), lora_request=request, use_tqdm=False
    )
    return Observation(stock.collective_rpc("contents"), logprobs_of(output))


# On each rank of a trainer


def wrap(how):
    from torch.distributed.fsdp import fully_shard

    model = adapted(in_fp32=True)
    if how == "ddp":
        sharded.here.model = torch.nn.parallel.DistributedDataParallel(model)
        return
    mesh = sharded.mesh(torch.distributed.get_world_size())
    for layer in model.get_decoder().layers:
        fully_shard(layer, mesh=mesh)
    sharded.here.model = fully_shard(model, mesh=mesh)


def step_and_publish():
    """After a forward and a backward pass. Returns whether the base was left out."""
    model, tokens = sharded.here.model, torch.arange(16)[None]
    model(tokens, labels=tokens).loss.backward()
    step(model)
    frozen = sharded.here.publisher._rank._frozen
    leave_out, held = frozen.leave_out, []

    def watched(*args):
        source, partial = leave_out(*args)
        held.extend(named.held for named in source.named)
        return source, partial

    with mock.patch.object(frozen, "leave_out", watched):
        sharded.here.publisher.publish(model, timeout=60)
    return any(held)


def change_base_on(rank):
    weight = sharded.here.model.get_decoder().layers[0].mlp.up_proj.base_layer.weight
    if torch.distributed.get_rank() == rank:
        weight._local_tensor.data.mul_(2)
