"""Which platform the commands choose. There is no GPU here, so its device node or its driver's library is faked."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

import ckptsync
from ckptsync import platforms
from ckptsync.bench.engines import vllm_environment
from ckptsync.builds import this_build
from ckptsync.cli import app
from tests.support.exports import Export

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a torch that can use no GPU")

ADDRESS = "tcp://127.0.0.1:5557"
NVML = """
#include <stdio.h>
int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, char **handle) { *handle = "NVIDIA H100"; return index ? 0 : 4; }
int nvmlDeviceGetName(char *handle, char *name, unsigned size) { snprintf(name, size, "%s", handle); return 0; }
"""


@pytest.fixture(autouse=True)
def no_gpu_and_no_choice(monkeypatch, tmp_path):
    monkeypatch.delenv("CKPTSYNC_CPU")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(platforms, "DEVICE_NODES", tmp_path)
    monkeypatch.setattr(platforms, "NVML", str(tmp_path / "libnvidia-ml.so.1"))
    (tmp_path / "nvidiactl").touch()  # which a host has whose driver found no GPU


@pytest.fixture
def device_node(tmp_path):
    (tmp_path / "nvidia0").touch()


@pytest.fixture
def driver():
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", platforms.NVML, "-"], input=NVML, text=True, check=True)


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Gives the CKPTSYNC_CPU with which it would become vLLM."""

    def run():
        chosen = []
        monkeypatch.setattr(os, "execve", lambda path, command, variables: chosen.append(variables.get("CKPTSYNC_CPU")))
        model = Export("fp8-block").save(tmp_path / "model")
        CliRunner().invoke(app, ["serve", str(model), "--from", ADDRESS], catch_exceptions=False)
        return chosen[0]

    return run


def test_without_a_gpu_serve_takes_the_cpu_platform_unless_told_not_to(serve, monkeypatch):
    assert serve() == "1"
    monkeypatch.setenv("CKPTSYNC_CPU", "0")
    assert serve() == "0"


@pytest.mark.parametrize(("sign", "name"), [("device_node", "nvidia0"), ("driver", r"\(NVIDIA H100")])
def test_a_gpu_that_cuda_cannot_use_is_an_error_in_every_command(serve, request, sign, name):
    request.getfixturevalue(sign)
    with pytest.raises((RuntimeError, AssertionError)) as cause:
        torch.cuda.init()
    for command in (serve, vllm_environment, lambda: CliRunner().invoke(app, ["selftest"], catch_exceptions=False)):
        with pytest.raises(ckptsync.SyncError, match=rf"(?s)has a GPU .*{name}\).*nvidia-smi.*CKPTSYNC_CPU=1") as error:
            command()
        assert str(cause.value) in str(error.value)


@pytest.mark.parametrize("choice", ["CKPTSYNC_CPU=1", "CUDA_VISIBLE_DEVICES=", "CUDA_VISIBLE_DEVICES=-1"])
def test_a_user_may_choose_the_cpu_platform_beside_a_gpu(serve, device_node, monkeypatch, choice):
    monkeypatch.setenv(*choice.split("="))
    assert serve() == "1"


def test_naming_a_gpu_that_is_not_there_is_no_such_choice(serve, device_node, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    with pytest.raises(ckptsync.SyncError, match="CUDA_VISIBLE_DEVICES"):
        serve()


def test_serve_finds_the_driver_where_the_system_does(driver, tmp_path):
    code = "import os, ckptsync.cli; os.execve = lambda *_: print('became vLLM'); ckptsync.cli.main()"
    command = [sys.executable, "-c", code, "serve", Export("fp8-block").save(tmp_path / "model"), "--from", ADDRESS]
    result = subprocess.run(command, env=os.environ | {"LD_LIBRARY_PATH": tmp_path}, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    assert "error: This host has a GPU (NVIDIA H100)" in result.stderr


def test_a_build_is_known_by_its_model_of_gpu(driver):
    assert this_build().device == "NVIDIA H100"
