"""Models with recurrent layers sync exactly, by patch and by reload, and agree with transformers."""

import pytest

import ckptsync
from ckptsync.checkpoint.convert import quantize_checkpoint
from ckptsync.selftest.engine import greedy, logprobs_of
from ckptsync.vllm_release import installed_release
from tests.models.families import check_family, make_model, save
from tests.models.hybrids import NEMOTRON_H, NEMOTRON_H_IN_WHOLE_BLOCKS, QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT, image_prompt
from tests.support.engines import ENGINE, assert_same, observe, running

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(installed_release() in ("0.34", "0.35"), reason="the CPU platform needs 0.36 for these"),
]


def answer_to_an_image(llm):
    """It stays in the encoder's cache."""
    [output] = llm.generate([image_prompt()], greedy(4), use_tqdm=False)
    return logprobs_of(output)


def skips(llm):
    return llm.collective_rpc("skips_for_flashinfer")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        pytest.param(QWEN3_5, dict(tensor_parallel_size=2), id="qwen3.5-tp2"),
        pytest.param(QWEN3_5_MOE, dict(also=answer_to_an_image), id="qwen3.5-moe-image"),
        pytest.param(QWEN3_NEXT, {}, id="qwen3-next"),
        pytest.param(NEMOTRON_H_IN_WHOLE_BLOCKS, dict(also=skips), id="nemotron-h"),
        pytest.param(NEMOTRON_H, dict(tensor_parallel_size=2), id="nemotron-h-tp2"),
    ],
)
def test_a_sync_equals_a_cold_start(tmp_path, family, options):
    print(check_family(family, tmp_path, **options))


@pytest.mark.parametrize("family", [QWEN3_NEXT, NEMOTRON_H], ids=lambda family: family.model_type)
def test_decay_rates_keep_the_precision_of_float32_master_weights(tmp_path, family):
    """vLLM holds them in float32, also in an engine that started from BF16."""
    start, master = make_model(family, 0), make_model(family, 0).float()
    for name, tensor in master.state_dict().items():
        if name.endswith("A_log"):
            tensor *= 1.001
    quantize_checkpoint(save(family, master, tmp_path / "master"), tmp_path / "fp8")
    args = ENGINE | dict(dtype="bfloat16")
    with running(model=str(tmp_path / "fp8"), **args) as llm:
        cold = observe(llm)
    with (
        running(**ckptsync.vllm_args(save(family, start, tmp_path / "start"), **args)) as llm,
        ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
        ckptsync.attach(llm, publisher.address),
    ):
        assert observe(llm).contents != cold.contents
        publisher.publish(master)
        assert_same(observe(llm), cold)


def test_a_version_published_in_sleep_is_served_after_the_wake(tmp_path):
    """Level 2 wipes `A`, and the convolution's weights, of which the layer holds a second view."""
    first, second = (make_model(NEMOTRON_H, seed) for seed in (0, 1))
    with (
        running(**ckptsync.vllm_args(save(NEMOTRON_H, second, tmp_path), **ENGINE, enable_sleep_mode=True)) as llm,
        ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
        ckptsync.attach(llm, publisher.address),
    ):
        at_start = observe(llm)
        publisher.publish(first)
        assert observe(llm).logprobs != at_start.logprobs
        llm.sleep(level=2)
        publisher.publish(second)
        llm.wake_up()
        assert_same(observe(llm), at_start)
