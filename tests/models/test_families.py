"""Each unusual family through the whole check."""

import re

import pytest

import ckptsync
from tests.models.families import check_family, make_model, save
from tests.models.hybrids import MARK_IDS
from tests.models.processors import answers_to_images
from tests.models.unusual import FAMILIES

QWEN_MARKS = [MARK_IDS[mark] for mark in ("vision_start", "image", "vision_end")]
IMAGES = dict.fromkeys(["gemma3", "gemma4-moe", "llama4", "mistral3"], answers_to_images)
IMAGES["qwen3-vl-moe"] = lambda llm: answers_to_images(llm, QWEN_MARKS)
PARALLEL = {
    "tp2": dict(tensor_parallel_size=2),
    "ep2": dict(tensor_parallel_size=2, enable_expert_parallel=True),
    "pp2": dict(pipeline_parallel_size=2),
}
DIVIDED = [("gemma2", "pp2"), ("gemma4", "tp2"), ("llama4-text", "tp2"), ("llama4", "ep2")]
DIVIDED += [("gpt-oss", "tp2"), ("gpt-oss", "ep2"), ("granite-moe", "ep2"), ("mistral3", "tp2")]


@pytest.mark.long
@pytest.mark.parametrize("name", FAMILIES)
def test_the_oracle_holds_and_the_engine_is_close_to_transformers(name, tmp_path):
    print(check_family(FAMILIES[name], tmp_path, also=IMAGES.get(name, lambda llm: None)))


@pytest.mark.long
@pytest.mark.parametrize(("name", "parallel"), DIVIDED)
def test_so_it_is_on_two_ranks(name, parallel, tmp_path):
    print(check_family(FAMILIES[name], tmp_path, **PARALLEL[parallel]))


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("gpt-oss", r"experts.gate_up_proj .* stay unquantized"),
        ("llama4-text", r"q_proj.* stay unquantized"),
        ("mistral3", "in the format of compressed-tensors"),
    ],
)
def test_the_user_is_told_of_what_vllm_cannot_hold_in_block_fp8(name, told, tmp_path, caplog):
    ckptsync.vllm_args(save(FAMILIES[name], make_model(FAMILIES[name], 0), tmp_path))
    assert [record.levelname for record in caplog.records if re.search(told, record.getMessage())] == ["WARNING"]
