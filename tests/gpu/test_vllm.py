import importlib.util
import os
import re
import subprocess
import sys

import pytest


@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("kind", ["dense", "moe"])
@pytest.mark.parametrize("settings", ["sleep", "defaults"])
def test_the_oracle_holds_on_vllm_with_graphs_on(kind, settings, tmp_path):
    command = [sys.executable, "-m", "tests.support.graphed_oracle", kind, tmp_path, settings]
    result = subprocess.run(command, env=os.environ | {"CKPTSYNC_CPU": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"The oracle held, with [1-9]\d* graphs", result.stdout)


@pytest.mark.skipif(not all(map(importlib.util.find_spec, ("vllm", "peft"))), reason="needs vLLM and peft")
@pytest.mark.timeout(1800)
def test_an_adapter_in_the_slot_equals_a_cold_start_with_graphs_on(tmp_path):
    command = [sys.executable, "-m", "tests.support.graphed_lora", tmp_path, "cuda"]
    result = subprocess.run(command, env=os.environ | {"CKPTSYNC_CPU": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"The oracle held, with [1-9]\d* graphs", result.stdout)


@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("format", ["mxfp8", "int4", "nvfp4", "mxfp4"])
def test_the_oracle_holds_for_the_grouped_formats(format, tmp_path):
    command = [sys.executable, "-m", "tests.support.grouped_oracle", format, "moe", tmp_path]
    result = subprocess.run(command, env=os.environ | {"CKPTSYNC_CPU": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
