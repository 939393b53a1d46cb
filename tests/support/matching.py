"""Replicas for `match` that need no engine, and the model that a matched one must equal."""

import contextlib
import copy
from unittest import mock

import msgspec
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import ckptsync
from ckptsync.checkpoint.stacks import split_headers
from ckptsync.engines import live_module
from ckptsync.formats import reference
from ckptsync.formats.scheme import Scheme
from ckptsync.weights.layout import layer_of
from tests.support.models import make_model
from tests.support.modules import holding
from tests.support.round_trip_checks import dequantized

SCHEME = Scheme((64, 64))
SMALL = dict(hidden_size=128, intermediate_size=160, head_dim=32, vocab_size=96)  # 160 leaves ragged blocks
TOKENS = torch.randint(96, (2, 12), generator=torch.Generator().manual_seed(0))


def small(kind="dense", dtype=torch.float32, **overrides):
    """Its weights are off BF16's grid, as a trainer's are."""
    model = make_model(kind, 0, torch.float32, **SMALL | dict(moe_intermediate_size=128, use_cache=False) | overrides)
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter.data.mul_(1 + 0.01 * torch.randn(parameter.shape, generator=generator))
    return model.to(dtype).train()


def is_quantized(name):
    return "_proj" in name and not name.endswith("bias")


def checkpoint_of(model, scheme=SCHEME):
    """In block FP8, with a matrix for each expert. Its values do not matter."""
    state = {}
    for name, header in split_headers({name: t.to("meta") for name, t in model.state_dict().items()}).items():
        zeros = torch.zeros(header.shape, dtype=torch.bfloat16)
        tensors = reference.quantize(zeros, scheme) if is_quantized(name) else [zeros]
        state.update(zip((name, f"{name}_scale_inv"), tensors, strict=False))
    return state


@contextlib.contextmanager
def attached(address, state, arithmetic=None, block=SCHEME.block):
    """A module that holds `state`. It claims that each of its kernels has that `arithmetic`."""
    plain = live_module.module_layout

    def claiming(*args):
        layout, written = plain(*args)
        claims = {layer_of(piece.name): arithmetic for piece in layout.slices if piece.is_weight and arithmetic}
        return msgspec.structs.replace(layout, arithmetic=claims), written

    with mock.patch.object(live_module, "module_layout", claiming):
        replica = ckptsync.attach(module := holding(state), address, block=block)
    with replica:
        yield module


@contextlib.contextmanager
def serving(model, arithmetic=None, state=None):
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher:
        with attached(publisher.address, state or checkpoint_of(model), arithmetic) as publisher.module:
            yield publisher


def through_fp8(weight, scheme=SCHEME):
    return dequantized(*reference.quantize(weight, scheme), scheme.block)


def holding_served(model):
    """A copy whose parameters are the dequantized weights, by the reference quantizer."""
    result = copy.deepcopy(model)
    for name, parameter in result.named_parameters():
        if not is_quantized(name):
            parameter.data.copy_(parameter.bfloat16())
            continue
        stack = parameter.data.view(-1, *parameter.shape[-2:])
        for matrix in stack.mT if getattr(result.get_submodule(name.rpartition(".")[0]), "is_transposed", 0) else stack:
            for part in matrix.chunk(2 if "gate_up" in name else 1):
                part.copy_(through_fp8(part))
    return result


def step(model, tokens=TOKENS):
    """The logits, and each parameter's gradient."""
    model.zero_grad()
    output = model(tokens, labels=tokens)
    output.loss.backward()
    return output.logits.detach(), [parameter.grad for parameter in model.parameters() if parameter.requires_grad]


def assert_same_step(model, expected):
    torch.testing.assert_close(step(model), step(expected), rtol=0, atol=0)


# On each rank of a trainer


def assert_sharded_step_is_the_same(kind, how):
    """The model that holds the served weights is wrapped as the matched one is."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    from tests.support.sharded import here, mesh

    def wrapped(model):
        if how == "ddp":
            return torch.nn.parallel.DistributedDataParallel(model)
        policy = MixedPrecisionPolicy(torch.bfloat16 if how == "mixed" else None)
        for number, layer in enumerate(model.model.layers):
            if how == "checkpointed":
                layer = model.model.layers[number] = checkpoint_wrapper(layer)
            fully_shard(layer, mesh=mesh(2), mp_policy=policy)
        return fully_shard(model, mesh=mesh(2), mp_policy=policy)

    model, expected = wrapped(small(kind)), wrapped(holding_served(small(kind)))
    with here.publisher.match(model, timeout=60):
        tokens = TOKENS[[torch.distributed.get_rank()]]
        for _ in range(2):
            (logits, gradients), wanted = step(model, tokens), step(expected, tokens)
            assert torch.equal(logits, wanted[0])
            assert all(torch.equal(a, b) for a, b in zip(gradients, wanted[1], strict=True))
        here.publisher.publish(model, timeout=60)


def step_with_sharded_lora(param_dtype):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    from tests.support.sharded import here, mesh
    from tests.support.trainers import merged, with_lora

    model = with_lora(small(), target_modules=["q_proj", "down_proj"])
    expected = holding_served(merged(model))
    layers = model.base_model.model.model.layers
    for unit in (layers[0].mlp.down_proj.lora_A.default, *layers, model):
        fully_shard(unit, mesh=mesh(2), mp_policy=MixedPrecisionPolicy(param_dtype))
    with here.publisher.match(model, timeout=60):
        logits, gradients = step(model)
    assert torch.equal(logits, expected(TOKENS).logits)
    assert all(gradient.to_local().any() for gradient in gradients)


def step_with_tensor_parallelism():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    from tests.support.sharded import here, mesh

    model = small()
    styles = dict(gate_proj=ColwiseParallel(), up_proj=ColwiseParallel(), down_proj=RowwiseParallel())
    parallelize_module(model.model.layers[1].mlp, mesh(2), styles)
    with here.publisher.match(model, timeout=60):
        step(model)
