"""Environments in which vLLM looks like another build, or ckptsync has a fault."""

import importlib.util
import os
from pathlib import Path


def renumbered_vllm(site, version):
    """Puts into `site` the installed vLLM under another number. All but the file that has the number are links."""
    real, package = Path(importlib.util.find_spec("vllm").origin).parent, site / "vllm"
    package.mkdir(parents=True)
    for entry in real.iterdir():
        if entry.name not in ("_version.py", "__pycache__"):
            (package / entry.name).symlink_to(entry)
    number = (real / "_version.py").read_text() + f"\n__version__ = version = {version!r}\n"
    (package / "_version.py").write_text(number)
    return site


def planted(site, fault):
    """Puts into `site` a vLLM plugin that runs one function of `tests.support.planted` in each of its processes."""
    (info := site / "planted-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: planted\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[vllm.general_plugins]\nplanted = tests.support.planted:{fault}\n")
    return site


def environment(cache, *sites):
    """With those `sites` in front, and the self-test's records in `cache`. vLLM keeps the cache that it has."""
    usual = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    path = os.pathsep.join(map(str, [*sites, os.environ["PYTHONPATH"]]))
    return {"VLLM_CACHE_ROOT": f"{usual}/vllm"} | os.environ | {"XDG_CACHE_HOME": str(cache), "PYTHONPATH": path}
