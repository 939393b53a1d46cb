"""Ctrl-C leaves no process, socket file or shared memory."""

import os
import signal
import subprocess
import sys

import pytest
from safetensors.torch import save_file

import ckptsync
from tests.support.leftovers import interrupt
from tests.support.modules import Stuck, weights

TRAINER = """
import sys, ckptsync
from tests.support.modules import weights
publisher = ckptsync.Publisher(sys.argv[1])  # never closed
publisher.publish(weights(1))
"""


@pytest.mark.parametrize("command", ["trainer", "push"])
def test_ctrl_c_in_the_middle_of_a_sync_leaves_nothing(command, folder, tmp_path):
    address, file = f"ipc://{folder}/w", tmp_path / "model.safetensors"
    save_file(weights(1), file)
    args = ["-c", TRAINER, address] if command == "trainer" else ["-m", "ckptsync", "push", file, "--bind", address]
    with (
        ckptsync.attach(module := Stuck(), address) as replica,
        module.busy(),
        subprocess.Popen([sys.executable, *args], stderr=subprocess.PIPE, text=True, start_new_session=True) as process,
    ):
        try:
            while not replica._agent.engine._gate._shut:
                with pytest.raises(subprocess.TimeoutExpired):
                    process.wait(0.05)
            assert sorted(os.listdir(folder)) == ["w", "w.gate"]
            assert interrupt(process) == []
        finally:
            process.kill()
        assert process.returncode in (130, -signal.SIGINT)
        assert command == "trainer" or "Traceback" not in process.stderr.read()
    assert os.listdir(folder) == []
