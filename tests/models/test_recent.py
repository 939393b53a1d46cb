"""The configs of recent models, at their real widths on the meta device."""

import json
import re
import shlex
import subprocess
import sys

import pytest

import ckptsync
from ckptsync.checkpoint.built import headers_from_config, transformers_config
from ckptsync.checkpoint.inquiry import Blueprint, recipe_for
from tests.checkpoint.test_syncable import REAL

CONFIGS = sorted((REAL / "recent").glob("*.json"))
RELEASED = [file for file in CONFIGS if "quantization_config" in json.loads(file.read_text())]
INCOMPLETE = "Step-3.7"  # its config lacks the vision tower, and names a class that neither library has

pytestmark = [pytest.mark.long, pytest.mark.skipif(not CONFIGS, reason="the real configs are not here")]


def unquantized(file, folder):
    config = json.loads(file.read_text())
    stated = config.pop("quantization_config", None)
    (folder / "config.json").write_text(json.dumps(config))
    return config, stated


def recipe_of(config, folder):
    headers = headers_from_config(transformers_config(str(folder), None, False, {}), False)
    return recipe_for(Blueprint(config), headers, is_written=False), headers


@pytest.mark.parametrize("file", CONFIGS, ids=lambda file: file.stem)
def test_the_blocks_are_128_at_any_size_or_the_refusal_says_what_works(file, tmp_path, caplog):
    def stated(**args):
        return ckptsync.vllm_args(tmp_path, load_format="dummy", **args)["hf_overrides"]["quantization_config"]

    unquantized(file, tmp_path)
    alone, refusals = stated(), {}
    assert alone["weight_block_size"] == [128, 128]
    assert ("first to try" in caplog.text) == (INCOMPLETE in file.name)
    for size in (2, 4, 8):
        try:
            assert stated(tensor_parallel_size=size) == alone
        except ckptsync.SyncError as error:
            refusals[size] = str(error)
    for size, refusal in refusals.items():
        print(size, refusal)
        working = set(map(int, re.search(r"sizes that work: ([\d, ]+)", refusal)[1].split(", ")))
        assert working - {16} == {1, 2, 4, 8} - refusals.keys()
        keep = shlex.split(re.search(r"--keep .*'", refusal)[0])[1::2]
        assert stated(tensor_parallel_size=size, keep=keep)["weight_block_size"] == [128, 128]
        if side := re.search(r"--block (\d+)", refusal):
            assert stated(tensor_parallel_size=size, block=(int(side[1]),) * 2)


@pytest.mark.parametrize("file", RELEASED, ids=lambda file: file.stem)
def test_the_tensors_in_fp8_are_the_makers(file, tmp_path):
    config, stated = unquantized(file, tmp_path)
    recipe, headers = recipe_of(config, tmp_path)
    # DeepSeek lists nothing, and GLM lists the indexer's weights_proj under a name of its own.
    listed = [
        name.replace("indexers_proj", "indexer.weights_proj") for name in stated.get("modules_to_not_convert", ())
    ]
    ends = tuple(f".{name}.weight" for name in listed or ("mlp.gate", "indexer.weights_proj"))
    matrices = (name for name, header in headers.items() if header.dim() == 2 and ".layers." in name)
    assert recipe.unproven is None
    makers = {name for name in matrices if not f".{name}".endswith(ends)}
    # vLLM runs the indexer's wk in BF16 however it is stored.
    assert recipe.weights == {name for name in makers if not name.endswith(".indexer.wk.weight")}


ON_A_GPU = """
import pathlib, sys, torch
from tests.support import absent_gpu
makers = torch.empty, torch.zeros
absent_gpu.install(90)
torch.empty, torch.zeros = makers  # the meta device knows only these
import msgspec
from ckptsync.checkpoint.inquiry import Question
from ckptsync.engines.vllm import meta, survey
meta.prepare()
for file in pathlib.Path(sys.argv[1]).glob("*.question"):
    answer = survey.answer(msgspec.json.decode(file.read_bytes(), type=Question))
    file.with_suffix(".answer").write_bytes(msgspec.json.encode(answer))
"""


def test_the_classes_that_vllm_has_for_a_gpu_give_the_same_recipes(tmp_path, monkeypatch):
    import msgspec

    from ckptsync.checkpoint import inquiry

    remembered, portable = inquiry._remembered, {}

    def noted(question, on_gpu):
        (tmp_path / f"{len(portable)}.question").write_bytes(msgspec.json.encode(question))
        portable[len(portable)] = answer = remembered(question, on_gpu)
        return answer

    def plain(result):
        return result | dict(weights=sorted(result["weights"]))

    monkeypatch.setattr(inquiry, "_remembered", noted)
    for file in (file for file in CONFIGS if INCOMPLETE not in file.name):
        recipe_of(unquantized(file, tmp_path)[0], tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # so vLLM takes Triton's word for a driver
    subprocess.run([sys.executable, "-c", ON_A_GPU, tmp_path], check=True)
    for number, answer in portable.items():
        found = json.loads((tmp_path / f"{number}.answer").read_text())
        assert found["unbuilt"] is None
        assert plain(found["result"]) == plain(answer.result)
