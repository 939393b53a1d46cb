"""What an engine accepts and refuses when it starts."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from vllm import EngineArgs
from vllm.config import KVTransferConfig

import ckptsync
from ckptsync.checkpoint.convert import quantize_checkpoint
from ckptsync.engines.vllm.support import check_engine, check_front_end, check_process
from tests.support.engines import ENGINE, Setup, assert_same, observe, running, start_up_error
from tests.support.models import make_model, save_model, tensors_of

DENSE = Setup("dense")
ROUTERS = [f"model.layers.{layer}.mlp.gate" for layer in (0, 1)]
SMOLLM_WIDTHS = dict(hidden_size=576, num_attention_heads=9, num_key_value_heads=3, num_hidden_layers=1)


def fp8_config(side):
    return dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[side, side])


def run_python(code, *args, **env):

    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | env, timeout=400)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (
            dict(kv_transfer_config=KVTransferConfig(kv_connector="ExampleConnector", kv_role="kv_both")),
            "--kv-transfer",
        ),
        (dict(cpu_offload_gb=1), "weight offloading"),
        (dict(load_format="npcache"), "--load-format npcache"),
        (dict(distributed_executor_backend="external_launcher", data_parallel_size=2), "an engine of their own"),
        (dict(hf_overrides={}, quantization="fp8_per_block"), "that it quantizes online"),
        (dict(weight_transfer_config=None), "without ckptsync's receiver"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_is_not_supported_is_named(zoo, monkeypatch, args, message):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")  # external_launcher would turn it off for later tests
    monkeypatch.setenv("RANK", "0")
    config = EngineArgs(**ckptsync.vllm_args(zoo.bf16(DENSE, "A"), **ENGINE) | args).create_engine_config()
    with pytest.raises(ckptsync.SyncError, match=message):
        check_engine(config)


def test_a_colocated_engine_with_stages_or_in_a_server_is_refused(zoo, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    args = ckptsync.vllm_args(zoo.bf16(DENSE, "A"), distributed_executor_backend="external_launcher", **ENGINE)
    assert args["enable_extensible_kv_cache"] is False
    config = EngineArgs(**args).create_engine_config()
    check_engine(config)
    with pytest.raises(ckptsync.SyncError, match="leave --distributed-executor-backend out"):
        check_process(config, in_process=False)
    config.parallel_config.pipeline_parallel_size = 2  # which vLLM 0.36 would refuse by itself
    with pytest.raises(ckptsync.SyncError, match="Use tensor_parallel_size"):
        check_engine(config)


def moe_config(zoo, **args):
    return EngineArgs(**ckptsync.vllm_args(zoo.bf16(Setup("moe"), "A"), **ENGINE | args)).create_engine_config()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (dict(data_parallel_rank=1), "--data-parallel-external-lb"),
        (dict(data_parallel_size_local=2, data_parallel_start_rank=2), "--data-parallel-hybrid-lb"),
    ],
    ids=["external", "hybrid"],
)
def test_load_balancing_that_would_need_several_agents_is_named(zoo, args, message):
    with pytest.raises(ckptsync.SyncError, match=message):
        check_engine(moe_config(zoo, data_parallel_size=4, **args))


@pytest.mark.parametrize("setting", ["enable_eplb", "enable_elastic_ep", "enable_fault_tolerance"])
def test_a_setting_that_moves_experts_is_named(zoo, setting):
    config = moe_config(zoo, data_parallel_size=2, enable_expert_parallel=True)
    check_engine(config)
    setattr(config.parallel_config, setting, True)  # vLLM itself would refuse it on a CPU
    with pytest.raises(ckptsync.SyncError, match=setting.replace("_", "-")):
        check_engine(config)


def test_a_front_end_that_cannot_pause_the_whole_engine_is_refused(zoo):
    with pytest.raises(ckptsync.SyncError, match="drives 1 of 2 data-parallel engines"):
        check_front_end(moe_config(zoo, data_parallel_size=2), engines=1)


def test_experts_whose_scales_vllm_cannot_refine_are_refused(tmp_path):
    error = start_up_error(
        model=str(save_model(tmp_path, "moe", moe_intermediate_size=192)),
        weight_transfer_config={"backend": "ckptsync"},
        hf_overrides={"quantization_config": fp8_config(128) | {"modules_to_not_convert": ROUTERS}},
    )
    assert "w13_weight_scale_inv" in error or "w2_weight_scale_inv" in error
    assert "smaller blocks (--block)" in error


def test_an_engine_with_such_a_setting_does_not_start(zoo):
    args = ckptsync.vllm_args(zoo.bf16(DENSE, "A"), cpu_offload_gb=1)
    assert "does not support weight offloading yet" in start_up_error(**args)


def test_fused_parts_that_cut_a_block_are_refused_with_sizes_that_work(tmp_path):
    error = start_up_error(
        model=str(save_model(tmp_path, "transformers", **SMOLLM_WIDTHS)),
        weight_transfer_config={"backend": "ckptsync"},
        hf_overrides={"quantization_config": fp8_config(128)},
    )
    assert "self_attn.k_proj.weight cuts a 128x128 block" in error
    assert "Block sizes that work: 64, 32" in error


def test_shards_that_cut_a_block_are_refused_with_sizes_that_work(zoo):
    setup = Setup("transformers")  # 384 rows
    message = r"mlp.\w+.weight takes 192 \w+ at tensor-parallel size 2, which cuts a 128x128 .* work: 1\. .*--block 64"
    for folder in (zoo.fp8(setup, "A"), zoo.bf16(setup, "A")):
        with pytest.raises(ckptsync.SyncError, match=message):
            ckptsync.vllm_args(folder, tensor_parallel_size=2)
    args = ckptsync.vllm_args(zoo.bf16(setup, "A"), tensor_parallel_size=2, block=(64, 64))
    assert args["hf_overrides"]["quantization_config"]["weight_block_size"] == [64, 64]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.layers.1.self_attn.v_proj.weight": None}, "bytes of model.layers.1.self_attn.qkv_proj.weight"),
        ({"model.layers.1.self_attn.k_scale": torch.tensor(0.0)}, "model.layers.1.self_attn.k_scale is 0.0"),
    ],
    ids=["missing tensor", "zero kv scale"],
)
def test_a_broken_checkpoint_is_refused_by_name(zoo, tmp_path, change, message):
    folder = shutil.copytree(zoo.bf16(DENSE, "A"), tmp_path / "model")
    tensors = {name: tensor for name, tensor in (tensors_of(folder) | change).items() if tensor is not None}
    save_file(tensors, folder / "model.safetensors")
    assert message in start_up_error(**ckptsync.vllm_args(folder))


@pytest.mark.long
@pytest.mark.parametrize("kind", ["moe", "transformers"])
def test_a_dummy_start_needs_only_the_config(zoo, tmp_path, kind):
    setup = Setup(kind, relayout=kind == "moe")
    shutil.copy(zoo.bf16(setup, "A") / "config.json", tmp_path)
    with (
        running(**ckptsync.vllm_args(tmp_path, load_format="dummy", **setup.args)) as llm,
        ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
        ckptsync.attach(llm, publisher.address),
    ):
        publisher.publish(zoo.bf16(setup, "B"))
        assert_same(observe(llm), zoo.cold(setup, "B"))


@pytest.mark.long
@pytest.mark.parametrize("keep", [["*.down_proj.weight"], None], ids=["some layers", "all layers"])
def test_layers_that_the_engine_leaves_unquantized_get_unquantized_weights(tmp_path, keep):
    folders = [save_model(tmp_path / f"{seed}", "transformers", seed, **SMOLLM_WIDTHS) for seed in (0, 1)]
    for number, folder in enumerate(folders) if keep else ():
        folders[number] = folder.with_suffix(".fp8")
        quantize_checkpoint(folder, folders[number], keep=keep)
    with running(model=str(folders[1]), **ENGINE) as llm:
        cold = observe(llm)
    with (
        running(model=str(folders[0]), weight_transfer_config={"backend": "ckptsync"}, **ENGINE) as llm,
        ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
        ckptsync.attach(llm, publisher.address),
    ):
        publisher.publish(make_model("transformers", 1, **SMOLLM_WIDTHS).float())
        assert_same(observe(llm), cold)


@pytest.mark.long
@pytest.mark.parametrize("head", ["equal", "different"])
def test_a_tied_model_whose_checkpoint_has_a_head_starts_as_in_stock_vllm(zoo, tmp_path, head):
    table = zoo.tensors(Setup("transformers"), "A")["model.embed_tokens.weight"]
    extra = {"lm_head.weight": table if head == "equal" else table.flip(0)}
    quantize_checkpoint(save_model(tmp_path / "bf16", "transformers", extra=extra), tmp_path / "fp8")
    with running(model=str(tmp_path / "fp8"), **ENGINE) as llm:
        cold = observe(llm)
    with running(**ckptsync.vllm_args(tmp_path / "bf16", **ENGINE)) as llm:
        assert_same(observe(llm), cold)


@pytest.mark.long
def test_tensors_that_a_loader_computes_with_go_through_that_loader(zoo):
    worker = {"worker_cls": "tests.support.computed_loader.ComputedLoaderWorker"}
    with running(model=str(zoo.fp8(DENSE, "B")), **ENGINE, **worker) as llm:
        cold = observe(llm)
    assert cold.logprobs != zoo.cold(DENSE, "B").logprobs
    with (
        zoo.start(DENSE, "dummy", **worker) as llm,
        ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
        ckptsync.attach(llm, publisher.address),
    ):
        for version in "BAB":
            publisher.publish(zoo.bf16(DENSE, version))
        assert_same(observe(llm), cold)

        weights, norm = zoo.tensors(DENSE, "B"), "model.norm.weight"
        assert publisher.publish(weights | {norm: 2 * weights[norm]}).commit == "patch"
        assert observe(llm).logprobs != cold.logprobs
        assert publisher.publish(weights).commit == "patch"
        assert_same(observe(llm), cold)


def test_on_a_gpu_small_blocks_get_the_one_kernel_that_takes_them(zoo, monkeypatch):
    monkeypatch.setenv("CKPTSYNC_CPU", "0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    model = zoo.bf16(DENSE, "A")
    assert "linear_backend" not in ckptsync.vllm_args(model)
    assert ckptsync.vllm_args(model, block=(64, 64))["linear_backend"] == "triton"
    with pytest.raises(ckptsync.SyncError, match="square"):
        ckptsync.vllm_args(model, block=(64, 128))


IN_PROCESS = """
import json, sys, threading, ckptsync
from vllm import SamplingParams
from tests.support.engines import ENGINE, PROMPT, observe, running
from tests.support.models import make_model

trainer = make_model("transformers", seed=1)  # its state dict has the tied head too
with running(**ckptsync.vllm_args(sys.argv[1], **ENGINE)) as llm:
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(llm, publisher.address):
        publisher.wait_for()
        threading.Timer(0.3, publisher.publish, [trainer]).start()
        sampling = SamplingParams(max_tokens=800, ignore_eos=True, detokenize=False)
        output = llm.generate([{"prompt_token_ids": PROMPT}], sampling)[0].outputs[0]
        assert [span.version for span in output.weight_versions][-1] == "1" and len(output.token_ids) == 800
        publisher.publish(trainer)
        print(json.dumps(observe(llm)))
"""


@pytest.mark.long
def test_an_engine_in_the_trainers_own_process_syncs_between_steps(zoo):
    setup = Setup("transformers")
    result = run_python(IN_PROCESS, zoo.bf16(setup, "A"), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    assert result.returncode == 0, result.stderr
    [line] = [line for line in result.stdout.splitlines() if line.startswith("[[{")]
    assert json.loads(line) == list(zoo.cold(setup, "B"))
