"""`make chaos` itself, in short."""

import json
import subprocess
import sys

import psutil
import pytest

from tests.chaos.network import why_not
from tests.conftest import ROOT
from tests.support.leftovers import is_alive
from tests.support.modules import wait_until


@pytest.fixture
def command(tmp_path):
    if reason := why_not():
        pytest.skip(reason)
    return [sys.executable, "-m", "tests.chaos", "--no-vllm", "--out", tmp_path]


@pytest.mark.long
def test_a_short_run_finds_nothing_but_what_was_planted(command, tmp_path):
    result = subprocess.run([*command, "--faults", "15"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["faults"] >= 15
    assert {line.split(" on ")[0] for line in summary["planted and found"]} == {
        "mixed version",
        "failed request",
        "hang",
        "stale answer",
        "reused label",
    }


@pytest.mark.long
def test_a_run_that_is_killed_leaves_no_process(command):
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as run:
        try:
            assert run.stdout.readline()
            family = psutil.Process(run.pid).children(recursive=True)
        finally:
            run.kill()
    assert len(family) >= 6
    wait_until(lambda: not any(map(is_alive, family)))


def test_without_its_tools_it_says_what_to_install():
    command = [sys.executable, "-m", "tests.chaos"]
    result = subprocess.run(command, cwd=ROOT, env={"PATH": ""}, capture_output=True, text=True)
    assert result.returncode == 1
    assert "Install iproute2" in result.stderr
