"""Packages that only one test file needs, installed beside the environment and seen only by that file's ranks."""

import subprocess
import sys

import pytest

from benchmarks.ranks import Ranks


def ranks_with(packages, size, folder, *flags):
    """It skips the test if they cannot be had."""
    install = [
        sys.executable,
        "-m",
        "uv",
        "pip",
        "install",
        "--python",
        sys.executable,
        "--no-deps",
        "--target",
        folder,
    ]
    done = subprocess.run([*install, *flags, *packages], capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"{packages[0]} could not be installed: {done.stderr[-500:]}")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)  # which spawned processes take over
        return Ranks(size)
