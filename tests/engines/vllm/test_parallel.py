"""The oracle, slices and all-or-nothing commits under pipeline, data and expert parallelism."""

import contextlib
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from vllm import SamplingParams

import ckptsync
from tests.support.engines import (
    PROMPT,
    Setup,
    assert_same,
    assert_small_steps_are_patches,
    counting,
    observe,
    target_of,
)
from tests.support.modules import wait_until

pytestmark = pytest.mark.more

PIPELINE = Setup("tied", pp=2)
LOCKSTEP = Setup("moe", dp=2, ep=True, relayout=True)  # its engines step together
EXPERTS = Setup("narrow", tp=2, ep=True)
NARROW = Setup("narrow", tp=2)  # shards of 192, which vLLM gives a finer scale grid
NARROW_LOCKSTEP = Setup("narrow", dp=2)
PADDED = Setup("sliver", tp=2, relayout=True)  # shards of 64, which it pads to 128: the second is only padding
QUICK = [(LOCKSTEP, "dummy")]
LONG = [
    (PIPELINE, "bf16"),
    (NARROW, "bf16"),
    (EXPERTS, "bf16"),
    (NARROW_LOCKSTEP, "fp8"),
    (PADDED, "dummy"),
    (Setup("dense", dp=2), "fp8"),
    (Setup("transformers", pp=2), "dummy"),
    (Setup("mla", tp=2, pp=2, ep=True), "dummy"),
]
UP = "model.layers.1.mlp.experts.{}.up_proj.weight"


def cases(*setups):
    """The engines that a test runs on: those of `setups`, or else all."""
    chosen = [
        pytest.param(case, marks=() if case in QUICK else pytest.mark.long, id=f"{case[0]}-from-{case[1]}")
        for case in QUICK + LONG
        if not setups or case[0] in setups
    ]
    return pytest.mark.parametrize("engine", chosen, indirect=True)


@pytest.fixture(scope="module")
def engine(request, zoo):
    setup, start = request.param
    cold = {version: zoo.cold(setup, version) for version in ("A", "A+", "B")}
    assert cold["A"].logprobs != cold["B"].logprobs
    with zoo.start(setup, start) as llm:
        if start != "dummy":
            assert_same(observe(llm), cold["A"])
        yield setup, llm


@contextlib.contextmanager
def attached(engine, zoo, encoding="auto", in_flight="recompute"):
    """The engine, attached and serving version 1, which is A."""
    setup, llm = engine
    addresses = llm.collective_rpc("addresses")
    with (
        ckptsync.Publisher("tcp://127.0.0.1:0", encoding=encoding) as publisher,
        ckptsync.attach(target_of(llm), publisher.address, in_flight=in_flight) as replica,
    ):

        def assert_serves(label, version):
            assert_same(observe(llm), zoo.cold(setup, version))
            assert (replica.version, llm.get_weight_version()) == (label, str(label))
            assert llm.collective_rpc("addresses") == addresses

        a, b = (zoo.tensors(setup, version) for version in "AB")
        publisher.publish(a, version=1)
        yield SimpleNamespace(llm=llm, publish=counting(publisher, replica), assert_serves=assert_serves, a=a, b=b)


@cases()
@pytest.mark.parametrize("encoding", ["bf16", "fp8", "delta"])
def test_a_b_a_equals_a_cold_start_on_every_worker(engine, zoo, encoding):
    with attached(engine, zoo, encoding) as rig:
        rig.assert_serves(1, "A")
        assert rig.publish(rig.b).encoding == encoding
        rig.assert_serves(2, "B")
        rig.publish(zoo.fp8(engine[0], "A"))
        rig.assert_serves(3, "A")


@cases()
def test_small_steps_are_patches_on_every_worker(engine, zoo):
    setup, llm = engine
    assert_small_steps_are_patches(llm, zoo, setup)


@cases()
@pytest.mark.parametrize("which", ["first", "last"])
def test_a_failure_on_one_worker_is_undone_on_all(engine, zoo, which):
    setup = engine[0]
    rank = 0 if which == "first" else setup.tp * setup.pp * setup.dp - 1
    with attached(engine, zoo) as rig:
        rig.llm.collective_rpc("plant", args=("raise", rank))
        with pytest.raises(ckptsync.SyncError, match=rf"Rank {rank}: MemoryError: planted fault. It still serves 1"):
            rig.publish(rig.b)
        rig.assert_serves(1, "A")
        rig.publish(rig.b)
        rig.assert_serves(2, "B")


@cases(*(setup for setup, _ in QUICK + LONG if setup not in (NARROW, NARROW_LOCKSTEP, PADDED)))
def test_a_worker_is_sent_no_more_than_it_holds(engine, zoo):
    with attached(engine, zoo, "fp8") as rig:
        sent, held = rig.publish(rig.b).wire_bytes, sum(rig.llm.collective_rpc("parameter_bytes"))
    assert 0.95 * held < sent < 1.02 * held


@pytest.mark.long
@cases(PIPELINE, LOCKSTEP, NARROW, EXPERTS)
def test_an_engine_of_another_layout_joins_at_once_and_then_gets_deltas(engine, zoo):
    setup, llm = engine
    whole = replace(setup, tp=1, pp=1, dp=1, ep=False)
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher:
        with zoo.start(whole, "dummy") as first, ckptsync.attach(target_of(first), publisher.address):
            publisher.publish(zoo.tensors(setup, "B"))
            publisher.publish(zoo.tensors(setup, "A"))
        with ckptsync.attach(target_of(llm), publisher.address) as replica:
            wait_until(lambda: replica.version == 2)
            assert_same(observe(llm), zoo.cold(setup, "A"))
            report = publisher.publish(zoo.tensors(setup, "A+"))
            assert report.encoding == "delta"
            assert_same(observe(llm), zoo.cold(setup, "A+"))


@cases(PIPELINE)
def test_a_stage_asks_only_for_its_layers(engine):
    for stage, slices in enumerate(engine[1].collective_rpc("slices")):
        assert {name.split(".")[2] for name in slices if ".layers." in name} == {str(stage)}


@cases(LOCKSTEP, EXPERTS)
def test_an_expert_parallel_worker_asks_only_for_its_experts_and_for_all_of_each(engine, zoo):
    setup, llm = engine
    whole = [[0, size] for size in zoo.tensors(setup, "A")[UP.format(0)].shape]
    for slices, own in zip(llm.collective_rpc("slices"), [(0, 1), (2, 3)], strict=True):
        assert {int(name.split(".")[5]) for name in slices if ".experts." in name} == set(own)
        assert [slices[UP.format(expert)] for expert in own] == [whole, whole]


@cases(NARROW, NARROW_LOCKSTEP)
def test_a_shard_that_cuts_a_block_asks_for_the_whole_blocks_around_it(engine):
    for slices, span in zip(engine[1].collective_rpc("slices"), [[0, 256], [128, 384]], strict=True):
        assert slices[UP.format(3)] == [span, [0, 256]]
        assert slices[UP.format(3).replace("up_", "down_")] == [[0, 256], span]


@cases(PIPELINE)
def test_a_name_that_only_one_stage_has_a_use_for_is_accepted(engine, zoo):
    with attached(engine, zoo) as rig:
        rig.publish(rig.b | {"lm_head.weight": rig.b["model.embed_tokens.weight"].clone()})
        rig.assert_serves(2, "B")
        with pytest.raises(ckptsync.SyncError, match=r"lm_head.weight"):
            rig.publish(rig.a | {"lm_head.weight": rig.b["model.embed_tokens.weight"]})
        # The last stage knows the name, and refuses it for a reason of its own.
        with pytest.raises(ckptsync.SyncError, match=r"Rank 1: \S+layers.1.self_attn.v_scale is set, but its k_scale"):
            rig.publish({"model.layers.1.self_attn.v_scale": torch.tensor(0.5)}, partial=True)
        rig.assert_serves(2, "B")


@cases(PIPELINE)
def test_requests_in_the_pipeline_carry_on_under_the_new_weights(engine, zoo):
    sampling = SamplingParams(temperature=0, max_tokens=200, ignore_eos=True, logprobs=0, detokenize=False)
    with attached(engine, zoo) as rig:
        llm, outputs = rig.llm.llm_engine, {}
        for name in "abc":
            llm.add_request(name, {"prompt_token_ids": [*PROMPT, ord(name)]}, sampling)
            llm.step()
        rig.publish(rig.b)
        while llm.has_unfinished_requests():
            outputs |= {output.request_id: output for output in llm.step()}
        rig.llm.reset_prefix_cache()
        assert len(outputs) == 3
        for output in outputs.values():
            completion = output.outputs[0]
            assert [span.version for span in completion.weight_versions] == ["1", "2"]
            at = completion.weight_versions[1].start
            token, prefix = completion.token_ids[at], [*output.prompt_token_ids, *completion.token_ids[: at + 1]]
            scoring = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
            [fresh] = rig.llm.generate([{"prompt_token_ids": prefix}], scoring, use_tqdm=False)
            assert fresh.prompt_logprobs[-1][token].logprob == pytest.approx(
                completion.logprobs[at][token].logprob, abs=0.05
            )
        rig.llm.reset_prefix_cache()


@cases(LOCKSTEP)
@pytest.mark.parametrize(("in_flight", "versions"), [("recompute", ["1", "2"]), ("wait", ["1"]), ("abort", ["1"])])
def test_engines_that_step_together_pause_while_only_one_has_a_request(engine, zoo, in_flight, versions):
    sampling = SamplingParams(temperature=0, max_tokens=150, ignore_eos=True, detokenize=False)
    with attached(engine, zoo, in_flight=in_flight) as rig:
        started = threading.Event()
        request = rig.llm.submit(rig.llm.complete({"prompt_token_ids": PROMPT}, sampling, 1, started))
        assert started.wait(60)
        rig.publish(rig.b)
        completion = request.result().outputs[0]
        assert completion.finish_reason == ("abort" if in_flight == "abort" else "length")
        assert [span.version for span in completion.weight_versions] == versions
        rig.llm.reset_prefix_cache()
        rig.assert_serves(2, "B")


@cases(LOCKSTEP)
def test_engines_that_step_together_serve_on_when_the_publisher_gives_up_waiting(engine, zoo):
    def request(tokens, number, started=None):
        sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        return rig.llm.submit(rig.llm.complete({"prompt_token_ids": PROMPT}, sampling, number, started))

    with attached(engine, zoo, in_flight="wait") as rig:
        rig.llm.collective_rpc("slow_down", args=(0.2,))
        try:
            running = request(800, 1, started := threading.Event())
            assert started.wait(60)
            with pytest.raises(TimeoutError):
                rig.publish(rig.b, timeout=6)
            later = [request(2, number).result(60).outputs[0] for number in (0, 1)]
            assert [span.version for output in later for span in output.weight_versions] == ["1", "1"]
            assert running.cancel()
        finally:
            rig.llm.collective_rpc("slow_down", args=(0,))


@cases(LOCKSTEP)
def test_if_the_second_engine_cannot_undo_neither_serves_until_both_are_repaired(engine, zoo):
    sampling = SamplingParams(max_tokens=1, detokenize=False)
    with attached(engine, zoo) as rig:
        rig.llm.collective_rpc("crash_on_half_written_weights")
        rig.llm.collective_rpc("plant", args=("raise", 1, 4))  # the commit, the return to 1, and the undo of each
        with pytest.raises(ckptsync.SyncError, match=r"Undoing it failed too.* serves nothing"):
            rig.publish(rig.b)
        for number in (0, 1):
            with pytest.raises(Exception, match="no valid weights"):
                rig.llm.submit(rig.llm.complete({"prompt_token_ids": PROMPT}, sampling, number)).result(60)
        for _ in range(2):  # the first may overtake the return to version 1, and meet the fault in its place
            with contextlib.suppress(ckptsync.SyncError):
                rig.publish(rig.b, version=2)
        rig.assert_serves(2, "B")
