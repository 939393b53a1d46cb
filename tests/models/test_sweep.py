"""Every generative architecture that both transformers and vLLM have, as a tiny model."""

import re
import subprocess
import sys
from collections import Counter
from importlib.metadata import version

import pytest

from tests.conftest import ROOT
from tests.models import sweep

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]

CURE = re.compile(r"ckptsync doctor|ckptsync serve|--format bf16|save the checkpoint again")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    file = tmp_path_factory.mktemp("sweep") / "results.json"
    subprocess.run([sys.executable, "-m", "tests.models.sweep", file], check=True)
    return sweep.read(file)


def test_each_gives_a_checkpoint_that_vllm_takes_whole_or_a_refusal_with_a_cure(results):
    print(counts := Counter(result["outcome"] for result in results))
    assert [result for result in results if result["outcome"] not in ("whole", "refused", "no model")] == []
    assert [result for result in results if result["outcome"] == "refused" and not CURE.search(result["why"])] == []
    assert counts["whole"] > 100
    assert counts["no model"] < 10


def test_vllm_args_agrees_with_quantize(results):
    assert [result["model_type"] for result in results if not result.get("agrees", True)] == []


def test_by_names_alone_none_is_silently_wrong(results):
    tried = {result["model_type"]: result["by_names"] for result in results if "by_names" in result}
    print(counts := Counter(result["outcome"] for result in tried.values()))
    assert {name: result for name, result in tried.items() if result["outcome"] == "wrong"} == {}
    assert counts["whole"] > 50


def test_the_manual_has_the_table_of_this_run(results):
    page = (ROOT / "docs/models.md").read_text()
    if f"vLLM {version('vllm')} and transformers {version('transformers')}" not in page:
        pytest.skip("the table is of other releases")
    assert sweep.table(results) in page
