"""The largest checkpoints."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from ckptsync.checkpoint.inquiry import ASK
from tests.support.stand_in import save_stand_in

# VmHWM, unlike ru_maxrss, does not start from the peak of the process that ran it.
MEASURED = """
import atexit, re, sys
from ckptsync.cli import main
atexit.register(lambda: print(
    "vllm" in sys.modules, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr
))
main()
"""


@pytest.mark.long
def test_a_671b_checkpoint_is_checked_in_under_a_gigabyte_and_without_vllm(tmp_path):
    zero = "model.layers.60.mlp.experts.255.down_proj.weight_scale_inv"
    count, size = save_stand_in(tmp_path, zero)
    assert count > 90_000
    assert size > 671e9
    command = [sys.executable, "-c", MEASURED, "doctor", tmp_path, "--tp", "8", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {ASK: "0"})
    shutil.rmtree(tmp_path)  # a tool that copies old test folders might fill the holes
    assert [each["where"] for each in json.loads(result.stdout)["findings"]] == [zero]
    imported_vllm, peak_kib = result.stderr.split()[-2:]
    assert imported_vllm == "False"
    assert int(peak_kib) * 1024 < 1e9
