"""Each patch cures its fault in a temporary copy of the installed vLLM."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from ckptsync.vllm_release import installed_release
from tests.support.engines import Setup
from tests.support.models import tensors_of

ROOT = Path(__file__).parent.parent
OBSOLETE = set() if installed_release() in ("0.34", "0.35") else {"stale-rpc-replies.patch"}
PATCHES = sorted({patch.name for patch in (ROOT / "patches").glob("*.patch")} - OBSOLETE)
SITE = Path(importlib.util.find_spec("vllm").origin).parent.parent


def patched_copy(name, folder):
    """Links to the installed files, except for copies of those that the patch changes."""
    patch = ROOT / "patches" / name
    changed = [Path(path) for path in re.findall(r"^\+\+\+ b/(.+)$", patch.read_text(), re.MULTILINE)]
    opened = {parent for path in changed for parent in path.parents[:-1]}
    for directory in sorted(opened):
        (folder / directory).mkdir(parents=True)
        for entry in (SITE / directory).iterdir():
            path = directory / entry.name
            if path in changed:
                shutil.copy(entry, folder / path)
            elif path not in opened and entry.name != "__pycache__":  # patched bytecode must not reach the install
                (folder / path).symlink_to(entry)
    subprocess.run(["git", "apply", patch], cwd=folder, env=os.environ | {"GIT_DIR": os.devnull}, check=True)
    return changed


def provoke(fault, model, site, folder):
    path = [ROOT] if site == SITE else [site, ROOT]
    command = [sys.executable, "-m", "tests.support.vllm_faults", fault, model, folder / "result.json"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}, check=True)
    result = json.loads((folder / "result.json").read_text())
    assert Path(result["vllm"]).is_relative_to(site)
    return result["outcome"]


def before_and_after(name, fault, model, folder):
    patched_copy(name, folder / "patched")
    return [provoke(fault, model, site, folder) for site in (SITE, folder / "patched")]


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_applies_to_the_installed_vllm(name, tmp_path):
    [path] = patched_copy(name, tmp_path)
    assert (tmp_path / path).read_text() != (SITE / path).read_text()
    compile((tmp_path / path).read_text(), path, "exec")


@pytest.mark.long
def test_a_zero_kv_scale_gets_an_error_that_names_its_layer(zoo, tmp_path):
    model = shutil.copytree(zoo.fp8(Setup("dense", fp8_kv=True), "A"), tmp_path / "model")
    zeros = {f"model.layers.1.self_attn.{x}_scale": torch.tensor(0.0) for x in "kv"}
    save_file(tensors_of(model) | zeros, model / "model.safetensors")

    before, after = before_and_after("kv-scale-error.patch", "kv_scale", model, tmp_path)
    assert before == "AssertionError: "
    assert after.startswith("ValueError: model.layers.1.self_attn.attn has k_scale=0.0 and v_scale=0.0")


@pytest.mark.long
def test_replies_stay_in_step_after_one_rank_fails_or_is_late(zoo, tmp_path):
    name, model = "stale-rpc-replies.patch", zoo.fp8(Setup("dense"), "A")
    if name in OBSOLETE:  # this release must be right as it is
        before = after = provoke("rpc", model, SITE, tmp_path)
    else:
        before, after = before_and_after(name, "rpc", model, tmp_path)
        assert before["after failure"] == [["second", "failed"], ["third", "second"]]
        assert before["after timeout"] == ["late", "third"]
    for outcome in (before, after):
        assert outcome["healthy"] == ["first", "first"]
        assert "planted fault" in outcome["failure"]
        assert "timed out" in outcome["timeout"]
    assert after["after failure"] == [["second", "second"], ["third", "third"]]
    assert after["after timeout"] == ["fourth", "fourth"]
