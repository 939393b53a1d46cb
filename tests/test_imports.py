"""Every vLLM process imports the package for its plugins, whether or not it is a target."""

import subprocess
import sys

import ckptsync

LOADED = """
import sys, ckptsync, ckptsync.cpu_platform, ckptsync.engines.vllm.plugin
print(*[name for name in sys.modules if name.startswith(("numba", "ckptsync.publish"))])
"""


def test_the_plugins_load_neither_numba_nor_the_publisher():
    assert subprocess.run([sys.executable, "-c", LOADED], capture_output=True, text=True, check=True).stdout == "\n"


def test_every_public_name_is_there():
    assert [getattr(ckptsync, name).__name__ for name in ckptsync.__all__] == ckptsync.__all__
    assert set(ckptsync.__all__) <= set(dir(ckptsync))
