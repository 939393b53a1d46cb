"""Models with recurrent layers sync exactly, by patch and by reload, and agree with transformers."""

import pytest
import torch
from vllm import SamplingParams

from ckptsync.selftest.engine import greedy, logprobs_of
from ckptsync.vllm_release import installed_release
from tests.models.families import check_family, make_model, save
from tests.models.hybrids import NEMOTRON_H, QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT, image_prompt
from tests.support.engines import ENGINE, PROMPT, running

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(installed_release() in ("0.34", "0.35"), reason="the CPU platform needs 0.36 for these"),
]


def answer_to_an_image(llm):
    """It stays in the encoder's cache."""
    [output] = llm.generate([image_prompt()], greedy(4), use_tqdm=False)
    return logprobs_of(output)


def skips(llm):
    held = llm.collective_rpc("skips_for_flashinfer")
    assert all(held)
    return held


@pytest.mark.parametrize(
    ("family", "options"),
    [
        pytest.param(QWEN3_5, dict(tensor_parallel_size=2), id="qwen3.5-tp2"),
        pytest.param(QWEN3_5_MOE, dict(also=answer_to_an_image), id="qwen3.5-moe-image"),
        pytest.param(QWEN3_NEXT, {}, id="qwen3-next"),
        pytest.param(NEMOTRON_H, dict(also=skips), id="nemotron-h"),
    ],
)
def test_a_sync_equals_a_cold_start(tmp_path, family, options):
    print(check_family(family, tmp_path, **options))
