"""Runs verl_checks.py in an environment that has verl."""

import os
import subprocess
import sys
import sysconfig

import pytest

from tests.conftest import ROOT

# What importing verl's checkpoint engines needs, beyond the packages of this environment.
PACKAGES = ["verl==0.9.1", "tensordict==0.10.0", "pyvers==0.1.0", "omegaconf==2.4.0", "codetiming==1.4.0"]
PACKAGES += ["importlib-metadata", "orjson", "zipp"]


@pytest.mark.long
def test_verls_manager_and_workers_sync_through_the_backend(tmp_path):
    uv, python = [sys.executable, "-m", "uv"], tmp_path / "env/bin/python"
    subprocess.run([*uv, "venv", "--python", sys.executable, tmp_path / "env"], check=True)
    subprocess.run([*uv, "pip", "install", "--python", python, "--no-deps", *PACKAGES, ROOT], check=True)
    [site] = tmp_path.glob("env/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    checks = [python, "-m", "pytest", "-x", "tests/integrations/verl_checks.py"]
    subprocess.run(checks, cwd=ROOT, env=os.environ | {"PYTEST_ADDOPTS": ""}, check=True)
