import json
import subprocess
import sys

import pytest

from tests.conftest import ROOT


@pytest.mark.long
def test_the_grpo_example_rolls_out_from_each_new_version(tmp_path):
    command = [sys.executable, ROOT / "examples/grpo_fp8.py", "--steps", "3", "--seed", "1", "--out", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [(row["step"], row["rollout_version"]) for row in rows] == [(0, 0), (1, 1), (2, 2)]
    for row in rows:
        assert 0 <= row["reward"] <= 1
        assert row["wire_bytes"] > 10_000
        assert row["pause_s"] > 0
        assert 0 < row["logprob_gap"] < 0.3
    assert (tmp_path / "plot.png").stat().st_size > 10_000
