"""The package as users get it."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.support.engines import Server, Setup, served_logprobs
from tests.support.exports import MLP, Export, save_gguf

pytestmark = pytest.mark.more

UV = [sys.executable, "-m", "uv"]
OUTSIDE = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=OUTSIDE, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def requirement(kind, folder):
    if kind == "git":
        return f"git+{ROOT.as_uri()}"
    run(*UV, "build", "--wheel", "--out-dir", folder, ROOT, cwd=folder)
    [wheel] = folder.glob("ckptsync-*-py3-none-any.whl")
    return wheel


def install(kind, folder, dependencies=False):
    """A new environment with ckptsync in it. Unless it gets its own dependencies, it borrows this one's."""
    python = folder / "env/bin/python"
    run(*UV, "venv", "--python", sys.executable, folder / "env", cwd=folder)
    options = ["-c", ROOT / "constraints.txt"] if dependencies else ["--no-deps"]
    run(*UV, "pip", "install", "--python", python, *options, requirement(kind, folder), cwd=folder)
    if not dependencies:  # a path in a .pth file does not bring that folder's editable installs along
        [site] = folder.glob("env/lib/*/site-packages")
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = run(python, "-c", "import ckptsync; print(ckptsync.__file__)", cwd=folder)
    assert Path(where.strip()).is_relative_to(folder)
    return python


def assert_minimal_example_syncs(python, folder):
    output = run(python, shutil.copy(ROOT / "examples/minimal.py", folder), cwd=folder)
    assert "serving 4" in output
    assert "as delta" in output


@pytest.mark.parametrize("kind", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_installed_outside_the_checkout_it_syncs(kind, tmp_path):
    if kind == "git" and not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    assert_minimal_example_syncs(install(kind, tmp_path), tmp_path)


@pytest.mark.long
def test_with_only_its_declared_dependencies_it_syncs(tmp_path):
    python = install("wheel", tmp_path, dependencies=True)
    assert "vllm" not in run(*UV, "pip", "list", "--python", python, cwd=tmp_path)
    assert_minimal_example_syncs(python, tmp_path)
    command = python.with_name("ckptsync")
    assert "push" in run(command, "--help", cwd=tmp_path)
    # These repairs need the gguf and compressed-tensors libraries.
    mixed = Export("ct-int4").store(f"{MLP}.up_proj", "float").save(tmp_path / "mixed")
    for broken in (mixed, save_gguf(tmp_path / "mixed.gguf", dict(attn_q="Q8_0", attn_k="F16"))):
        report = run(command, "doctor", broken, "--fix", f"fixed-{broken.name}", cwd=tmp_path)
        assert report.rstrip().endswith("0 error(s), 0 warning(s) in what could be checked.")


@pytest.mark.long
def test_the_installed_command_serves_and_pushes(zoo, tmp_path):
    command, setup = install("wheel", tmp_path).with_name("ckptsync"), Setup("dense")
    serve = [command, "serve", zoo.bf16(setup, "A"), "--from", "ipc://weights"]
    with Server(serve, tmp_path / "log", {"PYTHONPATH": ""}) as server:
        run(command, "push", zoo.bf16(setup, "B"), "--bind", "ipc://weights", "--timeout", 300, cwd=tmp_path)
        assert served_logprobs(server.complete()) == zoo.cold(setup, "B").logprobs


def test_importing_it_needs_neither_vllm_nor_ray(tmp_path):
    code = "import sys, ckptsync, ckptsync.cli; print({'vllm', 'ray', 'transformers'} & set(sys.modules))"
    assert run(sys.executable, "-c", code, cwd=tmp_path).strip() == "set()"


def test_the_minimal_example_is_under_forty_lines():
    assert len((ROOT / "examples/minimal.py").read_text().splitlines()) < 40
