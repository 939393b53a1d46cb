"""Which builds of vLLM run. On one that may not, each way in gives the same message, and nothing else is harmed."""

import json
import os
import re
import subprocess
import sys
import tomllib

import pytest
import torch
from packaging.requirements import Requirement

import ckptsync
from ckptsync import builds
from ckptsync.builds import record_file, this_build, write_record
from ckptsync.cpu_platform import select
from ckptsync.vllm_release import CLEARED, SUPPORTED, check_release, clear_workers, may_run
from tests.conftest import ROOT
from tests.support.engines import Setup

EARLIER = "0.33.0"
LATER = "0.99.0"
ADDRESS = "tcp://127.0.0.1:5557"
UNTESTED = "has not passed the self-test on the CPU platform. Run `ckptsync selftest`"


def message(version):
    return f"ckptsync needs vLLM 0.34 or later, but this environment has {version}. Install a supported release"


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Puts a package named vllm in front, of which the gate reads only files. The cache of records is empty."""
    (package := tmp_path / "vllm").mkdir()
    (package / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv(CLEARED, "")

    def install(version, **files):
        for name, text in {"_version.py": f"__version__ = {version!r}", **files}.items():
            (package / name).write_text(text)
        builds.source_digest.cache_clear()  # as in a new process

    return install


@pytest.mark.parametrize("version", ["0.34.0", "0.35.2", "0.36.0", "0.36.0.post1", "0.35.0+cu130", "0.35.1.dev0+g1a2b"])
def test_a_supported_release_runs_in_each_of_its_builds_whatever_the_self_test_said(install, version):
    install(version)
    assert may_run()
    write_record(this_build(), "It failed.")
    assert may_run()


@pytest.mark.parametrize("version", [EARLIER, "0.9.2", "0.33.1rc1.dev5+g1a2b"])
def test_an_earlier_release_is_refused_even_with_a_pass(install, version, tmp_path):
    install(version)
    write_record(this_build(), None)
    with pytest.raises(ckptsync.SyncError, match=re.escape(message(version))):
        ckptsync.vllm_args(tmp_path)


@pytest.mark.parametrize("version", [LATER, "1.0.0", "0.350.0", "0.36.0rc1", "0.36.1rc1.dev21+g1a", "0.1.dev1", "dev"])
def test_a_later_release_or_a_nightly_runs_from_a_pass_until_a_failure(install, version, tmp_path):
    install(version)
    with pytest.raises(ckptsync.SyncError, match=f"{re.escape(version)} .* {UNTESTED}"):
        ckptsync.vllm_args(tmp_path)
    assert select() == "ckptsync.vllm_release.check_release"
    write_record(this_build(), None)
    assert select().endswith("PlainCpuPlatform")
    write_record(this_build(), "The patch went wrong.")
    with pytest.raises(ckptsync.SyncError, match=r"failed the self-test. The patch went wrong.\nRun `ckptsync self"):
        ckptsync.vllm_args(tmp_path)


@pytest.mark.parametrize("change", ["version", "source", "library", "ckptsync", "torch", "platform"])
def test_a_pass_holds_only_for_the_exact_build(install, monkeypatch, tmp_path, change):
    (ours := tmp_path / "ours").mkdir()
    monkeypatch.setattr(builds, "__file__", str(ours / "builds.py"))
    install(LATER, **{"model.py": "x = 1", "_C.so": "a"})
    write_record(this_build(), None)
    clear_workers()
    assert may_run()
    changes = {
        "version": lambda: install("0.99.1"),
        "source": lambda: install(LATER, **{"model.py": "x = 2"}),
        "library": lambda: install(LATER, **{"_C.so": "ab"}),
        "ckptsync": (ours / "new.py").touch,
        "torch": lambda: monkeypatch.setattr(torch, "__version__", "9.0.0"),
        "platform": lambda: monkeypatch.setenv("CKPTSYNC_CPU", "0"),
    }
    changes[change]()
    builds.source_digest.cache_clear()
    assert not may_run()


@pytest.mark.parametrize("damage", ["empty", "cut short", "not text", "other format", "no verdict", "other build"])
def test_a_record_that_cannot_be_trusted_is_no_pass(install, damage):
    install(LATER)
    write_record(this_build(), None)
    file = record_file(this_build())
    record = json.loads(file.read_text())
    content = {
        "empty": "",
        "cut short": file.read_text()[:-5],
        "not text": '{"failure": "\xff"}',
        "other format": json.dumps(record | {"format": 2}),
        "no verdict": json.dumps({key: record[key] for key in ("format", "build")}),
        "other build": json.dumps(record | {"build": record["build"] | {"torch": "9.0.0"}}),
    }
    file.write_text(content[damage], encoding="latin-1")
    with pytest.raises(ckptsync.SyncError, match=UNTESTED):
        check_release()


def test_a_pass_reaches_a_worker_whose_host_has_no_record(install, tmp_path):
    install(LATER)
    write_record(this_build(), None)
    clear_workers()
    elsewhere = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}", "XDG_CACHE_HOME": str(tmp_path / "empty")}
    code = f"import os, ckptsync.vllm_release as r; print(r.may_run()); del os.environ[{CLEARED!r}]; print(r.may_run())"
    assert subprocess.check_output([sys.executable, "-c", code], env=os.environ | elsewhere) == b"True\nFalse\n"


def test_the_extra_allows_all_that_the_gate_may():
    [extra] = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["vllm"]
    allowed = list(Requirement(extra).specifier.filter(f"0.{minor}" for minor in range(100)))
    assert (*allowed[: len(SUPPORTED)], allowed[-1]) == (*SUPPORTED, "0.99")


@pytest.fixture(scope="module")
def on_earlier_vllm(pytestconfig, tmp_path_factory):
    """Runs Python with that real release in front of this environment's, whose dependencies it borrows."""
    site = pytestconfig.cache.mkdir(f"vllm-{EARLIER}")
    install = ["pip", "install", "--python", sys.executable, "--no-deps", "--target", site, f"vllm=={EARLIER}"]
    subprocess.run([sys.executable, "-m", "uv", *install, "orjson"], check=True)  # which later releases do without
    # vLLM's own CPU platform cannot run a model from this wheel, but gets as far as an engine's config.
    base = os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{ROOT}", "CKPTSYNC_CPU": "0", "VLLM_TARGET_DEVICE": "cpu"}

    def run(*args, **env):
        env = {name: value for name, value in (base | env).items() if value is not None}
        command, folder = [sys.executable, *map(str, args)], tmp_path_factory.mktemp("cwd")
        return subprocess.run(command, env=env, cwd=folder, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    return run


VLLM_SERVE = ["-m", "vllm.entrypoints.cli.main", "serve", "MODEL", "--host", "127.0.0.1"]
RECEIVER = '{"backend": "ckptsync"}'
WAYS_IN = {
    "ckptsync serve": (["-m", "ckptsync", "serve", "MODEL", "--from", ADDRESS], {}),
    "ckptsync selftest": (["-m", "ckptsync", "selftest"], {}),
    "vllm_args": (["-c", "import ckptsync; ckptsync.vllm_args('MODEL')"], {}),
    "attach": (["-c", f"import ckptsync, vllm; ckptsync.attach(object.__new__(vllm.LLM), '{ADDRESS}')"], {}),
    "LLM": (["-c", f"import vllm; vllm.LLM('MODEL', weight_transfer_config={RECEIVER})"], {}),
    "vllm serve": (
        [*VLLM_SERVE, "--weight-transfer-config", RECEIVER],
        {"VLLM_PLUGINS": "ckptsync", "CKPTSYNC_FROM": ADDRESS},
    ),
    "load format": ([*VLLM_SERVE, "--load-format", "ckptsync"], {}),
    "CPU platform": (["-c", "import vllm; vllm.LLM('MODEL')"], {"CKPTSYNC_CPU": "1", "VLLM_TARGET_DEVICE": None}),
}


@pytest.mark.long
@pytest.mark.parametrize("way", WAYS_IN)
def test_each_way_in_names_the_releases_that_work(on_earlier_vllm, zoo, way):
    args, env = WAYS_IN[way]
    model = str(zoo.bf16(Setup("dense"), "A"))
    result = on_earlier_vllm(*(arg.replace("MODEL", model) for arg in args), **env)
    assert result.returncode != 0
    assert " ".join(result.stdout.split()).count(message(EARLIER)) == 1, result.stdout
    output = re.sub(r"Failed to import from vllm\._C\w*: .*", "", result.stdout)  # its own kernels, on some CPUs
    assert "ImportError" not in output
    assert "ModuleNotFoundError" not in output


WITHOUT_CKPTSYNC = """
import sys, vllm
config = vllm.EngineArgs(sys.argv[1], skip_tokenizer_init=True).create_engine_config()
print("plugin ran:", sys.modules["ckptsync.engines.vllm.plugin"]._registered)
print(vllm.__version__, config.model_config.architecture)
"""


@pytest.mark.long
def test_an_engine_that_does_not_ask_for_ckptsync_is_left_alone(on_earlier_vllm, zoo):
    result = on_earlier_vllm("-c", WITHOUT_CKPTSYNC, zoo.bf16(Setup("dense"), "A"))
    assert result.returncode == 0, result.stdout
    assert f"plugin ran: True\n{EARLIER} Qwen3ForCausalLM" in result.stdout
    assert "ckptsync" not in result.stdout
