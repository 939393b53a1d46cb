"""After a sync, a live engine equals one cold-started from that version's FP8 checkpoint."""

import itertools

import pytest

import ckptsync
from tests.support.engines import Setup, assert_same, assert_small_steps_are_patches, observe

SETUPS = [
    Setup(kind, tp, relayout)
    for kind, tp in [("dense", 1), ("transformers", 1), ("moe", 1), ("mla", 1), ("dense", 2)]
    for relayout in (False, True)
]
STARTS = ["bf16", "fp8", "dummy"]
QUICK = [(Setup("dense"), "fp8"), (Setup("moe", relayout=True), "dummy")]
EXTRA = [
    (Setup("moe", 2), "bf16"),
    (Setup("mla", 2), "dummy"),
    (Setup("dense", dtype="float16"), "bf16"),
    (Setup("transformers", fp8_kv=True), "dummy"),
]
CASES = [
    pytest.param(*case, marks=() if case in QUICK else pytest.mark.more, id=f"{case[0]}-from-{case[1]}")
    for case in [*itertools.product(SETUPS, STARTS), *EXTRA]
]


@pytest.mark.parametrize(("setup", "start"), CASES)
def test_a_b_a_in_each_encoding_equals_a_cold_start_and_moves_nothing(zoo, setup, start):
    cold = {version: zoo.cold(setup, version) for version in ("A", "A+", "B")}
    assert cold["A"].logprobs != cold["B"].logprobs

    with zoo.start(setup, start) as llm:
        if start != "dummy":
            assert_same(observe(llm), cold["A"])
        addresses = llm.collective_rpc("addresses")
        assert_small_steps_are_patches(llm, zoo, setup)
        for encoding in ("bf16", "fp8", "delta"):
            with (
                ckptsync.Publisher("tcp://127.0.0.1:0", encoding=encoding) as publisher,
                ckptsync.attach(llm, publisher.address) as replica,
            ):
                for step, version in enumerate("ABA"):
                    report = publisher.publish(zoo.bf16(setup, version), version=f"{encoding}-{step}")
                    assert_same(observe(llm), cold[version])
                    assert replica.version == llm.get_weight_version() == f"{encoding}-{step}"
                    assert report.encoding == encoding or step == 0
                    assert llm.collective_rpc("addresses") == addresses

                publisher.publish(zoo.fp8(setup, "B"), version="quantized")
                assert_same(observe(llm), cold["B"])
