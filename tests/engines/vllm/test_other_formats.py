"""The oracle for engines that hold other formats than vLLM's own block FP8."""

import contextlib
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import ckptsync
from benchmarks.ranks import Ranks
from tests.support import sharded
from tests.support.engines import ENGINE, Setup, assert_same, observe, running, start_up_error
from tests.support.formats import calibration, save_uneven_model, write_checkpoint
from tests.support.llm_compressor import run_llm_compressor
from tests.support.models import save_model, take_small_step, tensors_of
from tests.support.modules import as_bytes, holding

long = pytest.mark.long
QKV = [f"model.layers.0.self_attn.{x}_proj.weight" for x in "qkv"]


@contextlib.contextmanager
def attached(llm, **options):
    with ckptsync.Publisher("tcp://127.0.0.1:0", **options) as publisher, ckptsync.attach(llm, publisher.address):
        yield publisher.publish


def cold_start(folder, **args):
    with running(model=str(folder), **args) as llm:  # no setting of ckptsync's
        return observe(llm)


def versions(folder, kind, form=None):
    """A, a small step from it, and B, which has other activation and kv scales too. `held` is in the format."""
    source = {name: save_uneven_model(folder / name, kind, seed) for seed, name in enumerate("AB")}
    take_small_step(source.setdefault("A+", shutil.copytree(source["A"], folder / "A+")), powers_of_two=False)
    held = {name: folder / f"{name}-{form}" for name in source}
    for name in source if form else ():
        write_checkpoint(source[name], held[name], form, factor=2 if name == "B" else 1)
    return SimpleNamespace(source=source, held=held)


def assert_a_b_a(llm, sources, cold, commit="reload"):
    """With deltas, and with a commit that fails on the last rank."""
    addresses = llm.collective_rpc("addresses")
    assert cold["A"].logprobs != cold["B"].logprobs
    with attached(llm) as publish:
        for version in "AB":
            whole = publish(sources[version])
            assert_same(observe(llm), cold[version])
        llm.collective_rpc("plant", args=("raise", len(addresses) - 1))
        with pytest.raises(ckptsync.SyncError, match=r"planted fault. It still serves"):
            publish(sources["A"])
        assert_same(observe(llm), cold["B"])

        publish(sources["A+"])
        assert observe(llm).logprobs != cold["A"].logprobs
        step = publish(sources["A"])
        assert step.wire_bytes < whole.wire_bytes / 2
        assert step.commit == commit, step.commit_reason
        assert_same(observe(llm), cold["A"])
    assert llm.collective_rpc("addresses") == addresses


@long
@pytest.mark.parametrize(
    ("form", "setup", "start"),
    [
        ("ct-tensor", Setup("moe", 2), "dummy"),
        ("ct-block", Setup("moe", 2), "auto"),
        ("ct-channel", Setup("mla", 2), "auto"),
        ("autofp8", Setup("moe", 2), "auto"),
        ("modelopt", Setup("moe", 2, fp8_kv=True), "auto"),
        ("quark", Setup("moe", 2), "auto"),
        ("quark-channel", Setup("transformers"), "dummy"),
    ],
    ids=str,
)
def test_fp8_formats_equal_a_cold_start(tmp_path, form, setup, start):
    made = versions(tmp_path, setup.kind, form)
    cold = {version: cold_start(made.held[version], **setup.args) for version in "AB"}
    a, b = (tensors_of(made.source[version]) for version in "AB")
    with running(**ckptsync.vllm_args(made.held["A"], load_format=start, **setup.args)) as llm:
        if start != "dummy":
            assert_same(observe(llm), cold["A"])
        with attached(llm, encoding="bf16") as publish:
            publish(a)  # the scales of the start-up checkpoint stay
            assert_same(observe(llm), cold["A"])
            publish(a | calibration(a, form, factor=2))
        with attached(llm) as publish:
            publish(b)  # and now those that were sent
            assert_same(observe(llm), cold["B"])
        assert_a_b_a(llm, made.held, cold, "patch" if form in ("ct-block", "ct-channel") else "reload")


def assert_same_as_online(live, cold):
    """An engine that ckptsync feeds also has places for kv scales, which are unset."""
    for own, stock in zip(live.contents, cold.contents, strict=True):
        for name in own.keys() - stock.keys():
            assert name.endswith((".q_scale", ".k_scale", ".v_scale", ".prob_scale"))
            assert own.pop(name).startswith("-1.0 ")
    assert_same(live, cold)


@long
@pytest.mark.parametrize("method", ["fp8", "fp8_per_block"])
def test_online_quantization_equals_a_cold_start(tmp_path, method):
    source, args = versions(tmp_path, "moe").source, Setup("moe", 2).args | dict(quantization=method)
    cold = {version: cold_start(source[version], **args) for version in "AB"}
    with running(**ckptsync.vllm_args(source["A"], **args)) as llm:
        addresses = llm.collective_rpc("addresses")
        assert_same_as_online(live := observe(llm), cold["A"])
        with attached(llm) as publish:
            publish(source["B"])
            assert_same_as_online(observe(llm), cold["B"])
            llm.collective_rpc("plant", args=("raise", 1))
            with pytest.raises(ckptsync.SyncError, match=r"planted fault. It still serves"):
                publish(source["A"])
            assert_same_as_online(observe(llm), cold["B"])
            publish(source["A"])
            assert_same_as_online(observe(llm), live)
        if method == "fp8":
            assert_fused_parts_share_their_scale(llm, tensors_of(source["B"]), cold["B"])
        assert llm.collective_rpc("addresses") == addresses


def assert_fused_parts_share_their_scale(llm, state, cold):
    with attached(llm) as publish:
        with pytest.raises(
            ckptsync.SyncError, match=r"q_proj.weight shares its scale with .*k_proj.*v_proj.* together"
        ):
            publish({QKV[0]: state[QKV[0]]}, partial=True)
        with pytest.raises(ckptsync.SyncError, match=r"quantizes online. Publish it unquantized"):
            publish(state | {QKV[0]: state[QKV[0]].to(torch.float8_e4m3fn)})
    with Ranks(2) as ranks, ckptsync.attach(llm, ranks.run(sharded.open_publisher, "tcp://127.0.0.1:0")[0]):
        for layout in ("rows", "disjoint, one by one"):
            ranks.run(sharded.publish, {name: -tensor for name, tensor in state.items()}, "copies")
            ranks.run(sharded.publish, state, layout)
            assert_same_as_online(observe(llm), cold)


@long
@pytest.mark.parametrize(
    ("form", "setup", "commit"),
    [
        ("int4", Setup("moe", 2), "reload"),
        ("modelopt-nvfp4", Setup("moe", 2), "reload"),
        ("gptq", Setup("dense"), "reload"),
        ("nvfp4", Setup("dense"), "patch"),
        ("mxfp4", Setup("dense"), "patch"),
    ],
    ids=str,
)
def test_four_bit_formats_pass_through(tmp_path, form, setup, commit):
    made = versions(tmp_path, setup.kind, form)
    cold = {version: cold_start(made.held[version], **setup.args) for version in "AB"}
    with running(**ckptsync.vllm_args(made.held["A"], **setup.args)) as llm:
        if form in ("gptq", "modelopt-nvfp4"):
            with attached(llm) as publish, pytest.raises(ckptsync.SyncError, match=r"weight is torch.bfloat16, but"):
                publish(made.source["B"], partial=True)
        assert_same(observe(llm), cold["A"])
        assert_a_b_a(llm, made.held, cold, commit)


@long
def test_unquantized_weights_become_what_llm_compressor_writes(tmp_path, pytestconfig):
    source = save_uneven_model(tmp_path / "bf16", "dense", 1)
    written = run_llm_compressor(pytestconfig.cache.mkdir("llm-compressor"), source, tmp_path)
    cold = cold_start(folder := written["FP8"], **ENGINE)
    with running(**ckptsync.vllm_args(folder, load_format="dummy", **ENGINE)) as llm, attached(llm) as publish:
        publish(source)
        assert_same(observe(llm), cold)
        assert publish(folder).wire_bytes < 10_000  # the tool's own bytes are already there
        assert_same(observe(llm), cold)
    for preset in ("FP8_DYNAMIC", "FP8_BLOCK"):
        expected = {
            name: t for name, t in tensors_of(written[preset]).items() if not name.endswith(("k_scale", "v_scale"))
        }
        module = holding({name: torch.zeros_like(tensor) for name, tensor in expected.items()})
        with attached(module) as publish:
            publish(source)
        assert as_bytes(module.state_dict()) == as_bytes(expected)


@long
@pytest.mark.parametrize(
    ("value", "message"),
    [(None, "lacks some for .*input_scale, and ckptsync does not invent"), (0.0, "input_scale is 0.0 .* positive")],
)
def test_an_engine_does_not_start_on_bad_activation_scales(tmp_path, value, message):
    folder, name = tmp_path / "fp8", "model.layers.1.self_attn.k_proj.input_scale"
    write_checkpoint(save_model(tmp_path / "bf16", "dense"), folder, "autofp8")
    tensors = tensors_of(folder)
    del tensors[name]
    save_file(tensors | ({} if value is None else {name: torch.tensor(value)}), folder / "model.safetensors")
    assert re.search(message, start_up_error(**ckptsync.vllm_args(folder)))
