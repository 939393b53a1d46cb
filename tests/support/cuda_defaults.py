"""One rank of a model under the kernels that vLLM picks on a GPU, with ckptsync's real receiver. See `absent_gpu`."""

import contextlib
import json
import re
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

import ckptsync
from ckptsync.replica.replica import Replica
from ckptsync.transport import Endpoint
from tests.support import absent_gpu
from tests.support.witness import contents_of

FP8 = torch.float8_e4m3fn
BLOCK_FP8 = dict(quant_method="fp8", activation_scheme="dynamic", fmt="e4m3", weight_block_size=[128, 128])
PEAK, REQUANTIZED_PEAK = 0x7E, 0x76  # the codes of 448 and 224


class Case(NamedTuple):
    settings: dict  # of config.json
    ranks: int = 1
    expert_parallel: bool = False
    engine_args: dict = {}  # noqa: RUF012
    quantized: bool = True
    oddity: object = None  # a function that changes the model before it is loaded


@contextlib.contextmanager
def configured(case, device):
    """The vLLM config of the last rank, current for as long as this lasts."""
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype

    with tempfile.TemporaryDirectory() as folder:
        layers = range(case.settings["num_hidden_layers"])
        routers = [f"model.layers.{layer}.{part}.gate" for layer in layers for part in ("mlp", "block_sparse_moe")]
        quantization = BLOCK_FP8 | dict(modules_to_not_convert=routers)
        stated = dict(dtype="bfloat16") | ({"quantization_config": quantization} if case.quantized else {})
        Path(folder, "config.json").write_text(json.dumps(case.settings | stated))
        config = EngineArgs(
            model=folder,
            skip_tokenizer_init=True,
            max_model_len=1024,
            load_format="dummy",
            tensor_parallel_size=case.ranks,
            enable_expert_parallel=case.expert_parallel,
            distributed_executor_backend="mp",
            weight_transfer_config={"backend": "ckptsync"},
            **case.engine_args,
        ).create_engine_config()
        absent_gpu.join_ranks(case.ranks, case.ranks - 1)
        config.device_config.device = torch.device(device)
        with (
            set_current_vllm_config(config),
            set_default_torch_dtype(torch.bfloat16),
            mock.patch.object(type(current_platform), "device_type", device),
        ):
            yield config


def build(config):
    from vllm.model_executor.model_loader.utils import initialize_model

    config.compilation_config.static_forward_context.clear()
    with config.device_config.device:
        return initialize_model(config)


def kernels_of(model):
    methods = [module.quant_method for module in model.modules() if getattr(module, "quant_method", None)]
    linear = {type(method.fp8_linear) for method in methods if hasattr(method, "fp8_linear")}
    return {kernel.__name__ for kernel in linear | {m.experts_cls for m in methods if hasattr(m, "experts_cls")}}


def on_meta(case):
    """The whole model. Returns its kernels, the bytes that this rank holds, and the device memory that we reserve."""
    from ckptsync.device.arena import Arena

    with configured(case, "meta") as config:
        model = build(config)
    held = sum(parameter.nbytes for parameter in model.parameters())
    return kernels_of(model), held, Arena(torch.device("cpu"), held).nbytes


def cold_start(config, tensors, oddity):
    """By vLLM alone."""
    from vllm.model_executor.model_loader.utils import process_weights_after_loading

    model = build(config)
    if oddity:
        oddity(model)
    with torch.no_grad():
        model.load_weights(iter(tensors.items()))
        process_weights_after_loading(model, config.model_config, torch.device("cpu"))
    return model


def random_checkpoint(config, scales):
    """Each block has a code of 448, and `scales` makes its scale from a random power of two."""
    from ckptsync.checkpoint.built import headers_from_config

    rng, tensors = np.random.default_rng(0), {}
    noise = rng.integers(0, PEAK, 1_000_003, np.uint8) | rng.integers(0, 2, 1_000_003, np.uint8) << 7
    for name, header in headers_from_config(config.model_config.hf_config, False).items():
        if config.quant_config and re.search(r"(_proj|_with_mqa|\.w[123])\.weight$", name):
            codes = np.resize(np.roll(noise, rng.integers(len(noise))), header.shape)
            codes[::128, ::128] = PEAK
            tensors[name] = torch.from_numpy(codes).view(FP8)
            powers = np.ldexp(np.float32(1), rng.integers(-14, -8, codes[::128, ::128].shape))
            tensors[f"{name}_scale_inv"] = torch.from_numpy(scales(powers))
        else:
            tensors[name] = torch.from_numpy(rng.standard_normal(header.shape, np.float32)).bfloat16()
    return tensors


def codes_of(tensor):
    return tensor.view(torch.uint8).numpy()


def take_step(tensors, rng):
    """One byte in 200 moves a little, as in a step of RL. No peak moves."""
    for name, tensor in tensors.items():
        if not name.endswith("_scale_inv"):
            flat = codes_of(tensor).reshape(-1)[:: tensor.itemsize]
            at = rng.integers(len(flat), size=1 + tensor.nbytes // 200)
            flat[at[flat[at] & 0x7F < REQUANTIZED_PEAK]] ^= 1


def move_blocks(tensors, turn):
    """Takes one block of a few weights one stage further through the states that post-processing tells apart."""
    names = [name for name in tensors if f"{name}_scale_inv" in tensors]
    last_of_kind = {name.split(".")[-2] + str(".experts." in name): name for name in names}
    for name in last_of_kind.values():
        codes, scales = codes_of(tensors[name]), tensors[f"{name}_scale_inv"]
        block = codes[(len(scales) - 1) * 128 :, (scales.shape[1] - 1) * 128 :]
        if turn == 0:  # requantized, because its largest code is 224
            block[:] = np.minimum(block & 0x7F, REQUANTIZED_PEAK) | block & 0x80
        elif turn == 1:  # no longer, by one code
            block[3, 5] = REQUANTIZED_PEAK + 1
        elif turn == 2:  # again, by that code alone
            block[3, 5] = 1
        elif turn == 3:  # under the floors of both its maximum and its scale
            scales[-1, -1] = 2.0**-40
        elif turn == 4:
            scales[-1, -1], block[7, 1] = 2.0**-10, PEAK | 0x80


class Host:
    """Stands in for the engine and the GPU worker around ckptsync's backend. Nothing here runs a forward pass."""

    def __init__(self, config, model):
        from ckptsync.engines.vllm.worker import Backend

        with mock.patch("ckptsync.engines.vllm.worker.watch_sleep"):
            self.backend = Backend(config.weight_transfer_config, config, torch.device("cpu"), model)
        self.model_runner = mock.Mock()
        self.start_weight_update = self.backend.start_weight_update
        self.update_weights = self.backend.update_weights
        self.finish_weight_update = self.backend.finish_weight_update

    def step(self, *args):
        return [self.backend.step(self, *args)]

    def needs_this_thread(self):
        return False

    def pause(self, *_, **__):
        return 0.0

    resume = halt = release = pause


class Outcome(NamedTuple):
    kernels: set
    commits: list  # for each step: how it was committed, the reason, and how many layers were post-processed
    differences: list  # for each step that was compared: the tensors that a cold start has otherwise
    written: float  # the bytes that the last patch wrote, as a share of the model
    audit: str | None
    arithmetic: set  # what the worker says that its kernels do


def sync(case, turns=0, scales=lambda powers: powers):
    """Serves a version, and then takes a step. With `turns`, that many, which also move blocks."""
    from ckptsync.device.patch import Patch
    from ckptsync.engines.vllm import internals

    with configured(case, "cpu") as config, contextlib.ExitStack() as stack:
        tensors, rng = random_checkpoint(config, scales), np.random.default_rng(1)
        model = cold_start(config, tensors, case.oddity)
        host = Host(config, model)
        publisher = stack.enter_context(ckptsync.Publisher("tcp://127.0.0.1:0", encoding="delta"))
        stack.enter_context(Replica(host, Endpoint.parse(publisher.address, None), "auto"))
        publisher.publish(tensors)

        alone = stack.enter_context(mock.patch.object(internals, "post_process", wraps=internals.post_process))
        writes = stack.enter_context(mock.patch.object(Patch, "write", autospec=True, side_effect=Patch.write))
        commits, differences = [], []
        for turn in range(turns or 1):
            take_step(tensors, rng)
            if turns:
                move_blocks(tensors, turn)
            alone.reset_mock()
            report = publisher.publish(tensors)
            commits.append((report.commit, report.commit_reason, alone.call_count))
            live, cold = contents_of(model), contents_of(cold_start(config, tensors, case.oddity))
            differences.append(sorted({name for name, _ in live.items() ^ cold.items()}))
        written = writes.call_args.args[0].changes if writes.called else 0
        held = sum(parameter.nbytes for parameter in model.parameters())
        audit, arithmetic = host.step("verify")[0]["error"], set(host.backend._live.mirror.layout.arithmetic.values())
        return Outcome(kernels_of(model), commits, differences, written / held, audit, arithmetic)


def with_float_scales(case, turns):
    return sync(case, turns, lambda powers: powers * np.float32(1.37))


def with_damage(case, route):
    """Flips a bit of the mirror, and takes a step that may read it. Returns the error, and whether it recovers."""
    name = "model.layers.0.self_attn.o_proj.weight"
    with configured(case, "cpu") as config, contextlib.ExitStack() as stack:
        tensors, rng = random_checkpoint(config, lambda powers: powers), np.random.default_rng(1)
        model = cold_start(config, tensors, case.oddity)
        host = Host(config, model)
        publisher = stack.enter_context(ckptsync.Publisher("tcp://127.0.0.1:0", encoding="delta"))
        stack.enter_context(Replica(host, Endpoint.parse(publisher.address, None), "auto"))
        publisher.publish(tensors)
        if route != "survey":
            take_step(tensors, rng)
            publisher.publish(tensors)

        mirror, before = host.backend._live.mirror, contents_of(model)
        damaged = f"{name}_scale_inv" if route == "scale" else name
        mirror.bytes_of([piece.name for piece in mirror.layout.slices].index(damaged))[2] ^= 1
        codes_of(tensors[name])[200, 200] ^= 0x80
        if route == "moved scale":
            tensors[f"{name}_scale_inv"][0, 0] *= 2
        elif route == "fallen peak":
            codes_of(tensors[name])[0, 0] = 1
        error = None
        try:
            publisher.publish(tensors)
        except ckptsync.SyncError as refusal:
            error = str(refusal)
            assert contents_of(model) == before
            publisher.publish(tensors)
        return error, contents_of(model) == contents_of(cold_start(config, tensors, case.oddity))
