import json
import subprocess
import sys

import pytest

from examples.grpo_fp8 import token_versions
from tests.conftest import ROOT
from tests.support.chat import save_chat_model
from tests.support.stored import exported


def run_grpo(out, *flags):
    command = [sys.executable, ROOT / "examples/grpo_fp8.py", "--out", out, *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.long
def test_the_grpo_example_rolls_out_from_each_new_version(tmp_path):
    rows = run_grpo(tmp_path, "--steps", "3", "--seed", "1")
    assert [(row["step"], row["rollout_version"]) for row in rows] == [(0, 0), (1, 1), (2, 2)]
    for row in rows:
        assert 0 <= row["reward"] <= 1
        assert row["wire_bytes"] > 10_000
        assert row["pause_s"] > 0
        assert 0 < row["logprob_gap"] < 0.3
    assert (tmp_path / "plot.png").stat().st_size > 10_000


@pytest.mark.long
@pytest.mark.parametrize("flags", [[], ["--format", "bf16", "--no-match"]], ids=["fp8", "bf16"])
def test_asynchronous_rollouts_are_never_staler_than_asked(tmp_path, flags):
    rows = run_grpo(
        tmp_path, "--model", save_chat_model(tmp_path / "model"), "--steps", "8", "--staleness", "2", *flags
    )
    assert [row["step"] for row in rows] == list(range(8))
    assert all(row["step"] - 2 <= row["rollout_version"] <= row["step"] for row in rows)
    assert all(0 <= row["staleness"] <= 2 and row["wire_bytes"] for row in rows)
    assert any(row["staleness"] for row in rows)
    assert ("as FP8 in" in (tmp_path / "server.log").read_text()) == (not flags)


@pytest.mark.long
def test_through_a_store_rollouts_are_on_policy_and_every_version_is_kept(tmp_path):
    model, store = save_chat_model(tmp_path / "model"), tmp_path / "all versions"
    rows = run_grpo(tmp_path, "--model", model, "--steps", "4", "--store", store)
    assert [(row["rollout_version"], row["staleness"]) for row in rows] == [(step, 0) for step in range(4)]
    for version in (0, 4):
        assert (exported(store.as_uri(), tmp_path / str(version), version) / "tokenizer.json").exists()


def test_each_token_has_the_version_of_its_span():
    spans = [{"version": "3", "start": 0, "end": 2}, {"version": "4", "start": 2, "end": 3}]
    assert token_versions([{"weight_versions": spans}, {"weight_versions": spans[:1]}]) == [3, 3, 4, 3, 3]
